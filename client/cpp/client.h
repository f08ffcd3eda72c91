// The C++ client.
//
//   Client client({.target = "127.0.0.1:50051"});
//   RETURN_IF_ERROR(client.ForwardDense({.layer = 0, .shape = {tokens, hidden}}, input,
//   output).status());
#pragma once

#include <cstddef>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "glm_offload/types.h"
#include "glm_offload/v1/dense_layer.pb.h"

namespace glm_offload {

// PEM files, read again when they change.
struct TlsOptions {
  std::string ca_file;    // By default, the system's authorities.
  std::string cert_file;  // With key_file, for mutual TLS.
  std::string key_file;
  std::string server_name;  // The name in the server's certificate, if it is not the target's.
};

struct Route {
  std::vector<int> layers;
  std::string target;
  std::string weights_fingerprint;
};

struct ClientOptions {
  // Any gRPC target, such as HOST:PORT, ipv4:ADDRESS:PORT,ADDRESS:PORT or unix:PATH. Calls are
  // balanced over its healthy addresses. Several with white space between them are `targets`.
  std::string target = "127.0.0.1:50051";
  std::string token;
  absl::Duration timeout = absl::Minutes(2);  // For each call.
  // No server with other weights answers. By default, those of the first that does.
  // With shards, one for each with commas between, as GetModelInfo gives them.
  std::string weights_fingerprint;
  // The most gRPC connections to each address, and the most chunks of one tensor in flight.
  int connections = 8;
  std::optional<TlsOptions> tls;
  std::vector<Route> routes;  // The layers that go elsewhere than `target`.
  bool shared_memory = true;  // With servers on loopback or a Unix socket.
  // In place of `token`: a file like the server's, which is read again when it changes. Its first
  // token is used, and the others if a server refuses that.
  std::string token_file;
  // In place of `target`: shards of one model, each a target with its own replicas. They are asked
  // which layers they have, and a layer goes to the first in this list that answers with it.
  std::vector<std::string> targets;
  std::string traceparent;  // For the calls that have none of their own.
};

struct DenseCall {
  int layer = 0;
  std::vector<int64_t> shape;
  DType dtype = DType::kBf16;
  Scope scope = Scope::kMlp;
  std::optional<absl::Duration> timeout;  // In place of the client's.
  std::string request_id;                 // The server logs it if the call fails or is slow.
  // Asked every 20 ms, on the thread that runs the call. True ends the call with CANCELLED.
  std::function<bool()> cancelled;
  std::string traceparent;  // W3C trace context, which the server logs like `request_id`.
};

// As the server saw the call. For a tensor sent in chunks, the largest of each.
struct CallStats {
  absl::Duration queue_time;
  absl::Duration compute_time;
  int64_t batch_tokens = 0;
  bool shared_memory = false;
  bool direct = false;  // On a direct connection. With neither, on a gRPC stream.
};

// Memory on the server's GPU, mapped into this process. Destroying it gives it back.
class DeviceRegion {
 public:
  virtual ~DeviceRegion() = default;

  virtual const v1::DeviceRegion& description() const = 0;

  // A device pointer in the GPU's primary context, which the CUDA runtime and PyTorch use.
  virtual void* data() const = 0;

  // For callers with no CUDA code of their own. The copy is complete on return.
  virtual absl::Status Write(int64_t offset, absl::Span<const std::byte> bytes) = 0;
  virtual absl::Status Read(int64_t offset, absl::Span<std::byte> bytes) const = 0;
};

// Thread-safe. It connects on first use, and again after a server restarts. Each call reports any
// fault in the options.
class Client {
 public:
  explicit Client(ClientOptions options);
  // Waits for the asynchronous calls, so it must not run in one's `done`.
  ~Client();

  // Of the servers that get `layer`, or else of the target or all shards together, without routes.
  absl::StatusOr<v1::ModelInfo> GetModelInfo(std::optional<int> layer = std::nullopt,
                                             std::function<bool()> cancelled = nullptr);

  // Returns once every shard and route has a replica that answers, or with DEADLINE_EXCEEDED and
  // the reason of each that has none. A fault that waiting cannot cure, such as a wrong token or
  // shards from different models, ends it at once. The timeout is by default the client's.
  //
  // With `layers`, it waits only for their shards and routes. One that no shard has is NOT_FOUND.
  absl::Status WaitReady(std::optional<absl::Duration> timeout = std::nullopt,
                         const std::vector<int>& layers = {},
                         std::function<bool()> cancelled = nullptr);

  // The `weights_fingerprint` of the options and then of each route, with which another client
  // accepts only the weights that this one has met. Empty if the options have a fault.
  std::vector<std::string> PinnedFingerprints();

  // A few rows of each of the layer's matrices, from a server with the pinned weights.
  absl::StatusOr<v1::WeightSample> GetWeightSample(int layer,
                                                   std::function<bool()> cancelled = nullptr);

  // `output` is as large as `input`, and may be the same memory. A large tensor travels in chunks,
  // so no server limit applies to it, and after an error `output` may be partly written.
  absl::StatusOr<CallStats> ForwardDense(const DenseCall& call, absl::Span<const std::byte> input,
                                         absl::Span<std::byte> output);

  // These return at once. The buffers are in use until the future is ready or `done` runs: on a
  // thread of the client, or on this one with an error if none can start.
  void ForwardDenseAsync(DenseCall call, absl::Span<const std::byte> input,
                         absl::Span<std::byte> output,
                         std::function<void(absl::StatusOr<CallStats>)> done);
  [[nodiscard]] std::future<absl::StatusOr<CallStats>> ForwardDenseAsync(
      DenseCall call, absl::Span<const std::byte> input, absl::Span<std::byte> output);

  // Zeroed host memory. If a call's input and output are in one such buffer, at multiples of 16
  // bytes, a server on this host computes there and nothing is copied. After such a call ends
  // without the server's answer, as by a timeout, later calls refuse the buffer.
  absl::StatusOr<std::shared_ptr<std::byte>> AllocateSharedBuffer(int64_t bytes);

  // For a server on this host: one that gets `layer`, or else the first target.
  absl::StatusOr<std::unique_ptr<DeviceRegion>> OpenDeviceRegion(
      int64_t bytes, std::optional<int> layer = std::nullopt);

  // Work that writes the input must have finished: synchronize its stream first. After a call that
  // ends without the server's answer, as by a timeout, the region refuses all use.
  absl::StatusOr<CallStats> ForwardDense(const DenseCall& call, const DeviceRegion& region,
                                         int64_t input_offset, int64_t output_offset);

 private:
  struct Impl;

  const std::unique_ptr<Impl> impl_;
};

}  // namespace glm_offload
