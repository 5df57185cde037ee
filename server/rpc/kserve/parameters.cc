#include "server/rpc/kserve/parameters.h"

#include <google/protobuf/util/json_util.h>

#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "kernels/runtime/status.h"
#include "kernelwire/v1/glue.pb.h"

namespace kernelwire::kserve {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using inference::InferParameter;

// Parsing JSON holds a gRPC thread, and the limit on a request's fields cannot see into it.
constexpr size_t kMaxJsonBytes = 1 << 20;

absl::Status NoSuchOption(const google::protobuf::Descriptor& type) {
  std::vector<absl::string_view> names(type.field_count());
  for (int i = 0; i < type.field_count(); ++i) names[i] = type.field(i)->name();
  return InvalidArgument("the operation's options are [", absl::StrJoin(names, ", "), "]");
}

absl::Status SetEnum(const FieldDescriptor& field, const std::string& text, Message& options) {
  const google::protobuf::EnumDescriptor& type = *field.enum_type();
  const absl::string_view prefix = absl::StripSuffix(type.value(0)->name(), "UNSPECIFIED");
  std::vector<std::string> choices;
  for (int i = 1; i < type.value_count(); ++i) {
    const absl::string_view name = type.value(i)->name();
    choices.push_back(absl::AsciiStrToLower(absl::StripPrefix(name, prefix)));
    if (absl::EqualsIgnoreCase(text, name) || absl::EqualsIgnoreCase(text, choices.back())) {
      options.GetReflection()->SetEnum(&options, &field, type.value(i));
      return absl::OkStatus();
    }
  }
  return InvalidArgument("it is ", Quoted(text), ", but must be one of ",
                         absl::StrJoin(choices, ", "));
}

std::string JsonOf(const InferParameter& value) {
  switch (value.parameter_choice_case()) {
    case InferParameter::kBoolParam:
      return value.bool_param() ? "true" : "false";
    case InferParameter::kInt64Param:
      return absl::StrCat(value.int64_param());
    case InferParameter::kUint64Param:
      return absl::StrCat(value.uint64_param());
    case InferParameter::kDoubleParam:
      return absl::StrFormat("%.17g", value.double_param());
    default:
      // perf_analyzer cannot send a colon.
      return absl::StrReplaceAll(value.string_param(), {{"=", ":"}});
  }
}

}  // namespace

absl::Status SetOption(const std::string& name, const InferParameter& value, Message& options) {
  const FieldDescriptor* field = options.GetDescriptor()->FindFieldByName(name);
  if (field == nullptr) return NoSuchOption(*options.GetDescriptor());
  if (value.has_string_param() && !field->is_repeated()) {
    if (field->enum_type() != nullptr) return SetEnum(*field, value.string_param(), options);
    if (field->type() == FieldDescriptor::TYPE_STRING) {
      options.GetReflection()->SetString(&options, field, value.string_param());
      return absl::OkStatus();
    }
  }
  if (value.string_param().size() > kMaxJsonBytes) {
    return ResourceExhausted("it has ", value.string_param().size(), " bytes, but the limit is ",
                             kMaxJsonBytes);
  }
  std::string json = JsonOf(value);
  if (field->message_type() == v1::Scalar::descriptor() && !absl::StrContains(json, '{')) {
    const char* const kind = value.has_bool_param()                                ? "boolean"
                             : value.has_int64_param() || value.has_uint64_param() ? "integer"
                                                                                   : "real";
    json = absl::StrCat("{\"", kind, "\":", json, "}");
  }
  if (field->is_repeated() && !absl::StartsWith(absl::StripLeadingAsciiWhitespace(json), "[")) {
    json = absl::StrCat("[", json, "]");
  }
  const std::unique_ptr<Message> parsed(options.New());
  google::protobuf::util::JsonParseOptions lenient;
  // perf_analyzer sends everything in lower case.
  lenient.case_insensitive_enum_parsing = true;
  const auto status = google::protobuf::util::JsonStringToMessage(
      absl::StrCat("{\"", name, "\":", json, "}"), parsed.get(), lenient);
  if (!status.ok()) {
    const std::string type(field->message_type() == nullptr ? field->type_name()
                                                            : field->message_type()->name());
    return InvalidArgument("it is ", Quoted(json), ", but must be ",
                           field->is_repeated() ? "a JSON list of " : "one ", type, ": ",
                           Quoted(std::string(status.message())));
  }
  // Whatever else the text may have set stays behind.
  options.GetReflection()->SwapFields(&options, parsed.get(), {field});
  return absl::OkStatus();
}

}  // namespace kernelwire::kserve
