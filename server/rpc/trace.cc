#include "server/rpc/trace.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "kernels/runtime/status.h"

namespace kernelwire {
namespace {

constexpr size_t kMaxRequestIdBytes = 256;

// The version, the trace, the parent span and the flags, in lower-case hexadecimal.
constexpr absl::string_view kTraceparentForm =
    "00-00000000000000000000000000000000-0000000000000000-00";

// The part of `text` that the standard defines, or nothing if it is malformed.
absl::string_view ValidTraceparent(absl::string_view text) {
  const absl::string_view known = text.substr(0, kTraceparentForm.size());
  if (known.size() < kTraceparentForm.size() || absl::StartsWith(known, "ff")) return {};
  for (size_t i = 0; i < known.size(); ++i) {
    const bool digit = absl::ascii_isxdigit(known[i]) && !absl::ascii_isupper(known[i]);
    if (kTraceparentForm[i] == '-' ? known[i] != '-' : !digit) return {};
  }
  const auto is_zero = [&](size_t start, size_t length) {
    return known.substr(start, length) == kTraceparentForm.substr(start, length);
  };
  if (is_zero(3, 32) || is_zero(36, 16)) return {};
  // Only later versions may add fields.
  if (text.size() > known.size() && (is_zero(0, 2) || text[known.size()] != '-')) return {};
  return known;
}

}  // namespace

Trace Trace::OfMetadata(absl::string_view request_id, absl::string_view traceparent) {
  return {.request_id = AsMetadata(request_id),
          .traceparent = std::string(ValidTraceparent(traceparent))};
}

absl::Status Trace::Override(std::string job_request_id, absl::string_view job_traceparent) {
  if (const absl::string_view valid = ValidTraceparent(job_traceparent); !valid.empty()) {
    traceparent = std::string(valid);
  }
  if (!job_request_id.empty()) request_id = std::move(job_request_id);
  if (request_id.size() <= kMaxRequestIdBytes) return absl::OkStatus();
  const size_t bytes = request_id.size();
  request_id.clear();
  return InvalidArgument("request_id has ", bytes, " bytes, but the limit is ", kMaxRequestIdBytes);
}

std::string AsMetadata(absl::string_view text) {
  std::string value;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool at_an_end = i == 0 || i + 1 == text.size();
    if (absl::ascii_isgraph(text[i]) || (text[i] == ' ' && !at_an_end)) {
      value += text[i];
    } else {
      absl::StrAppendFormat(&value, "%%%02X", static_cast<unsigned char>(text[i]));
    }
  }
  return value;
}

}  // namespace kernelwire
