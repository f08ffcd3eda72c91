#include "client/cpp/client.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/cpu_limit.h"
#include "base/status_macros.h"
#include "client/cpp/chunks.h"
#include "client/cpp/region/mapped_region.h"
#include "tensor/dtype.h"
#include "wire/methods.h"

namespace glm_offload {
namespace {

// Further asynchronous calls wait for one of these threads.
constexpr int kMaxThreads = 256;
constexpr size_t kMaxRequestIdBytes = 128;

v1::ForwardDenseRequest NewRequest(const DenseCall& call) {
  v1::ForwardDenseRequest request;
  request.set_layer_idx(call.layer);
  request.set_scope(static_cast<v1::Scope>(call.scope));
  request.set_request_id(call.request_id.substr(0, kMaxRequestIdBytes));
  request.set_traceparent(call.traceparent.substr(0, kMaxRequestIdBytes));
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
    targets.emplace_back(Route{{}, options.target, options.weights_fingerprint}, options, tokens,
                         transports);
    for (const Route& route : options.routes) {
      Target& target = targets.emplace_back(route, options, tokens, transports);
      for (const int layer : route.layers) {
        if (!routes.emplace(layer, &target).second) {
          return absl::InvalidArgumentError(
              absl::StrFormat("expected one route for layer %d, got several", layer));
        }
      }
    }
    return absl::OkStatus();
  }

  // The default one, without a layer.
  absl::StatusOr<Target*> TargetOf(std::optional<int> layer) {
    RETURN_IF_ERROR(setup);
    const auto found = layer ? routes.find(*layer) : routes.end();
    return found == routes.end() ? &targets.front() : found->second;
  }

  CallDeadline DeadlineFor(const DenseCall& call) const {
    return CallDeadline(absl::Now() + call.timeout.value_or(options.timeout), call.cancelled);
  }

  absl::StatusOr<CallStats> Forward(const DenseCall& call, absl::Span<const std::byte> input,
                                    absl::Span<std::byte> output, CallDeadline& deadline) {
    RETURN_IF_ERROR(CheckBuffers(call, input, output));
    RETURN_IF_ERROR(deadline.Check());
    ASSIGN_OR_RETURN(Target* const target, TargetOf(call.layer));
    ASSIGN_OR_RETURN(const v1::ModelInfo* info, target->PinnedModelInfo(deadline));
    Chunk whole{NewRequest(call), input, output};
    whole.request.set_weights_fingerprint(info->weights_fingerprint());
    // Rows of another size need not fit in a chunk, and the server refuses them by their shape.
    if (call.shape.empty() || call.shape.back() != info->hidden_size()) whole.input = {};
    return SendInChunks(*target, whole, *info, deadline, chunks_at_once, runner);
  }

  ClientOptions options;
  const int chunks_at_once = std::min(options.connections, std::max(AvailableCpus(), 2));
  const std::shared_ptr<TokenSource> tokens = std::make_shared<TokenSource>();
  TransportPool transports;
  std::deque<Target> targets;
  std::map<int, Target*> routes;
  const absl::Status setup;
  TaskRunner runner{"client", kMaxThreads};
};

Client::Client(ClientOptions options) : impl_(std::make_unique<Impl>(std::move(options))) {}

Client::~Client() = default;

absl::StatusOr<v1::ModelInfo> Client::GetModelInfo(std::optional<int> layer,
                                                   std::function<bool()> cancelled) {
  CallDeadline deadline = impl_->DeadlineFor({.cancelled = std::move(cancelled)});
  ASSIGN_OR_RETURN(Target* const target, impl_->TargetOf(layer));
  return target->GetModelInfo(deadline);
}

absl::StatusOr<v1::WeightSample> Client::GetWeightSample(int layer,
                                                         std::function<bool()> cancelled) {
  CallDeadline deadline = impl_->DeadlineFor({.cancelled = std::move(cancelled)});
  ASSIGN_OR_RETURN(Target* const target, impl_->TargetOf(layer));
  ASSIGN_OR_RETURN(const v1::ModelInfo* info, target->PinnedModelInfo(deadline));
  v1::GetWeightSampleRequest request;
  request.set_layer_idx(layer);
  request.set_weights_fingerprint(info->weights_fingerprint());
  v1::WeightSample sample;
  RETURN_IF_ERROR(target->Retry(deadline, IsTransient, [&](auto& replica, CallDeadline& attempt) {
    return replica->Ask(wire::kGetWeightSample, request, sample, attempt);
  }));
  return sample;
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

absl::StatusOr<std::unique_ptr<DeviceRegion>> Client::OpenDeviceRegion(int64_t bytes,
                                                                       std::optional<int> layer) {
  CallDeadline deadline = impl_->DeadlineFor({});
  ASSIGN_OR_RETURN(Target* const target, impl_->TargetOf(layer));
  return MappedRegion::Open(*target, bytes, deadline);
}

absl::StatusOr<CallStats> Client::ForwardDense(const DenseCall& call, const DeviceRegion& region,
                                               int64_t input_offset, int64_t output_offset) {
  CallDeadline deadline = impl_->DeadlineFor(call);
  ASSIGN_OR_RETURN(Target* const target, impl_->TargetOf(call.layer));
  Chunk chunk{NewRequest(call)};
  v1::DeviceLocation& location = *chunk.request.mutable_device_location();
  location.set_region_id(region.description().id());
  location.set_input_offset(input_offset);
  location.set_output_offset(output_offset);
  return dynamic_cast<const MappedRegion&>(region).Send(chunk, *target, impl_->transports,
                                                        deadline);
}

}  // namespace glm_offload
