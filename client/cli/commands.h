// The commands of glm-offload that talk to a server. They print to stdout.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/open_model.h"
#include "client/cpp/client.h"
#include "tensor/dtype.h"

namespace glm_offload::cli {

struct CallOptions {
  std::optional<int> layer;
  Scope scope = Scope::kMlp;
  bool device_region = false;  // Pass the values in GPU memory.
};

// Sends each tensor of a safetensors file, and writes the results under the same names.
absl::Status Forward(Client& client, const CallOptions& options, const std::string& input_path,
                     const std::string& output_path);

struct BenchOptions {
  std::vector<int64_t> tokens;
  std::vector<int64_t> concurrency;
  absl::Duration duration;
  DType dtype = DType::kBf16;
  bool json = false;
  bool shared_buffer = false;
  // After each call a caller sleeps for a random time between these.
  absl::Duration shortest_pause;
  absl::Duration longest_pause;
};
absl::Status Bench(Client& client, const CallOptions& call_options, const BenchOptions& options);

// Asks /readyz, which needs no credentials.
absl::Status Health(const std::string& http_address, absl::Duration timeout);

// Compares the server's answers with fp64 on the weights of `source`.
absl::Status Verify(Client& client, ModelSource source, const std::vector<int64_t>& tokens);

}  // namespace glm_offload::cli
