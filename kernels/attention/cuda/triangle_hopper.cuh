// out = softmax(scale * q k^T + bias, or kMaskedScore for a masked key) v, with wgmma, for 16-bit
// heads of up to 32 elements.
//
// One block stays on each multiprocessor and takes tasks of 128 queries in two of the N rows, which
// share the bias. Two producer warps feed a ring of stages through the bulk copy engine: for each
// task the queries, and then the keys, values, bias and mask, 64 keys at a time. Four warpgroups
// each take 64 queries of one row. They take turns at the exponentials in pairs, since left alone
// they fall into step and then all wait for their products at once.
//
// The special function unit needs 8 cycles for a warp's exponential. The bound is instruction
// issue, just above that.
#pragma once

#include "kernels/attention/cuda/hopper.cuh"
#include "kernels/attention/cuda/triangle_common.cuh"

namespace kernelwire::attention {

inline constexpr int kHopperHeadSize = 32;
inline constexpr int kHopperRowBytes = 2 * kHopperHeadSize;
using HeadDescriptor = TileDescriptor<kHopperRowBytes>;
inline constexpr int kHopperTaskRows = 2;
// The rows in a box of q, k or v: a warpgroup's queries, or a stage's keys.
inline constexpr int kBoxRows = kGroupRows;
inline constexpr int kRowGroups = kTaskQueries / kGroupRows;
inline constexpr int kConsumerWarps = kHopperTaskRows * kRowGroups * kGroupWarps;
inline constexpr int kHopperThreads = kConsumerWarps * kWarpSize + kGroupThreads;
// A block of that size starts with 96 registers for each thread, and these add up to the same.
inline constexpr int kProducerRegisters = 32;
inline constexpr int kConsumerRegisters = 112;

struct HopperArguments {
  // Of q, k and v, with the axes [D, Q or K, H, N, B].
  CUtensorMap maps[kV + 1];
  TriangleArguments common;
  unsigned tasks;
};

// A stage holds each row's keys and values, the bias of each step, and each row's mask; or else a
// box of queries for each warpgroup.
template <typename Bias>
struct HopperStage {
  static constexpr int kSteps = kBoxRows / kStepKeys;
  static constexpr int kBoxBytes = kBoxRows * kHopperRowBytes;
  static constexpr int kRowBytes = 2 * kBoxBytes;
  static constexpr int kBiasStart = kHopperTaskRows * kRowBytes;
  static constexpr int kBiasTileBytes = kTileRows * kStepKeys * sizeof(Bias);
  static constexpr int kBiasStepBytes = kTaskQueries / kTileRows * kBiasTileBytes;
  static constexpr int kMaskStart = kBiasStart + kSteps * kBiasStepBytes;
  static constexpr int kMaskStepBytes = kQuadSize * sizeof(LaneSelectors);
  static constexpr int kMaskRowBytes = kSteps * kMaskStepBytes;
  static constexpr int kBytes = kMaskStart + kHopperTaskRows * kMaskRowBytes;
  using StageRing = Ring<kBytes, HeadDescriptor::kAlignment>;

