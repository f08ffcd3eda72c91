// Every method is registered as a stream of raw bytes, which is the same on the wire as a unary
// one. gRPC then reads no request until its caller has been checked, and hands over its own slices.
#include "server/grpc/grpc_service.h"

#include <grpc/grpc_security.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/impl/codegen/server_callback_handlers.h>

#include <atomic>
#include <mutex>

#include "base/socket_address.h"
#include "engine/session.h"
#include "server/grpc/shed_calls.h"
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

// Peers on a Unix socket have no names, but each connection has its own authentication context.
uint64_t ConnectionOf(CallbackServerContext& context) {
  grpc_auth_context* identity = grpc_call_auth_context(context.c_call());
  const auto number = reinterpret_cast<uintptr_t>(identity);
  grpc_auth_context_release(identity);
  return number;
}

Caller CallerOf(CallbackServerContext& context) {
  Caller caller{.connection = ConnectionOf(context),
                .peer = context.peer(),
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
  return absl::CancelledError("no whole request arrived: it was cancelled or too large");
}

// Ends a call when its token is revoked.
class Revocation {
 public:
  Revocation(const Caller& caller, grpc_call* call)
      : callback_(caller.credential.revoked, [call] { Cancel(call); }) {}

 private:
  static void Cancel(grpc_call* call) {
    // Cancelling may destroy the reactor, and with it this object, on this thread.
    grpc_call_ref(call);
    grpc_call_cancel_with_status(call, GRPC_STATUS_UNAUTHENTICATED,
                                 std::string(RevokedError().message()).c_str(), nullptr);
    grpc_call_unref(call);
  }

  std::stop_callback<std::function<void()>> callback_;
};

class TensorCall final : public Reactor {
 public:
  TensorCall(const Method& method, grpc_call* call, Caller caller, const absl::Status& access,
             ServiceContext& service)
      : call_(call),
        unread_replies_(service.unread_replies),
        session_(std::make_shared<Session>(std::move(caller), service.state, service.reporter)),
        protocol_(method.new_protocol()),
        many_requests_(method.many_requests) {
    access.ok() ? StartRead(&request_) : Refuse(access);
  }

  void OnReadDone(bool ok) override {
    if (!ok) return FinishBetweenRequests(many_requests_);
    const wire::Received received(request_);
    absl::StatusOr<TensorRequest> request = protocol_->Decode(received.pieces());
    if (!request.ok()) return Refuse(request.status());
    session_->Forward(*std::move(request), std::bind_front(&TensorCall::Send, this));
  }

  void OnWriteDone(bool ok) override {
    unread_.reset();
    reply_.Clear();
    pass_.reset();
    ok ? StartRead(&request_) : FinishBetweenRequests(/*may_end=*/true);
  }

  void OnCancel() override {
    if (!counted_) CancelSession().IgnoreError();
  }
  void OnDone() override { delete this; }

 private:
  // Returns why the call has ended. It cannot have been shed if the caller may have ended it.
  absl::Status CancelSession(bool may_be_shed = true) {
    std::call_once(asked_why_, [&] {
      if (session_->caller().credential.revoked.stop_requested()) {
        ended_by_server_ = RevokedError();
      } else if (may_be_shed) {
        ended_by_server_ = TakeShedCall();
      }
    });
    return session_->Cancel(ended_by_server_);
  }

  // It is no failure if the caller ends a call that `may_end` here.
  void FinishBetweenRequests(bool may_end) {
    const absl::Status reason = CancelSession(/*may_be_shed=*/!may_end);
    if (may_end && ended_by_server_.ok()) return Finish(grpc::Status::OK);
    Refuse(absl::IsCancelled(reason) ? NoRequest() : reason);
  }

  void Send(absl::StatusOr<TensorReply> reply, ServerState::Pass pass) {
    pass_ = std::move(pass);
    counted_ = !reply.ok() || !many_requests_;
    if (!reply.ok()) return Finish(wire::ToGrpc(reply.status()));
    ByteBuffer bytes =
        wire::Assemble(protocol_->EncodePrefix(std::move(reply->message), reply->data.size()),
                       reply->data, std::move(reply->owner));
    reply_.Swap(&bytes);
    unread_.emplace(unread_replies_, call_);
    many_requests_ ? StartWrite(&reply_) : StartWriteAndFinish(&reply_, {}, grpc::Status::OK);
  }

  void Refuse(const absl::Status& status) {
    counted_ = true;
    session_->Refuse(status, protocol_->request_id());
    Finish(wire::ToGrpc(status));
  }

  grpc_call* const call_;
  UnreadReplies& unread_replies_;
  const std::shared_ptr<Session> session_;
  const std::unique_ptr<TensorProtocol> protocol_;
  const bool many_requests_;
  ServerState::Pass pass_;
  ByteBuffer request_;
  ByteBuffer reply_;
  std::optional<UnreadReplies::Entry> unread_;
  std::atomic<bool> counted_ = false;  // The last request has been, however the call now ends.
  std::once_flag asked_why_;
  absl::Status ended_by_server_;
  const Revocation revocation_{session_->caller(), call_};
};

class SmallCall final : public Reactor {
 public:
  SmallCall(const Method& method, grpc_call* call, Caller caller, const absl::Status& access,
            Reporter& reporter)
      : method_(method),
        caller_(std::move(caller)),
        reporter_(reporter),
        revocation_(caller_, call) {
    access.ok() ? StartRead(&request_) : Refuse(access);
  }

  void OnReadDone(bool ok) override {
    absl::StatusOr<SmallReply> reply =
        ok ? method_.answer(wire::Received(request_).pieces(), caller_) : NoRequest();
    if (!reply.ok()) return Refuse(reply.status());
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
  void Refuse(const absl::Status& status) {
    // A client that is refused here never sends the tensor that would have been counted. Other
    // errors are the usual answers to one that waits for the model or asks what is on offer.
    if (absl::IsUnauthenticated(status) || absl::IsFailedPrecondition(status)) {
      reporter_.RecordRequest(caller_, status, {});
    }
    Finish(wire::ToGrpc(status));
  }

  void EndLeaseIfSecond() {
    if (first_came_.exchange(true)) Finish(grpc::Status::CANCELLED);
  }

  const Method& method_;
  const Caller caller_;
  Reporter& reporter_;
  const Revocation revocation_;
  std::shared_ptr<void> lease_;
  std::atomic<bool> first_came_ = false;
  ByteBuffer request_;
  ByteBuffer reply_;
};

class Service final : public grpc::Service {
 public:
  Service(Api api, ServiceContext& context) : api_(std::move(api)), context_(context) {
    // As a generated service does. The public generic service would hide the methods from
    // reflection, and a generated unary method reads its request before we can check the token.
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
  Reactor* Start(const Method& method, CallbackServerContext& call) {
    Caller caller = CallerOf(call);
    const absl::StatusOr<Credential> access =
        method.needs_credentials ? context_.keyring.CheckHeader(Header(call, "authorization"))
                                 : Credential();
    if (access.ok()) caller.credential = *access;
    if (method.answer) {
      return new SmallCall(method, call.c_call(), std::move(caller), access.status(),
                           context_.reporter);
    }
    return new TensorCall(method, call.c_call(), std::move(caller), access.status(), context_);
  }

  const Api api_;
  ServiceContext& context_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewGrpcService(Api api, ServiceContext& context) {
  return std::make_unique<Service>(std::move(api), context);
}

}  // namespace glm_offload
