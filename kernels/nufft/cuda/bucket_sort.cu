// Sorts each segment's points by key in two counting passes, the high digit first.
//
// The high digit names a bucket of a few thousand points. Count and Scan give each bucket its range
// of the workspace, and Deal folds the points and writes them there. Finish has a block sort each
// bucket by the low digit, in shared memory.
//
// Memory bounds it. A point makes one scattered write and one scattered read, each of a single
// record, and both stay within the L2 cache.
#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "kernels/nufft/cuda/bucket_sort.h"
#include "kernels/nufft/cuda/segments.h"
#include "kernels/runtime/cuda/context.h"
#include "kernels/runtime/workspace.h"

namespace kernelwire::nufft {
namespace {

constexpr int kDigitBits = 12;
constexpr int kDigits = 1 << kDigitBits;
// The buckets that the card's blocks finish at once must fit the L2 cache.
constexpr int kUsualBucketPoints = 4096;
// A larger bucket is finished in pieces, each with its own run of the keys. A point's place in a
// piece has 16 bits.
constexpr int kMaxPiecePoints = 1 << 15;

constexpr int kThreads = 512;
// What a block deals.
constexpr int kTilePoints = 4 * kThreads;
// A block that counts takes several tiles, to spare atomics, while there are this many blocks.
constexpr int kMinCountingBlocks = 1024;
constexpr int kScanThreads = 1024;
constexpr int kDigitsPerThread = kDigits / kScanThreads;

// A folded point, which moves in the widest units that its size allows.
template <typename Real, int kDimensions>
struct alignas(kDimensions * sizeof(Real) % 16 == 8 || kDimensions == 1 ? 16 : 8) Record {
  Offset<Real> offsets[kDimensions];
  uint32_t key;
  uint32_t source;
};

struct Piece {
  uint32_t begin;
  uint32_t size;
};

struct Buckets {
  Buckets(const NufftProblem& problem, const Binning& binning, int record_bytes, void* workspace)
      : segments(problem, binning) {
    const int64_t wanted = std::clamp<int64_t>(segments.size / kUsualBucketPoints, 1, kDigits);
    const auto buckets = [&] { return CeilDiv(binning.keys(), int64_t{1} << low_bits); };
    while (low_bits < kDigitBits && buckets() > wanted) ++low_bits;
    count = buckets();
    most_pieces = count + segments.size / kMaxPiecePoints;
    WorkspaceCutter cutter(workspace);
    counters = cutter.Take<uint32_t>(segments.count * count);
    pieces = cutter.Take<Piece>(segments.count * most_pieces);
    cleared_bytes = cutter.bytes();
    records = cutter.Take<char>(problem.sets * problem.points * record_bytes);
    bytes = cutter.bytes();
  }

  __device__ uint32_t* CountersOf(uint32_t segment) const {
    return counters + int64_t{segment} * count;
  }

  Segments segments;
  int low_bits = 0;
  // For each segment.
  uint32_t count;
  uint32_t most_pieces;
  // A bucket's size, and after Scan its next free record.
  uint32_t* counters;
  // Those that a segment does not need stay empty.
  Piece* pieces;
  void* records;
  int64_t cleared_bytes;
  int64_t bytes;
};

// The points of a block, where each takes up to `most` of one segment's.
struct Share {
  __device__ Share(const Segments& segments, uint32_t most) {
    const uint32_t shares = CeilDiv(segments.size, most);
    const uint32_t before = blockIdx.x % shares * most;
    segment = blockIdx.x / shares;
    begin = segments.Begin(segment) + before;
    source = segments.Source(segment) + before;
    size = std::min(most, std::max(segments.SizeOf(segment), before) - before);
  }

  static unsigned Blocks(const Segments& segments, uint32_t most) {
    return segments.count * CeilDiv(segments.size, most);
  }

