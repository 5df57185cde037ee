// How rows move and multiply on Hopper, for 16-bit heads of up to 128 elements.
//
// Rows lie in shared memory in slabs of 64, and a slab is one or two boxes side by side. One warp
// fills a ring with the rows that pass, and two or four warpgroups each keep 64 rows of the other
// side.

namespace kernelwire::attention::general {

using Box = SharedTile<Precision, kBoxSide>;
using BoxDescriptor = TileDescriptor<Box::kRowBytes>;

inline constexpr int kBoxBytes = kBoxSide * Box::kRowBytes;
inline constexpr int kBoxSums = kBoxSide / kTileColumns;
inline constexpr int kSlabBoxes = kTileWidth / kBoxSide;
inline constexpr int kSlabBytes = kSlabBoxes * kBoxBytes;
inline constexpr int kSlabTermsBytes = kBoxSide * sizeof(QueryTerms);

// A lane's part of a warpgroup's rows: as left operands, and as sums.
using RowLefts = Left[kDepth / kTileDepth];
using RowSums = float[1][kSlabBoxes * kBoxSums][4];

// Waits for this thread's copies, so that wgmma can read them after a barrier.
__device__ inline void FinishCopies() {
  CommitCopies();
  WaitForCopies<0>();
  PublishWrites();
}

// A block's shared memory: `kKeptSlabs`, and then a ring whose stages have two slabs, and the terms
// of 64 queries if `kHasTerms`.
template <Tiling kTiling, int kKeptSlabs, bool kHasTerms = false>
struct Slabs {
  static constexpr HopperBlock kBlock = {kTiling.warps};
  static constexpr int kKeptBytes = kKeptSlabs * kSlabBytes;
  static constexpr int kStageBytes = 2 * kSlabBytes + (kHasTerms ? kSlabTermsBytes : 0);
  using StageRing = Ring<kStageBytes, BoxDescriptor::kAlignment, kHopperSharedBytes - kKeptBytes>;

  __device__ static SharedAddress Kept(int slab) {
    extern __shared__ __align__(BoxDescriptor::kAlignment) uint4 slabs[];
    return Uniform(ToSharedAddress(slabs)) + slab * kSlabBytes;
  }

