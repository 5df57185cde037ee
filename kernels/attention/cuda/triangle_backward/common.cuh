// What the backward pass's main kernels share: copies, and the arithmetic of one score.
#pragma once

#include "kernels/attention/cuda/online_softmax.cuh"
#include "kernels/attention/cuda/triangle_backward/arguments.h"

namespace kernelwire::attention::triangle_backward {

// One of the B * N * H attentions.
struct Place {
  // The lines from `first` on of q or its like, which has `length` of them.
  template <typename Element>
  __device__ GlobalMatrix<const Element> Lines(const Arguments& arguments,
                                               const TriangleOperand& operand, int first,
                                               int length) const {
    const TriangleStrides& strides = operand.strides;
    return {static_cast<const Element*>(operand.data) + strides.MatrixOffset(batch, row, head) +
                first * strides.outer,
            strides.outer, length - first, arguments.stored_head_size};
  }

  __device__ int64_t Number(const TriangleSizes& sizes) const {
    return (batch * sizes.rows + row) * sizes.heads + head;
  }
  __device__ QueryStats* Stats(const Arguments& arguments) const {
    return arguments.stats + Number(arguments.sizes) * arguments.sizes.queries;
  }
  __device__ const uint32_t* Kept(const Arguments& arguments) const {
    return arguments.kept + (batch * arguments.sizes.rows + row) * arguments.kept_words;
  }

  int64_t batch;
  int64_t row;
  int64_t head;
};

// What a block for dbias sums. Blocks that are neighbours read the same rows at the same time.
struct BiasBlock {
  __device__ BiasBlock(const BiasArguments& arguments, int block_keys) {
    const TriangleSizes& sizes = arguments.common.sizes;
    const unsigned key_blocks = CeilDiv(sizes.keys, block_keys);
    const unsigned query_blocks = CeilDiv(sizes.queries, kOwnedLines);
    const unsigned heads = sizes.heads;
    const unsigned batches = sizes.batch;
    first_key = blockIdx.x % key_blocks * block_keys;
    first_query = blockIdx.x / key_blocks % query_blocks * kOwnedLines;
    matrix = blockIdx.x / key_blocks / query_blocks;
    place = {matrix / heads % batches, matrix / heads / batches * arguments.split_rows,
             matrix % heads};
    rows = std::min(arguments.split_rows, sizes.rows - place.row);
  }

  // Zero past the edges.
  template <typename Bias>
  __device__ float LoadBias(const BiasArguments& arguments, int query, int key) const {
    const TriangleSizes& sizes = arguments.common.sizes;
    const TriangleStrides& strides = arguments.bias_strides;
    if (query >= sizes.queries || key >= sizes.keys) return 0;
    const Bias* bias =
        static_cast<const Bias*>(arguments.bias) + strides.MatrixOffset(place.batch, 0, place.head);
    return static_cast<float>(bias[query * strides.outer + key * strides.inner]);
  }

  __device__ GlobalMatrix<float> PartialSums(const BiasArguments& arguments) const {
    const TriangleSizes& sizes = arguments.common.sizes;
    const int columns = RoundUp(sizes.keys, 2);
    return {arguments.partial_sums + int64_t{matrix} * sizes.queries * columns, columns,
            sizes.queries, columns};
  }

  // Counts the splits, batches and heads.
  unsigned matrix;
  int first_query;
  int first_key;
  // The first of the block's rows, and how many there are.
  Place place;
  int rows;
};

// A side has two operands: q and dout, or k and v. The first ones give s and the second ones dp.
enum Factor { kScore, kSlope };

// One thread's part, of `kCopiers`, in copying `kRows` rows of a matrix to a shared tile. Unlike a
// TileCopier it can move in any direction, and leave rows out.
template <typename Tile, int kRows, int kCopiers>
class WindowCopier {
 public:
  using Element = typename Tile::Element;

  WindowCopier() = default;
  __device__ explicit WindowCopier(const GlobalMatrix<const Element>& matrix)
      : own_{matrix.data + (FirstRow() * matrix.row_stride + Column()), matrix.row_stride,
             matrix.rows - FirstRow(), matrix.columns - Column()} {}

