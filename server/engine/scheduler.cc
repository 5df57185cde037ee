#include "server/engine/scheduler.h"

#include <algorithm>
#include <thread>

#include "server/engine/job_memory.h"
#include "server/engine/not_run.h"

namespace kernelwire {
namespace {

// A batch is answered when its last job is done, so a longer one would delay the first.
constexpr size_t kMaxBatchJobs = 64;

// For each tenant. One waits even after its call is cancelled.
constexpr int64_t kMaxBarriers = 4096;

thread_local bool on_errand = false;

Turns::Rank Rank(const Job& job) { return {-int64_t{job.request.priority()}, job.id}; }

absl::Status Expired(bool running) {
  return absl::DeadlineExceededError(running ? "the deadline passed while the job was running"
                                             : "the deadline passed before the job started");
}

// Refuses `more` of `unit` in a queue that has `held` of them.
absl::Status CheckRoom(int64_t held, int64_t more, int64_t limit, absl::string_view unit,
                       absl::string_view flag) {
  if (more <= limit - held) return absl::OkStatus();
  if (more > limit) {
    return ResourceExhausted("the request has ", more, " ", unit, ", but the limit is ", limit,
                             " (", flag, ")");
  }
  return MarkRetryable(
      ResourceExhausted("the queue is full with ", held, " ", unit, " (", flag, ")"));
}

absl::Status OverQuota(absl::string_view what, int64_t bytes, const Tenant& tenant) {
  const absl::Status status =
      ResourceExhausted(what, " needs ", bytes, " bytes of device memory, but the tenant holds ",
                        tenant.device_memory.load(), " and its limit is ",
                        tenant.quotas.memory_bytes, " (--tenant_memory_mib)");
  return bytes <= tenant.quotas.memory_bytes ? MarkRetryable(status) : status;
}

bool MakesHandles(const Job& job) {
  return std::ranges::find(job.slots, Slot::Role::kKept, &Slot::role) != job.slots.end();
}

}  // namespace

class Scheduler::Deferred {
 public:
  Deferred() = default;
  Deferred(const Deferred&) = delete;
  Deferred& operator=(const Deferred&) = delete;
  ~Deferred() {
    for (const std::function<void()>& callback : callbacks_) callback();
  }

  void Add(std::function<void()> callback) { callbacks_.push_back(std::move(callback)); }
  void Add(std::vector<std::function<void()>> callbacks) {
    std::ranges::move(callbacks, std::back_inserter(callbacks_));
  }
  bool empty() const { return callbacks_.empty(); }

