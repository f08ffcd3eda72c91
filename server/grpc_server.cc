#include "server/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <optional>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/synchronization/notification.h"
#include "base/status_macros.h"
#include "glm_offload/v1/dense_layer.grpc.pb.h"
#include "server/access.h"
#include "wire/grpc_transport.h"

namespace glm_offload {
namespace {

using grpc::ByteBuffer;
using grpc::CallbackServerContext;

// What every RPC needs to know of the server and its caller.
class Session {
 public:
  Session(CallbackServerContext& context, const std::string& token, ServerState& state,
          Metrics& metrics)
      : state_(state), metrics_(metrics) {
    const auto header = context.client_metadata().find("authorization");
    access_ = CheckBearerToken(
        token, header == context.client_metadata().end()
                   ? absl::string_view()
                   : absl::string_view(header->second.data(), header->second.size()));
    caller_.local = IsLocalAddress(context.peer());
    if (context.deadline() != std::chrono::system_clock::time_point::max()) {
      caller_.deadline = absl::FromChrono(context.deadline());
    }
  }

  const absl::Status& access() const { return access_; }
  const Engine::Caller& caller() const { return caller_; }
  ServerState& state() const { return state_; }
  void CountRefusal(const absl::Status& status) const {
    metrics_.RecordRequest(std::nullopt, status.code(), {});
  }

  absl::StatusOr<ServerState::Pass> Enter() const {
    RETURN_IF_ERROR(access_);
    return state_.Enter();
  }

 private:
  ServerState& state_;
  Metrics& metrics_;
  absl::Status access_;
  Engine::Caller caller_;
};

// The part of ForwardDense that is the same for single calls and streams.
template <typename Reactor>
class Forwarder : public Reactor {
 public:
  explicit Forwarder(Session session) : session_(std::move(session)) {}

  void OnCancel() final {
    cancelled_ = true;
    if (Engine* engine = session_.state().engine()) engine->Cancel(this);
  }
  void OnDone() final { delete this; }

 protected:
  virtual void Send(ByteBuffer reply) = 0;

  void Forward(ByteBuffer& request) {
    absl::StatusOr<ServerState::Pass> pass = session_.Enter();
    if (!pass.ok()) return Refuse(pass.status());
    Engine& engine = **pass;
    pass_ = *std::move(pass);
    Engine::Caller caller = session_.caller();
    caller.key = this;
    engine.Forward(wire::Received(request).pieces(), caller,
                   [this](absl::StatusOr<Engine::Reply> reply) {
                     if (!reply.ok()) return this->Finish(wire::ToGrpc(reply.status()));
                     Send(wire::Assemble(reply->prefix, reply->data, std::move(reply->owner)));
                   });
    // OnCancel may have run before the request reached the queue.
    if (cancelled_) engine.Cancel(this);
  }

  void Refuse(const absl::Status& status) {
    session_.CountRefusal(status);
    this->Finish(wire::ToGrpc(status));
  }

  const Session session_;
  ServerState::Pass pass_;  // Held until the reply is written.

 private:
  std::atomic<bool> cancelled_ = false;
};

class SingleCall final : public Forwarder<grpc::ServerUnaryReactor> {
 public:
  SingleCall(Session session, ByteBuffer& request, ByteBuffer& response)
      : Forwarder(std::move(session)), response_(response) {
    Forward(request);
  }

 private:
  void Send(ByteBuffer reply) override {
    response_.Swap(&reply);
    Finish(grpc::Status::OK);
  }

  ByteBuffer& response_;
};

class CallStream final : public Forwarder<grpc::ServerBidiReactor<ByteBuffer, ByteBuffer>> {
 public:
  explicit CallStream(Session session) : Forwarder(std::move(session)) {
    session_.access().ok() ? StartRead(&request_) : Refuse(session_.access());
  }

  void OnReadDone(bool ok) override { ok ? Forward(request_) : Finish(grpc::Status::OK); }

  void OnWriteDone(bool ok) override {
    reply_.Clear();
    pass_.reset();
    ok ? StartRead(&request_) : Finish(grpc::Status::CANCELLED);
  }

 private:
  void Send(ByteBuffer reply) override {
    reply_.Swap(&reply);
    StartWrite(&reply_);
  }

  ByteBuffer request_;
  ByteBuffer reply_;
};

// Keeps a device region open for as long as its call lasts.
class RegionLease final : public grpc::ServerWriteReactor<v1::DeviceRegion> {
 public:
  RegionLease(const Session& session, int64_t bytes) {
    if (const absl::Status status = Open(session, bytes); status.ok()) {
      StartWrite(&region_);
    } else {
      Finish(wire::ToGrpc(status));
    }
  }

  void OnCancel() override {
    if (engine_ != nullptr) Finish(grpc::Status::CANCELLED);
  }

  void OnDone() override {
    if (engine_ != nullptr) engine_->CloseRegion(region_.id());
    delete this;
  }

 private:
  absl::Status Open(const Session& session, int64_t bytes) {
    ASSIGN_OR_RETURN(const ServerState::Pass engine, session.Enter());
    ASSIGN_OR_RETURN(region_, engine->OpenRegion(bytes, session.caller()));
    engine_ = engine.get();
    return absl::OkStatus();
  }

