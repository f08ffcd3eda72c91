#include <algorithm>
#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/cpu_limit.h"
#include "base/status_macros.h"
#include "base/thread_pool.h"
#include "client/cli/commands.h"
#include "model/reference.h"
#include "model/synthetic.h"
#include "tensor/convert.h"

namespace glm_offload::cli {
namespace {

absl::StatusOr<double> WorstError(Client& client, const ModelSpec& spec, const LayerWeights& layer,
                                  const std::vector<int64_t>& sizes) {
  std::vector<Scope> scopes = {Scope::kMlp};
  if (spec.has_block_scope) scopes.push_back(Scope::kBlock);
  RowSampler sampler(spec.hidden);
  for (const Scope scope : scopes) {
    for (const int64_t tokens : sizes) {
      std::vector<float> input = SyntheticActivations(tokens * spec.hidden, /*seed=*/tokens);
      std::vector<std::byte> bytes(input.size() * sizeof(Bf16));
      ConvertFromFloat(input, DType::kBf16, bytes.data());
      ConvertToFloat(DType::kBf16, bytes.data(), absl::MakeSpan(input));
      RETURN_IF_ERROR(client
                          .ForwardDense({layer.index, {tokens, spec.hidden}, DType::kBf16, scope},
                                        bytes, absl::MakeSpan(bytes))
                          .status());
      std::vector<float> output(input.size());
      ConvertToFloat(DType::kBf16, bytes.data(), absl::MakeSpan(output));
      sampler.Add(scope, input, output);
    }
  }
  ThreadPool pool(AvailableCpus());
  return sampler.WorstError(spec, layer, pool);
}

}  // namespace

absl::Status Verify(Client& client, ModelSource source, const std::vector<int64_t>& tokens) {
  if (source.layers.empty()) {
    ASSIGN_OR_RETURN(const v1::ModelInfo info, client.GetModelInfo());
    source.layers = absl::StrJoin(info.served_layers(), ",");
  }
  ASSIGN_OR_RETURN(const Model model, OpenModel(source));
  for (const LayerWeights& layer : model.layers) {
    ASSIGN_OR_RETURN(const v1::ModelInfo shard, client.GetModelInfo(layer.index));
    const double limit = RowErrorLimit(shard.int8_activations());
    ASSIGN_OR_RETURN(const double error, WorstError(client, model.spec, layer, tokens));
    if (error > limit) {
      return absl::DataLossError(
          absl::StrFormat("layer %d differs from %s: relative error %.1e, limit %.1e", layer.index,
                          source.model, error, limit));
    }
    std::cout << absl::StrFormat("layer %d matches fp64: worst relative error of a row %.1e",
                                 layer.index, error)
              << std::endl;
  }
  return absl::OkStatus();
}

}  // namespace glm_offload::cli
