#include "tests/cpp/properties/random_jobs.h"

#include <google/protobuf/text_format.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "server/engine/tensor.h"

namespace kernelwire {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;
using Random = std::mt19937_64;

struct Example {
  // Each is a dtype and a shape, or "-" for an input that is left out.
  const char* inputs;
  const char* operation;
  int outputs = 1;
};

constexpr Example kExamples[] = {
    {"FLOAT32 2", "noop {}", 0},
    {"", "sleep {}"},
    {"", "mark {}"},
    {"FLOAT32 5 7; INT32 3 2; FLOAT16 3 2", "gather_reduce { reduce: REDUCTION_MEAN }"},
    {"BFLOAT16 5 7; INT64 0; -; INT32 1", "gather_reduce { reduce: REDUCTION_MAX }"},
    {"FLOAT32 3 7; FLOAT32 5 7; INT32 3 2; FLOAT16 3 2",
     "gather_reduce_backward { reduce: REDUCTION_MAX }", 2},
    {"FLOAT16 1 7; FLOAT32 5 7; INT64 3; -; INT32 2",
     "gather_reduce_backward { reduce: REDUCTION_MEAN }"},
    {"FLOAT32 5 7; INT32 3 2; -; -; FLOAT16 4 3; INT64 6 2; FLOAT32 6 2", "gather_reduce_tables {}",
     2},
    {"FLOAT32 1 5; FLOAT32 3 7 5; INT32 3", R"(indexed_linear { subscripts: "u,vu,v" })"},
    {"FLOAT16 1 5; FLOAT16 1 7; INT64 3", R"(indexed_linear { subscripts: "u,v,vu" })"},
    {"FLOAT32 5 3 7", "top_k { k: 2 axis: 1 }", 2},
    {"INT16 5 7", "argsort { descending: true }"},
    {"INT32 7; FLOAT32 7", "bincount { length: 3 }"},
    {"COMPLEX64 5 3 7", "cumsum { axis: 1 }"},
    {"FLOAT32 1 2 3 5 8; FLOAT32 1 2 3 7 8; FLOAT32 1 2 3 7 8; FLOAT32 1 1 3 5 7; BOOL 1 2 1 1 7",
     "triangle_attention { return_stats: true }", 3},
    {"FLOAT32 2 6 5 8; FLOAT32 2 3 7 8; FLOAT32 2 3 7 8; FLOAT32 5 7; BOOL 2 1 1 7; INT32 2",
     "attention { causal: CAUSAL_TOP_LEFT window_left: 3 soft_cap: 5 }"},
    {"FLOAT16 2 6 5 8; FLOAT16 4 3 7 8; FLOAT16 4 3 7 8; -; -; -; INT64 2; -; -; INT32 2 9",
     "attention { return_stats: true }", 3},
    {"FLOAT32 1 2 5 3; FLOAT32 1 2 5 3; FLOAT32 1 2 5; FLOAT32 1 2 5; FLOAT32 1 2 5 3; "
     "FLOAT32 1 2 7 3; FLOAT32 1 2 7 3; FLOAT32 7; -; -; INT32 1",
     "attention_backward { forward { window_right: 2 } }", 4},
    {"BFLOAT16 4 3 7 8; BFLOAT16 2 3 5 8; INT32 2; INT64 2 9", "append_to_cache {}"},
    {"FLOAT16 1 2 1 5 4; FLOAT16 1 2 1 7 4; FLOAT16 1 2 1 7 4; FLOAT32 1 1 1 5 7; BOOL 1 2 1 1 7; "
     "FLOAT16 1 2 1 5 4; FLOAT32 1 2 1 5; FLOAT32 1 2 1 5; FLOAT16 1 2 1 5 4",
     "triangle_attention_backward { omit_dk: true }", 3},
    {"FLOAT32 2 3 3 5; FLOAT32 8 5; FLOAT32 8 5; FLOAT32 7 4; FLOAT16 7 5; BOOL 3 3; FLOAT32 5; -; "
     "FLOAT32 8",
     "triangle_multiplicative_update { direction: DIRECTION_INCOMING }"},
    {"FLOAT32 5 2; COMPLEX64 5", "nufft1 { n_modes: [6, 7] }"},
    {"FLOAT64 4 5 1; COMPLEX128 4 3 5", "nufft1 { n_modes: 9 eps: 1e-9 }"},
    {"FLOAT32 5 3; COMPLEX64 2 4 6 7", "nufft2 { eps: 1e-2 }"},
    {"FLOAT32 4 5 1; COMPLEX64 4 2 3 5; COMPLEX64 4 3 7; FLOAT32 4 5",
     "nufft1 { n_modes: 7 tuning { batch_size: 2 bin_size: 3 subproblem_size: 1 } }"},
    {"FLOAT32 5 1; COMPLEX64 17", "nufft2 { interpolate_only: true tuning { sort: false } }"},
    {"FLOAT64 2 5 3; COMPLEX128 2 4 5; FLOAT64 2 7 3", "nufft3 {}"},
    {"FLOAT32 5 1; COMPLEX64 5; FLOAT32 7 1",
     "nufft3 { range_products: 9 eps: 1e-3 tuning { upsampling: 1.5 } }"},
    {"FLOAT32 5 1; FLOAT32 5", "toeplitz_kernel { n_modes: 3 }"},
    {"FLOAT32 1 4 6; COMPLEX64 5 2 3; COMPLEX64 7 2 3", "toeplitz_normal {}"},
    {"FLOAT32 5 1", "density_compensation { n_modes: 3 iterations: 2 }"},
    {"FLOAT32 5 2 7; FLOAT32 6 3 1; INT32 5", R"(segmented_polynomial {
        polynomial { input_count: 2 output_count: 1 operations {
          buffers: [0, 1, 2] segments: [0, 2, 1, 1, 0, 3] coefficients: [0.5, -2] } }
        outputs { dtype: DTYPE_FLOAT32 shape: [9, 4, 7] }
        indexed_axes { buffer: 1 } indexed_axes { buffer: 2 } })"},
    {"FLOAT32 5 6; FLOAT32 5 3; FLOAT32 5 8", R"(tensor_product {
        irreps_in1 { multiplicity: 2 l: 1 odd: true } irreps_in2 { multiplicity: 1 l: 1 odd: true }
        irreps_out { multiplicity: 2 l: 2 } irreps_out { multiplicity: 3 }
        instructions { mode: CONNECTION_MODE_UVU has_weight: true }
        instructions { out: 1 mode: CONNECTION_MODE_UVW has_weight: true } })"},
    {"FLOAT32 5 12; FLOAT32 5 2; FLOAT32 64", R"(tensor_product {
        irreps_in1 { multiplicity: 4 l: 1 } irreps_in2 { multiplicity: 2 }
        irreps_out { multiplicity: 8 l: 1 } irreps_out { multiplicity: 4 l: 1 } shared_weights: true
        instructions { mode: CONNECTION_MODE_UVW has_weight: true }
        instructions { out: 1 mode: CONNECTION_MODE_UVU } })"},
    {"FLOAT64 5 3; FLOAT32 7 3; -; INT64 7; INT32 7", R"(tensor_product {
        irreps_in1 { multiplicity: 3 } irreps_in2 { multiplicity: 3 } irreps_out { multiplicity: 3 }
        instructions { mode: CONNECTION_MODE_UUU } layout: IRREP_LAYOUT_IR_MUL num_nodes: 4 })"},
    {"FLOAT32 5 3", "spherical_harmonics { ls: [0, 2, 1] normalize: true }"},
    {"FLOAT32 2 3", "axis_size { axis: -1 }"},
    {"FLOAT32 2 3", "identity { stop_gradient: true }"},
    {"", "full { value { real: 2 } shape: [2, 3] dtype: DTYPE_FLOAT16 }"},
    {"", "arange { start: 1 stop: 9 step: 3 }"},
    {"FLOAT32 2 3; INT32 3", "elementwise { function: FUNCTION_POWER }"},
    {"INT64 2 3; -", "elementwise { function: FUNCTION_FLOOR_DIVIDE scalars { integer: -1 } }"},
    {"FLOAT64 5", "cast { dtype: DTYPE_INT16 }"},
    {"FLOAT32 2 3 5", "reduce { kind: KIND_MEAN over { axes: [0, -1] } keepdims: true }"},
    {"COMPLEX64 2 3; COMPLEX64 2 3", "vdot {}"},
    {"BFLOAT16 2 3", "softmax { axis: 0 }"},
    {"FLOAT32 2 3; FLOAT32 3; FLOAT32 3", "layer_norm {}"},
    {"INT8 2 3 5", "transpose { order { axes: [1, 2, 0] } }"},
    {"INT8 2 3 5", "reshape { shape: [-1, 2] }"},
    {"UINT16 3 1", "broadcast_to { shape: [2, 3, 5] }"},
    {"FLOAT32 5 7", "index { items { slice { start: 4 step: -2 } } items { position: -1 } }"},
    {"FLOAT32 2 3; INT32 2 5", "concatenate { axis: 1 }"},
    {"FLOAT32 2 3", "pad { before: [1, 0] after: 2 value { real: 7 } }"},
    {"FLOAT32 5 3; INT64 2 4", "take { axis: 0 }"},
    {"FLOAT32 5 3; INT32 4; FLOAT32 4 3", "write_rows {}"},
    {"FLOAT32 2 3 5; FLOAT32 5 7", "matmul {}"},
    {"FLOAT16 2 3 5; FLOAT16 2 5 8; FLOAT16 3 8; FLOAT16 8",
     "matmul { alpha { real: 0.5 } beta { integer: 2 } epilog: EPILOG_GELU_AUX autotune: true }",
     2},
    {"FLOAT32 3 5; FLOAT32 5 2; -; -; BOOL 3 2; FLOAT64",
     "matmul { epilog: EPILOG_DRELU_BGRAD compute: COMPUTE_32F_FAST_TF32 }", 2},
    {"FLOAT32 2 3 3; FLOAT32 3 5; COMPLEX64 5 2", R"(einsum { subscripts: "...ii,ij,jk->k..." })"},
    {"FLOAT32 3 7 4", "fft { kind: KIND_RFFT over { axes: [2, 1] } norm: NORM_ORTHO }"},
    {"COMPLEX128 3 4", "fft { kind: KIND_IRFFT n: 7 }"},
    {"FLOAT32 0; INT32 0; INT64 1; COMPLEX64 5 3", "spmm { columns: 5 }"},
    // Sums of windows, scaled, and added to a tensor.
    {"FLOAT32 5 7; FLOAT64; FLOAT16 4 3", R"(tile_kernel {
        symbols { kind: KIND_BLOCK_SIZE } symbols { value: 2 }
        sizes { symbol: 0 } sizes { symbol: 1 } sizes { constant: 1 }
        sizes { formula { function: FUNCTION_ADD left: 1 right: 2 } }
        tensors { rank: 2 fill { real: 1 }
          arrangement { tile { cuts { size: 1 stride: 2 } cuts { size: 3 stride: 1 } } }
          arrangement { ravel: true } arrangement { flatten { start: 2 end: 4 } }
          arrangement { flatten { end: 2 } } arrangement { tile { cuts { size: 0 } cuts {} } }
          arrangement { view { axes: 0 } } }
        tensors {}
        tensors { rank: 2 arrangement { flatten { end: 2 } }
          arrangement { tile { cuts { size: 0 } } } }
        instructions { load: 0 } instructions { arguments: 0 reduce { axis: 1 } }
        instructions { arguments: 1 view { axes: 0 } } instructions { load: 1 }
        instructions { arguments: [2, 3] function: FUNCTION_MULTIPLY } instructions { load: 2 }
        instructions { arguments: [4, 5] function: FUNCTION_ADD }
        instructions { arguments: 6 store: 2 } })"},
    // A matrix product in a loop, plus its columns' numbers.
    {"BFLOAT16 5 7; BFLOAT16 7 2", R"(tile_kernel {
        sizes { constant: 3 } sizes { constant: 1 } sizes { constant: 2 }
        tensors { rank: 2 arrangement { tile { cuts { size: 0 } cuts { size: 0 } } }
          arrangement { tile { cuts { size: 1 } cuts {} } } arrangement { level: 1 view { axes: 1 } } }
        tensors { rank: 2 arrangement { tile { cuts { size: 0 } cuts {} } }
          arrangement { tile { cuts {} cuts {} } } arrangement { level: 1 view { axes: 0 } }
          arrangement { expand { size: 2 } } }
        tensors { rank: 2 arrangement { tile { cuts { size: 0 } cuts {} } }
          output { dtype: DTYPE_FLOAT32 shape: [5, 2] } }
        instructions { offsets { tensor: 2 axis: 1 } }
        instructions { arguments: 0 cast { dtype: DTYPE_INT8 } }
        instructions { arguments: 1 broadcast { sizes: [0, 2] } }
        instructions { loop: 0 } instructions { arguments: 2 carry: true }
        instructions { arguments: 3 load: 0 } instructions { arguments: 3 load: 1 }
        instructions { arguments: [5, 6] dot: true }
        instructions { arguments: [4, 7] function: FUNCTION_ADD }
        instructions { arguments: 8 end: true } instructions { arguments: 4 store: 2 } })"},
    // The tile of a row at a run-time index, which may be negative, filled with the least integer.
    {"INT8 5 7; INT32", R"(tile_kernel {
        sizes { constant: 3 } sizes { constant: 1 }
        tensors { rank: 2 fill { real: -inf }
          arrangement { tile { cuts { size: 0 } cuts { size: 0 } } }
          arrangement { tile { cuts { size: 1 } cuts {} } } arrangement { level: 1 view { axes: 1 } } }
        tensors {}
        tensors { rank: 2 arrangement { tile { cuts { size: 0 } cuts {} } }
          output { dtype: DTYPE_INT16 shape: [5, 3] } }
        instructions { load: 1 } instructions { arguments: 0 index: 0 }
        instructions { arguments: 1 load: 0 } instructions { arguments: 2 store: 2 } })"},
    {"FLOAT32 3", R"(loop { carry: "x" next: "y" max_iterations: 3 steps {
        inputs: ["x", "in0"] outputs: "y" elementwise { function: FUNCTION_ADD } } })",
     2},
    // Its input must be a size, which takes another step, so the two stand in a loop.
    {"FLOAT32 3", R"(loop { carry: "x" next: "x" max_iterations: 1
        steps { inputs: "x" outputs: "size" axis_size {} }
        steps { inputs: "size" expect_size { size: 3 } } })",
     2},
};

