// Which calls gRPC has shed to free its buffers.
//
// gRPC tells the caller, and tells the server only that the call has ended. Its trace is the one
// place that gives the reason, so the next call that ends after such a line is taken to be the one.
#pragma once

#include "absl/status/status.h"

namespace glm_offload {

// The trace that has the line.
inline constexpr char kSheddingTracer[] = "resource_quota";

void NoteTraceLine(absl::string_view line);

// RESOURCE_EXHAUSTED once for each call that has been shed, and otherwise OK.
absl::Status TakeShedCall();

}  // namespace glm_offload
