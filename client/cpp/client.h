// The C++ client.
//
//   Client client({.target = "127.0.0.1:50051"});
//   RETURN_IF_ERROR(client.ForwardDense({.layer = 0, .shape = {tokens, hidden}}, input,
//   output).status());
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "glm_offload/v1/dense_layer.pb.h"
#include "tensor/dtype.h"
#include "tensor/scope.h"

namespace glm_offload {

struct ClientOptions {
  std::string target = "127.0.0.1:50051";  // Any gRPC target, such as HOST:PORT or unix:PATH.
  std::string token;
  absl::Duration timeout = absl::Minutes(2);  // For each call.
  std::string weights_fingerprint;            // If set, no server with other weights answers.
  int connections = 8;                        // The most that one large tensor is spread over.
};

struct DenseCall {
  int layer = 0;
  std::vector<int64_t> shape;
  DType dtype = DType::kBf16;
  Scope scope = Scope::kMlp;
};

// As the server saw the call. For a tensor sent in chunks, the largest of each.
struct CallStats {
  absl::Duration queue_time;
  absl::Duration compute_time;
  int64_t batch_tokens = 0;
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

// Thread-safe. It connects on first use, and again after a server restarts.
class Client {
 public:
  explicit Client(ClientOptions options);
  ~Client();

  absl::StatusOr<v1::ModelInfo> GetModelInfo();

  // `output` is as large as `input`, and may be the same memory. A large tensor travels in chunks,
  // so no server limit applies to it, and after an error `output` may be partly written.
  absl::StatusOr<CallStats> ForwardDense(const DenseCall& call, absl::Span<const std::byte> input,
                                         absl::Span<std::byte> output);

  // For a server on this host.
  absl::StatusOr<std::unique_ptr<DeviceRegion>> OpenDeviceRegion(int64_t bytes);

  // Work that writes the input must have finished: synchronize its stream first.
  absl::StatusOr<CallStats> ForwardDense(const DenseCall& call, const DeviceRegion& region,
                                         int64_t input_offset, int64_t output_offset);

 private:
  class Connections;

  const ClientOptions options_;
  const std::unique_ptr<Connections> connections_;
};

}  // namespace glm_offload
