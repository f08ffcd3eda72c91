// What a model's config and headers tell about its size.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/open_model.h"

namespace glm_offload {

struct ModelOutline {
  // Only the shapes and formats of its matrices may be used. It has no routers.
  Model model;
  std::vector<int64_t> stored_bytes;  // Of each of those layers in the checkpoint.
  // The tensors that `pull --without` keeps, or why they are not known.
  absl::StatusOr<int64_t> front_end_bytes;
  std::string commit;  // Empty unless the source has revisions.
  bool is_hub_id = false;
};

// Finds the model as OpenModel does, but reads no tensor and writes nothing.
absl::StatusOr<ModelOutline> OutlineModel(const ModelSource& source);

}  // namespace glm_offload
