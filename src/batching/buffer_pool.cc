#include "batching/buffer_pool.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/arithmetic.h"

namespace glm_offload {

BufferPool::BufferPool(std::shared_ptr<std::byte> memory, int64_t capacity_bytes)
    : memory_(std::move(memory)), capacity_bytes_(capacity_bytes), free_{{0, capacity_bytes}} {}

absl::StatusOr<std::shared_ptr<std::byte>> BufferPool::Allocate(int64_t bytes) {
  const int64_t size = RoundUp(std::max<int64_t>(bytes, 1), kGranularity);
  int64_t offset = 0;
  {
    const std::lock_guard lock(mutex_);
    // The lowest address, so that a light load keeps reusing the same warm pages.
    const auto range = std::find_if(free_.begin(), free_.end(),
                                    [&](const auto& free) { return free.second >= size; });
    if (range == free_.end()) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("the queue is full: no room for %d bytes with %d of %d in use", bytes,
                          used_bytes_, capacity_bytes_));
    }
    offset = range->first;
    if (range->second > size) free_[offset + size] = range->second - size;
    free_.erase(range);
    used_bytes_ += size;
  }
  return std::shared_ptr<std::byte>(
      memory_.get() + offset,
      [pool = shared_from_this(), offset, size](std::byte*) { pool->Release(offset, size); });
}

int64_t BufferPool::used_bytes() const {
  const std::lock_guard lock(mutex_);
  return used_bytes_;
}

void BufferPool::Release(int64_t offset, int64_t size) {
  const std::lock_guard lock(mutex_);
  used_bytes_ -= size;
  auto next = free_.upper_bound(offset);
  if (next != free_.end() && next->first == offset + size) {
    size += next->second;
    next = free_.erase(next);
  }
  if (next != free_.begin()) {
    if (auto& [start, length] = *std::prev(next); start + length == offset) {
      length += size;
      return;
    }
  }
  free_.emplace_hint(next, offset, size);
}

}  // namespace glm_offload
