#include "client/cpp/shard_info.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/layer_ranges.h"
#include "tensor/convert.h"

namespace glm_offload {
namespace {

// A little more than rounding to bf16 on one side and to fp16 on the other can move a value.
constexpr double kMaxRoundingDistance = 0.005;
// Unrelated rows have a cosine near 0. Even two releases in 2 bits stay above this.
constexpr double kMinQuantizedCosine = 0.4;
// A shard that has gone again must not hold up the one that is being compared with it.
constexpr absl::Duration kSampleTimeout = absl::Seconds(5);

struct Likeness {
  Likeness(absl::Span<const float> a, absl::Span<const float> b) {
    double aa = 0;
    double bb = 0;
    double ab = 0;
    for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
      aa += double{a[i]} * a[i];
      bb += double{b[i]} * b[i];
      ab += double{a[i]} * b[i];
    }
    // The floor is for values so small that fp16 has few bits for them.
    distance = std::sqrt(std::max(aa + bb - 2 * ab, 0.0) / std::max({aa, bb, 1e-8}));
    cosine = aa * bb == 0 ? 1 : ab / std::sqrt(aa * bb);
  }

  double distance;  // Relative.
  double cosine;
};

template <typename Layers>
std::string LayersText(const Layers& layers) {
  return absl::StrCat("[", FormatLayers({layers.begin(), layers.end()}), "]");
}

// Each of these returns a difference in words, or nothing.
std::string SettingsDifference(const v1::ModelInfo& a, const v1::ModelInfo& b) {
  std::string difference;
  const auto compare = [&](const char* name, const auto& first, const auto& second) {
    if (difference.empty() && first != second) {
      difference =
          absl::StrCat(name, " is ", first, " on the first and ", second, " on the second");
    }
  };
  const auto word = [](bool value) { return std::string(value ? "true" : "false"); };
  compare("model_type", a.model_type(), b.model_type());
  compare("synthetic", word(a.synthetic()), word(b.synthetic()));
  compare("hidden_size", a.hidden_size(), b.hidden_size());
  compare("intermediate_size", a.intermediate_size(), b.intermediate_size());
  compare("num_layers", a.num_layers(), b.num_layers());
  compare("dense_layers", LayersText(a.dense_layers()), LayersText(b.dense_layers()));
  compare("the number of scopes", a.scopes_size(), b.scopes_size());
  compare("swiglu_limit", a.swiglu_limit(), b.swiglu_limit());
  // An older server reports neither this nor any experts.
  if (a.norm_epsilon() != 0 && b.norm_epsilon() != 0) {
    compare("norm_epsilon", a.norm_epsilon(), b.norm_epsilon());
  }
  if (a.num_experts() == 0 || b.num_experts() == 0) return difference;
  compare("num_experts", a.num_experts(), b.num_experts());
  compare("experts_per_token", a.experts_per_token(), b.experts_per_token());
  compare("expert_intermediate_size", a.expert_intermediate_size(), b.expert_intermediate_size());
  compare("shared_expert_intermediate_size", a.shared_expert_intermediate_size(),
          b.shared_expert_intermediate_size());
  compare("expert_groups", a.expert_groups(), b.expert_groups());
  compare("expert_groups_per_token", a.expert_groups_per_token(), b.expert_groups_per_token());
  compare("normalize_expert_weights", word(a.normalize_expert_weights()),
          word(b.normalize_expert_weights()));
  compare("routed_scaling_factor", a.routed_scaling_factor(), b.routed_scaling_factor());
  return difference;
}

std::string EmbeddingDifference(const v1::ModelInfo& a, const v1::ModelInfo& b) {
  const double distance = Likeness(a.embedding_sample(), b.embedding_sample()).distance;
  if (distance <= kMaxRoundingDistance) return "";
  return absl::StrFormat("the token embeddings of their checkpoints are %.1f%% apart",
                         100 * distance);
}

std::vector<float> ValuesOf(const v1::Tensor& rows) {
  const DType dtype = rows.dtype() == v1::DTYPE_F32 ? DType::kF32 : DType::kBf16;
  std::vector<float> values(rows.data().size() / SizeOf(dtype));
  ConvertToFloat(dtype, rows.data().data(), absl::MakeSpan(values));
  return values;
}

bool IsQuantized(const v1::MatrixSample& matrix) {
  const std::string& type = matrix.element_type();
  return type != "bf16" && type != "f16" && type != "f32";
}

std::string SampleDifference(int layer, const v1::WeightSample& a, const v1::WeightSample& b) {
  // A recipe may move scales into the matrices that it leaves as floats.
  const bool quantized =
      absl::c_any_of(a.matrices(), IsQuantized) || absl::c_any_of(b.matrices(), IsQuantized);
  double cosines = 0;
  int compared = 0;
  for (const v1::MatrixSample& ours : a.matrices()) {
    const auto theirs = absl::c_find_if(b.matrices(), [&](const v1::MatrixSample& each) {
      return each.name() == ours.name() && absl::c_equal(each.row_indices(), ours.row_indices());
    });
    if (theirs == b.matrices().end()) continue;
    const Likeness likeness(ValuesOf(ours.rows()), ValuesOf(theirs->rows()));
    if (!quantized && likeness.distance > kMaxRoundingDistance) {
      return absl::StrFormat("their %s weights of layer %d are %.1f%% apart", ours.name(), layer,
                             100 * likeness.distance);
    }
    if (!absl::EndsWith(ours.name(), "_proj")) continue;  // Any two norms look alike.
    cosines += likeness.cosine;
    ++compared;
  }
  if (cosines >= kMinQuantizedCosine * compared) return "";
  return absl::StrFormat("their weights of layer %d are unrelated", layer);
}

std::string SharedLayerDifference(const AnsweredShard& a, const AnsweredShard& b,
                                  const CallDeadline& outer) {
  if (a.info.weights_fingerprint() == b.info.weights_fingerprint()) return "";
  const auto layer = absl::c_find_first_of(a.info.served_layers(), b.info.served_layers());
  if (layer == a.info.served_layers().end()) return "";
  CallDeadline deadline(absl::Now() + kSampleTimeout,
                        [outer = outer]() mutable { return !outer.Check().ok(); });
  const absl::StatusOr<v1::WeightSample> ours = a.target.GetWeightSample(*layer, deadline);
  const absl::StatusOr<v1::WeightSample> theirs = b.target.GetWeightSample(*layer, deadline);
  return ours.ok() && theirs.ok() ? SampleDifference(*layer, *ours, *theirs) : "";
}

// Adds the parts of `more` that `list` lacks.
void AddDistinct(std::string& list, const std::string& more, const char* separator) {
  std::vector<std::string> parts = absl::StrSplit(list, separator);
  for (const absl::string_view part : absl::StrSplit(more, separator)) {
    if (!absl::c_linear_search(parts, part)) parts.emplace_back(part);
  }
  list = absl::StrJoin(parts, separator);
}

// 0 stands for none.
int64_t LeastLimit(int64_t a, int64_t b) { return a == 0 || b == 0 ? a + b : std::min(a, b); }

}  // namespace

