#include "client/cpp/region/shared_buffers.h"

#include "absl/strings/str_cat.h"
#include "base/arithmetic.h"
#include "base/status_macros.h"
#include "wire/codec.h"
#include "wire/local_socket.h"

namespace glm_offload {

absl::StatusOr<std::shared_ptr<std::byte>> SharedBuffers::Allocate(int64_t bytes) {
  if (bytes < 0 || bytes > kMiB * kMiB) {
    return absl::InvalidArgumentError(absl::StrCat("expected from 0 bytes to 1 TiB, got ", bytes));
  }
  const auto buffer = std::make_shared<SharedBuffer>();
  buffer->bytes = RoundUp(std::max<int64_t>(bytes, 1), kMiB);
  ASSIGN_OR_RETURN(buffer->file, wire::CreateSealedMemory(buffer->bytes));
  ASSIGN_OR_RETURN(buffer->memory, wire::MapSealedMemory(buffer->file, buffer->bytes));
  const MutexLock lock(mutex_);
  buffer->id = ++last_id_;
  std::erase_if(buffers_, [](const auto& each) { return each.expired(); });
  buffers_.push_back(buffer);
  return std::shared_ptr<std::byte>(buffer, buffer->memory.get());
}

absl::StatusOr<std::shared_ptr<SharedBuffer>> SharedBuffers::Find(
    absl::Span<const std::byte> input, absl::Span<const std::byte> output) {
  const MutexLock lock(mutex_);
  for (const std::weak_ptr<SharedBuffer>& each : buffers_) {
    std::shared_ptr<SharedBuffer> buffer = each.lock();
    if (buffer == nullptr) continue;
    int inside = 0;
    int usable = 0;
    for (const absl::Span<const std::byte> span : {input, output}) {
      const uintptr_t offset = reinterpret_cast<uintptr_t>(span.data()) -
                               reinterpret_cast<uintptr_t>(buffer->memory.get());
      if (offset >= static_cast<uintptr_t>(buffer->bytes)) continue;
      ++inside;
      usable += offset % wire::kOffsetAlignment == 0 ? 1 : 0;
    }
    if (inside > 0 && buffer->retired) {
      return absl::AbortedError(
          "a call on this shared buffer ended without its answer, and its batch may overwrite what "
          "is written there afterwards; allocate a new buffer");
    }
    if (usable == 2) return buffer;
  }
  return nullptr;
}

}  // namespace glm_offload