  // Once the block's copies so far have arrived, one warp calls `produce(ring)`, and the
  // warpgroups `consume(ring, turns)`. The whole block must take part.
  template <typename Produce, typename Consume>
  __device__ static void Specialize(Produce produce, Consume consume) {
    StageRing ring(Kept(kKeptSlabs));
    if (threadIdx.x == 0) ring.Initialize(kWarpSize, kTiling.threads());
    FinishCopies();
    __syncthreads();
    const int warp = Warp();
    if (warp >= kTiling.warps) {
      GiveUpRegisters<kBlock.producer_registers()>();
      if (warp == kTiling.warps) produce(ring);
    } else {
      TakeRegisters<kBlock.consumer_registers()>();
      const int group = warp / kGroupWarps;
      consume(ring, Turns(1 + group, 1 + (group + 1) % (kTiling.warps / kGroupWarps)));
    }
  }
};

// This thread's part, of `kThreads`, in starting to copy rows to `kSlabs` slabs. `row_at(row)`
// gives each one's SourceRow.
template <int kSlabs, int kThreads, typename RowAt>
__device__ void CopySlabs(SharedAddress slabs, RowAt row_at) {
#pragma unroll 1
  for (int i = threadIdx.x % kThreads; i < kSlabs * kBoxSide * Box::kRowChunks; i += kThreads) {
    const int row = i / Box::kRowChunks;
    const int chunk = i % Box::kRowChunks;
    const SourceRow source = row_at(row);
    const SharedAddress target =
        slabs + row / kBoxSide * kSlabBytes + Box::Offset(row % kBoxSide, chunk);
#pragma unroll
    for (int box = 0; box < kSlabBoxes; ++box) {
      const int column = box * kBoxSide + chunk * Box::kChunkElements;
      CopyChunkAsync(target + box * kBoxBytes, source.data + column,
                     source.present && column < kHeadSize);
    }
  }
}

// The rows for a slab of a stage.
struct SlabSource {
  const CUtensorMap& map;
  const Strided& tensor;
  HeadRows rows;
};

// The producer's whole warp fills the ring's next stage. `terms` go with the rows of `second`,
// which end no later than those of `first`.
//
// The bulk copy engine would read past a sequence's length, where there may be NaN. So the lanes
// themselves copy a stage that has such rows, and zero those.
template <typename StageRing>
__device__ void Fill(StageRing& ring, const RingMaps& maps, const SlabSource& first,
                     const SlabSource& second, const QueryTerms* terms = nullptr) {
  const SharedAddress stage = ring.stage();
  const SharedAddress terms_target = stage + 2 * kSlabBytes;
  ring.WaitUntilEmptied();
  if (maps.exist && second.rows.present >= kBoxSide) {
    const auto copy = [&](SharedAddress slab, const SlabSource& source) {
      const unsigned row = source.rows.first;
      const unsigned head = source.tensor.head == 0 ? 0 : source.rows.head;
      const unsigned batch = source.tensor.batch == 0 ? 0 : source.rows.batch;
#pragma unroll
      for (unsigned box = 0; box < kSlabBoxes; ++box) {
        CopyBox(slab + box * kBoxBytes, source.map, {box * kBoxSide, row, head, batch, 0},
                ring.filled());
      }
    };
    if (IsElected()) {
      ring.filled().ArriveExpecting(2 * kSlabBytes + (terms ? kSlabTermsBytes : 0));
      copy(stage, first);
      copy(stage + kSlabBytes, second);
      if (terms) CopyBulk(terms_target, terms, kSlabTermsBytes, ring.filled());
    } else {
      ring.filled().Arrive();
    }
  } else {
    const auto copy = [&](SharedAddress slab, const SlabSource& source) {
      CopySlabs<1, kWarpSize>(slab, [&](int i) { return source.rows.At(source.tensor, i); });
    };
    copy(stage, first);
    copy(stage + kSlabBytes, second);
    for (int i = Lane(); terms && i < kBoxSide; i += kWarpSize) {
      CopyChunkAsync(terms_target + i * kChunkBytes, terms + i, i < second.rows.present);
    }
    FinishCopies();
    ring.filled().Arrive();
  }
  ring.Advance();
}

// Reads the warp's 16 rows of a tensor like q, straight from global memory.
template <Tiling kTiling>
__device__ void LoadQueries(RowLefts& lefts, const QueryBlock<kTiling>& block,
                            const Strided& tensor) {
  const int first = Warp() * kTileRows;
  const SourceRow rows[] = {block.QueryAt(tensor, first + RowOfLine(0, 0)),
                            block.QueryAt(tensor, first + RowOfLine(0, 1))};
  ForEach<kDepth / Box::kChunkElements, 2>([&](int chunk, int half) {
    const int column = chunk * Box::kChunkElements;
    const auto* const words = reinterpret_cast<const uint32_t*>(rows[half].data + column);
    lefts[chunk / 2].words[chunk % 2 * 2 + half] =
        rows[half].present && column < kHeadSize ? words[QuadMember()] : 0;
  });
}

// The operand that is a slab's 16 columns number `depth`.
__device__ inline uint64_t ColumnsOf(SharedAddress slab, int depth) {
  const int column = depth * kTileDepth;
  return BoxDescriptor(slab).At(column / kBoxSide * kBoxBytes +
                                column % kBoxSide * sizeof(Element));
}
__device__ inline const auto& ColumnsOf(const RowLefts& lefts, int depth) {
  return lefts[depth].words;
}

// Starts sums = left right^T, for `kSums` / 8 slabs of `right`. `left` is RowLefts or a slab.
template <int kSums, typename Rows>
__device__ void StartRowProducts(float (&sums)[1][kSums][4], const Rows& left,
                                 SharedAddress right) {
  // Slabs of one box make one run of rows.
  constexpr int kRunSums = kSlabBoxes == 1 ? kSums : kBoxSums;
  constexpr int kRunRows = kRunSums * kTileColumns;
  ForEach<kSums / kRunSums, kDepth / kTileDepth>([&](int run, int depth) {
    const uint64_t columns = ColumnsOf(right + run * kSlabBytes, depth);
    float(*const own)[4] = sums[0] + run * kRunSums;
    if (depth == 0) {
      StartProduct<Element, kRunRows, false, Summed::kAlongRows>(own, ColumnsOf(left, depth),
                                                                 columns);
    } else {
      StartProduct<Element, kRunRows, true, Summed::kAlongRows>(own, ColumnsOf(left, depth),
                                                                columns);
    }
  });
}

// Starts sums += weights rows, for `kSteps` / 4 slabs of `rows`.
template <int kSteps>
__device__ void StartWeightedRows(RowSums& sums, const Left (&weights)[1][kSteps],
                                  SharedAddress rows) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int row = step * kTileDepth;
    const int offset = row / kBoxSide * kSlabBytes + row % kBoxSide * Box::kRowBytes;
    StartProduct<Element, kTileWidth, true, Summed::kDownColumns>(
        sums[0], weights[0][step].words, BoxDescriptor(rows).At(offset, kBoxBytes));
  }
}

// Calls `start`, and waits for the products that it starts, which write `sums`.
template <typename Start, typename... Sums>
__device__ void Multiply(Start start, Sums&... sums) {
  BeginProducts();
  start();
  CommitProducts();
  WaitForProducts();
  (Pin(sums[0]), ...);
}

// The same, where the warpgroups start their products in turn. Left alone they share the tensor
// cores evenly, finish together, and then leave them idle together.
template <typename Start, typename... Sums>
__device__ void MultiplyInTurn(const Turns& turns, Start start, Sums&... sums) {
  turns.Take();
  BeginProducts();
  start();
  CommitProducts();
  turns.Pass();
  WaitForProducts();
  (Pin(sums[0]), ...);
}

}  // namespace kernelwire::attention::general
