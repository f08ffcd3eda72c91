#include "server/direct/shared_memory_link.h"

#include <poll.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "engine/access.h"
#include "wire/byte_stream.h"
#include "wire/local_socket.h"

namespace glm_offload {

class SharedMemoryHost::MemoryLink final : public Link {
 public:
  MemoryLink(SharedMemoryHost& host, FileDescriptor socket)
      : host_(host), socket_(std::move(socket)) {}

  const FileDescriptor& socket() const override { return socket_; }

  absl::Status Greet(Caller& caller, CallDeadline& deadline) override {
    caller.peer = "shared memory";
    caller.local = true;
    v1::SharedMemoryHello hello;
    RETURN_IF_ERROR(ReceivePacket(hello, deadline));
    ASSIGN_OR_RETURN(caller.credential, host_.keyring_.CheckTicket(hello.caller_secret()));
    const auto answer = [&](const absl::Status& status, const FileDescriptor* attachment) {
      v1::SharedMemoryReply reply = ReplyWith(status);
      reply.set_server_secret(host_.ticket_.server_secret());
      return wire::SendPacket(socket_, reply, attachment) ? absl::OkStatus() : Closed();
    };
    FileDescriptor file;
    if (hello.brings_memory()) {
      RETURN_IF_ERROR(answer(absl::OkStatus(), nullptr));
      RETURN_IF_ERROR(ReceivePacket(hello, deadline, &file));
    }
    const absl::StatusOr<SharedMemoryPayload> memory = host_.Map(hello.size_bytes(), file);
    RETURN_IF_ERROR(answer(memory.status(), memory.ok() ? &file : nullptr));
    ASSIGN_OR_RETURN(memory_, memory);
    return absl::OkStatus();
  }

  absl::StatusOr<TensorRequest> Receive(CallDeadline& deadline) override {
    TensorRequest request{.payload = memory_};
    RETURN_IF_ERROR(ReceivePacket(request.message, deadline));
    return request;
  }

  absl::Status Send(const v1::SharedMemoryReply& reply, absl::Span<const std::byte> /*data*/,
                    CallDeadline& /*deadline*/) override {
    return wire::SendPacket(socket_, reply) ? absl::OkStatus() : Closed();
  }

 private:
  static absl::Status Closed() { return absl::UnavailableError("the caller has gone"); }

  absl::Status ReceivePacket(google::protobuf::MessageLite& message, CallDeadline& deadline,
                             FileDescriptor* attachment = nullptr) {
    RETURN_IF_ERROR(wire::AwaitSocket(socket_, POLLIN, deadline));
    return wire::ReceivePacket(socket_, message, attachment) ? absl::OkStatus() : Closed();
  }

  SharedMemoryHost& host_;
  const FileDescriptor socket_;
  SharedMemoryPayload memory_;
};

absl::StatusOr<std::unique_ptr<SharedMemoryHost>> SharedMemoryHost::Create(int64_t max_bytes,
                                                                           Keyring& keyring,
                                                                           ServerState& state) {
  std::unique_ptr<SharedMemoryHost> host(new SharedMemoryHost(max_bytes, keyring, state));
  ASSIGN_OR_RETURN(const std::string name, NewSecret());
  host->ticket_.set_socket_name(absl::BytesToHexString(name));
  ASSIGN_OR_RETURN(*host->ticket_.mutable_server_secret(), NewSecret());
  return host;
}

std::unique_ptr<Link> SharedMemoryHost::NewLink(FileDescriptor socket) {
  return std::make_unique<MemoryLink>(*this, std::move(socket));
}

absl::StatusOr<SharedMemoryPayload> SharedMemoryHost::Map(int64_t bytes, FileDescriptor& file) {
  ASSIGN_OR_RETURN(const ServerState::Pass engine, state_.Enter());
  if (bytes <= 0 || bytes % kMiB != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("expected a positive multiple of 1 MiB, got %d", bytes));
  }
  int64_t others = *mapped_bytes_;
  do {
    if (bytes > max_bytes_ - others) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "no room for %d bytes of shared memory with %d of %d in use; see --max_shared_mib", bytes,
          others, max_bytes_));
    }
  } while (!mapped_bytes_->compare_exchange_weak(others, others + bytes));
  absl::Cleanup refund = [&] { *mapped_bytes_ -= bytes; };
  if (!file.valid()) {
    ASSIGN_OR_RETURN(file, wire::CreateSealedMemory(bytes));
  }
  ASSIGN_OR_RETURN(std::shared_ptr<std::byte> memory, wire::MapSealedMemory(file, bytes));
  ASSIGN_OR_RETURN(memory, engine->allocator().PinHostMemory(memory, bytes));
  std::move(refund).Cancel();
  const auto release = [memory, bytes, mapped = mapped_bytes_](std::byte*) mutable {
    memory.reset();
    *mapped -= bytes;
  };
  return SharedMemoryPayload{{memory.get(), release}, bytes};
}

}  // namespace glm_offload
