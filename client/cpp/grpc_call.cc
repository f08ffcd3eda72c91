#include "client/cpp/grpc_call.h"

#include "base/status_macros.h"
#include "wire/grpc_transport.h"

namespace glm_offload {

GrpcCall::GrpcCall(std::shared_ptr<grpc::Channel> channel, const char* method,
                   const std::string& token)
    : channel_(std::move(channel)), method_(method) {
  if (!token.empty()) context_->AddMetadata("authorization", "Bearer " + token);
}

GrpcCall::~GrpcCall() {
  if (stream_ != nullptr && !ended_) {
    context_->TryCancel();
    Patience endless(absl::InfiniteFuture());
    EndStream(endless).IgnoreError();
  }
  stream_.reset();
  context_.reset();
  events_.Shutdown();
  void* tag = nullptr;
  bool ok = false;
  while (events_.Next(&tag, &ok)) {
  }
}

absl::StatusOr<grpc::ByteBuffer> GrpcCall::CallOnce(const grpc::ByteBuffer& request,
                                                    Patience& patience, absl::Duration spin) {
  // A little late, so that a timeout is always reported in our own words.
  context_->set_deadline(absl::ToChronoTime(patience.deadline() + absl::Milliseconds(10)));
  const auto call =
      grpc::GenericStub(channel_).PrepareUnaryCall(&*context_, method_, request, &events_);
  call->StartCall();
  grpc::ByteBuffer reply;
  grpc::Status status;
  call->Finish(&reply, &status, this);
  Await(1, patience, spin);
  RETURN_IF_ERROR(gave_up_);
  RETURN_IF_ERROR(wire::FromGrpc(status));
  return reply;
}

absl::StatusOr<grpc::ByteBuffer> GrpcCall::Exchange(const grpc::ByteBuffer& request,
                                                    Patience& patience, absl::Duration spin) {
  if (stream_ == nullptr) {
    stream_ = grpc::GenericStub(channel_).PrepareCall(&*context_, method_, &events_);
    // Sent with the first request.
    context_->set_initial_metadata_corked(true);
    stream_->StartCall(this);
  }
  grpc::ByteBuffer reply;
  stream_->Write(request, this);
  stream_->Read(&reply, this);
  if (!Await(2, patience, spin)) return EndStream(patience);
  return reply;
}

bool GrpcCall::Await(int operations, Patience& patience, absl::Duration spin) {
  bool all_ok = true;
  const auto wait = [&](absl::Time until) {
    void* tag = nullptr;
    bool ok = false;
    if (events_.AsyncNext(&tag, &ok, absl::ToChronoTime(until)) ==
        grpc::CompletionQueue::GOT_EVENT) {
      all_ok &= ok;
      --operations;
    }
    return operations == 0;
  };
  gave_up_ = patience.Await(wait, spin);
  if (gave_up_.ok()) return all_ok;
  context_->TryCancel();
  while (!wait(absl::InfiniteFuture())) {
  }
  return false;
}

absl::Status GrpcCall::EndStream(Patience& patience) {
  ended_ = true;
  grpc::Status status;
  stream_->Finish(&status, this);
  Await(1, patience);
  RETURN_IF_ERROR(gave_up_);
  if (status.ok()) return absl::UnavailableError("the server ended the stream without an answer");
  return wire::FromGrpc(status);
}

}  // namespace glm_offload
