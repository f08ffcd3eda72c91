// A SwiGLU as every backend runs it: two products, the first with gate and up in one matrix.
#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "model/model.h"

namespace glm_offload {

template <typename Matrix>
struct FusedSwiGlu {
  Matrix gate_up;
  Matrix down;
};

// What to pack into one matrix: parts of equal shape, whose rows a backend interleaves.
struct MatrixParts {
  std::vector<const WeightMatrix*> parts;
  WeightFormat format = WeightFormat::kBf16;
};

// Gives each matrix its most compact format. It is widened to bf16 if that format is not in
// `supported`, or if it is fused with a matrix of another format or order of columns. The result
// refers to `weights`.
inline FusedSwiGlu<MatrixParts> Fuse(const SwiGluWeights& weights,
                                     const std::set<WeightFormat>& supported) {
  const auto join = [&](std::vector<const WeightMatrix*> parts) {
    const WeightMatrix& first = *parts.front();
    const WeightMatrix& last = *parts.back();
    const WeightFormat format = CompactFormatOf(first);
    const bool keep = supported.contains(format) && CompactFormatOf(last) == format &&
                      (!IsGrouped(format) || first.grouped()->layout().column_order ==
                                                 last.grouped()->layout().column_order);
    return MatrixParts{std::move(parts), keep ? format : WeightFormat::kBf16};
  };
  return {join({weights.gate.get(), weights.up.get()}), join({weights.down.get()})};
}

inline bool HasExpertLayers(const Model& model) {
  return std::any_of(model.layers.begin(), model.layers.end(),
                     [](const LayerWeights& layer) { return !layer.experts.empty(); });
}

// A layer's SwiGLUs: the one that takes every row, and then any routed experts.
inline std::vector<const SwiGluWeights*> UnitsOf(const LayerWeights& layer) {
  std::vector<const SwiGluWeights*> units = {&layer.mlp};
  for (const SwiGluWeights& expert : layer.experts) units.push_back(&expert);
  return units;
}

// The widest SwiGLU in each kind of layer, or 0 without that kind. They size a backend's buffers.
struct LayerWidths {
  void Include(const LayerWidths& other) {
    dense = std::max(dense, other.dense);
    expert = std::max(expert, other.expert);
  }
  int64_t widest() const { return std::max(dense, expert); }
  bool has_experts() const { return expert > 0; }

  int64_t dense = 0;
  int64_t expert = 0;
};

inline LayerWidths WidthsOf(absl::Span<const LayerWeights> layers) {
  LayerWidths widths;
  for (const LayerWeights& layer : layers) {
    int64_t& widest = layer.experts.empty() ? widths.dense : widths.expert;
    for (const SwiGluWeights* unit : UnitsOf(layer)) widest = std::max(widest, unit->width());
  }
  return widths;
}

inline std::vector<FusedSwiGlu<MatrixParts>> FuseUnitsOf(const LayerWeights& layer,
                                                         const std::set<WeightFormat>& supported) {
  std::vector<FusedSwiGlu<MatrixParts>> fused;
  for (const SwiGluWeights* unit : UnitsOf(layer)) fused.push_back(Fuse(*unit, supported));
  return fused;
}

template <typename Size>
int64_t SumOverMatrices(absl::Span<const FusedSwiGlu<MatrixParts>> units, Size size) {
  int64_t total = 0;
  for (const auto& [gate_up, down] : units) total += size(gate_up) + size(down);
  return total;
}

// The formats that Fuse gives a model's matrices.
inline std::set<WeightFormat> FusedFormatsOf(const Model& model,
                                             const std::set<WeightFormat>& supported) {
  std::set<WeightFormat> formats;
  for (const LayerWeights& layer : model.layers) {
    for (const auto& [gate_up, down] : FuseUnitsOf(layer, supported)) {
      formats.insert({gate_up.format, down.format});
    }
  }
  return formats;
}

// Such as "fp8" or "bf16+fp8".
inline std::string DescribeFormats(const std::set<WeightFormat>& formats) {
  return absl::StrJoin(formats, "+",
                       [](std::string* out, WeightFormat format) { *out += NameOf(format); });
}

}  // namespace glm_offload
