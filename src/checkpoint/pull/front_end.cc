#include "checkpoint/pull/front_end.h"

#include <spdlog/spdlog.h>

#include <map>
#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "checkpoint/config/layer_list.h"
#include "checkpoint/format/module_tensors.h"
#include "checkpoint/io/text.h"
#include "checkpoint/pull/destination.h"
#include "checkpoint/pull/stored_sample.h"
#include "checkpoint/pull/tensor_copy.h"
#include "checkpoint/pull/verified_folder.h"

namespace glm_offload {
namespace {

namespace fs = std::filesystem;

// transformers finds it only as the variant "front-end", so alone it finds no weights at all.
constexpr char kFrontEndIndexFile[] = "model.safetensors.index.front-end.json";
constexpr absl::string_view kMlpModule = ".mlp.";
constexpr int64_t kMaxFileBytes = 4096 * kMiB;
// Layers are sampled together until they have this many SwiGLUs, which bounds the memory.
constexpr int64_t kSwiGlusPerBatch = 128;

// Such as "model.layers.0.mlp.". Empty for a tensor that is in no MLP.
std::string MlpPrefix(const std::string& name) {
  const size_t start = name.find(std::string(kMlpModule));
  return start == std::string::npos ? "" : name.substr(0, start + kMlpModule.size());
}

// Such as "model.layers.0.mlp.down_proj".
std::string MlpChild(const std::string& name) {
  return name.substr(0, name.find('.', MlpPrefix(name).size()));
}

std::string MlpPrefix(const StoredLayer& layer) { return MlpPrefix(layer.tensors[0].name); }

// The errors of InspectCheckpoint speak of --layers. Naming fewer layers is no remedy here.
absl::Status ForWithoutFlag(const absl::Status& status) {
  absl::string_view message = status.message();
  message = message.substr(0, message.find(". To use only the complete layers"));
  const bool names_flag = absl::ConsumePrefix(&message, "--layers");
  return {status.code(), absl::StrCat(names_flag ? "--without" : "", message)};
}

std::string SampleFile(int layer) { return absl::StrCat("left-out-", layer, ".safetensors"); }

// Errs on the high side: a row of each expert, and 64 rows besides, in fp32.
int64_t SampleBytes(const StoredLayer& layer) {
  const StoredMatrix& down = layer.mlp.down;
  return (std::ssize(layer.experts) + 64) * (4 * std::max(down.rows, down.cols) + 256);
}

class BytesInMemory final : public ByteSource {
 public:
  BytesInMemory(std::string name, std::string bytes)
      : name_(std::move(name)), bytes_(std::move(bytes)) {}

  const std::string& name() const override { return name_; }
  int64_t size() const override { return std::ssize(bytes_); }
  absl::Status Read(int64_t offset, int64_t length, void* out) const override {
    bytes_.copy(static_cast<char*>(out), length, offset);
    return absl::OkStatus();
  }

