// KServe's ModelInfer as a ForwardDense, and the names that it shares with the other RPCs.
#pragma once

#include <map>
#include <mutex>

#include "server/method.h"

namespace glm_offload::kserve {

inline constexpr char kInput[] = "hidden_states";
inline constexpr char kOutput[] = "output";
inline constexpr char kVersion[] = "1";

std::string ModelName(int layer);
// NOT_FOUND unless `name` is a ModelName and `version` is empty or kVersion.
absl::StatusOr<int> LayerOf(const std::string& name, const std::string& version);

// Sums over each layer's successful ModelInfer calls. Thread-safe.
class Statistics {
 public:
  struct Totals {
    int64_t calls = 0;
    int64_t tokens = 0;
    double batches = 0;  // Each call counts its share of the largest batch that it was in.
    absl::Duration whole;
    absl::Duration queue;
    absl::Duration compute;
  };

  void Add(int layer, const v1::ForwardDenseResponse& reply, absl::Duration time);
  Totals Of(int layer);

 private:
  std::mutex mutex_;  // Guards all below.
  std::map<int, Totals> totals_;
};

std::unique_ptr<TensorProtocol> NewInferProtocol(Statistics& statistics);

}  // namespace glm_offload::kserve
