// The scheduler alone, on a clock that the tests advance.
#include "server/engine/scheduler.h"

#include <atomic>
#include <map>
#include <thread>

#include "kernels/registry/backends.h"
#include "server/engine/not_run.h"
#include "tests/cpp/test_support.h"

namespace kernelwire {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using absl::StatusCode;
using testing::ElementsAre;
using testing::IsEmpty;

class SchedulerTest : public testing::Test {
 protected:
  struct Spec {
    int priority = 0;
    int64_t kib = 1;
    int64_t kept_kib = 0;
    bool small = false;
    std::optional<Duration> timeout;
    int64_t inline_bytes = 0;
    // Not `tenant_`, but `other_`.
    bool other = false;
  };

  absl::StatusOr<JobId> TryAdd(const Spec& spec) {
    const auto job = std::make_shared<Job>();
    job->tenant = spec.other ? &other_ : &tenant_;
    job->request.set_priority(spec.priority);
    job->memory_bytes = spec.kib * kKiB;
    job->kept_bytes = spec.kept_kib * kKiB;
    job->inline_bytes = spec.inline_bytes;
    job->small = spec.small;
    if (spec.timeout.has_value()) job->deadline = now_ + *spec.timeout;
    KW_RETURN_IF_ERROR(scheduler_.Accept(job));
    job->done = [this, id = job->id](const absl::StatusOr<v1::RunResponse>& answer) {
      EXPECT_TRUE(answers_.emplace(id, answer.status()).second) << "answered twice";
    };
    scheduler_.MarkReady(*job);
    return job->id;
  }
  JobId Add(const Spec& spec) { return TryAdd(spec).value(); }

  // Starts the next batch, and returns its jobs.
  std::vector<JobId> Start() {
    Batch batch = scheduler_.TryTake();
    std::vector<JobId> ids;
    ids.reserve(batch.jobs.size());
    for (const std::shared_ptr<Job>& job : batch.jobs) ids.push_back(job->id);
    if (!ids.empty()) running_[ids.front()] = std::move(batch);
    return ids;
  }

  void Finish(JobId first) {
    Batch batch = std::move(running_.extract(first).mapped());
    batch.memory = Reservation();
    scheduler_.Retire(batch);
  }

  void AddDerived(const std::string& key, int64_t kib, Account* account = nullptr) {
    Reservation share = *pool_.Reserve(kib * kKiB, account);
    Buffer buffer = *pool_.Allocate(kib * kKiB, **device_->CreateStream(), share);
    derived_.Insert(key, {1}, std::make_shared<Buffer>(std::move(buffer)));
  }

