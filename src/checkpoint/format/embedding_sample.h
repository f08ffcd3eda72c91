// A few values that tell one checkpoint from another of the same architecture, whichever layers a
// server holds. Training moves the token embeddings, and quantized releases keep them.
#pragma once

#include <filesystem>
#include <vector>

#include "checkpoint/format/tensor_index.h"

namespace glm_offload {

// Empty if the checkpoint lacks them, cannot read them, or has them quantized: nothing depends on
// them but the comparison of shards.
std::vector<float> SampleEmbeddings(TensorIndex& index);

// Keeps the sample in a folder of pulled layers, where SampleEmbeddings finds it. A stored format:
// see docs/downloads.md.
absl::Status SaveEmbeddingSample(TensorIndex& source, const std::filesystem::path& folder);

}  // namespace glm_offload
