#pragma once

#include <cstdint>

namespace glm_offload {

// How much of a decoder layer a call computes. The values are those of the wire protocol.
enum class Scope : uint8_t {
  kMlp = 1,    // mlp(x)
  kBlock = 2,  // x + mlp(rmsnorm(x))
};

}  // namespace glm_offload
