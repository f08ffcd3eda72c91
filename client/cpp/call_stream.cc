#include "client/cpp/call_stream.h"

#include <utility>

#include "absl/time/clock.h"
#include "wire/grpc_transport.h"

namespace glm_offload {

CallStream::CallStream(const std::shared_ptr<grpc::Channel>& channel,
                       std::unique_ptr<grpc::ClientContext> context)
    : context_(std::move(context)),
      stream_(grpc::GenericStub(channel).PrepareCall(
          context_.get(), "/glm_offload.v1.DenseLayerService/ForwardDenseStream", &events_)) {}

CallStream::~CallStream() {
  if (started_ && !finished_) {
    context_->TryCancel();
    Finish(absl::InfiniteFuture()).IgnoreError();
  }
  stream_.reset();
  context_.reset();
  events_.Shutdown();
  void* tag = nullptr;
  bool ok = false;
  while (events_.Next(&tag, &ok)) {
  }
}

absl::StatusOr<grpc::ByteBuffer> CallStream::Exchange(const grpc::ByteBuffer& request,
                                                      absl::Time deadline, absl::Duration spin) {
  if (!std::exchange(started_, true)) {
    stream_->StartCall(this);
    if (!Await(1, deadline)) return Finish(deadline);
  }
  grpc::ByteBuffer reply;
  stream_->Write(request, this);
  stream_->Read(&reply, this);
  if (!Await(2, deadline, absl::Now() + spin)) return Finish(deadline);
  return reply;
}

bool CallStream::Await(int operations, absl::Time deadline, absl::Time spin_until) {
  bool all_ok = true;
  while (operations > 0) {
    const bool spinning = absl::Now() < spin_until;
    const absl::Time until = spinning     ? absl::UnixEpoch()
                             : timed_out_ ? absl::InfiniteFuture()
                                          : deadline;
    void* tag = nullptr;
    bool ok = false;
    if (events_.AsyncNext(&tag, &ok, absl::ToChronoTime(until)) ==
        grpc::CompletionQueue::GOT_EVENT) {
      all_ok &= ok;
      --operations;
    } else if (!spinning) {
      timed_out_ = true;
      context_->TryCancel();
    }
  }
  return all_ok && !timed_out_;
}

absl::Status CallStream::Finish(absl::Time deadline) {
  finished_ = true;
  grpc::Status status;
  stream_->Finish(&status, this);
  Await(1, deadline);
  if (timed_out_)
    return absl::DeadlineExceededError("the server did not answer within the timeout");
  if (status.ok()) return absl::UnavailableError("the server ended the stream without an answer");
  return wire::FromGrpc(status);
}

}  // namespace glm_offload
