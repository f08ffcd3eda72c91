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

// Of a tensor in a device region or in shared memory.
inline constexpr int64_t kOffsetAlignment = 16;

// Bytes that arrived in several pieces.
struct Pieces {
  std::vector<absl::Span<const std::byte>> spans;

  int64_t size() const;
  void CopyTo(std::byte* out) const;
  std::string Join() const;
};

// The numbers of the fields that lead from a message to a field of bytes within it.
using FieldPath = absl::Span<const int>;

struct SplitData {
  int fields = 0;  // How often a field at one of the paths occurred.
  Pieces last;     // The last of them, which is the one that counts in a protobuf.
  int path = 0;    // The position of its path.
};

// Fills `message` but for the fields at `paths`, no two of which start with the same number.
absl::StatusOr<SplitData> Split(const Pieces& bytes, absl::Span<const FieldPath> paths,
                                google::protobuf::MessageLite& message);

// What goes before the `size` bytes of a field.
void AppendFieldHeader(int field, uint64_t size, std::string& out);

// Fills `message` but for its tensor's data, and returns the part of `bytes` that is the data.
absl::StatusOr<Pieces> Parse(const Pieces& bytes, v1::ForwardDenseRequest& message);
absl::StatusOr<Pieces> Parse(const Pieces& bytes, v1::ForwardDenseResponse& message);

// What goes before `data_bytes` of data to make them the data of the tensor in `message`.
std::string EncodePrefix(v1::ForwardDenseRequest message, int64_t data_bytes);
std::string EncodePrefix(v1::ForwardDenseResponse message, int64_t data_bytes);

}  // namespace glm_offload::wire
