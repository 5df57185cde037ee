#include "server/rpc/kserve/models.h"

#include <algorithm>
#include <map>

#include "kernels/runtime/status.h"

namespace kernelwire::kserve {
namespace {

Port Complex(const char* name) { return {.name = name, .rank = 1, .complex = true}; }
Port Optional(const char* name) { return {.name = name, .optional = true}; }
Port Maps() { return {.name = "smaps", .rank = 1, .complex = true, .optional = true}; }

bool ReturnsStats(const v1::Step& step) {
  return step.attention().return_stats() || step.triangle_attention().return_stats();
}
Port Statistic(const char* name, int rank = 4) {
  return {.name = name, .rank = rank, .exists = ReturnsStats};
}

bool HasSecondResult(const v1::Step& step) {
  constexpr v1::Epilog kWithOne[] = {v1::EPILOG_UNSPECIFIED, v1::EPILOG_RELU, v1::EPILOG_GELU,
                                     v1::EPILOG_DRELU, v1::EPILOG_DGELU};
  return std::ranges::count(kWithOne, step.matmul().epilog()) == 0;
}

// In the order that each operation's message gives.
const Signature* SignatureOf(const std::string& operation) {
  static const auto& signatures = *new std::map<std::string, Signature>{
      {"noop", {}},
      {"gather_reduce",
       {{{"table"}, {"indices", "INT32"}, Optional("weights"), Optional("offsets")}, {{"output"}}}},
      {"tensor_product",
       {{{"x"}, {"y"}, {"weights"}, Optional("senders"), Optional("receivers")}, {{"output"}}}},
      {"triangle_attention",
       {{{"q", "FP16", 5},
         {"k", "FP16", 5},
         {"v", "FP16", 5},
         {"bias", "FP32", 5},
         Optional("mask")},
        {{"output", "FP16", 5}, Statistic("lse"), Statistic("amax")}}},
      {"attention",
       {{{"q", "FP16", 4},
         {"k", "FP16", 4},
         {"v", "FP16", 4},
         Optional("bias"),
         Optional("mask"),
         Optional("query_lengths"),
         Optional("key_lengths"),
         Optional("query_offsets"),
         Optional("key_offsets"),
         Optional("page_table")},
        {{"output", "FP16", 4}, Statistic("lse", 3), Statistic("amax", 3)}}},
      {"matmul",
       {{{"a"}, {"b"}, Optional("c"), Optional("bias"), Optional("aux")},
        {{"output"}, {.name = "second", .exists = HasSecondResult}}}},
      {"nufft1",
       {{{"points"}, Complex("strengths"), Maps(), Optional("weights")}, {Complex("output")}}},
      {"nufft2",
       {{{"points"}, Complex("modes"), Maps(), Optional("weights")}, {Complex("output")}}},
      {"nufft3", {{{"points"}, Complex("strengths"), {"targets"}}, {Complex("output")}}},
      {"toeplitz_kernel", {{{"points"}, Optional("weights")}, {{"output"}}}},
      {"toeplitz_normal", {{{"kernel"}, Complex("modes"), Maps()}, {Complex("output")}}},
      {"density_compensation", {{{"points"}}, {{"output"}}}},
  };
  const auto found = signatures.find(operation);
  return found == signatures.end() ? nullptr : &found->second;
}

}  // namespace

absl::StatusOr<Model> FindModel(const std::string& name, const std::string& version) {
  const auto* field = v1::Step::descriptor()->FindFieldByName(name);
  if (field == nullptr || field->containing_oneof() == nullptr ||
      field->containing_oneof()->name() != "operation") {
    return absl::NotFoundError(absl::StrCat("the model ", Quoted(name),
                                            " is not an operation; RepositoryIndex lists them"));
  }
  if (!version.empty() && version != kModelVersion) {
    return absl::NotFoundError(absl::StrCat("the model's version is ", Quoted(version),
                                            ", but must be empty or ", kModelVersion));
  }
  return Model{.operation = field, .signature = SignatureOf(name)};
}

}  // namespace kernelwire::kserve
