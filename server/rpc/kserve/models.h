// A KServe model is a field of Step.operation, so a new operation is a model with no change here.
#pragma once

#include <google/protobuf/descriptor.h>

#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernelwire/v1/job.pb.h"

namespace kernelwire::kserve {

inline constexpr char kModelVersion[] = "1";

// An input or an output. The datatype and rank are only what the model's metadata suggests, for
// clients that make up their data from it.
struct Port {
  const char* name;
  const char* datatype = "FP32";
  int rank = 2;
  bool complex = false;
  // An input that most calls leave out, and so the metadata does too.
  bool optional = false;
  // For an output that only some options give.
  bool (*exists)(const v1::Step& step) = nullptr;
};

struct Signature {
  std::vector<Port> inputs;
  std::vector<Port> outputs;
};

struct Model {
  // Its field in Step.
  const google::protobuf::FieldDescriptor* operation;
  // May be null. Where the inputs have no names they go by position, and without a signature the
  // request names the outputs too.
  const Signature* signature;
};

// NotFound unless `name` is an operation, and `version` is empty or kModelVersion.
absl::StatusOr<Model> FindModel(const std::string& name, const std::string& version);

}  // namespace kernelwire::kserve