// Larger tensors become broadcast views of one element.
constexpr int64_t kMaxInlineBytes = 4096;

template <typename Items>
auto& Pick(Items&& items, Random& random) {
  return items[random() % std::size(items)];
}

// Mostly small, and otherwise at or next to a power of two, where limits and overflows are.
int64_t RandomInteger(Random& random) {
  if (random() % 4 != 0) return static_cast<int64_t>(random() % 11) - 2;
  const uint64_t near = (uint64_t{1} << random() % 64) + random() % 3 - 1;
  return static_cast<int64_t>(random() % 8 == 0 ? -near : near);
}

double RandomReal(Random& random) {
  using Limits = std::numeric_limits<double>;
  constexpr double kEdges[] = {0,     -0.0,          1,
                               -1,    0.3,           1e-3,
                               1e-15, Limits::max(), Limits::denorm_min(),
                               1e39,  -1e300,        Limits::infinity(),
                               NAN};
  return Pick(kEdges, random);
}

// Gives an inline input data that suits its dtype and shape. An integer is 0 or 1, so that it is
// likely to be a good index, and the bytes of a float make a number near 1.
void FillInput(v1::Input& input, Random& random) {
  if (!input.has_tensor()) return;
  v1::Tensor& tensor = *input.mutable_tensor();
  absl::StatusOr<TensorType> type = ParseTensorType(tensor);
  if (!type.ok() || type->bytes() == tensor.data().size()) return;
  if (type->bytes() > kMaxInlineBytes) {
    input.clear_view();
    input.mutable_view()->mutable_strides()->Resize(tensor.shape_size(), 0);
    input.mutable_view()->mutable_shape()->Swap(tensor.mutable_shape());
    type->shape.clear();
  }
  std::string& data = *tensor.mutable_data();
  data.assign(type->bytes(), '\0');
  const bool integer = tensor.dtype() < v1::DTYPE_FLOAT16;
  for (size_t i = 0; i < data.size(); i += integer ? SizeOf(type->dtype) : 1) {
    data[i] = static_cast<char>(integer ? random() % 2 : 0x3d + random() % 3);
  }
}

