#include "kernels/runtime/cuda/stream.h"

#include <nvtx3/nvToolsExt.h>

#include <array>
#include <chrono>

#include "kernels/runtime/cuda/context.h"
#include "kernels/runtime/cuda/error.h"
#include "kernels/runtime/cuda/pack.h"

namespace kernelwire {
namespace {

// Waking an idle core from a blocking wait costs up to 0.7 ms in a virtual machine, so short jobs
// are polled for. Past this time that cost is about 1% of the job, and no longer worth a core.
constexpr std::chrono::milliseconds kPollTime(50);

struct CudaEvent final : Event {
  ~CudaEvent() override {
    if (event != nullptr) cudaEventDestroy(event);
  }

  absl::StatusOr<double> SecondsSince(const Event& earlier) const override {
    float milliseconds = 0;
    KW_RETURN_IF_CUDA_ERROR(
        cudaEventElapsedTime(&milliseconds, static_cast<const CudaEvent&>(earlier).event, event));
    return milliseconds * 1e-3;
  }

  cudaEvent_t event = nullptr;
};

// A wait fails only by an error in the work itself. Each of those ruins the context, the ones that
// CudaStatus does not know of as well.
absl::Status Outcome(cudaError_t error) {
  const absl::Status status = CudaStatus(error, "running on the device");
  return status.ok() ? status : absl::UnavailableError(status.message());
}

}  // namespace

cudaStream_t NativeStream(Stream& stream) { return static_cast<CudaStream&>(stream).native(); }

absl::StatusOr<std::unique_ptr<CudaStream>> CudaStream::Create() {
  std::unique_ptr<CudaStream> stream(new CudaStream);
  KW_RETURN_IF_CUDA_ERROR(cudaStreamCreateWithFlags(&stream->stream_, cudaStreamNonBlocking));
  KW_RETURN_IF_CUDA_ERROR(
      cudaEventCreateWithFlags(&stream->wake_, cudaEventBlockingSync | cudaEventDisableTiming));
  return stream;
}

CudaStream::~CudaStream() {
  if (wake_ != nullptr) cudaEventDestroy(wake_);
  if (stream_ != nullptr) cudaStreamDestroy(stream_);
}

absl::Status CudaStream::CopyToDevice(void* device, const void* host, int64_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  return CudaStatus(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, stream_),
                    "copying to the device");
}

absl::Status CudaStream::CopyToHost(void* host, const void* device, int64_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  return CudaStatus(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream_),
                    "copying to the host");
}

absl::Status CudaStream::Pack(void* target, const void* view, const Layout& layout, DType dtype) {
  return LaunchPack(target, view, layout, SizeOf(dtype), stream_);
}

absl::Status CudaStream::Fill(void* device, uint8_t byte, int64_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  return CudaStatus(cudaMemsetAsync(device, byte, bytes, stream_), "filling device memory");
}

absl::StatusOr<std::unique_ptr<Event>> CudaStream::CreateEvent() {
  auto event = std::make_unique<CudaEvent>();
  KW_RETURN_IF_CUDA_ERROR(cudaEventCreate(&event->event));
  return event;
}

absl::Status CudaStream::Record(Event& event) {
  return CudaStatus(cudaEventRecord(static_cast<CudaEvent&>(event).event, stream_),
                    "recording an event");
}

absl::Status CudaStream::Wait() {
  const auto give_up = std::chrono::steady_clock::now() + kPollTime;
  do {
    const cudaError_t state = cudaStreamQuery(stream_);
    if (state != cudaErrorNotReady) return Outcome(state);
  } while (std::chrono::steady_clock::now() < give_up);
  KW_RETURN_IF_ERROR(Outcome(cudaEventRecord(wake_, stream_)));
  return Outcome(cudaEventSynchronize(wake_));
}

void CudaStream::BeginRange(absl::string_view name) {
  std::array<char, 64> terminated{};
  name.copy(terminated.data(), terminated.size() - 1);
  nvtxRangePushA(terminated.data());
}

void CudaStream::EndRange() { nvtxRangePop(); }

}  // namespace kernelwire
