// Counts every request and batch, for the metrics and for KServe's statistics, and logs the
// requests that fail or are slow.
#pragma once

#include <map>
#include <optional>

#include "base/logging.h"
#include "base/mutex.h"
#include "engine/caller.h"
#include "metrics/metrics.h"

namespace glm_offload {

// Thread-safe.
class Reporter {
 public:
  Reporter(Metrics& metrics, absl::Duration slow_call) : metrics_(metrics), slow_call_(slow_call) {}

  struct Request {
    std::optional<int> served_layer;
    int64_t tokens = 0;
    // These two take the place of the caller's.
    absl::string_view id;
    absl::string_view traceparent;
    absl::Duration time;
    absl::Duration queue_time;
    absl::Duration compute_time;
  };
  void RecordRequest(const Caller& caller, const absl::Status& status, const Request& request);
  void RecordBatch(int layer, int64_t tokens, absl::Duration time, absl::Duration own_time);

  // Sums over a layer's batches and successful requests.
  struct LayerTotals {
    int64_t batches = 0;
    int64_t requests = 0;
    int64_t tokens = 0;
    absl::Duration time;
    absl::Duration queue_time;
    absl::Duration compute_time;
  };
  LayerTotals TotalsOf(int layer);

  Metrics& metrics() const { return metrics_; }

 private:
  void Log(const Caller& caller, const absl::Status& status, const Request& request);

  Metrics& metrics_;
  const absl::Duration slow_call_;
  LimitedLog log_;
  Mutex mutex_;
  std::map<int, LayerTotals> totals_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace glm_offload
