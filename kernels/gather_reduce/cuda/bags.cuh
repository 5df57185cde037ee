// out[g, :] = reduce over k in group g of what a Reader makes of position k.
//
// A thread has a few columns of a short group, or of one piece of a long one, so none walks more
// than a window of positions. The host cannot see the offsets: the grid has threads for both of
// each window's pieces, which search the offsets for their group and leave if it is short. They
// come first, since they take longest. A second kernel combines a group's pieces in a fixed order.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "kernels/gather_reduce/cuda/bags.h"
#include "kernels/gather_reduce/cuda/row_part.cuh"
#include "kernels/gather_reduce/groups.h"
#include "kernels/runtime/cuda/context.h"

namespace kernelwire::gather_reduce {

inline constexpr int kBagThreads = 128;
// What a kernel's 4 KiB of parameters hold.
inline constexpr int kBagsPerLaunch = 26;

// The workspace has one for each piece, and then a row of sums for each.
struct alignas(kVectorBytes) PieceHeader {
  int64_t group;
  // Positions that are not padding.
  int64_t rows_used;
};

// One table with its groups.
struct Bag {
  __device__ bool IsLong(const Groups::Range& positions) const {
    return positions.end - positions.begin > int64_t{1} << window_bits;
  }
  // Threads along a row. A table with no columns still has its indices checked.
  template <typename Reader>
  __host__ __device__ int64_t RowItems() const {
    return std::max<int64_t>(CeilDiv(width, Reader::kRuns * Reader::kSize), 1);
  }
  __device__ void* partials() const { return headers + 2 * windows; }

  Groups groups;
  const void* table;
  const void* indices;
  const void* weights;
  void* out;
  // Piece 2 w continues a group into window w, and piece 2 w + 1 begins one there.
  PieceHeader* headers;
  int64_t row_stride;
  int64_t width;
  int64_t group_count;
  int windows;
  unsigned first_block;
  uint8_t first_code;
  uint8_t window_bits;
  uint8_t row_alignment;
  bool wide_indices;
  DType weight_dtype;
  DType out_dtype;
};

struct Bags {
  // The launch has the table's own inputs, output and workspace first.
  void Add(const GatherReduceProblem& problem, const Launch& launch, int first_code);

  // Enqueues the second kernel, where there can be pieces.
  void Combine(bool doubles, cudaStream_t stream) const;

  __device__ int64_t OutRow(int64_t group) const {
    return out_rows == nullptr ? group : out_rows[group];
  }

