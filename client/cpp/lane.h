// The ways in which one request reaches a server and its reply comes back.
#pragma once

#include <memory>

#include "client/cpp/channels.h"

namespace glm_offload {

// The most data in one request, unless a single row is longer. Such a chunk stays in cache between
// its copies, and one computes while others are on their way.
inline constexpr int64_t kChunkBytes = kMiB;

struct Chunk {
  v1::ForwardDenseRequest request;  // Without its data.
  absl::Span<const std::byte> input;
  absl::Span<std::byte> output;  // Written only on success.
  Patience& patience;
  absl::Duration spin;
};

// Carries one chunk at a time.
class Lane {
 public:
  virtual ~Lane() = default;

  virtual absl::StatusOr<v1::ForwardDenseResponse> Carry(const Chunk& chunk) = 0;
  // False after an error that leaves it of no more use.
  virtual bool usable() const = 0;
  virtual bool shares_memory() const { return false; }
};

// A call of its own, which gRPC balances and retries.
absl::StatusOr<v1::ForwardDenseResponse> CarryAlone(const Channels::Channel& channel,
                                                    const std::string& token, const Chunk& chunk);

// An open ForwardDenseStream.
std::unique_ptr<Lane> NewStreamLane(const Channels::Channel& channel, const std::string& token);

// For chunks of up to kChunkBytes. Fails unless the server is in this network namespace.
absl::StatusOr<std::unique_ptr<Lane>> OpenSharedMemoryLane(const Channels::Channel& channel,
                                                           const std::string& token,
                                                           Patience& patience);

}  // namespace glm_offload
