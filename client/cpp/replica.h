#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "client/cpp/bulk.h"
#include "client/cpp/leases.h"
#include "client/cpp/regions.h"
#include "client/cpp/streams.h"
#include "kernelwire/client.h"

namespace kernelwire::client {

// The server at one address, through all of its restarts, and what a client keeps open to it.
// Nothing here retries. Thread-safe. Destruction releases its handles.
class Replica {
 public:
  Replica(Endpoint endpoint, const ConnectOptions& options);

  // Asks the server to describe itself, and follows what it says.
  absl::StatusOr<v1::ServerInfo> Describe(Deadline deadline);
  // The server's, as last seen. It changes with a restart.
  std::string instance() const;
  // Whether a handle is from this server, since its last known start.
  bool Has(const std::string& handle) const;
  // Takes ownership of a handle that the server has just made. This never waits.
  Handle Hold(std::string handle, int64_t bytes);

  // Whether the server has not been heard from for a while, and nothing listens to it.
  bool IsQuiet() const;

  // The array's bytes match its dtype and shape.
  absl::StatusOr<Handle> Upload(const ArrayView& array, Deadline deadline,
                                const Bulk::Progress& progress);
  absl::Status Download(const std::string& handle, std::span<std::byte> out, Deadline deadline,
                        const Bulk::Progress& progress);
  // Null if the server shares no memory with this client.
  absl::StatusOr<std::shared_ptr<Mapping>> CreateRegion(int64_t bytes);

  // Fails the jobs in flight and all later ones. No job's callback runs after it returns.
  void Close();

  const Endpoint& endpoint() const { return endpoint_; }
  const Rpc& rpc() const { return rpc_; }
  Leases& leases() { return leases_; }
  BlockingStreams& blocking_streams() { return blocking_streams_; }
  SharedStream& shared_stream() { return shared_stream_; }

  // Counted only where there are replicas to compare.
  std::atomic<int64_t> calls_begun = 0;
  std::atomic<int64_t> calls_ended = 0;

 private:
  const Endpoint endpoint_;
  const Rpc rpc_;
  const Duration quiet_time_;
  mutable Mutex mutex_;
  std::string instance_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> shares_memory_ = false;
  std::atomic<TimePoint> last_heard_;
  Regions regions_;
  Bulk bulk_;
  // Its thread calls Describe, which uses all of the above.
  Leases leases_;
  BlockingStreams blocking_streams_;
  SharedStream shared_stream_;
};

}  // namespace kernelwire::client