absl::Status CheckSameModel(const AnsweredShard& first, const AnsweredShard& second,
                            const CallDeadline& deadline) {
  std::string difference = SettingsDifference(first.info, second.info);
  if (difference.empty()) difference = EmbeddingDifference(first.info, second.info);
  if (difference.empty()) difference = SharedLayerDifference(first, second, deadline);
  if (difference.empty()) return absl::OkStatus();
  const auto describe = [](const AnsweredShard& shard) {
    return absl::StrFormat("%s (layers %s of %s)", shard.name,
                           LayersText(shard.info.served_layers()), shard.info.model());
  };
  return absl::FailedPreconditionError(
      absl::StrFormat("the shards %s and %s hold different models: %s", describe(first),
                      describe(second), difference));
}

v1::ModelInfo MergeShardInfo(const std::vector<v1::ModelInfo>& shards) {
  v1::ModelInfo whole = shards.front();
  std::set<int> layers(whole.served_layers().begin(), whole.served_layers().end());
  for (const v1::ModelInfo& shard : absl::MakeSpan(shards).subspan(1)) {
    layers.insert(shard.served_layers().begin(), shard.served_layers().end());
    absl::StrAppend(whole.mutable_weights_fingerprint(), ",", shard.weights_fingerprint());
    AddDistinct(*whole.mutable_weight_format(), shard.weight_format(), "+");
    AddDistinct(*whole.mutable_device(), shard.device(), "; ");
    AddDistinct(*whole.mutable_device_name(), shard.device_name(), "; ");
    AddDistinct(*whole.mutable_server_version(), shard.server_version(), "; ");
    whole.set_weight_bytes(whole.weight_bytes() + shard.weight_bytes());
    whole.set_batch_invariant(whole.batch_invariant() && shard.batch_invariant());
    whole.set_int8_activations(whole.int8_activations() || shard.int8_activations());
    whole.set_max_request_bytes(LeastLimit(whole.max_request_bytes(), shard.max_request_bytes()));
    whole.set_max_queue_bytes(LeastLimit(whole.max_queue_bytes(), shard.max_queue_bytes()));
    whole.set_max_batch_tokens(LeastLimit(whole.max_batch_tokens(), shard.max_batch_tokens()));
    whole.set_max_expert_batch_tokens(
        LeastLimit(whole.max_expert_batch_tokens(), shard.max_expert_batch_tokens()));
  }
  whole.mutable_served_layers()->Assign(layers.begin(), layers.end());
  return whole;
}

}  // namespace glm_offload
