// What the server and the client share in their use of gRPC.
#pragma once

#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/status.h>

#include <memory>
#include <vector>

#include "wire/codec.h"
#include "wire/tls_context.h"

namespace glm_offload::wire {

// gRPC aborts, or never recovers, if it lacks threads or file descriptors when it starts. Call this
// before its first use: it fails with UNAVAILABLE and the cause instead.
//
// gRPC then stays initialized. Shutting it down waits for ever if one of its timer threads has
// failed to start, and that would happen in whichever destructor ran last.
absl::Status InitializeGrpc(Role role);

// Takes a received message's slices, and keeps `pieces` valid.
class Received {
 public:
  explicit Received(grpc::ByteBuffer& buffer);
  const Pieces& pieces() const { return pieces_; }

 private:
  // Outlives the slices. Under memory pressure gRPC 1.51 crashes if the last reference to a slice
  // is dropped other than with its buffer.
  grpc::ByteBuffer buffer_;
  std::vector<grpc::Slice> slices_;
  Pieces pieces_;
};

// A message that points at `data`. gRPC keeps a share of `owner` until the bytes are sent.
grpc::ByteBuffer Assemble(const std::string& prefix, absl::Span<const std::byte> data,
                          std::shared_ptr<void> owner = nullptr);

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace glm_offload::wire
