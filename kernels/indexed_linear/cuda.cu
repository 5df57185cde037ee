// out[z] = left[z] @ right[g(z)], and out[c] = left[rows of c].T @ right[rows of c].
//
// One launch serves all groups. The host cannot see the counts, so the grid has room for the most
// pieces that the groups could be cut into, and each block finds its own piece or leaves. A block
// makes 128 x 128 results, from panels that arrive through stages of asynchronous copies.
// Wide groups are bound by the tensor cores, and groups of a few rows by reading their matrices.
//
// Where the result is rows, a piece is 128 of them. Where it is matrices, a piece is part of the
// summed axis, as long as still fills the card, and a second kernel adds a group's pieces in order.
#include <algorithm>
#include <bit>
#include <type_traits>

#include "kernels/indexed_linear/cuda.h"
#include "kernels/indexed_linear/cuda/multipliers.cuh"
#include "kernels/indexed_linear/cuda/pieces.cuh"
#include "kernels/runtime/cuda/dispatch.cuh"
#include "kernels/runtime/pool.h"

namespace kernelwire {
namespace indexed_linear {
namespace {

using Form = IndexedLinearProblem::Form;
using Factor = IndexedLinearProblem::Factor;

// Up to this many, it is quicker for each block to add up the counts than to launch a kernel that
// lists the pieces.
constexpr int64_t kMostUnlistedGroups = 512;
constexpr int kListThreads = 512;
// Groups are split for about this many blocks, which is two waves on an H100. It does not follow
// the card, so that the bits do not either.
constexpr int64_t kWantedBlocks = 512;
// A shorter piece of the summed axis would write more than it reads.
constexpr int64_t kLeastSummedRows = 512;
constexpr int kAddThreads = 256;
constexpr int kAddBlocksPerPiece = 16;

template <typename Multiplier>
constexpr int kThreads =
    kSide / (16 * Multiplier::kRowTiles) * (kSide / Multiplier::kColumns) * kWarpSize;

struct Arguments {
  // Where a piece of a split group leaves its sums. A group's first piece has an odd place and its
  // others have even ones, and pieces of either kind start at least a piece's length apart.
  template <typename Sum>
  __device__ Sum* Partial(int64_t begin, bool first) const {
    return static_cast<Sum*>(partials) +
           (2 * (begin >> cutter.piece_bits) + first) * left.width * right.width;
  }
  __device__ bool IsSplit(const Piece& piece) const {
    return piece.group_end - piece.group_begin > int64_t{1} << cutter.piece_bits;
  }

  Cutter cutter;
  // Null unless they are listed.
  Piece* pieces;
  Factor left;
  Factor right;
  const void* left_data;
  const void* right_data;
  void* out;
  void* partials;
  double coefficient;
  // Blocks along a row of the result, and for each piece.
  unsigned across;
  unsigned piece_blocks;
};

__global__ void __launch_bounds__(kListThreads)
    ListPieces(Cutter cutter, int64_t count, Piece* pieces) {
  cutter.Find<kListThreads>(0, count, pieces, true);
}

// Where a warp's sums go, and how many of them exist.
struct Target {
  int64_t offset;
  int64_t row_stride;
  int rows;
  int columns;
};

// A warp's sums pass through shared memory 16 rows at a time, so that it writes whole lines.
template <typename Sum, int kColumns>
struct alignas(kChunkBytes) Strip {
  __device__ void Set(const Sum (&tiles)[kColumns / 8][4], Sum factor) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      sums[i % 4 / 2 * 8 + Quad()][i / 4 * 8 + 2 * QuadMember() + i % 2] =
          factor * tiles[i / 4][i % 4];
    }
  }

  template <typename Out>
  __device__ void Store(Out* out, const Target& target, int first_row) const {
    constexpr int kSize = Chunk<Out>::kSize;
    constexpr int kRowLanes = kColumns / kSize;
    const int rows = std::min(target.rows - first_row, 16);
    out += target.offset + first_row * target.row_stride;
    if (target.row_stride % kSize != 0) {
#pragma unroll 1
      for (int i = Lane(); i < rows * kColumns; i += kWarpSize) {
        if (i % kColumns >= target.columns) continue;
        out[i / kColumns * target.row_stride + i % kColumns] =
            static_cast<Out>(sums[i / kColumns][i % kColumns]);
      }
      return;
    }
    const int column = Lane() % kRowLanes * kSize;
    if (column >= target.columns) return;
#pragma unroll 1
    for (int row = Lane() / kRowLanes; row < rows; row += kWarpSize / kRowLanes) {
      Chunk<Out> chunk;
#pragma unroll
      for (int i = 0; i < kSize; ++i) chunk.elements[i] = static_cast<Out>(sums[row][column + i]);
      *reinterpret_cast<Chunk<Out>*>(out + row * target.row_stride + column) = chunk;
    }
  }

