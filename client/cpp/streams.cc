#include "client/cpp/streams.h"

#include <atomic>

#include "client/cpp/errors.h"
#include "server/rpc/bulk_codec.h"

namespace kernelwire::client {

class JobStream {
 public:
  explicit JobStream(const Rpc& rpc) {
    rpc.Prepare(context_, kNoDeadline);
    call_ = rpc.stub().RunStream(&context_);
  }

  bool Write(const v1::RunStreamRequest& request) { return call_->Write(request); }
  bool Read(v1::RunStreamResponse& reply) { return call_->Read(&reply); }
  void Cancel() { context_.TryCancel(); }

  absl::Status Finish() { return FromGrpc(call_->Finish(), context_); }

 private:
  // Destroying it cancels the call.
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::RunStreamRequest, v1::RunStreamResponse>> call_;
};

namespace {

constexpr char kRunStream[] = "/kernelwire.v1.KernelwireService/RunStream";

// Of the whole process. Only the first polls, so that polling takes one core at most.
std::atomic<int> waiting_calls = 0;

// Why a read failed, from how its stream finished.
absl::Status Ended(const absl::Status& status) {
  return status.ok() ? absl::UnavailableError("the server ended the stream") : status;
}

Answer AnswerOf(v1::RunStreamResponse& reply) {
  if (!reply.has_error()) return std::move(*reply.mutable_response());
  return FromError(reply.error());
}

absl::Status Closed() { return absl::CancelledError("the connection is closed"); }

}  // namespace

Answer BlockingStreams::Run(const v1::RunStreamRequest& request) {
  grpc::ByteBuffer message = Encode(request);
  std::shared_ptr<RawCall> stream;
  {
    const MutexLock lock(mutex_);
    if (!idle_.empty()) {
      stream = std::move(idle_.back());
      idle_.pop_back();
    }
  }
  // A stream that broke while idle has not sent the job, so a new one may.
  if (stream == nullptr || !stream->Write(message)) {
    stream = Open();
    if (stream == nullptr) return Closed();
    stream->Write(message);
  }
  message.Clear();
  const bool alone = waiting_calls++ == 0;
  const bool answered = stream->Read(message, alone ? poll_time_ : Duration::zero());
  --waiting_calls;
  if (!answered) return Ended(stream->Finish());
  v1::RunStreamResponse reply;
  if (!Decode(message, reply).ok()) return absl::InternalError("the server's answer is malformed");
  const MutexLock lock(mutex_);
  idle_.push_back(std::move(stream));
  return AnswerOf(reply);
}

void BlockingStreams::Close() {
  const MutexLock lock(mutex_);
  closed_ = true;
  for (const std::weak_ptr<RawCall>& each : all_) {
    if (const std::shared_ptr<RawCall> stream = each.lock()) stream->Cancel();
  }
}

std::shared_ptr<RawCall> BlockingStreams::Open() {
  auto stream = std::make_shared<RawCall>(rpc_, kRunStream, kNoDeadline);
  const MutexLock lock(mutex_);
  if (closed_) return nullptr;
  std::erase_if(all_, [](const std::weak_ptr<RawCall>& each) { return each.expired(); });
  all_.push_back(stream);
  return stream;
}

void SharedStream::Close() {
  const MutexLock closing(closing_);
  {
    const MutexLock lock(mutex_);
    closed_ = true;
    if (cancellable_ != nullptr) cancellable_->Cancel();
  }
  std::thread reader;
  {
    const MutexLock writing(writing_);
    reader = std::move(reader_);
  }
  if (reader.joinable()) reader.join();
}

void SharedStream::Start(const v1::RunStreamRequest& request, std::function<void(Answer)> done) {
  const MutexLock writing(writing_);
  if (broken_) {
    if (reader_.joinable()) reader_.join();
    stream_ = std::make_shared<JobStream>(rpc_);
  }
  {
    const MutexLock lock(mutex_);
    if (closed_) {
      done(Closed());
      return;
    }
    if (std::exchange(broken_, false)) {
      cancellable_ = stream_;
      reader_ = std::thread(&SharedStream::Read, this, std::ref(*stream_));
    }
    waiting_.emplace(request.id(), std::move(done));
  }
  // If this fails, so does the reader, which answers the job.
  stream_->Write(request);
}

void SharedStream::Cancel(uint64_t id) {
  v1::RunStreamRequest request;
  request.set_id(id);
  request.mutable_cancel();
  const MutexLock writing(writing_);
  if (!broken_) stream_->Write(request);
}

bool SharedStream::IsOpen() const {
  const MutexLock lock(mutex_);
  return cancellable_ != nullptr;
}

void SharedStream::Read(JobStream& stream) {
  for (v1::RunStreamResponse reply; stream.Read(reply);) {
    const MutexLock lock(mutex_);
    if (const auto job = waiting_.extract(reply.id())) job.mapped()(AnswerOf(reply));
  }
  const MutexLock writing(writing_);
  broken_ = true;
  const absl::Status status = Ended(stream.Finish());
  const MutexLock lock(mutex_);
  cancellable_.reset();
  for (const auto& [id, done] : std::exchange(waiting_, {})) done(status);
}

}  // namespace kernelwire::client
