// Several addresses or names. A thread watches each replica, and another the names.
#include <algorithm>
#include <list>
#include <map>
#include <random>
#include <set>
#include <thread>
#include <tuple>

#include "client/cpp/addresses.h"
#include "client/cpp/errors.h"
#include "client/cpp/servers.h"

namespace kernelwire::client {
namespace {

using namespace std::chrono_literals;

// How often each replica is asked for its load, and how long it may take to answer.
constexpr auto kCheckPeriod = 1s;
constexpr auto kAnswerTime = 5s;
// How often names are resolved while all is well. While a replica is down it is at every check.
constexpr auto kResolvePeriod = 5s;
// Once one replica has answered, a survey waits no longer than this for the rest.
constexpr auto kStragglerTime = 2s;
// A home that holds tensors may be silent this long before new ones go elsewhere.
constexpr auto kHomePatience = 3s;
// A replica that has left its name, and is silent this long, is forgotten. So is a refusal.
constexpr auto kForgetTime = 10s;

TimePoint Now() { return std::chrono::steady_clock::now(); }

// A replica, with what the fleet knows of it.
struct Member {
  bool Ending() const { return Now() < refused_until && refusing_instance == replica->instance(); }
  bool Up() const { return failure.ok() && !Ending(); }
  int64_t Load() const { return replica->calls_begun - replica->calls_ended + others_jobs; }

  void SetFailure(absl::Status status) {
    if (failure.ok()) down_since = Now();
    failure = std::move(status);
  }

  std::shared_ptr<Replica> replica;
  bool listed = true;
  // Why it is taken to be down.
  absl::Status failure = absl::UnavailableError("no answer came in time");
  TimePoint down_since = Now();
  // The instance that last refused a job because it drains.
  std::string refusing_instance;
  TimePoint refused_until;
  int64_t others_jobs = 0;
  // When it was last chosen. At first that is random, so that clients spread their homes.
  int64_t turn = -int64_t{std::random_device()()};
  // When the last finished check began.
  TimePoint checked;
  bool check_now = false;
  // Set by the watcher as it ends.
  bool forgotten = false;
  std::jthread watcher;
};

class Fleet final : public Servers {
 public:
  Fleet(std::vector<Endpoint> entries, const ConnectOptions& options)
      : entries_(std::move(entries)),
        options_(options),
        resolver_(options.resolver ? options.resolver : Resolve),
        resolved_(entries_.size()),
        follower_([this](const std::stop_token& stop) { Follow(stop); }) {}

  ~Fleet() override {
    follower_ = {};
    // Joined after the lock is given up.
    std::vector<std::jthread> watchers;
    const MutexLock lock(mutex_);
    for (Member& member : members_) {
      watchers.emplace_back(std::move(member.watcher)).request_stop();
    }
  }

  std::shared_ptr<Replica> Only() const override { return nullptr; }

  std::shared_ptr<Replica> Holder(const std::string& handle) override {
    const MutexLock lock(mutex_);
    const Member* silent = nullptr;
    for (const Member& member : members_) {
      if (handle.empty() || !member.replica->Has(handle)) continue;
      if (member.failure.ok()) return member.replica;
      if (member.listed) silent = &member;
    }
    if (silent != nullptr) return silent->replica;
    if (home_ == nullptr || (!home_->Up() && MayLeave(*home_))) home_ = &Choose({});
    return home_->replica;
  }

  std::shared_ptr<Replica> LeastBusy(const std::set<const Replica*>& avoid) override {
    const MutexLock lock(mutex_);
    return Choose(avoid).replica;
  }

  std::vector<std::shared_ptr<Replica>> Serving() const override {
    const MutexLock lock(mutex_);
    std::vector<std::shared_ptr<Replica>> replicas;
    replicas.reserve(serving_.size());
    for (const Member* member : serving_) replicas.push_back(member->replica);
    return replicas;
  }

  std::vector<std::shared_ptr<Replica>> Answering() const override {
    const MutexLock lock(mutex_);
    std::vector<std::shared_ptr<Replica>> replicas;
    for (const Member& member : members_) {
      if (member.failure.ok()) replicas.push_back(member.replica);
    }
    return replicas;
  }

  absl::Status Survey(Deadline deadline) override {
    const TimePoint started = Now();
    absl::Status failure = ResolveAll();
    const auto awaited = [&](const Member& each) { return each.listed && each.checked < started; };
    const auto found = [&](const Member& each) { return each.checked >= started && each.Up(); };
    const MutexLock lock(mutex_);
    for (Member& member : members_) member.check_now = true;
    changed_.notify_all();
    while (std::ranges::any_of(members_, awaited) && Deadline::clock::now() < deadline) {
      if (std::ranges::any_of(members_, found)) {
        deadline = std::min(deadline, DeadlineAfter(kStragglerTime));
      }
      changed_.wait_until(mutex_, std::min(deadline, DeadlineAfter(kCheckPeriod)));
    }
    if (!serving_.empty()) return absl::OkStatus();
    for (const Member& member : members_) {
      // One that answered says more than one that is not there.
      const bool telling = failure.ok() || !NeverConnected(member.failure);
      if (member.listed && !member.failure.ok() && telling) failure = member.failure;
    }
    return failure.ok() ? absl::UnavailableError("every replica is draining") : failure;
  }

  void Failed(const Replica& replica, const absl::Status& failure) override {
    const MutexLock lock(mutex_);
    for (Member& member : members_) {
      if (member.replica.get() != &replica) continue;
      if (WasNotRun(failure) && !NeverConnected(failure)) {
        member.refusing_instance = replica.instance();
        member.refused_until = Now() + kForgetTime;
      } else {
        member.SetFailure(failure);
        member.check_now = true;
      }
    }
    Update();
  }

