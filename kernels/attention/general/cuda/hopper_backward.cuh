// The two kernels of backward.cuh, with wgmma.
//
// A block keeps 128 rows, and 64 of the other side pass at a time. The two warpgroups take turns at
// the tensor cores, which bound both kernels. The sums of dk and dv leave no registers for k and v,
// which therefore stay in shared memory.

namespace kernelwire::attention::general {

using SlabScores = float[1][kBoxSums][4];
using SlabLefts = Left[1][kBoxSide / kTileDepth];

// Keeps the work that makes them out of the turn that follows.
__device__ inline void PinLefts(SlabLefts& lefts) {
  ForEach<kBoxSide / kTileDepth, 4>([&](int step, int i) { Pin(lefts[0][step].words[i]); });
}

template <Tiling kTiling>
__device__ void DifferentiateQueriesOnHopper(const Arguments& arguments, const RingMaps& maps) {
  static_assert(kTiling.step_rows == kBoxSide);
  using Memory = Slabs<kTiling, 2>;
  const QueryBlock<kTiling> block(arguments);
  if (!block.exists()) return;
  const Range keys = block.SeenKeys();
  CopySlabs<2, Memory::kBlock.threads()>(
      Memory::Kept(0), [&](int i) { return block.QueryAt(arguments.backward.out, i); });

  const auto produce = [&](typename Memory::StageRing ring) {
#pragma unroll 1
    for (int first = keys.begin; first < keys.end; first += kBoxSide) {
      const HeadRows rows = HeadRows::Of(block.keys(), block.key_head(), first);
      Fill(ring, maps, {maps.of[0], arguments.k, rows}, {maps.of[1], arguments.v, rows});
    }
  };

  const auto consume = [&](typename Memory::StageRing ring, Turns turns) {
    RowLefts queries;
    RowLefts dout;
    LoadQueries(queries, block, arguments.q);
    LoadQueries(dout, block, arguments.backward.dout);
    const int warp = Warp();
    const SharedAddress out = Memory::Kept(warp / kGroupWarps);
    SlabScores gradients;
    Multiply([&] { StartRowProducts(gradients, dout, out); }, gradients);
    QueryTerms terms[1][2] = {};
    SetTerms(arguments, block, terms, [&](int /*tile*/, int half, int i) {
      // Not by index, which would put the sums in local memory.
      const auto pick = [](int second, float if_first, float if_second) {
        return second ? if_second : if_first;
      };
      const auto of_warp = [&](int other) { return gradients[0][2 * other + half][i]; };
      return pick(warp & 2, pick(warp & 1, of_warp(0), of_warp(1)),
                  pick(warp & 1, of_warp(2), of_warp(3)));
    });
    StoreTerms(arguments, block, terms);

    const auto scorer = block.MakeScorer();
    RowSums dq = {};
    if (keys.size() > 0) {
      SlabScores scores;
      SlabLefts lefts;
      const auto start_scores = [&] {
        StartRowProducts(scores, queries, ring.stage());
        StartRowProducts(gradients, dout, ring.stage() + kSlabBytes);
      };
      ring.WaitUntilFilled();
      Multiply(start_scores, scores, gradients);
#pragma unroll 1
      for (int first = keys.begin;; first += kBoxSide) {
        SlabScores slopes;
        scorer.Apply(arguments, first, 0, scores, slopes);
        DifferentiateLines(scores, terms, gradients);
        ToLefts(gradients, lefts);
        PinLefts(lefts);
        Pin(dq[0]);
        if (first + kBoxSide >= keys.end) break;

        // The next step's first two products go with this one's third, so that there is one wait.
        const typename Memory::StageRing previous = ring;
        ring.Advance();
        ring.WaitUntilFilled();
        const auto start = [&] {
          start_scores();
          StartWeightedRows(dq, lefts, previous.stage());
        };
        MultiplyInTurn(turns, start, scores, gradients, dq);
        previous.Release();
      }
      Multiply([&] { StartWeightedRows(dq, lefts, ring.stage()); }, dq);
    }
    StoreQueryGradients(arguments, block, dq);
  };
  Memory::Specialize(produce, consume);
}

template <Tiling kTiling>
__device__ void DifferentiateKeysOnHopper(const Arguments& arguments, const RingMaps& maps) {
  static_assert(kTiling.step_rows == kBoxSide);
  using Memory = Slabs<kTiling, 4, true>;
  const KeyBlock<kTiling> block(arguments);
  if (!block.exists()) return;
  CopySlabs<2, Memory::kBlock.threads()>(Memory::Kept(0),
                                         [&](int i) { return block.KeyAt(arguments.k, i); });
  CopySlabs<2, Memory::kBlock.threads()>(Memory::Kept(2),
                                         [&](int i) { return block.KeyAt(arguments.v, i); });

  const auto produce = [&](typename Memory::StageRing ring) {
#pragma unroll 1
    for (int step = 0; step < block.steps(); ++step) {
      const HeadRows rows = block.QueriesOf(step);
      Fill(ring, maps, {maps.of[0], arguments.q, rows}, {maps.of[1], arguments.backward.dout, rows},
           block.TermsOf(step));
    }
  };

  const auto consume = [&](typename Memory::StageRing ring, Turns turns) {
    const SharedAddress keys = Memory::Kept(Warp() / kGroupWarps);
    const SharedAddress values = keys + 2 * kSlabBytes;
    const auto scorer = block.MakeScorer();
    RowSums dk = {};
    RowSums dv = {};
#pragma unroll 1
    for (int step = 0; step < block.steps(); ++step, ring.Advance()) {
      const SharedAddress queries = ring.stage();
      const SharedAddress dout = queries + kSlabBytes;
      const int first = block.FirstOf(step).query;
      SlabScores scores;
      SlabScores gradients;
      const auto start_scores = [&] {
        StartRowProducts(scores, keys, queries);
        StartRowProducts(gradients, values, dout);
      };
      ring.WaitUntilFilled();
      MultiplyInTurn(turns, start_scores, scores, gradients);

      SlabScores slopes;
      SlabLefts weights;
      SlabLefts gradient_lefts;
      scorer.Apply(arguments, first, 0, scores, slopes);
      DifferentiateColumns(scores, slopes, dout + kSlabBytes, gradients);
      ToLefts(scores, weights);
      ToLefts(gradients, gradient_lefts);
      PinLefts(weights);
      PinLefts(gradient_lefts);
      Pin(dk[0]);
      Pin(dv[0]);

      const auto start_sums = [&] {
        StartWeightedRows(dv, weights, dout);
        StartWeightedRows(dk, gradient_lefts, queries);
      };
      MultiplyInTurn(turns, start_sums, dk, dv);
      ring.Release();
    }
    block.Store(arguments.backward.dk, dk, arguments.scale);
    block.Store(arguments.backward.dv, dv, 1);
  };
  Memory::Specialize(produce, consume);
}

}  // namespace kernelwire::attention::general
