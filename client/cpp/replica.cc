#include "client/cpp/replica.h"

#include "client/cpp/addresses.h"
#include "kernels/runtime/status.h"

namespace kernelwire::client {
namespace {

constexpr std::chrono::seconds kDescribeTime(5);
// A server on this host restarts sooner, and a check of it costs less.
constexpr std::chrono::milliseconds kQuietTimeHere(20);
constexpr std::chrono::milliseconds kQuietTimeElsewhere(1000);

}  // namespace

Replica::Replica(Endpoint endpoint, const ConnectOptions& options)
    : endpoint_(std::move(endpoint)),
      rpc_(endpoint_),
      quiet_time_(IsOnThisHost(endpoint_.address) ? kQuietTimeHere : kQuietTimeElsewhere),
      bulk_(endpoint_, rpc_, options.connections),
      leases_(rpc_, [this] { Describe(DeadlineAfter(kDescribeTime)).IgnoreError(); }),
      blocking_streams_(rpc_, FromSeconds(options.poll_time.count())),
      shared_stream_(rpc_) {}

absl::StatusOr<v1::ServerInfo> Replica::Describe(Deadline deadline) {
  KW_ASSIGN_OR_RETURN(v1::ServerInfo info, rpc_.Info(deadline));
  last_heard_ = std::chrono::steady_clock::now();
  leases_.SetDuration(Seconds(info.lease_seconds()));
  bulk_.set_slice_bytes(info.slice_bytes());
  shares_memory_ = info.shared_memory_bytes() > 0;
  const MutexLock lock(mutex_);
  instance_ = info.instance();
  return info;
}

std::string Replica::instance() const {
  const MutexLock lock(mutex_);
  return instance_;
}

bool Replica::Has(const std::string& handle) const {
  const MutexLock lock(mutex_);
  return InstanceOf(handle) == instance_;
}

Handle Replica::Hold(std::string handle, int64_t bytes) {
  last_heard_ = std::chrono::steady_clock::now();
  if (!Has(handle)) {
    const MutexLock lock(mutex_);
    instance_ = InstanceOf(handle);
    leases_.NoteRestart();
  }
  return leases_.Hold(std::move(handle), bytes);
}

bool Replica::IsQuiet() const {
  return std::chrono::steady_clock::now() - last_heard_.load() > quiet_time_ &&
         !shared_stream_.IsOpen();
}

absl::StatusOr<Handle> Replica::Upload(const ArrayView& array, Deadline deadline,
                                       const Bulk::Progress& progress) {
  v1::CreateTensorRequest request;
  request.set_dtype(array.dtype);
  request.mutable_shape()->Assign(array.shape.begin(), array.shape.end());
  const int64_t bytes = std::ssize(array.bytes);
  if (bytes <= kInlineBytes) request.set_data(array.bytes.data(), array.bytes.size());
  KW_ASSIGN_OR_RETURN(const v1::CreateTensorResponse created,
                      rpc_.Call(&Rpc::Stub::CreateTensor, request, deadline));
  Handle handle = Hold(created.tensor().handle(), bytes);
  if (request.has_data()) {
    if (progress) progress(bytes, bytes);
    return handle;
  }
  const absl::Status status =
      bulk_.Upload({*handle, deadline, progress, regions_.Find(array.bytes, *handle)}, array.bytes);
  if (absl::IsNotFound(status)) {
    return absl::UnavailableError(absl::StrCat("the server lost an upload: ", status.message()));
  }
  KW_RETURN_IF_ERROR(status);
  return handle;
}

absl::Status Replica::Download(const std::string& handle, std::span<std::byte> out,
                               Deadline deadline, const Bulk::Progress& progress) {
  return bulk_.Download({handle, deadline, progress, regions_.Find(out, handle)}, out);
}

absl::StatusOr<std::shared_ptr<Mapping>> Replica::CreateRegion(int64_t bytes) {
  if (!shares_memory_ || bytes == 0) return nullptr;
  v1::CreateRegionRequest request;
  request.set_bytes(bytes);
  const absl::StatusOr<v1::CreateRegionResponse> region =
      rpc_.Call(&Rpc::Stub::CreateRegion, request, kNoDeadline);
  // It has restarted without them.
  if (absl::IsUnimplemented(region.status())) return nullptr;
  KW_RETURN_IF_ERROR(region.status());
  return regions_.Map(*region, Hold(region->handle(), bytes), bytes);
}

void Replica::Close() {
  blocking_streams_.Close();
  shared_stream_.Close();
}

}  // namespace kernelwire::client
