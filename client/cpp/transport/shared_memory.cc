#include <poll.h>

#include <algorithm>

#include "base/status_macros.h"
#include "client/cpp/transport/transport.h"
#include "wire/byte_stream.h"
#include "wire/local_socket.h"
#include "wire/methods.h"

namespace glm_offload {
namespace {

class SharedMemory final : public Transport {
 public:
  absl::Status Open(const v1::SharedMemoryTicket& ticket, int64_t bytes, CallDeadline& deadline) {
    ASSIGN_OR_RETURN(socket_, wire::ConnectLocally(ticket.socket_name()));
    v1::SharedMemoryHello hello;
    hello.set_caller_secret(ticket.caller_secret());
    hello.set_size_bytes(bytes);
    FileDescriptor file;
    ASSIGN_OR_RETURN(const v1::SharedMemoryReply reply, Exchange(hello, deadline, &file));
    // Anyone can take the name of a server that has just exited.
    if (reply.server_secret() != ticket.server_secret()) {
      return absl::PermissionDeniedError("another program answered on the server's socket");
    }
    ASSIGN_OR_RETURN(memory_, wire::MapSealedMemory(file, bytes));
    return absl::OkStatus();
  }

  absl::StatusOr<v1::ForwardDenseResponse> Send(const Chunk& chunk,
                                                CallDeadline& deadline) override {
    std::copy(chunk.input.begin(), chunk.input.end(), memory_.get());
    ASSIGN_OR_RETURN(v1::SharedMemoryReply reply, Exchange(chunk.request, deadline));
    std::copy_n(memory_.get(), chunk.output.size(), chunk.output.data());
    return std::move(*reply.mutable_response());
  }

  Kind kind() const override { return Kind::kSharedMemory; }

 private:
  absl::StatusOr<v1::SharedMemoryReply> Exchange(const google::protobuf::MessageLite& request,
                                                 CallDeadline& deadline,
                                                 FileDescriptor* attachment = nullptr) {
    const auto gone = [] { return absl::UnavailableError("the server closed its socket"); };
    if (!wire::SendPacket(socket_, request)) return gone();
    RETURN_IF_ERROR(wire::AwaitSocket(socket_, POLLIN, deadline));
    v1::SharedMemoryReply reply;
    if (!wire::ReceivePacket(socket_, reply, attachment)) return gone();
    RETURN_IF_ERROR(StatusOf(reply));
    return reply;
  }

  FileDescriptor socket_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> OpenSharedMemory(Endpoint& server, int64_t bytes,
                                                            CallDeadline& deadline) {
  v1::SharedMemoryTicket ticket;
  RETURN_IF_ERROR(server.Ask(wire::kGetSharedMemoryTicket, v1::GetSharedMemoryTicketRequest(),
                             ticket, deadline));
  auto transport = std::make_unique<SharedMemory>();
  RETURN_IF_ERROR(transport->Open(ticket, bytes, deadline));
  return transport;
}

}  // namespace glm_offload
