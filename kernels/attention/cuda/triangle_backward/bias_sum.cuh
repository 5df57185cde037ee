// dbias = the sum of ds over the N rows, with mma.sync.
//
// A block owns a tile of 128 queries by 128 or 64 keys of one head, and a warp 32 queries by half
// the keys. It keeps that part of the bias and of the sum in registers, while the q, dout, k and v
// of one row after another pass through a ring of stages in shared memory. Where the tiles are too
// few to fill the card, the rows are split among several blocks.
//
// At a head size of 32 it reads 2 bytes of the L2 cache for each score, and the exponentials and
// instruction issue bound it. From 64 up, and in float32, the L2 cache and the tensor cores do.
#pragma once

#include "kernels/attention/cuda/triangle_backward/common.cuh"

namespace kernelwire::attention::triangle_backward {

// One thread's part in a block.
template <typename Precision, typename Bias, Form kForm>
class BiasSum {
  static constexpr BiasTiling kTiling{kForm};
  static constexpr int kTiles = 2;
  static constexpr int kQueryWarps = kOwnedLines / (kTiles * kTileRows);
  static constexpr int kWarpKeys = kTiling.keys * kQueryWarps * kWarpSize / kThreads;
  static constexpr int kPairs = kWarpKeys / kTileDepth;
  static constexpr int kKeptWords = kWarpKeys / kStepLines;
  static constexpr int kSliceColumns = kForm.head_size / kTiling.slices;
  static constexpr int kLastSlice = kTiling.slices - 1;
  static constexpr int kDepths = kSliceColumns / kTileDepth;
  // Thousands of plain additions would cost float32 its last digit.
  static constexpr bool kCompensates = std::is_same_v<Precision, Float32Precision>;

  using Element = typename Precision::Element;
  using Left = typename Precision::Left;
  using Tile = SharedTile<Precision, kSliceColumns>;
  using QueryCopier = WindowCopier<Tile, kOwnedLines, kThreads>;
  using KeyCopier = WindowCopier<Tile, kTiling.keys, kThreads>;
  // One for each 16 keys and each tile of queries.
  using Scores = float[kPairs][kTiles][2][4];

  // A stage holds a slice of q, dout, k and v, and then the stats.
  static constexpr int kQueryBytes = kOwnedLines * Tile::kRowBytes;
  static constexpr int kKeyBytes = kTiling.keys * Tile::kRowBytes;
  static constexpr int kStatsStart = 2 * (kQueryBytes + kKeyBytes);

  static_assert(kStatsStart + kOwnedLines * sizeof(QueryStats) == kTiling.stage_bytes);
  static_assert(kTiling.stages >= 2 && kKeptWords >= 1);

 public:
  __device__ BiasSum(const BiasArguments& arguments, SharedAddress shared)
      : arguments_(arguments), common_(arguments.common), shared_(shared) {
    const TriangleSizes& sizes = common_.sizes;
    q_ = QueryCopier(
        block_.place.Lines<Element>(common_, common_.q, block_.first_query, sizes.queries));
    dout_ = QueryCopier(
        block_.place.Lines<Element>(common_, common_.dout, block_.first_query, sizes.queries));
    k_ = KeyCopier(block_.place.Lines<Element>(common_, common_.k, block_.first_key, sizes.keys));
    v_ = KeyCopier(block_.place.Lines<Element>(common_, common_.v, block_.first_key, sizes.keys));
    next_stats_ = block_.place.Stats(common_) + block_.first_query;
  }

  __device__ void Run() {
#pragma unroll
    for (int stage = 0; stage < kTiling.stages - 1; ++stage) {
      Fetch(shared_ + stage * kTiling.stage_bytes, stage % kTiling.slices);
    }
    LoadBias();
    const uint32_t* words =
        block_.place.Kept(common_) + (block_.first_key + WarpKey()) / kStepLines;
    SharedAddress stage = shared_;
    SharedAddress free_stage = shared_ + kTiling.shared_bytes() - kTiling.stage_bytes;
    for (int row = block_.rows; row > 0; --row, words += common_.kept_words) {
      // The barrier and the first products hide these loads.
      uint32_t kept[kKeptWords];
#pragma unroll
      for (int i = 0; i < kKeptWords; ++i) kept[i] = words[i];
      Scores scores = {};
      Scores slopes = {};
#pragma unroll
      for (int slice = 0; slice < kTiling.slices; ++slice) {
        WaitForCopies<kTiling.stages - 2>();
        __syncthreads();
        Fetch(free_stage, (slice + kTiling.stages - 1) % kTiling.slices);
        if (slice == kLastSlice) LoadOwnStats(stage);
        const SharedAddress queries = Uniform(stage + WarpQuery() * Tile::kRowBytes);
        const SharedAddress keys = Uniform(stage + 2 * kQueryBytes + WarpKey() * Tile::kRowBytes);
        Left left[2][kTiles][kDepths];
        ForEach<2 * kTiles, kDepths>([&](int i, int depth) {
          left[i / kTiles][i % kTiles][depth] =
              Tile(queries + i / kTiles * kQueryBytes)
                  .LoadLeft(i % kTiles * kTileRows, depth * kTileDepth);
        });
#pragma unroll
        for (int pair = 0; pair < kPairs; ++pair) {
          Multiply(scores, left[0], keys, pair);
          Multiply(slopes, left[1], keys + kKeyBytes, pair);
          if (slice == kLastSlice) Add(scores, slopes, pair, kept);
        }
        free_stage = stage;
        stage += kTiling.stage_bytes;
        if (stage == shared_ + kTiling.shared_bytes()) stage = shared_;
      }
    }
    Store();
  }

