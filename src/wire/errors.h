// The errors that both the server and the client must know by more than their codes.
#pragma once

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace glm_offload::wire {

inline constexpr char kQueueFull[] = "the queue is full: ";

inline absl::Status QueueFullError(absl::string_view details) {
  return absl::ResourceExhaustedError(absl::StrCat(kQueueFull, details));
}

// Such a request has not started. gRPC sheds calls with the same code, at any stage.
inline bool IsQueueFull(const absl::Status& status) {
  return absl::IsResourceExhausted(status) && absl::StartsWith(status.message(), kQueueFull);
}

inline absl::Status RetiredRegionError() {
  return absl::FailedPreconditionError(
      "a call on this device region ended without its answer, and its batch may overwrite what "
      "is written there afterwards; open a new region");
}

}  // namespace glm_offload::wire
