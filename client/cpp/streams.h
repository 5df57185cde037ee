// Sends jobs over RunStream, whose round trip is shorter than a unary call's.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "client/cpp/raw_call.h"
#include "client/cpp/rpc.h"
#include "kernels/runtime/mutex.h"

namespace kernelwire::client {

using Answer = absl::StatusOr<v1::RunResponse>;

class JobStream;

// Lends each blocking call a stream of its own, so that the caller's thread reads the reply.
// Thread-safe.
class BlockingStreams {
 public:
  BlockingStreams(Rpc rpc, Duration poll_time) : rpc_(std::move(rpc)), poll_time_(poll_time) {}

  Answer Run(const v1::RunStreamRequest& request);
  // Cancels the calls in flight, and fails all later ones.
  void Close();

 private:
  // Null once closed.
  std::shared_ptr<RawCall> Open();

  const Rpc rpc_;
  const Duration poll_time_;
  Mutex mutex_;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::weak_ptr<RawCall>> all_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<RawCall>> idle_ ABSL_GUARDED_BY(mutex_);
};

// Many jobs in flight on one stream, which is opened again after it breaks. Thread-safe.
class SharedStream {
 public:
  explicit SharedStream(Rpc rpc) : rpc_(std::move(rpc)) {}
  ~SharedStream() { Close(); }

  // The request has a new id. The stream's thread calls `done`, which must not block.
  void Start(const v1::RunStreamRequest& request, std::function<void(Answer)> done);
  void Cancel(uint64_t id);
  bool IsOpen() const;
  // Cancels the jobs in flight, and fails all later ones. Returns once they have been answered.
  void Close();

 private:
  void Read(JobStream& stream);

  const Rpc rpc_;
  Mutex closing_;
  // Held while writing, which may wait for the server; the reader must get on meanwhile.
  Mutex writing_;
  std::shared_ptr<JobStream> stream_ ABSL_GUARDED_BY(writing_);
  bool broken_ ABSL_GUARDED_BY(writing_) = true;
  std::thread reader_ ABSL_GUARDED_BY(writing_);

  mutable Mutex mutex_;
  // `stream_` while it is open, for Close to end a write that waits.
  std::shared_ptr<JobStream> cancellable_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<uint64_t, std::function<void(Answer)>> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kernelwire::client
