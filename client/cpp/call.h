// A job on its way, through all of its attempts.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "client/cpp/replica.h"
#include "client/cpp/retries.h"
#include "kernelwire/client.h"

namespace kernelwire::client {

// A handle that the client makes again by itself, after a restart or on another replica. Calls may
// share a recipe, and the handle is released with the last of them and the recipe. Thread-safe.
class Recipe {
 public:
  virtual ~Recipe() = default;

  // The handle on a replica, which is made if need be.
  absl::StatusOr<Handle> On(Replica& replica, Deadline deadline);

 private:
  // Makes one attempt, through `replica.rpc()`, and returns what `replica.Hold` gives.
  virtual absl::StatusOr<Handle> Make(Replica& replica, Deadline deadline) = 0;

  Mutex making_;
  Handle handle_ ABSL_GUARDED_BY(making_);
};

// An array that is uploaded to whichever replica needs it.
class ArrayRecipe final : public Recipe {
 public:
  ArrayRecipe(ArrayView array, Bulk::Progress progress)
      : array_(std::move(array)), progress_(std::move(progress)) {}

  // Stops reading the caller's memory. Without `copy`, the array cannot be uploaded again.
  void Detach(bool copy);

 private:
  absl::StatusOr<Handle> Make(Replica& replica, Deadline deadline) override;

  std::optional<ArrayView> array_;
  std::vector<std::byte> copy_;
  const Bulk::Progress progress_;
};

// One thread has it at a time.
struct Call {
  // Each attempt puts the recipe's handle in `field`, which is a part of the request.
  struct Need {
    std::shared_ptr<Recipe> recipe;
    std::string* field;
    Handle supplied;
  };

  explicit Call(CallOptions options) : options(std::move(options)) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() { Leave(); }

  // Whether the job does no harm if it runs twice.
  bool Repeatable() const;
  // Whether any replica can take it.
  bool Stateless() const;

  // Counts the call in the load of `replica`, until it leaves.
  void Join();
  void Leave();

  // Writes the needed handles into the request, and makes those that the replica lacks.
  absl::Status Supply();
  // Whether the missing handle may be one to make again, which Supply finds out.
  bool SuspectARestart(const absl::Status& not_found);
  // Lets go of the arguments' memory.
  void End();

  const CallOptions options;
  const TimePoint started = std::chrono::steady_clock::now();
  const Deadline deadline = DeadlineAfter(options.timeout);
  v1::RunStreamRequest request;
  // Keeps the resident arguments until the end.
  std::vector<Handle> arguments;
  std::vector<Need> needs;
  // Those of the needs that read the caller's memory.
  std::vector<std::shared_ptr<ArrayRecipe>> borrowed;
  // Set for a job that goes to the home although it names no tensor and keeps none.
  bool at_home = false;

  // Of the current attempt.
  std::shared_ptr<Replica> replica;
  Backoff backoff;
  // The addresses where an attempt was sent and never answered.
  std::set<std::string> lost_on;
  // The replicas that lacked the memory for it.
  std::set<const Replica*> too_full;
  // Whether the current attempt went without waiting for the release of dropped tensors.
  bool may_overtake = false;
  // The replicas where such an attempt lacked memory, so that the next must wait.
  std::set<const Replica*> flush_on;

 private:
  bool joined_ = false;
  absl::Status not_found_;
  int suspicions_ = 0;
};

}  // namespace kernelwire::client
