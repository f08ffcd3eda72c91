#include "backend/cpu/sizes.h"

#include <algorithm>

#include "backend/cpu/expert_runner.h"

namespace glm_offload::cpu {
namespace {

// Larger batches are no faster a token, and would keep a small call waiting longer.
constexpr int64_t kDefaultBatchRows = 128;

// It bounds the scratch memory, and a small call's wait.
constexpr int64_t kMostDefaultExpertBatchRows = 4096;

// As many as give the average expert a dense layer's batch.
int64_t DefaultExpertBatchRows(const RoutingSpec& routing) {
  return std::min(kMostDefaultExpertBatchRows,
                  kDefaultBatchRows * routing.experts / routing.experts_per_token);
}

}  // namespace

std::set<WeightFormat> SupportedFormats() {
  return {WeightFormat::kBf16, WeightFormat::kFp8, WeightFormat::kInt8, WeightFormat::kInt4,
          WeightFormat::kNvfp4};
}

int64_t WeightBytes(const ModelSpec& spec, const LayerWeights& layer, const Packer& packer) {
  return packer.BytesOf(FuseUnitsOf(layer, SupportedFormats())) +
         std::ssize(layer.experts) * spec.hidden * int64_t{sizeof(float)};
}

Buffers SizeBuffers(const ModelSpec& spec, const LayerWidths& widths, int64_t max_batch_rows,
                    int threads) {
  const auto limit = [&](int64_t rows) { return max_batch_rows > 0 ? max_batch_rows : rows; };
  Buffers buffers{.max_batch_rows = limit(kDefaultBatchRows)};
  if (widths.dense > 0) {
    buffers.capacity.Allow(buffers.max_batch_rows, buffers.max_batch_rows,
                           std::max(spec.hidden, widths.dense));
  }
  if (widths.has_experts()) {
    const int64_t rows = limit(DefaultExpertBatchRows(spec.routing));
    buffers.max_expert_batch_rows = rows;
    ExpertRunner::Reserve(spec, rows, std::max(spec.hidden, widths.expert), buffers.capacity);
    buffers.bytes = ExpertRunner::ScratchBytes(spec, rows);
  }
  buffers.bytes += SwiGluRunner::ScratchBytes(buffers.capacity, threads);
  return buffers;
}

}  // namespace glm_offload::cpu