  uint32_t segment;
  uint32_t begin;
  uint32_t source;
  int size;
};

__device__ void Clear(uint32_t* counters, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) counters[i] = 0;
  __syncthreads();
}

template <typename Real>
__global__ void __launch_bounds__(kThreads)
    CountKernel(const __grid_constant__ Binning binning, Buckets buckets, Coordinates points,
                uint32_t most, FaultFlag* fault) {
  __shared__ uint32_t sizes[kDigits];
  const Share share(buckets.segments, most);
  Clear(sizes, buckets.count);
  for (int i = threadIdx.x; i < share.size; i += kThreads) {
    const uint32_t key = Locate<Real>(binning, points, share.begin + i, fault).key;
    atomicAdd(&sizes[key >> buckets.low_bits], 1);
  }
  __syncthreads();
  uint32_t* const totals = buckets.CountersOf(share.segment);
  for (uint32_t i = threadIdx.x; i < buckets.count; i += kThreads) {
    if (sizes[i] != 0) atomicAdd(&totals[i], sizes[i]);
  }
}

// A block for each segment.
__global__ void __launch_bounds__(kScanThreads) ScanKernel(Buckets buckets) {
  using Scan = cub::BlockScan<uint64_t, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage shared;
  uint32_t* const counters = buckets.CountersOf(blockIdx.x);
  const uint32_t first = threadIdx.x * kDigitsPerThread;
  // Pieces above points, so that one scan counts both.
  uint64_t sizes[kDigitsPerThread];
  uint64_t starts[kDigitsPerThread];
  for (int i = 0; i < kDigitsPerThread; ++i) {
    const uint64_t size = first + i < buckets.count ? counters[first + i] : 0;
    sizes[i] = CeilDiv(size, kMaxPiecePoints) << 32 | size;
  }
  Scan(shared).ExclusiveSum(sizes, starts);
  for (int i = 0; i < kDigitsPerThread && first + i < buckets.count; ++i) {
    const uint32_t begin = buckets.segments.Begin(blockIdx.x) + static_cast<uint32_t>(starts[i]);
    const auto size = static_cast<uint32_t>(sizes[i]);
    counters[first + i] = begin;
    Piece* piece = buckets.pieces + int64_t{blockIdx.x} * buckets.most_pieces + (starts[i] >> 32);
    for (uint32_t done = 0; done < size; done += kMaxPiecePoints) {
      *piece++ = {begin + done, min(size - done, kMaxPiecePoints)};
    }
  }
}

template <typename Folded>
struct DealMemory {
  Folded records[kTilePoints];
  // Each one's place among the tile's points in its bucket.
  uint16_t ranks[kTilePoints];
  // Each bucket's points in the tile, and then where the first goes. Only those in use exist.
  uint32_t counters[kDigits];
};

template <typename Real, int kDimensions>
__global__ void __launch_bounds__(kThreads)
    DealKernel(const __grid_constant__ Binning binning, Buckets buckets, Coordinates points,
               FaultFlag* fault) {
  using Folded = Record<Real, kDimensions>;
  using Unit = std::conditional_t<alignof(Folded) == sizeof(uint4), uint4, uint2>;
  constexpr int kUnits = sizeof(Folded) / sizeof(Unit);
  extern __shared__ uint4 shared[];
  auto& [records, ranks, counters] = *reinterpret_cast<DealMemory<Folded>*>(shared);
  __builtin_assume(binning.dimensions == kDimensions);
  const Share share(buckets.segments, kTilePoints);
  Clear(counters, buckets.count);
  for (int i = threadIdx.x; i < share.size; i += kThreads) {
    const Located<Real> located = Locate<Real>(binning, points, share.begin + i, fault);
    Folded record = {.key = located.key, .source = share.source + i};
    for (int axis = 0; axis < kDimensions; ++axis) record.offsets[axis] = located.offsets[axis];
    records[i] = record;
    ranks[i] = atomicAdd(&counters[located.key >> buckets.low_bits], 1);
  }
  __syncthreads();
  uint32_t* const next = buckets.CountersOf(share.segment);
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < buckets.count; i += kThreads) {
    if (counters[i] != 0) counters[i] = atomicAdd(&next[i], counters[i]);
  }
  __syncthreads();
  // Neighbouring lanes write one record, so that it is one request.
  for (int unit = threadIdx.x; unit < share.size * kUnits; unit += kThreads) {
    const int i = unit / kUnits;
    const int64_t place = counters[records[i].key >> buckets.low_bits] + ranks[i];
    static_cast<Unit*>(buckets.records)[place * kUnits + unit % kUnits] =
        reinterpret_cast<const Unit*>(records)[unit];
  }
}

// A block for each piece.
template <typename Real, int kDimensions>
__global__ void __launch_bounds__(kScanThreads, 2)
    FinishKernel(Buckets buckets, SortedPoints<Real> sorted) {
  using Folded = Record<Real, kDimensions>;
  using Scan = cub::BlockScan<uint32_t, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ uint32_t counters[kDigits];
  extern __shared__ uint4 shared[];
  auto* const order = reinterpret_cast<uint16_t*>(shared);
  const auto [begin, size] = buckets.pieces[blockIdx.x];
  if (size == 0) return;
  const Folded* const records = static_cast<const Folded*>(buckets.records) + begin;
  const uint32_t low_digit = (1U << buckets.low_bits) - 1;
  Clear(counters, kDigits);
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < size; i += kScanThreads) {
    atomicAdd(&counters[__ldg(&records[i].key) & low_digit], 1);
  }
  __syncthreads();
  auto& own = reinterpret_cast<uint32_t(*)[kDigitsPerThread]>(counters)[threadIdx.x];
  Scan(scan).ExclusiveSum(own, own);
  __syncthreads();
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < size; i += kScanThreads) {
    order[atomicAdd(&counters[__ldg(&records[i].key) & low_digit], 1)] = i;
  }
  __syncthreads();
