// A request for a tensor and its reply, whichever protocol carries them.
#pragma once

#include <functional>
#include <memory>
#include <variant>

#include "absl/time/time.h"
#include "wire/codec.h"

namespace glm_offload {

// The data that came in the message. It is not used after the request has been submitted.
using InlinePayload = wire::Pieces;

// Data that is still in the socket. It is read, if at all, before Session::Forward returns.
struct UnreadPayload {
  int64_t bytes = 0;
  std::function<absl::Status(std::byte* room)> read;
};

// Memory that holds the input and receives the result, at the offsets in the message.
struct SharedMemoryPayload {
  std::shared_ptr<std::byte> memory;
  int64_t bytes = 0;
};

struct TensorRequest {
  v1::ForwardDenseRequest message;  // Without its tensor's data.
  // Unused if the message names a device region.
  std::variant<InlinePayload, UnreadPayload, SharedMemoryPayload> payload;
  absl::Time deadline = absl::InfiniteFuture();  // The session sets it.
};

// The payload of an error that ends a request after some of its rows have reached the device.
inline constexpr char kInterrupted[] = "glm_offload/interrupted";

struct TensorReply {
  v1::ForwardDenseResponse message;  // Without its tensor's data.
  absl::Span<const std::byte> data;  // Only for a payload that came over the wire.
  std::shared_ptr<std::byte> owner;  // Keeps `data` valid, and its room in the queue taken.
};

}  // namespace glm_offload
