#include "kernelwire/job.h"

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"

namespace kernelwire::client {
namespace {

// Leaves the step without an operation if the message is not one, which the server then refuses.
void SetOperation(const google::protobuf::Message& operation, v1::Step& step) {
  using google::protobuf::Descriptor, google::protobuf::FieldDescriptor;
  static const auto* const fields = [] {
    auto* by_type = new absl::flat_hash_map<const Descriptor*, const FieldDescriptor*>;
    const auto* const choices = v1::Step::descriptor()->FindOneofByName("operation");
    for (int i = 0; i < choices->field_count(); ++i) {
      (*by_type)[choices->field(i)->message_type()] = choices->field(i);
    }
    return by_type;
  }();
  if (const auto found = fields->find(operation.GetDescriptor()); found != fields->end()) {
    step.GetReflection()->MutableMessage(&step, found->second)->CopyFrom(operation);
  }
}

}  // namespace

Value Job::Parameter(v1::Dtype dtype, const Shape& shape) {
  v1::Parameter& parameter = parameters_.emplace_back();
  parameter.set_name(absl::StrCat("parameter", parameters_.size() - 1));
  parameter.mutable_type()->set_dtype(dtype);
  parameter.mutable_type()->mutable_shape()->Assign(shape.begin(), shape.end());
  return {parameter.name()};
}

Value Job::NumberParameter() {
  Value value = Parameter(v1::DTYPE_FLOAT64, {});
  parameters_.back().set_weak(true);
  return value;
}

Value Job::Add(const google::protobuf::Message& operation, const Arguments& arguments) {
  return Add(operation, arguments, 1).front();
}

Values Job::Add(const google::protobuf::Message& operation, const Arguments& arguments, int results,
                const Sizes& sizes) {
  v1::Step& step = *message_.add_steps();
  SetOperation(operation, step);
  for (const Argument& argument : arguments) step.add_inputs(NameOf(argument));
  for (const auto& [field, value] : sizes) {
    v1::SizeBinding& binding = *step.add_sizes();
    binding.set_field(field);
    binding.set_value(value.name);
  }
  const int number = names_++;
  Values values;
  for (int i = 0; i < results; ++i) {
    step.add_outputs(values.emplace_back(Value{absl::StrCat("step", number, ".", i)}).name);
  }
  return values;
}

Value Job::Apply(v1::Function function, const Arguments& arguments) {
  v1::Elementwise elementwise;
  elementwise.set_function(function);
  Arguments named = arguments;
  for (Argument& argument : named) {
    if (const auto* integer = std::get_if<int64_t>(&argument)) {
      elementwise.add_scalars()->set_integer(*integer);
    } else if (const auto* real = std::get_if<double>(&argument)) {
      elementwise.add_scalars()->set_real(*real);
    } else {
      continue;
    }
    argument = {};
  }
  return Add(elementwise, named);
}

Values Job::Gradient(const Value& result, const Values& arguments, const Argument& cotangent) {
  v1::Gradient gradient;
  gradient.set_results(1);
  Arguments inputs = {result, cotangent};
  inputs.insert(inputs.end(), arguments.begin(), arguments.end());
  return Add(gradient, inputs, static_cast<int>(arguments.size()));
}

Values Job::Loop(const Arguments& carry, int64_t max_iterations,
                 const std::function<Values(const Values&)>& body,
                 const std::function<Value(const Values&)>& until) {
  v1::Loop loop;
  loop.set_max_iterations(max_iterations);
  Values first;
  Values carried;
  for (const Argument& each : carry) {
    first.push_back({NameOf(each)});
    loop.add_carry(carried.emplace_back(Value{absl::StrCat("carry", names_++)}).name);
  }
  Arguments inputs(first.begin(), first.end());
  if (until) inputs.emplace_back(until(first));
  // The steps so far wait in the loop's message while the body's are added.
  message_.mutable_steps()->Swap(loop.mutable_steps());
  const Values next = body(carried);
  if (until) loop.set_until(until(next).name);
  message_.mutable_steps()->Swap(loop.mutable_steps());
  for (const Value& value : next) loop.add_next(value.name);
  return Add(loop, inputs, static_cast<int>(carry.size()) + 1);
}

std::string Job::NameOf(const Argument& argument) {
  if (std::holds_alternative<std::monostate>(argument)) return "";
  if (const auto* value = std::get_if<Value>(&argument)) return value->name;
  std::string name = absl::StrCat("argument", sources_.size());
  AddInput(name, argument);
  return name;
}

void Job::AddInput(const std::string& name, const Argument& argument) {
  message_.add_inputs()->set_name(name);
  sources_.emplace_back(argument);
}

void Job::AddOutput(const Value& value, bool keep) {
  v1::Output& output = *message_.add_outputs();
  output.set_name(value.name);
  output.set_keep(keep);
}

}  // namespace kernelwire::client
