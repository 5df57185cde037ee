#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "kernels/runtime/arithmetic.h"
#include "kernels/runtime/device.h"
#include "kernels/runtime/mutex.h"
#include "server/engine/barriers.h"
#include "server/engine/clock.h"
#include "server/engine/derived_cache.h"
#include "server/engine/job.h"
#include "server/engine/turns.h"

namespace kernelwire {

// Follows each job from acceptance to its end, and decides what runs next. It has no threads of its
// own, and answers jobs on its callers', with no lock held. Thread-safe.
//
// Tenants take turns. A tenant's waiting job with the highest priority runs first, and equals run
// in order. If it does not fit, it waits only when running jobs will free enough, and holds up the
// rest so that small jobs cannot starve it. Otherwise derived data is evicted, and failing that the
// job is refused. The same goes for a tenant's quota, but then only its own jobs are held up.
class Scheduler {
 public:
  struct Options {
    // Limits on jobs that are accepted and have not started, and tensors that wait for memory.
    int64_t max_queued_jobs = 4096;
    int64_t max_queued_bytes = kGiB;
    // How long one idle executor polls before it sleeps. Waking it costs tens of microseconds.
    Duration poll_time{};
  };

  struct Load {
    int64_t queued_jobs = 0;
    int64_t running_jobs = 0;
    CacheCounts derived;
  };

  Scheduler(const Options& options, Clock clock, Pool& pool, DerivedCache& derived);

  // Gives a checked job its id and a place in the queue. If this fails, the job is not answered.
  absl::Status Accept(const std::shared_ptr<Job>& job);
  // Lets an accepted job run, once it is planned and sized.
  void MarkReady(Job& job);
  // Answers the job with `status`, unless it has been answered. It never starts after this.
  void Fail(JobId id, const absl::Status& status);

  // The next jobs to run: one, or several small ones. Empty if none can start now.
  Batch TryTake();
  // Blocks until there are some. Empty after Stop().
  Batch Take();
  // The jobs of a batch have finished and freed their memory.
  void Retire(const Batch& batch);

  // Reserves memory for a tensor by the same rule as for a job. Calls `done` once, perhaps before
  // returning. Until then the request holds `inline_bytes` of data.
  using ReserveCallback = std::function<void(absl::StatusOr<Reservation>)>;
  void Reserve(Tenant& tenant, int64_t bytes, int64_t inline_bytes, ReserveCallback done);

  // Has the executor that is polling run `errand`, which must be brief. False if none is.
  bool Offer(std::function<void()> errand);

  // Fails the jobs whose deadline has passed.
  void Expire();
  // Returns at the earliest deadline or after `limit`, and false after Stop().
  bool WaitForDeadline(Duration limit);

  // Calls `done` once every job of the tenant's that was accepted so far has ended, unless this
  // fails.
  absl::Status AfterAcceptedJobs(Tenant& tenant, std::function<void()> done);

  // Refuses new jobs and tensors with `reason` from now on.
  void Close(absl::Status reason);
  // Closes, fails every job with `reason`, and ends the waits.
  void Stop(const absl::Status& reason);

  Load load() const;

 private:
  // One tenant's part.
  struct Lane : Turns::Lane {
    Tenant* tenant = nullptr;
    int64_t queued_jobs = 0;
    int64_t queued_bytes = 0;
    int64_t transient_bytes = 0;
    Barriers barriers;
  };
  struct WaitingTensor {
    Lane* lane;
    int64_t bytes;
    int64_t inline_bytes;
    ReserveCallback done;
  };
  // Memory, a refusal, or neither if the caller must wait.
  struct Admission {
    absl::Status status;
    std::optional<Reservation> memory;
    // Whether the wait is for the pool, and not for the tenant's quota.
    bool holds_up_others = false;
  };
  struct Entry {
    std::shared_ptr<Job> job;
    Lane* lane = nullptr;
    bool running = false;
    // What the job gives back to the pool when it ends.
    int64_t transient_bytes = 0;
  };
  using Entries = std::map<JobId, Entry>;
  // Runs its callbacks when it is destroyed, which is after any lock that is declared later.
  class Deferred;

  Lane& LaneOf(Tenant& tenant) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Takes a place in the queue, unless the server's or the tenant's is full.
  absl::Status JoinQueue(Lane& lane, int64_t inline_bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void LeaveQueue(Lane& lane, int64_t inline_bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Batch TakeLocked(Deferred& deferred) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Starts the lane's next jobs. Returns false if one of them holds up every lane.
  bool Fill(Lane& lane, Batch& batch, TimePoint now, Deferred& deferred)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Admission Admit(Lane& lane, Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Admission Admit(Lane& lane, absl::string_view what, int64_t bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns false if the tensor must wait, and otherwise answers it.
  bool AdmitTensor(WaitingTensor& tensor, Deferred& deferred) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AdmitTensors(Deferred& deferred) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Start(Entry& entry, int64_t reserved_bytes, TimePoint now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FailLocked(Entries::iterator entry, const absl::Status& status, Deferred& deferred)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Dequeue(const Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Remove(Entries::iterator entry, Deferred& deferred) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WakeExecutor() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns false if the time ran out, and true if a job or an errand came.
  bool Poll() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options options_;
  const Clock clock_;
  Pool& pool_;
  DerivedCache& derived_;

  mutable Mutex mutex_;
  ConditionVariable work_changed_;
  ConditionVariable deadlines_changed_;
  Entries entries_ ABSL_GUARDED_BY(mutex_);
  std::map<const Tenant*, Lane> lanes_ ABSL_GUARDED_BY(mutex_);
  Turns turns_ ABSL_GUARDED_BY(mutex_);
  std::set<std::pair<TimePoint, JobId>> deadlines_ ABSL_GUARDED_BY(mutex_);
  std::vector<WaitingTensor> tensors_ ABSL_GUARDED_BY(mutex_);
  JobId last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  Load load_ ABSL_GUARDED_BY(mutex_);
  int64_t queued_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t transient_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  TimePoint next_wake_ ABSL_GUARDED_BY(mutex_) = kNever;
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  // Whether an executor is in Poll(), and the errand that it has been given.
  bool has_poller_ ABSL_GUARDED_BY(mutex_) = false;
  std::function<void()> errand_ ABSL_GUARDED_BY(mutex_);
  // True until something is wanted of that executor.
  std::atomic<bool> polling_ = false;
};

}  // namespace kernelwire