  // The padding spreads the quads over the banks.
  Sum sums[16][kColumns + 8];
};

// Compiled for anything but sm_90a, one that uses wgmma is useless, and has a bound of one thread.
template <typename Multiplier, Form kForm>
__global__ void __launch_bounds__(Multiplier::kUsesWgmma && !attention::kIsHopperCode
                                      ? 1
                                      : kThreads<Multiplier>,
                                  Multiplier::kResidentBlocks)
    IndexedLinearKernel(const __grid_constant__ Arguments arguments) {
  using T = typename Multiplier::Element;
  using Sum = typename Multiplier::Sum;
  using Left = Panel<T, kForm != Form::kMatrices>;
  using Right = Panel<T, kForm == Form::kRowsTransposed>;
  constexpr int kColumns = Multiplier::kColumns;
  constexpr bool kMatrices = kForm == Form::kMatrices;
  constexpr int kStages = Multiplier::kStages;
  extern __shared__ __align__(kPanelAlignment) uint4 stages[];
  __shared__ Piece found;

  const unsigned number = blockIdx.x / arguments.piece_blocks;
  if (arguments.pieces == nullptr) {
    arguments.cutter.Find<kThreads<Multiplier>>(number, number + 1, &found, blockIdx.x == 0);
  } else if (threadIdx.x == 0) {
    found = arguments.pieces[number];
  }
  __syncthreads();
  if (found.group == Piece::kNone) return;

  const Factor& left = arguments.left;
  const Factor& right = arguments.right;
  const unsigned tile = blockIdx.x % arguments.piece_blocks;
  const int first_row = tile / arguments.across * kSide;
  const int first_column = tile % arguments.across * kSide;
  const int64_t piece_rows = arguments.cutter.End(found) - found.begin;
  const int64_t depth = kMatrices ? piece_rows : left.width;
  const Source<T> left_source{
      static_cast<const T*>(arguments.left_data) + found.begin * left.line_stride + first_row,
      left.line_stride,
      static_cast<int>(std::min<int64_t>(kMatrices ? left.width - first_row : piece_rows, kSide)),
      left.aligned};
  const Source<T> right_source{
      static_cast<const T*>(arguments.right_data) +
          (kMatrices ? found.begin * right.line_stride : found.group * right.group_stride) +
          first_column * (kForm == Form::kRowsTransposed ? right.line_stride : 1),
      right.line_stride, static_cast<int>(std::min<int64_t>(right.width - first_column, kSide)),
      right.aligned};

  const int warp = threadIdx.x / kWarpSize;
  const int warp_row = warp / (kSide / kColumns) * Multiplier::kWarpStep;
  const int warp_column = warp % (kSide / kColumns) * kColumns;
  const bool has_results = warp_row < left_source.side && warp_column < right_source.side;
  char* const memory = reinterpret_cast<char*>(stages);
  Sum sums[Multiplier::kRowTiles][kColumns / 8][4] = {};
  // The first turns only copy. Later ones copy into the stage that the turn before multiplied.
  int filled = 0;
  for (int64_t start = 0; start < depth + (kStages - 1) * Left::kDepth; start += Left::kDepth) {
    attention::WaitForCopies<kStages - 2>();
    if constexpr (Multiplier::kUsesWgmma && attention::kIsHopperCode) attention::PublishWrites();
    __syncthreads();
    if (start < depth) {
      char* const stage = memory + filled * 2 * kPanelBytes;
      Left(stage).template Fill<kThreads<Multiplier>>(left_source, start, depth);
      Right(stage + kPanelBytes).template Fill<kThreads<Multiplier>>(right_source, start, depth);
    }
    attention::CommitCopies();
    filled = filled == kStages - 1 ? 0 : filled + 1;
    if (start >= (kStages - 1) * Left::kDepth && (has_results || Multiplier::kUsesWgmma)) {
      char* const stage = memory + filled * 2 * kPanelBytes;
      Multiplier::Add(Left(stage), Right(stage + kPanelBytes), warp_row, warp_column, sums);
    }
  }
  __syncthreads();
  if (!has_results) return;

  const bool partial = kMatrices && arguments.IsSplit(found);
  const int64_t base_row = !kMatrices ? found.begin : partial ? 0 : found.group * left.width;
  const Target target{(base_row + first_row + warp_row) * right.width + first_column + warp_column,
                      right.width, left_source.side - warp_row, right_source.side - warp_column};
  auto& strip = reinterpret_cast<Strip<Sum, kColumns>*>(stages)[warp];
#pragma unroll
  for (int i = 0; i < Multiplier::kRowTiles; ++i) {
    strip.Set(sums[i], partial ? 1 : static_cast<Sum>(arguments.coefficient));
    __syncwarp();
    if (partial) {
      strip.Store(arguments.Partial<Sum>(found.begin, found.begin == found.group_begin), target,
                  Multiplier::kTileStep * i);
    } else {
      strip.Store(static_cast<T*>(arguments.out), target, Multiplier::kTileStep * i);
    }
    __syncwarp();
  }
}

// The blocks of a split group's first piece add up all its pieces.
template <typename T, typename Sum>
__global__ void __launch_bounds__(kAddThreads)
    AddPieces(const __grid_constant__ Arguments arguments) {
  const Piece piece = arguments.pieces[blockIdx.x];
  if (piece.group == Piece::kNone || piece.begin != piece.group_begin ||
      !arguments.IsSplit(piece)) {
    return;
  }
  const int64_t size = arguments.left.width * arguments.right.width;
  const int64_t piece_rows = int64_t{1} << arguments.cutter.piece_bits;
  for (int64_t i = blockIdx.y * kAddThreads + threadIdx.x; i < size; i += gridDim.y * kAddThreads) {
    Sum sum = arguments.Partial<Sum>(piece.begin, true)[i];
#pragma unroll 8
    for (int64_t begin = piece.begin + piece_rows; begin < piece.group_end; begin += piece_rows) {
      sum += arguments.Partial<Sum>(begin, false)[i];
    }
    static_cast<T*>(arguments.out)[piece.group * size + i] =
        static_cast<T>(static_cast<Sum>(arguments.coefficient) * sum);
  }
}

// How a problem is cut into blocks, and its workspace: the list of pieces, and then partial sums.
struct Grid {
  Grid(const IndexedLinearProblem& problem, int sum_bytes) {
    const bool matrices = problem.form == Form::kMatrices;
    across = CeilDiv(problem.right.width, kSide);
    piece_blocks = matrices ? across * CeilDiv(problem.left.width, kSide) : across;
    if (piece_blocks == 0 || problem.groups == 0) return;
    const int64_t wanted_rows = problem.rows / CeilDiv(kWantedBlocks, piece_blocks);
    piece_bits = std::bit_width<uint64_t>(
        (matrices ? std::max(wanted_rows, kLeastSummedRows) : int64_t{kSide}) - 1);
    const Cutter cutter{{.groups = problem.groups, .rows = problem.rows}, piece_bits, matrices};
    pieces = cutter.MostPieces();
    if (matrices && problem.rows > int64_t{1} << piece_bits) {
      const int64_t places = 2 * ((problem.rows >> piece_bits) + 1);
      partial_bytes = places * problem.left.width * problem.right.width * sum_bytes;
    }
    if (partial_bytes > 0 || problem.groups > kMostUnlistedGroups) {
      list_bytes = RoundUp(pieces * int64_t{sizeof(Piece)}, kAllocationAlignment);
    }
  }

