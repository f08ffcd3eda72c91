#include "client/cpp/transport/endpoint.h"

#include <grpcpp/create_channel.h>

#include <algorithm>

#include "base/socket_address.h"
#include "base/status_macros.h"
#include "wire/grpc_call.h"
#include "wire/grpc_transport.h"
#include "wire/resolver.h"
#include "wire/tls.h"

namespace glm_offload {
namespace {

// A proxy that reads HTTP/2 logs each attempt as a bad request.
constexpr absl::Duration kDirectRetryPeriod = absl::Minutes(1);

}  // namespace

Endpoint::Endpoint(std::string address, std::string authority, const ClientOptions& options,
                   Credentials credentials)
    : address_(std::move(address)),
      authority_(std::move(authority)),
      options_(options),
      credentials_(std::move(credentials)),
      channels_(std::max(options.connections, 1)) {}

bool Endpoint::may_share_memory() const {
  return options_.shared_memory && IsLocalAddress(address_);
}

std::string Endpoint::TlsName() const {
  if (options_.tls && !options_.tls->server_name.empty()) return HostOf(options_.tls->server_name);
  if (!authority_.empty()) return HostOf(authority_);
  const absl::StatusOr<SocketAddress> address = ParseTarget(address_);
  return address.ok() && address->family() != AF_UNIX ? HostOf(address->ToString()) : "localhost";
}

std::optional<SocketAddress> Endpoint::DirectAddress() {
  const absl::StatusOr<SocketAddress> address = ParseTarget(address_);
  const MutexLock lock(mutex_);
  if (!address.ok() || wire::UsesProxy(address_) ||
      absl::Now() < direct_refused_at_ + kDirectRetryPeriod) {
    return std::nullopt;
  }
  return *address;
}

void Endpoint::NoteDirectRefused() {
  const MutexLock lock(mutex_);
  direct_refused_at_ = absl::Now();
}

std::unique_ptr<wire::GrpcCall> Endpoint::NewCall(const char* method) {
  const MutexLock lock(mutex_);
  // Each call holds references to its channel.
  std::shared_ptr<grpc::Channel>& channel = *std::ranges::min_element(
      channels_, {}, [](const auto& candidate) { return std::max(candidate.use_count(), 1L); });
  // A new channel connects at once, where one that has failed would back off.
  if (channel == nullptr || wire::GrpcCall::IsStalled(*channel) ||
      channel->GetState(/*try_to_connect=*/false) == GRPC_CHANNEL_TRANSIENT_FAILURE) {
    channel = NewChannel();
  }
  return std::make_unique<wire::GrpcCall>(channel, method, *tokens().Current());
}

absl::Status Endpoint::Ask(const char* method, const google::protobuf::MessageLite& request,
                           google::protobuf::MessageLite& reply, CallDeadline& deadline) {
  return NewCall(method)->Ask(request, reply, deadline);
}

std::shared_ptr<grpc::Channel> Endpoint::NewChannel() const {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, wire::UsesProxy(address_));
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetMaxReceiveMessageSize(-1);
  // Otherwise channels with equal arguments would share their connections.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // Finds a lone server whose node has vanished, well within the default timeout.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 20'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (options_.tls && !options_.tls->server_name.empty()) {
    arguments.SetSslTargetNameOverride(options_.tls->server_name);
  } else if (!authority_.empty()) {
    arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, authority_);
  }
  return grpc::CreateCustomChannel(address_, credentials_.channel, arguments);
}

absl::Status LoadCredentials(const ClientOptions& options, Credentials& credentials) {
  RETURN_IF_ERROR(wire::InitializeGrpc(wire::Role::kClient));
  if (!options.tls) {
    credentials.channel = grpc::InsecureChannelCredentials();
    return absl::OkStatus();
  }
  const wire::TlsFiles files{options.tls->cert_file, options.tls->key_file, options.tls->ca_file};
  ASSIGN_OR_RETURN(credentials.tls, wire::TlsContext::Create(wire::Role::kClient, files));
  credentials.channel = wire::ClientTls(files);
  return absl::OkStatus();
}

}  // namespace glm_offload
