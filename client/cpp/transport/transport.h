// The ways in which a request reaches a server and its reply comes back.
#pragma once

#include <sys/socket.h>

#include <memory>

#include "absl/strings/str_format.h"
#include "client/cpp/region/shared_buffers.h"
#include "client/cpp/transport/endpoint.h"

namespace glm_offload {

struct Chunk {
  v1::ForwardDenseRequest request;  // Without its data.
  absl::Span<const std::byte> input;
  absl::Span<std::byte> output;  // After an error it may be partly written, unless it is the input.
  SharedBuffer* buffer = nullptr;  // That holds both, if one does.
};

// Carries one chunk at a time. Nothing touches the caller's memory once Send has returned, or else
// its shared buffer is retired.
class Transport {
 public:
  enum class Kind { kSharedMemory, kDirect, kStream };

  virtual ~Transport() = default;

  virtual absl::StatusOr<v1::ForwardDenseResponse> Send(const Chunk& chunk,
                                                        CallDeadline& deadline) = 0;
  virtual Kind kind() const = 0;

 protected:
  // Closing it would not tell the server while a forked child has it too.
  static void Disconnect(const FileDescriptor& socket) { shutdown(socket.get(), SHUT_RDWR); }
  static absl::Status StatusOf(const v1::SharedMemoryReply& reply) {
    return {static_cast<absl::StatusCode>(reply.code()), reply.message()};
  }
  static absl::Status CheckReplySize(size_t expected, size_t size) {
    if (size == expected) return absl::OkStatus();
    return absl::InternalError(
        absl::StrFormat("expected %d bytes from the server, got %d", expected, size));
  }
};

// For chunks of up to `bytes`. Fails unless the server is in this network namespace and has that
// much to lend.
absl::StatusOr<std::unique_ptr<Transport>> OpenSharedMemory(Endpoint& server, int64_t bytes,
                                                            CallDeadline& deadline);

// For chunks in `buffer`. It fails likewise.
absl::StatusOr<std::unique_ptr<Transport>> OpenSharedBuffer(Endpoint& server,
                                                            const SharedBuffer& buffer,
                                                            CallDeadline& deadline);

// See wire/direct_protocol.h. Null if only gRPC gets through, as behind a proxy that reads HTTP/2.
// All connections with one `client_id` share an allowance of the server's queue.
absl::StatusOr<std::unique_ptr<Transport>> OpenDirect(Endpoint& server, uint64_t client_id,
                                                      CallDeadline& deadline);

// A ForwardDenseStream.
std::unique_ptr<Transport> OpenStream(Endpoint& server);

}  // namespace glm_offload
