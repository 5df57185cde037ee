// How tenants share the planners' threads, and pay for their time.
#include "server/engine/plan_cache.h"

#include <semaphore>

#include "tests/cpp/engine/faulty_device.h"
#include "tests/cpp/test_support.h"

namespace kernelwire {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using absl::StatusCode;

// No back end has it, so each attempt at a plan ends with Unimplemented.
struct Named final : Problem {
  explicit Named(std::string name) : name(std::move(name)) {}
  absl::string_view kind() const override { return "named"; }
  std::string PlanKey() const override { return name; }

  std::string name;
};

class PlanCacheTest : public testing::Test {
 protected:
  std::future<absl::Status> Make(const Tenant& tenant, const std::string& name) {
    const auto promise = std::make_shared<std::promise<absl::Status>>();
    std::future<absl::Status> status = promise->get_future();
    cache_.Make(tenant, std::make_shared<Named>(name),
                [promise](const auto& plan) { promise->set_value(plan.status()); });
    return status;
  }

  void Pass(Duration time) { now_ = now_.load() + time; }

  std::counting_semaphore<> may_finish_{0};
  std::atomic<TimePoint> now_;
  Tenant busy_;
  Tenant other_;
  FaultyDevice device_{{.cpu_threads = 1}};
  PlanCache cache_{device_, 16, [this] { return now_.load(); }};
};

TEST_F(PlanCacheTest, ATenantGetsTheNextFreeThreadHoweverManyCompilesAnotherWants) {
  constexpr int kThreads = 8;
  constexpr int kBacklog = 50;
  device_.before_plan = [this](const Problem& problem) {
    if (problem.PlanKey() != "quick") may_finish_.acquire();
    return absl::OkStatus();
  };
  for (int i = 0; i < kBacklog; ++i) Make(busy_, std::to_string(i));
  EXPECT_TRUE(Eventually([&] { return device_.plans_made >= kThreads; }));
  std::future<absl::Status> quick = Make(other_, "quick");
  may_finish_.release();
  EXPECT_EQ(quick.wait_for(60s), std::future_status::ready);
  may_finish_.release(kBacklog);
}

TEST_F(PlanCacheTest, CompileTimeRunsOutForOneTenantAndComesBackAtItsRate) {
  busy_.quotas.compile_time = 6s;
  device_.before_plan = [this](const Problem&) {
    Pass(4s);
    return absl::OkStatus();
  };
  const auto compiled = Fails(StatusCode::kUnimplemented, "");
  EXPECT_THAT(Make(busy_, "a").get(), compiled);
  EXPECT_THAT(Make(busy_, "b").get(), compiled);
  // It has used 8 s of 6, and earned 0.4 s while it used the last 4.
  EXPECT_THAT(Make(busy_, "c").get(), Fails(StatusCode::kResourceExhausted, "more in 16 seconds"));
  EXPECT_THAT(Make(other_, "c").get(), compiled);
  Pass(11s);
  EXPECT_THAT(Make(busy_, "c").get(), Fails(StatusCode::kResourceExhausted, "more in 1 seconds"));
  Pass(1s);
  EXPECT_THAT(Make(busy_, "c").get(), compiled);
}

}  // namespace
}  // namespace kernelwire
