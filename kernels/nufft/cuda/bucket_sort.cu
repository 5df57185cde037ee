// Sorts each segment's points by key in two counting passes, the high digit first.
//
// The high digit names a bucket of a few thousand points. Count and Scan give each bucket its range
// of the workspace, and Deal folds the points and writes them there. Finish has a block sort each
// bucket by the low digit, in shared memory.
//
// Memory bounds it, and above all Deal's scattered writes. So a record is one or two whole chunks,
// and a block orders its records by bucket before it writes them.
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
// A bucket should fit in shared memory.
constexpr int kUsualBucketPoints = 4096;
// A larger bucket is finished in pieces, each with its own run of the keys. A point's place in a
// piece has 16 bits.
constexpr int kMaxPiecePoints = 1 << 15;

constexpr int kThreads = 512;
// What a block deals.
constexpr int kTileBytes = 64 * kKiB;
// The least that a block counts.
constexpr int kCountedPoints = 4 * kThreads;
// It takes more, to spare atomics, while there are this many blocks.
constexpr int kMinCountingBlocks = 1024;
constexpr int kScanThreads = 1024;
constexpr int kDigitsPerThread = kDigits / kScanThreads;

// A folded point. Of its key it need keep only the lowest digit.
template <typename Real, int kDimensions>
struct alignas(sizeof(uint4)) Record {
  __device__ static Record Of(const Located<Real>& located, uint32_t source) {
    Record record = {.key = located.key, .source = source};
    for (int axis = 0; axis < kDimensions; ++axis) record.offsets[axis] = located.offsets[axis];
    return record;
  }
  __device__ uint32_t digit() const { return key; }
  __device__ Offset<Real> offset(int axis) const { return offsets[axis]; }

  Offset<Real> offsets[kDimensions];
  uint32_t key;
  uint32_t source;
};

// To fit one chunk, the digit takes the offsets' last bits. That moves a point by at most 2^-24 of
// a cell, which is as much as a float's rounding.
template <>
struct alignas(sizeof(uint4)) Record<float, kAxes> {
  static constexpr int kTakenBits = kDigitBits / kAxes;
  static constexpr uint32_t kTaken = (1 << kTakenBits) - 1;

  __device__ static Record Of(const Located<float>& located, uint32_t source) {
    Record record = {.source = source};
    for (int axis = 0; axis < kAxes; ++axis) {
      record.words[axis] =
          (located.offsets[axis].word & ~kTaken) | (located.key >> axis * kTakenBits & kTaken);
    }
    return record;
  }
  __device__ uint32_t digit() const {
    uint32_t digit = 0;
    for (int axis = 0; axis < kAxes; ++axis) digit |= (words[axis] & kTaken) << axis * kTakenBits;
    return digit;
  }
  __device__ Offset<float> offset(int axis) const {
    return {(words[axis] & ~kTaken) | (kTaken + 1) / 2};
  }

  uint32_t words[kAxes];
  uint32_t source;
};

struct Piece {
  uint32_t bucket;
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
      *piece++ = {first + i, begin + done, min(size - done, kMaxPiecePoints)};
    }
  }
}

// A block of `kBlockThreads` lists the numbers below `size` in `order`, by `digit_of(number)`. Each
// of the kDigits `counters`, which start at 0, ends as the end of its digit's run.
template <int kBlockThreads, typename DigitOf>
__device__ void OrderByDigit(uint32_t size, DigitOf digit_of, uint32_t* counters, uint16_t* order) {
  using Scan = cub::BlockScan<uint32_t, kBlockThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan;
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < size; i += kBlockThreads) atomicAdd(&counters[digit_of(i)], 1);
  __syncthreads();
  auto& own = reinterpret_cast<uint32_t(*)[kDigits / kBlockThreads]>(counters)[threadIdx.x];
  Scan(scan).ExclusiveSum(own, own);
  __syncthreads();
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < size; i += kBlockThreads) {
    order[atomicAdd(&counters[digit_of(i)], 1)] = i;
  }
  __syncthreads();
}

template <typename Folded>
struct DealMemory {
  static constexpr int kPoints = kTileBytes / sizeof(Folded);

  Folded records[kPoints];
  uint32_t counters[kDigits];
  uint16_t buckets[kPoints];
  uint16_t order[kPoints];
};

// A block for each `most` points, which fit its memory.
template <typename Real, int kDimensions>
__global__ void __launch_bounds__(kThreads)
    DealKernel(const __grid_constant__ Binning binning, Buckets buckets, Coordinates points,
               uint32_t most, FaultFlag* fault) {
  using Folded = Record<Real, kDimensions>;
  constexpr int kChunks = sizeof(Folded) / sizeof(uint4);
  extern __shared__ uint4 shared[];
  auto& tile = *reinterpret_cast<DealMemory<Folded>*>(shared);
  __builtin_assume(binning.dimensions == kDimensions);
  const Share share(buckets.segments, most);
  for (int i = threadIdx.x; i < share.size; i += kThreads) {
    const Located<Real> located = Locate<Real>(binning, points, share.begin + i, fault);
    tile.records[i] = Folded::Of(located, share.source + i);
    tile.buckets[i] = located.key >> buckets.low_bits;
  }
  Clear(tile.counters, kDigits);
  OrderByDigit<kThreads>(
      share.size, [&](uint32_t i) { return tile.buckets[i]; }, tile.counters, tile.order);

  // From a place in `order` to one in the workspace.
  uint32_t shifts[kDigits / kThreads];
  uint32_t* const next = buckets.CountersOf(share.segment);
#pragma unroll
  for (int i = 0; i < kDigits / kThreads; ++i) {
    const int bucket = i * kThreads + threadIdx.x;
    const uint32_t begin = bucket == 0 ? 0 : tile.counters[bucket - 1];
    const uint32_t size = tile.counters[bucket] - begin;
    shifts[i] = (size == 0 ? 0 : atomicAdd(&next[bucket], size)) - begin;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kDigits / kThreads; ++i)
    tile.counters[i * kThreads + threadIdx.x] = shifts[i];
  __syncthreads();
  for (uint32_t chunk = threadIdx.x; chunk < share.size * kChunks; chunk += kThreads) {
    const int i = tile.order[chunk / kChunks];
    const int64_t place = tile.counters[tile.buckets[i]] + chunk / kChunks;
    static_cast<uint4*>(buckets.records)[place * kChunks + chunk % kChunks] =
        reinterpret_cast<const uint4*>(tile.records + i)[chunk % kChunks];
  }
}

