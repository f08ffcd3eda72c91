// Tells the metrics of every request for a tensor, and the log of those that fail or are slow.
#pragma once

#include <optional>

#include "base/logging.h"
#include "metrics/metrics.h"
#include "server/caller.h"

namespace glm_offload {

// Thread-safe.
class Reporter {
 public:
  Reporter(Metrics& metrics, absl::Duration slow_call) : metrics_(metrics), slow_call_(slow_call) {}

  struct Request {
    std::optional<int> served_layer;
    int64_t tokens = 0;
    absl::string_view id;  // Takes the place of the caller's.
    absl::Duration time;
  };
  void Record(const Caller& caller, const absl::Status& status, const Request& request);

  Metrics& metrics() const { return metrics_; }

 private:
  Metrics& metrics_;
  const absl::Duration slow_call_;
  LimitedLog log_;
};

}  // namespace glm_offload
