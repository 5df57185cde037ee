// Builders and matchers that the C++ tests share.
#pragma once

#include <functional>
#include <future>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gmock/gmock.h"
#include "kernels/runtime/layout.h"
#include "kernelwire/v1/service.pb.h"

namespace kernelwire {

class Engine;

template <typename T>
v1::Tensor MakeTensor(v1::Dtype dtype, const Dims& shape, const std::vector<T>& values) {
  v1::Tensor tensor;
  tensor.set_dtype(dtype);
  tensor.mutable_shape()->Assign(shape.begin(), shape.end());
  tensor.mutable_data()->assign(reinterpret_cast<const char*>(values.data()),
                                values.size() * sizeof(T));
  return tensor;
}

template <typename T>
std::vector<T> ValuesOf(const v1::Tensor& tensor) {
  std::vector<T> values(tensor.data().size() / sizeof(T));
  tensor.data().copy(reinterpret_cast<char*>(values.data()), tensor.data().size());
  return values;
}

// From protobuf's text format.
v1::RunRequest ParseRequest(const std::string& text);

using FutureResponse = std::future<absl::StatusOr<v1::RunResponse>>;

// As the default tenant. `id`, if given, receives the job's.
FutureResponse Submit(Engine& engine, v1::RunRequest request, uint64_t* id = nullptr);

// Asks until `condition` holds. False if it has not within a minute.
bool Eventually(const std::function<bool()>& condition);

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

MATCHER(IsOk, "") {
  *result_listener << StatusOf(arg);
  return StatusOf(arg).ok();
}

// A failure with this code, whose message has this text.
MATCHER_P2(Fails, code, text, "") {
  const absl::Status status = StatusOf(arg);
  *result_listener << status;
  return status.code() == code && status.message().find(text) != absl::string_view::npos;
}

}  // namespace kernelwire
