#pragma once

namespace glm_offload {

// Starts the message of each request that a failed device ends. Clients know the error by it.
inline constexpr char kDeviceFailed[] = "the device failed: ";

}  // namespace glm_offload
