// out = softmax(scale * q k^T) v, with wgmma.
//
// A block takes some of the queries that share one head of k, 64 for each warpgroup.
//
// At D = 128 the tensor cores bound it. Two warpgroups keep their queries in registers, and take
// turns at the exponentials, so that each has the tensor cores meanwhile. A step has 128 keys,
// which fill one stage of the ring, and their values the next.
//
// At D = 64 the exponentials take as long, and one warp cannot issue them fast enough. So four
// warpgroups take turns at the tensor cores. For want of registers their queries stay in shared
// memory and a step has 64 keys, which share a stage with their values.

namespace kernelwire::attention::general {

template <Tiling kTiling>
__device__ void AttendOnHopper(const Arguments& arguments, const RingMaps& maps) {
  constexpr int kStepKeys = kTiling.step_rows;
  constexpr int kStepSlabs = kStepKeys / kBoxSide;
  constexpr int kGroups = kTiling.warps / kGroupWarps;
  constexpr bool kIsWide = kStepSlabs == 2;
  using Memory = Slabs<kTiling, kIsWide ? 0 : kGroups>;
  using Softmax = OnlineSoftmax<Precision, 1, kStepKeys, kTileWidth>;
  const QueryBlock<kTiling> block(arguments);
  if (!block.exists()) return;
  const Range keys = OwnSplit<kStepKeys>(block.SeenKeys());
  if constexpr (!kIsWide) {
    CopySlabs<kGroups, Memory::kBlock.threads()>(
        Memory::Kept(0), [&](int i) { return block.QueryAt(arguments.q, i); });
  }

  const auto produce = [&](typename Memory::StageRing ring) {
    // Each step's slabs of keys, and then those of its values.
    const auto slab = [&](unsigned number) -> SlabSource {
      const unsigned tensor = number / kStepSlabs % 2;
      const int first =
          keys.begin + number / (2 * kStepSlabs) * kStepKeys + number % kStepSlabs * kBoxSide;
      return {maps.of[tensor], tensor == 0 ? arguments.k : arguments.v,
              HeadRows::Of(block.keys(), block.key_head(), first)};
    };
#pragma unroll 1
    for (int stage = 0; stage < kStepSlabs * CeilDiv(keys.size(), kStepKeys); ++stage) {
      Fill(ring, maps, slab(2 * stage), slab(2 * stage + 1));
    }
  };

  const auto consume = [&](typename Memory::StageRing ring, Turns turns) {
    RowLefts held;
    if constexpr (kIsWide) LoadQueries(held, block, arguments.q);
    const SharedAddress kept = Memory::Kept(Warp() / kGroupWarps);
    const auto& queries = [&]() -> const auto& {
      if constexpr (kIsWide) {
        return held;
      } else {
        return kept;
      }
    }();
    const auto scorer = block.MakeScorer();
    Softmax softmax;
    RowSums output = {};
    if (keys.size() > 0) {
      typename Softmax::Scores scores;
      typename Softmax::Weights weights;
      ring.WaitUntilFilled();
      Multiply([&] { StartRowProducts(scores, queries, ring.stage()); }, scores);
      constexpr int kValuesStart = kIsWide ? 0 : kSlabBytes;
#pragma unroll 1
      for (int first = keys.begin;; first += kStepKeys) {
        if constexpr (kIsWide) {
          ring.Release();
          turns.Take();
        }
        typename Softmax::Scores slopes;
        scorer.Apply(arguments, first, 0, scores, slopes);
        if (!softmax.MayKeepBases(kStepKeys) ||
            !softmax.template WeighAtOldBases<true>(scores, weights)) {
          softmax.WeighAtNewBases(scores, kStepKeys, weights, output);
        }
        Pin(output[0]);
        if constexpr (kIsWide) {
          turns.Pass();
          ring.Advance();
          ring.WaitUntilFilled();
        }
        if (first + kStepKeys >= keys.end) break;

        // The next step's first product goes with this one's second, so that there is one wait.
        const typename Memory::StageRing values = ring;
        ring.Advance();
        ring.WaitUntilFilled();
        const auto start = [&] {
          StartRowProducts(scores, queries, ring.stage());
          StartWeightedRows(output, weights, values.stage() + kValuesStart);
        };
        kIsWide ? Multiply(start, scores, output) : MultiplyInTurn(turns, start, scores, output);
        values.Release();
      }
      Multiply([&] { StartWeightedRows(output, weights, ring.stage() + kValuesStart); }, output);
    }
    StoreAttended(arguments, block, softmax, output);
  };
  Memory::Specialize(produce, consume);
}

}  // namespace kernelwire::attention::general