  static_assert(kArrangedStepMultiple % kSteps == 0);
};

// A warp that copies what belongs to one row of each task, and one step of each stage's bias.
template <typename Bias, typename Stage = HopperStage<Bias>>
__device__ void Produce(const HopperArguments& arguments, typename Stage::StageRing ring,
                        int part) {
  static_assert(Stage::kSteps == kHopperTaskRows &&
                kRowGroups * Stage::kBoxBytes == Stage::kRowBytes);
  const TriangleArguments& common = arguments.common;
  const int64_t bias_step = int64_t{common.arrangement.query_tiles} * Stage::kBiasTileBytes;
  for (unsigned task = blockIdx.x; task < arguments.tasks; task += gridDim.x) {
    const TaskRow row(common.sizes, kHopperTaskRows, task, part);
    const auto copy_box = [&](int box, TriangleInput input, unsigned first) {
      CopyBox(ring.stage() + part * Stage::kRowBytes + box * Stage::kBoxBytes,
              arguments.maps[input], {0, first, row.head, row.row, row.batch}, ring.filled());
    };

    ring.WaitUntilEmptied();
    if (IsElected()) {
      ring.filled().ArriveExpecting(Stage::kRowBytes);
      for (int box = 0; box < kRowGroups; ++box)
        copy_box(box, kQ, row.first_query + box * kBoxRows);
    }
    ring.Advance();

    const auto* bias = reinterpret_cast<const uint8_t*>(common.arranged_bias) +
                       row.FirstBiasTile(common) * Stage::kBiasTileBytes + part * bias_step;
    const uint8_t* mask = common.arranged_mask + row.FirstMaskStep(common) * Stage::kMaskStepBytes;
#pragma unroll 1
    for (int key = 0; key < common.sizes.keys; key += kBoxRows) {
      ring.WaitUntilEmptied();
      if (IsElected()) {
        ring.filled().ArriveExpecting(Stage::kBytes / kHopperTaskRows);
        copy_box(0, kK, key);
        copy_box(1, kV, key);
        CopyBulk(ring.stage() + Stage::kBiasStart + part * Stage::kBiasStepBytes, bias,
                 Stage::kBiasStepBytes, ring.filled());
        CopyBulk(ring.stage() + Stage::kMaskStart + part * Stage::kMaskRowBytes, mask,
                 Stage::kMaskRowBytes, ring.filled());
      }
      bias += Stage::kSteps * bias_step;
      mask += Stage::kMaskRowBytes;
      ring.Advance();
    }
  }
}

// One thread of the four warpgroups. Rows and queries past the end are computed and dropped.
template <typename Half, typename Bias, bool kStats>
class HopperConsumer {
  using Precision = HalfPrecision<Half>;
  using Stage = HopperStage<Bias>;
  using StageRing = typename Stage::StageRing;
  using Tile = SharedTile<Precision, kHopperHeadSize>;
  using Softmax = OnlineSoftmax<Precision, 1, kBoxRows, kHopperHeadSize>;
  static_assert(Tile::kRowBytes == kHopperRowBytes);

 public:
  __device__ HopperConsumer(const TriangleArguments& arguments, StageRing ring, int warp)
      : arguments_(arguments),
        ring_(ring),
        warp_(warp),
        turns_(1 + Group(), 1 + (Group() ^ kRowGroups)),
        bias_offset_(Stage::kBiasStart + RowWarp() * Stage::kBiasTileBytes + Lane() * kChunkBytes),
        mask_offset_(Stage::kMaskStart + RowInTask() * Stage::kMaskRowBytes +
                     QuadMember() * sizeof(LaneSelectors)) {
    // Or else the compiler works both out again for every stage.
    bias_offset_ = __shfl_sync(kWholeWarp, bias_offset_, Lane());
    mask_offset_ = __shfl_sync(kWholeWarp, mask_offset_, Lane());
  }

  __device__ void Run(unsigned task) {
    Softmax softmax;
    typename Softmax::Output output = {};
    typename Softmax::Weights weights;

    ring_.WaitUntilFilled();
#pragma unroll
    for (int depth = 0; depth < kHopperHeadSize / kTileDepth; ++depth) {
      queries_[depth] = Tile(ring_.stage()).LoadLeft(warp_ * kTileRows, depth * kTileDepth);
    }
    StageRing previous = Advance();
    ring_.WaitUntilFilled();
    BeginProducts();
    StartScores();
    FinishScores(previous);

#pragma unroll 1
    for (int keys_left = arguments_.sizes.keys;; keys_left -= kBoxRows) {
      turns_.Take();
      if (!softmax.MayKeepBases(keys_left) ||
          !softmax.template WeighAtOldBases<kStats>(scores_, weights)) {
        ReplaceMasked();
        softmax.WeighAtNewBases(scores_, keys_left, weights, output);
      }
      turns_.Pass();
      previous = Advance();
      if (keys_left <= kBoxRows) break;

      // The next stage's first product goes with this one's second, so that there is one wait.
      ring_.WaitUntilFilled();
      Pin(output[0]);
      BeginProducts();
      StartScores();
      StartOutput(output, weights, previous);
      FinishScores(previous);
      Pin(output[0]);
    }

    Pin(output[0]);
    BeginProducts();
    StartOutput(output, weights, previous);
    CommitProducts();
    const TaskRow row(arguments_.sizes, kHopperTaskRows, task, RowInTask());
    WaitForProducts();
    Pin(output[0]);
    previous.Release();
    if (row.exists) {
      row.Store<kStats>(arguments_, softmax, output, row.first_query + RowWarp() * kTileRows);
    }
  }

 private:
  __device__ int Group() const { return warp_ / kGroupWarps; }
  __device__ int RowInTask() const { return Group() / kRowGroups; }
  __device__ int RowWarp() const { return warp_ % (kRowGroups * kGroupWarps); }

  // Returns the place that it leaves.
  __device__ StageRing Advance() {
    const StageRing previous = ring_;
    ring_.Advance();
    return previous;
  }

