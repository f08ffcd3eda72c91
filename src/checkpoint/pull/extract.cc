#include "checkpoint/pull/extract.h"

#include <spdlog/spdlog.h>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "checkpoint/config/layer_list.h"
#include "checkpoint/format/embedding_sample.h"
#include "checkpoint/io/text.h"
#include "checkpoint/pull/destination.h"
#include "checkpoint/pull/tensor_copy.h"

namespace glm_offload {
namespace {

namespace fs = std::filesystem;

std::string LayerFile(int layer) { return absl::StrCat("layer-", layer, ".safetensors"); }

absl::Status WriteLayers(const Checkpoint& checkpoint, const Destination& destination,
                         bool allow_progress_bar) {
  TensorCopy copy(destination);
  std::vector<int> incomplete;
  std::vector<int> fitting;
  int64_t needed = 0;
  for (const StoredLayer& layer : checkpoint.layers) {
    ASSIGN_OR_RETURN(const int64_t bytes, copy.Add(LayerFile(layer.index), layer.tensors));
    needed += bytes;
    if (bytes > 0) incomplete.push_back(layer.index);
    if (bytes == 0 || destination.CheckFreeSpace(needed).ok()) fitting.push_back(layer.index);
  }
  if (const absl::Status space = destination.CheckFreeSpace(needed); !space.ok()) {
    return absl::ResourceExhaustedError(
        absl::StrCat(space.message(), "; ",
                     fitting.empty() ? absl::StrCat("not even layer ", checkpoint.layers[0].index)
                                     : absl::StrCat("--layers=", FormatLayers(fitting)),
                     " would fit"));
  }
  if (!incomplete.empty()) {
    spdlog::info("Fetching {} for layers {} of {} into {}", SizeText(copy.missing_bytes()),
                 FormatLayers(incomplete), destination.origin, destination.folder.string());
  }
  Progress progress("Fetched", copy.missing_bytes(), allow_progress_bar);
  return copy.Run(&progress);
}

// Lists every complete layer in the folder, including those that other runs asked for.
absl::Status WriteIndex(const ModelSpec& spec, const fs::path& folder) {
  // Without a lock, another writer may add a layer between our listing and our write.
  for (std::string written;;) {
    std::vector<StoredTensor> tensors;
    for (int layer = 0; layer < spec.num_layers; ++layer) {
      if (const auto listed = ListTensors(folder / LayerFile(layer)); listed.ok()) {
        absl::c_copy(*listed, std::back_inserter(tensors));
      }
    }
    std::string text = EncodeIndexFile(tensors);
    if (text == written) return absl::OkStatus();
    RETURN_IF_ERROR(WriteFileAtomically(folder / kIndexFile, {text}));
    written = std::move(text);
  }
}

}  // namespace

absl::Status ExtractLayers(const Checkpoint& checkpoint, const std::string& origin,
                           const fs::path& folder, bool allow_progress_bar) {
  ASSIGN_OR_RETURN(const Destination destination,
                   ClaimFolder(folder, {origin, ConfigChecksum(checkpoint.config_text)}));
  RETURN_IF_ERROR(WriteFileAtomically(folder / kConfigFile, {checkpoint.config_text}));
  RETURN_IF_ERROR(WriteLayers(checkpoint, destination, allow_progress_bar));
  if (checkpoint.index) RETURN_IF_ERROR(SaveEmbeddingSample(*checkpoint.index, folder));
  return WriteIndex(checkpoint.spec, folder);
}

}  // namespace glm_offload
