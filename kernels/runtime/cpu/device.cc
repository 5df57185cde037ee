#include "kernels/runtime/cpu/device.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>

#include "kernels/runtime/cpu/cgroup.h"
#include "kernels/runtime/status.h"

// tcmalloc's. It is null in programs that have another allocator, such as a sanitizer's.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::weak]] void MallocExtension_ReleaseFreeMemory();

namespace kernelwire {
namespace {

// The least work that is worth waking another thread for.
constexpr int64_t kGrainBytes = 256 * kKiB;
// The heap keeps what is freed, so larger blocks come from the system and go straight back to it.
constexpr int64_t kMaxHeapBytes = 32 * kMiB;

struct CpuEvent final : Event {
  absl::StatusOr<double> SecondsSince(const Event& earlier) const override {
    return std::chrono::duration<double>(time - static_cast<const CpuEvent&>(earlier).time).count();
  }

  std::chrono::steady_clock::time_point time;
};

// Copies elements [begin, end) of a coalesced view of rank 1 or more.
template <int kElementBytes>
void PackRange(std::byte* target, const std::byte* view, const Layout& layout, int64_t begin,
               int64_t end) {
  const int64_t width = layout.shape.back();
  const int64_t step = layout.strides.back();
  for (int64_t position = begin; position < end;) {
    int64_t offset = 0;
    int64_t rest = position;
    for (int axis = layout.rank() - 1; axis >= 0; --axis) {
      offset += rest % layout.shape[axis] * layout.strides[axis];
      rest /= layout.shape[axis];
    }
    const int64_t row_end = std::min(end, RoundUp(position + 1, width));
    for (; position < row_end; ++position, offset += step) {
      std::memcpy(target + position * kElementBytes, view + offset * kElementBytes, kElementBytes);
    }
  }
}

auto* PackerFor(DType dtype) {
  switch (SizeOf(dtype)) {
    case 1:
      return &PackRange<1>;
    case 2:
      return &PackRange<2>;
    case 4:
      return &PackRange<4>;
    case 8:
      return &PackRange<8>;
    default:
      return &PackRange<16>;
  }
}

class CpuStream final : public Stream {
 public:
  explicit CpuStream(ThreadPool& threads) : threads_(threads) {}

  absl::Status CopyToDevice(void* device, const void* host, int64_t bytes) override {
    return Copy(device, host, bytes);
  }
  absl::Status CopyToHost(void* host, const void* device, int64_t bytes) override {
    return Copy(host, device, bytes);
  }

  absl::Status Pack(void* target, const void* view, const Layout& layout, DType dtype) override {
    if (layout.IsContiguous()) return Copy(target, view, layout.elements() * SizeOf(dtype));
    const Layout merged = layout.Coalesced();
    threads_.ParallelFor(
        merged.elements(), kGrainBytes / SizeOf(dtype), [&](int64_t begin, int64_t end) {
          PackerFor(dtype)(static_cast<std::byte*>(target), static_cast<const std::byte*>(view),
                           merged, begin, end);
        });
    return absl::OkStatus();
  }

  absl::Status Fill(void* device, uint8_t byte, int64_t bytes) override {
    threads_.ParallelFor(bytes, kGrainBytes, [&](int64_t begin, int64_t end) {
      std::memset(static_cast<std::byte*>(device) + begin, byte, end - begin);
    });
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Event>> CreateEvent() override {
    return std::make_unique<CpuEvent>();
  }
  absl::Status Record(Event& event) override {
    static_cast<CpuEvent&>(event).time = std::chrono::steady_clock::now();
    return absl::OkStatus();
  }

  absl::Status Wait() override { return absl::OkStatus(); }

 private:
  static absl::Status Copy(void* target, const void* source, int64_t bytes) {
    if (bytes > 0) std::memcpy(target, source, bytes);
    return absl::OkStatus();
  }

  ThreadPool& threads_;
};

class HeapAllocator final : public Allocator {
 public:
  absl::StatusOr<void*> Allocate(int64_t bytes, Stream& /*stream*/) override {
    void* data = nullptr;
    if (bytes > kMaxHeapBytes) {
      // A mapping cannot use the heap's free pages, which would come on top of the budget.
      if (MallocExtension_ReleaseFreeMemory != nullptr) MallocExtension_ReleaseFreeMemory();
      data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (data != MAP_FAILED) return data;
    } else if (posix_memalign(&data, kAllocationAlignment, bytes) == 0) {
      return data;
    }
    return ResourceExhausted("the host has no memory for ", bytes, " bytes");
  }
  void Free(void* data, int64_t bytes, Stream& /*stream*/) override {
    if (bytes > kMaxHeapBytes) {
      munmap(data, bytes);
    } else {
      std::free(data);
    }
  }
};

int64_t DeviceBudget(const DeviceOptions& options) {
  if (options.device_memory_bytes > 0) return options.device_memory_bytes;
  const int64_t machine = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::min(machine, ReadCgroupLimits().memory_bytes) / 2;
}

int ThreadCount(const DeviceOptions& options) {
  if (options.cpu_threads > 0) return options.cpu_threads;
  return static_cast<int>(std::min<int64_t>(UsableCores(), ReadCgroupLimits().cores));
}

class CpuDevice final : public Device {
 public:
  CpuDevice(const DeviceOptions& options, absl::Span<const CpuPlanner> planners)
      : planners_(planners),
        threads_(ThreadCount(options) - 1),
        info_{.backend = "cpu",
              .name = absl::StrCat("CPU (threads: ", threads_.concurrency(), ")"),
              .cache_bytes = std::max<int64_t>(sysconf(_SC_LEVEL3_CACHE_SIZE), 0)},
        device_pool_(std::make_unique<HeapAllocator>(), DeviceBudget(options)),
        host_pool_(std::make_unique<HeapAllocator>(), options.host_memory_bytes) {}

  const DeviceInfo& info() const override { return info_; }
  Pool& device_pool() override { return device_pool_; }
  Pool& host_pool() override { return host_pool_; }

  absl::StatusOr<Stream*> CreateStream() override {
    const MutexLock lock(mutex_);
    return &streams_.emplace_back(threads_);
  }

  PlanOr MakePlan(const Problem& problem) override {
    return MakePlanWith(planners_, problem, context_);
  }

  absl::StatusOr<std::shared_ptr<void>> Pin(void* /*data*/, int64_t /*bytes*/) override {
    return nullptr;
  }

  CacheCounts kernel_cache_counts() const override { return {}; }

 private:
  const absl::Span<const CpuPlanner> planners_;
  ThreadPool threads_;
  const CpuContext context_{threads_};
  const DeviceInfo info_;
  Mutex mutex_;
  std::deque<CpuStream> streams_ ABSL_GUARDED_BY(mutex_);
  Pool device_pool_;
  Pool host_pool_;
};

}  // namespace

std::unique_ptr<Device> CreateCpuDevice(const DeviceOptions& options,
                                        absl::Span<const CpuPlanner> planners) {
  return std::make_unique<CpuDevice>(options, planners);
}

}  // namespace kernelwire
