// The two kernels of sweep.cuh, with wgmma.
//
// One block stays on each multiprocessor and takes tasks of 128 owned lines in two of the N rows,
// which share the bias. A task's first stage brings those lines, a part for each warpgroup, which
// keeps them in registers. Each further stage brings 64 swept lines of both rows and their bias.
// Steps of 32 lines leave registers for four warpgroups, which hide each other's waits.
#pragma once

#include "kernels/attention/cuda/triangle_backward/hopper_parts.cuh"

namespace kernelwire::attention::triangle_backward {

// One thread of the four warpgroups. Rows and lines past the end are computed and dropped.
template <typename Half, typename Bias, bool kOwnsKeys>
class HopperSweep {
  using Precision = HalfPrecision<Half>;
  using Left = typename Precision::Left;
  using Lefts = Left[kStepLines / kTileDepth];
  // As Form::refines_delta has it.
  static constexpr bool kRefines = !kOwnsKeys && sizeof(Bias) == 4;
  static constexpr int kGradients = kOwnsKeys ? 2 : 1;
  // Of ds, and of p.
  static constexpr int kSums = kOwnsKeys || kRefines ? 2 : 1;
  static constexpr int kBiasTileBytes = kTileRows * kStepLines * sizeof(Bias);
  static constexpr int kBiasStepBytes = kOwnedLines / kTileRows * kBiasTileBytes;

 public:
  using StageRing = PartRing<kPartSteps * kBiasStepBytes>;

  __device__ static void Produce(const SweepArguments& arguments, Filler<StageRing>& filler) {
    const Arguments& common = arguments.common;
    const int row = filler.pair();
    const int64_t bias_step = CeilDiv(OwnedLength(common), kOwnedLines) * int64_t{kBiasStepBytes};
    for (unsigned number = blockIdx.x; number < arguments.tasks; number += gridDim.x) {
      const TaskRow task = TaskOf(common, number, row);
      const Place place = {task.batch, task.row, task.head};
      filler.BeginStage();
#pragma unroll 1
      for (int i = 0; i < kRowGroups; ++i) {
        const int first = task.first_query + i * kPartLines;
        if (kOwnsKeys) {
          filler.CopyKeys(row * kRowGroups + i, place, first, filler.LoadKept(place, first));
        } else {
          filler.CopyQueries(row * kRowGroups + i, place, first);
        }
      }
      filler.EndStage();

      // Each warp copies half of one step of the bias.
      const int warp = Warp() % kGroupWarps;
      const char* bias =
          static_cast<const char*>(arguments.arranged_bias) +
          ((place.batch * common.sizes.heads + place.head) * arguments.bias_steps + warp / 2) *
              bias_step +
          int64_t{task.first_query / kOwnedLines} * kBiasStepBytes + warp % 2 * kBiasStepBytes / 2;
#pragma unroll 1
      for (int first = 0; first < SweptLength(common); first += kPartLines) {
        const uint64_t kept = kOwnsKeys ? 0 : filler.LoadKept(place, first);
        filler.BeginStage(bias, kBiasStepBytes / 2);
        if (kOwnsKeys) {
          filler.CopyQueries(row, place, first);
        } else {
          filler.CopyKeys(row, place, first, kept);
        }
        filler.EndStage();
        bias += kPartSteps * bias_step;
      }
    }
  }

  __device__ HopperSweep(const SweepArguments& arguments, StageRing ring, int warp)
      : arguments_(arguments), common_(arguments.common), ring_(ring), warp_(warp) {}

  __device__ void Run() {
    for (unsigned task = blockIdx.x; task < arguments_.tasks; task += gridDim.x) {
      ring_.WaitUntilFilled();
      LoadOwned(Part(ring_.stage(), Group()));
      StepScores sums[kSums] = {};
#pragma unroll 1
      for (int left = SweptLength(common_); left > 0; left -= kPartLines) {
        const StageRing previous = ring_;
        ring_.Advance();
        ring_.WaitUntilFilled();
        TakeStage(sums, previous);
      }
      WaitForProducts();
      for (StepScores& sum : sums) Pin(sum);
      ring_.Release();
      ring_.Advance();
      Store(TaskOf(common_, task, RowInTask()), sums);
    }
  }

