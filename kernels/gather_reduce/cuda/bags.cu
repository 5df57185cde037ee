// The Reader of weighted rows, and the kernel that combines pieces. Memory bounds both.
#include <algorithm>
#include <bit>

#include "kernels/gather_reduce/cuda/bags.cuh"
#include "kernels/runtime/pool.h"

namespace kernelwire::gather_reduce {
namespace {

// A thread walks a window this short in some 20 us, and its sums are 1% of what it reads.
constexpr int64_t kLeastWindow = 128;
// Enough pieces to fill the card even where one group has every position.
constexpr int64_t kMostWindows = 8192;
// No card admits this much, and the sum over the tables cannot overflow.
constexpr int64_t kMostBytes = int64_t{1} << 50;

// A block combines kLanes columns at a time, and each of its warps every kCombineWarps-th piece.
constexpr int kLanes = 32;
constexpr int kCombineWarps = 16;
// Most of the blocks find no group and leave, which costs too.
constexpr int64_t kMostCombineBlocks = 8192;

// Where groups average fewer rows than this, as a table's gradient often does, a thread takes
// several runs of each row. With one it would have too little in flight, and too much to set up.
constexpr int64_t kFewRows = 3;
constexpr int kRunsOfFewRows = 4;

// Runs of 16 bytes, kChunk of them at a time.
template <typename Table, int kRunCount>
struct RowReader {
  using Sum = SumOf<Table>;
  static constexpr int kSize = RowPart<Table>::kSize;
  static constexpr int kRuns = kRunCount;
  static constexpr int kRows = kChunk / kRuns;
  static constexpr int kResidentBlocks = 4;

  __device__ int64_t Read(const Bags& bags, const Bag& bag, int64_t /*group*/,
                          const Groups::Range& positions, int64_t column, int64_t step,
                          Sum (&sums)[kRuns][kSize]) const {
    int64_t rows_used = 0;
    for (int64_t first = positions.begin; first < positions.end; first += kRows) {
      const int count = static_cast<int>(std::min(positions.end - first, int64_t{kRows}));
      int64_t rows[kRows];
      Sum weights[kRows];
      const unsigned present = LookUp(bags, bag, first, count, rows, weights);
      RowPart<Table> parts[kRuns][kRows];
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int64_t start = column + run * step;
        LoadRows(static_cast<const Table*>(bag.table) + start, bag.row_stride, bag.row_alignment,
                 static_cast<int>(std::clamp<int64_t>(bag.width - start, 0, kSize)), rows,
                 parts[run]);
      }
      const auto combine = [&](const auto& combined) {
#pragma unroll
        for (int k = 0; k < kRows; ++k) {
          if ((present >> k & 1) == 0) continue;
#pragma unroll
          for (int i = 0; i < kRuns * kSize; ++i) {
            Sum& sum = sums[i / kSize][i % kSize];
            sum = combined(sum, weights[k] * parts[i / kSize][k][i % kSize]);
          }
        }
      };
      if (bags.reduction == Reduction::kMax) {
        combine([](Sum sum, Sum value) { return Larger(sum, value); });
      } else {
        combine([](Sum sum, Sum value) { return sum + value; });
      }
      rows_used += __popc(present);
      if (column == 0 && __popc(present) < count) {
#pragma unroll 1
        for (int k = 0; k < count; ++k) bag.groups.CheckIndex(first + k, bag.first_code);
      }
    }
    return rows_used;
  }