 private:
  const std::string name_;
  const std::string bytes_;
};

bool HasIntactSample(Repository& folder, int layer) {
  const auto tensors = ListTensors(folder, SampleFile(layer));
  return tensors.ok() && tensors->size() == 1 && tensors->front().ReadAll().ok();
}

absl::Status WriteSampleBatch(absl::Span<const StoredLayer* const> layers, BatchedReads& reads,
                              const Destination& destination) {
  std::vector<std::string> samples(layers.size());
  RETURN_IF_ERROR(reads.Run([&]() -> absl::Status {
    for (size_t i = 0; i < layers.size(); ++i) {
      ASSIGN_OR_RETURN(samples[i], EncodeSample(*layers[i], reads));
    }
    return absl::OkStatus();
  }));
  std::vector<StoredTensor> tensors;
  TensorCopy copy(destination);
  for (size_t i = 0; i < layers.size(); ++i) {
    const std::string file = SampleFile(layers[i]->index);
    const auto bytes = std::make_shared<BytesInMemory>(file, std::move(samples[i]));
    tensors.push_back(
        {MlpPrefix(*layers[i]) + kLeftOutTensor, "U8", {bytes->size()}, bytes->size(), 0, bytes});
    RETURN_IF_ERROR(copy.Add(file, {tensors.back()}).status());
  }
  return copy.Run(nullptr);
}

absl::Status WriteSamples(const std::vector<const StoredLayer*>& layers, BatchedReads& reads,
                          const Destination& destination) {
  std::vector<const StoredLayer*> batch;
  std::vector<int> numbers;
  int64_t swiglus = 0;
  for (const StoredLayer* layer : layers) {
    batch.push_back(layer);
    numbers.push_back(layer->index);
    swiglus += 1 + std::ssize(layer->experts);
    if (swiglus < kSwiGlusPerBatch && layer != layers.back()) continue;
    spdlog::info("Sampling the MLPs of layers {}", FormatLayers(numbers));
    RETURN_IF_ERROR(WriteSampleBatch(batch, reads, destination));
    batch.clear();
    numbers.clear();
    swiglus = 0;
  }
  return absl::OkStatus();
}

// By the name of the file that is to hold them.
std::map<std::string, std::vector<StoredTensor>> Shard(const std::vector<StoredTensor>& tensors) {
  std::map<std::string, std::vector<StoredTensor>> shards;
  int number = 1;
  int64_t bytes = 0;
  for (const StoredTensor& tensor : tensors) {
    if (bytes > 0 && bytes + tensor.size > kMaxFileBytes) {
      ++number;
      bytes = 0;
    }
    shards[absl::StrCat("front-end-", number, ".safetensors")].push_back(tensor);
    bytes += tensor.size;
  }
  return shards;
}

absl::Status WriteIndex(const std::vector<std::string>& files, const fs::path& folder) {
  std::vector<StoredTensor> tensors;
  for (const std::string& file : files) {
    ASSIGN_OR_RETURN(const std::vector<StoredTensor> listed, ListTensors(folder / file));
    absl::c_copy(listed, std::back_inserter(tensors));
  }
  return WriteFileAtomically(folder / kFrontEndIndexFile, {EncodeIndexFile(tensors)});
}

// People edit a chat template or a config, and a file of ours is whole once it has its name.
absl::Status WriteUnlessPresent(const fs::path& folder, const std::string& file,
                                const std::string& text) {
  const fs::path path = folder / file;
  if (!IsTaken(path)) {
    RETURN_IF_ERROR(CreateFolder(path.parent_path()));
    return WriteFileAtomically(path, {text});
  }
  if (const auto stored = Folder(folder).ReadText(file, std::ssize(text));
      !stored.ok() || *stored != text) {
    spdlog::warn(
        "Keeping {}, which differs from the model's; to restore it, delete it and pull again",
        path.string());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<StoredTensor>> FindKeptTensors(const Checkpoint& left_out) {
  std::set<std::string> prefixes;
  std::set<std::string> served_modules;
  for (const StoredLayer& layer : left_out.layers) {
    prefixes.insert(MlpPrefix(layer));
    for (const StoredTensor& tensor : layer.tensors) served_modules.insert(MlpChild(tensor.name));
  }
  TensorIndex& index = *left_out.index;
  ASSIGN_OR_RETURN(std::vector<StoredTensor> tensors, index.FindAll());
  std::vector<StoredTensor> kept;
  for (StoredTensor& tensor : tensors) {
    if (!prefixes.contains(MlpPrefix(tensor.name))) {
      kept.push_back(std::move(tensor));
    } else if (!served_modules.contains(MlpChild(tensor.name))) {
      // Neither side would apply it.
      return UnknownTensor(index, tensor.name);
    }
  }
  return kept;
}

absl::StatusOr<FrontEnd> InspectFrontEnd(const std::shared_ptr<Repository>& repository,
                                         const std::string& layers) {
  if (repository->is_pulled()) {
    return absl::FailedPreconditionError(absl::StrCat(
        repository->name(), " was written by `pull`, and --without needs the whole model"));
  }
  FrontEnd front_end{.reads = std::make_shared<BatchedReads>()};
  absl::StatusOr<Checkpoint> found = InspectCheckpoint(front_end.reads->Watch(repository), layers);
  if (!found.ok()) return ForWithoutFlag(found.status());
  front_end.left_out = *std::move(found);
  ASSIGN_OR_RETURN(front_end.kept, FindKeptTensors(front_end.left_out));
  return front_end;
}

absl::Status WriteFrontEnd(const FrontEnd& front_end, const CompanionFiles& companions,
                           const std::string& origin, const fs::path& folder,
                           bool allow_progress_bar) {
  const Checkpoint& checkpoint = front_end.left_out;
  Manifest manifest{origin};
  for (const StoredLayer& layer : checkpoint.layers) manifest.left_out.push_back(layer.index);
  // transformers would load these in place of ours.
  std::vector<std::string> reserved = {"pytorch_model.bin", "pytorch_model.bin.index.json"};
  int64_t needed = std::ssize(checkpoint.config_text);
  for (const auto& [file, text] : companions) {
    reserved.push_back(file);
    if (!IsTaken(folder / file)) needed += std::ssize(text);
  }
  ASSIGN_OR_RETURN(const Destination destination, ClaimFolder(folder, manifest, reserved));

  std::vector<std::string> files;
  TensorCopy copy(destination);
  for (const auto& [file, tensors] : Shard(front_end.kept)) {
    files.push_back(file);
    ASSIGN_OR_RETURN(const int64_t bytes, copy.Add(file, tensors));
    needed += bytes;
  }
  std::vector<const StoredLayer*> unsampled;
  const std::shared_ptr<Repository> stored = OpenVerifiedFolder(folder);
  for (const StoredLayer& layer : checkpoint.layers) {
    files.push_back(SampleFile(layer.index));
    if (HasIntactSample(*stored, layer.index)) continue;
    unsampled.push_back(&layer);
    needed += SampleBytes(layer);
  }
  RETURN_IF_ERROR(destination.CheckFreeSpace(needed));

  RETURN_IF_ERROR(WriteSamples(unsampled, *front_end.reads, destination));
  if (copy.missing_bytes() > 0) {
    spdlog::info("Fetching {} of {} into {}, without the MLPs of layers {}",
                 SizeText(copy.missing_bytes()), origin, folder.string(),
                 FormatLayers(manifest.left_out));
  }
  Progress progress("Fetched", copy.missing_bytes(), allow_progress_bar);
  RETURN_IF_ERROR(copy.Run(&progress));
  for (const auto& [file, text] : companions)
    RETURN_IF_ERROR(WriteUnlessPresent(folder, file, text));
  RETURN_IF_ERROR(WriteIndex(files, folder));
  // Last, since nothing loads a folder without it. vLLM would take whichever shards it finds.
  return WriteUnlessPresent(folder, kConfigFile, checkpoint.config_text);
}

}  // namespace glm_offload
