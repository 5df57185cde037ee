// Compiles a variant's kernels, and launches them. forward.cuh and backward.cuh describe them.
#include <algorithm>
#include <optional>

#include "kernels/attention/cuda/launch.h"
#include "kernels/attention/cuda/tensor_map.h"
#include "kernels/attention/general/cuda.h"
#include "kernels/attention/general/cuda/generator.h"
#include "kernels/attention/general/cuda/sequences.h"

namespace kernelwire {
namespace attention::general {
namespace {

// Up to two tiles of the decoding kernel, the second of which finds its keys in the L2 cache.
constexpr int kMaxFewRows = 32;
// Fewer keys would not pay for storing their sums.
constexpr int kMinSplitKeys = 256;
// One thread adds up an element's splits.
constexpr int kMaxSplits = 128;

// Describes two tensors of `heads` heads, whose rows are those of `side`.
absl::StatusOr<RingMaps> MapsOf(const TensorMapEncoder& encoder,
                                const std::array<Strided, 2>& tensors, const Side& side,
                                int64_t heads, int head_size) {
  using Axis = TensorMapEncoder::Axis;
  const Axis single = {1, head_size};
  const auto axis = [&](int64_t size, int64_t stride) {
    return stride == 0 ? single : Axis{size, stride};
  };
  const auto is_taken = [](const Axis& each) { return TensorMapEncoder::Takes(each.stride); };
  if (side.size < kBoxSide) return RingMaps{};
  RingMaps maps = {.exist = true};
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Strided& tensor = tensors[i];
    const std::array<Axis, 4> axes = {Axis{side.size, tensor.row}, axis(heads, tensor.head),
                                      axis(side.sequences, tensor.batch), single};
    if (!std::ranges::all_of(axes, is_taken)) return RingMaps{};
    KW_RETURN_IF_ERROR(
        encoder.Encode(maps.of[i], tensor.data, head_size, axes, kBoxSide, kBoxSide));
  }
  return maps;
}

// Whose rows pass through a kernel's ring.
enum class Passing { kKeys, kQueries };

// One variant's kernels on the device.
class Kernels {
 public:
  static absl::StatusOr<Kernels> Compile(const Generated& generated, const CudaContext& context) {
    KW_RETURN_IF_ERROR(PreloadSequenceCheck());
    Kernels kernels;
    KW_ASSIGN_OR_RETURN(kernels.library_, context.jit.Compile(generated.source));
    for (const GeneratedKernel& kernel : generated.kernels) {
      KW_ASSIGN_OR_RETURN(
          const LoadedKernel loaded,
          LoadedKernel::Load(kernels.library_, kernel.name, kernel.threads(), kernel.shared_bytes));
      if (kernel.for_hopper)
        KW_RETURN_IF_ERROR(kernels.ReadyForHopper(loaded, {kernel.tiling.warps}));
      int resident = 0;
      KW_RETURN_IF_CUDA_ERROR(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
          &resident, loaded.function, loaded.threads, loaded.shared_bytes));
      kernels.loaded_.push_back(
          {kernel, loaded, resident * context.properties.multiProcessorCount});
    }
    return kernels;
  }

  const GeneratedKernel& shape(int kernel) const { return loaded_[kernel].shape; }
  // How many of its blocks the card runs at once.
  int wave(int kernel) const { return loaded_[kernel].wave; }

  // The tiles of a side with `unit` rows for each position, in all the heads of k.
  int64_t Tiles(int kernel, const Arguments& arguments, const Side& side, int unit) const {
    if (side.size * unit == 0) return 0;
    return arguments.key_heads * side.TileCount(unit, shape(kernel).tiling.rows());
  }

  absl::Status Launch(int kernel, int64_t tiles, int parts, const Arguments& arguments,
                      Stream& stream, Passing passing = Passing::kKeys) const {
    const LoadedKernel& code = loaded_[kernel].code;
    if (tiles == 0) return absl::OkStatus();
    if (!shape(kernel).for_hopper) {
      return code.Launch(tiles, parts, NativeStream(stream), arguments);
    }
    const Sequences& sequences = arguments.sequences;
    KW_ASSIGN_OR_RETURN(
        const RingMaps maps,
        passing == Passing::kKeys
            ? MapsOf(*encoder_, {arguments.k, arguments.v}, sequences.keys, arguments.key_heads,
                     arguments.head_size)
            : MapsOf(*encoder_, {arguments.q, arguments.backward.dout}, sequences.queries,
                     arguments.key_heads * arguments.group, arguments.head_size));
    return code.Launch(tiles, parts, NativeStream(stream), arguments, maps);
  }

  const char* Products(int kernel) const { return shape(kernel).for_hopper ? "wgmma" : "mma.sync"; }

 private:
  struct Loaded {
    GeneratedKernel shape;
    LoadedKernel code;
    int wave;
  };

  absl::Status ReadyForHopper(const LoadedKernel& kernel, HopperBlock block) {
    cudaFuncAttributes attributes;
    KW_RETURN_IF_CUDA_ERROR(cudaFuncGetAttributes(&attributes, kernel.function));
    if (attributes.numRegs != block.start_registers()) {
      return absl::InternalError(absl::StrCat("NVRTC gave an attention kernel ", attributes.numRegs,
                                              " registers, but it needs ",
                                              block.start_registers()));
    }
    KW_ASSIGN_OR_RETURN(encoder_, TensorMapEncoder::Create());
    return absl::OkStatus();
  }

