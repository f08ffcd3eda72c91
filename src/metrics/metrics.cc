#include "metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "base/layer_ranges.h"
#include "base/mutex.h"

namespace glm_offload {
namespace {

const std::string kPrefix = "glm_offload_";

// From one token on a GPU to thousands on a CPU.
const std::vector<double> kSeconds = {25e-6, 50e-6,  100e-6, 150e-6, 200e-6, 300e-6, 500e-6,
                                      1e-3,  2.5e-3, 5e-3,   0.01,   0.025,  0.05,   0.1,
                                      0.25,  0.5,    1,      2.5,    5,      10,     30};
const std::vector<double> kTokens = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096};
const std::vector<double> kExperts = {2, 4, 8, 16, 32, 64, 128, 256, 512};

// A token's weight in the imbalance falls to 1/e after this many further choices for each expert.
// Evenly random choices then show about 1.06.
constexpr double kChoicesRemembered = 1000;

}  // namespace

struct Metrics::Series {
  template <typename Metric>
  prometheus::Family<Metric>& Family(prometheus::detail::Builder<Metric> builder, const char* name,
                                     const char* help) {
    return builder.Name(kPrefix + name).Help(help).Register(registry);
  }
  prometheus::Gauge& Gauge(const char* name, const char* help,
                           const prometheus::Labels& labels = {}) {
    return Family(prometheus::BuildGauge(), name, help).Add(labels);
  }
  prometheus::Histogram& Histogram(const char* name, const char* help,
                                   const std::vector<double>& bounds) {
    return Family(prometheus::BuildHistogram(), name, help).Add({}, bounds);
  }
  prometheus::Counter& Requests(std::optional<int> layer, absl::StatusCode code) {
    return requests.Add({{"layer", layer ? std::to_string(*layer) : "other"},
                         {"code", absl::StatusCodeToString(code)}});
  }

  // Finding a series by its labels takes longer than the rest of a request's bookkeeping.
  struct LayerCounters {
    prometheus::Counter* successes = nullptr;
    prometheus::Counter* tokens = nullptr;
  };
  LayerCounters CountersOf(int layer) {
    const MutexLock lock(mutex);
    LayerCounters& counters = counters_by_layer[layer];
    if (counters.tokens == nullptr) {
      counters = {&Requests(layer, absl::StatusCode::kOk),
                  &tokens.Add({{"layer", std::to_string(layer)}})};
    }
    return counters;
  }

  prometheus::Registry registry;
  prometheus::Family<prometheus::Counter>& requests =
      Family(prometheus::BuildCounter(), "requests_total", "ForwardDense requests answered.");
  prometheus::Family<prometheus::Counter>& tokens =
      Family(prometheus::BuildCounter(), "tokens_total", "Tokens computed.");
  prometheus::Counter& busy_seconds =
      Family(prometheus::BuildCounter(), "device_busy_seconds_total",
             "Time with any batch on the device.")
          .Add({});
  prometheus::Histogram& batch_tokens = Histogram("batch_tokens", "Tokens in a batch.", kTokens);
  prometheus::Histogram& batch_experts =
      Histogram("batch_experts", "Routed experts read in a batch of an expert layer.", kExperts);
  prometheus::Family<prometheus::Gauge>& expert_imbalance =
      Family(prometheus::BuildGauge(), "expert_imbalance",
             "Recent tokens of a layer's busiest expert, over the mean of its experts.");
  prometheus::Histogram& queue_seconds =
      Histogram("queue_seconds", "Time from a request's admission to its first batch.", kSeconds);
  prometheus::Histogram& compute_seconds = Histogram(
      "compute_seconds", "Time from a batch's start to its end, copies included.", kSeconds);
  prometheus::Histogram& request_seconds =
      Histogram("request_seconds", "Time from a whole request's arrival to its reply.", kSeconds);
  prometheus::Gauge& ready = Gauge("ready", "1 while the server takes requests.");
  prometheus::Gauge& queue_bytes =
      Gauge("queue_bytes", "Bytes of admitted requests and unsent replies.");
  prometheus::Gauge& device_used =
      Gauge("device_memory_used_bytes",
            "Memory in use on the GPU, or resident in this process on a CPU.");
  prometheus::Gauge& device_total =
      Gauge("device_memory_total_bytes", "Memory of the GPU or host.");

  Mutex mutex;
  std::map<int, LayerCounters> counters_by_layer ABSL_GUARDED_BY(mutex);
  std::map<int, std::vector<double>> recent_tokens_by_expert ABSL_GUARDED_BY(mutex);  // By layer.
};

Metrics::Metrics(const std::string& version) : series_(std::make_unique<Series>()) {
  series_->Gauge("build_info", "The server's version.", {{"version", version}}).Set(1);
}

Metrics::~Metrics() = default;

void Metrics::RecordModel(const ModelLabels& labels) {
  series_
      ->Gauge("model_info", "What is served, and on what.",
              {{"model", labels.model},
               {"device", labels.device},
               {"fingerprint", labels.fingerprint},
               {"layers", FormatLayers(labels.layers)}})
      .Set(1);
  for (const int layer : labels.layers) series_->CountersOf(layer);
}

void Metrics::RecordRequest(std::optional<int> served_layer, absl::StatusCode code,
                            absl::Duration time) {
  if (served_layer && code == absl::StatusCode::kOk) {
    series_->CountersOf(*served_layer).successes->Increment();
  } else {
    series_->Requests(served_layer, code).Increment();
  }
  series_->request_seconds.Observe(absl::ToDoubleSeconds(time));
}

void Metrics::RecordQueueTime(absl::Duration time) {
  series_->queue_seconds.Observe(absl::ToDoubleSeconds(time));
}

void Metrics::RecordBatch(int layer, int64_t tokens, absl::Duration time, absl::Duration own_time) {
  series_->busy_seconds.Increment(absl::ToDoubleSeconds(own_time));
  series_->CountersOf(layer).tokens->Increment(tokens);
  series_->batch_tokens.Observe(tokens);
  series_->compute_seconds.Observe(absl::ToDoubleSeconds(time));
}

void Metrics::RecordRouting(int layer, absl::Span<const int32_t> tokens_by_expert) {
  const double experts = tokens_by_expert.size();
  series_->batch_experts.Observe(experts - std::ranges::count(tokens_by_expert, 0));
  const double choices = std::reduce(tokens_by_expert.begin(), tokens_by_expert.end(), 0.0);
  const double decay = std::exp(-choices / experts / kChoicesRemembered);
  const MutexLock lock(series_->mutex);
  std::vector<double>& recent = series_->recent_tokens_by_expert[layer];
  recent.resize(tokens_by_expert.size());
  for (size_t i = 0; i < recent.size(); ++i) recent[i] = recent[i] * decay + tokens_by_expert[i];
}

std::string Metrics::Render(const Levels& levels) {
  MutexLock lock(series_->mutex);
  for (const auto& [layer, recent] : series_->recent_tokens_by_expert) {
    const double mean = std::reduce(recent.begin(), recent.end()) / recent.size();
    series_->expert_imbalance.Add({{"layer", std::to_string(layer)}})
        .Set(std::ranges::max(recent) / mean);
  }
  lock.Unlock();
  series_->ready.Set(levels.ready ? 1 : 0);
  series_->queue_bytes.Set(levels.queue_bytes);
  series_->device_used.Set(levels.device_used_bytes);
  series_->device_total.Set(levels.device_total_bytes);
  return prometheus::TextSerializer().Serialize(series_->registry.Collect());
}

}  // namespace glm_offload
