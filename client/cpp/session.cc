#include "client/cpp/session.h"

#include "client/cpp/arguments.h"
#include "client/cpp/errors.h"
#include "kernels/runtime/operand.h"
#include "kernels/runtime/status.h"

namespace kernelwire::client {
namespace {

// The server enforces a timeout. The client gives up this much later, in case it never answers.
constexpr std::chrono::milliseconds kDeadlineGrace(250);
// A job may be what brought its replica down, so it is not offered to all the others in turn.
constexpr size_t kMaxReplicasLost = 2;

absl::StatusOr<int64_t> BytesOf(v1::Dtype dtype, const Shape& shape) {
  KW_ASSIGN_OR_RETURN(const DType parsed, ParseDType(dtype, "dtype"));
  KW_RETURN_IF_ERROR(CheckShape(shape));
  return ElementCount(shape) * SizeOf(parsed);
}

absl::Status CheckBytes(v1::Dtype dtype, const Shape& shape, size_t given) {
  KW_ASSIGN_OR_RETURN(const int64_t bytes, BytesOf(dtype, shape));
  if (bytes == given) return absl::OkStatus();
  return InvalidArgument("the array has ", given, " bytes, but its dtype and shape ",
                         ToString(shape), " take ", bytes);
}

Array OrdinaryArray(v1::Dtype dtype, const Shape& shape, size_t bytes) {
  std::shared_ptr<std::byte[]> memory(new std::byte[bytes]);
  return {dtype, shape, {memory.get(), bytes}, memory};
}

absl::StatusOr<std::string> HandleOf(const RemoteTensor& tensor) {
  if (tensor.handle == nullptr) return absl::NotFoundError("the RemoteTensor is empty");
  return *tensor.handle;
}

bool IsToFetch(const Call& call, const Results& results, size_t position) {
  return std::holds_alternative<RemoteTensor>(results.values[position]) &&
         !call.request.run().job().outputs().at(static_cast<int>(position)).keep();
}

Answer Send(Call& call) {
  if (call.deadline == kNoDeadline) {
    call.request.set_blocking(true);
    return call.replica->blocking_streams().Run(call.request);
  }
  return call.replica->rpc().Call(&Rpc::Stub::Run, call.request.run(),
                                  call.deadline + kDeadlineGrace);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Session>> Session::Open(const std::vector<Endpoint>& entries,
                                                       const ConnectOptions& options) {
  KW_ASSIGN_OR_RETURN(std::unique_ptr<Servers> servers, Servers::Open(entries, options));
  return std::make_shared<Session>(std::move(servers), options);
}

Session::Session(std::unique_ptr<Servers> servers, ConnectOptions options)
    : options_(std::move(options)), servers_(std::move(servers)) {}

Session::~Session() {
  futures_.Close();
  servers_->Close();
}

absl::Status Session::OnHome(const std::function<absl::Status(Replica&)>& attempt,
                             Deadline deadline, const std::string& handle) {
  bool flushed = false;
  for (Backoff backoff;;) {
    const std::shared_ptr<Replica> replica = servers_->Holder(handle);
    replica->leases().MakeRoom();
    const bool may_overtake = !flushed && replica->leases().Releasing();
    absl::Status status = Noted(*replica, attempt(*replica));
    if (may_overtake && LacksMemory(status)) {
      replica->leases().Flush();
      flushed = true;
      continue;
    }
    if (!MayRetry(status, /*repeatable=*/true)) return status;
    const std::optional<Seconds> pause = backoff.Pause(options_.retry_time, deadline);
    if (!pause.has_value()) return status;
    std::this_thread::sleep_for(*pause);
  }
}

absl::StatusOr<v1::ServerInfo> Session::Info() {
  for (const std::shared_ptr<Replica>& replica : servers_->Answering()) replica->leases().Flush();
  absl::StatusOr<v1::ServerInfo> info;
  const auto describe = [&](Replica& home) { return (info = home.Describe(kNoDeadline)).status(); };
  KW_RETURN_IF_ERROR(OnHome(describe, kNoDeadline));
  return info;
}

absl::StatusOr<std::vector<std::shared_ptr<Session>>> Session::Replicas() {
  const MutexLock lock(finding_replicas_);
  KW_RETURN_IF_ERROR(servers_->Survey(DeadlineAfter(options_.timeout)));
  auto known = std::exchange(replicas_, {});
  std::vector<std::shared_ptr<Session>> found;
  for (const std::shared_ptr<Replica>& replica : servers_->Serving()) {
    const Endpoint& endpoint = replica->endpoint();
    std::shared_ptr<Session>& session = known[endpoint.address];
    // It may have gone since the survey.
    if (session == nullptr) session = Open({endpoint}, options_).value_or(nullptr);
    if (session != nullptr) found.push_back(replicas_[endpoint.address] = session);
  }
  if (found.empty()) return absl::UnavailableError("no replica serves");
  return found;
}

absl::Status Session::Synchronize() {
  futures_.WaitForStarted();
  const auto wait = [](const Replica& replica) {
    return replica.rpc().Call(&Rpc::Stub::Synchronize, v1::SynchronizeRequest(), kNoDeadline);
  };
  const auto wait_for_all = [&](const Replica& home) {
    for (const std::shared_ptr<Replica>& other : servers_->Answering()) {
      // One that has gone has no jobs left.
      if (other.get() != &home) wait(*other).IgnoreError();
    }
    return wait(home).status();
  };
  return OnHome(wait_for_all, kNoDeadline);
}

absl::StatusOr<Results> Session::Run(const Job& job, const CallOptions& options) {
  Call call(options);
  KW_RETURN_IF_ERROR(Begin(job, call));
  // On any other stream than theirs, a donation could overtake futures that read the tensor.
  if (std::ranges::any_of(call.request.run().job().inputs(), &v1::Input::donate)) {
    return Submit(job, options).Get();
  }
  return Attempt(call);
}

Future Session::Submit(const Job& job, const CallOptions& options) {
  const auto pending = std::make_shared<PendingJob>(options);
  Call& call = pending->call;
  absl::Status status = Begin(job, call);
  if (status.ok()) status = PlaceAndRetry(call);
  if (status.ok()) {
    for (const auto& array : call.borrowed) array->Detach(options_.retry_time > Seconds(0));
    futures_.Start(pending);
  } else {
    call.End();
    pending->promise.set_value(status);
  }
  return {shared_from_this(), pending};
}

absl::StatusOr<Results> Session::Await(PendingJob& job) {
  if (!job.answer.valid()) return absl::FailedPreconditionError("the results were taken already");
  Call& call = job.call;
  if (call.deadline != kNoDeadline &&
      job.answer.wait_until(call.deadline + kDeadlineGrace) == std::future_status::timeout) {
    return Labelled(absl::DeadlineExceededError("the server did not answer"), call.options);
  }
  absl::StatusOr<Results> results = job.answer.get();
  KW_RETURN_IF_ERROR(results.status());
  if (const absl::Status fetched = Fetch(call, *results); !fetched.ok()) {
    const absl::Status waited = WaitAfter(call, fetched, /*sent=*/true);
    results = waited.ok() ? Attempt(call) : waited;
  }
  call.End();
  return results;
}

absl::StatusOr<RemoteTensor> Session::Put(const ArrayView& array, const CallOptions& options) {
  KW_RETURN_IF_ERROR(CheckBytes(array.dtype, array.shape, array.bytes.size()));
  const Deadline deadline = DeadlineAfter(options.timeout);
  RemoteTensor tensor{array.dtype, array.shape};
  const auto upload = [&](Replica& home) -> absl::Status {
    KW_ASSIGN_OR_RETURN(tensor.handle, home.Upload(array, deadline, options.progress));
    return absl::OkStatus();
  };
  KW_RETURN_IF_ERROR(OnHome(upload, deadline));
  return tensor;
}

absl::StatusOr<Array> Session::Get(const RemoteTensor& tensor, const CallOptions& options) {
  KW_ASSIGN_OR_RETURN(const int64_t bytes, BytesOf(tensor.dtype, tensor.shape));
  Array array = OrdinaryArray(tensor.dtype, tensor.shape, bytes);
  KW_RETURN_IF_ERROR(
      GetInto(tensor, array.bytes, DeadlineAfter(options.timeout), options.progress));
  return array;
}

absl::Status Session::GetInto(const RemoteTensor& tensor, std::span<std::byte> out,
                              Deadline deadline, const Bulk::Progress& progress) {
  KW_ASSIGN_OR_RETURN(const std::string handle, HandleOf(tensor));
  KW_RETURN_IF_ERROR(CheckBytes(tensor.dtype, tensor.shape, out.size()));
  return OnHome([&](Replica& holder) { return holder.Download(handle, out, deadline, progress); },
                deadline, handle);
}

absl::StatusOr<Array> Session::AllocateShared(v1::Dtype dtype, const Shape& shape) {
  KW_ASSIGN_OR_RETURN(const int64_t bytes, BytesOf(dtype, shape));
  std::shared_ptr<Mapping> mapping;
  const auto create = [&](Replica& home) -> absl::Status {
    KW_ASSIGN_OR_RETURN(mapping, home.CreateRegion(bytes));
    return absl::OkStatus();
  };
  KW_RETURN_IF_ERROR(OnHome(create, kNoDeadline));
  if (mapping == nullptr) return OrdinaryArray(dtype, shape, bytes);
  return Array{dtype, shape, mapping->bytes, mapping};
}

absl::Status Session::Begin(const Job& job, Call& call) {
  KW_RETURN_IF_ERROR(job.status_);
  const CallOptions& options = call.options;
  v1::RunRequest& request = *call.request.mutable_run();
  request.set_priority(options.priority);
  request.set_max_inline_bytes(kInlineBytes);
  if (!options.request_id.empty()) request.set_request_id(options.request_id);
  if (!options.traceparent.empty()) request.set_traceparent(options.traceparent);
  v1::Job& message = *request.mutable_job() = job.message_;
  if (job.program_ != nullptr) {
    call.needs.push_back({job.program_, message.mutable_program()});
    call.at_home = true;
  }

  int64_t room = kInlineBytes;
  for (int i = 0; i < message.inputs_size(); ++i) {
    v1::Input& input = *message.mutable_inputs(i);
    if (const auto* recipe = std::get_if<std::shared_ptr<Recipe>>(&job.sources_[i])) {
      call.needs.push_back({*recipe, input.mutable_handle()});
      continue;
    }
    const Argument& source = std::get<Argument>(job.sources_[i]);
    const std::optional<ArrayView> array = ArrayOf(source);
    input.set_weak(IsNumber(source));
    if (const RemoteTensor* const tensor = TensorOf(source)) {
      KW_ASSIGN_OR_RETURN(*input.mutable_handle(), HandleOf(*tensor));
      input.set_donate(std::holds_alternative<Donated>(source));
      call.arguments.push_back(tensor->handle);
    } else if (!array.has_value()) {
      return InvalidArgument(input.name(), " is given neither a tensor nor a number");
    } else if (std::ssize(array->bytes) > room) {
      KW_RETURN_IF_ERROR(CheckBytes(array->dtype, array->shape, array->bytes.size()));
      call.borrowed.push_back(std::make_shared<ArrayRecipe>(*array, options.progress));
      call.needs.push_back({call.borrowed.back(), input.mutable_handle()});
    } else {
      room -= std::ssize(array->bytes);
      v1::Tensor& tensor = *input.mutable_tensor();
      tensor.set_dtype(array->dtype);
      tensor.mutable_shape()->Assign(array->shape.begin(), array->shape.end());
      tensor.set_data(array->bytes.data(), array->bytes.size());
    }
  }
  return absl::OkStatus();
}

absl::Status Session::Place(Call& call) {
  if (only_ != nullptr) {
    call.replica = only_;
  } else {
    call.replica = call.Stateless()         ? servers_->LeastBusy(call.too_full)
                   : call.arguments.empty() ? servers_->Holder("")
                                            : servers_->Holder(*call.arguments.front());
    call.Join();
  }
  Leases& leases = call.replica->leases();
  const bool flush = call.flush_on.contains(call.replica.get());
  if (flush) leases.Flush();
  leases.MakeRoom();
  call.may_overtake = !flush && leases.Releasing();
  // gRPC watches a connection only during calls. If it has broken since the last, a job that must
  // not run twice would be lost in it, with no way to tell that it never arrived.
  if (options_.retry_time > Seconds(0) && !call.Repeatable() && call.replica->IsQuiet()) {
    KW_RETURN_IF_ERROR(call.replica->Describe(call.deadline).status());
  }
  KW_RETURN_IF_ERROR(call.Supply());

  if (call.deadline == kNoDeadline) return absl::OkStatus();
  const double seconds = Seconds(call.deadline - Deadline::clock::now()).count();
  call.request.mutable_run()->set_timeout_seconds(seconds);
  return seconds > 0 ? absl::OkStatus() : absl::DeadlineExceededError("the timeout passed");
}

absl::Status Session::PlaceAndRetry(Call& call) {
  for (absl::Status placed; !(placed = Place(call)).ok();) {
    KW_RETURN_IF_ERROR(WaitAfter(call, placed, /*sent=*/false));
  }
  return absl::OkStatus();
}

absl::StatusOr<Results> Session::Attempt(Call& call) {
  while (true) {
    KW_RETURN_IF_ERROR(PlaceAndRetry(call));
    Answer answer = Send(call);
    absl::Status status = answer.status();
    if (status.ok()) {
      Results results = Adopt(call, *answer);
      status = Fetch(call, results);
      if (status.ok()) return results;
    }
    KW_RETURN_IF_ERROR(WaitAfter(call, status, /*sent=*/true));
  }
}

Results Session::Adopt(const Call& call, v1::RunResponse& response) {
  Results results{.timing = std::move(*response.mutable_timing()),
                  .request_id = response.request_id(),
                  .traceparent = response.traceparent()};
  for (const v1::Result& result : response.results()) {
    if (result.has_resident()) {
      const v1::ResidentTensor& resident = result.resident();
      const Shape shape(resident.shape().begin(), resident.shape().end());
      const int64_t bytes = BytesOf(resident.dtype(), shape).value_or(0);
      results.values.emplace_back(
          RemoteTensor{resident.dtype(), shape, call.replica->Hold(resident.handle(), bytes)});
      continue;
    }
    const v1::Tensor& tensor = result.tensor();
    Array array = OrdinaryArray(tensor.dtype(), Shape(tensor.shape().begin(), tensor.shape().end()),
                                tensor.data().size());
    tensor.data().copy(reinterpret_cast<char*>(array.bytes.data()), array.bytes.size());
    results.values.emplace_back(std::move(array));
  }
  return results;
}

bool Session::HasToFetch(const Call& call, const Results& results) {
  for (size_t i = 0; i < results.values.size(); ++i) {
    if (IsToFetch(call, results, i)) return true;
  }
  return false;
}

absl::Status Session::Fetch(const Call& call, Results& results) {
  for (size_t i = 0; i < results.values.size(); ++i) {
    if (!IsToFetch(call, results, i)) continue;
    const auto& tensor = std::get<RemoteTensor>(results.values[i]);
    KW_ASSIGN_OR_RETURN(const int64_t bytes, BytesOf(tensor.dtype, tensor.shape));
    Array array = OrdinaryArray(tensor.dtype, tensor.shape, bytes);
    const Bulk::Progress& progress = call.options.progress;
    // Running the job again needs no particular replica, as fetching again would.
    const absl::Status status =
        call.Repeatable()
            ? call.replica->Download(*tensor.handle, array.bytes, call.deadline, progress)
            : GetInto(tensor, array.bytes, call.deadline, progress);
    if (absl::IsNotFound(status)) {
      return absl::UnavailableError(absl::StrCat("the server lost a result: ", status.message()));
    }
    // Whatever became of the fetch, the job has run.
    KW_RETURN_IF_ERROR(WithNotRun(status, false));
    results.values[i] = std::move(array);
  }
  results.round_trip = std::chrono::steady_clock::now() - call.started;
  return absl::OkStatus();
}

absl::StatusOr<Seconds> Session::PauseAfter(Call& call, const absl::Status& failure, bool sent) {
  call.Leave();
  absl::Status status = Noted(*call.replica, failure);
  if (sent && absl::IsNotFound(status) && call.SuspectARestart(status)) return Seconds(0);
  if (LacksMemory(status) && call.may_overtake) {
    call.flush_on.insert(call.replica.get());
    return Seconds(0);
  }
  if (LacksMemory(status) && call.Stateless() && options_.retry_time > Seconds(0)) {
    call.too_full.insert(call.replica.get());
    const auto untried = [&](const auto& other) { return !call.too_full.contains(other.get()); };
    if (std::ranges::any_of(servers_->Serving(), untried)) return Seconds(0);
  }
  if (absl::IsUnavailable(status) && !WasNotRun(status)) {
    if (sent) call.lost_on.insert(call.replica->endpoint().address);
    status = WithNotRun(status, !sent);
  }
  if (MayRetry(status, call.Repeatable()) && call.lost_on.size() < kMaxReplicasLost) {
    if (const auto pause = call.backoff.Pause(options_.retry_time, call.deadline)) return *pause;
  }
  // An earlier attempt may have run.
  return Labelled(WithNotRun(status, WasNotRun(status) && call.lost_on.empty()), call.options);
}

absl::Status Session::WaitAfter(Call& call, const absl::Status& failure, bool sent) {
  KW_ASSIGN_OR_RETURN(const Seconds pause, PauseAfter(call, failure, sent));
  std::this_thread::sleep_for(pause);
  return absl::OkStatus();
}

absl::Status Session::Noted(const Replica& replica, absl::Status failure) {
  if (absl::IsCancelled(failure)) {
    failure = absl::UnavailableError(absl::StrCat("the server went away: ", failure.message()));
  }
  if (absl::IsUnavailable(failure)) servers_->Failed(replica, failure);
  return failure;
}

}  // namespace kernelwire::client
