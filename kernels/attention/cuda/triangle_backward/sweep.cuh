// dq = scale * ds k, or dk = scale * ds^T q and dv = p^T dout, with mma.sync.
//
// The second is the first with queries and keys exchanged. A block owns 128 lines of one side in
// one or two of the N rows, which share its tiles of the bias, and sweeps the other side through
// two stages of shared memory. A warp keeps its own lines and their sums in registers, and takes 16
// swept lines at a time: two products give s and dp, and p and ds become operands where they lie.
//
// A query's ds should add up to 0. Where the form asks for it, the sweep for dq takes what they do
// add up to as the error e in delta, subtracts e * p k from dq, and leaves the true delta for the
// kernels that follow.
//
// At a head size of 32 a score takes about 12 instructions for dq and 14 for dk and dv, so their
// issue bounds it, with the tensor cores and shared memory close behind. From 64 up, and in
// float32, the tensor cores do.
#pragma once

#include "kernels/attention/cuda/triangle_backward/common.cuh"

namespace kernelwire::attention::triangle_backward {

// One thread's part in a block. Blocks that are neighbours share the swept lines in the L2 cache.
template <typename Precision, typename Bias, Form kForm, bool kOwnsKeys>
class Sweep {
  static constexpr SweepTiling kTiling{kForm, kOwnsKeys};
  static constexpr int kTiles = kTiling.warp_tiles;
  static constexpr int kRows = kTiling.rows();
  static constexpr int kRowThreads = kThreads / kRows;
  static constexpr int kRowWarps = kRowThreads / kWarpSize;
  static constexpr int kLines = kTiling.stage_lines;
  static constexpr int kDepths = kForm.head_size / kTileDepth;
  static constexpr int kGradients = kOwnsKeys ? 2 : 1;
  static constexpr bool kRefines = !kOwnsKeys && kForm.refines_delta();

  using Element = typename Precision::Element;
  using Left = typename Precision::Left;
  using Right = typename Precision::Right;
  using Tile = SharedTile<Precision, kForm.head_size>;
  using Copier = WindowCopier<Tile, kLines, kRowThreads>;
  using Matrix = GlobalMatrix<const Element>;
  using Products = float[kTiles][2][4];
  using Sums = float[kTiles][2 * kDepths][4];

  // A stage holds the bias of each step, and then each row's two tiles and, if they are of queries,
  // their stats.
  static constexpr int kBiasTileBytes = kTileRows * kStepLines * sizeof(Bias);
  static constexpr int kBiasStepBytes = kOwnedLines / kTileRows * kBiasTileBytes;
  static constexpr int kBiasBytes = kLines / kStepLines * kBiasStepBytes;
  static constexpr int kTileBytes = kLines * Tile::kRowBytes;
  static constexpr int kRowBytes = 2 * kTileBytes + (kOwnsKeys ? kLines * sizeof(QueryStats) : 0);

  static_assert(kBiasBytes + kRows * kRowBytes == kTiling.stage_bytes);
  static_assert(kTiling.shared_bytes() <= kForm.shared_bytes);
  static_assert(kRowWarps * kTiles * kTileRows == kOwnedLines);
  static_assert(kBiasStepBytes % (kThreads * kChunkBytes) == 0);

