#include "tests/cpp/test_support.h"

#include <google/protobuf/text_format.h>

#include <thread>

#include "server/engine/engine.h"

namespace kernelwire {

v1::RunRequest ParseRequest(const std::string& text) {
  v1::RunRequest request;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &request)) << text;
  return request;
}

FutureResponse Submit(Engine& engine, v1::RunRequest request, uint64_t* id) {
  const auto promise = std::make_shared<std::promise<absl::StatusOr<v1::RunResponse>>>();
  FutureResponse future = promise->get_future();
  const Engine::Ticket ticket = engine.Submit(
      engine.tenants().Named(kDefaultTenant), std::move(request), kNever,
      [promise](absl::StatusOr<v1::RunResponse> result) { promise->set_value(std::move(result)); });
  if (id != nullptr) *id = ticket.id;
  return future;
}

bool Eventually(const std::function<bool()>& condition) {
  const auto give_up = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > give_up) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return true;
}

}  // namespace kernelwire
