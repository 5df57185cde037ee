// out[o, i, c] = sum over j <= i of x[o, j, c], or over j >= i.
//
// The axis is cut into segments. With several, a first pass leaves each one's total, those get
// their running sums in the same way, and a second pass starts each segment from the sum before it.
// So the order of the additions is fixed, which it is not in CUB's single-pass scan. A block scans
// a segment of a long last axis, and otherwise a thread walks one. Memory bounds both.
#include <algorithm>
#include <cub/block/block_exchange.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "kernels/routing/cuda.h"
#include "kernels/runtime/workspace.h"

namespace kernelwire {
namespace {

constexpr int kThreads = 256;
constexpr int kItems = 8;
// A thread's segment. A shorter last axis would leave most of a block idle.
constexpr int64_t kWalked = 128;

template <typename T>
struct Pass {
  __host__ __device__ bool ByBlocks() const { return inner == 1 && length > kWalked; }
  __host__ __device__ int64_t segments() const {
    return CeilDiv(length, ByBlocks() ? kThreads * kItems : kWalked);
  }
  // The offset of the element that is summed at `step`.
  __device__ int64_t Offset(int64_t line, int64_t step, int64_t column) const {
    return (line * length + (reverse ? length - 1 - step : step)) * inner + column;
  }

  const T* x;
  // It may be `x`. If it is null, the pass writes the totals instead of reading their sums.
  T* out;
  // [outer, segments, inner].
  T* totals;
  int64_t outer;
  int64_t length;
  int64_t inner;
  bool reverse;
};

// A block's segment of a last axis. Its threads take the elements in turn.
template <typename T>
struct Segment {
  __device__ explicit Segment(const Pass<T>& pass) : stride(pass.reverse ? -1 : 1) {
    const auto segments = static_cast<unsigned>(pass.segments());
    const int64_t first = int64_t{blockIdx.x % segments} * kThreads * kItems;
    is_first = first == 0;
    count = static_cast<int>(std::min<int64_t>(pass.length - first, kThreads * kItems));
    offset = pass.Offset(blockIdx.x / segments, first, 0);
  }

  __device__ void Load(const T* x, T (&values)[kItems]) const {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const int step = threadIdx.x + i * kThreads;
      values[i] = step < count ? (x + offset)[step * stride] : 0;
    }
  }

  int stride;
  bool is_first;
  int count;
  int64_t offset;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) TotalByBlocks(const Pass<T> pass) {
  using Reduce = cub::BlockReduce<T, kThreads>;
  using Exchange = cub::BlockExchange<T, kThreads, kItems>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ typename Exchange::TempStorage exchange;
  T values[kItems];
  Segment(pass).Load(pass.x, values);
  // Sums of elements that are not neighbours could overflow where no running sum does.
  Exchange(exchange).StripedToBlocked(values, values);
  const T total = Reduce(storage).Sum(values);
  if (threadIdx.x == 0) pass.totals[blockIdx.x] = total;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) ScanByBlocks(const Pass<T> pass) {
  using Exchange = cub::BlockExchange<T, kThreads, kItems>;
  using Scan = cub::BlockScan<T, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Exchange::TempStorage exchange;
  __shared__ typename Scan::TempStorage scan;
  const Segment segment(pass);
  const T before = segment.is_first ? 0 : pass.totals[blockIdx.x - 1];
  T values[kItems];
  segment.Load(pass.x, values);
  Exchange(exchange).StripedToBlocked(values, values);
  Scan(scan).InclusiveSum(values, values);
  __syncthreads();
  Exchange(exchange).BlockedToStriped(values, values);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int step = threadIdx.x + i * kThreads;
    if (step < segment.count)
      (pass.out + segment.offset)[step * segment.stride] = before + values[i];
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) ScanByThreads(const Pass<T> pass) {
  const int64_t number = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t column = number % pass.inner;
  const int64_t segment = number / pass.inner % pass.segments();
  const int64_t line = number / pass.inner / pass.segments();
  if (line >= pass.outer) return;
  const T before = pass.out == nullptr || segment == 0 ? 0 : pass.totals[number - pass.inner];
  const int64_t end = std::min((segment + 1) * kWalked, pass.length);
  T sum = 0;
  for (int64_t first = segment * kWalked; first < end; first += kItems) {
    T values[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      values[i] = first + i < end ? pass.x[pass.Offset(line, first + i, column)] : 0;
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      sum += values[i];
      if (pass.out != nullptr && first + i < end) {
        pass.out[pass.Offset(line, first + i, column)] = before + sum;
      }
    }
  }
  if (pass.out == nullptr) pass.totals[number] = sum;
}

template <typename T>
struct CumsumPlan final : PlanOf<CumsumProblem> {
  static PlanOr Create() {
    KW_RETURN_IF_ERROR(Preload(TotalByBlocks<T>));
    KW_RETURN_IF_ERROR(Preload(ScanByBlocks<T>));
    KW_RETURN_IF_ERROR(Preload(ScanByThreads<T>));
    return std::make_unique<CumsumPlan>();
  }

  // Calls `visit` with each pass that makes `whole`, in order.
  template <typename Visitor>
  static void ForPasses(Pass<T> whole, WorkspaceCutter& cutter, const Visitor& visit) {
    if (whole.outer * whole.length * whole.inner == 0) return;
    if (whole.segments() > 1) {
      whole.totals = cutter.Take<T>(whole.outer * whole.segments() * whole.inner);
      Pass<T> totalling = whole;
      totalling.out = nullptr;
      visit(totalling);
      ForPasses({whole.totals, whole.totals, nullptr, whole.outer, whole.segments(), whole.inner},
                cutter, visit);
    }
    visit(whole);
  }

  static Pass<T> PassOf(const CumsumProblem& problem, const T* x, T* out) {
    return {x, out, nullptr, problem.outer, problem.length, problem.inner, problem.reverse};
  }

  int64_t WorkspaceBytes(const CumsumProblem& problem) const override {
    WorkspaceCutter cutter(nullptr);
    ForPasses(PassOf(problem, nullptr, nullptr), cutter, [](const Pass<T>&) {});
    return cutter.bytes();
  }

  absl::Status Run(const CumsumProblem& problem, const Launch& launch) const override {
    cudaStream_t stream = NativeStream(launch.stream);
    WorkspaceCutter cutter(launch.workspace);
    ForPasses(PassOf(problem, launch.input<T>(0), launch.output<T>(0)), cutter,
              [&](const Pass<T>& pass) {
                const int64_t segments = pass.outer * pass.segments() * pass.inner;
                if (pass.ByBlocks()) {
                  const auto kernel = pass.out == nullptr ? TotalByBlocks<T> : ScanByBlocks<T>;
                  kernel<<<segments, kThreads, 0, stream>>>(pass);
                } else {
                  ScanByThreads<<<CeilDiv(segments, kThreads), kThreads, 0, stream>>>(pass);
                }
              });
    return LaunchStatus("running sums");
  }
};

}  // namespace

PlanOr PlanCumsumOnCuda(const CumsumProblem& problem, const CudaContext& /*context*/) {
  if (problem.dtype == DType::kFloat32) return CumsumPlan<float>::Create();
  if (problem.dtype == DType::kFloat64) return CumsumPlan<double>::Create();
  return CumsumPlan<uint64_t>::Create();
}

}  // namespace kernelwire
