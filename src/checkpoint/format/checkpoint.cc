#include "checkpoint/format/checkpoint.h"

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "checkpoint/config/config.h"
#include "checkpoint/config/layer_list.h"
#include "checkpoint/format/embedding_sample.h"
#include "checkpoint/format/unsupported.h"

namespace glm_offload {
namespace {

constexpr char kByteOrderMark[] = "\xef\xbb\xbf";

absl::StatusOr<std::string> ReadConfigText(Repository& repository) {
  absl::StatusOr<std::string> text = repository.ReadText(kConfigFile, kMaxConfigBytes);
  if (absl::IsNotFound(text.status())) {
    RETURN_IF_ERROR(RejectUnsupportedFiles(repository.name(), repository.List()));
  }
  if (text.ok()) RETURN_IF_ERROR(RejectLfsPointer(*text, repository.NameOf(kConfigFile)));
  return text;
}

absl::Status RejectLeftOutLayers(const Family& family, const TensorIndex& index,
                                 std::vector<int> layers) {
  std::erase_if(layers, [&](int layer) {
    return absl::c_none_of(family.layer_prefixes, [&](const std::string& start) {
      return index.AnyStartsWith(absl::StrCat(start, layer, ".mlp.", kLeftOutTensor));
    });
  });
  if (layers.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      index.name(), " is a front end's checkpoint, from `pull --without`, and lacks the MLPs of ",
      "layers ", FormatLayers(layers),
      ". Use the whole model, or a folder that `pull --layers` wrote"));
}

// Early AWQ and GPTQ releases keep their settings in a file of their own. They are added to the
// config's text, so that a pulled folder has them too, under the config's checksum.
absl::Status AddQuantizerFile(Repository& repository, const TensorIndex& index, ModelConfig& config,
                              std::string& config_text) {
  const auto is_qweight = [](const std::string& name) { return absl::EndsWith(name, ".qweight"); };
  if (config.quantization.is_present || index.FindName(is_qweight).empty()) return absl::OkStatus();
  for (const char* file : {"quantize_config.json", "quant_config.json"}) {
    const absl::StatusOr<std::string> text = repository.ReadText(file, kMaxConfigBytes);
    if (absl::IsNotFound(text.status())) continue;
    RETURN_IF_ERROR(text.status());
    ASSIGN_OR_RETURN(const Json section, Json::Parse(*text, repository.NameOf(file)));
    ASSIGN_OR_RETURN(config.quantization, ParseQuantizationConfig(section));
    // At the end, since the last of two equal keys counts.
    config_text.insert(config_text.rfind('}'),
                       absl::StrCat(", \"quantization_config\": ",
                                    absl::StripPrefix(*text, kByteOrderMark), "\n"));
    break;
  }
  return absl::OkStatus();
}

absl::StatusOr<SwiGluWeights> OpenSwiGlu(const StoredSwiGlu& stored, std::string name,
                                         MatrixOpener open) {
  const int64_t width = stored.down.cols;
  SwiGluWeights weights{.name = std::move(name)};
  ASSIGN_OR_RETURN(weights.gate, open(stored.gate, 0, width));
  ASSIGN_OR_RETURN(weights.up,
                   stored.up ? open(*stored.up, 0, width) : open(stored.gate, width, width));
  ASSIGN_OR_RETURN(weights.down, open(stored.down, 0, stored.down.rows));
  return weights;
}

absl::StatusOr<LayerWeights> OpenMatrices(const StoredLayer& stored, MatrixOpener open) {
  LayerWeights layer{.index = stored.index};
  const std::string name = absl::StrCat("layer ", stored.index);
  ASSIGN_OR_RETURN(layer.mlp,
                   OpenSwiGlu(stored.mlp, stored.router ? name + "'s shared expert" : name, open));
  for (const StoredSwiGlu& expert : stored.experts) {
    const std::string expert_name = absl::StrCat(name, "'s expert ", layer.experts.size());
    ASSIGN_OR_RETURN(layer.experts.emplace_back(), OpenSwiGlu(expert, expert_name, open));
  }
  return layer;
}

}  // namespace

absl::StatusOr<Checkpoint> InspectCheckpoint(const std::shared_ptr<Repository>& repository,
                                             const std::string& layers) {
  RETURN_IF_ERROR(RejectAdapter(*repository));
  ASSIGN_OR_RETURN(std::string text, ReadConfigText(*repository));
  ASSIGN_OR_RETURN(ModelConfig config, ParseConfig(text, repository->NameOf(kConfigFile)));
  ASSIGN_OR_RETURN(const std::vector<int> selected, SelectLayers(layers, config.spec));
  ASSIGN_OR_RETURN(WeightFiles files, FindWeightFiles(*repository, config.weights_file));
  auto index = std::make_shared<TensorIndex>(repository, std::move(files));
  RETURN_IF_ERROR(RejectLeftOutLayers(*config.family, *index, selected));
  RETURN_IF_ERROR(AddQuantizerFile(*repository, *index, config, text));
  ASSIGN_OR_RETURN(std::vector<StoredLayer> found, FindLayers(config, *index, selected));
  return Checkpoint{text, config.spec, std::move(found), std::move(index)};
}

absl::StatusOr<LayerWeights> LoadLayer(const StoredLayer& stored, MatrixOpener open) {
  ASSIGN_OR_RETURN(LayerWeights layer, OpenMatrices(stored, open));
  if (stored.input_norm) {
    ASSIGN_OR_RETURN(layer.input_norm, ReadFiniteFloats(*stored.input_norm));
  }
  if (stored.output_norm) {
    ASSIGN_OR_RETURN(layer.output_norm, ReadFiniteFloats(*stored.output_norm));
  }
  if (stored.router) {
    ASSIGN_OR_RETURN(layer.router.matrix, ReadFiniteFloats(stored.router->matrix));
    ASSIGN_OR_RETURN(layer.router.bias, ReadFiniteFloats(stored.router->bias));
  }
  return layer;
}

absl::StatusOr<LayerWeights> OutlineLayer(const StoredLayer& stored) {
  return OpenMatrices(stored, OutlineMatrix);
}

absl::StatusOr<Model> LoadModel(const Checkpoint& checkpoint) {
  Model model{.spec = checkpoint.spec};
  for (const StoredLayer& stored : checkpoint.layers) {
    ASSIGN_OR_RETURN(model.layers.emplace_back(), LoadLayer(stored));
  }
  model.embedding_sample = SampleEmbeddings(*checkpoint.index);
  return model;
}

}  // namespace glm_offload
