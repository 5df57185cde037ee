// The kernel of bias_sum.cuh, with wgmma.
//
// A block owns 128 queries by 128 keys, and each warpgroup a quarter of that. A stage brings one of
// the N rows: two parts of queries, and two of keys. The bias and its sum leave no registers for
// q and dout, so wgmma reads both operands from there.
#pragma once

#include "kernels/attention/cuda/triangle_backward/hopper_parts.cuh"

namespace kernelwire::attention::triangle_backward {

// One thread of the four warpgroups.
template <typename Half, typename Bias>
class HopperBiasSum {
  static constexpr int kBlockKeys = 2 * kPartLines;
  static_assert(BiasTiling({.element_bytes = 2, .head_size = kHopperHeadSize}).keys == kBlockKeys,
                "the plan lays out one grid for both kernels");

 public:
  using StageRing = PartRing<0>;

  __device__ static void Produce(const BiasArguments& arguments, Filler<StageRing>& filler) {
    const BiasBlock block(arguments, kBlockKeys);
    const int first_query = block.first_query + filler.pair() * kPartLines;
    const int first_key = block.first_key + filler.pair() * kPartLines;
    Place place = block.place;
#pragma unroll 1
    for (int row = 0; row < block.rows; ++row, ++place.row) {
      const uint64_t kept = filler.LoadKept(place, first_key);
      filler.BeginStage();
      filler.CopyQueries(filler.pair(), place, first_query);
      filler.CopyKeys(2 + filler.pair(), place, first_key, kept);
      filler.EndStage();
    }
  }

  __device__ HopperBiasSum(const BiasArguments& arguments, StageRing ring, int warp)
      : arguments_(arguments), ring_(ring), warp_(warp) {}

  __device__ void Run() {
    const BiasBlock block(arguments_, kBlockKeys);
    const int first_query = block.first_query + warp_ % (2 * kGroupWarps) * kTileRows;
    const int first_key = block.first_key + KeyPart() * kPartLines;
    ForEach<kPartSteps * 4, 4>([&](int sum, int i) {
      const int key = first_key + sum * kTileColumns + 2 * QuadMember() + i % 2;
      bias_[sum / 4][sum % 4][i] =
          block.LoadBias<Bias>(arguments_, first_query + Quad() + RowOf(i), key);
    });
#pragma unroll 1
    for (int row = block.rows; row > 0; --row) {
      ring_.WaitUntilFilled();
      AddRow();
      ring_.Advance();
    }
    ForEach<kPartSteps, 4>([&](int step, int sum) {
      StoreSum(block.PartialSums(arguments_), first_query,
               first_key + step * kStepLines + sum * kTileColumns, sums_[step][sum]);
    });
  }

 private:
  __device__ int KeyPart() const { return warp_ / (2 * kGroupWarps); }

  __device__ void AddRow() {
    const Part queries(ring_.stage(), warp_ / kGroupWarps % 2);
    const Part keys(ring_.stage(), 2 + KeyPart());
    const LineStats stats(queries, warp_ % kGroupWarps * kTileRows);
    const bool moved = stats.AreMoved();
#pragma unroll
    for (int step = 0; step < kPartSteps; ++step) {
      StepScores products[2];
      BeginProducts();
#pragma unroll
      for (int factor = kScore; factor <= kSlope; ++factor) {
        StartProduct<Half, kStepLines, false, Summed::kAlongRows>(
            products[factor], queries.Descriptor(factor, 0),
            keys.Descriptor(factor, step * kStepLines));
        StartProduct<Half, kStepLines, true, Summed::kAlongRows>(
            products[factor], queries.Descriptor(factor, 0, kTileDepth),
            keys.Descriptor(factor, step * kStepLines, kTileDepth));
      }
      CommitProducts();
      const uint32_t kept = keys.LoadLaneKept(step);
      WaitForProducts();
      for (StepScores& product : products) Pin(product);
      if (step == kPartSteps - 1) ring_.Release();
      Choose(moved, [&]<bool kMoved>() {
        ForEach<4, 4>([&](int sum, int i) {
          const float score =
              fmaf(products[kScore][sum][i], arguments_.common.scale, bias_[step][sum][i]);
          const float weight = stats.Weight<kMoved>(score, i);
          const float slope = stats.Centred(products[kSlope][sum][i], i);
          float& total = sums_[step][sum][i];
          if (Part::IsKept(kept, sum, i)) total = fmaf(weight, slope, total);
        });
      });
      Pin(sums_[step]);
    }
  }

  const BiasArguments& arguments_;
  StageRing ring_;
  const int warp_;
  StepScores bias_[kPartSteps];
  StepScores sums_[kPartSteps] = {};
};

}  // namespace kernelwire::attention::triangle_backward
