// What the backward pass's kernels for Hopper share: the roles of a block's warps, and the parts in
// which q, dout, k and v reach shared memory. They take 16-bit heads of up to 32 elements.
//
// Four warpgroups compute, and a fifth fills a ring of stages. It uses cp.async and not the bulk
// copy engine, because that takes any strides and can leave masked keys out.
#pragma once

#include "kernels/attention/cuda/triangle_backward/common.cuh"
#include "kernels/attention/cuda/triangle_hopper.cuh"

namespace kernelwire::attention::triangle_backward {

inline constexpr int kPartLines = kGroupRows;
inline constexpr int kPartSteps = kPartLines / kStepLines;

// A lane's share of a warpgroup's scores in one step, or of its sums over a head.
using StepScores = float[kStepLines / kTileColumns][4];
static_assert(kStepLines == kHopperHeadSize);

// 64 lines of one side of an attention: a tile for each factor, and then the queries' stats, or
// which keys are kept. Absent queries, and absent or masked keys, are zeros.
class Part {
 public:
  static constexpr int kTileBytes = kPartLines * kHopperRowBytes;
  static constexpr int kBytes = 2 * kTileBytes + kPartLines * sizeof(QueryStats);

  __device__ Part(SharedAddress stage, int number) : start_(stage + number * kBytes) {}

  __device__ SharedAddress tile(int factor) const { return start_ + factor * kTileBytes; }
  __device__ SharedAddress stats() const { return tile(2); }
  // For each step and quad member, a word for each pair of its keys, with 16 bits set for a kept
  // one.
  __device__ SharedAddress pair_masks() const { return tile(2); }
  // A word for each step.
  __device__ SharedAddress kept_bits() const { return pair_masks() + 2 * kPartLines; }

  // For IsKept, where the keys are the columns of a step's scores.
  __device__ uint32_t LoadLaneKept(int step) const {
    return LoadWord(kept_bits() + 4 * step) >> 2 * QuadMember();
  }
  __device__ static bool IsKept(uint32_t lane_kept, int sum, int i) {
    return (lane_kept >> (sum * kTileColumns + i % 2) & 1) != 0;
  }

  // For wgmma: the lines from `line`, and their elements from `column`.
  __device__ uint64_t Descriptor(int factor, int line, int column = 0) const {
    return HeadDescriptor(start_).At(factor * kTileBytes + line * kHopperRowBytes + 2 * column);
  }

 private:
  SharedAddress start_;
};

// The stats of a lane's two queries, for a kernel that has no use for p itself. `i` numbers an
// element of a sum.
class LineStats {
 public:
  LineStats() = default;
  // `first` is the warp's first query in the part.
  __device__ LineStats(const Part& part, int first)
      : stats_{WithGateInPeak(LoadStats(part.stats(), first + Quad())),
               WithGateInPeak(LoadStats(part.stats(), first + 8 + Quad()))} {}

  // Whether the whole warp may take Weight<true>, which saves a subtraction.
  __device__ bool AreMoved() const {
    return __all_sync(kWholeWarp, stats_[0].amax == 0 && stats_[1].amax == 0);
  }

  template <bool kMoved>
  __device__ float Weight(float score, int i) const {
    QueryStats stats = stats_[i / 2];
    if (kMoved) stats.amax = 0;
    return triangle_backward::Weight(score, stats);
  }

  __device__ float Centred(float dp, int i) const { return dp + stats_[i / 2].minus_delta; }

  __device__ const QueryStats& operator[](int half) const { return stats_[half]; }

 private:
  QueryStats stats_[2];
};

// Calls `work` with `choice` as its template argument.
template <typename Work>
__device__ void Choose(bool choice, const Work& work) {
  if (choice) {
    work.template operator()<true>();
  } else {
    work.template operator()<false>();
  }
}

// A stage has room for four parts, or for two and `kBiasBytes`.
template <int kBiasBytes>
using PartRing =
    Ring<2 * Part::kBytes + std::max(2 * Part::kBytes, kBiasBytes), HeadDescriptor::kAlignment>;

// One thread of the fifth warpgroup. A pair of warps fills a part, each with one factor.
template <typename StageRing>
class Filler {
  static_assert(StageRing::kStages >= 3, "both this and the consumers hand stages over one late");

 public:
  // Every thread, and each warp for its bulk copy.
  static constexpr int kArrivals = kGroupThreads + kGroupWarps;

  __device__ Filler(const Arguments& arguments, StageRing ring, int warp)
      : arguments_(arguments), ring_(ring), warp_(warp) {}

  __device__ int pair() const { return warp_ / 2; }

  __device__ uint64_t LoadKept(const Place& place, int first) const {
    return *reinterpret_cast<const uint64_t*>(place.Kept(arguments_) + first / kStepLines);
  }

