// Size arithmetic shared by host and device code.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define GLM_HOST_DEVICE __host__ __device__
#else
#define GLM_HOST_DEVICE
#endif

// Unrolls the next loop fully, so that the arrays that it indexes can live in registers.
#if defined(__CUDA_ARCH__) || defined(__clang__)
#define GLM_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define GLM_UNROLL
#else
#define GLM_UNROLL _Pragma("GCC unroll 32")
#endif

namespace glm_offload {

inline constexpr int64_t kMiB = int64_t{1} << 20;

GLM_HOST_DEVICE constexpr int64_t CeilDiv(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

GLM_HOST_DEVICE constexpr int64_t RoundUp(int64_t value, int64_t multiple) {
  return CeilDiv(value, multiple) * multiple;
}

}  // namespace glm_offload