  TimePoint now_;
  Tenant tenant_;
  Tenant other_;
  const std::unique_ptr<Device> device_ =
      OpenCpuDevice({.device_memory_bytes = 100 * kKiB, .cpu_threads = 1});
  Pool& pool_ = device_->device_pool();
  DerivedCache derived_;
  Scheduler scheduler_{
      {.max_queued_jobs = 5, .max_queued_bytes = 100}, [this] { return now_; }, pool_, derived_};
  std::map<JobId, Batch> running_;
  std::map<JobId, absl::Status> answers_;
};

TEST_F(SchedulerTest, HigherPrioritiesRunFirstAndEqualsInOrder) {
  for (const int priority : {0, INT32_MIN, 5, 0, INT32_MAX}) Add({.priority = priority});
  for (const JobId id : {5, 3, 1, 4, 2}) EXPECT_THAT(Start(), ElementsAre(id));
}

TEST_F(SchedulerTest, SmallJobsThatWaitTogetherStartTogether) {
  for (const bool small : {true, true, false, true}) Add({.small = small});
  Add({.priority = -1, .small = true});
  EXPECT_THAT(Start(), ElementsAre(1, 2));
  EXPECT_THAT(Start(), ElementsAre(3));
  EXPECT_THAT(Start(), ElementsAre(4));
  EXPECT_THAT(Start(), ElementsAre(5));
}

TEST_F(SchedulerTest, AFullQueueRefusesUntilAJobStarts) {
  for (int i = 0; i < 5; ++i) Add({});
  const absl::Status refusal = TryAdd({}).status();
  EXPECT_THAT(refusal, Fails(StatusCode::kResourceExhausted, "--max_queued_jobs"));
  EXPECT_TRUE(IsRetryable(refusal));
  Start();
  EXPECT_THAT(TryAdd({}), IsOk());
}

TEST_F(SchedulerTest, TheQueueIsBoundedInBytesToo) {
  Add({.inline_bytes = 60});
  EXPECT_TRUE(IsRetryable(TryAdd({.inline_bytes = 60}).status()));
  const absl::Status hopeless = TryAdd({.inline_bytes = 101}).status();
  EXPECT_THAT(hopeless, Fails(StatusCode::kResourceExhausted, "--max_queued_mib"));
  EXPECT_FALSE(IsRetryable(hopeless));
}

TEST_F(SchedulerTest, AnExpiredJobNeverStartsEvenBeforeTheTimerFires) {
  const JobId late = Add({.timeout = 1s});
  const JobId timely = Add({.timeout = 2s});
  now_ += 1s;
  EXPECT_THAT(Start(), ElementsAre(timely));
  EXPECT_THAT(answers_[late], Fails(StatusCode::kDeadlineExceeded, "before the job started"));
}

TEST_F(SchedulerTest, ADeadlineAnswersAWaitingOrARunningJobOnce) {
  const JobId running = Add({.timeout = 1s});
  const JobId waiting = Add({.timeout = 1s});
  Start();
  now_ += 999ms;
  scheduler_.Expire();
  EXPECT_THAT(answers_, IsEmpty());
  now_ += 1ms;
  scheduler_.Expire();
  scheduler_.Fail(running, absl::CancelledError());
  EXPECT_THAT(answers_[running], Fails(StatusCode::kDeadlineExceeded, "was running"));
  EXPECT_THAT(answers_[waiting], Fails(StatusCode::kDeadlineExceeded, "before"));
  EXPECT_EQ(pool_.used_bytes(), kKiB) << "a running job keeps its memory";
  Finish(running);
  EXPECT_EQ(scheduler_.load().running_jobs + scheduler_.load().queued_jobs, 0);
}

TEST_F(SchedulerTest, ACancelledJobNeverStarts) {
  const JobId id = Add({});
  scheduler_.Fail(id, absl::CancelledError());
  EXPECT_THAT(Start(), IsEmpty());
  EXPECT_TRUE(absl::IsCancelled(answers_[id]));
}

TEST_F(SchedulerTest, AJobWaitsForMemoryThatARunningOneWillFreeAndIsNotOvertaken) {
  AddDerived("points", 10);
  const JobId first = Add({.kib = 60});
  const JobId second = Add({.kib = 60});
  Add({.kib = 1});
  Start();
  EXPECT_THAT(Start(), IsEmpty());
  Finish(first);
  EXPECT_THAT(Start(), ElementsAre(second));
  EXPECT_EQ(derived_.bytes(), 10 * kKiB);
}

TEST_F(SchedulerTest, AJobDoesNotWaitForMemoryThatARunningOneWillKeep) {
  Add({.kib = 60, .kept_kib = 50});
  const JobId second = Add({.kib = 60});
  const JobId third = Add({});
  Start();
  EXPECT_THAT(Start(), ElementsAre(third));
  EXPECT_THAT(answers_[second], Fails(StatusCode::kResourceExhausted, "needs 61440 bytes"));
  EXPECT_THAT(answers_[second], Fails(StatusCode::kResourceExhausted, "the limit is 102400"));
}

TEST_F(SchedulerTest, ANewTensorWaitsForARunningJobsMemoryByTheSameRule) {
  const JobId running = Add({.kib = 60, .kept_kib = 20});
  Start();
  std::map<int, absl::Status> outcomes;
  for (const int kib : {70, 90}) {
    scheduler_.Reserve(tenant_, kib * kKiB, 0, [&, kib](const absl::StatusOr<Reservation>& memory) {
      outcomes[kib] = memory.status();
    });
  }
  EXPECT_THAT(outcomes,
              ElementsAre(testing::Pair(90, Fails(StatusCode::kResourceExhausted, "tensor"))));
  Finish(running);
  EXPECT_THAT(outcomes.at(70), IsOk());
}

TEST_F(SchedulerTest, DerivedDataIsEvictedOldestFirstAndOnlyIfUnused) {
  for (const char* key : {"in use", "old", "new"}) AddDerived(key, 30);
  const std::shared_ptr<const Buffer> held = derived_.Find("in use");
  derived_.Find("old");
  derived_.Find("new");
  const JobId id = Add({.kib = 35});
  EXPECT_THAT(Start(), ElementsAre(id));
  EXPECT_EQ(derived_.Find("old"), nullptr);
  EXPECT_EQ(derived_.bytes(), 60 * kKiB);
}

TEST_F(SchedulerTest, ABarrierWaitsForEarlierJobsOnly) {
  const JobId earlier = Add({});
  bool passed = false;
  EXPECT_THAT(scheduler_.AfterAcceptedJobs(tenant_, [&] { passed = true; }), IsOk());
  Add({});
  Start();
  EXPECT_FALSE(passed);
  Finish(earlier);
  EXPECT_TRUE(passed);
}

TEST_F(SchedulerTest, ABarrierIgnoresOtherTenantsAndPassesOnlyAfterTheOnesBeforeIt) {
  std::vector<int> passed;
  const auto barrier = [&](int number) {
    EXPECT_THAT(scheduler_.AfterAcceptedJobs(tenant_, [&, number] { passed.push_back(number); }),
                IsOk());
  };
  Add({.other = true});
  barrier(0);
  const JobId first = Add({});
  barrier(1);
  barrier(2);
  const JobId second = Add({});
  barrier(3);
  scheduler_.Fail(second, absl::CancelledError());
  EXPECT_THAT(passed, ElementsAre(0));
  scheduler_.Fail(first, absl::CancelledError());
  EXPECT_THAT(passed, ElementsAre(0, 1, 2, 3));
}

TEST_F(SchedulerTest, TenantsTakeTurnsWhateverTheirPrioritiesAndShareNoBatch) {
  for (int i = 0; i < 3; ++i) Add({.priority = 9, .small = i > 0});
  Add({.priority = -9, .small = true, .other = true});
  Add({.priority = -9, .other = true});
  EXPECT_THAT(Start(), ElementsAre(1));
  EXPECT_THAT(Start(), ElementsAre(4));
  EXPECT_THAT(Start(), ElementsAre(2, 3));
  EXPECT_THAT(Start(), ElementsAre(5));
}

TEST_F(SchedulerTest, TenantsGetEqualTimeWhateverTheirJobsLengthsAndSaveNoneUp) {
  const JobId alone = Add({});
  Start();
  now_ += 1h;
  Finish(alone);
  // Each always has a job waiting. One's take a hundred times as long as the other's.
  std::map<JobId, bool> is_other = {{Add({}), false}};
  Duration used[2] = {};
  for (int turn = 0; turn < 1000; ++turn) {
    const JobId id = Start().at(0);
    if (turn == 0) is_other[Add({.other = true})] = true;
    const bool other = is_other.at(id);
    is_other[Add({.other = other})] = other;
    const Duration length = other ? 1ms : 100ms;
    now_ += length;
    used[other] += length;
    Finish(id);
    ASSERT_LE(std::chrono::abs(used[0] - used[1]), 101ms) << "at turn " << turn;
  }
}

TEST_F(SchedulerTest, AJobThatWaitsForItsTenantsQuotaHoldsUpNoOtherTenant) {
  tenant_.quotas.memory_bytes = 30 * kKiB;
  const JobId first = Add({.kib = 20});
  Start();
  const JobId second = Add({.kib = 20});
  Add({.kib = 1});
  const JobId others = Add({.kib = 70, .other = true});
  EXPECT_THAT(Start(), ElementsAre(others));
  EXPECT_THAT(Start(), IsEmpty());
  Finish(first);
  EXPECT_THAT(Start(), ElementsAre(second));
  EXPECT_EQ(tenant_.device_memory, 20 * kKiB);
}

TEST_F(SchedulerTest, AQuotaEvictsOnlyItsOwnTenantsDerivedData) {
  tenant_.quotas.memory_bytes = 30 * kKiB;
  AddDerived("theirs", 20, &other_.device_memory);
  AddDerived("ours", 20, &tenant_.device_memory);
  const JobId id = Add({.kib = 20, .kept_kib = 20});
  EXPECT_THAT(Start(), ElementsAre(id));
  EXPECT_EQ(derived_.Find("ours"), nullptr);
  const JobId refused = Add({.kib = 20});
  EXPECT_THAT(Start(), IsEmpty());
  EXPECT_THAT(answers_[refused], Fails(StatusCode::kResourceExhausted, "--tenant_memory_mib"));
  EXPECT_NE(derived_.Find("theirs"), nullptr);
}

TEST_F(SchedulerTest, StoppingSaysWhichJobsNeverRanAndAnswersWaitingTensors) {
  const JobId running = Add({.kib = 60});
  Start();
  const JobId waiting = Add({});
  absl::Status tensor;
  scheduler_.Reserve(tenant_, 60 * kKiB, 0,
                     [&](const absl::StatusOr<Reservation>& memory) { tensor = memory.status(); });
  scheduler_.Stop(absl::UnavailableError("lost"));
  EXPECT_FALSE(IsNotRun(answers_.at(running)));
  EXPECT_TRUE(IsNotRun(answers_.at(waiting)));
  EXPECT_THAT(tensor, Fails(StatusCode::kUnavailable, "lost"));
}

TEST_F(SchedulerTest, AnExecutorPollsOnAfterAJobThatItDidNotGet) {
  std::atomic<int> clock_reads = 0;
  const auto clock = [&] {
    ++clock_reads;
    return now_;
  };
  Scheduler scheduler({.poll_time = 1s}, clock, pool_, derived_);
  const std::jthread executor([&] { scheduler.Take(); });
  EXPECT_TRUE(Eventually([&] { return clock_reads > 1; }));
  const auto expired = std::make_shared<Job>();
  expired->tenant = &tenant_;
  expired->deadline = now_;
  std::atomic<bool> answered = false;
  expired->done = [&](const absl::StatusOr<v1::RunResponse>& /*answer*/) { answered = true; };
  EXPECT_THAT(scheduler.Accept(expired), IsOk());
  scheduler.MarkReady(*expired);
  EXPECT_TRUE(Eventually([&] { return answered && scheduler.Offer([] {}); }));
  scheduler.Stop(absl::CancelledError());
}

TEST_F(SchedulerTest, ClosingRefusesNewJobsAndLetsAcceptedOnesRun) {
  const JobId id = Add({});
  scheduler_.Close(absl::UnavailableError("draining"));
  EXPECT_THAT(TryAdd({}), Fails(StatusCode::kUnavailable, "draining"));
  EXPECT_THAT(Start(), ElementsAre(id));
}

}  // namespace
}  // namespace kernelwire