 public:
  __device__ Sweep(const SweepArguments& arguments, SharedAddress shared)
      : arguments_(arguments), common_(arguments.common), shared_(shared) {
    const TriangleSizes& sizes = common_.sizes;
    const unsigned line_blocks = CeilDiv(OwnedLength(), kOwnedLines);
    const unsigned row_blocks = CeilDiv(sizes.rows, kRows);
    const unsigned heads = sizes.heads;
    const unsigned line_block = blockIdx.x % line_blocks;
    const unsigned matrix = blockIdx.x / line_blocks / row_blocks;
    const int64_t row = int64_t{blockIdx.x / line_blocks % row_blocks} * kRows + BlockRow();
    // The warps of a row past the last only help to copy.
    place_ = {matrix / heads, row < sizes.rows ? row : 0, matrix % heads};
    first_line_ = line_block * kOwnedLines + warp_ % kRowWarps * kTiles * kTileRows;
    is_active_ = row < sizes.rows && first_line_ < OwnedLength();
    bias_step_stride_ = int64_t{line_blocks} * kBiasStepBytes;
    bias_ = static_cast<const char*>(arguments.arranged_bias) +
            int64_t{matrix} * arguments.bias_steps * bias_step_stride_ +
            int64_t{line_block} * kBiasStepBytes + threadIdx.x * kChunkBytes;
#pragma unroll
    for (int factor = kScore; factor <= kSlope; ++factor) {
      owned_[factor] = Side<kOwnsKeys>(factor, first_line_);
      swept_[factor] = Copier(Side<!kOwnsKeys>(factor, 0));
    }
    stats_ = place_.Stats(common_);
    kept_ = place_.Kept(common_);
  }

  __device__ void Run() {
    // A stage's bits of the mask are needed for its copy, so they come two stages ahead.
    uint64_t kept = LoadKept(0);
    uint64_t next_kept = LoadKept(kLines);
    Fetch(shared_, 0, kept);
    LoadOwned();
    int offset = 0;
    for (int first = 0; first < SweptLength(); first += kLines) {
      const SharedAddress stage = shared_ + offset;
      offset = kTiling.stage_bytes - offset;
      WaitForCopies<0>();
      __syncthreads();
      if (first + kLines < SweptLength()) Fetch(shared_ + offset, first + kLines, next_kept);
      const uint64_t lane_kept = kept >> 2 * QuadMember();
      kept = next_kept;
      next_kept = LoadKept(first + 2 * kLines);
      if (!is_active_) continue;
#pragma unroll
      for (int line = 0; line < kLines; line += kTileDepth) {
        // The test also keeps the compiler from overlapping more than the registers hold.
        if (line == kStepLines && first + line >= SweptLength()) break;
        Take(stage, line, lane_kept >> line);
      }
    }
    if (!is_active_) return;
    if constexpr (kRefines) Refine();
    Store();
  }

 private:
  __device__ int OwnedLength() const {
    return kOwnsKeys ? common_.sizes.keys : common_.sizes.queries;
  }
  __device__ int SweptLength() const {
    return kOwnsKeys ? common_.sizes.queries : common_.sizes.keys;
  }
  __device__ int BlockRow() const { return warp_ / kRowWarps; }

  template <bool kOfKeys>
  __device__ Matrix Side(int factor, int first) const {
    const TriangleOperand& of_keys = factor == kScore ? common_.k : common_.v;
    const TriangleOperand& of_queries = factor == kScore ? common_.q : common_.dout;
    return place_.Lines<Element>(common_, kOfKeys ? of_keys : of_queries, first,
                                 kOfKeys ? common_.sizes.keys : common_.sizes.queries);
  }

  // The start of a factor's tile. The stats come after the last.
  __device__ SharedAddress RowPart(SharedAddress stage, int part) const {
    return stage + kBiasBytes + BlockRow() * kRowBytes + part * kTileBytes;
  }

  // Which of a stage's lines are kept.
  __device__ uint64_t LoadKept(int first) const {
    if (kOwnsKeys || first >= SweptLength()) return ~uint64_t{0};
    const uint32_t* word = kept_ + first / kStepLines;
    return kLines == kStepLines ? *word : *reinterpret_cast<const uint64_t*>(word);
  }

  __device__ void Fetch(SharedAddress stage, int first, uint64_t kept) {
    // A masked key may hold NaN, which a weight of 0 would not keep out of dq.
#pragma unroll
    for (int factor = kScore; factor <= kSlope; ++factor) {
      swept_[factor].Copy(RowPart(stage, factor), 0, kept);
      swept_[factor].MoveDown();
    }
    if (kOwnsKeys) {
      CopyStats<kLines>(RowPart(stage, 2), stats_ + first, SweptLength() - first,
                        threadIdx.x % kRowThreads);
    }
#pragma unroll
    for (int step = 0; step < kBiasBytes; step += kBiasStepBytes) {
#pragma unroll
      for (int byte = 0; byte < kBiasStepBytes; byte += kThreads * kChunkBytes) {
        CopyChunkAsync(stage + step + byte + threadIdx.x * kChunkBytes, bias_ + byte);
      }
      bias_ += bias_step_stride_;
    }
    CommitCopies();
  }

