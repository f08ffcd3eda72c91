#include "checkpoint/format/embedding_sample.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "checkpoint/format/tensor_values.h"
#include "checkpoint/io/file.h"

namespace glm_offload {
namespace {

constexpr char kSampleFile[] = "embedding-sample.txt";
// Clients compare servers of any release, so these stay. A low number is a common token, which
// every fine-tune sees, and 0 may be padding.
constexpr int64_t kToken = 13;
constexpr int64_t kValues = 16;

bool IsEmbeddingTable(const std::string& name) {
  // The multi-token-prediction layer has a table of its own.
  return !absl::StrContains(name, "layers.") && (absl::EndsWith(name, "embed_tokens.weight") ||
                                                 absl::EndsWith(name, "word_embeddings.weight"));
}

std::vector<float> ReadSaved(Repository& folder) {
  const absl::StatusOr<std::string> text = folder.ReadText(kSampleFile, /*max_bytes=*/4096);
  if (!text.ok() || !absl::EndsWith(*text, "\n")) return {};
  std::vector<float> values;
  for (const absl::string_view line : absl::StrSplit(*text, '\n', absl::SkipEmpty())) {
    if (!absl::SimpleAtof(line, &values.emplace_back()) || !std::isfinite(values.back())) return {};
  }
  return values;
}

}  // namespace

std::vector<float> SampleEmbeddings(TensorIndex& index) {
  if (index.repository()->is_pulled()) return ReadSaved(*index.repository());
  const absl::StatusOr<StoredTensor> table = index.Find(index.FindName(IsEmbeddingTable));
  if (!table.ok() || table->shape.size() != 2 || table->shape[0] <= kToken) return {};
  const std::optional<DType> dtype = ParseDType(table->dtype);
  if (!dtype) return {};
  std::vector<float> values(std::min(kValues, table->shape[1]));
  const absl::StatusOr<Bytes> bytes = ReadBytes(*table, kToken * table->shape[1] * SizeOf(*dtype),
                                                std::ssize(values) * SizeOf(*dtype));
  if (!bytes.ok() || !ToFiniteFloats(*table, bytes->get(), absl::MakeSpan(values)).ok()) return {};
  return values;
}

absl::Status SaveEmbeddingSample(TensorIndex& source, const std::filesystem::path& folder) {
  std::string text;
  for (const float value : SampleEmbeddings(source)) absl::StrAppendFormat(&text, "%.9g\n", value);
  return text.empty() ? absl::OkStatus() : WriteFileAtomically(folder / kSampleFile, {text});
}

}  // namespace glm_offload
