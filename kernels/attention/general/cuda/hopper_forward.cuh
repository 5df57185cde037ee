// out = softmax(scale * q k^T) v, with wgmma.
//
// A block takes 128 of the queries that share one head of k, and keeps them in registers. The
// stages of its ring hold 128 keys and then their values, in turn. The two warpgroups take turns at
// the exponentials, so that each has the tensor cores meanwhile. Those bound it at D = 128, and the
// exponentials equally at D = 64. There a block has three warpgroups, so that two can be at the
// exponentials at once, and its 192 queries stay in shared memory for want of registers.

namespace kernelwire::attention::general {

template <Tiling kTiling>
__device__ void AttendOnHopper(const Arguments& arguments, const RingMaps& maps) {
  constexpr int kStepKeys = kTiling.step_rows;
  static_assert(kStepKeys == 2 * kBoxSide);
  constexpr int kGroups = kTiling.warps / kGroupWarps;
  constexpr bool kHoldsQueries = kGroups == 2;
  using Memory = Slabs<kTiling, kHoldsQueries ? 0 : kGroups>;
  using Softmax = OnlineSoftmax<Precision, 1, kStepKeys, kTileWidth>;
  const QueryBlock<kTiling> block(arguments);
  if (!block.exists()) return;
  const Range keys = OwnSplit<kStepKeys>(block.SeenKeys());
  if constexpr (!kHoldsQueries) {
    CopySlabs<kGroups, Memory::kBlock.threads()>(
        Memory::Kept(0), [&](int i) { return block.QueryAt(arguments.q, i); });
  }

  const auto produce = [&](typename Memory::StageRing ring) {
#pragma unroll 1
    for (int stage = 0; stage < 2 * CeilDiv(keys.size(), kStepKeys); ++stage) {
      const auto slab = [&](int offset) -> SlabSource {
        const int first = keys.begin + stage / 2 * kStepKeys + offset;
        return {maps.of[stage % 2], stage % 2 == 0 ? arguments.k : arguments.v,
                HeadRows::Of(block.keys(), block.key_head(), first)};
      };
      Fill(ring, maps, slab(0), slab(kBoxSide));
    }
  };

  const auto consume = [&](typename Memory::StageRing ring, TurnsOf<kGroups> turns) {
    RowLefts held;
    if constexpr (kHoldsQueries) LoadQueries(held, block, arguments.q);
    const SharedAddress kept = Memory::Kept(Warp() / kGroupWarps);
    const auto& queries = [&]() -> const auto& {
      if constexpr (kHoldsQueries) {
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
      ring.Release();
#pragma unroll 1
      for (int first = keys.begin;; first += kStepKeys) {
        turns.Take();
        typename Softmax::Scores slopes;
        scorer.Apply(arguments, first, 0, scores, slopes);
        if (!softmax.MayKeepBases(kStepKeys) ||
            !softmax.template WeighAtOldBases<true>(scores, weights)) {
          softmax.WeighAtNewBases(scores, kStepKeys, weights, output);
        }
        Pin(output[0]);
        turns.Pass();
        ring.Advance();
        ring.WaitUntilFilled();
        if (first + kStepKeys >= keys.end) break;

        // The next step's first product goes with this one's second, so that there is one wait.
        const typename Memory::StageRing values = ring;
        ring.Advance();
        ring.WaitUntilFilled();
        const auto start = [&] {
          StartRowProducts(scores, queries, ring.stage());
          StartWeightedRows(output, weights, values.stage());
        };
        Multiply(start, scores, output);
        values.Release();
        ring.Release();
      }
      Multiply([&] { StartWeightedRows(output, weights, ring.stage()); }, output);
    }
    StoreAttended(arguments, block, softmax, output);
  };
  Memory::Specialize(produce, consume);
}

}  // namespace kernelwire::attention::general
