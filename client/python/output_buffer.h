// Memory for large results. malloc maps those afresh each time, and faulting 40 MB in takes longer
// than a GPU's whole call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"

namespace glm_offload::python {

// Destroying one keeps its pages for the next. Create and destroy them with the GIL held.
class OutputBuffer {
 public:
  struct Block {
    std::shared_ptr<std::byte> memory;
    int64_t capacity = 0;
  };

  // The contents are whatever was there before.
  static absl::StatusOr<std::unique_ptr<OutputBuffer>> Allocate(int64_t bytes);

  OutputBuffer(Block block, int64_t size) : block_(std::move(block)), size_(size) {}
  OutputBuffer(const OutputBuffer&) = delete;
  OutputBuffer& operator=(const OutputBuffer&) = delete;
  ~OutputBuffer();

  std::byte* data() const { return block_.memory.get(); }
  int64_t size() const { return size_; }

 private:
  Block block_;
  int64_t size_;
};

}  // namespace glm_offload::python
