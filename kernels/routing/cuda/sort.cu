// The first `kept` of each row in a stable sort, in one of three ways.
//
//   A short row, such as a token's experts: each element's thread counts those that come before it.
//   A row of one tile: a block sorts it with CUB's merge sort, unless a bound on the kept keys
//     leaves so few that they can be counted. Where few of a longer row are kept, each of its tiles
//     passes on that many, until they fit one tile.
//   Otherwise: CUB's radix sort of all rows together, by row and key.
//
// The first two are bound by shared memory, and the last by its passes over the pairs.
#include <algorithm>
#include <bit>
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_scan.cuh>

#include "kernels/routing/cuda.h"
#include "kernels/routing/sort_keys.h"
#include "kernels/runtime/cuda/pair_sort.h"
#include "kernels/runtime/workspace.h"

namespace kernelwire {
namespace {

using routing::SortKeys;

constexpr int kThreads = 256;
constexpr int kWarpThreads = 32;
constexpr int kNarrowThreads = kWarpThreads;
// Elements of a tile for each thread.
constexpr int kItems = 8;
constexpr int kTile = kThreads * kItems;
// Up to here, comparing all pairs takes fewer instructions than sorting the narrowest tile.
constexpr int kMostCounted = 96;
// A round then leaves at most a quarter.
constexpr int kMostPassedOn = kTile / 4;

__device__ int64_t ThreadNumber() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// Where a stable sort of `count` keys puts the one at `own`.
__device__ int CountBefore(const uint64_t* keys, int count, int own) {
  const uint64_t key = keys[own];
  int place = 0;
  for (int i = 0; i < count; ++i) place += keys[i] < key || (keys[i] == key && i < own);
  return place;
}

// A block has as many whole rows as it has threads for.
__global__ void __launch_bounds__(kThreads)
    CountEarlier(const __grid_constant__ SortKeys keys, int64_t rows, int length) {
  __shared__ uint64_t all[kThreads];
  const int own = threadIdx.x % length;
  const int64_t row = int64_t{blockIdx.x} * (kThreads / length) + threadIdx.x / length;
  const bool exists = threadIdx.x / length < kThreads / length && row < rows;
  all[threadIdx.x] = exists ? keys.Key(row, own) : 0;
  __syncthreads();
  if (exists) keys.Output(row, CountBefore(all + threadIdx.x - own, length, own), own);
}

// Indices in each row, of which those with equal keys are in order.
struct Candidates {
  __host__ __device__ int64_t tiles() const { return CeilDiv(length, kTile); }
  int64_t LengthAfterRound(int64_t kept) const {
    return (tiles() - 1) * kept + std::min(kept, length - (tiles() - 1) * kTile);
  }

  // Null stands for every index.
  int64_t* indices;
  int64_t length;
};

struct Less {
  __device__ bool operator()(uint64_t first, uint64_t second) const { return first < second; }
};

// A key that at least `kept` of the block's do not exceed, from each thread's least. Every warp
// finds one for its share of them. They are dealt out in turn, since a short tile ends in padding.
template <int kTileThreads>
__device__ uint64_t BoundOnKept(uint64_t least, int kept) {
  constexpr int kWarps = kTileThreads / kWarpThreads;
  __shared__ uint64_t all[kTileThreads];
  __shared__ uint64_t bounds[kWarps];
  all[threadIdx.x % kWarps * kWarpThreads + threadIdx.x / kWarps] = least;
  __syncthreads();
  const int lane = threadIdx.x % kWarpThreads;
  if (CountBefore(all + threadIdx.x - lane, kWarpThreads, lane) == (kept - 1) / kWarps) {
    bounds[threadIdx.x / kWarpThreads] = all[threadIdx.x];
  }
  __syncthreads();
  uint64_t bound = 0;
  for (const uint64_t each : bounds) bound = std::max(bound, each);
  return bound;
}

// Calls `emit(place in order, place in the tile)` for the first `kept` of a tile's `count` keys.
// False, and nothing is emitted, if the bound leaves more keys than there are threads.
template <int kTileThreads, typename Emit>
__device__ bool SelectFew(const uint64_t (&own)[kItems], int count, int kept, const Emit& emit) {
  using Scan = cub::BlockScan<int, kTileThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  __shared__ uint64_t left_keys[kTileThreads];
  __shared__ int left_places[kTileThreads];
  uint64_t least = own[0];
  for (const uint64_t key : own) least = std::min(least, key);
  const uint64_t bound = BoundOnKept<kTileThreads>(least, kept);
  const int first = threadIdx.x * kItems;
  const auto stays = [&](int i) { return own[i] <= bound && first + i < count; };
  int slot = 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) slot += stays(i);
  int left = 0;
  Scan(storage).ExclusiveSum(slot, slot, left);
  if (left > kTileThreads) return false;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (!stays(i)) continue;
    left_keys[slot] = own[i];
    left_places[slot++] = first + i;
  }
  __syncthreads();
  if (threadIdx.x >= left) return true;
  const int place = CountBefore(left_keys, left, threadIdx.x);
  if (place < kept) emit(place, left_places[threadIdx.x]);
  return true;
}

