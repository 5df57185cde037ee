// The C++ client of kernelwire.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "kernelwire/job.h"
#include "kernelwire/tensor.h"
#include "kernelwire/v1/service.pb.h"

namespace kernelwire::client {

using Seconds = std::chrono::duration<double>;

// Takes HOST:PORT, and returns the IP:PORT of each replica. It is called from other threads.
using Resolver = std::function<absl::StatusOr<std::vector<std::string>>(const std::string& name)>;

struct ConnectOptions {
  // The bearer token.
  std::string token;
  // The authorities that may sign the server's certificate, in place of the public ones. Like
  // `cert` and `key`, it is the path of a PEM file or its contents.
  std::string ca;
  // The client's certificate, for mutual TLS, and its key, unless that is in `cert`.
  std::string cert;
  std::string key;
  // The name in the server's certificate, if it is not the address's.
  std::string server_name;
  // By default TLS is on with `ca`, `cert` or `server_name`, and whenever a token would leave this
  // host.
  std::optional<bool> tls;

  // How long to wait for the first answer.
  Seconds timeout{10};
  // How long a call that is safe to repeat goes on trying after its first failure. 0 turns retries
  // off.
  Seconds retry_time{10};
  // How many connections large tensors are striped over.
  int connections = 8;
  // How long `Run` polls for its answer before it sleeps, since waking costs tens of microseconds.
  // At most 1 second. Only one thread of a process polls at a time.
  Seconds poll_time{500e-6};
  // In place of the system's.
  Resolver resolver;
};

struct CallOptions {
  // For the whole call, with its transfers.
  std::optional<Seconds> timeout;
  // Of the jobs that wait on the server, the highest runs first.
  int32_t priority = 0;
  // Called as each large argument or result moves, from other threads, one at a time.
  std::function<void(int64_t done_bytes, int64_t total_bytes)> progress;
  // The caller's name for a job and its W3C trace context, which the server's log repeats, and so
  // do the results or the failure.
  std::string request_id;
  std::string traceparent;
};

struct Results {
  // By the order of the job's Return and Keep calls.
  const Array& array(size_t position = 0) const { return std::get<Array>(values.at(position)); }
  const RemoteTensor& kept(size_t position = 0) const {
    return std::get<RemoteTensor>(values.at(position));
  }

  std::vector<std::variant<Array, RemoteTensor>> values;
  v1::Timing timing;
  Seconds round_trip{};
  std::string request_id;
  std::string traceparent;
};

// Whether the call that failed with `status` may succeed later.
bool IsRetryable(const absl::Status& status);
// Whether it is known to have had no effect, since it was refused or never sent.
bool WasNotRun(const absl::Status& status);
// Those of a failed job, or empty.
std::string RequestIdOf(const absl::Status& status);
std::string TraceparentOf(const absl::Status& status);

class Session;
struct PendingJob;

// A job in flight. Dropping it does not cancel the job.
class Future {
 public:
  // Waits for the answer, and fetches large results. Call it once.
  absl::StatusOr<Results> Get();
  // Whether the answer has come.
  bool Ready() const;
  // A job that is still waiting never starts. Get then returns Cancelled, unless the job was done.
  void Cancel();

 private:
  friend class Session;
  Future(std::shared_ptr<Session> session, std::shared_ptr<PendingJob> job)
      : session_(std::move(session)), job_(std::move(job)) {}

  std::shared_ptr<Session> session_;
  std::shared_ptr<PendingJob> job_;
};

// A connection to a server or its replicas, which its copies and futures share. Thread-safe. Large
// arguments and results take the bulk path by themselves.
class Connection {
 public:
  // `address` is HOST:PORT or unix:PATH, or several with commas between them. Each address that a
  // name resolves to is a replica.
  static absl::StatusOr<Connection> Connect(const std::string& address,
                                            const ConnectOptions& options = {});

  // Of several replicas, this describes the home, which holds the connection's tensors.
  absl::StatusOr<v1::ServerInfo> Info() const;
  // A connection to each replica that serves now, for work that fans out. Each stays with its
  // replica and owns its tensors.
  absl::StatusOr<std::vector<Connection>> Replicas() const;

  absl::StatusOr<Results> Run(const Job& job, const CallOptions& options = {}) const;
  // Returns once the arguments have been sent. Jobs are answered as they finish, in any order.
  Future Submit(const Job& job, const CallOptions& options = {}) const;
  // Waits for this connection's futures and for all jobs on the server; returns the time taken.
  absl::StatusOr<Seconds> Synchronize() const;

  absl::StatusOr<RemoteTensor> Put(const ArrayView& array, const CallOptions& options = {}) const;
  absl::StatusOr<Array> Get(const RemoteTensor& tensor, const CallOptions& options = {}) const;
  // `out` has exactly the tensor's bytes.
  absl::Status GetInto(const RemoteTensor& tensor, std::span<std::byte> out,
                       const CallOptions& options = {}) const;

  // An uninitialised array that moves to and from the device with no copy on the host. Where the
  // server shares no memory with this client, it is an ordinary array.
  absl::StatusOr<Array> AllocateShared(v1::Dtype dtype, const Shape& shape) const;

 private:
  explicit Connection(std::shared_ptr<Session> session) : session_(std::move(session)) {}

  std::shared_ptr<Session> session_;
};

}  // namespace kernelwire::client
