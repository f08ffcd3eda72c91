#include "server/grpc/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>

#include <climits>
#include <future>

#include "base/periodic_thread.h"
#include "server/api/dense_layer_api.h"
#include "server/direct/direct_server.h"
#include "server/direct/shared_memory_link.h"
#include "server/direct/socket_link.h"
#include "server/grpc/grpc_service.h"
#include "server/grpc/listener.h"
#include "server/grpc/shed_calls.h"
#include "server/kserve/kserve_api.h"
#include "wire/grpc_transport.h"
#include "wire/local_socket.h"
#include "wire/tls.h"

namespace glm_offload {
namespace {

constexpr absl::Duration kKeepaliveTimeout = absl::Seconds(20);

// gRPC 1.51's callback threads sleep for 100 ms after each second with no event, which would stall
// one in eleven calls to a quiet server. A call within the process keeps one of them awake.
constexpr bool kNeedsHeartbeat = GLM_GRPC_MINOR_VERSION < 83;
constexpr absl::Duration kUpkeepPeriod = absl::Milliseconds(800);

void SendHeartbeat(const std::shared_ptr<grpc::Channel>& in_process) {
  grpc::ClientContext context;
  const grpc::ByteBuffer request = wire::Assemble("", {});
  grpc::ByteBuffer reply;
  const auto done = std::make_shared<std::promise<void>>();
  grpc::GenericStub(in_process)
      .UnaryCall(&context, "/inference.GRPCInferenceService/ServerLive", {}, &request, &reply,
                 [done](const grpc::Status&) { done->set_value(); });
  done->get_future().wait();
}

void SetLimits(const GrpcServer::Options& options, grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(options.max_request_bytes + wire::kMaxEnvelopeBytes);
  // Past this gRPC sheds calls with RESOURCE_EXHAUSTED. Only reflection uses the threads.
  builder.SetResourceQuota(
      grpc::ResourceQuota().Resize(options.max_transport_bytes).SetMaxThreads(8));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 1024);

  // A request is inflated outside every limit, and activations barely compress.
  for (const auto algorithm : {GRPC_COMPRESS_DEFLATE, GRPC_COMPRESS_GZIP}) {
    builder.SetCompressionAlgorithmSupportStatus(algorithm, false);
  }
}

void SetConnectionRules(const GrpcServer::Options& options, grpc::ServerBuilder& builder) {
  const auto set = [&](const char* name, absl::Duration time) {
    builder.AddChannelArgument(
        name, static_cast<int>(std::min<int64_t>(absl::ToInt64Milliseconds(time), INT_MAX)));
  };
  // Finds callers whose node has vanished, and keeps load balancers from dropping idle ones.
  set(GRPC_ARG_KEEPALIVE_TIME_MS, absl::Seconds(60));
  set(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveTimeout);
  // Well under the 5 s that the manual allows, since timers and networks jitter.
  set(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, absl::Seconds(1));
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // A caller that reconnects resolves our name again, and finds new replicas. Open calls go on.
  set(GRPC_ARG_MAX_CONNECTION_AGE_MS, options.max_connection_age);
}

class RunningServer final : public GrpcServer {
 public:
  RunningServer(const Options& options, ServerState& state, Reporter& reporter)
      : options_(options), context_{*options.keyring, state, reporter} {}

  ~RunningServer() override {
    upkeep_.reset();
    listener_.reset();
    local_listener_.reset();
    direct_.reset();
    // Idle streams never end by themselves. The grace is for replies still in the socket.
    constexpr std::chrono::milliseconds kGrace(200);
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now() + kGrace);
  }