  void Close() override {
    follower_ = {};
    std::vector<std::shared_ptr<Replica>> replicas;
    {
      const MutexLock lock(mutex_);
      for (const Member& member : members_) replicas.push_back(member.replica);
    }
    for (const std::shared_ptr<Replica>& replica : replicas) replica->Close();
  }

 private:
  Member& Choose(const std::set<const Replica*>& avoid) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    // With none serving, an attempt fails at once or finds one that is back.
    const std::vector<Member*>& members = serving_.empty() ? listed_ : serving_;
    Member* const best = std::ranges::min(members, {}, [&](const Member* each) {
      return std::tuple(avoid.contains(each->replica.get()), each->Load(), each->turn);
    });
    best->turn = ++last_turn_;
    return *best;
  }

  // Whether to give up a home that is down, and with it the tensors that it holds.
  bool MayLeave(const Member& home) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!home.listed) return true;
    return !serving_.empty() && (home.Ending() || Now() - home.down_since >= kHomePatience ||
                                 !home.replica->leases().AnyHeld());
  }

  void Update() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    listed_.clear();
    serving_.clear();
    // One server may have several addresses.
    std::set<std::string> instances;
    for (Member& member : members_) {
      if (!member.listed) continue;
      listed_.push_back(&member);
      if (member.Up() && instances.insert(member.replica->instance()).second) {
        serving_.push_back(&member);
      }
    }
    changed_.notify_all();
  }

  // Brings the members up to date. A name that fails to resolve keeps its last addresses.
  absl::Status ResolveAll() {
    const MutexLock resolving(resolving_);
    absl::Status failure;
    std::map<std::string, Endpoint> wanted;
    for (size_t i = 0; i < entries_.size(); ++i) {
      const Endpoint& entry = entries_[i];
      if (!IsName(entry.address)) {
        wanted.emplace(entry.address, entry);
        continue;
      }
      absl::StatusOr<std::vector<std::string>> addresses = resolver_(entry.address);
      if (addresses.ok() && addresses->empty()) {
        addresses = absl::UnavailableError("the name has no address");
      }
      failure.Update(addresses.status());
      if (addresses.ok()) resolved_[i] = *std::move(addresses);
      for (const std::string& address : resolved_[i]) {
        wanted.emplace(address, Endpoint{address, entry.credentials, entry.address});
      }
    }

    std::list<Member> forgotten;
    const MutexLock lock(mutex_);
    for (auto next = members_.begin(); next != members_.end();) {
      const auto member = next++;
      if (member->forgotten) {
        if (home_ == &*member) home_ = nullptr;
        forgotten.splice(forgotten.end(), members_, member);
      } else {
        member->listed = wanted.erase(member->replica->endpoint().address) > 0;
      }
    }
    for (const auto& [address, endpoint] : wanted) {
      Member& member = members_.emplace_back(std::make_shared<Replica>(endpoint, options_));
      member.watcher =
          std::jthread([this, &member](const std::stop_token& stop) { Watch(stop, member); });
    }
    Update();
    return failure;
  }

  void Follow(const std::stop_token& stop) {
    for (TimePoint resolved = Now();;) {
      {
        const MutexLock lock(mutex_);
        changed_.wait_for(mutex_, stop, kCheckPeriod, [] { return false; });
        if (stop.stop_requested()) return;
        const bool well = std::ranges::all_of(listed_, &Member::Up);
        if (well && Now() - resolved < kResolvePeriod) continue;
      }
      ResolveAll().IgnoreError();
      resolved = Now();
    }
  }

  void Watch(const std::stop_token& stop, Member& member) {
    Replica& replica = *member.replica;
    while (!stop.stop_requested()) {
      const TimePoint started = Now();
      const int64_t ended = replica.calls_ended;
      const absl::StatusOr<v1::ServerInfo> info = replica.Describe(DeadlineAfter(kAnswerTime));
      // Any job that was in flight at some time during the check may be in the count.
      const int64_t ours = replica.calls_begun - ended;

      const MutexLock lock(mutex_);
      const Endpoint& endpoint = replica.endpoint();
      member.SetFailure(endpoint.credentials->Explain(info.status(), endpoint.address));
      member.others_jobs =
          info.ok() ? std::max<int64_t>(info->queued_jobs() + info->running_jobs() - ours, 0) : 0;
      member.checked = started;
      Update();
      member.forgotten = !member.listed && !info.ok() && Now() - member.down_since > kForgetTime;
      if (member.forgotten) break;
      changed_.wait_for(mutex_, stop, kCheckPeriod,
                        [&] { return std::exchange(member.check_now, false); });
    }
    replica.Close();
  }

  const std::vector<Endpoint> entries_;
  const ConnectOptions options_;
  const Resolver resolver_;

  Mutex resolving_;
  // What each entry stood for when it last resolved.
  std::vector<std::vector<std::string>> resolved_ ABSL_GUARDED_BY(resolving_);

  mutable Mutex mutex_;
  ConditionVariable changed_;
  std::list<Member> members_ ABSL_GUARDED_BY(mutex_);
  // Never empty once a survey has succeeded.
  std::vector<Member*> listed_ ABSL_GUARDED_BY(mutex_);
  std::vector<Member*> serving_ ABSL_GUARDED_BY(mutex_);
  Member* home_ ABSL_GUARDED_BY(mutex_) = nullptr;
  int64_t last_turn_ ABSL_GUARDED_BY(mutex_) = 0;
  std::jthread follower_;
};

}  // namespace

std::unique_ptr<Servers> CreateFleet(std::vector<Endpoint> entries, const ConnectOptions& options) {
  return std::make_unique<Fleet>(std::move(entries), options);
}

}  // namespace kernelwire::client