// Writes the result, unless `next` has indices.
template <int kTileThreads>
__global__ void __launch_bounds__(kTileThreads)
    SortTiles(const __grid_constant__ SortKeys keys, Candidates given, Candidates next, int kept) {
  using Sorter = cub::BlockMergeSort<uint64_t, kTileThreads, kItems, int>;
  __shared__ typename Sorter::TempStorage storage;
  const int64_t row = blockIdx.x / given.tiles();
  const int64_t tile = blockIdx.x % given.tiles();
  const int count = static_cast<int>(std::min<int64_t>(given.length - tile * kTile, kTile));
  const auto index_at = [&](int place) {
    const int64_t position = tile * kTile + place;
    return given.indices == nullptr ? position : given.indices[row * given.length + position];
  };
  const auto emit = [&](int place, int place_in_tile) {
    if (next.indices == nullptr) {
      keys.Output(row, place, index_at(place_in_tile));
    } else {
      next.indices[row * next.length + tile * kept + place] = index_at(place_in_tile);
    }
  };
  uint64_t own[kItems];
  int places[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    places[i] = threadIdx.x * kItems + i;
    own[i] = places[i] < count ? keys.Key(row, index_at(places[i])) : ~uint64_t{0};
  }
  if (kept * 2 * kItems <= count && SelectFew<kTileThreads>(own, count, kept, emit)) return;
  Sorter(storage).StableSort(own, places, Less());

  // Through shared memory, so that neighbours write neighbours.
  __syncthreads();
  int* const sorted = reinterpret_cast<int*>(&storage);
#pragma unroll
  for (int i = 0; i < kItems; ++i) sorted[threadIdx.x * kItems + i] = places[i];
  __syncthreads();
#pragma unroll 1
  for (int place = threadIdx.x; place < std::min(count, kept); place += kTileThreads) {
    emit(place, sorted[place]);
  }
}

// The row goes above the key, if there is room.
__global__ void ListPairs(const __grid_constant__ SortKeys keys, int64_t count, int64_t length,
                          uint64_t* pair_keys, uint64_t* positions) {
  const int64_t position = ThreadNumber();
  if (position >= count) return;
  const uint64_t row = position / length;
  pair_keys[position] =
      (keys.bits() < 64 ? row << keys.bits() : 0) | keys.Key(row, position - row * length);
  positions[position] = position;
}

__global__ void KeyByRow(int64_t count, int64_t length, uint64_t* pair_keys,
                         const uint64_t* positions) {
  const int64_t number = ThreadNumber();
  if (number < count) pair_keys[number] = positions[number] / length;
}

__global__ void OutputPairs(const __grid_constant__ SortKeys keys, int64_t count, int64_t length,
                            int64_t kept, const uint64_t* positions) {
  const int64_t number = ThreadNumber();
  if (number >= count) return;
  const int64_t row = number / kept;
  const int64_t place = number - row * kept;
  keys.Output(row, place, positions[row * length + place] - row * length);
}