  // Returns a bit for each position that has a row. Rows that are not to be read become padding.
  __device__ static unsigned LookUp(const Bags& bags, const Bag& bag, int64_t first, int count,
                                    int64_t (&rows)[kRows], Sum (&weights)[kRows]) {
    for (int64_t& row : rows) row = Groups::kPadding;
    if (bag.wide_indices) {
      LoadChunk<int64_t>(bag.indices, first, count, rows);
    } else {
      LoadChunk<int32_t>(bag.indices, first, count, rows);
    }
    for (Sum& weight : weights) weight = 1;
    if (bag.weights != nullptr) {
      VisitCudaFloat(bag.weight_dtype, [&](auto type) {
        LoadChunk<typename decltype(type)::type>(bag.weights, first, count, weights);
      });
    }
    unsigned present = 0;
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      const bool is_row = bag.groups.IsRow(rows[k]);
      present |= static_cast<unsigned>(is_row) << k;
      if (!is_row || (bags.skip_zero_weights && weights[k] == 0)) rows[k] = Groups::kPadding;
    }
    return present;
  }
};

// The grid is windows by shares of the columns by tables. A block takes the long group that begins
// in its window.
template <typename Sum>
__global__ void __launch_bounds__(kCombineWarps* kLanes)
    CombinePieces(const __grid_constant__ Bags bags) {
  __shared__ Sum warp_sums[kCombineWarps][kLanes];
  __shared__ int64_t warp_rows[kCombineWarps];
  const Bag& bag = bags.bags[blockIdx.z];
  const int64_t window = blockIdx.x;
  if (window >= bag.windows) return;
  const int64_t group = bag.headers[2 * window + 1].group;
  if (group == Groups::kNoGroup) return;
  const int64_t last = (bag.groups.Positions(group, bag.first_code).end - 1) >> bag.window_bits;
  const int warp = threadIdx.x / kLanes;
  const int lane = threadIdx.x % kLanes;
  const bool maximum = bags.reduction == Reduction::kMax;
  const Sum nothing = maximum ? -INFINITY : 0;
  const auto combined = [&](Sum sum, Sum value) {
    return maximum ? Larger(sum, value) : sum + value;
  };
  for (int64_t first = blockIdx.y * kLanes; first < bag.width; first += gridDim.y * kLanes) {
    const int64_t column = std::min(first + lane, bag.width - 1);
    Sum sum = nothing;
    int64_t rows_used = 0;
#pragma unroll 8
    for (int64_t each = window + warp; each <= last; each += kCombineWarps) {
      const int64_t piece = 2 * each + (each == window);
      sum = combined(sum, static_cast<const Sum*>(bag.partials())[piece * bag.width + column]);
      rows_used += bag.headers[piece].rows_used;
    }
    warp_sums[warp][lane] = sum;
    if (lane == 0) warp_rows[warp] = rows_used;
    __syncthreads();
    if (warp == 0 && first + lane < bag.width) {
      for (int other = 1; other < kCombineWarps; ++other) {
        sum = combined(sum, warp_sums[other][lane]);
        rows_used += warp_rows[other];
      }
      Sum result[] = {sum};
      Finish(bags.reduction, rows_used, result);
      StoreSums(result, bag.out, bag.out_dtype, bag.width, bags.OutRow(group), column);
    }
    __syncthreads();
  }
}

absl::Status EnqueueRows(Bags& bags, DType dtype, cudaStream_t stream) {
  return VisitCudaFloat(dtype, [&](auto type) {
    using Table = typename decltype(type)::type;
    return bags.positions < kFewRows * bags.groups
               ? Enqueue(bags, RowReader<Table, kRunsOfFewRows>(), stream)
               : Enqueue(bags, RowReader<Table, 1>(), stream);
  });
}

}  // namespace

Cuts::Cuts(const GatherReduceProblem& problem) {
  const int64_t count = problem.index_count();
  window_bits = std::bit_width<uint64_t>(std::max(CeilDiv(count, kMostWindows), kLeastWindow) - 1);
  const int64_t window = int64_t{1} << window_bits;
  if (count <= window || (!problem.offset_dtype && problem.index_shape[1] <= window)) return;
  windows = CeilDiv(count, window);
  const int64_t row_bytes = problem.width * std::max(SizeOf(problem.table_dtype), 4);
  const int64_t bytes = 2 * windows * (int64_t{sizeof(PieceHeader)} + row_bytes);
  workspace_bytes = RoundUp(std::min(bytes, kMostBytes), kAllocationAlignment);
}

