#include "checkpoint/open_model.h"

#include "absl/strings/match.h"
#include "base/status_macros.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/layer_list.h"
#include "model/synthetic.h"

namespace glm_offload {

absl::StatusOr<Model> OpenModel(const ModelSource& source) {
  if (absl::StartsWith(source.model, kSyntheticPrefix)) {
    ASSIGN_OR_RETURN(const SyntheticPreset preset, FindSyntheticPreset(source.model));
    ASSIGN_OR_RETURN(const std::vector<int> layers, SelectLayers(source.layers, preset.spec));
    return MakeSyntheticModel(preset, layers);
  }
  ASSIGN_OR_RETURN(Checkpoint checkpoint,
                   InspectCheckpoint(std::make_shared<Folder>(source.model), source.layers));
  checkpoint.spec.name = source.model;
  return LoadModel(checkpoint);
}

}  // namespace glm_offload
