// What the answers of several shards say about the model as a whole.
#pragma once

#include <string>
#include <vector>

#include "client/cpp/target.h"

namespace glm_offload {

struct AnsweredShard {
  const std::string& name;
  Target& target;
  const v1::ModelInfo& info;
};

// Fails, with FAILED_PRECONDITION, only on proof that two shards hold different models. Their
// weight formats and their names for the model may differ. It asks both for a weight sample if they
// share a layer.
absl::Status CheckSameModel(const AnsweredShard& first, const AnsweredShard& second,
                            const CallDeadline& deadline);

// The union of the layers, the sums of the sizes, and the limits and promises that hold for all.
v1::ModelInfo MergeShardInfo(const std::vector<v1::ModelInfo>& shards);

}  // namespace glm_offload
