#include <poll.h>

#include <cerrno>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "client/cpp/transport/transport.h"
#include "wire/direct_protocol.h"

namespace glm_offload {
namespace {

// A proxy that neither answers nor hangs up costs this much.
constexpr absl::Duration kOpenTimeout = absl::Seconds(2);

class Direct final : public Transport {
 public:
  explicit Direct(FileDescriptor socket) : stream_(std::move(socket)) {}
  ~Direct() override { Disconnect(stream_.socket()); }

  absl::Status Greet(Endpoint& server, uint64_t client_id, CallDeadline& deadline) {
    RETURN_IF_ERROR(wire::WritePreface(stream_, deadline));
    RETURN_IF_ERROR(wire::ReadPreface(stream_, deadline));
    if (wire::TlsContext* tls = server.tls()) {
      ASSIGN_OR_RETURN(wire::TlsSession session, tls->NewSession(server.TlsName()));
      RETURN_IF_ERROR(stream_.StartTls(std::move(session), deadline));
    }
    v1::DirectHello hello;
    hello.set_token(*server.tokens().Current());
    hello.set_client_id(client_id);
    return Exchange(hello, {}, {}, deadline).status();
  }

  absl::StatusOr<v1::ForwardDenseResponse> Send(const Chunk& chunk,
                                                CallDeadline& deadline) override {
    // If the reply breaks off, the next attempt needs the input.
    const bool in_place = chunk.input.data() == chunk.output.data();
    if (in_place) scratch_.resize(chunk.output.size());
    ASSIGN_OR_RETURN(v1::SharedMemoryReply reply,
                     Exchange(chunk.request, chunk.input,
                              in_place ? absl::MakeSpan(scratch_) : chunk.output, deadline));
    if (in_place) std::ranges::copy(scratch_, chunk.output.begin());
    return std::move(*reply.mutable_response());
  }

  Kind kind() const override { return Kind::kDirect; }

 private:
  absl::StatusOr<v1::SharedMemoryReply> Exchange(const google::protobuf::MessageLite& request,
                                                 absl::Span<const std::byte> input,
                                                 absl::Span<std::byte> output,
                                                 CallDeadline& deadline) {
    RETURN_IF_ERROR(wire::WriteFrame(stream_, request, input, deadline));
    RETURN_IF_ERROR(stream_.AwaitInput(deadline));
    v1::SharedMemoryReply reply;
    ASSIGN_OR_RETURN(const size_t size, wire::ReadFrame(stream_, reply, deadline));
    RETURN_IF_ERROR(StatusOf(reply));
    RETURN_IF_ERROR(CheckReplySize(output.size(), size));
    RETURN_IF_ERROR(stream_.Read(output, deadline));
    return reply;
  }

  wire::ByteStream stream_;
  std::vector<std::byte> scratch_;
};

absl::StatusOr<FileDescriptor> Connect(const SocketAddress& address, CallDeadline& deadline) {
  FileDescriptor connection(
      socket(address.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!connection.valid()) return absl::UnavailableError(std::strerror(errno));
  wire::TuneDirectSocket(connection);
  int error = connect(connection.get(), address.get(), address.size) == 0 ? 0 : errno;
  if (error == EINPROGRESS) {
    RETURN_IF_ERROR(wire::AwaitSocket(connection, POLLOUT, deadline));
    socklen_t size = sizeof(error);
    getsockopt(connection.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  }
  if (error == 0) return connection;
  return absl::UnavailableError(std::strerror(error));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> OpenDirect(Endpoint& server, uint64_t client_id,
                                                      CallDeadline& deadline) {
  const std::optional<SocketAddress> address = server.DirectAddress();
  if (!address) return nullptr;
  CallDeadline opening(std::min(deadline.expiry(), absl::Now() + kOpenTimeout),
                       [&] { return !deadline.Check().ok(); });
  absl::StatusOr<FileDescriptor> socket = Connect(*address, opening);
  RETURN_IF_ERROR(deadline.Check());
  if (!socket.ok()) {
    return absl::UnavailableError(
        absl::StrCat("cannot connect to ", server.address(), ": ", socket.status().message()));
  }
  auto transport = std::make_unique<Direct>(*std::move(socket));
  absl::Status greeted = transport->Greet(server, client_id, opening);
  if (greeted.ok()) return transport;
  if (absl::IsUnauthenticated(greeted)) return greeted;
  RETURN_IF_ERROR(deadline.Check());
  server.NoteDirectRefused();
  return nullptr;
}

}  // namespace glm_offload