v1::RunRequest Build(const Example& example, Random& random) {
  v1::RunRequest request;
  v1::Job& job = *request.mutable_job();
  v1::Step& step = *job.add_steps();
  if (!google::protobuf::TextFormat::ParseFromString(example.operation, &step)) std::abort();
  for (const absl::string_view text : absl::StrSplit(example.inputs, "; ", absl::SkipEmpty())) {
    std::string& name = *step.add_inputs();
    if (text == "-") continue;
    name = absl::StrCat("in", job.inputs_size());
    v1::Input& input = *job.add_inputs();
    input.set_name(name);
    const std::vector<std::string> words = absl::StrSplit(text, ' ');
    v1::Dtype dtype{};
    if (!v1::Dtype_Parse("DTYPE_" + words[0], &dtype)) std::abort();
    input.mutable_tensor()->set_dtype(dtype);
    for (const std::string& size : std::span(words).subspan(1)) {
      input.mutable_tensor()->add_shape(std::stoll(size));
    }
    FillInput(input, random);
  }
  for (int i = 0; i < example.outputs; ++i) {
    step.add_outputs(absl::StrCat("out", i));
    job.add_outputs()->set_name(step.outputs(i));
  }
  return request;
}

// `message` and every message inside it.
void ListMessages(Message& message, std::vector<Message*>& found) {
  found.push_back(&message);
  const Reflection& access = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  access.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) ListMessages(*access.MutableMessage(&message, field), found);
    for (int i = 0; field->is_repeated() && i < access.FieldSize(message, field); ++i) {
      ListMessages(*access.MutableRepeatedMessage(&message, field, i), found);
    }
  }
}

