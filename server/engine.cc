#include "server/engine.h"

#include <spdlog/spdlog.h>

#include "backend/self_check.h"
#include "base/command_line.h"
#include "base/status_macros.h"
#include "base/thread_pool.h"
#include "model/fingerprint.h"
#include "server/validate.h"

namespace glm_offload {
namespace {

v1::ModelInfo Describe(const Model& model, const BackendInfo& backend,
                       const Engine::Options& options) {
  const ModelSpec& spec = model.spec;
  v1::ModelInfo info;
  info.set_model(spec.name);
  info.set_model_type(spec.model_type);
  info.set_synthetic(spec.synthetic);
  info.set_hidden_size(spec.hidden);
  info.set_intermediate_size(spec.intermediate);
  info.set_num_layers(spec.num_layers);
  info.mutable_dense_layers()->Add(spec.dense_layers.begin(), spec.dense_layers.end());
  for (const LayerWeights& layer : model.layers) info.add_served_layers(layer.index);
  info.add_scopes(v1::SCOPE_MLP);
  if (spec.has_block_scope) info.add_scopes(v1::SCOPE_BLOCK);
  info.set_weight_format(backend.weight_format);
  info.set_weight_bytes(backend.weight_bytes);
  info.set_device(backend.device);
  info.set_device_name(backend.description);
  info.set_batch_invariant(backend.batch_invariant);
  info.set_max_request_bytes(std::min(options.max_request_bytes, options.max_queue_bytes));
  info.set_max_queue_bytes(options.max_queue_bytes);
  info.set_max_batch_tokens(backend.max_batch_rows);
  info.set_server_version(Version());
  return info;
}

absl::Status RequireLocal(const Engine::Caller& caller) {
  if (caller.local) return absl::OkStatus();
  return absl::PermissionDeniedError(
      "device regions are only for callers on a Unix socket or loopback");
}

}  // namespace

struct Engine::Call {
  Done done;
  absl::Time arrived = absl::Now();
  std::optional<int> served_layer;
  v1::ForwardDenseRequest request;
  Reply reply;
  std::shared_ptr<std::byte> region;
};

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(const Model& model,
                                                       std::unique_ptr<Backend> backend,
                                                       const Options& options, Metrics& metrics) {
  auto engine = std::make_unique<Engine>();
  engine->metrics_ = &metrics;
  v1::ModelInfo& info = engine->info_ = Describe(model, backend->info(), options);

  ThreadPool pool(options.threads);
  ASSIGN_OR_RETURN(const double error, SelfCheck(model, *backend, pool));
  spdlog::info("the self-check agrees with fp64 to {:.1e}", error);
  if (!info.batch_invariant())
    spdlog::warn("a row's last bits may depend on the size of its batch");
  ASSIGN_OR_RETURN(*info.mutable_weights_fingerprint(), Fingerprint(model, pool));
  metrics.RecordModel({info.model(),
                       info.device(),
                       info.weights_fingerprint(),
                       {info.served_layers().begin(), info.served_layers().end()}});

  ASSIGN_OR_RETURN(auto memory, backend->AllocateHostMemory(options.max_queue_bytes));
  engine->buffers_ = std::make_shared<BufferPool>(std::move(memory), options.max_queue_bytes);
  engine->regions_ = std::make_unique<DeviceRegions>(*backend, options.max_region_bytes);
  const auto on_batch = [&metrics, &info](const Batch& batch, absl::Duration time) {
    metrics.RecordBatch(info.served_layers(batch.layer), batch.rows(), time);
  };
  engine->queue_ = std::make_unique<BatchQueue>(
      *backend, BatchQueue::Options{.hidden = model.spec.hidden,
                                    .on_batch = on_batch,
                                    .on_failure = options.on_device_failure});
  engine->backend_ = std::move(backend);
  return engine;
}

void Engine::Forward(const wire::Pieces& request, const Caller& caller, Done done) {
  const auto call = std::make_shared<Call>();
  call->done = std::move(done);
  absl::StatusOr<BatchQueue::Request> admitted = Admit(request, caller, *call);
  if (!admitted.ok()) return Answer(*call, {admitted.status()});
  admitted->done = [this, call](const BatchQueue::Outcome& outcome) { Answer(*call, outcome); };
  queue_->Submit(*std::move(admitted));
}

absl::StatusOr<BatchQueue::Request> Engine::Admit(const wire::Pieces& request, const Caller& caller,
                                                  Call& call) {
  ASSIGN_OR_RETURN(const wire::Pieces data, wire::Parse(request, call.request));
  ASSIGN_OR_RETURN(const int layer, FindLayer(call.request, info_));
  call.served_layer = call.request.layer_idx();
  const int64_t data_bytes = data.size();
  ASSIGN_OR_RETURN(RowSpan rows, ValidateRows(call.request, data_bytes, info_));
  ASSIGN_OR_RETURN(call.reply.owner, buffers_->Allocate(data_bytes));
  if (rows.on_device) {
    RETURN_IF_ERROR(RequireLocal(caller));
    const int64_t bytes = rows.rows * info_.hidden_size() * SizeOf(rows.dtype);
    ASSIGN_OR_RETURN(call.region, regions_->Locate(call.request.device_location(), bytes, rows));
  } else {
    // The result replaces the input, so a reply holds no byte that its own caller did not cause.
    rows.input = rows.output = call.reply.owner.get();
    data.CopyTo(rows.output);
    call.reply.data = {rows.output, static_cast<size_t>(data_bytes)};
  }
  return BatchQueue::Request{layer, rows, caller.deadline, caller.key};
}

void Engine::Answer(Call& call, const BatchQueue::Outcome& outcome) {
  call.region.reset();
  metrics_->RecordRequest(call.served_layer, outcome.status.code(), absl::Now() - call.arrived);
  if (!outcome.status.ok()) {
    call.reply = {};
    return call.done(outcome.status);
  }
  metrics_->RecordQueueTime(outcome.queue_time);
  v1::ForwardDenseResponse response;
  response.mutable_tensor()->set_dtype(call.request.tensor().dtype());
  *response.mutable_tensor()->mutable_shape() = call.request.tensor().shape();
  response.set_queue_seconds(absl::ToDoubleSeconds(outcome.queue_time));
  response.set_compute_seconds(absl::ToDoubleSeconds(outcome.compute_time));
  response.set_batch_tokens(outcome.largest_batch_rows);
  call.reply.prefix = wire::EncodePrefix(std::move(response), call.reply.data.size());
  call.done(std::move(call.reply));
}

absl::StatusOr<v1::DeviceRegion> Engine::OpenRegion(int64_t bytes, const Caller& caller) {
  RETURN_IF_ERROR(RequireLocal(caller));
  return regions_->Open(bytes);
}

Metrics::Levels Engine::MeasureLevels() const {
  const DeviceMemory memory = backend_->QueryMemory().value_or(DeviceMemory{});
  return {.queue_bytes = buffers_->used_bytes(),
          .device_used_bytes = memory.used_bytes,
          .device_total_bytes = memory.total_bytes};
}

}  // namespace glm_offload
