#include "client/cpp/client.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "base/cpu_limit.h"
#include "base/status_macros.h"
#include "base/thread_pool.h"
#include "client/cpp/call_stream.h"
#include "client/cpp/cuda_mapping.h"
#include "glm_offload/v1/dense_layer.grpc.pb.h"
#include "wire/grpc_transport.h"

namespace glm_offload {
namespace {

// Chunks stay in cache between their copies, and one computes while others are on the wire.
constexpr int64_t kChunkBytes = kMiB;
// Waking a sleeping thread costs as much as a fifth of a small call on a GPU.
constexpr absl::Duration kSpinTime = absl::Microseconds(400);

// One for a connection that was dead already, and one more because gRPC 1.51 now and then fails to
// open one of several at once.
constexpr int kConnectAttempts = 3;

// The server is gone or going, which says nothing about the call. Calls are safe to repeat.
bool WorthRepeating(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsCancelled(status);
}

std::shared_ptr<grpc::Channel> NewChannel(const std::string& target) {
  grpc::ChannelArguments arguments;
  // gRPC's retry layer adds a tenth to a small call, and cannot repeat one within a stream.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetMaxReceiveMessageSize(-1);
  // Otherwise channels with equal arguments would share one connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  return grpc::CreateCustomChannel(target, grpc::InsecureChannelCredentials(), arguments);
}

std::unique_ptr<grpc::ClientContext> NewContext(const ClientOptions& options) {
  auto context = std::make_unique<grpc::ClientContext>();
  if (!options.token.empty()) context->AddMetadata("authorization", "Bearer " + options.token);
  return context;
}

v1::ForwardDenseRequest NewRequest(const ClientOptions& options, const DenseCall& call) {
  v1::ForwardDenseRequest request;
  request.set_layer_idx(call.layer);
  request.set_scope(static_cast<v1::Scope>(call.scope));
  request.set_weights_fingerprint(options.weights_fingerprint);
  request.mutable_tensor()->set_dtype(static_cast<v1::DType>(call.dtype));
  request.mutable_tensor()->mutable_shape()->Add(call.shape.begin(), call.shape.end());
  return request;
}

class LeasedRegion final : public DeviceRegion {
 public:
  ~LeasedRegion() override {
    mapping_.reset();
    if (lease_ == nullptr) return;
    context_->TryCancel();
    static_cast<void>(lease_->Finish());
  }

  absl::Status Open(const std::shared_ptr<grpc::Channel>& channel, const ClientOptions& options,
                    int64_t bytes) {
    v1::OpenDeviceRegionRequest request;
    request.set_size_bytes(bytes);
    context_ = NewContext(options);
    // A deadline on the call would end the lease too, so only its opening is timed.
    auto opened = std::async(std::launch::async, [&] {
      lease_ = v1::DenseLayerService::Stub(channel).OpenDeviceRegion(context_.get(), request);
      return lease_->Read(&description_);
    });
    if (opened.wait_until(absl::ToChronoTime(absl::Now() + options.timeout)) ==
        std::future_status::timeout) {
      context_->TryCancel();
      return absl::DeadlineExceededError("the server did not open the region within the timeout");
    }
    if (!opened.get()) {
      RETURN_IF_ERROR(wire::FromGrpc(std::exchange(lease_, nullptr)->Finish()));
      return absl::InternalError("the server ended the call without a region");
    }
    ASSIGN_OR_RETURN(mapping_, CudaMapping::Open(description_));
    return absl::OkStatus();
  }

  const v1::DeviceRegion& description() const override { return description_; }
  void* data() const override { return mapping_->data(); }

  absl::Status Write(int64_t offset, absl::Span<const std::byte> bytes) override {
    RETURN_IF_ERROR(CheckRange(offset, bytes.size()));
    return mapping_->Copy(mapping_->data() + offset, bytes.data(), bytes.size());
  }

  absl::Status Read(int64_t offset, absl::Span<std::byte> bytes) const override {
    RETURN_IF_ERROR(CheckRange(offset, bytes.size()));
    return mapping_->Copy(bytes.data(), mapping_->data() + offset, bytes.size());
  }

