#include "server/rpc/kserve/translate.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "kernels/runtime/status.h"
#include "server/rpc/kserve/parameters.h"

namespace kernelwire::kserve {
namespace {

using Contents = inference::InferTensorContents;
using Request = inference::ModelInferRequest;
using Parameters = google::protobuf::Map<std::string, inference::InferParameter>;

constexpr char kComplexInputs[] = "complex_inputs";

// The bytes of a tensor that came as a list of numbers.
template <typename Element, auto kList>
absl::StatusOr<std::string> Pack(const Contents& contents) {
  const auto& values = (contents.*kList)();
  std::string bytes(values.size() * sizeof(Element), '\0');
  for (int i = 0; i < values.size(); ++i) {
    const auto element = static_cast<Element>(values[i]);
    if (std::is_integral_v<Element> && element != values[i]) {
      return InvalidArgument("element ", i, " is ", values[i], ", which its datatype cannot hold");
    }
    std::memcpy(&bytes[i * sizeof(Element)], &element, sizeof(Element));
  }
  return bytes;
}

absl::StatusOr<std::string> NeedsRaw(const Contents& /*contents*/) {
  return InvalidArgument("16-bit floats must come in raw_input_contents");
}

// The generated accessors are overloaded.
template <typename T>
using List = const google::protobuf::RepeatedField<T>& (Contents::*)() const;
constexpr List<bool> kBools = &Contents::bool_contents;
constexpr List<int32_t> kInts = &Contents::int_contents;
constexpr List<int64_t> kLongInts = &Contents::int64_contents;
constexpr List<uint32_t> kUints = &Contents::uint_contents;
constexpr List<uint64_t> kLongUints = &Contents::uint64_contents;
constexpr List<float> kFloats = &Contents::fp32_contents;
constexpr List<double> kDoubles = &Contents::fp64_contents;

struct Datatype {
  absl::string_view name;
  v1::Dtype real;
  absl::StatusOr<std::string> (*pack)(const Contents&);
  v1::Dtype complex = v1::DTYPE_UNSPECIFIED;
};

constexpr Datatype kDatatypes[] = {
    {"BOOL", v1::DTYPE_BOOL, Pack<bool, kBools>},
    {"INT8", v1::DTYPE_INT8, Pack<int8_t, kInts>},
    {"INT16", v1::DTYPE_INT16, Pack<int16_t, kInts>},
    {"INT32", v1::DTYPE_INT32, Pack<int32_t, kInts>},
    {"INT64", v1::DTYPE_INT64, Pack<int64_t, kLongInts>},
    {"UINT8", v1::DTYPE_UINT8, Pack<uint8_t, kUints>},
    {"UINT16", v1::DTYPE_UINT16, Pack<uint16_t, kUints>},
    {"UINT32", v1::DTYPE_UINT32, Pack<uint32_t, kUints>},
    {"UINT64", v1::DTYPE_UINT64, Pack<uint64_t, kLongUints>},
    {"FP16", v1::DTYPE_FLOAT16, NeedsRaw},
    {"BF16", v1::DTYPE_BFLOAT16, NeedsRaw},
    {"FP32", v1::DTYPE_FLOAT32, Pack<float, kFloats>, v1::DTYPE_COMPLEX64},
    {"FP64", v1::DTYPE_FLOAT64, Pack<double, kDoubles>, v1::DTYPE_COMPLEX128},
};
static_assert(std::size(kDatatypes) + 2 == v1::Dtype_MAX, "a new dtype needs a datatype");

// Shared memory and classification, which would otherwise be ignored in silence.
absl::Status RefuseExtensions(const Parameters& parameters) {
  if (parameters.empty()) return absl::OkStatus();
  return Unimplemented("a tensor takes no parameters, but has ", Quoted(parameters.begin()->first));
}

absl::StatusOr<int> PositionOf(const std::string& name, const std::vector<Port>& ports) {
  std::vector<absl::string_view> names;
  for (const Port& port : ports) {
    if (name == port.name) return static_cast<int>(names.size());
    names.emplace_back(port.name);
  }
  return InvalidArgument("it is not among [", absl::StrJoin(names, ", "), "]");
}

absl::Status SetParameter(const std::string& name, const inference::InferParameter& value,
                          google::protobuf::Message& options, v1::RunRequest& run) {
  // Triton's C++ client adds flags of its own to every request.
  if (name == kComplexInputs || absl::StartsWith(name, "triton_")) return absl::OkStatus();
  if (name != "priority" && name != "timeout") return SetOption(name, value, options);
  if (!value.has_int64_param() && !value.has_uint64_param()) {
    return InvalidArgument("it must be an integer");
  }
  const double number = static_cast<double>(value.int64_param()) + value.uint64_param();
  if (name == "timeout") {
    run.set_timeout_seconds(number * 1e-6);
  } else {
    using Limits = std::numeric_limits<int32_t>;
    run.set_priority(
        static_cast<int32_t>(std::clamp<double>(number, Limits::min(), Limits::max())));
  }
  return absl::OkStatus();
}

// `raw` is null where the elements are in the input itself.
absl::Status ToTensor(const inference::Tensor& input, std::string* raw, bool complex,
                      v1::Tensor& tensor) {
  KW_RETURN_IF_ERROR(RefuseExtensions(input.parameters()));
  const Datatype* type = std::ranges::find(kDatatypes, input.datatype(), &Datatype::name);
  if (type == std::end(kDatatypes)) {
    return InvalidArgument("the datatype is ", Quoted(input.datatype()),
                           ", but must be numeric or BOOL");
  }
  *tensor.mutable_shape() = input.shape();
  tensor.set_dtype(complex ? type->complex : type->real);
  if (complex) {
    if (type->complex == v1::DTYPE_UNSPECIFIED || input.shape().empty() ||
        *input.shape().rbegin() != 2) {
      return InvalidArgument("it is complex, so it must be FP32 or FP64 with a last axis of 2");
    }
    tensor.mutable_shape()->RemoveLast();
  }
  if (raw != nullptr) {
    if (input.has_contents()) return InvalidArgument("it has contents besides raw_input_contents");
    tensor.set_data(std::move(*raw));
  } else {
    KW_ASSIGN_OR_RETURN(*tensor.mutable_data(), type->pack(input.contents()));
  }
  return absl::OkStatus();
}

absl::Status AddInput(const Model& model, Request& request, int index, bool complex, v1::Job& job) {
  const inference::Tensor& input = request.inputs(index);
  int position = index;
  if (model.signature != nullptr && !model.signature->inputs.empty()) {
    KW_ASSIGN_OR_RETURN(position, PositionOf(input.name(), model.signature->inputs));
    complex |= model.signature->inputs[position].complex;
  }
  v1::Step& step = *job.mutable_steps(0);
  while (step.inputs_size() <= position) step.add_inputs();
  step.set_inputs(position, input.name());
  if (input.name().empty()) return absl::OkStatus();
  v1::Input& added = *job.add_inputs();
  added.set_name(input.name());
  std::string* const raw =
      request.raw_input_contents().empty() ? nullptr : request.mutable_raw_input_contents(index);
  return ToTensor(input, raw, complex, *added.mutable_tensor());
}

absl::Status AddInputs(const Model& model, Request& request, v1::Job& job) {
  const int raw_count = request.raw_input_contents_size();
  if (raw_count > 0 && raw_count != request.inputs_size()) {
    return InvalidArgument("there are ", request.inputs_size(), " inputs, but ", raw_count,
                           " raw_input_contents");
  }
  absl::flat_hash_set<absl::string_view> complex;
  if (request.parameters().contains(kComplexInputs)) {
    const std::string& names = request.parameters().at(kComplexInputs).string_param();
    for (const absl::string_view name :
         absl::StrSplit(names, absl::MaxSplits(',', request.inputs_size()))) {
      complex.insert(absl::StripAsciiWhitespace(name));
    }
  }
  for (int i = 0; i < request.inputs_size(); ++i) {
    const std::string& name = request.inputs(i).name();
    const absl::Status status = AddInput(model, request, i, complex.erase(name) > 0, job);
    if (!status.ok()) return WithContext(status, "input " + Quoted(name));
  }
  if (complex.empty()) return absl::OkStatus();
  return InvalidArgument(kComplexInputs, " names ", Quoted(*complex.begin()),
                         ", which is no input");
}

absl::Status AddOutputs(const Model& model, const Request& request, v1::Job& job) {
  v1::Step& step = *job.mutable_steps(0);
  for (const Request::RequestedOutput& output : request.outputs()) {
    KW_RETURN_IF_ERROR(
        WithContext(RefuseExtensions(output.parameters()), "output " + Quoted(output.name())));
    job.add_outputs()->set_name(output.name());
    if (model.signature == nullptr) step.add_outputs(output.name());
  }
  if (model.signature != nullptr) {
    for (const Port& port : model.signature->outputs) {
      if (port.exists == nullptr || port.exists(step)) step.add_outputs(port.name);
    }
  } else if (request.outputs().empty()) {
    step.add_outputs("output");
  }
  if (request.outputs().empty()) {
    for (const std::string& name : step.outputs()) job.add_outputs()->set_name(name);
  }
  return absl::OkStatus();
}

void DescribePorts(const std::vector<Port>& ports,
                   google::protobuf::RepeatedPtrField<inference::Tensor>& tensors) {
  for (const Port& port : ports) {
    if (port.optional || port.exists != nullptr) continue;
    inference::Tensor& tensor = *tensors.Add();
    tensor.set_name(port.name);
    tensor.set_datatype(port.datatype);
    tensor.mutable_shape()->Resize(port.rank, -1);
    if (port.complex) tensor.add_shape(2);
  }
}

}  // namespace

void Describe(const Model& model, inference::ModelMetadataResponse& metadata) {
  metadata.set_name(model.operation->name());
  metadata.add_versions(kModelVersion);
  if (model.signature == nullptr) return;
  DescribePorts(model.signature->inputs, *metadata.mutable_inputs());
  DescribePorts(model.signature->outputs, *metadata.mutable_outputs());
}

absl::Status ToRunRequest(Request& request, v1::RunRequest& run) {
  run.set_request_id(request.id());
  KW_ASSIGN_OR_RETURN(const Model model, FindModel(request.model_name(), request.model_version()));
  v1::Job& job = *run.mutable_job();
  v1::Step& step = *job.add_steps();
  google::protobuf::Message& options =
      *step.GetReflection()->MutableMessage(&step, model.operation);
  for (const auto& [name, value] : request.parameters()) {
    const absl::Status status = SetParameter(name, value, options, run);
    if (!status.ok()) return WithContext(status, "parameter " + Quoted(name));
  }
  KW_RETURN_IF_ERROR(AddInputs(model, request, job));
  return AddOutputs(model, request, job);
}

void ToInferResponse(v1::RunResponse& answer, inference::ModelInferResponse& response) {
  response.set_model_version(kModelVersion);
  response.set_id(answer.request_id());
  for (v1::Result& result : *answer.mutable_results()) {
    v1::Tensor& tensor = *result.mutable_tensor();
    const Datatype& type = *std::ranges::find_if(kDatatypes, [&](const Datatype& each) {
      return tensor.dtype() == each.real || tensor.dtype() == each.complex;
    });
    inference::Tensor& output = *response.add_outputs();
    output.set_name(result.name());
    output.set_datatype(std::string(type.name));
    *output.mutable_shape() = tensor.shape();
    if (tensor.dtype() == type.complex) output.add_shape(2);
    response.add_raw_output_contents(std::move(*tensor.mutable_data()));
  }

  Parameters& parameters = *response.mutable_parameters();
  const v1::Timing& timing = answer.timing();
  parameters["queue_seconds"].set_double_param(timing.queue_seconds());
  parameters["compile_seconds"].set_double_param(timing.compile_seconds());
  parameters["upload_seconds"].set_double_param(timing.upload_seconds());
  parameters["prepare_seconds"].set_double_param(timing.prepare_seconds());
  parameters["compute_seconds"].set_double_param(timing.compute_seconds());
  parameters["download_seconds"].set_double_param(timing.download_seconds());
  parameters["total_seconds"].set_double_param(timing.total_seconds());
  for (const v1::StepReport& step : timing.steps()) {
    if (step.warnings().empty()) continue;
    parameters["warnings"].set_string_param(absl::StrJoin(step.warnings(), "\n"));
  }
  if (!answer.traceparent().empty())
    parameters["traceparent"].set_string_param(answer.traceparent());
}

}  // namespace kernelwire::kserve
