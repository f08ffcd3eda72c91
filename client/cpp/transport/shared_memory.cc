#include <poll.h>

#include <algorithm>

#include "base/status_macros.h"
#include "client/cpp/transport/transport.h"
#include "wire/byte_stream.h"
#include "wire/local_socket.h"
#include "wire/methods.h"

namespace glm_offload {
namespace {

absl::Status ServerGone() { return absl::UnavailableError("the server closed its socket"); }

// The connection, and the memory that the server has mapped for it.
class SharedMemory : public Transport {
 public:
  ~SharedMemory() override { Disconnect(socket_); }

  // Returns the memory's file. The server creates one unless `own` is given.
  absl::StatusOr<FileDescriptor> Open(Endpoint& server, int64_t bytes, const FileDescriptor* own,
                                      CallDeadline& deadline) {
    v1::SharedMemoryTicket ticket;
    RETURN_IF_ERROR(server.Ask(wire::kGetSharedMemoryTicket, v1::GetSharedMemoryTicketRequest(),
                               ticket, deadline));
    ASSIGN_OR_RETURN(socket_, wire::ConnectLocally(ticket.socket_name()));
    v1::SharedMemoryHello hello;
    hello.set_caller_secret(ticket.caller_secret());
    hello.set_size_bytes(bytes);
    hello.set_brings_memory(own != nullptr);
    if (!wire::SendPacket(socket_, hello)) return ServerGone();
    FileDescriptor file;
    ASSIGN_OR_RETURN(v1::SharedMemoryReply reply, AwaitReply(deadline, &file));
    RETURN_IF_ERROR(StatusOf(reply));
    // Anyone can take the name of a server that has just exited.
    if (reply.server_secret() != ticket.server_secret()) {
      return absl::PermissionDeniedError("another program answered on the server's socket");
    }
    if (own == nullptr) return file;
    if (file.valid()) return absl::UnimplementedError("the server takes no memory of a caller's");
    if (!wire::SendPacket(socket_, hello, own)) return ServerGone();
    ASSIGN_OR_RETURN(reply, AwaitReply(deadline));
    RETURN_IF_ERROR(StatusOf(reply));
    return file;
  }

  Kind kind() const override { return Kind::kSharedMemory; }

 protected:
  absl::StatusOr<v1::SharedMemoryReply> AwaitReply(CallDeadline& deadline,
                                                   FileDescriptor* attachment = nullptr) {
    RETURN_IF_ERROR(wire::AwaitSocket(socket_, POLLIN, deadline));
    v1::SharedMemoryReply reply;
    if (!wire::ReceivePacket(socket_, reply, attachment)) return ServerGone();
    return reply;
  }

  FileDescriptor socket_;
};

// Copies each chunk into the server's memory, and the result out of it.
class LentMemory final : public SharedMemory {
 public:
  absl::Status Map(const FileDescriptor& file, int64_t bytes) {
    ASSIGN_OR_RETURN(memory_, wire::MapSealedMemory(file, bytes));
    return absl::OkStatus();
  }

  absl::StatusOr<v1::ForwardDenseResponse> Send(const Chunk& chunk,
                                                CallDeadline& deadline) override {
    std::copy(chunk.input.begin(), chunk.input.end(), memory_.get());
    if (!wire::SendPacket(socket_, chunk.request)) return ServerGone();
    ASSIGN_OR_RETURN(v1::SharedMemoryReply reply, AwaitReply(deadline));
    RETURN_IF_ERROR(StatusOf(reply));
    std::copy_n(memory_.get(), chunk.output.size(), chunk.output.data());
    return std::move(*reply.mutable_response());
  }

 private:
  std::shared_ptr<std::byte> memory_;
};

// Tells the server where in the caller's buffer each chunk is.
class OwnMemory final : public SharedMemory {
 public:
  absl::StatusOr<v1::ForwardDenseResponse> Send(const Chunk& chunk,
                                                CallDeadline& deadline) override {
    v1::ForwardDenseRequest request = chunk.request;
    request.set_shared_input_offset(chunk.input.data() - chunk.buffer->memory.get());
    request.set_shared_output_offset(chunk.output.data() - chunk.buffer->memory.get());
    if (!wire::SendPacket(socket_, request)) return ServerGone();
    absl::StatusOr<v1::SharedMemoryReply> reply = AwaitReply(deadline);
    absl::Status status = reply.ok() ? StatusOf(*reply) : reply.status();
    if (status.ok()) return std::move(*reply->mutable_response());
    if (!reply.ok() || reply->interrupted()) chunk.buffer->retired = true;
    return status;
  }
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> OpenSharedMemory(Endpoint& server, int64_t bytes,
                                                            CallDeadline& deadline) {
  auto transport = std::make_unique<LentMemory>();
  ASSIGN_OR_RETURN(const FileDescriptor file, transport->Open(server, bytes, nullptr, deadline));
  RETURN_IF_ERROR(transport->Map(file, bytes));
  return transport;
}

absl::StatusOr<std::unique_ptr<Transport>> OpenSharedBuffer(Endpoint& server,
                                                            const SharedBuffer& buffer,
                                                            CallDeadline& deadline) {
  auto transport = std::make_unique<OwnMemory>();
  RETURN_IF_ERROR(transport->Open(server, buffer.bytes, &buffer.file, deadline).status());
  return transport;
}

}  // namespace glm_offload