  // From `column` on. A row whose bit of `kept` is clear arrives as zeros.
  __device__ void Copy(SharedAddress tile, int column = 0, uint64_t kept = ~uint64_t{0}) const {
    if (kPassRows > kRows && FirstRow() >= kRows) return;
    const SharedAddress target = tile + Tile::Offset(FirstRow(), threadIdx.x % Tile::kRowChunks);
#pragma unroll
    for (int row = 0; row < kRows; row += kPassRows) {
      const bool is_left_out = row < 64 && (~kept >> row >> FirstRow() % 64 & 1) != 0;
      CopyChunkAsync(target + row * Tile::kRowBytes, own_.data + row * own_.row_stride + column,
                     row < own_.rows && column < own_.columns && !is_left_out);
    }
  }

  __device__ void MoveDown() {
    own_.data += kRows * own_.row_stride;
    own_.rows -= kRows;
  }
  // To the same rows of a matrix that is `elements` further on.
  __device__ void MoveAcross(int64_t elements) { own_.data += elements; }

 private:
  static constexpr int kPassRows = kCopiers / Tile::kRowChunks;
  static_assert(kPassRows % 8 == 0, "a thread's chunks must share one permutation");

  __device__ static int FirstRow() { return threadIdx.x % kCopiers / Tile::kRowChunks; }
  __device__ static int Column() { return threadIdx.x % Tile::kRowChunks * Tile::kChunkElements; }

  // The matrix from the thread's first chunk on.
  GlobalMatrix<const Element> own_;
};

// A thread's part in copying stats. Zeros do for an absent query, whose dout is zero too.
template <int kQueries>
__device__ void CopyStats(SharedAddress target, const QueryStats* stats, int present, int thread) {
  static_assert(sizeof(QueryStats) == kChunkBytes);
  if (thread >= kQueries) return;
  CopyChunkAsync(target + thread * kChunkBytes, stats + thread, thread < present);
}

__device__ inline QueryStats LoadStats(SharedAddress stats, int query) {
  uint32_t words[4];
  LoadChunk(words, stats + query * kChunkBytes);
  return {Widen<float>(words, 0), Widen<float>(words, 1), Widen<float>(words, 2),
          Widen<float>(words, 3)};
}

__device__ inline bool IsPlain(const QueryStats& stats) {
  return stats.amax == 0 && stats.gate == 1;
}

__device__ inline QueryStats LoadPlainStats(SharedAddress stats, int query) {
  uint32_t words[2];
  LoadTwoWords(words, stats + query * kChunkBytes);
  return {Widen<float>(words, 0), Widen<float>(words, 1), 0, 1};
}

// For a kernel that has no use for p itself. Then ds = p * (dp + minus_delta).
__device__ inline QueryStats WithGateInPeak(QueryStats stats) {
  if (stats.gate == 0) stats.log2_peak = -INFINITY;
  return stats;
}

// amax comes off by itself, so that this is exact even where all scores are kMaskedScore.
__device__ inline float Weight(float score, const QueryStats& stats) {
  return Exp2(fmaf(score - stats.amax, kLog2E, stats.log2_peak));
}

// ds / p.
__device__ inline float Centred(float dp, const QueryStats& stats) {
  return fmaf(dp, stats.gate, stats.minus_delta);
}

// For the query in one `half` of a lane's sums. `lane_error` is the lane's share of the sum of its
// ds. Corrects `dq` by `weighted_keys`, which is p k, and the delta in `stored` unless that is
// null.
template <int kSums>
__device__ void RefineDelta(const QueryStats& stats, float lane_error, int half,
                            float (&dq)[kSums][4], const float (&weighted_keys)[kSums][4],
                            QueryStats* stored) {
  const float error = QuadSum(lane_error);
  // Masked keys have weight here, which the sum lacks.
  if (stats.amax <= kMaskedScore) return;
  ForEach<kSums, 2>([&](int column, int i) {
    dq[column][2 * half + i] -= error * weighted_keys[column][2 * half + i];
  });
  if (QuadMember() == 0 && stored != nullptr) stored->minus_delta = stats.minus_delta - error;
}

// Where element `i` of a lane's two neighbouring sums lies in their 16 x 16 scores, apart from the
// lane's own Quad() rows and 2 * QuadMember() columns.
__device__ constexpr int RowOf(int i) { return i / 2 % 2 * 8; }
__device__ constexpr int ColumnOf(int i) { return i / 4 * kTileColumns + i % 2; }
inline constexpr int kPairElements = 8;

}  // namespace kernelwire::attention::triangle_backward
