// Checks a request against what the server holds. Messages give the expected and the given value.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "backend/executor.h"
#include "engine/tensor_request.h"

namespace glm_offload {

// The start of a caller's text, fit for a status message.
std::string Quote(absl::string_view text);

// OK if `expected` is empty or the server's own.
absl::Status CheckFingerprint(const std::string& expected, const v1::ModelInfo& info);

// The position of the model's layer `number` among the served ones.
absl::StatusOr<int> FindLayer(std::optional<int> number, const v1::ModelInfo& info);

template <typename Request>
absl::StatusOr<int> FindRequestedLayer(const Request& request, const v1::ModelInfo& info) {
  return FindLayer(request.has_layer_idx() ? std::optional(request.layer_idx()) : std::nullopt,
                   info);
}

// The request's rows, with no memory yet.
absl::StatusOr<RowSpan> ValidateRows(const TensorRequest& request, const v1::ModelInfo& info);

// For an input and an output of `bytes` each, in a device region or in shared memory.
absl::Status CheckOffsets(int64_t input, int64_t output, int64_t bytes, int64_t region_bytes);

}  // namespace glm_offload