 private:
  __device__ static int OwnedLength(const Arguments& common) {
    return kOwnsKeys ? common.sizes.keys : common.sizes.queries;
  }
  __device__ static int SweptLength(const Arguments& common) {
    return kOwnsKeys ? common.sizes.queries : common.sizes.keys;
  }
  // Its queries stand for the owned lines.
  __device__ static TaskRow TaskOf(const Arguments& common, unsigned task, int row_in_task) {
    TriangleSizes sizes = common.sizes;
    sizes.queries = OwnedLength(common);
    return {sizes, kHopperTaskRows, task, row_in_task};
  }

  __device__ int Group() const { return warp_ / kGroupWarps; }
  __device__ int RowInTask() const { return Group() / kRowGroups; }
  __device__ int RowWarp() const { return warp_ % (kRowGroups * kGroupWarps); }

  __device__ void LoadOwned(const Part& part) {
    const int first = warp_ % kGroupWarps * kTileRows;
    ForEach<2, 2>([&](int factor, int depth) {
      owned_[factor][depth] = SharedTile<Precision, kHopperHeadSize>(part.tile(factor))
                                  .LoadLeft(first, depth * kTileDepth);
    });
    if constexpr (kOwnsKeys) {
      const uint32_t bits =
          LoadWord(part.kept_bits() + first / kStepLines * 4) >> (first % kStepLines + Quad());
      is_kept_[0] = (bits & 1) != 0;
      is_kept_[1] = (bits >> 8 & 1) != 0;
    } else {
      stats_ = LineStats(part, first);
      errors_[0] = errors_[1] = 0;
    }
  }

  // With one sum the last products stay in flight, so the `previous` stage is free only after the
  // first wait.
  __device__ void TakeStage(StepScores (&sums)[kSums], const StageRing& previous) {
    const Part part(ring_.stage(), RowInTask());
    const bool plain = kOwnsKeys ? HasPlainQueries(part) : stats_.AreMoved();
#pragma unroll
    for (int step = 0; step < kPartSteps; ++step) {
      const int line = step * kStepLines;
      StepScores products[2];
      BeginProducts();
#pragma unroll
      for (int factor = kScore; factor <= kSlope; ++factor) {
        StartProduct<Half, kStepLines, false, Summed::kAlongRows>(
            products[factor], owned_[factor][0].words, part.Descriptor(factor, line));
        StartProduct<Half, kStepLines, true, Summed::kAlongRows>(
            products[factor], owned_[factor][1].words, part.Descriptor(factor, line, kTileDepth));
      }
      CommitProducts();
      // Two sums leave no registers for the bias while the products are in flight.
      if (kSums == 2) WaitForProducts();
      const LaneBias<Bias> bias(ring_.stage() + 2 * Part::kBytes + step * kBiasStepBytes +
                                RowWarp() * kBiasTileBytes + Lane() * kChunkBytes);
      if (kSums == 1) WaitForProducts();
      for (StepScores& product : products) Pin(product);
      if (step == 0) previous.Release();
      ForEach<4, 4>([&](int sum, int i) {
        float& score = products[kScore][sum][i];
        score = fmaf(score, common_.scale, Widen<Bias>(bias.words, 4 * sum + i));
      });

      Lefts lefts[kSums];
      Choose(plain, [&]<bool kPlain>() {
        if constexpr (kOwnsKeys) {
          DifferentiateColumns<kPlain>(products, part, line, lefts);
        } else if constexpr (kRefines) {
          DifferentiateLinesToRefine<kPlain>(products, part, step, lefts);
        } else {
          DifferentiateLines<kPlain>(products, part, step, lefts[0]);
        }
      });
      ForEach<2 * kSums, 4>([&](int i, int word) { Pin(lefts[i / 2][i % 2].words[word]); });

      for (StepScores& sum : sums) Pin(sum);
      BeginProducts();
      ForEach<kSums, 2>([&](int i, int depth) {
        StartProduct<Half, kHopperHeadSize, true, Summed::kDownColumns>(
            sums[i], lefts[i][depth].words,
            part.Descriptor(kOwnsKeys ? i : kScore, line + depth * kTileDepth));
      });
      CommitProducts();
      if (kSums == 2) WaitForProducts();
    }
  }

  __device__ static void Round(const StepScores& values, Lefts& lefts) {
    lefts[0] = ToLeft<Precision>(values[0], values[1]);
    lefts[1] = ToLeft<Precision>(values[2], values[3]);
  }

