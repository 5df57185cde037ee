#pragma once

#include <grpcpp/generic/generic_stub.h>

#include <memory>
#include <string>
#include <thread>

#include "client/cpp/rpc.h"

namespace kernelwire::client {

// A blocking call whose messages are raw bytes. Write and Read return false once the call is over.
class RawCall {
 public:
  RawCall(const Rpc& rpc, const std::string& method, Deadline deadline) {
    rpc.Prepare(context_, deadline);
    call_ = grpc::GenericStub(rpc.channel()).PrepareCall(&context_, method, &queue_);
    call_->StartCall(this);
    Wait();
  }
  ~RawCall() {
    queue_.Shutdown();
    Wait();
  }

  // gRPC is done with the message's memory when this returns.
  bool Write(const grpc::ByteBuffer& message) {
    call_->Write(message, this);
    return Wait();
  }
  void WritesDone() {
    call_->WritesDone(this);
    Wait();
  }
  // Polls for `poll_time` before it sleeps.
  bool Read(grpc::ByteBuffer& message, Duration poll_time = {}) {
    call_->Read(&message, this);
    const TimePoint give_up = TimePoint::clock::now() + poll_time;
    while (TimePoint::clock::now() < give_up) {
      void* tag = nullptr;
      bool ok = false;
      const auto state = queue_.AsyncNext(&tag, &ok, gpr_time_0(GPR_CLOCK_MONOTONIC));
      if (state == grpc::CompletionQueue::GOT_EVENT) return ok;
      // The server may be waiting for this very core.
      std::this_thread::yield();
    }
    return Wait();
  }
  void Cancel() { context_.TryCancel(); }

  // Drops any messages that are left.
  absl::Status Finish() {
    for (grpc::ByteBuffer rest; Read(rest);) rest.Clear();
    grpc::Status status;
    call_->Finish(&status, this);
    Wait();
    return FromGrpc(status, context_);
  }

 private:
  bool Wait() {
    void* tag = nullptr;
    bool ok = false;
    return queue_.Next(&tag, &ok) && ok;
  }

  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
};

}  // namespace kernelwire::client