class Mutator {
 public:
  Mutator(v1::RunRequest& request, Random& random) : job_(*request.mutable_job()), random_(random) {
    ListMessages(request, messages_);
    for (const v1::Input& input : job_.inputs()) names_.push_back(input.name());
    for (const v1::Step& step : job_.steps()) {
      names_.insert(names_.end(), step.outputs().begin(), step.outputs().end());
    }
    if (names_.empty() || random_() % 8 == 0) names_.emplace_back();
  }

  void Mutate() {
    const uint64_t choice = random_() % 16;
    if (choice < 7 || job_.inputs().empty()) {
      ChangeField(*Pick(messages_, random_));
    } else if (choice < 11) {
      ReplaceEverywhere(/*dtypes=*/choice == 10);
    } else if (choice < 13) {
      ViewInput(RandomInput());
    } else if (choice < 14) {
      std::string& data = *RandomInput().mutable_tensor()->mutable_data();
      if (!data.empty()) Pick(data, random_) = static_cast<char>(RandomInteger(random_));
    } else if (choice < 15) {
      AddGradient();
    } else {
      AddStep();
    }
  }

 private:
  v1::Input& RandomInput() { return Pick(*job_.mutable_inputs(), random_); }

  // Sets a field, clears it, or makes a list longer or shorter.
  void ChangeField(Message& message) {
    const int fields = message.GetDescriptor()->field_count();
    if (fields == 0) return;
    const FieldDescriptor* const field = message.GetDescriptor()->field(random_() % fields);
    const Reflection& access = *message.GetReflection();
    const int size = field->is_repeated() ? access.FieldSize(message, field) : 0;
    if (random_() % 16 == 0) {
      access.ClearField(&message, field);
      return;
    }
    if (size > 0 && random_() % 8 == 0) {
      access.RemoveLast(&message, field);
      return;
    }
    Put(message, field);
    if (size > 0 && random_() % 4 != 0) {
      access.SwapElements(&message, field, static_cast<int>(random_() % size), size);
      access.RemoveLast(&message, field);
    }
  }

