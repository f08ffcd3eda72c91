// The memory that admitted requests live in, which is also what bounds them.
//
// A request is gathered into its buffer, computed there and sent back from there. The buffer counts
// until its last owner, perhaps a slow reader's connection, lets go.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "absl/status/statusor.h"

namespace glm_offload {

// Thread-safe. Create it with std::make_shared: its buffers keep it alive.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  // Even a request with no data costs the server about this much.
  static constexpr int64_t kGranularity = 1024;

  BufferPool(std::shared_ptr<std::byte> memory, int64_t capacity_bytes);

  // RESOURCE_EXHAUSTED if there is no room. The contents are whatever was there before.
  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(int64_t bytes);

  int64_t used_bytes() const;

 private:
  void Release(int64_t offset, int64_t size);

  const std::shared_ptr<std::byte> memory_;
  const int64_t capacity_bytes_;
  mutable std::mutex mutex_;         // Guards all below.
  std::map<int64_t, int64_t> free_;  // Offset to size; never adjacent.
  int64_t used_bytes_ = 0;
};

}  // namespace glm_offload