  int64_t across = 0;
  int64_t piece_blocks = 0;
  int piece_bits = 0;
  int64_t pieces = 0;
  int64_t list_bytes = 0;
  int64_t partial_bytes = 0;
};

struct IndexedLinearPlan final : PlanOf<IndexedLinearProblem> {
  int64_t WorkspaceBytes(const IndexedLinearProblem& problem) const override {
    const Grid grid(problem, sum_bytes);
    return grid.list_bytes + grid.partial_bytes;
  }

  absl::Status Run(const IndexedLinearProblem& problem, const Launch& launch) const override {
    const Grid grid(problem, sum_bytes);
    const Arguments arguments{
        .cutter = {Counts::Of(problem, launch), grid.piece_bits, problem.form == Form::kMatrices},
        .pieces = grid.list_bytes > 0 ? static_cast<Piece*>(launch.workspace) : nullptr,
        .left = problem.left,
        .right = problem.right,
        .left_data = launch.input(problem.left.input),
        .right_data = launch.input(problem.right.input),
        .out = launch.output(0),
        .partials = static_cast<char*>(launch.workspace) + grid.list_bytes,
        .coefficient = problem.coefficient,
        .across = static_cast<unsigned>(grid.across),
        .piece_blocks = static_cast<unsigned>(grid.piece_blocks)};
    cudaStream_t stream = NativeStream(launch.stream);
    // With no results, the counts are still checked.
    if (grid.list_bytes > 0 || grid.pieces == 0) {
      ListPieces<<<1, kListThreads, 0, stream>>>(arguments.cutter, grid.pieces, arguments.pieces);
    }
    if (grid.pieces > 0) {
      multiply<<<grid.pieces * grid.piece_blocks, threads, shared_bytes, stream>>>(arguments);
    }
    if (grid.partial_bytes > 0) {
      const int64_t blocks = std::max<int64_t>(kAddBlocksPerPiece, 8 * kWantedBlocks / grid.pieces);
      const dim3 all(grid.pieces,
                     std::min(blocks, grid.piece_blocks * kSide * kSide / kAddThreads));
      add<<<all, kAddThreads, 0, stream>>>(arguments);
    }
    return LaunchStatus("indexed linear kernel");
  }

