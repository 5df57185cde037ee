// The plan of triangle attention's backward pass: lays out the workspace, and launches the kernels
// of this folder. arguments.h has the outline.
#include <bit>
#include <climits>

#include "kernels/attention/cuda/launch.h"
#include "kernels/attention/cuda/triangle_backward/generator.h"
#include "kernels/attention/cuda/triangle_backward/hopper.h"
#include "kernels/attention/cuda/triangle_backward/small_kernels.cuh"
#include "kernels/attention/cuda/triangle_hopper.cuh"
#include "kernels/attention/cuda/triangle_padding.cuh"
#include "kernels/attention/triangle_cuda.h"

namespace kernelwire {
namespace attention::triangle_backward {
namespace {

using Problem = TriangleAttentionBackwardProblem;

static_assert(kStepLines == kStepKeys && kOwnedLines == kArrangedQueryMultiple);
static_assert(kArrangedStepMultiple == 2, "a stage of a sweep may hold two steps");

constexpr TriangleInput kInputsWithHeads[] = {kQ, kK, kV, kSavedOut, kDout};

// A block for dbias takes about as long to start and to end as for this many rows.
constexpr int kRowsOfOverhead = 4;
// The rows are split only while there are fewer blocks than this for each multiprocessor, which
// bounds the partial sums.
constexpr int kMaxSplitWaves = 4;

// The sizes by which the bias is arranged for a sweep, which takes no mask from that kernel.
TriangleSizes BiasSizes(TriangleSizes sizes, bool owns_keys) {
  sizes.rows = 0;
  if (owns_keys) std::swap(sizes.queries, sizes.keys);
  return sizes;
}

// How the blocks for dbias divide the work.
struct BiasGrid {
  BiasGrid(const TriangleSizes& sizes, const BiasTiling& tiling, int multiprocessors)
      : tiles(sizes.batch * sizes.heads * CeilDiv(sizes.queries, kOwnedLines) *
              CeilDiv(sizes.keys, tiling.keys)) {
    const auto cost = [&](int64_t count) {
      return CeilDiv(tiles * count, multiprocessors) *
             (CeilDiv(sizes.rows, count) + kRowsOfOverhead);
    };
    const int64_t most = std::min(sizes.rows, kMaxSplitWaves * multiprocessors / tiles);
    for (int count = 2; count <= most; ++count) {
      if (cost(count) < cost(splits)) splits = count;
    }
    split_rows = std::min<int64_t>(CeilDiv(sizes.rows, splits), INT_MAX);
    splits = CeilDiv(sizes.rows, split_rows);
  }

  int64_t tiles;
  int splits = 1;
  int64_t split_rows;
};

// Offsets in bytes. The stats are at 0.
struct Workspace {
  Workspace(const Problem& problem, const BiasGrid& grid)
      : kept_words(RoundUp(problem.sizes.keys, kOwnedLines) / kStepLines) {
    const TriangleSizes& sizes = problem.sizes;
    const auto add = [&](int64_t size) {
      return std::exchange(bytes, bytes + RoundUp(size, kLine));
    };
    add(sizes.attentions() * sizes.queries * sizeof(QueryStats));
    kept = add(sizes.batch * sizes.rows * kept_words * sizeof(uint32_t));
    for (const TriangleInput input : kInputsWithHeads)
      padded[input] = add(PaddedBytes(problem, input));
    const auto arranged = [&](bool owns_keys) {
      return Arrangement(BiasSizes(sizes, owns_keys), MaskFormat::kBits)
          .BiasBytes(SizeOf(problem.bias_dtype));
    };
    const int64_t partial_sums =
        grid.splits * sizes.batch * sizes.heads * sizes.queries * RoundUp(sizes.keys, 2);
    scratch =
        add(std::max({arranged(false), arranged(true), partial_sums * SizeOf(DType::kFloat32)}));
  }

  // Of the caches.
  static constexpr int kLine = 128;

  int kept_words;
  int64_t kept;
  int64_t padded[kDout + 1] = {};
  // Each main kernel in turn has it: for an arranged bias, or for the partial sums.
  int64_t scratch;
  int64_t bytes = 0;
};

// Returns `choose(T())` for the type of a dtype that attention takes.
template <typename Chooser>
auto ForType(DType dtype, Chooser choose) {
  if (dtype == DType::kFloat32) return choose(float{});
  return dtype == DType::kFloat16 ? choose(__half()) : choose(__nv_bfloat16());
}

class BackwardPlan final : public PlanOf<Problem> {
 public:
  BackwardPlan(const Problem& problem, const CudaContext& context)
      : form_(FormOf(problem, context.hopper ? context.properties.sharedMemPerBlockOptin
                                             : kPortableSharedBytes)),
        multiprocessors_(context.properties.multiProcessorCount),
        stats_(ForType(problem.dtype, []<typename T>(T) { return StatsKernel<T>; })),
        add_splits_(ForType(problem.bias_dtype, []<typename T>(T) { return AddSplitsKernel<T>; })),
        arrange_(problem.bias_dtype == DType::kFloat32 ? ArrangeKernel<uint32_t>
                                                       : ArrangeKernel<uint16_t>) {}