 private:
  // The warp's first, in the block's tile.
  __device__ int WarpQuery() const { return warp_ % kQueryWarps * kTiles * kTileRows; }
  __device__ int WarpKey() const { return warp_ / kQueryWarps * kWarpKeys; }

  __device__ void LoadBias() {
    ForEach<kPairs, kTiles * kPairElements>([&](int pair, int element) {
      const int tile = element / kPairElements;
      const int i = element % kPairElements;
      const int query = block_.first_query + WarpQuery() + tile * kTileRows + Quad() + RowOf(i);
      const int key =
          block_.first_key + WarpKey() + pair * kTileDepth + 2 * QuadMember() + ColumnOf(i);
      bias_[pair][tile][i / 4][i % 4] = block_.template LoadBias<Bias>(arguments_, query, key);
    });
  }

  // Commits a group even past the last row, so that the count of pending groups holds.
  __device__ void Fetch(SharedAddress stage, int slice) {
    const TriangleSizes& sizes = common_.sizes;
    if (rows_to_fetch_ > 0) {
      q_.Copy(stage, slice * kSliceColumns);
      dout_.Copy(stage + kQueryBytes, slice * kSliceColumns);
      k_.Copy(stage + 2 * kQueryBytes, slice * kSliceColumns);
      v_.Copy(stage + 2 * kQueryBytes + kKeyBytes, slice * kSliceColumns);
      if (slice == kLastSlice) {
        CopyStats<kOwnedLines>(stage + kStatsStart, next_stats_, sizes.queries - block_.first_query,
                               threadIdx.x);
      }
    }
    CommitCopies();
    if (slice != kLastSlice) return;
    --rows_to_fetch_;
    q_.MoveAcross(common_.q.strides.row);
    dout_.MoveAcross(common_.dout.strides.row);
    k_.MoveAcross(common_.k.strides.row);
    v_.MoveAcross(common_.v.strides.row);
    next_stats_ += sizes.heads * sizes.queries;
  }

  __device__ void LoadOwnStats(SharedAddress stage) {
    ForEach<kTiles, 2>([&](int tile, int half) {
      stats_[tile][half] = LoadStats(stage + kStatsStart + (WarpQuery() + Quad()) * kChunkBytes,
                                     tile * kTileRows + half * 8);
    });
  }

  __device__ void Multiply(Scores& products, const Left (&left)[kTiles][kDepths],
                           SharedAddress keys, int pair) const {
#pragma unroll
    for (int depth = 0; depth < kDepths; ++depth) {
      typename Precision::Right right[2];
      Tile(keys).LoadRows(right, pair * kTileDepth, depth * kTileDepth);
      ForEach<kTiles, 2>([&](int tile, int i) {
        Precision::Multiply(products[pair][tile][i], left[tile][depth], right[i]);
      });
    }
  }

  __device__ void Add(const Scores& scores, const Scores& slopes, int pair,
                      const uint32_t (&kept)[kKeptWords]) {
    const uint32_t lane_kept = kept[pair * kTileDepth / kStepLines] >> 2 * QuadMember();
    ForEach<kTiles, kPairElements>([&](int tile, int i) {
      const float score =
          fmaf(scores[pair][tile][i / 4][i % 4], common_.scale, bias_[pair][tile][i / 4][i % 4]);
      const float weight = Weight(score, stats_[tile][RowOf(i) / 8]);
      const float slope = Centred(slopes[pair][tile][i / 4][i % 4], stats_[tile][RowOf(i) / 8]);
      const bool is_kept = (lane_kept >> (pair * kTileDepth % kStepLines + ColumnOf(i)) & 1) != 0;
      float& sum = sums_[pair][tile][i / 4][i % 4];
      if constexpr (kCompensates) {
        float& lost = lost_[pair][tile][i / 4][i % 4];
        const float term = is_kept ? fmaf(weight, slope, lost) : lost;
        const float before = sum;
        sum += term;
        lost = term - (sum - before);
      } else if (is_kept) {
        sum = fmaf(weight, slope, sum);
      }
    });
  }

  __device__ void Store() const {
    const GlobalMatrix<float> target = block_.PartialSums(arguments_);
    ForEach<2 * kPairs, kTiles>([&](int i, int tile) {
      StoreSum(target, block_.first_query + WarpQuery() + tile * kTileRows,
               block_.first_key + WarpKey() + i * kTileColumns, sums_[i / 2][tile][i % 2]);
    });
  }

  const BiasArguments& arguments_;
  const Arguments& common_;
  const SharedAddress shared_;
  const int warp_ = Warp();
  const BiasBlock block_{arguments_, kTiling.keys};
  int rows_to_fetch_ = block_.rows;
  QueryCopier q_;
  QueryCopier dout_;
  KeyCopier k_;
  KeyCopier v_;
  const QueryStats* next_stats_;
  QueryStats stats_[kTiles][2];
  Scores bias_;
  Scores sums_ = {};
  // What rounding has taken from the sums.
  Scores lost_ = {};
};

}  // namespace kernelwire::attention::triangle_backward
