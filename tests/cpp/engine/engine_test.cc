#include "server/engine/engine.h"

#include <latch>
#include <random>
#include <thread>

#include "tests/cpp/engine/faulty_device.h"
#include "tests/cpp/test_support.h"

namespace kernelwire {
namespace {

using absl::StatusCode;
using testing::ElementsAre;

// Returns 10 times `row`, from a table of 4 rows.
v1::RunRequest Lookup(int32_t row, bool keep = false) {
  v1::RunRequest request = ParseRequest(R"(job {
    inputs { name: "table" } inputs { name: "indices" }
    steps { inputs: ["table", "indices"] outputs: "out" gather_reduce {} }
    outputs { name: "out" } })");
  v1::Job& job = *request.mutable_job();
  *job.mutable_inputs(0)->mutable_tensor() =
      MakeTensor<float>(v1::DTYPE_FLOAT32, {4, 1}, {0, 10, 20, 30});
  *job.mutable_inputs(1)->mutable_tensor() = MakeTensor<int32_t>(v1::DTYPE_INT32, {1, 1}, {row});
  job.mutable_outputs(0)->set_keep(keep);
  return request;
}

v1::RunRequest Noop() { return ParseRequest("job { steps { noop {} } }"); }

std::vector<float> Returned(FutureResponse future) {
  const absl::StatusOr<v1::RunResponse> response = future.get();
  EXPECT_THAT(response, IsOk());
  return response.ok() ? ValuesOf<float>(response->results(0).tensor()) : std::vector<float>();
}

// Holds up the first thread that passes, until it is opened.
class Gate {
 public:
  absl::Status Pass() {
    if (!used_.exchange(true)) {
      reached_.count_down();
      opened_.wait();
    }
    return absl::OkStatus();
  }
  void WaitUntilReached() { reached_.wait(); }
  void Open() { opened_.count_down(); }

 private:
  std::atomic<bool> used_ = false;
  std::latch reached_{1};
  std::latch opened_{1};
};

class EngineTest : public testing::Test {
 protected:
  Engine& Start(Engine::Options options = {.streams = 1}) {
    options.transfers.threads = 1;
    engine_ = *Engine::Create(device_, std::move(options));
    return *engine_;
  }

  // Occupies the one executor until `gate_` is opened.
  Engine& StartBusy() {
    device_.on_wait = [this] { return gate_.Pass(); };
    Engine& engine = Start();
    busy_ = Submit(engine, Lookup(1, /*keep=*/true), &busy_id_);
    gate_.WaitUntilReached();
    return engine;
  }

  void HoldUpGatherPlans() {
    device_.before_plan = [this](const Problem& problem) {
      return problem.kind() == "gather_reduce" ? gate_.Pass() : absl::OkStatus();
    };
  }

  void ExpectNothingLeft() {
    ASSERT_TRUE(engine_->Drain(std::chrono::seconds(60)));
    EXPECT_EQ(engine_->stats().handles, 0);
    EXPECT_EQ(device_.device_pool().used_bytes(), 0);
    EXPECT_EQ(device_.host_pool().used_bytes(), 0);
  }