  __device__ void StartScores() {
    const HeadDescriptor keys(ring_.stage() + RowInTask() * Stage::kRowBytes);
    StartProduct<Half, 64, false, Summed::kAlongRows>(scores_[0], queries_[0].words, keys.At(0));
    StartProduct<Half, 64, true, Summed::kAlongRows>(scores_[0], queries_[1].words,
                                                     keys.At(kTileDepth * sizeof(Half)));
  }

  __device__ void StartOutput(typename Softmax::Output& output,
                              const typename Softmax::Weights& weights, const StageRing& place) {
    const HeadDescriptor values(place.stage() + RowInTask() * Stage::kRowBytes + Stage::kBoxBytes);
#pragma unroll
    for (int depth = 0; depth < kBoxRows / kTileDepth; ++depth) {
      StartProduct<Half, kHopperHeadSize, true, Summed::kDownColumns>(
          output[0], weights[0][depth].words, values.At(depth * kTileDepth * Tile::kRowBytes));
    }
  }

  // Waits for the products, after which the `previous` stage is free, and adds the bias. A masked
  // score ends as minus infinity, which at an old base has the right weight, or as NaN.
  __device__ void FinishScores(const StageRing& previous) {
    CommitProducts();
    // Only a 16-bit bias fits in the registers that the products leave.
    if (sizeof(Bias) > 2) WaitForProducts();
    const SharedAddress bias_address = ring_.stage() + bias_offset_;
    const LaneSelectors selectors[Stage::kSteps] = {LoadSelectors(0), LoadSelectors(1)};
    const LaneBias<Bias> bias[Stage::kSteps] = {
        LaneBias<Bias>(bias_address), LaneBias<Bias>(bias_address + Stage::kBiasStepBytes)};
    if (sizeof(Bias) == 2) WaitForProducts();
    Pin(scores_[0]);
    const float scale = arguments_.scale;
    ForEach<Stage::kSteps, kLaneScores>([&](int step, int i) {
      Score(step, i) =
          fmaf(Score(step, i), scale, selectors[step].template Select<Bias>(bias[step].words, i));
    });
    // Keeps that work out of the turn that follows.
    Pin(scores_[0]);
    previous.Release();
  }

  __device__ void ReplaceMasked() {
    const LaneSelectors selectors[Stage::kSteps] = {LoadSelectors(0), LoadSelectors(1)};
    ForEach<Stage::kSteps, kLaneScores>([&](int step, int i) {
      if (selectors[step].IsMasked(i)) Score(step, i) = kMaskedScore;
    });
  }

  __device__ LaneSelectors LoadSelectors(int step) const {
    return LaneSelectors(ring_.stage() + mask_offset_ + step * Stage::kMaskStepBytes);
  }

  __device__ float& Score(int step, int i) {
    return scores_[0][(step * kLaneScores + i) / 4][i % 4];
  }

  const TriangleArguments& arguments_;
  StageRing ring_;
  const int warp_;
  const Turns turns_;
  int bias_offset_;
  int mask_offset_;
  typename Precision::Left queries_[kHopperHeadSize / kTileDepth];
  typename Softmax::Scores scores_;
};

// Any grid will do, and one block for each multiprocessor is best. Compiled for anything but sm_90a
// it is empty, which the host can tell from its bound of one thread.
template <typename Half, typename Bias, bool kStats>
__global__ void __launch_bounds__(kIsHopperCode ? kHopperThreads : 1, 1)
    HopperKernel(const __grid_constant__ HopperArguments arguments) {
  extern __shared__ __align__(HeadDescriptor::kAlignment) uint4 stages[];
  if constexpr (kIsHopperCode) {
    typename HopperStage<Bias>::StageRing ring(Uniform(ToSharedAddress(stages)));
    if (threadIdx.x == 0) ring.Initialize(kHopperTaskRows, kConsumerWarps * kWarpSize);
    __syncthreads();
    const int warp = Warp();
    if (warp >= kConsumerWarps) {
      GiveUpRegisters<kProducerRegisters>();
      const int part = warp - kConsumerWarps;
      if (part < kHopperTaskRows) Produce<Bias>(arguments, ring, part);
    } else {
      TakeRegisters<kConsumerRegisters>();
      HopperConsumer<Half, Bias, kStats> consumer(arguments.common, ring, warp);
      for (unsigned task = blockIdx.x; task < arguments.tasks; task += gridDim.x)
        consumer.Run(task);
    }
  }
}

}  // namespace kernelwire::attention
