#include "server/direct/socket_link.h"

#include "base/socket_address.h"
#include "base/status_macros.h"
#include "wire/direct_protocol.h"

namespace glm_offload {
namespace {

// Keeps a client from choosing the number of a process or of a gRPC connection.
constexpr uint64_t kClientIdMark = uint64_t{1} << 63;

class SocketLink final : public Link {
 public:
  SocketLink(FileDescriptor socket, Keyring& keyring, wire::TlsContext* tls,
             absl::Duration stall_limit)
      : stream_(std::move(socket)), keyring_(keyring), tls_(tls) {
    wire::TuneDirectSocket(stream_.socket());
    stream_.set_stall_limit(stall_limit);
  }

  const FileDescriptor& socket() const override { return stream_.socket(); }

  absl::Status Greet(Caller& caller, CallDeadline& deadline) override {
    SocketAddress peer;
    if (getpeername(socket().get(), peer.get(), &peer.size) != 0) return absl::CancelledError();
    caller.peer = peer.ToTarget();
    caller.local = IsLocalAddress(caller.peer);
    RETURN_IF_ERROR(wire::ReadPreface(stream_, deadline));
    RETURN_IF_ERROR(wire::WritePreface(stream_, deadline));
    if (tls_ != nullptr) {
      ASSIGN_OR_RETURN(wire::TlsSession session, tls_->NewSession());
      RETURN_IF_ERROR(stream_.StartTls(std::move(session), deadline));
    }
    v1::DirectHello hello;
    ASSIGN_OR_RETURN(unread_bytes_, wire::ReadFrame(stream_, hello, deadline));
    caller.connection = hello.client_id() | kClientIdMark;
    const absl::StatusOr<Credential> credential = keyring_.CheckToken(hello.token());
    RETURN_IF_ERROR(Send(ReplyWith(credential.status()), {}, deadline));
    ASSIGN_OR_RETURN(caller.credential, credential);
    return absl::OkStatus();
  }

  absl::StatusOr<TensorRequest> Receive(CallDeadline& deadline) override {
    RETURN_IF_ERROR(read_status_);
    // What is left of a request that was refused.
    for (std::byte ignored[16384]; unread_bytes_ > 0;) {
      const size_t size = std::min(unread_bytes_, sizeof(ignored));
      RETURN_IF_ERROR(stream_.Read({ignored, size}, deadline));
      unread_bytes_ -= size;
    }
    RETURN_IF_ERROR(stream_.AwaitInput(deadline));
    TensorRequest request;
    ASSIGN_OR_RETURN(unread_bytes_, wire::ReadFrame(stream_, request.message, deadline));
    const auto read = [this, &deadline](std::byte* room) {
      return read_status_ = stream_.Read({room, std::exchange(unread_bytes_, 0)}, deadline);
    };
    request.payload = UnreadPayload{static_cast<int64_t>(unread_bytes_), read};
    return request;
  }

  absl::Status Send(const v1::SharedMemoryReply& reply, absl::Span<const std::byte> data,
                    CallDeadline& deadline) override {
    return wire::WriteFrame(stream_, reply, data, deadline);
  }

 private:
  wire::ByteStream stream_;
  Keyring& keyring_;
  wire::TlsContext* const tls_;
  size_t unread_bytes_ = 0;
  absl::Status read_status_;  // Of the last tensor. After a failure no frame can be found.
};

}  // namespace

bool IsDirectConnection(const FileDescriptor& socket) {
  char first = 0;
  return recv(socket.get(), &first, 1, MSG_PEEK) == 1 && first == wire::kDirectPreface[0];
}

std::unique_ptr<Link> NewSocketLink(FileDescriptor socket, Keyring& keyring, wire::TlsContext* tls,
                                    absl::Duration stall_limit) {
  return std::make_unique<SocketLink>(std::move(socket), keyring, tls, stall_limit);
}

}  // namespace glm_offload