  absl::Status Listen() {
    ASSIGN_OR_RETURN(listener_, Listener::Open(options_.address, kKeepaliveTimeout));
    if (options_.tls) {
      ASSIGN_OR_RETURN(tls_, wire::TlsContext::Create(wire::Role::kServer, *options_.tls));
    }
    ASSIGN_OR_RETURN(direct_, DirectServer::Start(context_.state, context_.reporter));
    if (options_.max_shared_bytes > 0) RETURN_IF_ERROR(ShareMemory());
    RETURN_IF_ERROR(StartGrpc());
    SetServing(false);
    const auto upkeep = [this, in_process = server_->InProcessChannel({})] {
      if (kNeedsHeartbeat) SendHeartbeat(in_process);
      DropUnreadRepliesIfQueueIsFull();
      CountUnclaimedShedCalls();
    };
    ASSIGN_OR_RETURN(upkeep_, PeriodicThread::Start("gRPC upkeep", kUpkeepPeriod, upkeep));
    return listener_->Start([this](int listening_socket, FileDescriptor connection) {
      if (IsDirectConnection(connection)) {
        if (!options_.direct_connections) return;
        return direct_->Serve(NewSocketLink(std::move(connection), context_.keyring, tls_.get(),
                                            options_.unread_reply_timeout));
      }
      grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters;
      parameters.listener_fd = listening_socket;
      parameters.fd = connection.release();
      acceptor_->HandleNewConnection(&parameters);
    });
  }

  const std::string& address() const override { return listener_->address(); }

  void SetServing(bool serving) override {
    for (const char* service :
         {"", "glm_offload.v1.DenseLayerService", "inference.GRPCInferenceService"}) {
      server_->GetHealthCheckService()->SetServingStatus(service, serving);
    }
  }

 private:
  absl::Status ShareMemory() {
    ASSIGN_OR_RETURN(shared_memory_, SharedMemoryHost::Create(options_.max_shared_bytes,
                                                              context_.keyring, context_.state));
    const std::string target = wire::LocalSocketTarget(shared_memory_->ticket().socket_name());
    ASSIGN_OR_RETURN(local_listener_, Listener::Open(target, kKeepaliveTimeout, SOCK_SEQPACKET));
    return local_listener_->Start([this](int /*listening_socket*/, FileDescriptor connection) {
      direct_->Serve(shared_memory_->NewLink(std::move(connection)));
    });
  }

  absl::Status StartGrpc() {
    RETURN_IF_ERROR(wire::InitializeGrpc(wire::Role::kServer));
    const std::shared_ptr<grpc::ServerCredentials> credentials =
        options_.tls ? wire::ServerTls(*options_.tls) : grpc::InsecureServerCredentials();
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, credentials);
    const v1::SharedMemoryTicket* ticket = shared_memory_ ? &shared_memory_->ticket() : nullptr;
    for (const Api& api :
         {DenseLayerApi(context_.state, ticket), KServeApi(context_.state, context_.reporter)}) {
      builder.RegisterService(services_.emplace_back(NewGrpcService(api, context_)).get());
    }
    SetLimits(options_, builder);
    SetConnectionRules(options_, builder);
    server_ = builder.BuildAndStart();
    return server_ != nullptr ? absl::OkStatus() : absl::InternalError("cannot start gRPC");
  }

  void DropUnreadRepliesIfQueueIsFull() {
    const Engine* engine = context_.state.engine();
    const int64_t refusals = engine == nullptr ? 0 : engine->refusals();
    if (std::exchange(seen_refusals_, refusals) == refusals) return;
    context_.unread_replies.CancelOlderThan(options_.unread_reply_timeout);
  }

  // Those that had not reached a handler, were past it, or were streams between two requests.
  void CountUnclaimedShedCalls() {
    for (absl::Status shed; !(shed = TakeShedCall()).ok();) {
      context_.reporter.RecordRequest({.peer = "unknown"}, shed, {});
    }
  }

  const Options options_;
  ServiceContext context_;
  std::shared_ptr<wire::TlsContext> tls_;
  std::unique_ptr<SharedMemoryHost> shared_memory_;
  std::unique_ptr<DirectServer> direct_;
  std::unique_ptr<Listener> local_listener_;
  std::vector<std::unique_ptr<grpc::Service>> services_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
  std::unique_ptr<Listener> listener_;
  int64_t seen_refusals_ = 0;  // Only upkeep_ uses it.
  std::unique_ptr<PeriodicThread> upkeep_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const Options& options,
                                                              ServerState& state,
                                                              Reporter& reporter) {
  auto server = std::make_unique<RunningServer>(options, state, reporter);
  RETURN_IF_ERROR(server->Listen());
  return server;
}

}  // namespace glm_offload
