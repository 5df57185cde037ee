#include "kernels/runtime/cuda/device.h"

#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/runtime/cuda/allocators.h"
#include "kernels/runtime/cuda/error.h"
#include "kernels/runtime/cuda/jit.h"
#include "kernels/runtime/cuda/stream.h"
#include "kernels/runtime/mutex.h"
#include "kernels/runtime/nvml.h"

namespace kernelwire {
namespace {

bool UsesHopper(const cudaDeviceProp& properties, const DeviceOptions& options) {
  return properties.major == 9 && !options.portable_kernels;
}

absl::StatusOr<int64_t> DeviceBudget(const DeviceOptions& options) {
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  KW_RETURN_IF_CUDA_ERROR(cudaMemGetInfo(&free_bytes, &total_bytes));
  const auto available = static_cast<int64_t>(free_bytes);
  const int64_t budget = options.device_memory_bytes > 0 ? options.device_memory_bytes
                                                         : available - options.headroom_bytes;
  if (budget <= 0 || budget > available) {
    return ResourceExhausted("the card has ", available / kMiB,
                             " MiB free; lower --device_memory_mib or --headroom_mib");
  }
  return budget;
}

class CudaDevice final : public Device {
 public:
  CudaDevice(const DeviceOptions& options, const cudaDeviceProp& properties,
             absl::Span<const CudaPlanner> planners, std::unique_ptr<Allocator> allocator,
             int64_t budget_bytes)
      : planners_(planners),
        under_checker_(!options.pool_memory),
        jit_(absl::StrCat("sm_", properties.major, properties.minor,
                          UsesHopper(properties, options) ? "a" : ""),
             options.cache_directory, options.cache_bytes),
        context_{.properties = properties, .hopper = UsesHopper(properties, options), .jit = jit_},
        info_{.backend = "cuda",
              .name = properties.name,
              .compute_capability = absl::StrCat(properties.major, ".", properties.minor),
              .cache_bytes = properties.l2CacheSize},
        nvml_(absl::StrFormat("%04x:%02x:%02x.0", properties.pciDomainID, properties.pciBusID,
                              properties.pciDeviceID)),
        device_pool_(std::move(allocator), budget_bytes),
        host_pool_(CreatePinnedAllocator(options.host_memory_bytes), options.host_memory_bytes) {}

  const DeviceInfo& info() const override { return info_; }
  Pool& device_pool() override { return device_pool_; }
  Pool& host_pool() override { return host_pool_; }

  absl::StatusOr<Stream*> CreateStream() override {
    KW_ASSIGN_OR_RETURN(std::unique_ptr<CudaStream> stream, CudaStream::Create());
    const MutexLock lock(mutex_);
    return streams_.emplace_back(std::move(stream)).get();
  }

  PlanOr MakePlan(const Problem& problem) override {
    // Binds the context to this thread, for libraries that expect to find one.
    KW_RETURN_IF_CUDA_ERROR(cudaSetDevice(0));
    if (!under_checker_) return MakePlanWith(planners_, problem, context_);
    // Under compute-sanitizer 13.0, the driver deadlocks if cuFFT makes a plan while another thread
    // loads a kernel.
    const MutexLock lock(planning_);
    return MakePlanWith(planners_, problem, context_);
  }

  absl::StatusOr<std::shared_ptr<void>> Pin(void* data, int64_t bytes) override {
    KW_RETURN_IF_CUDA_ERROR(cudaHostRegister(data, bytes, cudaHostRegisterDefault));
    return std::shared_ptr<void>(data, cudaHostUnregister);
  }

  CacheCounts kernel_cache_counts() const override { return jit_.cache_counts(); }
  DeviceReadings ReadSensors() const override { return nvml_.Read(); }

 private:
  const absl::Span<const CudaPlanner> planners_;
  const bool under_checker_;
  Mutex planning_;
  Jit jit_;
  const CudaContext context_;
  const DeviceInfo info_;
  const Nvml nvml_;
  Mutex mutex_;
  std::vector<std::unique_ptr<CudaStream>> streams_ ABSL_GUARDED_BY(mutex_);
  Pool device_pool_;
  Pool host_pool_;
};

}  // namespace

DeviceOr CreateCudaDevice(const DeviceOptions& options, absl::Span<const CudaPlanner> planners) {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    return absl::NotFoundError(absl::StrCat("no usable GPU: ", cudaGetErrorString(error)));
  }
  cudaDeviceProp properties;
  KW_RETURN_IF_CUDA_ERROR(cudaGetDeviceProperties(&properties, 0));
  if (properties.major < 8) {
    return absl::NotFoundError(absl::StrCat(properties.name, " has compute capability ",
                                            properties.major, ".", properties.minor,
                                            ", but the kernels need 8.0 or later"));
  }
  KW_ASSIGN_OR_RETURN(const int64_t budget_bytes, DeviceBudget(options));
  KW_ASSIGN_OR_RETURN(
      std::unique_ptr<Allocator> allocator,
      options.pool_memory ? CreateStreamOrderedAllocator() : AllocatorOr(CreateExactAllocator()));
  return std::make_unique<CudaDevice>(options, properties, planners, std::move(allocator),
                                      budget_bytes);
}

}  // namespace kernelwire
