// Every method is registered as a stream of raw bytes, which is the same on the wire as a unary
// one. gRPC then reads no request until its caller has been checked, and hands over its own slices.
#include "server/grpc_service.h"

#include <grpcpp/grpcpp.h>
#include <grpcpp/impl/codegen/server_callback_handlers.h>

#include <atomic>

#include "server/access.h"
#include "wire/grpc_transport.h"

namespace glm_offload {
namespace {

using grpc::ByteBuffer;
using grpc::CallbackServerContext;
using Reactor = grpc::ServerBidiReactor<ByteBuffer, ByteBuffer>;

absl::string_view Header(const CallbackServerContext& context, const char* name) {
  const auto found = context.client_metadata().find(name);
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

Caller CallerOf(const CallbackServerContext& context) {
  Caller caller{.peer = context.peer(),
                .request_id = std::string(Header(context, "x-request-id")),
                .traceparent = std::string(Header(context, "traceparent"))};
  caller.local = IsLocalAddress(caller.peer);
  if (context.deadline() != std::chrono::system_clock::time_point::max()) {
    caller.deadline = absl::FromChrono(context.deadline());
  }
  return caller;
}

// gRPC has told the caller which it was, and does not tell us.
absl::Status NoRequest() {
  return absl::CancelledError(
      "no whole request arrived: it was cancelled, too large, or shed to free gRPC's buffers");
}

class TensorCall final : public Reactor {
 public:
  TensorCall(const Method& method, Caller caller, const absl::Status& access, ServerState& state,
             Reporter& reporter)
      : caller_(std::move(caller)),
        protocol_(method.new_protocol()),
        many_requests_(method.many_requests),
        state_(state),
        reporter_(reporter) {
    access.ok() ? StartRead(&request_) : Refuse(access);
  }

  void OnReadDone(bool ok) override {
    if (!ok) return many_requests_ ? Finish(grpc::Status::OK) : Refuse(NoRequest());
    if (const absl::Status status = Forward(); !status.ok()) Refuse(status);
  }

  void OnWriteDone(bool ok) override {
    reply_.Clear();
    pass_.reset();
    ok ? StartRead(&request_) : Finish(grpc::Status::CANCELLED);
  }

  void OnCancel() override {
    cancelled_ = true;
    if (Engine* engine = state_.engine()) engine->Cancel(caller_);
  }

  void OnDone() override { delete this; }

 private:
  absl::Status Forward() {
    const wire::Received received(request_);
    ASSIGN_OR_RETURN(Engine::Request request, protocol_->Decode(received.pieces()));
    ASSIGN_OR_RETURN(pass_, state_.Enter());
    Engine& engine = *pass_;
    engine.Forward(std::move(request), caller_,
                   [this](absl::StatusOr<Engine::Reply> reply) { Send(std::move(reply)); });
    // OnCancel may have run before the request reached the queue.
    if (cancelled_) engine.Cancel(caller_);
    return absl::OkStatus();
  }

  void Send(absl::StatusOr<Engine::Reply> reply) {
    if (!reply.ok()) return Finish(wire::ToGrpc(reply.status()));
    ByteBuffer bytes =
        wire::Assemble(protocol_->EncodePrefix(std::move(reply->message), reply->data.size()),
                       reply->data, std::move(reply->owner));
    reply_.Swap(&bytes);
    many_requests_ ? StartWrite(&reply_) : StartWriteAndFinish(&reply_, {}, grpc::Status::OK);
  }

  void Refuse(const absl::Status& status) {
    reporter_.Record(caller_, status, {.id = protocol_->request_id()});
    Finish(wire::ToGrpc(status));
  }

  const Caller caller_;
  const std::unique_ptr<TensorProtocol> protocol_;
  const bool many_requests_;
  ServerState& state_;
  Reporter& reporter_;
  ServerState::Pass pass_;  // Held until the reply is written.
  std::atomic<bool> cancelled_ = false;
  ByteBuffer request_;
  ByteBuffer reply_;
};

class SmallCall final : public Reactor {
 public:
  SmallCall(const Method& method, Caller caller, const absl::Status& access)
      : method_(method), caller_(std::move(caller)) {
    access.ok() ? StartRead(&request_) : Finish(wire::ToGrpc(access));
  }

  void OnReadDone(bool ok) override {
    absl::StatusOr<SmallReply> reply =
        ok ? method_.answer(wire::Received(request_).pieces(), caller_) : NoRequest();
    if (!reply.ok()) return Finish(wire::ToGrpc(reply.status()));
    ByteBuffer bytes = wire::Assemble(reply->bytes, {});
    reply_.Swap(&bytes);
    lease_ = std::move(reply->lease);
    lease_ != nullptr ? StartWrite(&reply_) : StartWriteAndFinish(&reply_, {}, grpc::Status::OK);
  }

  // A lease ends after both of these, which come in either order.
  void OnWriteDone(bool /*ok*/) override { EndLeaseIfSecond(); }
  void OnCancel() override { EndLeaseIfSecond(); }

  void OnDone() override { delete this; }

 private:
  void EndLeaseIfSecond() {
    if (first_came_.exchange(true)) Finish(grpc::Status::CANCELLED);
  }

  const Method& method_;
  const Caller caller_;
  std::shared_ptr<void> lease_;
  std::atomic<bool> first_came_ = false;
  ByteBuffer request_;
  ByteBuffer reply_;
};

class Service final : public grpc::Service {
 public:
  Service(Api api, std::string token, ServerState& state, Reporter& reporter)
      : api_(std::move(api)), token_(std::move(token)), state_(state), reporter_(reporter) {
    // As a generated service does.
    using namespace grpc::internal;
    int index = 0;
    for (const Method& method : api_) {
      AddMethod(new RpcServiceMethod(method.path, RpcMethod::BIDI_STREAMING, nullptr));
      MarkMethodRawCallback(index++, new CallbackBidiHandler<ByteBuffer, ByteBuffer>(
                                         [this, &method](CallbackServerContext* context) {
                                           return Start(method, *context);
                                         }));
    }
  }

 private:
  Reactor* Start(const Method& method, const CallbackServerContext& context) {
    const absl::Status access = method.needs_credentials
                                    ? CheckBearerToken(token_, Header(context, "authorization"))
                                    : absl::OkStatus();
    if (method.answer) return new SmallCall(method, CallerOf(context), access);
    return new TensorCall(method, CallerOf(context), access, state_, reporter_);
  }

  const Api api_;
  const std::string token_;
  ServerState& state_;
  Reporter& reporter_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewGrpcService(Api api, std::string token, ServerState& state,
                                              Reporter& reporter) {
  return std::make_unique<Service>(std::move(api), std::move(token), state, reporter);
}

}  // namespace glm_offload