 private:
  std::vector<std::function<void()>> callbacks_;
};

Scheduler::Scheduler(const Options& options, Clock clock, Pool& pool, DerivedCache& derived)
    : options_(options), clock_(std::move(clock)), pool_(pool), derived_(derived) {}

absl::Status Scheduler::Accept(const std::shared_ptr<Job>& job) {
  const MutexLock lock(mutex_);
  KW_RETURN_IF_ERROR(closed_);
  Lane& lane = LaneOf(*job->tenant);
  KW_RETURN_IF_ERROR(JoinQueue(lane, job->inline_bytes));
  job->id = ++last_id_;
  entries_.emplace_hint(entries_.end(), job->id, Entry{job, &lane});
  lane.barriers.Begin(job->id);
  ++load_.queued_jobs;
  if (job->deadline != kNever) {
    deadlines_.emplace(job->deadline, job->id);
    if (job->deadline < next_wake_) deadlines_changed_.notify_one();
  }
  return absl::OkStatus();
}

void Scheduler::MarkReady(Job& job) {
  const MutexLock lock(mutex_);
  const auto entry = entries_.find(job.id);
  if (entry == entries_.end()) return;
  job.ready = clock_();
  turns_.Add(*entry->second.lane, Rank(job), job.ready);
  WakeExecutor();
}

void Scheduler::Fail(JobId id, const absl::Status& status) {
  Deferred deferred;
  const MutexLock lock(mutex_);
  if (const auto entry = entries_.find(id); entry != entries_.end()) {
    FailLocked(entry, status, deferred);
    WakeExecutor();
  }
}

Batch Scheduler::TryTake() {
  Deferred deferred;
  const MutexLock lock(mutex_);
  return TakeLocked(deferred);
}

Batch Scheduler::Take() {
  for (bool may_poll = options_.poll_time > Duration::zero();;) {
    Deferred deferred;
    const MutexLock lock(mutex_);
    Batch batch = TakeLocked(deferred);
    if (!batch.jobs.empty() || stopped_) return batch;
    if (!deferred.empty()) continue;
    if (std::exchange(may_poll, false) && !has_poller_) {
      may_poll = Poll();
    } else {
      work_changed_.wait(mutex_);
    }
  }
}

void Scheduler::Retire(const Batch& batch) {
  Deferred deferred;
  const MutexLock lock(mutex_);
  Lane& lane = LaneOf(*batch.jobs.front()->tenant);
  Turns::FinishBatch(lane, clock_());
  for (const std::shared_ptr<Job>& job : batch.jobs) {
    const auto entry = entries_.find(job->id);
    --load_.running_jobs;
    transient_bytes_ -= entry->second.transient_bytes;
    lane.transient_bytes -= entry->second.transient_bytes;
    Remove(entry, deferred);
  }
  AdmitTensors(deferred);
}

void Scheduler::Reserve(Tenant& tenant, int64_t bytes, int64_t inline_bytes, ReserveCallback done) {
  Deferred deferred;
  const MutexLock lock(mutex_);
  WaitingTensor tensor{&LaneOf(tenant), bytes, inline_bytes, std::move(done)};
  absl::Status status = closed_;
  if (status.ok()) {
    if (AdmitTensor(tensor, deferred)) return;
    status = JoinQueue(*tensor.lane, inline_bytes);
  }
  if (status.ok()) {
    tensors_.push_back(std::move(tensor));
  } else {
    deferred.Add([status, done = std::move(tensor.done)] { done(MarkNotRun(status)); });
  }
}

bool Scheduler::Offer(std::function<void()> errand) {
  if (!polling_) return false;
  const MutexLock lock(mutex_);
  if (!polling_.exchange(false)) return false;
  errand_ = std::move(errand);
  return true;
}

void Scheduler::Expire() {
  const TimePoint now = clock_();
  Deferred deferred;
  const MutexLock lock(mutex_);
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    const auto entry = entries_.find(deadlines_.extract(deadlines_.begin()).value().second);
    FailLocked(entry, Expired(entry->second.running), deferred);
  }
  if (!deferred.empty()) WakeExecutor();
}

bool Scheduler::WaitForDeadline(Duration limit) {
  const TimePoint now = clock_();
  const MutexLock lock(mutex_);
  next_wake_ = std::min(now + limit, deadlines_.empty() ? kNever : deadlines_.begin()->first);
  if (!stopped_) deadlines_changed_.wait_for(mutex_, next_wake_ - now);
  return !stopped_;
}

absl::Status Scheduler::AfterAcceptedJobs(Tenant& tenant, std::function<void()> done) {
  Deferred deferred;
  const MutexLock lock(mutex_);
  Barriers& barriers = LaneOf(tenant).barriers;
  if (barriers.size() >= kMaxBarriers) {
    return MarkRetryable(ResourceExhausted("the tenant has ", kMaxBarriers,
                                           " calls waiting for its jobs, which is the limit"));
  }
  deferred.Add(barriers.Add(std::move(done)));
  return absl::OkStatus();
}

void Scheduler::Close(absl::Status reason) {
  const MutexLock lock(mutex_);
  closed_.Update(std::move(reason));
}

void Scheduler::Stop(const absl::Status& reason) {
  Deferred deferred;
  const MutexLock lock(mutex_);
  closed_.Update(reason);
  stopped_ = true;
  polling_ = false;
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    FailLocked(entry++, reason, deferred);
  }
  AdmitTensors(deferred);
  work_changed_.notify_all();
  deadlines_changed_.notify_all();
}

Scheduler::Load Scheduler::load() const {
  const MutexLock lock(mutex_);
  return load_;
}

Scheduler::Lane& Scheduler::LaneOf(Tenant& tenant) {
  Lane& lane = lanes_[&tenant];
  lane.tenant = &tenant;
  return lane;
}

