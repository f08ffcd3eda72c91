#include <poll.h>

#include <algorithm>

#include "base/status_macros.h"
#include "client/cpp/lane.h"
#include "wire/local_socket.h"
#include "wire/methods.h"

namespace glm_offload {
namespace {

absl::Status StatusOf(const v1::SharedMemoryReply& reply) {
  return {static_cast<absl::StatusCode>(reply.code()), reply.message()};
}

class SharedMemoryLane final : public Lane {
 public:
  absl::Status Open(const v1::SharedMemoryTicket& ticket, Patience& patience) {
    ASSIGN_OR_RETURN(socket_, wire::ConnectLocally(ticket.socket_name()));
    v1::SharedMemoryHello hello;
    hello.set_caller_secret(ticket.caller_secret());
    hello.set_size_bytes(kChunkBytes);
    FileDescriptor file;
    ASSIGN_OR_RETURN(const v1::SharedMemoryReply reply, Exchange(hello, patience, {}, &file));
    // Anyone can take the name of a server that has just exited.
    if (reply.server_secret() != ticket.server_secret()) {
      return absl::PermissionDeniedError("another program answered on the server's socket");
    }
    RETURN_IF_ERROR(StatusOf(reply));
    ASSIGN_OR_RETURN(memory_, wire::MapSealedMemory(file, kChunkBytes));
    return absl::OkStatus();
  }

  absl::StatusOr<v1::ForwardDenseResponse> Carry(const Chunk& chunk) override {
    std::copy(chunk.input.begin(), chunk.input.end(), memory_.get());
    ASSIGN_OR_RETURN(v1::SharedMemoryReply reply,
                     Exchange(chunk.request, chunk.patience, chunk.spin));
    RETURN_IF_ERROR(StatusOf(reply));
    std::copy_n(memory_.get(), chunk.output.size(), chunk.output.data());
    return std::move(*reply.mutable_response());
  }

  bool usable() const override { return usable_; }
  bool shares_memory() const override { return true; }

 private:
  absl::StatusOr<v1::SharedMemoryReply> Exchange(const google::protobuf::MessageLite& request,
                                                 Patience& patience, absl::Duration spin,
                                                 FileDescriptor* attachment = nullptr) {
    const auto gone = [] { return absl::UnavailableError("the server closed its socket"); };
    const auto readable = [&](absl::Time until) {
      pollfd watched{socket_.get(), POLLIN};
      const timespec timeout = absl::ToTimespec(std::max(until - absl::Now(), absl::Duration()));
      return ppoll(&watched, 1, &timeout, nullptr) > 0;
    };
    usable_ = false;
    if (!wire::SendPacket(socket_, request)) return gone();
    RETURN_IF_ERROR(patience.Await(readable, spin));
    v1::SharedMemoryReply reply;
    if (!wire::ReceivePacket(socket_, reply, attachment)) return gone();
    // A device that has hung may yet write to the memory.
    usable_ = !absl::IsUnavailable(StatusOf(reply));
    return reply;
  }

  FileDescriptor socket_;
  std::shared_ptr<std::byte> memory_;
  bool usable_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Lane>> OpenSharedMemoryLane(const Channels::Channel& channel,
                                                           const std::string& token,
                                                           Patience& patience) {
  v1::SharedMemoryTicket ticket;
  RETURN_IF_ERROR(Ask(channel, token, wire::kGetSharedMemoryTicket,
                      v1::GetSharedMemoryTicketRequest(), ticket, patience));
  auto lane = std::make_unique<SharedMemoryLane>();
  RETURN_IF_ERROR(lane->Open(ticket, patience));
  return lane;
}

}  // namespace glm_offload