  // Sets the field to a random value, or adds one to a list.
  void Put(Message& message, const FieldDescriptor* field) {
    const Reflection& access = *message.GetReflection();
    const auto put = [&](auto set, auto add, auto value) {
      (access.*(field->is_repeated() ? add : set))(&message, field, value);
    };
    const int64_t integer = RandomInteger(random_);
    switch (field->cpp_type()) {
      case FieldDescriptor::CPPTYPE_INT32:
        return put(&Reflection::SetInt32, &Reflection::AddInt32, static_cast<int32_t>(integer));
      case FieldDescriptor::CPPTYPE_INT64:
        return put(&Reflection::SetInt64, &Reflection::AddInt64, integer);
      case FieldDescriptor::CPPTYPE_UINT32:
        return put(&Reflection::SetUInt32, &Reflection::AddUInt32, static_cast<uint32_t>(integer));
      case FieldDescriptor::CPPTYPE_UINT64:
        return put(&Reflection::SetUInt64, &Reflection::AddUInt64, static_cast<uint64_t>(integer));
      case FieldDescriptor::CPPTYPE_DOUBLE:
        return put(&Reflection::SetDouble, &Reflection::AddDouble, RandomReal(random_));
      case FieldDescriptor::CPPTYPE_FLOAT:
        return put(&Reflection::SetFloat, &Reflection::AddFloat, static_cast<float>(integer));
      case FieldDescriptor::CPPTYPE_BOOL:
        return put(&Reflection::SetBool, &Reflection::AddBool, integer % 2 == 0);
      case FieldDescriptor::CPPTYPE_ENUM: {
        const auto& values = *field->enum_type();
        const int known = values.value(random_() % values.value_count())->number();
        return put(&Reflection::SetEnumValue, &Reflection::AddEnumValue,
                   random_() % 8 == 0 ? static_cast<int>(integer) : known);
      }
      case FieldDescriptor::CPPTYPE_STRING:
        if (field->is_repeated()) return access.AddString(&message, field, Pick(names_, random_));
        return access.SetString(&message, field, Pick(names_, random_));
      case FieldDescriptor::CPPTYPE_MESSAGE:
        break;
    }
    Message& child = field->is_repeated() ? *access.AddMessage(&message, field)
                                          : *access.MutableMessage(&message, field);
    if (field->is_repeated() && random_() % 2 == 0) {
      child.CopyFrom(access.GetRepeatedMessage(message, field, 0));
    }
    while (random_() % 3 != 0) ChangeField(child);
  }