absl::Status Scheduler::JoinQueue(Lane& lane, int64_t inline_bytes) {
  constexpr absl::string_view kBytes = "bytes of inline inputs";
  const Quotas& quotas = lane.tenant->quotas;
  KW_RETURN_IF_ERROR(CheckRoom(lane.queued_bytes, inline_bytes, quotas.queued_bytes, kBytes,
                               "--tenant_queued_mib"));
  KW_RETURN_IF_ERROR(CheckRoom(queued_bytes_, inline_bytes, options_.max_queued_bytes, kBytes,
                               "--max_queued_mib"));
  KW_RETURN_IF_ERROR(
      CheckRoom(lane.queued_jobs, 1, quotas.queued_jobs, "jobs", "--tenant_queued_jobs"));
  KW_RETURN_IF_ERROR(CheckRoom(load_.queued_jobs + std::ssize(tensors_), 1,
                               options_.max_queued_jobs, "jobs", "--max_queued_jobs"));
  ++lane.queued_jobs;
  lane.queued_bytes += inline_bytes;
  queued_bytes_ += inline_bytes;
  return absl::OkStatus();
}

void Scheduler::LeaveQueue(Lane& lane, int64_t inline_bytes) {
  --lane.queued_jobs;
  lane.queued_bytes -= inline_bytes;
  queued_bytes_ -= inline_bytes;
}

Batch Scheduler::TakeLocked(Deferred& deferred) {
  Batch batch;
  if (turns_.empty()) return batch;
  const TimePoint now = clock_();
  for (Turns::Lane* lane : turns_.Order(now)) {
    // The executor that frees the memory comes back for a job that waits, so none needs waking.
    const bool others_may_start = Fill(static_cast<Lane&>(*lane), batch, now, deferred);
    if (!batch.jobs.empty()) {
      turns_.StartBatch(*lane, now);
      if (others_may_start) WakeExecutor();
      break;
    }
    if (!others_may_start) break;
  }
  return batch;
}

bool Scheduler::Fill(Lane& lane, Batch& batch, TimePoint now, Deferred& deferred) {
  while (!lane.empty() && batch.jobs.size() < kMaxBatchJobs) {
    const auto entry = entries_.find(lane.front());
    Job& job = *entry->second.job;
    if (job.deadline <= now) {
      FailLocked(entry, Expired(/*running=*/false), deferred);
      continue;
    }
    if (!batch.jobs.empty()) {
      const Job& first = *batch.jobs.front();
      if (!first.small || !job.small || job.request.priority() != first.request.priority()) break;
    }
    Admission admission = Admit(lane, job);
    if (!admission.status.ok()) {
      FailLocked(entry, admission.status, deferred);
      continue;
    }
    if (!admission.memory.has_value()) return !admission.holds_up_others;
    Start(entry->second, admission.memory->bytes(), now);
    batch.memory.Merge(*std::move(admission.memory));
    batch.jobs.push_back(entry->second.job);
  }
  return true;
}

Scheduler::Admission Scheduler::Admit(Lane& lane, Job& job) {
  if (absl::Status room = lane.tenant->CheckHandleRoom(); !room.ok() && MakesHandles(job)) {
    return {std::move(room)};
  }
  if (absl::Status room = lane.tenant->CheckReplyRoom(); !room.ok() && job.returned_bytes > 0) {
    return {std::move(room)};
  }
  int64_t bytes = job.memory_bytes;
  for (Derived& derived : job.derived) {
    if (!derived.sources.empty()) derived.data = derived_.Find(derived.key);
    derived.cached = derived.data != nullptr;
    if (!derived.cached) bytes += pool_.Footprint(derived.bytes);
  }
  return Admit(lane, "the job", bytes);
}

Scheduler::Admission Scheduler::Admit(Lane& lane, absl::string_view what, int64_t bytes) {
  Tenant& tenant = *lane.tenant;
  if (bytes > pool_.budget_bytes()) return {OutOfMemory(what, bytes, pool_)};
  if (bytes > tenant.quotas.memory_bytes) return {OverQuota(what, bytes, tenant)};
  for (;;) {
    const int64_t excess = tenant.device_memory + bytes - tenant.quotas.memory_bytes;
    if (excess <= 0) break;
    if (excess <= lane.transient_bytes) return {};
    if (!derived_.Evict(excess - lane.transient_bytes, &tenant.device_memory)) {
      return {OverQuota(what, bytes, tenant)};
    }
  }
  for (;;) {
    if (std::optional<Reservation> memory = pool_.Reserve(bytes, &tenant.device_memory)) {
      return {.memory = std::move(memory)};
    }
    const int64_t shortfall = bytes - pool_.free_bytes() - transient_bytes_;
    if (shortfall > 0 && !derived_.Evict(shortfall)) return {OutOfMemory(what, bytes, pool_)};
    if (shortfall <= 0 && transient_bytes_ > 0) return {.holds_up_others = true};
  }
}

