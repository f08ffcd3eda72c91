// Weights in the layout of kernel.h.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "model/model.h"

namespace glm_offload::cpu {

class PackedMatrix {
 public:
  // Each group takes an equal share of its rows from each source: all from down, or half from gate
  // and half from up. Rows and columns are padded with zeros.
  static absl::StatusOr<PackedMatrix> Create(const std::vector<const WeightMatrix*>& sources,
                                             int64_t group_rows, ThreadPool& pool);

  int64_t groups() const { return groups_; }
  int64_t cols() const { return cols_; }
  int64_t bytes() const { return groups_ * group_size_ * sizeof(Bf16); }
  Bf16* group(int64_t index) const {
    return reinterpret_cast<Bf16*>(memory_.get()) + index * group_size_;
  }

 private:
  std::shared_ptr<std::byte> memory_;
  int64_t groups_ = 0;
  int64_t cols_ = 0;
  int64_t group_size_ = 0;
};

}  // namespace glm_offload::cpu