 private:
  absl::Status CheckRange(int64_t offset, int64_t bytes) const {
    if (offset >= 0 && offset <= description_.size_bytes() - bytes) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrFormat("%d bytes at offset %d do not fit in a region of %d", bytes, offset,
                        description_.size_bytes()));
  }

  std::unique_ptr<grpc::ClientContext> context_;
  std::unique_ptr<grpc::ClientReader<v1::DeviceRegion>> lease_;
  v1::DeviceRegion description_;
  std::unique_ptr<CudaMapping> mapping_;
};

}  // namespace

// The channels, and the streams on them that no call is using.
class Client::Connections {
 public:
  explicit Connections(const ClientOptions& options)
      : options_(options), channels_(std::max(options.connections, 1)) {}

  // Returns call(channel). A channel that cannot connect is replaced: left alone it would fail
  // calls for seconds after the server is back, since it reconnects only while some thread polls
  // it.
  template <typename Call>
  auto OnAnyChannel(Call call) {
    std::shared_ptr<grpc::Channel>& slot = channels_[calls_placed_++ % channels_.size()];
    std::shared_ptr<grpc::Channel> channel;
    for (int attempt = 1;; ++attempt) {
      {
        absl::MutexLock lock(&mutex_);
        if (slot == channel) slot = NewChannel(options_.target);
        channel = slot;
      }
      auto result = call(channel);
      if (!absl::IsUnavailable(result.status()) || attempt == kConnectAttempts ||
          channel->GetState(/*try_to_connect=*/false) == GRPC_CHANNEL_READY) {
        return result;
      }
    }
  }

  int parallelism() const { return std::min<int>(channels_.size(), std::max(cpus_, 2)); }

  absl::StatusOr<CallStats> Forward(v1::ForwardDenseRequest request,
                                    absl::Span<const std::byte> input, absl::Span<std::byte> output,
                                    absl::Time deadline) {
    const grpc::ByteBuffer message =
        wire::Assemble(wire::EncodePrefix(std::move(request), input.size()), input);
    ASSIGN_OR_RETURN(grpc::ByteBuffer reply, Exchange(message, deadline));
    const wire::Received received(reply);
    v1::ForwardDenseResponse response;
    ASSIGN_OR_RETURN(const wire::Pieces data, wire::Parse(received.pieces(), response));
    if (data.size() != std::ssize(output)) {
      return absl::InternalError(
          absl::StrFormat("expected %d bytes from the server, got %d", output.size(), data.size()));
    }
    data.CopyTo(output.data());
    return CallStats{absl::Seconds(response.queue_seconds()),
                     absl::Seconds(response.compute_seconds()), response.batch_tokens()};
  }

 private:
  absl::StatusOr<grpc::ByteBuffer> Exchange(const grpc::ByteBuffer& request, absl::Time deadline) {
    // Spinning pays only with cores to spare, for the server too if it is on this host.
    const bool spin = ++calls_ == 1 && cpus_ >= 4;
    const absl::Cleanup count = [&] { --calls_; };
    const auto exchange = [&](std::unique_ptr<CallStream> stream) {
      absl::StatusOr<grpc::ByteBuffer> reply =
          stream->Exchange(request, deadline, spin ? kSpinTime : absl::ZeroDuration());
      if (reply.ok()) {
        absl::MutexLock lock(&mutex_);
        idle_.push_back(std::move(stream));
      }
      return reply;
    };
    if (std::unique_ptr<CallStream> idle = TakeIdleStream()) {
      // It may have lost its server while it waited.
      absl::StatusOr<grpc::ByteBuffer> reply = exchange(std::move(idle));
      if (!WorthRepeating(reply.status())) return reply;
    }
    return OnAnyChannel([&](const auto& channel) {
      return exchange(std::make_unique<CallStream>(channel, NewContext(options_)));
    });
  }

  std::unique_ptr<CallStream> TakeIdleStream() {
    absl::MutexLock lock(&mutex_);
    if (idle_.empty()) return nullptr;
    std::unique_ptr<CallStream> stream = std::move(idle_.back());
    idle_.pop_back();
    return stream;
  }

