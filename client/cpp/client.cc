#include "client/cpp/client.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/cpu_limit.h"
#include "base/status_macros.h"
#include "client/cpp/chunks.h"
#include "client/cpp/region/mapped_region.h"
#include "client/cpp/shard_map.h"
#include "tensor/dtype.h"
#include "wire/codec.h"

namespace glm_offload {
namespace {

// Further asynchronous calls wait for one of these threads.
constexpr int kMaxThreads = 256;
constexpr size_t kMaxRequestIdBytes = 128;

v1::ForwardDenseRequest NewRequest(const DenseCall& call, const ClientOptions& options) {
  v1::ForwardDenseRequest request;
  request.set_layer_idx(call.layer);
  request.set_scope(static_cast<v1::Scope>(call.scope));
  request.set_request_id(call.request_id.substr(0, kMaxRequestIdBytes));
  const std::string& trace = call.traceparent.empty() ? options.traceparent : call.traceparent;
  request.set_traceparent(trace.substr(0, kMaxRequestIdBytes));
  request.mutable_tensor()->set_dtype(static_cast<v1::DType>(call.dtype));
  request.mutable_tensor()->mutable_shape()->Add(call.shape.begin(), call.shape.end());
  return request;
}

absl::Status CheckBuffers(const DenseCall& call, absl::Span<const std::byte> input,
                          absl::Span<const std::byte> output) {
  double bytes = SizeOf(call.dtype);  // A double cannot overflow.
  for (const int64_t size : call.shape) bytes *= size < 0 ? NAN : static_cast<double>(size);
  if (bytes != input.size() || bytes != output.size()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "expected %.0f bytes for %s [%s], got %d of input and %d of output", bytes,
        NameOf(call.dtype), absl::StrJoin(call.shape, ", "), input.size(), output.size()));
  }
  const auto [first, second] = std::minmax({input.data(), output.data()}, std::less());
  if (first == second || !std::less()(second, first + input.size())) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "expected the output to be the input or apart from it; they overlap");
}

}  // namespace

struct Client::Impl {
  explicit Impl(ClientOptions given) : options(std::move(given)), setup(SetUp()) {}

  absl::Status SetUp() {
    RETURN_IF_ERROR(tokens->Open(options));
    return shards.Open(options, tokens, transports);
  }

  absl::StatusOr<Target*> TargetOf(std::optional<int> layer, CallDeadline& deadline) {
    RETURN_IF_ERROR(setup);
    return shards.Find(layer, deadline);
  }

  CallDeadline DeadlineFor(const DenseCall& call) const {
    return CallDeadline(absl::Now() + call.timeout.value_or(options.timeout), call.cancelled);
  }

  absl::StatusOr<CallStats> Forward(const DenseCall& call, absl::Span<const std::byte> input,
                                    absl::Span<std::byte> output, CallDeadline& deadline) {
    RETURN_IF_ERROR(CheckBuffers(call, input, output));
    RETURN_IF_ERROR(deadline.Check());
    ASSIGN_OR_RETURN(Target* const target, TargetOf(call.layer, deadline));
    ASSIGN_OR_RETURN(const v1::ModelInfo* info, target->PinnedModelInfo(deadline));
    Chunk whole{NewRequest(call, options), input, output};
    whole.request.set_weights_fingerprint(info->weights_fingerprint());
    ASSIGN_OR_RETURN(const std::shared_ptr<SharedBuffer> buffer, buffers.Find(input, output));
    const int64_t row_bytes = info->hidden_size() * SizeOf(call.dtype);
    if (target->is_local() && row_bytes % wire::kOffsetAlignment == 0) whole.buffer = buffer.get();
    // Rows of another size need not fit in a chunk, and the server refuses them by their shape.
    if (call.shape.empty() || call.shape.back() != info->hidden_size())
      whole = {whole.request, {}, output};
    return SendInChunks(*target, whole, *info, deadline, chunks_at_once, runner);
  }

  ClientOptions options;
  const int chunks_at_once = std::min(options.connections, std::max(AvailableCpus(), 2));
  const std::shared_ptr<TokenSource> tokens = std::make_shared<TokenSource>();
  SharedBuffers buffers;
  TransportPool transports;
  ShardMap shards;
  const absl::Status setup;
  TaskRunner runner{"client", kMaxThreads};
};

Client::Client(ClientOptions options) : impl_(std::make_unique<Impl>(std::move(options))) {}

