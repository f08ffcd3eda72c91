#include "client/python/output_buffer.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "base/arithmetic.h"
#include "base/host_memory.h"
#include "base/status_macros.h"

namespace glm_offload::python {
namespace {

constexpr int64_t kHugePageBytes = 2 * kMiB;
constexpr int64_t kMaxIdleBytes = 256 * kMiB;

// The most recently used first. Never destroyed, since tensors may outlive static objects.
std::deque<OutputBuffer::Block>& IdleBlocks() {
  static auto& blocks = *new std::deque<OutputBuffer::Block>;
  return blocks;
}

}  // namespace

absl::StatusOr<std::unique_ptr<OutputBuffer>> OutputBuffer::Allocate(int64_t bytes) {
  const auto fit = std::ranges::find_if(IdleBlocks(), [&](const Block& block) {
    return bytes <= block.capacity && block.capacity <= 2 * bytes;
  });
  Block block;
  if (fit == IdleBlocks().end()) {
    block.capacity = RoundUp(bytes, kHugePageBytes);
    ASSIGN_OR_RETURN(block.memory, MapHostMemory(block.capacity));
  } else {
    block = std::move(*fit);
    IdleBlocks().erase(fit);
  }
  return std::make_unique<OutputBuffer>(std::move(block), bytes);
}

OutputBuffer::~OutputBuffer() {
  if (block_.capacity > kMaxIdleBytes) return;
  std::deque<Block>& idle = IdleBlocks();
  idle.push_front(std::move(block_));
  int64_t bytes = 0;
  for (const Block& block : idle) bytes += block.capacity;
  for (; bytes > kMaxIdleBytes; idle.pop_back()) bytes -= idle.back().capacity;
}

}  // namespace glm_offload::python
