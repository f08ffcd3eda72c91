// Turns stored tensors into weights.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "checkpoint/format/stored_matrix.h"
#include "checkpoint/format/tensor_values.h"
#include "model/model.h"

namespace glm_offload {

// Rows [first_row, first_row + rows) of `stored`, read from its files on demand. Quantized values
// are scaled in fp32 and rounded to bf16 once.
absl::StatusOr<std::unique_ptr<WeightMatrix>> OpenMatrix(const StoredMatrix& stored,
                                                         int64_t first_row, int64_t rows);

// The shape and format that OpenMatrix would give, without reading anything. Its reads fail.
absl::StatusOr<std::unique_ptr<WeightMatrix>> OutlineMatrix(const StoredMatrix& stored,
                                                            int64_t first_row, int64_t rows);

}  // namespace glm_offload