  KernelLibrary library_;
  // Set if any kernel is for Hopper.
  std::optional<TensorMapEncoder> encoder_;
  std::vector<Loaded> loaded_;
};

class ForwardPlan final : public PlanOf<AttentionProblem> {
 public:
  explicit ForwardPlan(Kernels kernels) : kernels_(std::move(kernels)) {}

  int64_t WorkspaceBytes(const AttentionProblem& problem) const override {
    const int splits = GridOf(problem).splits;
    const int64_t row_bytes = problem.variant.head_size * sizeof(float) + sizeof(Totals);
    return splits == 1 ? 0 : splits * problem.unbound.query_rows * row_bytes;
  }

  Choices Chosen(const AttentionProblem& problem) const override {
    const Grid grid = GridOf(problem);
    return {{"products", kernels_.Products(grid.kernel)},
            {"tile_rows", absl::StrCat(kernels_.shape(grid.kernel).tiling.rows())},
            {"splits", absl::StrCat(grid.splits)}};
  }

  absl::Status Run(const AttentionProblem& problem, const Launch& launch) const override {
    KW_RETURN_IF_ERROR(LaunchSequenceCheck(problem.CheckOf(launch), launch.stream));
    const Grid grid = GridOf(problem);
    Arguments arguments = problem.Bind(launch);
    if (grid.splits == 1)
      return kernels_.Launch(grid.kernel, grid.tiles, 1, arguments, launch.stream);
    const int64_t elements = arguments.query_rows * arguments.head_size;
    auto& forward = arguments.forward;
    forward.splits = grid.splits;
    forward.partial_sums = static_cast<float*>(launch.workspace);
    forward.partial_totals =
        reinterpret_cast<Totals*>(forward.partial_sums + grid.splits * elements);
    KW_RETURN_IF_ERROR(
        kernels_.Launch(grid.kernel, grid.tiles, grid.splits, arguments, launch.stream));
    return kernels_.Launch(kJoinSplits, ItemBlocks(elements), 1, arguments, launch.stream);
  }

 private:
  struct Grid {
    ForwardKernel kernel;
    int64_t tiles;
    int splits;
  };

  Grid GridOf(const AttentionProblem& problem) const {
    const Side& queries = problem.sequences.queries;
    const int group = problem.unbound.group;
    const bool few =
        queries.size * group <= kMaxFewRows * (queries.offsets ? queries.sequences : 1);
    const ForwardKernel kernel = few ? kAttendFew : kAttendMany;
    const int64_t tiles = kernels_.Tiles(kernel, problem.unbound, queries, group);
    if (tiles == 0) return {kernel, 0, 1};
    // A second wave evens out sequences of different lengths, where the splits' sums are small.
    const int64_t useful = std::min<int64_t>((few ? 2 : 1) * kernels_.wave(kernel) / tiles,
                                             problem.MostKeys() / kMinSplitKeys);
    return {kernel, tiles, static_cast<int>(std::clamp<int64_t>(useful, 1, kMaxSplits))};
  }

  const Kernels kernels_;
};

class BackwardPlan final : public PlanOf<AttentionBackwardProblem> {
 public:
  explicit BackwardPlan(Kernels kernels) : kernels_(std::move(kernels)) {}

  int64_t WorkspaceBytes(const AttentionBackwardProblem& problem) const override {
    return problem.WorkspaceBytes();
  }

  Choices Chosen(const AttentionBackwardProblem& /*problem*/) const override {
    return {{"products", kernels_.Products(kDifferentiateQueries)}};
  }

  absl::Status Run(const AttentionBackwardProblem& problem, const Launch& launch) const override {
    KW_RETURN_IF_ERROR(LaunchSequenceCheck(problem.CheckOf(launch), launch.stream));
    const Arguments arguments = problem.Bind(launch);
    KW_RETURN_IF_ERROR(problem.ClearBiasGradient(arguments, launch.stream));
    const auto run = [&](BackwardKernel kernel, const Side& side, int unit, Passing passing) {
      return kernels_.Launch(kernel, kernels_.Tiles(kernel, arguments, side, unit),
                             kernels_.shape(kernel).parts, arguments, launch.stream, passing);
    };
    KW_RETURN_IF_ERROR(
        run(kDifferentiateQueries, arguments.sequences.queries, arguments.group, Passing::kKeys));
    KW_RETURN_IF_ERROR(run(kDifferentiateKeys, arguments.sequences.keys, 1, Passing::kQueries));
    if (!problem.bias_broadcasts) return absl::OkStatus();
    return kernels_.Launch(kRoundBiasGradient, ItemBlocks(arguments.backward.dbias_elements), 1,
                           arguments, launch.stream);
  }

 private:
  const Kernels kernels_;
};

}  // namespace
}  // namespace attention::general

namespace general = attention::general;

PlanOr PlanAttentionOnCuda(const AttentionProblem& problem, const CudaContext& context) {
  KW_ASSIGN_OR_RETURN(general::Kernels kernels,
                      general::Kernels::Compile(
                          general::GenerateForward(problem.variant, context.hopper), context));
  return std::make_unique<general::ForwardPlan>(std::move(kernels));
}

PlanOr PlanAttentionBackwardOnCuda(const AttentionBackwardProblem& problem,
                                   const CudaContext& context) {
  KW_ASSIGN_OR_RETURN(general::Kernels kernels,
                      general::Kernels::Compile(
                          general::GenerateBackward(problem.variant, context.hopper), context));
  return std::make_unique<general::BackwardPlan>(std::move(kernels));
}

}  // namespace kernelwire