  Bag bags[kBagsPerLaunch];
  // If set, each group's row of the output. An empty group then has none.
  const int64_t* out_rows = nullptr;
  int count = 0;
  // Of all the bags.
  int64_t positions = 0;
  int64_t groups = 0;
  Reduction reduction = Reduction::kSum;
  bool skip_zero_weights = false;
};

template <typename Sum>
__device__ Sum Larger(Sum kept, Sum value) {
  return value > kept || isnan(value) ? value : kept;
}

template <typename Sum, int kSize>
__device__ void Finish(Reduction reduction, int64_t rows_used, Sum (&sums)[kSize]) {
  if (rows_used == 0) {
    for (Sum& sum : sums) sum = 0;
  } else if (reduction == Reduction::kMean) {
    for (Sum& sum : sums) sum /= static_cast<Sum>(rows_used);
  }
}

// Stores the sums from `column` on in a row of a row-major array.
template <typename Sum, int kSize>
__device__ void StoreSums(const Sum (&sums)[kSize], void* array, DType dtype, int64_t width,
                          int64_t row, int64_t column) {
  VisitCudaFloat(dtype, [&](auto type) {
    using Out = typename decltype(type)::type;
    Out* const out = static_cast<Out*>(array) + row * width + column;
    Vector<Out, kSize> vector;
#pragma unroll
    for (int i = 0; i < kSize; ++i) vector.elements[i] = static_cast<Out>(sums[i]);
    if (width % kSize == 0) {
      *reinterpret_cast<Vector<Out, kSize>*>(out) = vector;
      return;
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (column + i < width) out[i] = vector.elements[i];
    }
  });
}

// A Reader has the type Sum, kResidentBlocks, and Read, which brings some positions of a group into
// the sums and returns how many were not padding. A thread has kRuns runs of kSize columns, which
// start `step` apart.
template <typename Reader>
__global__ void __launch_bounds__(kBagThreads, Reader::kResidentBlocks)
    ReduceBags(const __grid_constant__ Bags bags, const __grid_constant__ Reader reader) {
  using Sum = typename Reader::Sum;
  int number = 0;
  while (number + 1 < bags.count && blockIdx.x >= bags.bags[number + 1].first_block) ++number;
  const Bag& bag = bags.bags[number];
  const int64_t item = int64_t{blockIdx.x - bag.first_block} * kBagThreads + threadIdx.x;
  const int64_t task = item / bag.RowItems<Reader>();
  const int64_t column = (item - task * bag.RowItems<Reader>()) * Reader::kSize;

  const bool is_piece = task < 2 * bag.windows;
  const int64_t window_begin = task / 2 << bag.window_bits;
  const int64_t window_end = (task / 2 + 1) << bag.window_bits;
  const bool begins = task % 2 == 1;
  const int64_t group =
      is_piece ? bag.groups.GroupOf(begins ? window_end - 1 : window_begin, bag.group_count)
               : task - 2 * bag.windows;
  if (group >= bag.group_count) return;
  Groups::Range positions{0, 0};
  if (group != Groups::kNoGroup) positions = bag.groups.Positions(group, bag.first_code);
  if (is_piece) {
    const bool exists = bag.IsLong(positions) && begins == (positions.begin >= window_begin);
    if (column == 0) bag.headers[task] = {exists ? group : Groups::kNoGroup, 0};
    if (!exists) return;
    positions = {std::max(positions.begin, window_begin), std::min(positions.end, window_end)};
  } else if (bag.IsLong(positions) ||
             (bags.out_rows != nullptr && positions.begin == positions.end)) {
    return;
  }

  const int64_t row = is_piece ? task : bags.OutRow(group);
  const int64_t step = bag.RowItems<Reader>() * Reader::kSize;
  Sum sums[Reader::kRuns][Reader::kSize];
  for (auto& run : sums) {
    for (Sum& sum : run) sum = bags.reduction == Reduction::kMax ? -INFINITY : 0;
  }
  const int64_t rows_used = reader.Read(bags, bag, group, positions, column, step, sums);
  if (is_piece && column == 0) bag.headers[task].rows_used = rows_used;
  constexpr DType kSumDType = sizeof(Sum) == 8 ? DType::kFloat64 : DType::kFloat32;
#pragma unroll
  for (int run = 0; run < Reader::kRuns; ++run) {
    if (column + run * step >= bag.width) return;
    if (!is_piece) Finish(bags.reduction, rows_used, sums[run]);
    StoreSums(sums[run], is_piece ? bag.partials() : bag.out, is_piece ? kSumDType : bag.out_dtype,
              bag.width, row, column + run * step);
  }
}

template <typename Reader>
absl::Status Enqueue(Bags& bags, const Reader& reader, cudaStream_t stream) {
  static_assert(sizeof(Bags) + sizeof(Reader) <= 4096);
  int64_t blocks = 0;
  for (Bag& bag : absl::MakeSpan(bags.bags, bags.count)) {
    bag.first_block = blocks;
    blocks += CeilDiv((2 * bag.windows + bag.group_count) * bag.RowItems<Reader>(), kBagThreads);
  }
  if (blocks > 0) ReduceBags<<<blocks, kBagThreads, 0, stream>>>(bags, reader);
  bags.Combine(sizeof(typename Reader::Sum) == 8, stream);
  return LaunchStatus("gather-reduce kernel");
}

}  // namespace kernelwire::gather_reduce