// A block for each piece. It copies the records to its `shared_bytes` if they fit beside their
// order, and otherwise finds them again in the L2 cache.
template <typename Real, int kDimensions>
__global__ void __launch_bounds__(kScanThreads, 2)
    FinishKernel(Buckets buckets, SortedPoints<Real> sorted, uint32_t shared_bytes) {
  using Folded = Record<Real, kDimensions>;
  __shared__ uint32_t counters[kDigits];
  extern __shared__ uint4 shared[];
  const auto [bucket, begin, size] = buckets.pieces[blockIdx.x];
  if (size == 0) return;
  const Folded* records = static_cast<const Folded*>(buckets.records) + begin;
  auto* order = reinterpret_cast<uint16_t*>(shared);
  if (size * (sizeof(Folded) + sizeof(*order)) <= shared_bytes) {
    const uint32_t chunks = size * sizeof(Folded) / sizeof(uint4);
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < chunks; i += kScanThreads) {
      shared[i] = __ldg(reinterpret_cast<const uint4*>(records) + i);
    }
    records = reinterpret_cast<const Folded*>(shared);
    order = reinterpret_cast<uint16_t*>(shared + chunks);
  }
  const uint32_t low_digit = (1U << buckets.low_bits) - 1;
  Clear(counters, kDigits);
  OrderByDigit<kScanThreads>(
      size, [&](uint32_t i) { return records[i].digit() & low_digit; }, counters, order);
#pragma unroll 2
  for (uint32_t i = threadIdx.x; i < size; i += kScanThreads) {
    const Folded record = records[order[i]];
    Located<Real> located = {.key = bucket << buckets.low_bits | (record.digit() & low_digit)};
    for (int axis = 0; axis < kDimensions; ++axis) located.offsets[axis] = record.offset(axis);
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
            sizeof(DealMemory<Folded>)};
  }
  static Passes For(int dimensions) {
    return std::array{Of<1>(), Of<2>(), Of<3>()}[dimensions - 1];
  }

  decltype(&DealKernel<Real, 1>) deal;
  decltype(&FinishKernel<Real, 1>) finish;
  int record_bytes;
  int deal_bytes;
};

// What Finish may have beside its counters and its scan.
absl::StatusOr<int> MostFinishBytes() {
  int bytes = 0;
  KW_RETURN_IF_CUDA_ERROR(
      cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0));
  return bytes - kDigits * sizeof(uint32_t) - kKiB;
}

// Room for any piece's order, and where possible for the records of a bucket a little above the
// mean.
int FinishBytes(const Buckets& buckets, int record_bytes, int most_bytes) {
  const int64_t points = buckets.segments.size;
  const int64_t order_bytes = std::min<int64_t>(points, kMaxPiecePoints) * sizeof(uint16_t);
  const int64_t whole_bytes = points / buckets.count * 9 / 8 * (record_bytes + sizeof(uint16_t));
  return whole_bytes <= most_bytes ? std::max(order_bytes, whole_bytes) : order_bytes;
}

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
  KW_ASSIGN_OR_RETURN(const int finish_bytes, MostFinishBytes());
  for (int dimensions = 1; dimensions <= kAxes; ++dimensions) {
    const auto passes = Passes<Real>::For(dimensions);
    KW_RETURN_IF_ERROR(AllowSharedBytes(passes.deal, passes.deal_bytes));
    KW_RETURN_IF_ERROR(AllowSharedBytes(passes.finish, finish_bytes));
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
  const uint32_t counted =
      std::max(Share::Blocks(segments, kCountedPoints) / kMinCountingBlocks, 1U) * kCountedPoints;
  const uint32_t dealt = std::min<uint32_t>(counted, kTileBytes / passes.record_bytes);
  KW_ASSIGN_OR_RETURN(const int most_bytes, MostFinishBytes());
  const int finish_bytes = FinishBytes(buckets, passes.record_bytes, most_bytes);

  KW_RETURN_IF_ERROR(launch.stream.Fill(launch.workspace, 0, buckets.cleared_bytes));
  CountKernel<Real><<<Share::Blocks(segments, counted), kThreads, 0, stream>>>(
      binning, buckets, points, counted, launch.fault);
  ScanKernel<<<segments.count, kScanThreads, 0, stream>>>(buckets);
  passes.deal<<<Share::Blocks(segments, dealt), kThreads, passes.deal_bytes, stream>>>(
      binning, buckets, points, dealt, launch.fault);
  passes.finish<<<segments.count * buckets.most_pieces, kScanThreads, finish_bytes, stream>>>(
      buckets, {problem, launch.prepared}, finish_bytes);
  return LaunchStatus("sorting points");
}

template struct BucketSort<float>;
template struct BucketSort<double>;

}  // namespace kernelwire::nufft
