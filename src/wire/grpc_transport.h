// What the server and the client share in their use of gRPC.
#pragma once

#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/status.h>

#include <memory>
#include <vector>

#include "wire/codec.h"

namespace glm_offload::wire {

// Debian's Abseil keeps its debugging default, and checks every lock that gRPC takes against a
// graph under one global lock. A release build of ours turns that off, as one of Abseil would.
void SkipDeadlockDetection();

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