  void (*multiply)(Arguments) = nullptr;
  void (*add)(Arguments) = nullptr;
  int threads = 0;
  int shared_bytes = 0;
  int sum_bytes = 0;
};

template <typename Multiplier>
bool IsBuilt() {
  cudaFuncAttributes attributes{};
  cudaFuncGetAttributes(&attributes, IndexedLinearKernel<Multiplier, Form::kRows>);
  return attributes.maxThreadsPerBlock >= kThreads<Multiplier>;
}

template <typename Multiplier>
PlanOr MakePlan(Form form) {
  auto plan = std::make_unique<IndexedLinearPlan>();
  plan->multiply = form == Form::kRows ? IndexedLinearKernel<Multiplier, Form::kRows>
                   : form == Form::kMatrices
                       ? IndexedLinearKernel<Multiplier, Form::kMatrices>
                       : IndexedLinearKernel<Multiplier, Form::kRowsTransposed>;
  plan->add = AddPieces<typename Multiplier::Element, typename Multiplier::Sum>;
  plan->threads = kThreads<Multiplier>;
  plan->shared_bytes = Multiplier::kStages * 2 * kPanelBytes;
  plan->sum_bytes = sizeof(typename Multiplier::Sum);
  KW_RETURN_IF_CUDA_ERROR(cudaFuncSetAttribute(
      plan->multiply, cudaFuncAttributeMaxDynamicSharedMemorySize, plan->shared_bytes));
  KW_RETURN_IF_ERROR(Preload(plan->add));
  KW_RETURN_IF_ERROR(Preload(ListPieces));
  return plan;
}

}  // namespace
}  // namespace indexed_linear

PlanOr PlanIndexedLinearOnCuda(const IndexedLinearProblem& problem, const CudaContext& context) {
  if (problem.tf32) return indexed_linear::MakePlan<indexed_linear::Tf32Multiplier>(problem.form);
  return VisitCudaFloat(problem.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    if constexpr (sizeof(T) == 2) {
      using Hopper = indexed_linear::HopperMultiplier<T>;
      if (context.hopper && indexed_linear::IsBuilt<Hopper>())
        return indexed_linear::MakePlan<Hopper>(problem.form);
    }
    return indexed_linear::MakePlan<std::conditional_t<
        sizeof(T) == 2, indexed_linear::HalfMultiplier<T>, indexed_linear::FullMultiplier<T>>>(
        problem.form);
  });
}

}  // namespace kernelwire