  Engine* engine_ = nullptr;
  v1::DeviceRegion region_;
};

// Raw methods hand over gRPC's own slices, so that tensors are not copied through protobuf.
using Api = v1::DenseLayerService;
using Methods = Api::WithRawCallbackMethod_ForwardDense<
    Api::WithRawCallbackMethod_ForwardDenseStream<Api::WithCallbackMethod_GetModelInfo<
        Api::WithCallbackMethod_OpenDeviceRegion<Api::Service>>>>;

class Service final : public Methods {
 public:
  Service(std::string token, ServerState& state, Metrics& metrics)
      : token_(std::move(token)), state_(state), metrics_(metrics) {}

  grpc::ServerUnaryReactor* ForwardDense(CallbackServerContext* context, const ByteBuffer* request,
                                         ByteBuffer* response) override {
    // Taking the request's slices frees them once gathered, rather than when the call ends.
    return new SingleCall(SessionOf(context), *const_cast<ByteBuffer*>(request), *response);
  }

  grpc::ServerBidiReactor<ByteBuffer, ByteBuffer>* ForwardDenseStream(
      CallbackServerContext* context) override {
    return new CallStream(SessionOf(context));
  }

  grpc::ServerUnaryReactor* GetModelInfo(CallbackServerContext* context,
                                         const v1::GetModelInfoRequest* /*request*/,
                                         v1::ModelInfo* info) override {
    const absl::StatusOr<ServerState::Pass> engine = SessionOf(context).Enter();
    if (engine.ok()) *info = (*engine)->info();
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(wire::ToGrpc(engine.status()));
    return reactor;
  }

  grpc::ServerWriteReactor<v1::DeviceRegion>* OpenDeviceRegion(
      CallbackServerContext* context, const v1::OpenDeviceRegionRequest* request) override {
    return new RegionLease(SessionOf(context), request->size_bytes());
  }

 private:
  Session SessionOf(CallbackServerContext* context) { return {*context, token_, state_, metrics_}; }

  const std::string token_;
  ServerState& state_;
  Metrics& metrics_;
};

// gRPC would delete a running server's socket file and take its place.
bool IsLiveUnixSocket(absl::string_view address) {
  if (!absl::ConsumePrefix(&address, "unix:")) return false;
  sockaddr_un name{.sun_family = AF_UNIX};
  address.copy(name.sun_path, sizeof(name.sun_path) - 1);
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
  const absl::Cleanup closer = [probe] { close(probe); };
  return connect(probe, reinterpret_cast<sockaddr*>(&name), sizeof(name)) == 0;
}

// gRPC 1.51's callback threads sleep for 100 ms after each second with no event, which would stall
// one in eleven calls to a quiet server. A call within the process keeps one of them awake.
class Heartbeat {
 public:
  explicit Heartbeat(grpc::Server& server)
      : thread_([this, stub = Api::NewStub(server.InProcessChannel({}))] {
          while (!stop_.WaitForNotificationWithTimeout(absl::Milliseconds(500))) {
            grpc::ClientContext context;
            v1::ModelInfo info;
            static_cast<void>(stub->GetModelInfo(&context, {}, &info));
          }
        }) {}
  ~Heartbeat() { stop_.Notify(); }

 private:
  absl::Notification stop_;
  std::jthread thread_;
};

class RunningServer final : public GrpcServer {
 public:
  RunningServer(const Options& options, ServerState& state, Metrics& metrics)
      : service_(options.token, state, metrics), address_(options.address) {}

  ~RunningServer() override {
    heartbeat_.reset();
    // Idle streams never end by themselves. The grace is for replies still in the socket.
    constexpr std::chrono::milliseconds kGrace(200);
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now() + kGrace);
  }

  absl::Status Listen(int64_t max_request_bytes) {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    int port = 0;
    builder.AddListeningPort(address_, grpc::InsecureServerCredentials(), &port);
    builder.RegisterService(&service_);
    builder.SetMaxReceiveMessageSize(max_request_bytes + wire::kMaxEnvelopeBytes);
    // By default a second server would silently share the port.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);

    if (!IsLiveUnixSocket(address_)) server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      return absl::UnavailableError(absl::StrCat("cannot listen for gRPC on ", address_,
                                                 ": it is in use, or not an address of this host"));
    }
    SetServing(false);
    heartbeat_.emplace(*server_);
    if (absl::EndsWith(address_, ":0"))
      address_.replace(address_.size() - 1, 1, absl::StrCat(port));
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }

  void SetServing(bool serving) override {
    for (const char* service : {"", Api::service_full_name()}) {
      server_->GetHealthCheckService()->SetServingStatus(service, serving);
    }
  }

 private:
  Service service_;
  std::string address_;
  std::unique_ptr<grpc::Server> server_;
  std::optional<Heartbeat> heartbeat_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const Options& options,
                                                              ServerState& state,
                                                              Metrics& metrics) {
  auto server = std::make_unique<RunningServer>(options, state, metrics);
  RETURN_IF_ERROR(server->Listen(options.max_request_bytes));
  return server;
}

}  // namespace glm_offload