  // Waits for a free stage. The warp's `bytes` of bias go after its first two parts.
  __device__ void BeginStage(const void* bias = nullptr, int bytes = 0) const {
    ring_.WaitUntilEmptied();
    if (!IsElected()) return;
    ring_.filled().ArriveExpecting(bytes);
    if (bytes == 0) return;
    CopyBulk(ring_.stage() + 2 * Part::kBytes + warp_ * bytes, bias, bytes, ring_.filled());
  }

  __device__ void CopyQueries(int number, const Place& place, int first) const {
    const Part part(ring_.stage(), number);
    const int present = arguments_.sizes.queries - first;
    const int absent = std::max(kPartLines - present, 0);
    CopyLines(part, place, factor() == kScore ? arguments_.q : arguments_.dout, first,
              present > 0 ? ~uint64_t{0} >> absent : 0);
    CopyStats<kPartLines>(part.stats(), place.Stats(arguments_) + first, present,
                          threadIdx.x % kPartLines);
  }

  __device__ void CopyKeys(int number, const Place& place, int first, uint64_t kept) const {
    const Part part(ring_.stage(), number);
    CopyLines(part, place, factor() == kScore ? arguments_.k : arguments_.v, first, kept);
    if (factor() == kScore) {
      const int key = Lane() / 16 * kStepLines + QuadMember() * kTileColumns + Quad() % 4 * 2;
      const uint32_t bits = kept >> key;
      StoreWord(part.pair_masks() + 4 * Lane(), (bits & 1) * 0xffff + (bits & 2) * 0x7fff8000);
    } else if (Lane() < kPartSteps) {
      StoreWord(part.kept_bits() + 4 * Lane(), kept >> Lane() * kStepLines);
    }
  }

  // Hands over the stage before this one, whose copies have had time to land.
  __device__ void EndStage() {
    CommitCopies();
    if (unannounced_ != 0) Announce<1>();
    unannounced_ = ring_.filled().address();
    ring_.Advance();
  }

  // After the last stage, of which there must be one.
  __device__ void Finish() const { Announce<0>(); }

 private:
  __device__ int factor() const { return warp_ % 2; }

  __device__ void CopyLines(const Part& part, const Place& place, const TriangleOperand& operand,
                            int first, uint64_t present) const {
    using Tile = SharedTile<HalfPrecision<__half>, kHopperHeadSize>;
    constexpr int kPassLines = kWarpSize / Tile::kRowChunks;
    const int column = QuadMember() * Tile::kChunkElements;
    const auto lines = place.Lines<uint16_t>(arguments_, operand, first + Quad(), 0);
    const uint16_t* source = lines.data + column;
    const SharedAddress target = part.tile(factor()) + Tile::Offset(Quad(), QuadMember());
    const uint64_t own = column < lines.columns ? present >> Quad() : 0;
#pragma unroll
    for (int line = 0; line < kPartLines; line += kPassLines) {
      const auto word = static_cast<uint32_t>(own >> line / kStepLines * kStepLines);
      CopyChunkAsync(target + line * Tile::kRowBytes, source,
                     (word & 1U << line % kStepLines) != 0);
      source += kPassLines * lines.row_stride;
    }
  }

  template <int kPending>
  __device__ void Announce() const {
    WaitForCopies<kPending>();
    PublishWrites();
    Barrier(unannounced_).Arrive();
  }

  const Arguments& arguments_;
  StageRing ring_;
  const int warp_;
  // The address of a stage's barrier, which is never 0.
  SharedAddress unannounced_ = 0;
};

// A `Kernel` has a StageRing, a static Produce, and a consumer's constructor and Run. Compiled for
// anything but sm_90a this is empty, which the host can tell from its bound of one thread.
template <typename Kernel, typename KernelArguments>
__global__ void __launch_bounds__(kIsHopperCode ? kHopperThreads : 1, 1)
    SpecializedKernel(const __grid_constant__ KernelArguments arguments) {
  extern __shared__ __align__(HeadDescriptor::kAlignment) uint4 stages[];
  if constexpr (kIsHopperCode) {
    using Producer = Filler<typename Kernel::StageRing>;
    const typename Kernel::StageRing ring(Uniform(ToSharedAddress(stages)));
    if (threadIdx.x == 0) ring.Initialize(Producer::kArrivals, kConsumerWarps * kWarpSize);
    __syncthreads();
    const int warp = Warp();
    if (warp >= kConsumerWarps) {
      GiveUpRegisters<kProducerRegisters>();
      Producer filler(arguments.common, ring, warp - kConsumerWarps);
      Kernel::Produce(arguments, filler);
      filler.Finish();
    } else {
      TakeRegisters<kConsumerRegisters>();
      Kernel(arguments, ring, warp).Run();
    }
  }
}

}  // namespace kernelwire::attention::triangle_backward
