#include "base/host_memory.h"

#include <malloc.h>
#include <sys/mman.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "base/arithmetic.h"

namespace glm_offload {
namespace {

constexpr int64_t kKeptBytes = 128 * kMiB;

}  // namespace

absl::StatusOr<std::shared_ptr<std::byte>> MapHostMemory(int64_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    return absl::ErrnoToStatus(
        errno, absl::StrCat("cannot allocate ", CeilDiv(bytes, kMiB), " MiB of host memory"));
  }
  madvise(memory, bytes, MADV_HUGEPAGE);
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(memory),
                                    [bytes](std::byte* start) { munmap(start, bytes); });
}

void KeepFreedMemory() {
  mallopt(M_MMAP_THRESHOLD, 32 * kMiB);  // The largest value that glibc accepts.
  mallopt(M_TRIM_THRESHOLD, kKeptBytes);
}

void ReturnSurplusMemory() {
  if (mallinfo2().fordblks > kKeptBytes / 2) malloc_trim(0);
}

}  // namespace glm_offload
