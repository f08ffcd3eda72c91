// Host memory of the caller's own that servers on this host map, and compute in.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "base/file_descriptor.h"
#include "base/mutex.h"

namespace glm_offload {

struct SharedBuffer {
  uint64_t id = 0;  // From 1, within its client.
  FileDescriptor file;
  std::shared_ptr<std::byte> memory;
  int64_t bytes = 0;
  // A call ended without the server's answer, so its batch may write to the memory at any time.
  std::atomic<bool> retired = false;
};

// Thread-safe.
class SharedBuffers {
 public:
  // The buffer lasts for as long as the result does.
  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(int64_t bytes);

  // The buffer that a server can find both in, or null. Fails if either is in a retired one.
  absl::StatusOr<std::shared_ptr<SharedBuffer>> Find(absl::Span<const std::byte> input,
                                                     absl::Span<const std::byte> output);

 private:
  Mutex mutex_;
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<std::weak_ptr<SharedBuffer>> buffers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace glm_offload