Client::~Client() = default;

absl::StatusOr<v1::ModelInfo> Client::GetModelInfo(std::optional<int> layer,
                                                   std::function<bool()> cancelled) {
  CallDeadline deadline = impl_->DeadlineFor({.cancelled = std::move(cancelled)});
  RETURN_IF_ERROR(impl_->setup);
  if (!layer) return impl_->shards.GetModelInfo(deadline);
  ASSIGN_OR_RETURN(Target* const target, impl_->TargetOf(layer, deadline));
  return target->GetModelInfo(deadline);
}

absl::Status Client::WaitReady(std::optional<absl::Duration> timeout,
                               const std::vector<int>& layers, std::function<bool()> cancelled) {
  CallDeadline deadline =
      impl_->DeadlineFor({.timeout = timeout, .cancelled = std::move(cancelled)});
  RETURN_IF_ERROR(impl_->setup);
  return impl_->shards.WaitReady(layers, deadline);
}

std::vector<std::string> Client::PinnedFingerprints() {
  if (!impl_->setup.ok()) return {};
  return impl_->shards.PinnedFingerprints();
}

absl::StatusOr<v1::WeightSample> Client::GetWeightSample(int layer,
                                                         std::function<bool()> cancelled) {
  CallDeadline deadline = impl_->DeadlineFor({.cancelled = std::move(cancelled)});
  ASSIGN_OR_RETURN(Target* const target, impl_->TargetOf(layer, deadline));
  return target->GetWeightSample(layer, deadline);
}

absl::StatusOr<CallStats> Client::ForwardDense(const DenseCall& call,
                                               absl::Span<const std::byte> input,
                                               absl::Span<std::byte> output) {
  CallDeadline deadline = impl_->DeadlineFor(call);
  return impl_->Forward(call, input, output, deadline);
}

void Client::ForwardDenseAsync(DenseCall call, absl::Span<const std::byte> input,
                               absl::Span<std::byte> output,
                               std::function<void(absl::StatusOr<CallStats>)> done) {
  const auto deadline = std::make_shared<CallDeadline>(impl_->DeadlineFor(call));
  const absl::Status added =
      impl_->runner.Add([impl = impl_.get(), call = std::move(call), input, output, deadline,
                         done] { done(impl->Forward(call, input, output, *deadline)); },
                        [deadline] { return !deadline->Check().ok(); });
  if (!added.ok()) std::exchange(done, nullptr)(added);
}

std::future<absl::StatusOr<CallStats>> Client::ForwardDenseAsync(DenseCall call,
                                                                 absl::Span<const std::byte> input,
                                                                 absl::Span<std::byte> output) {
  const auto promise = std::make_shared<std::promise<absl::StatusOr<CallStats>>>();
  std::future<absl::StatusOr<CallStats>> future = promise->get_future();
  ForwardDenseAsync(std::move(call), input, output, [promise](absl::StatusOr<CallStats> stats) {
    promise->set_value(std::move(stats));
  });
  return future;
}

absl::StatusOr<std::shared_ptr<std::byte>> Client::AllocateSharedBuffer(int64_t bytes) {
  return impl_->buffers.Allocate(bytes);
}

absl::StatusOr<std::unique_ptr<DeviceRegion>> Client::OpenDeviceRegion(int64_t bytes,
                                                                       std::optional<int> layer) {
  CallDeadline deadline = impl_->DeadlineFor({});
  ASSIGN_OR_RETURN(Target* const target, impl_->TargetOf(layer, deadline));
  return MappedRegion::Open(*target, bytes, deadline);
}

absl::StatusOr<CallStats> Client::ForwardDense(const DenseCall& call, const DeviceRegion& region,
                                               int64_t input_offset, int64_t output_offset) {
  CallDeadline deadline = impl_->DeadlineFor(call);
  ASSIGN_OR_RETURN(Target* const target, impl_->TargetOf(call.layer, deadline));
  Chunk chunk{NewRequest(call, impl_->options)};
  v1::DeviceLocation& location = *chunk.request.mutable_device_location();
  location.set_region_id(region.description().id());
  location.set_input_offset(input_offset);
  location.set_output_offset(output_offset);
  return dynamic_cast<const MappedRegion&>(region).Send(chunk, *target, impl_->transports,
                                                        deadline);
}

}  // namespace glm_offload
