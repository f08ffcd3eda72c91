// A connected stream socket, with or without TLS, whose waits end at a call's deadline.
#pragma once

#include <memory>
#include <vector>

#include "absl/types/span.h"
#include "base/call_deadline.h"
#include "base/file_descriptor.h"
#include "wire/tls_context.h"

struct bio_st;

namespace glm_offload::wire {

// Waits until the socket has one of these events of poll(), or has failed.
absl::Status AwaitSocket(const FileDescriptor& socket, short events, CallDeadline& deadline);

// Not thread-safe. A fault of the connection is UNAVAILABLE. After any error the stream is of no
// more use, and it never touches the memory that it was given again.
class ByteStream {
 public:
  using Bytes = absl::Span<const std::byte>;

  // `socket` does not block.
  explicit ByteStream(FileDescriptor socket);

  const FileDescriptor& socket() const { return socket_; }

  // From now on, Read and Write fail if the peer takes or gives no byte for this long.
  void set_stall_limit(absl::Duration limit) { stall_limit_ = limit; }

  // Shakes hands. All later bytes are encrypted.
  absl::Status StartTls(TlsSession session, CallDeadline& deadline);

  // Both, in as few packets as they fit in.
  absl::Status Write(Bytes head, Bytes body, CallDeadline& deadline);
  // Returns when a byte or the end has arrived, however long that takes.
  absl::Status AwaitInput(CallDeadline& deadline);
  // Fills `bytes`.
  absl::Status Read(absl::Span<std::byte> bytes, CallDeadline& deadline);

 private:
  absl::Status AwaitProgress(short events, CallDeadline& deadline);
  absl::Status Send(Bytes head, Bytes body, CallDeadline& deadline);
  absl::StatusOr<size_t> Receive(absl::Span<std::byte> room, CallDeadline& deadline);
  // Repeats an OpenSSL call that returns 1 on success, and moves the bytes that it waits for.
  absl::Status RunTls(absl::FunctionRef<int()> call, CallDeadline& deadline);
  absl::Status FlushTls(CallDeadline& deadline);

  FileDescriptor socket_;
  absl::Duration stall_limit_ = absl::InfiniteDuration();
  // Without TLS, a small message is read ahead in one system call.
  std::vector<std::byte> buffer_;
  Bytes unread_;
  // OpenSSL's own socket code would raise SIGPIPE, and make a system call for each record.
  std::unique_ptr<bio_st, int (*)(bio_st*)> ciphertext_;
  TlsSession tls_{nullptr, nullptr};
};

}  // namespace glm_offload::wire