  Gate gate_;
  FaultyDevice device_{{.device_memory_bytes = kMiB, .cpu_threads = 2}};
  std::unique_ptr<Engine> engine_;
  FutureResponse busy_;
  JobId busy_id_ = 0;
};

TEST_F(EngineTest, EachStepIsAProfilerRangeWithItsOperationsName) {
  std::vector<std::string> ranges;
  device_.on_range = [&](absl::string_view name) { ranges.emplace_back(name); };
  v1::RunRequest request = Lookup(2);
  request.mutable_job()->add_steps()->mutable_noop();
  EXPECT_THAT(Returned(Submit(Start(), request)), ElementsAre(20));
  EXPECT_THAT(ranges, ElementsAre("gather_reduce", "", "noop", ""));
}

TEST_F(EngineTest, SmallJobsShareASubmissionAndABadIndexFailsOnlyItsOwn) {
  Engine& engine = StartBusy();
  FutureResponse before = Submit(engine, Lookup(2));
  FutureResponse bad = Submit(engine, Lookup(9));
  FutureResponse after = Submit(engine, Lookup(3));
  gate_.Open();
  EXPECT_THAT(Returned(std::move(before)), ElementsAre(20));
  EXPECT_THAT(bad.get(), Fails(StatusCode::kInvalidArgument, "indices[0, 0] is 9"));
  EXPECT_THAT(Returned(std::move(after)), ElementsAre(30));
  EXPECT_EQ(device_.waits, 2);
}

TEST_F(EngineTest, ACompileIsSharedAndHoldsUpNoOtherJob) {
  HoldUpGatherPlans();
  Engine& engine = Start();
  std::vector<FutureResponse> waiting(20);
  for (FutureResponse& job : waiting) job = Submit(engine, Lookup(1));
  EXPECT_THAT(Submit(engine, Noop()).get(), IsOk());
  gate_.Open();
  for (FutureResponse& job : waiting) EXPECT_THAT(Returned(std::move(job)), ElementsAre(10));
  EXPECT_EQ(device_.plans_made, 2);
}

TEST_F(EngineTest, AFailedPlanFailsItsJobAndIsTriedAgain) {
  device_.before_plan = [this](const Problem&) {
    return device_.plans_made == 1 ? absl::InternalError("no compiler") : absl::OkStatus();
  };
  Engine& engine = Start();
  EXPECT_THAT(Submit(engine, Lookup(1)).get(),
              Fails(StatusCode::kInternal, "step 0 (gather_reduce): no compiler"));
  EXPECT_THAT(Returned(Submit(engine, Lookup(1))), ElementsAre(10));
}

TEST_F(EngineTest, ThePlanCacheIsBounded) {
  Engine& engine = Start({.streams = 1, .plan_cache_entries = 1});
  for (const v1::RunRequest& request : {Noop(), Noop(), Lookup(0), Noop()}) {
    EXPECT_THAT(Submit(engine, request).get(), IsOk());
  }
  EXPECT_EQ(device_.plans_made, 3);
}

TEST_F(EngineTest, AJobCancelledWhileCompilingNeverLaunches) {
  HoldUpGatherPlans();
  Engine& engine = Start();
  JobId id = 0;
  FutureResponse job = Submit(engine, Lookup(1), &id);
  gate_.WaitUntilReached();
  engine.Cancel(id);
  EXPECT_THAT(job.get(), Fails(StatusCode::kCancelled, ""));
  gate_.Open();
  ExpectNothingLeft();
  EXPECT_EQ(device_.waits, 0);
}

TEST_F(EngineTest, JobsCancelledWhileWaitingOrRunningAreAnsweredAtOnceAndKeepNothing) {
  Engine& engine = StartBusy();
  JobId waiting_id = 0;
  FutureResponse waiting = Submit(engine, Lookup(1, /*keep=*/true), &waiting_id);
  engine.Cancel(waiting_id);
  engine.Cancel(busy_id_);
  EXPECT_THAT(waiting.get(), Fails(StatusCode::kCancelled, ""));
  EXPECT_THAT(busy_.get(), Fails(StatusCode::kCancelled, ""));
  gate_.Open();
  ExpectNothingLeft();
  EXPECT_EQ(device_.waits, 1);
}

TEST_F(EngineTest, ATensorReleasedWhileAJobWaitsForItIsStillReadAndThenFreed) {
  std::atomic<bool> hold = false;
  device_.on_wait = [&] { return hold ? gate_.Pass() : absl::OkStatus(); };
  Engine& engine = Start();
  const std::string handle = Submit(engine, Lookup(3, true)).get()->results(0).resident().handle();
  hold = true;
  busy_ = Submit(engine, Lookup(0));
  gate_.WaitUntilReached();
  v1::RunRequest request = Lookup(0);
  request.mutable_job()->mutable_inputs(0)->set_handle(handle);
  FutureResponse job = Submit(engine, request);
  engine.handles().Release(engine.tenants().Named(kDefaultTenant), handle);
  gate_.Open();
  EXPECT_THAT(Returned(std::move(job)), ElementsAre(30));
  ExpectNothingLeft();
}

TEST_F(EngineTest, AFailedJobKeepsNothing) {
  EXPECT_THAT(Submit(Start(), Lookup(4, /*keep=*/true)).get(),
              Fails(StatusCode::kInvalidArgument, "4 rows"));
  ExpectNothingLeft();
}

TEST_F(EngineTest, ALostDeviceFailsItsJobsAndRefusesNewOnes) {
  device_.on_wait = [] { return absl::UnavailableError("an illegal address"); };
  std::latch lost(1);
  Engine& engine =
      Start({.streams = 1, .on_device_lost = [&](const absl::Status&) { lost.count_down(); }});
  EXPECT_THAT(Submit(engine, Lookup(1)).get(), Fails(StatusCode::kUnavailable, "illegal address"));
  lost.wait();
  EXPECT_THAT(Submit(engine, Noop()).get(), Fails(StatusCode::kUnavailable, "the device is lost"));
  engine_.reset();
}

TEST_F(EngineTest, APollingExecutorRunsAnErrandAndThenTheJobThatItSubmitted) {
  std::thread::id ran_errand;
  std::thread::id ran_job;
  device_.on_wait = [&] {
    ran_job = std::this_thread::get_id();
    return absl::OkStatus();
  };
  // One stream: a second executor could take the errand's job first.
  Engine& engine = Start({.streams = 1, .scheduler = {.poll_time = std::chrono::hours(1)}});
  for (int32_t row = 0; row < 4; ++row) {
    const auto submitted = std::make_shared<std::promise<FutureResponse>>();
    std::future<FutureResponse> job = submitted->get_future();
    const auto errand = [&, submitted] {
      ran_errand = std::this_thread::get_id();
      submitted->set_value(Submit(engine, Lookup(row)));
    };
    ASSERT_TRUE(Eventually([&] { return engine.Offer(errand); }));
    EXPECT_THAT(Returned(job.get()), ElementsAre(10 * row));
    EXPECT_EQ(ran_errand, ran_job);
  }
}

TEST_F(EngineTest, EachOfManyJobsWithCloseDeadlinesAndCancelsIsAnsweredOnce) {
  constexpr int kThreads = 4;
  constexpr int kJobsEach = 25'000;
  Engine& engine = Start({.streams = 3, .scheduler = {.poll_time = std::chrono::microseconds(20)}});
  std::atomic<int> succeeded = 0;
  std::atomic<int> stopped = 0;
  const auto client = [&](int seed) {
    std::mt19937 random(seed);
    v1::RunRequest request = Lookup(seed, /*keep=*/true);
    // Follows the service time, so that about half of the deadlines pass on any machine.
    double timeout = 1e-3;
    for (int i = 0; i < kJobsEach; ++i) {
      request.set_timeout_seconds(timeout);
      JobId id = 0;
      FutureResponse job = Submit(engine, request, &id);
      if (random() % 8 == 0) engine.Cancel(id);
      const absl::StatusOr<v1::RunResponse> response = job.get();
      if (response.ok())
        engine.handles().Release(engine.tenants().Named(kDefaultTenant),
                                 response->results(0).resident().handle());
      const bool late = absl::IsDeadlineExceeded(response.status());
      succeeded += response.ok();
      stopped += late || absl::IsCancelled(response.status());
      timeout *= late ? 1.05 : 0.95;
    }
  };
  std::vector<std::jthread> clients(kThreads);
  for (int seed = 0; seed < kThreads; ++seed) clients[seed] = std::jthread(client, seed);
  clients.clear();
  EXPECT_EQ(succeeded + stopped, kThreads * kJobsEach);
  EXPECT_GT(succeeded, kJobsEach);
  EXPECT_GT(stopped, kJobsEach);
  ExpectNothingLeft();
}

}  // namespace
}  // namespace kernelwire
