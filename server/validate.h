// Checks a request against what the server holds. Messages give the expected and the given value.
#pragma once

#include "absl/status/statusor.h"
#include "backend/backend.h"
#include "glm_offload/v1/dense_layer.pb.h"

namespace glm_offload {

// The position of the requested layer among the served ones.
absl::StatusOr<int> FindLayer(const v1::ForwardDenseRequest& request, const v1::ModelInfo& info);

// The request's rows, with no memory yet. `data_bytes` is the size of its tensor's data.
absl::StatusOr<RowSpan> ValidateRows(const v1::ForwardDenseRequest& request, int64_t data_bytes,
                                     const v1::ModelInfo& info);

}  // namespace glm_offload
