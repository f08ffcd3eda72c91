#include "server/reporter.h"

#include "absl/time/clock.h"

namespace glm_offload {
namespace {

constexpr size_t kMaxIdBytes = 128;

}  // namespace

void Reporter::Record(const Caller& caller, const absl::Status& status, const Request& request) {
  metrics_.RecordRequest(request.served_layer, status.code(), request.time);
  if (status.ok() && request.time < slow_call_) return;

  LogFields fields = {{"code", absl::StatusCodeToString(status.code())}, {"peer", caller.peer}};
  const auto add_id = [&](const char* name, absl::string_view id) {
    if (!id.empty()) fields.emplace_back(name, std::string(id.substr(0, kMaxIdBytes)));
  };
  add_id("request_id", request.id.empty() ? caller.request_id : request.id);
  add_id("traceparent", caller.traceparent);
  if (request.served_layer) {
    fields.emplace_back("layer", int64_t{*request.served_layer});
    fields.emplace_back("tokens", request.tokens);
    fields.emplace_back("seconds", absl::ToInt64Microseconds(request.time) / 1e6);
  }
  if (!status.ok()) fields.emplace_back("error", std::string(status.message()));
  log_.Write(spdlog::level::warn, status.ok() ? "slow call" : "failed call", std::move(fields),
             absl::Now());
}

}  // namespace glm_offload
