// Copies some of a checkpoint's layers into a checkpoint of their own.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/status.h"
#include "checkpoint/format/checkpoint.h"

namespace glm_offload {

// Writes config.json, a layer-N.safetensors for each layer, an index, and glm-offload.json, which
// records `origin`: a name for exactly these weights. Tensors are copied bit for bit, with
// checksums. The sample of the embeddings comes along, if there is one.
//
// Layers that the folder already has are verified and repaired, an interrupted copy is resumed, and
// processes may share the folder. A folder that holds any other checkpoint is refused and
// untouched.
absl::Status ExtractLayers(const Checkpoint& checkpoint, const std::string& origin,
                           const std::filesystem::path& folder, bool allow_progress_bar);

}  // namespace glm_offload