  // Changes a size or a dtype wherever it occurs, which keeps operands in agreement.
  void ReplaceEverywhere(bool dtypes) {
    const v1::Input& chosen = RandomInput();
    const auto& shape = chosen.has_view() ? chosen.view().shape() : chosen.tensor().shape();
    const int64_t old_size = shape.empty() ? 1 : Pick(shape, random_);
    const int64_t new_size = RandomInteger(random_);
    const v1::Dtype old_dtype = chosen.tensor().dtype();
    const auto new_dtype = static_cast<v1::Dtype>(1 + random_() % v1::Dtype_MAX);
    for (v1::Input& input : *job_.mutable_inputs()) {
      v1::Tensor& tensor = *input.mutable_tensor();
      if (dtypes) {
        if (tensor.dtype() == old_dtype) tensor.set_dtype(new_dtype);
        continue;
      }
      auto& sizes =
          input.has_view() ? *input.mutable_view()->mutable_shape() : *tensor.mutable_shape();
      std::replace(sizes.begin(), sizes.end(), old_size, new_size);
    }
  }

  // The same shape, as a view with any strides of a tensor that just holds it.
  void ViewInput(v1::Input& input) {
    if (input.has_view() || !ParseTensorType(input.tensor()).ok()) return;
    v1::View& view = *input.mutable_view();
    view.mutable_shape()->Swap(input.mutable_tensor()->mutable_shape());
    view.set_offset(static_cast<int64_t>(random_() % 3));
    int64_t elements = view.offset() + 1;
    for (const int64_t size : view.shape()) {
      const int64_t stride = random_() % 2 == 0 ? 1 : static_cast<int64_t>(random_() % 25) - 8;
      const int64_t reach = stride * std::max<int64_t>(size - 1, 0);
      view.add_strides(stride);
      if (reach < 0) view.set_offset(view.offset() - reach);
      elements += std::abs(reach);
    }
    input.mutable_tensor()->add_shape(elements);
  }

  // Any operation, on values that the job has.
  void AddStep() {
    v1::Step& step = *job_.add_steps();
    const auto& operations = *v1::Step::descriptor()->FindOneofByName("operation");
    Put(step, operations.field(random_() % operations.field_count()));
    for (uint64_t count = random_() % 4; count > 0; --count) step.add_inputs(Pick(names_, random_));
    AddOutput(step);
  }

  // Of the last value with respect to an input, with the value as its own cotangent.
  void AddGradient() {
    v1::Step& step = *job_.add_steps();
    step.mutable_gradient()->set_results(1);
    for (const std::string& name : {names_.back(), names_.back(), RandomInput().name()})
      step.add_inputs(name);
    AddOutput(step);
  }

  void AddOutput(v1::Step& step) {
    step.add_outputs(absl::StrCat("step", job_.steps_size()));
    job_.add_outputs()->set_name(step.outputs(step.outputs_size() - 1));
  }

  v1::Job& job_;
  Random& random_;
  std::vector<Message*> messages_;
  std::vector<std::string> names_;
};

}  // namespace

const std::vector<v1::RunRequest>& ExampleJobs() {
  static const std::vector<v1::RunRequest> jobs = [] {
    Random random(0);
    std::vector<v1::RunRequest> built;
    for (const Example& example : kExamples) built.push_back(Build(example, random));
    return built;
  }();
  return jobs;
}

void MutateJob(v1::RunRequest& request, Random& random) {
  Mutator(request, random).Mutate();
  if (random() % 32 == 0) return;
  for (v1::Input& input : *request.mutable_job()->mutable_inputs()) FillInput(input, random);
}

}  // namespace kernelwire
