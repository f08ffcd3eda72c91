#pragma once

namespace glm_offload {

// Sends what gRPC and protobuf would print into our log, in its format and at a limited rate.
void CaptureLibraryLogs();

}  // namespace glm_offload
