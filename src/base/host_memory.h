// Large host allocations.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"

namespace glm_offload {

// Zeroed, page-aligned memory on huge pages where the kernel offers them. A page counts as resident
// only once it is touched.
absl::StatusOr<std::shared_ptr<std::byte>> MapHostMemory(int64_t bytes);

// Makes malloc reuse freed blocks. gRPC allocates every read afresh, and page faults on those
// blocks otherwise cost more than the network. For a program's main(), not for libraries.
void KeepFreedMemory();

// Gives freed blocks back to the system, if there are more than ordinary traffic reuses.
void ReturnSurplusMemory();

}  // namespace glm_offload
