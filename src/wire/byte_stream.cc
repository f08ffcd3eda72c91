#include "wire/byte_stream.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace glm_offload::wire {
namespace {

// A token of any GLM, with its message.
constexpr size_t kReadAheadBytes = size_t{16} * 1024;
// Just under two of TCP's largest segments. The peer decrypts these while the next are encrypted.
constexpr size_t kCiphertextBytes = 130'000;

absl::Status Broken(absl::string_view reason) {
  return absl::UnavailableError(absl::StrCat("the connection broke: ", reason));
}

bool Poll(const FileDescriptor& socket, short events, absl::Time until) {
  pollfd watched{socket.get(), events};
  const timespec timeout = absl::ToTimespec(std::max(until - absl::Now(), absl::Duration()));
  return ppoll(&watched, 1, until == absl::InfiniteFuture() ? nullptr : &timeout, nullptr) > 0;
}

}  // namespace

absl::Status AwaitSocket(const FileDescriptor& socket, short events, CallDeadline& deadline) {
  return deadline.Wait([&](absl::Time until) { return Poll(socket, events, until); });
}

ByteStream::ByteStream(FileDescriptor socket)
    : socket_(std::move(socket)), buffer_(kReadAheadBytes), ciphertext_(nullptr, BIO_free) {}

absl::Status ByteStream::StartTls(TlsSession session, CallDeadline& deadline) {
  // They would be taken for bytes that had been encrypted.
  if (!unread_.empty()) return Broken("the peer spoke before the TLS handshake");
  BIO* inner = nullptr;
  BIO* outer = nullptr;
  if (BIO_new_bio_pair(&inner, kCiphertextBytes, &outer, kCiphertextBytes) != 1) {
    return Broken("no memory for TLS");
  }
  ciphertext_.reset(outer);
  tls_ = std::move(session);
  SSL_set_bio(tls_.get(), inner, inner);
  RETURN_IF_ERROR(RunTls([&] { return SSL_do_handshake(tls_.get()); }, deadline));
  return FlushTls(deadline);
}

absl::Status ByteStream::Write(Bytes head, Bytes body, CallDeadline& deadline) {
  if (tls_ == nullptr) return Send(head, body, deadline);
  for (const Bytes bytes : {head, body}) {
    size_t written = 0;
    const auto write = [&] {
      return SSL_write_ex(tls_.get(), bytes.data(), bytes.size(), &written);
    };
    if (!bytes.empty()) RETURN_IF_ERROR(RunTls(write, deadline));
  }
  return FlushTls(deadline);
}

absl::Status ByteStream::AwaitInput(CallDeadline& deadline) {
  const bool buffered = tls_ == nullptr ? !unread_.empty()
                                        : SSL_has_pending(tls_.get()) == 1 ||
                                              BIO_ctrl_wpending(ciphertext_.get()) > 0;
  return buffered ? absl::OkStatus() : AwaitSocket(socket_, POLLIN, deadline);
}

absl::Status ByteStream::Read(absl::Span<std::byte> bytes, CallDeadline& deadline) {
  for (size_t size = 0; !bytes.empty(); bytes.remove_prefix(size)) {
    if (tls_ != nullptr) {
      RETURN_IF_ERROR(RunTls(
          [&] { return SSL_read_ex(tls_.get(), bytes.data(), bytes.size(), &size); }, deadline));
    } else if (unread_.empty() && bytes.size() >= buffer_.size()) {
      ASSIGN_OR_RETURN(size, Receive(bytes, deadline));
    } else {
      if (unread_.empty()) {
        ASSIGN_OR_RETURN(size, Receive(absl::MakeSpan(buffer_), deadline));
        unread_ = {buffer_.data(), size};
      }
      size = std::min(bytes.size(), unread_.size());
      std::memcpy(bytes.data(), unread_.data(), size);
      unread_.remove_prefix(size);
    }
  }
  return absl::OkStatus();
}

absl::Status ByteStream::AwaitProgress(short events, CallDeadline& deadline) {
  const absl::Time limit = absl::Now() + stall_limit_;
  bool ready = false;
  RETURN_IF_ERROR(deadline.Wait([&](absl::Time until) {
    ready = Poll(socket_, events, std::min(until, limit));
    return ready || absl::Now() >= limit;
  }));
  return ready ? absl::OkStatus() : Broken("the peer has stalled");
}

absl::Status ByteStream::Send(Bytes head, Bytes body, CallDeadline& deadline) {
  while (!head.empty() || !body.empty()) {
    iovec parts[] = {{const_cast<std::byte*>(head.data()), head.size()},
                     {const_cast<std::byte*>(body.data()), body.size()}};
    const msghdr message{.msg_iov = parts, .msg_iovlen = std::size(parts)};
    const ssize_t sent = sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
    if (sent < 0) {
      if (errno != EAGAIN) return Broken(std::strerror(errno));
      RETURN_IF_ERROR(AwaitProgress(POLLOUT, deadline));
      continue;
    }
    const size_t of_head = std::min<size_t>(sent, head.size());
    head.remove_prefix(of_head);
    body.remove_prefix(sent - of_head);
  }
  return absl::OkStatus();
}

absl::StatusOr<size_t> ByteStream::Receive(absl::Span<std::byte> room, CallDeadline& deadline) {
  while (true) {
    const ssize_t size = recv(socket_.get(), room.data(), room.size(), 0);
    if (size > 0) return size;
    if (size == 0) return Broken("the peer closed it");
    if (errno != EAGAIN) return Broken(std::strerror(errno));
    RETURN_IF_ERROR(AwaitProgress(POLLIN, deadline));
  }
}

absl::Status ByteStream::RunTls(absl::FunctionRef<int()> call, CallDeadline& deadline) {
  while (true) {
    ERR_clear_error();
    const int result = call();
    if (result == 1) return absl::OkStatus();
    const int need = SSL_get_error(tls_.get(), result);
    if (need != SSL_ERROR_WANT_READ && need != SSL_ERROR_WANT_WRITE) {
      const char* reason = ERR_reason_error_string(ERR_get_error());
      ERR_clear_error();
      return Broken(reason == nullptr ? "TLS failed" : reason);
    }
    RETURN_IF_ERROR(FlushTls(deadline));
    if (need == SSL_ERROR_WANT_WRITE) continue;
    char* room = nullptr;
    const size_t capacity = std::max(BIO_nwrite0(ciphertext_.get(), &room), 0);
    ASSIGN_OR_RETURN(const size_t size,
                     Receive({reinterpret_cast<std::byte*>(room), capacity}, deadline));
    BIO_nwrite(ciphertext_.get(), &room, static_cast<int>(size));
  }
}

absl::Status ByteStream::FlushTls(CallDeadline& deadline) {
  while (const size_t pending = BIO_ctrl_pending(ciphertext_.get())) {
    char* start = nullptr;
    const size_t size = BIO_nread(ciphertext_.get(), &start, static_cast<int>(pending));
    RETURN_IF_ERROR(Send({reinterpret_cast<std::byte*>(start), size}, {}, deadline));
  }
  return absl::OkStatus();
}

}  // namespace glm_offload::wire
