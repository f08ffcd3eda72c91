#include "checkpoint/outline.h"

#include "absl/strings/match.h"
#include "base/status_macros.h"
#include "checkpoint/config/layer_list.h"
#include "checkpoint/locate.h"
#include "checkpoint/pull/front_end.h"
#include "model/synthetic.h"

namespace glm_offload {
namespace {

int64_t BytesOf(const std::vector<StoredTensor>& tensors) {
  int64_t bytes = 0;
  for (const StoredTensor& tensor : tensors) bytes += tensor.size;
  return bytes;
}

absl::StatusOr<ModelOutline> OutlineSynthetic(const ModelSource& source) {
  ASSIGN_OR_RETURN(const SyntheticPreset preset, FindSyntheticPreset(source.model));
  ASSIGN_OR_RETURN(const std::vector<int> layers, SelectLayers(source.layers, preset.spec));
  ModelOutline outline{
      .model = {preset.spec},
      .stored_bytes = std::vector<int64_t>(layers.size()),
      .front_end_bytes = absl::NotFoundError("a synthetic model has only its MLPs")};
  // One at a time, since the routers of a whole model take half a gigabyte.
  for (const int layer : layers) {
    outline.model.layers.push_back(std::move(MakeSyntheticModel(preset, {layer}).layers[0]));
    outline.model.layers.back().router = RouterWeights();
  }
  return outline;
}

absl::StatusOr<int64_t> FrontEndBytes(const Checkpoint& checkpoint) {
  if (checkpoint.index->repository()->is_pulled()) {
    return absl::NotFoundError(checkpoint.index->name() + " holds only a part of the model");
  }
  ASSIGN_OR_RETURN(const std::vector<StoredTensor> kept, FindKeptTensors(checkpoint));
  return BytesOf(kept);
}

// A cache has only the files that somebody asked for, so the Hub may have to tell the rest.
absl::StatusOr<int64_t> FindFrontEndBytes(const ModelSource& source,
                                          const LocatedCheckpoint& located,
                                          const HubSettings& settings) {
  absl::StatusOr<int64_t> bytes = FrontEndBytes(located.checkpoint);
  if (bytes.ok() || !located.in_cache || settings.offline) return bytes;
  ASSIGN_OR_RETURN(const auto hub, OpenOnHub(source.model, located.commit, settings));
  ASSIGN_OR_RETURN(const Checkpoint whole, InspectCheckpoint(hub, source.layers));
  return FrontEndBytes(whole);
}

}  // namespace

absl::StatusOr<ModelOutline> OutlineModel(const ModelSource& source) {
  if (absl::StartsWith(source.model, kSyntheticPrefix)) return OutlineSynthetic(source);
  const HubSettings settings = HubSettings::FromEnvironment();
  ASSIGN_OR_RETURN(const LocatedCheckpoint located, LocateCheckpoint(source, settings));
  ModelOutline outline{.model = {located.checkpoint.spec},
                       .front_end_bytes = FindFrontEndBytes(source, located, settings),
                       .commit = located.commit,
                       .is_hub_id = located.remote || located.in_cache};
  outline.model.spec.name = source.model;
  for (const StoredLayer& layer : located.checkpoint.layers) {
    ASSIGN_OR_RETURN(outline.model.layers.emplace_back(), OutlineLayer(layer));
    outline.stored_bytes.push_back(BytesOf(layer.tensors));
  }
  return outline;
}

}  // namespace glm_offload