  absl::Status LoadKernels(const Problem& problem, const CudaContext& context) {
    KW_ASSIGN_OR_RETURN(const std::optional<MainKernels> hopper,
                        LoadHopperKernels(problem, context));
    on_hopper_ = hopper.has_value();
    if (on_hopper_) {
      kernels_ = *hopper;
    } else {
      KW_RETURN_IF_ERROR(CompilePortable(problem, context.jit));
    }
    KW_RETURN_IF_ERROR(Preload(stats_));
    KW_RETURN_IF_ERROR(Preload(add_splits_));
    KW_RETURN_IF_ERROR(Preload(arrange_));
    KW_RETURN_IF_ERROR(Preload(KeptKernel));
    return Preload(PadHeadsKernelFor(problem.dtype));
  }

  int64_t WorkspaceBytes(const Problem& problem) const override {
    return problem.has_no_scores() ? 0 : Workspace(problem, GridFor(problem)).bytes;
  }

  Choices Chosen(const Problem& /*problem*/) const override {
    return {{"products", on_hopper_ ? "wgmma" : "mma.sync"},
            {"padded_head_size", absl::StrCat(on_hopper_ ? kHopperHeadSize : form_.head_size)}};
  }

  absl::Status Run(const Problem& problem, const Launch& launch) const override {
    if (problem.has_no_scores()) return problem.ClearGradients(launch);
    const BiasGrid grid = GridFor(problem);
    const Workspace workspace(problem, grid);
    const Arguments arguments = PrepareInputs(problem, launch, workspace);
    KW_RETURN_IF_ERROR(LaunchStatus("arranging the inputs of triangle attention's backward pass"));
    void* scratch = static_cast<char*>(launch.workspace) + workspace.scratch;
    if (problem.wanted[kQ] || (form_.refines_delta() && problem.needs_ds())) {
      KW_RETURN_IF_ERROR(RunSweep(problem, launch, arguments, scratch, /*owns_keys=*/false));
    }
    if (problem.wanted[kK] || problem.wanted[kV]) {
      KW_RETURN_IF_ERROR(RunSweep(problem, launch, arguments, scratch, /*owns_keys=*/true));
    }
    return problem.wanted[kBias] ? SumForBias(problem, launch, arguments, scratch, grid)
                                 : absl::OkStatus();
  }

 private:
  absl::Status CompilePortable(const Problem& problem, Jit& jit) {
    KW_ASSIGN_OR_RETURN(library_, jit.Compile(Generate(problem, form_)));
    for (const bool owns_keys : {false, true}) {
      KW_ASSIGN_OR_RETURN(
          kernels_.sweeps[owns_keys],
          LoadedKernel::Load(library_, owns_keys ? kKeyKernel : kQueryKernel, kThreads,
                             SweepTiling(form_, owns_keys).shared_bytes()));
    }
    KW_ASSIGN_OR_RETURN(kernels_.bias_sum, LoadedKernel::Load(library_, kBiasKernel, kThreads,
                                                              BiasTiling(form_).shared_bytes()));
    return absl::OkStatus();
  }

  BiasGrid GridFor(const Problem& problem) const {
    return {problem.sizes, BiasTiling(form_), multiprocessors_};
  }

