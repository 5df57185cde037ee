#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "client/cpp/rpc.h"
#include "kernels/runtime/mutex.h"

namespace kernelwire::client {

// It is released soon after its last copy goes.
using Handle = std::shared_ptr<const std::string>;

// The start of the server that made a handle.
inline std::string_view InstanceOf(std::string_view handle) {
  return handle.substr(0, handle.find('-'));
}

// Keeps a replica's handles alive, and releases those that are dropped. Thread-safe. Destruction
// releases all of them.
class Leases {
 public:
  // The thread that renews calls `catch_up` after NoteRestart.
  Leases(Rpc rpc, std::function<void()> catch_up);
  ~Leases();

  // Takes ownership of a new handle.
  Handle Hold(std::string handle, int64_t bytes);
  bool AnyHeld() const;

  // Renews often enough for leases of this length.
  void SetDuration(Seconds lease);
  void NoteRestart();

  // Releases what has been dropped, and returns once the server has.
  void Flush();
  // The same, but only if much memory is waiting, which the next call may need.
  void MakeRoom();
  // Whether a call that is sent now could overtake the release of some memory.
  bool Releasing() const { return state_->dropped_bytes > 0; }

 private:
  // What the handles' deleters share with the thread. They may outlive the connection.
  struct State {
    Mutex mutex;
    ConditionVariable changed;
    absl::flat_hash_set<std::string> held ABSL_GUARDED_BY(mutex);
    std::vector<std::string> dropped ABSL_GUARDED_BY(mutex);
    // Until they are released, and not merely until a flush has taken them.
    std::atomic<int64_t> dropped_bytes = 0;
    Seconds period ABSL_GUARDED_BY(mutex){1};
    bool restarted ABSL_GUARDED_BY(mutex) = false;
    bool closing ABSL_GUARDED_BY(mutex) = false;
  };

  void Keep(const std::function<void()>& catch_up);

  const Rpc rpc_;
  const std::shared_ptr<State> state_ = std::make_shared<State>();
  Mutex flushing_;
  std::thread thread_;
};

}  // namespace kernelwire::client