  const ClientOptions& options_;
  const int cpus_ = AvailableCpus();
  std::vector<std::shared_ptr<grpc::Channel>> channels_;  // Null until used; mutex_ guards each.

  std::atomic<size_t> calls_placed_ = 0;
  std::atomic<int> calls_ = 0;
  absl::Mutex mutex_;
  std::vector<std::unique_ptr<CallStream>> idle_ ABSL_GUARDED_BY(mutex_);
};

Client::Client(ClientOptions options)
    : options_(std::move(options)), connections_(std::make_unique<Connections>(options_)) {}

Client::~Client() = default;

absl::StatusOr<v1::ModelInfo> Client::GetModelInfo() {
  const absl::Time deadline = absl::Now() + options_.timeout;
  return connections_->OnAnyChannel([&](const auto& channel) -> absl::StatusOr<v1::ModelInfo> {
    const auto context = NewContext(options_);
    context->set_deadline(absl::ToChronoTime(deadline));
    v1::ModelInfo info;
    RETURN_IF_ERROR(wire::FromGrpc(
        v1::DenseLayerService::Stub(channel).GetModelInfo(context.get(), {}, &info)));
    return info;
  });
}

absl::StatusOr<CallStats> Client::ForwardDense(const DenseCall& call,
                                               absl::Span<const std::byte> input,
                                               absl::Span<std::byte> output) {
  double bytes = SizeOf(call.dtype);  // A double cannot overflow.
  for (const int64_t size : call.shape) bytes *= size < 0 ? NAN : static_cast<double>(size);
  if (bytes != input.size() || bytes != output.size()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "expected %.0f bytes for %s [%s], got %d of input and %d of output", bytes,
        NameOf(call.dtype), absl::StrJoin(call.shape, ", "), input.size(), output.size()));
  }
  const absl::Time deadline = absl::Now() + options_.timeout;
  if (bytes <= kChunkBytes)
    return connections_->Forward(NewRequest(options_, call), input, output, deadline);

  const int64_t row_bytes = call.shape.back() * SizeOf(call.dtype);
  const int64_t rows = input.size() / row_bytes;
  const int64_t chunks = CeilDiv(rows, std::max<int64_t>(1, kChunkBytes / row_bytes));
  std::vector<CallStats> stats(chunks);
  ThreadPool pool(std::min<int64_t>(chunks, connections_->parallelism()));
  RETURN_IF_ERROR(pool.TryForEach(chunks, [&](int64_t chunk, int) {
    const int64_t first = rows * chunk / chunks;
    DenseCall part = call;
    part.shape = {rows * (chunk + 1) / chunks - first, call.shape.back()};
    const int64_t size = part.shape[0] * row_bytes;
    ASSIGN_OR_RETURN(
        stats[chunk],
        connections_->Forward(NewRequest(options_, part), input.subspan(first * row_bytes, size),
                              output.subspan(first * row_bytes, size), deadline));
    return absl::OkStatus();
  }));
  CallStats largest;
  for (const CallStats& part : stats) {
    largest = {std::max(largest.queue_time, part.queue_time),
               std::max(largest.compute_time, part.compute_time),
               std::max(largest.batch_tokens, part.batch_tokens)};
  }
  return largest;
}

absl::StatusOr<std::unique_ptr<DeviceRegion>> Client::OpenDeviceRegion(int64_t bytes) {
  return connections_->OnAnyChannel(
      [&](const auto& channel) -> absl::StatusOr<std::unique_ptr<DeviceRegion>> {
        auto region = std::make_unique<LeasedRegion>();
        RETURN_IF_ERROR(region->Open(channel, options_, bytes));
        return region;
      });
}

absl::StatusOr<CallStats> Client::ForwardDense(const DenseCall& call, const DeviceRegion& region,
                                               int64_t input_offset, int64_t output_offset) {
  v1::ForwardDenseRequest request = NewRequest(options_, call);
  v1::DeviceLocation& location = *request.mutable_device_location();
  location.set_region_id(region.description().id());
  location.set_input_offset(input_offset);
  location.set_output_offset(output_offset);
  return connections_->Forward(std::move(request), {}, {}, absl::Now() + options_.timeout);
}

}  // namespace glm_offload
