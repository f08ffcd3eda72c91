#include "wire/direct_protocol.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <bit>

#include "absl/strings/str_cat.h"
#include "base/arithmetic.h"
#include "base/status_macros.h"
#include "wire/codec.h"

namespace glm_offload::wire {
namespace {

static_assert(std::endian::native == std::endian::little);

struct FrameSizes {
  uint32_t message = 0;
  uint32_t data = 0;
};

// Finds a peer whose node has vanished, well within a call's default timeout.
constexpr int kKeepaliveSeconds = 20;
// TCP_RTO_MAX_MS, from Linux 6.15. Without it, TCP's backoff can double the length of an outage.
constexpr int kLongestRetransmissionOption = 44;

absl::Span<std::byte> BytesOf(void* data, size_t size) {
  return {static_cast<std::byte*>(data), size};
}

}  // namespace

void TuneDirectSocket(const FileDescriptor& socket) {
  const auto set = [&](int level, int name, int value) {
    return setsockopt(socket.get(), level, name, &value, sizeof(value)) == 0;
  };
  if (!set(IPPROTO_TCP, TCP_NODELAY, 1)) {
    // A Unix socket's buffer does not grow by itself, and the default holds only 20 tokens.
    set(SOL_SOCKET, SO_SNDBUF, kMiB);
    return;
  }
  set(IPPROTO_TCP, kLongestRetransmissionOption, 1000);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, kKeepaliveSeconds);
  set(IPPROTO_TCP, TCP_KEEPINTVL, kKeepaliveSeconds / 4);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, 2 * kKeepaliveSeconds * 1000);
}

absl::Status WritePreface(ByteStream& stream, CallDeadline& deadline) {
  return stream.Write(
      {reinterpret_cast<const std::byte*>(kDirectPreface.data()), kDirectPreface.size()}, {},
      deadline);
}

absl::Status ReadPreface(ByteStream& stream, CallDeadline& deadline) {
  // Byte by byte, since another program's answer may be shorter.
  for (const char expected : kDirectPreface) {
    char byte = 0;
    RETURN_IF_ERROR(stream.Read(BytesOf(&byte, 1), deadline));
    if (byte != expected) return absl::UnavailableError("the peer speaks another protocol");
  }
  return absl::OkStatus();
}

absl::Status WriteFrame(ByteStream& stream, const google::protobuf::MessageLite& message,
                        ByteStream::Bytes data, CallDeadline& deadline) {
  std::string head = message.SerializeAsString();
  const FrameSizes sizes{static_cast<uint32_t>(head.size()), static_cast<uint32_t>(data.size())};
  head.insert(0, reinterpret_cast<const char*>(&sizes), sizeof(sizes));
  return stream.Write(BytesOf(head.data(), head.size()), data, deadline);
}

absl::StatusOr<size_t> ReadFrame(ByteStream& stream, google::protobuf::MessageLite& message,
                                 CallDeadline& deadline) {
  FrameSizes sizes;
  RETURN_IF_ERROR(stream.Read(BytesOf(&sizes, sizeof(sizes)), deadline));
  if (sizes.message <= kMaxEnvelopeBytes) {
    std::string bytes(sizes.message, '\0');
    RETURN_IF_ERROR(stream.Read(BytesOf(bytes.data(), bytes.size()), deadline));
    if (message.ParseFromString(bytes)) return sizes.data;
  }
  return absl::InvalidArgumentError(absl::StrCat("expected a ", message.GetTypeName(),
                                                 " of at most ", kMaxEnvelopeBytes, " bytes"));
}

}  // namespace glm_offload::wire
