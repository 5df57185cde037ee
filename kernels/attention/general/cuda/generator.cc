#include "kernels/attention/general/cuda/generator.h"

#include <bit>

#include "absl/strings/str_format.h"
#include "kernels/attention/cuda/launch.h"
#include "kernels/attention/cuda/type_names.h"
#include "kernels/attention/general/cuda/sources.h"

namespace kernelwire::attention::general {
namespace {

// The side of one product on the tensor cores.
constexpr int kProductRows = 16;
constexpr Tiling kItemTiling = {.warps = kItemThreads / 32};

int TileWidth(const Variant& variant) {
  return static_cast<int>(std::bit_ceil<unsigned>(std::max(variant.head_size, kProductRows)));
}
int RowBytes(const Variant& variant) { return TileWidth(variant) * SizeOf(variant.dtype); }
bool IsHalf(const Variant& variant) { return variant.dtype != DType::kFloat32; }
// Each of these costs a lane some registers for every line or score.
bool ModifiesScores(const Variant& variant) {
  return variant.has_bias || variant.has_mask || variant.has_soft_cap;
}

// Narrower heads would leave a box half empty, and wider ones need too many registers.
bool SuitsHopper(const Variant& variant) {
  return IsHalf(variant) && !ModifiesScores(variant) && variant.page_size == 0 &&
         variant.head_size > kBoxSide / 2 && variant.head_size <= 2 * kBoxSide &&
         variant.head_size * SizeOf(variant.dtype) % kRowAlignment == 0;
}

GeneratedKernel ForHopper(const char* name, int step_rows, int warpgroups = 2) {
  return {.name = name,
          .tiling = {.warps = 4 * warpgroups, .warp_tiles = 1, .step_rows = step_rows},
          .shared_bytes = kHopperSharedBytes,
          .for_hopper = true};
}

// Shrinks the step, and then the block, until they fit in shared memory. The block keeps `kept`
// tensors, and a step's row has two of them and `extra_bytes`.
GeneratedKernel Fit(const char* name, Tiling tiling, const Variant& variant, int kept,
                    int extra_bytes = 0) {
  const int row_bytes = RowBytes(variant);
  while (true) {
    const int bytes = kept * tiling.rows() * row_bytes +
                      tiling.stages * tiling.step_rows * (2 * row_bytes + extra_bytes);
    if (bytes <= kPortableSharedBytes) return {name, tiling, bytes};
    (tiling.step_rows > kProductRows ? tiling.step_rows : tiling.warps) /= 2;
  }
}

// `functions` are those that the kernels call, less the "OnHopper" of those for Hopper.
Generated Print(const Variant& variant, const char* text, const char* hopper_text,
                const std::array<GeneratedKernel, 3>& kernels,
                const std::array<absl::string_view, 3>& functions) {
  const auto flag = [](absl::string_view name, bool value) {
    return absl::StrCat("inline constexpr bool ", name, value ? " = true;\n" : " = false;\n");
  };
  const auto number = [](absl::string_view name, int value) {
    return absl::StrCat("inline constexpr int ", name, " = ", value, ";\n");
  };
  std::string source = absl::StrCat(
      kBlocksSource, "namespace kernelwire::attention::general {\n",
      "using Precision = ", PrecisionName(variant.dtype, variant.allows_tf32), ";\n",
      "using Bias = ", TypeName(variant.bias_dtype), ";\n", number("kHeadSize", variant.head_size),
      number("kTileWidth", TileWidth(variant)), number("kPageSize", variant.page_size),
      number("kKeyParts", kernels[kDifferentiateKeys].parts), flag("kHasBias", variant.has_bias),
      flag("kHasMask", variant.has_mask), flag("kAdjacentKeys", variant.adjacent_keys),
      flag("kHasSoftCap", variant.has_soft_cap),
      flag("kHasBiasGradient", variant.has_bias_gradient),
      flag("kRefinesDelta", variant.RefinesDelta()), "}\n", kCommonSource, text,
      kernels[0].for_hopper ? hopper_text : "",
      "using namespace kernelwire::attention::general;\n");
  for (size_t i = 0; i < kernels.size(); ++i) {
    const GeneratedKernel& kernel = kernels[i];
    const Tiling& tiling = kernel.tiling;
    const std::string shape = absl::StrFormat("<Tiling{%d, %d, %d, %d}>", tiling.warps,
                                              tiling.warp_tiles, tiling.step_rows, tiling.stages);
    if (kernel.for_hopper) {
      absl::StrAppendFormat(&source,
                            "extern \"C\" __global__ void __launch_bounds__(%d, 1)\n"
                            "%s(const __grid_constant__ Arguments arguments,\n"
                            "    const __grid_constant__ RingMaps maps) {\n"
                            "  %sOnHopper%s(arguments, maps);\n}\n",
                            kernel.threads(), kernel.name, functions[i], shape);
    } else {
      absl::StrAppendFormat(
          &source,
          "extern \"C\" __global__ void __launch_bounds__(%d)\n"
          "%s(const __grid_constant__ Arguments arguments) { %s%s(arguments); }\n",
          kernel.threads(), kernel.name, functions[i], tiling.rows() == 0 ? "" : shape);
    }
  }
  return {source, kernels};
}

}  // namespace

// Two tiles of rows a warp halve its reads of shared memory, which would otherwise bound it. They
// and long steps are taken wherever 255 registers allow.
Generated GenerateForward(const Variant& variant, bool hopper) {
  const bool is_narrow = IsHalf(variant) && variant.head_size <= 128;
  const Tiling many = {.warps = 4,
                       .warp_tiles = is_narrow ? 2 : 1,
                       .step_rows = is_narrow && !ModifiesScores(variant) ? 64 : 32,
                       .stages = 2};
  // Stages of at most 16 KiB, so that a multiprocessor holds four such blocks.
  const int row_bytes = RowBytes(variant);
  const Tiling few = {.warps = 1,
                      .warp_tiles = 1,
                      .step_rows = row_bytes <= 256 ? 32 : 16,
                      .stages = row_bytes <= 512 ? 3 : 2};
  GeneratedKernel of_many = Fit("AttendMany", many, variant, 1);
  if (hopper && SuitsHopper(variant)) {
    of_many = variant.head_size <= kBoxSide ? ForHopper(of_many.name, kBoxSide, /*warpgroups=*/4)
                                            : ForHopper(of_many.name, 2 * kBoxSide);
  }
  return Print(
      variant, kForwardSource, kHopperForwardSource,
      {of_many, Fit("AttendFew", few, variant, 1), GeneratedKernel{"JoinItems", kItemTiling}},
      {"Attend", "Attend", "JoinSplits"});
}

Generated GenerateBackward(const Variant& variant, bool hopper) {
  const bool is_plain = IsHalf(variant) && !ModifiesScores(variant);
  const Tiling queries = {.warps = 4,
                          .warp_tiles = is_plain && variant.head_size <= 128 ? 2 : 1,
                          .step_rows = 32,
                          .stages = 2};
  const int key_tiles = is_plain && variant.head_size <= 64 ? 2 : 1;
  const Tiling keys = {.warps = 4,
                       .warp_tiles = key_tiles,
                       .step_rows = is_plain && key_tiles == 1 ? 64 : 32,
                       .stages = 2};
  GeneratedKernel of_queries = Fit("QueryGradients", queries, variant, 2);
  GeneratedKernel of_keys = Fit("KeyGradients", keys, variant, 2, sizeof(QueryTerms));
  of_keys.parts = RowBytes(variant) <= 256 ? 1 : 2;
  if (hopper && SuitsHopper(variant)) {
    of_queries = ForHopper(of_queries.name, kBoxSide);
    of_keys = ForHopper(of_keys.name, kBoxSide);
  }
  return Print(variant, kBackwardSource, kHopperBackwardSource,
               {of_queries, of_keys, GeneratedKernel{"BiasGradient", kItemTiling}},
               {"DifferentiateQueries", "DifferentiateKeys", "RoundBiasGradient"});
}

}  // namespace kernelwire::attention::general