  // Enqueues what all the main kernels read.
  Arguments PrepareInputs(const Problem& problem, const Launch& launch,
                          const Workspace& workspace) const {
    const TriangleSizes& sizes = problem.sizes;
    cudaStream_t stream = NativeStream(launch.stream);
    TriangleOperand operands[kDout + 1] = {};
    for (const TriangleInput input : kInputsWithHeads) {
      operands[input] = InWholeChunks(problem, input, launch, workspace.padded[input]);
    }
    const int stored_head_size = std::max(sizes.head_size, kHeadSizeMultiple);
    const int row_chunks = stored_head_size * form_.element_bytes / kChunkBytes;
    const StatsArguments stats = {.sizes = sizes,
                                  .row_chunks = row_chunks,
                                  .log2_lanes = static_cast<int>(std::bit_width(row_chunks - 1U)),
                                  .out = operands[kSavedOut],
                                  .dout = operands[kDout],
                                  .lse = launch.input<float>(kSavedLse),
                                  .amax = launch.input<float>(kSavedAmax),
                                  .stats = static_cast<QueryStats*>(launch.workspace)};
    stats_<<<ItemBlocks(stats.items()), kItemThreads, 0, stream>>>(stats);
    auto* kept = reinterpret_cast<uint32_t*>(static_cast<char*>(launch.workspace) + workspace.kept);
    const int64_t bits = sizes.batch * sizes.rows * workspace.kept_words * kStepLines;
    KeptKernel<<<ItemBlocks(bits), kItemThreads, 0, stream>>>(
        launch.input<uint8_t>(kMask), problem.strides[kMask], sizes, workspace.kept_words, kept);
    return {.sizes = sizes,
            .stored_head_size = stored_head_size,
            .scale = problem.scale,
            .q = operands[kQ],
            .k = operands[kK],
            .v = operands[kV],
            .dout = operands[kDout],
            .stats = stats.stats,
            .kept = kept,
            .kept_words = workspace.kept_words};
  }

  absl::Status RunSweep(const Problem& problem, const Launch& launch, const Arguments& common,
                        void* scratch, bool owns_keys) const {
    cudaStream_t stream = NativeStream(launch.stream);
    const TriangleSizes sizes = BiasSizes(problem.sizes, owns_keys);
    ArrangeArguments arrange = {.sizes = sizes,
                                .arrangement = {sizes, MaskFormat::kBits},
                                .bias = launch.input(kBias),
                                .bias_strides = problem.strides[kBias],
                                .arranged_bias = static_cast<uint4*>(scratch)};
    if (owns_keys) std::swap(arrange.bias_strides.outer, arrange.bias_strides.inner);
    arrange_<<<ItemBlocks(arrange.arrangement.work_items()), kItemThreads, 0, stream>>>(arrange);
    KW_RETURN_IF_ERROR(LaunchStatus("arranging triangle attention's bias"));
    const int rows = on_hopper_ ? kHopperTaskRows : SweepTiling(form_, owns_keys).rows();
    const int64_t tasks = sizes.batch * sizes.heads * CeilDiv(sizes.queries, kOwnedLines) *
                          CeilDiv(problem.sizes.rows, rows);
    KW_RETURN_IF_ERROR(CheckTileCount(tasks));
    const SweepArguments arguments = {
        .common = common,
        .arranged_bias = scratch,
        .bias_steps = arrange.arrangement.steps,
        .tasks = static_cast<unsigned>(tasks),
        .gradients = {problem.Gradient(launch, owns_keys ? kK : kQ),
                      owns_keys ? problem.Gradient(launch, kV) : nullptr}};
    const int64_t blocks = on_hopper_ ? std::min<int64_t>(tasks, multiprocessors_) : tasks;
    return kernels_.sweeps[owns_keys].Launch(blocks, 1, stream, arguments);
  }

  absl::Status SumForBias(const Problem& problem, const Launch& launch, const Arguments& common,
                          void* scratch, const BiasGrid& grid) const {
    cudaStream_t stream = NativeStream(launch.stream);
    const BiasArguments arguments = {.common = common,
                                     .bias = launch.input(kBias),
                                     .bias_strides = problem.strides[kBias],
                                     .split_rows = grid.split_rows,
                                     .partial_sums = static_cast<float*>(scratch)};
    KW_RETURN_IF_ERROR(kernels_.bias_sum.Launch(grid.tiles * grid.splits, 1, stream, arguments));
    const TriangleSizes& sizes = problem.sizes;
    const int64_t lines = sizes.batch * sizes.heads * sizes.queries;
    add_splits_<<<ItemBlocks(lines * sizes.keys), kItemThreads, 0, stream>>>(
        arguments.partial_sums, grid.splits, lines, sizes.keys, problem.Gradient(launch, kBias));
    return LaunchStatus("adding up the gradient of triangle attention's bias");
  }

  const Form form_;
  const int multiprocessors_;
  void (*stats_)(StatsArguments);
  void (*add_splits_)(const float*, int, int64_t, int, void*);
  void (*arrange_)(ArrangeArguments);
  KernelLibrary library_;
  MainKernels kernels_;
  bool on_hopper_ = false;
};

}  // namespace
}  // namespace attention::triangle_backward

PlanOr PlanTriangleAttentionBackwardOnCuda(const TriangleAttentionBackwardProblem& problem,
                                           const CudaContext& context) {
  auto plan = std::make_unique<attention::triangle_backward::BackwardPlan>(problem, context);
  KW_RETURN_IF_ERROR(plan->LoadKernels(problem, context));
  return plan;
}

}  // namespace kernelwire
