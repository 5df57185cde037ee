#include "kernelwire/client.h"

#include <cmath>

#include "client/cpp/addresses.h"
#include "client/cpp/session.h"
#include "kernels/runtime/status.h"

namespace kernelwire::client {

absl::StatusOr<Results> Future::Get() { return session_->Await(*job_); }

bool Future::Ready() const {
  return !job_->answer.valid() || job_->answer.wait_for(Seconds(0)) == std::future_status::ready;
}

void Future::Cancel() { Futures::Cancel(*job_); }

absl::StatusOr<Connection> Connection::Connect(const std::string& address,
                                               const ConnectOptions& options) {
  if (options.connections < 1) {
    return InvalidArgument("connections is ", options.connections, ", but must be at least 1");
  }
  if (std::isnan(options.retry_time.count()) || options.retry_time < Seconds(0)) {
    return InvalidArgument("retry_time is ", options.retry_time.count(), ", but must be 0 or more");
  }
  const double poll_seconds = options.poll_time.count();
  if (std::isnan(poll_seconds) || poll_seconds < 0 || poll_seconds > 1) {
    return InvalidArgument("poll_time is ", poll_seconds, ", but must be from 0 to 1 second");
  }
  KW_ASSIGN_OR_RETURN(const auto credentials, Credentials::Create(options));
  KW_ASSIGN_OR_RETURN(const std::vector<std::string> addresses, ParseAddresses(address));
  std::vector<Endpoint> entries;
  entries.reserve(addresses.size());
  for (const std::string& each : addresses) entries.push_back({each, credentials});
  KW_ASSIGN_OR_RETURN(std::shared_ptr<Session> session, Session::Open(entries, options));
  return Connection(std::move(session));
}

absl::StatusOr<std::vector<Connection>> Connection::Replicas() const {
  KW_ASSIGN_OR_RETURN(const auto sessions, session_->Replicas());
  std::vector<Connection> connections;
  connections.reserve(sessions.size());
  for (const std::shared_ptr<Session>& each : sessions) connections.push_back(Connection(each));
  return connections;
}

absl::StatusOr<v1::ServerInfo> Connection::Info() const { return session_->Info(); }

absl::StatusOr<Results> Connection::Run(const Job& job, const CallOptions& options) const {
  return session_->Run(job, options);
}

Future Connection::Submit(const Job& job, const CallOptions& options) const {
  return session_->Submit(job, options);
}

absl::StatusOr<Seconds> Connection::Synchronize() const {
  const auto started = std::chrono::steady_clock::now();
  KW_RETURN_IF_ERROR(session_->Synchronize());
  return Seconds(std::chrono::steady_clock::now() - started);
}

absl::StatusOr<RemoteTensor> Connection::Put(const ArrayView& array,
                                             const CallOptions& options) const {
  return session_->Put(array, options);
}

absl::StatusOr<Array> Connection::Get(const RemoteTensor& tensor,
                                      const CallOptions& options) const {
  return session_->Get(tensor, options);
}

absl::Status Connection::GetInto(const RemoteTensor& tensor, std::span<std::byte> out,
                                 const CallOptions& options) const {
  return session_->GetInto(tensor, out, DeadlineAfter(options.timeout), options.progress);
}

absl::StatusOr<Array> Connection::AllocateShared(v1::Dtype dtype, const Shape& shape) const {
  return session_->AllocateShared(dtype, shape);
}

}  // namespace kernelwire::client
