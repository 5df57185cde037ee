// Chooses how the points are sorted, and sorts those with too many keys or points for buckets: fold
// each to find its key, sort the points' numbers with CUB's radix sort, and fold the points again
// in that order. The last pass's random reads take half the time.
#include <algorithm>
#include <bit>
#include <cstddef>
#include <cub/device/device_radix_sort.cuh>

#include "kernels/nufft/cuda/bucket_sort.h"
#include "kernels/nufft/cuda/segments.h"
#include "kernels/nufft/cuda/sort.h"
#include "kernels/runtime/cuda/context.h"
#include "kernels/runtime/pool.h"

namespace kernelwire::nufft {
namespace {

constexpr int kThreads = 256;

// What the points are sorted by: their segment, counted through all sets, above their key.
struct Order {
  Order(const NufftProblem& problem, const Binning& binning) : segments(problem, binning) {
    const int segment_bits = std::bit_width<uint64_t>(segments.count - 1);
    key_bits = std::bit_width<uint64_t>(binning.keys() - 1);
    // Where the two do not fit one word, neighbouring keys are left mixed.
    dropped_bits = std::max(segment_bits + key_bits - 32, 0);
    bits = segment_bits + key_bits - dropped_bits;
  }

  // `point` counts through all sets.
  __device__ uint32_t Of(uint32_t point, uint32_t key) const {
    return (uint64_t{segments.Of(point)} << key_bits | key) >> dropped_bits;
  }

  Segments segments;
  int key_bits;
  int dropped_bits;
  int bits;
};

// Workspace: the ranks and the sources in the caller's order, and then CUB's own area.
class RadixSort {
 public:
  RadixSort(const NufftProblem& problem, const Order& order)
      : count_(problem.sets * problem.points),
        bits_(order.bits),
        array_bytes_(RoundUp(count_ * sizeof(uint32_t), kAllocationAlignment)) {
    // Whatever makes this fail makes the sort itself fail, which is reported.
    static_cast<void>(Call(nullptr, nullptr, nullptr, nullptr, nullptr, nullptr));
  }

  int64_t workspace_bytes() const { return 2 * array_bytes_ + cub_bytes_; }
  uint32_t* Array(void* workspace, int number) const {
    return static_cast<uint32_t*>(workspace) + number * array_bytes_ / sizeof(uint32_t);
  }

  absl::Status Run(void* workspace, uint32_t* ranks, uint32_t* sources, cudaStream_t stream) {
    return CudaStatus(
        Call(Array(workspace, 2), Array(workspace, 0), ranks, Array(workspace, 1), sources, stream),
        "the radix sort");
  }

 private:
  cudaError_t Call(void* area, const uint32_t* ranks, uint32_t* sorted_ranks,
                   const uint32_t* sources, uint32_t* sorted_sources, cudaStream_t stream) {
    return cub::DeviceRadixSort::SortPairs(area, cub_bytes_, ranks, sorted_ranks, sources,
                                           sorted_sources, count_, 0, bits_, stream);
  }

  uint32_t count_;
  int bits_;
  int64_t array_bytes_;
  size_t cub_bytes_ = 0;
};

// Leaves the points in the caller's order.
template <typename Real>
__global__ void PlaceKernel(const __grid_constant__ Binning binning, Coordinates points,
                            SortedPoints<Real> sorted, FaultFlag* fault) {
  const uint32_t point = blockIdx.x * kThreads + threadIdx.x;
  if (point >= sorted.count) return;
  sorted.sources[point] = point % static_cast<uint32_t>(sorted.set_size);
  sorted.Store(point, binning.dimensions, Locate<Real>(binning, points, point, fault));
}

template <typename Real>
__global__ void RankKernel(const __grid_constant__ Binning binning, Order order, Coordinates points,
                           uint32_t count, uint32_t* ranks, uint32_t* sources, FaultFlag* fault) {
  const uint32_t point = blockIdx.x * kThreads + threadIdx.x;
  if (point >= count) return;
  ranks[point] = order.Of(point, Locate<Real>(binning, points, point, fault).key);
  sources[point] = point % order.segments.set_size;
}

template <typename Real>
__global__ void CompleteKernel(const __grid_constant__ Binning binning, Coordinates points,
                               SortedPoints<Real> sorted, FaultFlag* fault) {
  const uint32_t entry = blockIdx.x * kThreads + threadIdx.x;
  if (entry < sorted.count) sorted.Complete(entry, binning, points, fault);
}

}  // namespace

template <typename Real>
absl::Status DeviceSort<Real>::Load() {
  KW_RETURN_IF_ERROR(BucketSort<Real>::Load());
  KW_RETURN_IF_ERROR(Preload(PlaceKernel<Real>));
  KW_RETURN_IF_ERROR(Preload(RankKernel<Real>));
  return Preload(CompleteKernel<Real>);
}

template <typename Real>
int64_t DeviceSort<Real>::WorkspaceBytes(const NufftProblem& problem, const Binning& binning) {
  if (!problem.tuning.sorts) return 0;
  if (SuitsBuckets(problem, binning)) return BucketSort<Real>::WorkspaceBytes(problem, binning);
  return RadixSort(problem, Order(problem, binning)).workspace_bytes();
}

template <typename Real>
absl::Status DeviceSort<Real>::Run(const NufftProblem& problem, const Binning& binning,
                                   const Launch& launch) {
  const Coordinates points(problem, launch.input(0));
  const SortedPoints<Real> sorted(problem, launch.prepared);
  const auto blocks = static_cast<unsigned>(CeilDiv(sorted.count, kThreads));
  cudaStream_t stream = NativeStream(launch.stream);
  if (!problem.tuning.sorts) {
    PlaceKernel<<<blocks, kThreads, 0, stream>>>(binning, points, sorted, launch.fault);
    return LaunchStatus("placing points");
  }
  if (SuitsBuckets(problem, binning)) return BucketSort<Real>::Run(problem, binning, launch);

  const Order order(problem, binning);
  RadixSort sort(problem, order);
  RankKernel<Real><<<blocks, kThreads, 0, stream>>>(binning, order, points, sorted.count,
                                                    sort.Array(launch.workspace, 0),
                                                    sort.Array(launch.workspace, 1), launch.fault);
  KW_RETURN_IF_ERROR(sort.Run(launch.workspace, sorted.keys, sorted.sources, stream));
  CompleteKernel<<<blocks, kThreads, 0, stream>>>(binning, points, sorted, launch.fault);
  return LaunchStatus("sorting points");
}

template struct DeviceSort<float>;
template struct DeviceSort<double>;

}  // namespace kernelwire::nufft