#pragma unroll 2
  for (uint32_t i = threadIdx.x; i < size; i += kScanThreads) {
    const Folded record = records[order[i]];
    Located<Real> located = {.key = record.key};
    for (int axis = 0; axis < kDimensions; ++axis) located.offsets[axis] = record.offsets[axis];
    sorted.sources[begin + i] = record.source;
    sorted.Store(begin + i, kDimensions, located);
  }
}

// What depends on the number of dimensions.
template <typename Real>
struct Passes {
  template <int kDimensions>
  static Passes Of() {
    using Folded = Record<Real, kDimensions>;
    return {DealKernel<Real, kDimensions>, FinishKernel<Real, kDimensions>, sizeof(Folded),
            offsetof(DealMemory<Folded>, counters)};
  }
  static Passes For(int dimensions) {
    return std::array{Of<1>(), Of<2>(), Of<3>()}[dimensions - 1];
  }

  int DealBytes(int buckets) const { return tile_bytes + buckets * sizeof(uint32_t); }
  static int FinishBytes(uint32_t points) {
    return std::min<uint32_t>(points, kMaxPiecePoints) * sizeof(uint16_t);
  }

  decltype(&DealKernel<Real, 1>) deal;
  decltype(&FinishKernel<Real, 1>) finish;
  int record_bytes;
  int tile_bytes;
};

template <typename Kernel>
absl::Status AllowSharedBytes(Kernel* kernel, int bytes) {
  return CudaStatus(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
      "loading a kernel");
}

}  // namespace

bool SuitsBuckets(const NufftProblem& problem, const Binning& binning) {
  return binning.keys() <= kDigits * kDigits &&
         Segments(problem, binning).size <= kDigits * kMaxPiecePoints / 2;
}

template <typename Real>
absl::Status BucketSort<Real>::Load() {
  for (int dimensions = 1; dimensions <= kAxes; ++dimensions) {
    const auto passes = Passes<Real>::For(dimensions);
    KW_RETURN_IF_ERROR(AllowSharedBytes(passes.deal, passes.DealBytes(kDigits)));
    KW_RETURN_IF_ERROR(AllowSharedBytes(passes.finish, passes.FinishBytes(kMaxPiecePoints)));
  }
  KW_RETURN_IF_ERROR(Preload(CountKernel<Real>));
  return Preload(ScanKernel);
}

template <typename Real>
int64_t BucketSort<Real>::WorkspaceBytes(const NufftProblem& problem, const Binning& binning) {
  const int record_bytes = Passes<Real>::For(problem.dimensions).record_bytes;
  return Buckets(problem, binning, record_bytes, nullptr).bytes;
}

template <typename Real>
absl::Status BucketSort<Real>::Run(const NufftProblem& problem, const Binning& binning,
                                   const Launch& launch) {
  const auto passes = Passes<Real>::For(problem.dimensions);
  const Buckets buckets(problem, binning, passes.record_bytes, launch.workspace);
  const Segments& segments = buckets.segments;
  const Coordinates points(problem, launch.input(0));
  cudaStream_t stream = NativeStream(launch.stream);
  const unsigned tiles = Share::Blocks(segments, kTilePoints);
  const uint32_t counted = std::max(tiles / kMinCountingBlocks, 1U) * kTilePoints;

  KW_RETURN_IF_ERROR(launch.stream.Fill(launch.workspace, 0, buckets.cleared_bytes));
  CountKernel<Real><<<Share::Blocks(segments, counted), kThreads, 0, stream>>>(
      binning, buckets, points, counted, launch.fault);
  ScanKernel<<<segments.count, kScanThreads, 0, stream>>>(buckets);
  passes.deal<<<tiles, kThreads, passes.DealBytes(buckets.count), stream>>>(binning, buckets,
                                                                            points, launch.fault);
  passes.finish<<<segments.count * buckets.most_pieces, kScanThreads,
                  passes.FinishBytes(segments.size), stream>>>(buckets, {problem, launch.prepared});
  return LaunchStatus("sorting points");
}

template struct BucketSort<float>;
template struct BucketSort<double>;

}  // namespace kernelwire::nufft
