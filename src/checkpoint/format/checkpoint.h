// The feed-forward layers of a checkpoint: first where they are, then their weights.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "checkpoint/format/decode.h"
#include "checkpoint/format/stored_layer.h"
#include "checkpoint/io/repository.h"
#include "model/model.h"

namespace glm_offload {

// What a front end's checkpoint has after a layer's "mlp.", in place of all else. A stored format:
// see docs/front-end-checkpoint.md.
inline constexpr char kLeftOutTensor[] = "left_out_needs_glm_offload";

struct Checkpoint {
  std::string config_text;
  ModelSpec spec;
  std::vector<StoredLayer> layers;
  std::shared_ptr<TensorIndex> index;  // For the tensors of other layers and modules.
};

// Reads the config, the index and the headers of the shards that hold `layers` (as for
// SelectLayers). It reads no tensor, so a model that we cannot serve is refused before a download.
absl::StatusOr<Checkpoint> InspectCheckpoint(const std::shared_ptr<Repository>& repository,
                                             const std::string& layers);

using MatrixOpener = absl::FunctionRef<decltype(OpenMatrix)>;

// These read the norms, routers and small scales. The matrices keep their files and read on demand.
absl::StatusOr<LayerWeights> LoadLayer(const StoredLayer& stored, MatrixOpener open = OpenMatrix);
absl::StatusOr<Model> LoadModel(const Checkpoint& checkpoint);

// The shapes and formats of a layer's matrices, with no norms or router. It reads nothing.
absl::StatusOr<LayerWeights> OutlineLayer(const StoredLayer& stored);

}  // namespace glm_offload
