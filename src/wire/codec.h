// Reads and writes messages that hold a tensor, without copying the tensor's data.
//
// Protobuf's own parser would copy the data into a string, and its serializer out of one. Here it
// gets everything but the data, which stays where it is.
#pragma once

#include <google/protobuf/message_lite.h>

#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "glm_offload/v1/dense_layer.pb.h"

namespace glm_offload::wire {

// The most that a message may hold besides its tensor's data.
inline constexpr int kMaxEnvelopeBytes = 64 * 1024;

// Bytes that arrived in several pieces.
struct Pieces {
  std::vector<absl::Span<const std::byte>> spans;

  int64_t size() const;
  void CopyTo(std::byte* out) const;
};

// Fills `message` but for its tensor's data, and returns the part of `bytes` that is the data.
absl::StatusOr<Pieces> Parse(const Pieces& bytes, v1::ForwardDenseRequest& message);
absl::StatusOr<Pieces> Parse(const Pieces& bytes, v1::ForwardDenseResponse& message);

// What goes before `data_bytes` of data to make them the data of the tensor in `message`.
std::string EncodePrefix(v1::ForwardDenseRequest message, int64_t data_bytes);
std::string EncodePrefix(v1::ForwardDenseResponse message, int64_t data_bytes);

}  // namespace glm_offload::wire
