#include "engine/engine.h"

#include <spdlog/spdlog.h>

#include <cmath>
#include <random>

#include "backend/self_check.h"
#include "base/command_line.h"
#include "base/status_macros.h"
#include "base/thread_pool.h"
#include "engine/access.h"
#include "engine/validate.h"
#include "model/fingerprint.h"
#include "wire/errors.h"

namespace glm_offload {
namespace {

v1::ModelInfo Describe(const Model& model, const ExecutorInfo& backend,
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
  info.set_int8_activations(backend.int8_activations);
  info.set_weight_bytes(backend.weight_bytes);
  info.set_device(backend.device);
  info.set_device_name(backend.description);
  info.set_batch_invariant(backend.batch_invariant);
  info.set_max_request_bytes(std::min(options.max_request_bytes, options.max_queue_bytes));
  info.set_max_queue_bytes(options.max_queue_bytes);
  info.set_max_batch_tokens(backend.max_batch_rows);
  info.set_server_version(Version());
  info.mutable_expert_layers()->Add(spec.expert_layers.begin(), spec.expert_layers.end());
  info.set_num_experts(spec.routing.experts);
  info.set_experts_per_token(spec.routing.experts_per_token);
  info.set_expert_intermediate_size(spec.expert_width);
  info.set_shared_expert_intermediate_size(spec.shared_expert_width);
  info.set_expert_groups(spec.routing.groups);
  info.set_expert_groups_per_token(spec.routing.groups_per_token);
  info.set_normalize_expert_weights(spec.routing.normalize);
  info.set_routed_scaling_factor(spec.routing.scaling_factor);
  info.set_swiglu_limit(std::isinf(spec.swiglu_limit) ? 0 : spec.swiglu_limit);
  info.set_norm_epsilon(spec.norm_epsilon);
  for (const float value : model.embedding_sample) info.add_embedding_sample(value);
  info.set_max_expert_batch_tokens(backend.max_expert_batch_rows);
  return info;
}

std::vector<BatchScheduler::LayerLimits> LimitsByLayer(const Model& model,
                                                       const ExecutorInfo& executor) {
  const RoutingSpec& routing = model.spec.routing;
  std::vector<BatchScheduler::LayerLimits> limits;
  for (const LayerWeights& layer : model.layers) {
    const bool dense = layer.experts.empty();
    const int64_t most = dense ? executor.max_batch_rows : executor.max_expert_batch_rows;
    // Each expert gets only some of the rows.
    const int64_t spread = dense ? 1 : routing.experts / routing.experts_per_token;
    limits.push_back({most, std::min(most, executor.hints.preferred_batch_rows * spread)});
  }
  return limits;
}

}  // namespace

struct Engine::Call {
  const Caller& caller;
  TensorRequest request;
  Done done;
  absl::Time arrived = absl::Now();
  Reporter::Request report;
  TensorReply reply;
  std::shared_ptr<DeviceRegions::Region> region;
};

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(const Model& model, Backend backend,
                                                       const Options& options, Reporter& reporter) {
  auto engine = std::make_unique<Engine>();
  engine->reporter_ = &reporter;
  std::random_device random;
  engine->replica_id_ = std::uniform_int_distribution<uint64_t>(1)(random);
  v1::ModelInfo& info = engine->info_ = Describe(model, backend.executor->info(), options);

  ThreadPool pool(options.threads);
  ASSIGN_OR_RETURN(const double error, SelfCheck(model, backend, pool));
  spdlog::info("the self-check agrees with fp64 to {:.1e}", error);
  if (!info.batch_invariant())
    spdlog::warn("a row's last bits may depend on the size of its batch");
  ASSIGN_OR_RETURN(*info.mutable_weights_fingerprint(), Fingerprint(model, pool));
  for (const LayerWeights& layer : model.layers) {
    ASSIGN_OR_RETURN(engine->weight_samples_.emplace_back(), SampleLayer(layer));
  }
  reporter.metrics().RecordModel({info.model(),
                                  info.device(),
                                  info.weights_fingerprint(),
                                  {info.served_layers().begin(), info.served_layers().end()}});

  ASSIGN_OR_RETURN(auto memory, backend.allocator->AllocateHostMemory(options.max_queue_bytes));
  engine->buffers_ = std::make_shared<BufferPool>(std::move(memory), options.max_queue_bytes);
  engine->regions_ = std::make_unique<DeviceRegions>(*backend.allocator, options.max_region_bytes);
  ASSIGN_OR_RETURN(engine->probe_row_,
                   backend.allocator->AllocateHostMemory(model.spec.hidden * sizeof(Bf16)));
  ASSIGN_OR_RETURN(
      engine->queue_,
      BatchQueue::Create(*backend.executor,
                         {.hidden = model.spec.hidden,
                          .layers = LimitsByLayer(model, backend.executor->info()),
                          .on_batch = std::bind_front(&Engine::RecordBatch, engine.get()),
                          .on_failure = options.on_device_failure}));
  engine->backend_ = std::move(backend);
  return engine;
}

void Engine::Forward(RequestId handle, TensorRequest request, const Caller& caller, Done done) {
  const auto call = std::make_shared<Call>(Call{caller, std::move(request), std::move(done)});
  absl::StatusOr<BatchQueue::Request> admitted = Admit(*call);
  if (!admitted.ok()) return Answer(*call, {admitted.status()});
  admitted->id = handle;
  admitted->done = [this, call](const BatchQueue::Outcome& outcome) { Answer(*call, outcome); };
  queue_->Submit(*std::move(admitted));
}

absl::StatusOr<BatchQueue::Request> Engine::Admit(Call& call) {
  const v1::ForwardDenseRequest& message = call.request.message;
  ASSIGN_OR_RETURN(const int layer, FindRequestedLayer(message, info_));
  call.report.served_layer = message.layer_idx();
  ASSIGN_OR_RETURN(RowSpan rows, ValidateRows(call.request, info_));
  call.report.tokens = rows.rows;
  RETURN_IF_ERROR(PlaceRows(call, rows));
  return BatchQueue::Request{.layer = layer,
                             .rows = rows,
                             .deadline = call.request.deadline,
                             .caller = call.caller.connection,
                             .may_block = call.caller.has_own_thread};
}

absl::Status Engine::PlaceRows(Call& call, RowSpan& rows) {
  const int64_t bytes = rows.rows * info_.hidden_size() * SizeOf(rows.dtype);
  // A request in shared memory never touches its buffer, but takes the same place in the queue.
  auto buffer = buffers_->Allocate(rows.on_device ? 0 : bytes, call.caller.connection);
  if (!buffer.ok()) {
    ++refusals_;
    return wire::QueueFullError(buffer.status().message());
  }
  call.reply.owner = *std::move(buffer);

  if (rows.on_device) {
    RETURN_IF_ERROR(RequireLocal(call.caller));
    ASSIGN_OR_RETURN(call.region,
                     regions_->Locate(call.request.message.device_location(), bytes, rows));
  } else if (const auto* shared = std::get_if<SharedMemoryPayload>(&call.request.payload)) {
    rows.input = shared->memory.get() + call.request.message.shared_input_offset();
    rows.output = shared->memory.get() + call.request.message.shared_output_offset();
  } else {
    // The result replaces the input, so a reply holds no byte that its own caller did not cause.
    rows.input = rows.output = call.reply.owner.get();
    if (const auto* unread = std::get_if<UnreadPayload>(&call.request.payload)) {
      RETURN_IF_ERROR(unread->read(rows.output));
      call.arrived = absl::Now();
    } else {
      std::get<InlinePayload>(call.request.payload).CopyTo(rows.output);
    }
    call.reply.data = {rows.output, static_cast<size_t>(bytes)};
  }
  return absl::OkStatus();
}

void Engine::Answer(Call& call, BatchQueue::Outcome outcome) {
  const v1::ForwardDenseRequest& request = call.request.message;
  const absl::Time now = absl::Now();
  const bool started = outcome.largest_batch_rows > 0 || outcome.abandoned;
  const bool interrupted = started && !outcome.status.ok() && !absl::IsOutOfRange(outcome.status);
  if (interrupted) outcome.status.SetPayload(kInterrupted, absl::Cord());
  if (call.region != nullptr) {
    // A caller that has stopped waiting may have written its next input before this batch ended.
    if (interrupted || (started && now >= call.request.deadline)) call.region->retired = true;
    if (call.region->retired) outcome.status.Update(wire::RetiredRegionError());
  }
  call.report.id = request.request_id();
  call.report.traceparent = request.traceparent();
  call.report.time = now - call.arrived;
  call.report.queue_time = outcome.queue_time;
  call.report.compute_time = outcome.compute_time;
  reporter_->RecordRequest(call.caller, outcome.status, call.report);
  // A caller that hears of the end finds the room free again.
  if (!outcome.abandoned) {
    call.region.reset();
    call.request.payload = {};
    if (!outcome.status.ok() || call.reply.data.empty()) call.reply = {};
  }
  if (!outcome.status.ok()) return call.done(outcome.status);

  v1::ForwardDenseResponse& response = call.reply.message;
  response.mutable_tensor()->set_dtype(request.tensor().dtype());
  *response.mutable_tensor()->mutable_shape() = request.tensor().shape();
  response.set_queue_seconds(absl::ToDoubleSeconds(outcome.queue_time));
  response.set_compute_seconds(absl::ToDoubleSeconds(outcome.compute_time));
  response.set_batch_tokens(outcome.largest_batch_rows);
  response.set_replica_id(replica_id_);
  call.done(std::move(call.reply));
}

void Engine::ProbeDevice() {
  if (probing_.exchange(true)) return;
  std::byte* row = probe_row_.get();
  queue_->Submit({.id = NewHandle(),
                  .rows = {row, row, 1},
                  .done = [this](const BatchQueue::Outcome&) { probing_ = false; }});
}

void Engine::RecordBatch(const Batch& batch, const BatchQueue::BatchTimes& times) {
  int64_t tokens = 0;
  for (const RowSpan& span : batch.spans) tokens += span.input == probe_row_.get() ? 0 : span.rows;
  if (tokens == 0) return;
  const int layer = info_.served_layers(batch.layer);
  reporter_->RecordBatch(layer, tokens, times.whole, times.own);
  if (!batch.rows_by_expert.empty())
    reporter_->metrics().RecordRouting(layer, batch.rows_by_expert);
}

absl::StatusOr<v1::DeviceRegion> Engine::OpenRegion(int64_t bytes, const Caller& caller) {
  RETURN_IF_ERROR(RequireLocal(caller));
  return regions_->Open(bytes);
}

Metrics::Levels Engine::MeasureLevels() const {
  const DeviceMemory memory = backend_.allocator->QueryMemory().value_or(DeviceMemory{});
  return {.queue_bytes = buffers_->used_bytes(),
          .device_used_bytes = memory.used_bytes,
          .device_total_bytes = memory.total_bytes};
}

}  // namespace glm_offload