void Bags::Add(const GatherReduceProblem& problem, const Launch& launch, int first_code) {
  const Cuts cuts(problem);
  reduction = problem.reduction;
  skip_zero_weights = problem.skip_zero_weights;
  positions += problem.index_count();
  groups += problem.groups;
  bags[count++] = {.groups = Groups(problem, launch),
                   .table = launch.input(0),
                   .indices = launch.input(1),
                   .weights = problem.weight_dtype ? launch.input(2) : nullptr,
                   .out = launch.output(0),
                   .headers = static_cast<PieceHeader*>(launch.workspace),
                   .row_stride = problem.row_stride,
                   .width = problem.width,
                   .group_count = problem.GroupsWithWork(),
                   .windows = static_cast<int>(cuts.windows),
                   .first_code = static_cast<uint8_t>(first_code),
                   .window_bits = static_cast<uint8_t>(cuts.window_bits),
                   .row_alignment = static_cast<uint8_t>(problem.row_alignment),
                   .wide_indices = problem.index_dtype == DType::kInt64,
                   .weight_dtype = problem.weight_dtype.value_or(DType::kFloat32),
                   .out_dtype = problem.out_dtype};
}

void Bags::Combine(bool doubles, cudaStream_t stream) const {
  int64_t windows = 0;
  int64_t width = 0;
  for (const Bag& bag : absl::MakeSpan(bags, count)) {
    windows = std::max<int64_t>(windows, bag.windows);
    if (bag.windows > 0) width = std::max(width, bag.width);
  }
  if (width == 0) return;
  const int64_t shares =
      std::min(CeilDiv(kMostCombineBlocks, windows * count), CeilDiv(width, kLanes));
  const auto kernel = doubles ? CombinePieces<double> : CombinePieces<float>;
  kernel<<<dim3(windows, shares, count), kCombineWarps * kLanes, 0, stream>>>(*this);
}

absl::Status PreloadReduceTables() {
  for (const DType dtype : kFloatDTypes) {
    KW_RETURN_IF_ERROR(VisitCudaFloat(dtype, [](auto type) {
      using Table = typename decltype(type)::type;
      KW_RETURN_IF_ERROR(Preload(ReduceBags<RowReader<Table, kRunsOfFewRows>>));
      return Preload(ReduceBags<RowReader<Table, 1>>);
    }));
  }
  KW_RETURN_IF_ERROR(Preload(CombinePieces<float>));
  return Preload(CombinePieces<double>);
}

absl::Status ReduceIntoRows(const GatherReduceProblem& table, const int64_t* out_rows,
                            const Launch& launch) {
  Bags bags{.out_rows = out_rows};
  bags.Add(table, launch, 0);
  return EnqueueRows(bags, table.table_dtype, NativeStream(launch.stream));
}

absl::Status ReduceTables(absl::Span<const GatherReduceProblem> tables, const Launch& launch) {
  cudaStream_t stream = NativeStream(launch.stream);
  char* workspace = static_cast<char*>(launch.workspace);
  for (const DType dtype : kFloatDTypes) {
    Bags bags;
    for (int number = 0; number < tables.size(); ++number) {
      if (tables[number].table_dtype != dtype) continue;
      if (bags.count == kBagsPerLaunch) {
        KW_RETURN_IF_ERROR(EnqueueRows(bags, dtype, stream));
        bags = {};
      }
      Launch own = GatherReduceTablesProblem::LaunchOf(number, launch);
      own.workspace = workspace;
      workspace += Cuts(tables[number]).workspace_bytes;
      bags.Add(tables[number], own, number * GatherReduceProblem::kFaultCodes);
    }
    if (bags.count > 0) KW_RETURN_IF_ERROR(EnqueueRows(bags, dtype, stream));
  }
  return absl::OkStatus();
}

}  // namespace kernelwire::gather_reduce
