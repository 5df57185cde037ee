// A gRPC server that does nothing, with kernelwire's API and transport settings: the reference of
// the service benchmarks. It prints its address and serves until its standard input closes.
//
//   /Bare/Echo    returns each message.
//   /Bare/Sink    drops all messages, and then returns an empty one.
//   /Bare/Source  returns as many 2 MiB slices as its one message has bytes.
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/grpcpp.h>

#include <cstdlib>
#include <iostream>
#include <string>

#include "absl/synchronization/mutex.h"
#include "server/rpc/transport.h"

namespace kernelwire {
namespace {

class BareCall final : public grpc::ServerGenericBidiReactor {
 public:
  explicit BareCall(const std::string& method)
      : echo_(method == "/Bare/Echo"), sink_(method == "/Bare/Sink") {
    StartRead(&message_);
  }

  void OnReadDone(bool ok) override {
    if (sink_ && ok) {
      message_.Clear();
      StartRead(&message_);
    } else if (sink_) {
      const grpc::Slice nothing;
      message_ = grpc::ByteBuffer(&nothing, 1);
      StartWriteAndFinish(&message_, grpc::WriteOptions(), grpc::Status::OK);
    } else if (!ok) {
      Finish(grpc::Status::OK);
    } else if (echo_) {
      StartWrite(&message_);
    } else {
      static const grpc::Slice kSlice(std::string(2 << 20, 'x'));
      slices_left_ = message_.Length();
      message_ = grpc::ByteBuffer(&kSlice, 1);
      OnWriteDone(true);
    }
  }

  void OnWriteDone(bool ok) override {
    if (ok && echo_) {
      StartRead(&message_);
    } else if (ok && slices_left_-- > 0) {
      StartWrite(&message_);
    } else {
      Finish(grpc::Status::OK);
    }
  }

  void OnDone() override { delete this; }

 private:
  const bool echo_;
  const bool sink_;
  size_t slices_left_ = 0;
  grpc::ByteBuffer message_;
};

class BareService final : public grpc::CallbackGenericService {
  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* context) override {
    return new BareCall(context->method());
  }
};

}  // namespace
}  // namespace kernelwire

int main() {
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  kernelwire::BareService service;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  for (const auto& [name, value] : kernelwire::kTransportArguments) {
    builder.AddChannelArgument(name, value);
  }
  builder.RegisterCallbackGenericService(&service);
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr) return EXIT_FAILURE;
  std::cout << "127.0.0.1:" << port << '\n' << std::flush;
  std::cin.get();
  std::_Exit(EXIT_SUCCESS);
}