  __device__ void LoadOwned() {
    if constexpr (kTiling.holds_operands) {
      ForEach<2 * kTiles, kDepths>([&](int i, int depth) {
        held_[i / kTiles][i % kTiles][depth] = ReadOwned(i / kTiles, i % kTiles, depth);
      });
    }
    if constexpr (kOwnsKeys) {
      owned_kept_ = kept_[first_line_ / kStepLines] >> (first_line_ % kStepLines + Quad());
    } else {
      ForEach<kTiles, 2>([&](int tile, int half) {
        const int query = OwnedQuery(tile, half);
        owned_stats_[tile][half] =
            WithGateInPeak(query < OwnedLength() ? stats_[query] : QueryStats{});
      });
    }
  }

  __device__ Left ReadOwned(int factor, int tile, int depth) const {
    return LoadLeft<Precision>(owned_[factor], tile * kTileRows, depth * kTileDepth);
  }

  __device__ int OwnedQuery(int tile, int half) const {
    return first_line_ + tile * kTileRows + half * 8 + Quad();
  }

  __device__ bool IsOwnedKeyKept(int tile, int i) const {
    return (owned_kept_ >> (tile * kTileRows + RowOf(i)) & 1) != 0;
  }

  // Adds the products of the owned lines with the 16 swept ones from `line`.
  __device__ void Multiply(Products& products, int factor, SharedAddress stage, int line) const {
#pragma unroll
    for (int depth = 0; depth < kDepths; ++depth) {
      Right right[2];
      Tile(RowPart(stage, factor)).LoadRows(right, line, depth * kTileDepth);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const Left left =
            kTiling.holds_operands ? held_[factor][tile][depth] : ReadOwned(factor, tile, depth);
        Precision::Multiply(products[tile][0], left, right[0]);
        Precision::Multiply(products[tile][1], left, right[1]);
      }
    }
  }

  // Adds `weights` times those swept lines to `sums`.
  __device__ void Accumulate(Sums& sums, const Products& weights, int factor, SharedAddress stage,
                             int line) {
    Left left[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      left[tile] = ToLeft<Precision>(weights[tile][0], weights[tile][1]);
    }
#pragma unroll
    for (int depth = 0; depth < kDepths; ++depth) {
      Right right[2];
      Tile(RowPart(stage, factor)).LoadColumns(right, line, depth * kTileDepth);
      ForEach<kTiles, 2>([&](int tile, int i) {
        Precision::Multiply(sums[tile][2 * depth + i], left[tile], right[i]);
      });
    }
  }

