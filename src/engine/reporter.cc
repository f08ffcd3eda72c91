#include "engine/reporter.h"

#include "absl/time/clock.h"

namespace glm_offload {
namespace {

constexpr size_t kMaxIdBytes = 128;

double Seconds(absl::Duration time) { return absl::ToInt64Microseconds(time) / 1e6; }

}  // namespace

void Reporter::RecordRequest(const Caller& caller, const absl::Status& status,
                             const Request& request) {
  metrics_.RecordRequest(request.served_layer, status.code(), request.time);
  if (!status.ok() || request.time >= slow_call_) Log(caller, status, request);
  if (!status.ok() || !request.served_layer) return;
  metrics_.RecordQueueTime(request.queue_time);
  const MutexLock lock(mutex_);
  LayerTotals& totals = totals_[*request.served_layer];
  ++totals.requests;
  totals.tokens += request.tokens;
  totals.time += request.time;
  totals.queue_time += request.queue_time;
  totals.compute_time += request.compute_time;
}

void Reporter::RecordBatch(int layer, int64_t tokens, absl::Duration time,
                           absl::Duration own_time) {
  metrics_.RecordBatch(layer, tokens, time, own_time);
  const MutexLock lock(mutex_);
  ++totals_[layer].batches;
}

Reporter::LayerTotals Reporter::TotalsOf(int layer) {
  const MutexLock lock(mutex_);
  return totals_[layer];
}

void Reporter::Log(const Caller& caller, const absl::Status& status, const Request& request) {
  LogFields fields = {{"code", absl::StatusCodeToString(status.code())}, {"peer", caller.peer}};
  const auto add_id = [&](const char* name, absl::string_view id) {
    if (!id.empty()) fields.emplace_back(name, std::string(id.substr(0, kMaxIdBytes)));
  };
  add_id("token", caller.credential.name);
  add_id("process", caller.process);
  add_id("request_id", request.id.empty() ? caller.request_id : request.id);
  add_id("traceparent", request.traceparent.empty() ? caller.traceparent : request.traceparent);
  if (request.served_layer) {
    fields.emplace_back("layer", int64_t{*request.served_layer});
    fields.emplace_back("tokens", request.tokens);
    fields.emplace_back("seconds", Seconds(request.time));
    fields.emplace_back("queue_seconds", Seconds(request.queue_time));
    fields.emplace_back("compute_seconds", Seconds(request.compute_time));
  }
  if (!status.ok()) fields.emplace_back("error", std::string(status.message()));
  log_.Write(spdlog::level::warn, status.ok() ? "slow call" : "failed call", std::move(fields),
             absl::Now());
}

}  // namespace glm_offload