  // Where the lines are queries.
  template <bool kPlain>
  __device__ void DifferentiateLines(StepScores (&products)[2], const Part& part, int step,
                                     Lefts& lefts) const {
    uint32_t masks[4];
    LoadChunk(masks, part.pair_masks() + (step * kQuadSize + QuadMember()) * kChunkBytes);
    ForEach<4, 4>([&](int sum, int i) {
      float& slope = products[kSlope][sum][i];
      slope =
          stats_.template Weight<kPlain>(products[kScore][sum][i], i) * stats_.Centred(slope, i);
    });
    Round(products[kSlope], lefts);
    ForEach<2, 4>([&](int depth, int i) { lefts[depth].words[i] &= masks[2 * depth + i / 2]; });
  }

  // The same, with p and the sum of ds besides.
  template <bool kPlain>
  __device__ void DifferentiateLinesToRefine(StepScores (&products)[2], const Part& part, int step,
                                             Lefts (&lefts)[2]) {
    const uint32_t kept = part.LoadLaneKept(step);
    ForEach<4, 4>([&](int sum, int i) {
      float& weight = products[kScore][sum][i];
      float& slope = products[kSlope][sum][i];
      weight = stats_.template Weight<kPlain>(weight, i);
      if (!Part::IsKept(kept, sum, i)) weight = 0;
      slope = weight * stats_.Centred(slope, i);
      errors_[i / 2] += slope;
    });
    Round(products[kSlope], lefts[0]);
    Round(products[kScore], lefts[1]);
  }

  // Whether half of each query's stats will do. Reading them bounds the sweep for dk and dv.
  __device__ static bool HasPlainQueries(const Part& part) {
    bool plain = true;
#pragma unroll
    for (int query = 0; query < kPartLines; query += kWarpSize) {
      plain &= IsPlain(LoadStats(part.stats(), query + Lane()));
    }
    return __all_sync(kWholeWarp, plain);
  }

  // Where the columns are queries. A masked key's ds stays in its line of dk, which Store clears.
  template <bool kPlain>
  __device__ void DifferentiateColumns(StepScores (&products)[2], const Part& part, int line,
                                       Lefts (&lefts)[2]) const {
    ForEach<4, 2>([&](int sum, int column) {
      const int query = line + sum * kTileColumns + 2 * QuadMember() + column;
      const QueryStats stats =
          kPlain ? LoadPlainStats(part.stats(), query) : LoadStats(part.stats(), query);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float& weight = products[kScore][sum][2 * half + column];
        float& slope = products[kSlope][sum][2 * half + column];
        weight = Weight(kPlain || is_kept_[half] ? weight : kMaskedScore, stats);
        slope = weight * Centred(slope, stats);
      }
    });
    Round(products[kSlope], lefts[0]);
    Round(products[kScore], lefts[1]);
    ForEach<2, 4>([&](int depth, int i) {
      if (kPlain && !is_kept_[i % 2]) lefts[1][depth].words[i] = 0;
    });
  }

  __device__ void Store(const TaskRow& task, StepScores (&sums)[kSums]) const {
    if (!task.exists) return;
    const int head_size = common_.sizes.head_size;
    const int length = OwnedLength(common_);
    const Place place = {task.batch, task.row, task.head};
    const int64_t first = place.Number(common_.sizes) * length * head_size;
    const int first_line = task.first_query + RowWarp() * kTileRows;
    if constexpr (kRefines) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int query = first_line + half * 8 + Quad();
        RefineDelta(stats_[half], errors_[half], half, sums[0], sums[1],
                    query < length ? place.Stats(common_) + query : nullptr);
      }
    }
    ForEach<4, 4>([&](int column, int i) {
      float& sum = sums[kScore][column][i];
      sum = !kOwnsKeys || is_kept_[i / 2] ? sum * common_.scale : 0;
    });
    ForEach<kGradients, 4>([&](int factor, int column) {
      if (arguments_.gradients[factor] == nullptr) return;
      StoreSum<Half>(
          {static_cast<Half*>(arguments_.gradients[factor]) + first, head_size, length, head_size},
          first_line, column * kTileColumns, sums[factor][column]);
    });
  }

  const SweepArguments& arguments_;
  const Arguments& common_;
  StageRing ring_;
  const int warp_;
  Left owned_[2][kHopperHeadSize / kTileDepth];
  // Of the lane's two lines. Owned keys have the first, and owned queries the others.
  bool is_kept_[2];
  LineStats stats_;
  float errors_[2];
};

}  // namespace kernelwire::attention::triangle_backward