  // Turns the products q.k into scores, apart from the mask.
  __device__ void AddBias(Products& scores, SharedAddress stage, int line) const {
    constexpr int kChunks = kPairElements * sizeof(Bias) / kChunkBytes;
    const SharedAddress first =
        stage + line / kStepLines * kBiasStepBytes + warp_ % kRowWarps * kTiles * kBiasTileBytes +
        (line % kStepLines / kTileDepth * kChunks * kWarpSize + Lane()) * kChunkBytes;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      uint32_t words[4 * kChunks];
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        LoadChunk(words + 4 * i, first + tile * kBiasTileBytes + i * kWarpSize * kChunkBytes);
      }
#pragma unroll
      for (int i = 0; i < kPairElements; ++i) {
        float& score = scores[tile][i / 4][i % 4];
        score = fmaf(score, common_.scale, Widen<Bias>(words, i));
      }
    }
  }

  // Takes the 16 swept lines from `line`. `kept` starts with the bit of the lane's first.
  __device__ void Take(SharedAddress stage, int line, uint32_t kept) {
    Products weights = {};
    Products slopes;
    ForEach<kTiles, kPairElements>([&](int tile, int i) {
      slopes[tile][i / 4][i % 4] = kOwnsKeys ? 0 : owned_stats_[tile][RowOf(i) / 8].minus_delta;
    });
    Multiply(weights, kScore, stage, line);
    Multiply(slopes, kSlope, stage, line);
    AddBias(weights, stage, line);
    if constexpr (kOwnsKeys) {
      QueryStats stats[2][2];
      ForEach<2, 2>([&](int half, int i) {
        stats[half][i] =
            LoadStats(RowPart(stage, 2), line + half * kTileColumns + 2 * QuadMember() + i);
      });
      // The ds of a masked key stays in its own line of dk, which Store clears.
      ForEach<kTiles, kPairElements>([&](int tile, int i) {
        const QueryStats& query = stats[i / 4][i % 2];
        float& weight = weights[tile][i / 4][i % 4];
        float& slope = slopes[tile][i / 4][i % 4];
        weight = Weight(IsOwnedKeyKept(tile, i) ? weight : kMaskedScore, query);
        slope = weight * Centred(slope, query);
      });
      Accumulate(sums_[1], weights, kSlope, stage, line);
    } else {
      ForEach<kTiles, kPairElements>([&](int tile, int i) {
        float& weight = weights[tile][i / 4][i % 4];
        float& slope = slopes[tile][i / 4][i % 4];
        weight = Weight(weight, owned_stats_[tile][RowOf(i) / 8]);
        if ((kept >> ColumnOf(i) & 1) == 0) weight = 0;
        slope *= weight;
        if (kRefines) errors_[tile][RowOf(i) / 8] += slope;
      });
      if constexpr (kRefines) Accumulate(sums_[1], weights, kScore, stage, line);
    }
    Accumulate(sums_[0], slopes, kScore, stage, line);
  }

  __device__ void Refine() {
    ForEach<kTiles, 2>([&](int tile, int half) {
      const int query = OwnedQuery(tile, half);
      RefineDelta(owned_stats_[tile][half], errors_[tile][half], half, sums_[0][tile],
                  sums_[1][tile], query < OwnedLength() ? stats_ + query : nullptr);
    });
  }

  __device__ void Store() {
    const int head_size = common_.sizes.head_size;
    const int64_t first = place_.Number(common_.sizes) * OwnedLength() * head_size;
#pragma unroll
    for (int factor = kScore; factor < kGradients; ++factor) {
      if (arguments_.gradients[factor] == nullptr) continue;
      const GlobalMatrix<Element> target = {
          static_cast<Element*>(arguments_.gradients[factor]) + first, head_size, OwnedLength(),
          head_size};
      ForEach<kTiles, 2 * kDepths>([&](int tile, int column) {
        float(&sum)[4] = sums_[factor][tile][column];
#pragma unroll
        for (int i = 0; factor == kScore && i < 4; ++i) {
          sum[i] = !kOwnsKeys || IsOwnedKeyKept(tile, i) ? sum[i] * common_.scale : 0;
        }
        StoreSum(target, first_line_ + tile * kTileRows, column * kTileColumns, sum);
      });
    }
  }

  const SweepArguments& arguments_;
  const Arguments& common_;
  const SharedAddress shared_;
  const int warp_ = Warp();
  Place place_;
  int first_line_;
  bool is_active_;
  // From the warp's first line on.
  Matrix owned_[2];
  Copier swept_[2];
  QueryStats* stats_;
  const uint32_t* kept_;
  const char* bias_;
  int64_t bias_step_stride_;
  Left held_[2][kTiles][kDepths];
  // Owned keys have the first, from the lane's first key on, and owned queries the second.
  uint32_t owned_kept_;
  QueryStats owned_stats_[kTiles][2];
  // Of ds, and of p.
  Sums sums_[2] = {};
  float errors_[kTiles][2] = {};
};

}  // namespace kernelwire::attention::triangle_backward