bool Scheduler::AdmitTensor(WaitingTensor& tensor, Deferred& deferred) {
  const absl::Status status = stopped_ ? closed_ : tensor.lane->tenant->CheckHandleRoom();
  const auto admission = std::make_shared<Admission>(
      status.ok() ? Admit(*tensor.lane, "the tensor", tensor.bytes) : Admission{status});
  if (admission->status.ok() && !admission->memory.has_value()) return false;
  deferred.Add([admission, done = std::move(tensor.done)] {
    if (admission->memory.has_value()) {
      done(*std::move(admission->memory));
    } else {
      done(MarkNotRun(admission->status));
    }
  });
  return true;
}

void Scheduler::AdmitTensors(Deferred& deferred) {
  for (WaitingTensor& tensor : std::exchange(tensors_, {})) {
    if (AdmitTensor(tensor, deferred)) {
      LeaveQueue(*tensor.lane, tensor.inline_bytes);
    } else {
      tensors_.push_back(std::move(tensor));
    }
  }
}

void Scheduler::Start(Entry& entry, int64_t reserved_bytes, TimePoint now) {
  Job& job = *entry.job;
  Dequeue(entry);
  job.started = now;
  entry.running = true;
  // New derived data counts, since it can be evicted once the job is over.
  entry.transient_bytes = reserved_bytes - job.kept_bytes;
  transient_bytes_ += entry.transient_bytes;
  entry.lane->transient_bytes += entry.transient_bytes;
  ++load_.running_jobs;
  for (const Derived& derived : job.derived) {
    ++(derived.cached ? load_.derived.hits : load_.derived.misses);
  }
}

void Scheduler::FailLocked(Entries::iterator entry, const absl::Status& status,
                           Deferred& deferred) {
  std::shared_ptr<Job> job = entry->second.job;
  if (job->ClaimAnswer()) {
    // The job goes first, so that what it held is free by the time of the answer.
    deferred.Add([job, status = entry->second.running ? status : MarkNotRun(status)]() mutable {
      const JobCallback done = std::move(job->done);
      job.reset();
      done(status);
    });
  }
  if (!entry->second.running) {
    Dequeue(entry->second);
    Remove(entry, deferred);
  }
}

void Scheduler::Dequeue(const Entry& entry) {
  turns_.Remove(*entry.lane, Rank(*entry.job));
  LeaveQueue(*entry.lane, entry.job->inline_bytes);
  --load_.queued_jobs;
}

void Scheduler::Remove(Entries::iterator entry, Deferred& deferred) {
  deadlines_.erase({entry->second.job->deadline, entry->first});
  deferred.Add(entry->second.lane->barriers.End(entry->first));
  entries_.erase(entry);
}

void Scheduler::WakeExecutor() {
  // The executor that is on an errand looks for work next.
  if (!turns_.empty() && !on_errand && !polling_.exchange(false)) work_changed_.notify_one();
}

bool Scheduler::Poll() {
  has_poller_ = true;
  polling_ = true;
  mutex_.unlock();
  const TimePoint give_up = clock_() + options_.poll_time;
  while (polling_ && clock_() < give_up) std::this_thread::yield();
  // Whoever ended the polling still has the lock, and blocking on it would be a sleep after all.
  while (!mutex_.try_lock()) std::this_thread::yield();
  const bool wanted = !polling_.exchange(false);
  has_poller_ = false;
  const std::function<void()> errand = std::exchange(errand_, nullptr);
  if (errand == nullptr) return wanted;
  mutex_.unlock();
  on_errand = true;
  errand();
  on_errand = false;
  mutex_.lock();
  return true;
}

}  // namespace kernelwire