bool UsesTiles(const SortProblem& problem) {
  return problem.length <= kTile || problem.kept <= kMostPassedOn;
}

// Calls `visit(given, next)` for each round, and returns the bytes that the candidates take.
template <typename Visitor>
int64_t ForRounds(const SortProblem& problem, void* workspace, const Visitor& visit) {
  WorkspaceCutter cutter(workspace);
  Candidates given{nullptr, problem.length};
  while (given.tiles() > 1) {
    const int64_t length = given.LengthAfterRound(problem.kept);
    const Candidates next{cutter.Take<int64_t>(problem.rows * length), length};
    visit(given, next);
    given = next;
  }
  visit(given, Candidates{});
  return cutter.bytes();
}

absl::Status SortByRadix(const SortProblem& problem, const SortKeys& keys, void* workspace,
                         cudaStream_t stream) {
  const int64_t count = problem.rows * problem.length;
  const int64_t blocks = CeilDiv(count, kThreads);
  const int row_bits = std::bit_width<uint64_t>(problem.rows - 1);
  PairSort sort(count, workspace);
  ListPairs<<<blocks, kThreads, 0, stream>>>(keys, count, problem.length, sort.keys(),
                                             sort.values());
  // Rows this long number under 2^32, so only 64-bit keys leave them no room.
  KW_RETURN_IF_ERROR(sort.Sort(std::min(keys.bits() + row_bits, 64), stream));
  if (keys.bits() + row_bits > 64) {
    KeyByRow<<<blocks, kThreads, 0, stream>>>(count, problem.length, sort.keys(), sort.values());
    KW_RETURN_IF_ERROR(sort.Sort(row_bits, stream));
  }
  const int64_t results = problem.rows * problem.kept;
  OutputPairs<<<CeilDiv(results, kThreads), kThreads, 0, stream>>>(keys, results, problem.length,
                                                                   problem.kept, sort.values());
  return absl::OkStatus();
}

struct SortPlan final : PlanOf<SortProblem> {
  int64_t WorkspaceBytes(const SortProblem& problem) const override {
    if (problem.rows == 0 || problem.kept == 0) return 0;
    return UsesTiles(problem) ? ForRounds(problem, nullptr, [](Candidates, Candidates) {})
                              : PairSort::WorkspaceBytes(problem.rows * problem.length);
  }

  absl::Status Run(const SortProblem& problem, const Launch& launch) const override {
    if (problem.rows == 0 || problem.kept == 0) return absl::OkStatus();
    const SortKeys keys(problem, launch);
    cudaStream_t stream = NativeStream(launch.stream);
    if (problem.length <= kMostCounted) {
      CountEarlier<<<CeilDiv(problem.rows, kThreads / problem.length), kThreads, 0, stream>>>(
          keys, problem.rows, problem.length);
    } else if (UsesTiles(problem)) {
      ForRounds(problem, launch.workspace, [&](Candidates given, Candidates next) {
        const bool narrow = given.length <= kNarrowThreads * kItems;
        const auto kernel = narrow ? SortTiles<kNarrowThreads> : SortTiles<kThreads>;
        kernel<<<problem.rows * given.tiles(), narrow ? kNarrowThreads : kThreads, 0, stream>>>(
            keys, given, next, problem.kept);
      });
    } else {
      KW_RETURN_IF_ERROR(SortByRadix(problem, keys, launch.workspace, stream));
    }
    return LaunchStatus("sorting rows");
  }
};

}  // namespace

PlanOr PlanSortOnCuda(const SortProblem& /*problem*/, const CudaContext& /*context*/) {
  for (const absl::Status& status :
       {Preload(CountEarlier), Preload(SortTiles<kNarrowThreads>), Preload(SortTiles<kThreads>),
        Preload(ListPairs), Preload(KeyByRow), Preload(OutputPairs)}) {
    KW_RETURN_IF_ERROR(status);
  }
  return std::make_unique<SortPlan>();
}

}  // namespace kernelwire
