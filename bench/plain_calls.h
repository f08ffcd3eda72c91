// The ways in which plain_caller can carry a tensor there and back.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace grpc {
class Channel;
}

namespace glm_offload::bench {

struct Bf16Rows {
  int64_t tokens = 0;
  int64_t hidden = 0;
  std::string data;
};

// One caller's round trip. The answer is valid until the next one. The rows must outlive it.
using RoundTrip = std::function<absl::StatusOr<std::string_view>()>;

absl::StatusOr<RoundTrip> TcpEcho(const Bf16Rows& rows);

// Generated gRPC stubs.
RoundTrip ForwardDense(const Bf16Rows& rows, const std::shared_ptr<grpc::Channel>& channel);

struct TritonOptions {
  std::string model;
  bool stream = false;
  bool shared_memory = false;
  bool in_place = false;  // The caller's tensors already live in the shared memory.
};
absl::StatusOr<RoundTrip> TritonInfer(const Bf16Rows& rows,
                                      const std::shared_ptr<grpc::Channel>& channel,
                                      const TritonOptions& options);

}  // namespace glm_offload::bench
