// Servers on real sockets within the test's process, with batches held so that nothing is timed.
#pragma once

#include <future>

#include "client/cpp/client.h"
#include "server/grpc/grpc_server.h"
#include "tests/backend/backend_fixture.h"
#include "tests/batching/held_backend.h"

namespace glm_offload {

using Bytes = std::vector<std::byte>;

inline constexpr int64_t kHidden = 64;
inline constexpr int64_t kRowBytes = kHidden * sizeof(float);
inline constexpr int64_t kLimit = 4 * kMiB;

struct TestReplica {
  // Listens, and has loaded nothing. Replicas with different `layers` have different fingerprints.
  explicit TestReplica(const std::vector<int>& layers = {0});
  ~TestReplica();

  void Listen(const std::string& where);
  void Load();

  // The input and the expected output of a call to the first layer.
  std::pair<Bytes, Bytes> Example(int64_t rows, uint32_t seed = 1) const;
  int64_t BatchesStarted() const { return backend->AwaitStarted(0).size() - self_check_batches; }
  void AwaitBatches(int64_t count) const { backend->AwaitStarted(self_check_batches + count); }
  void AwaitQueueBytes(int64_t bytes) const;
  void AwaitRefusals(int64_t count) const;

  Model model;
  Backend direct;
  HeldExecutor* backend = nullptr;
  size_t self_check_batches = 0;
  std::promise<absl::Status> failure;
  Metrics metrics{"test"};
  Reporter reporter{metrics, absl::InfiniteDuration()};
  ServerState state;
  GrpcServer::Options server_options{.keyring = Keyring::WithToken("").value(),
                                     .max_request_bytes = kLimit,
                                     .max_transport_bytes = 16 * kLimit,
                                     .max_shared_bytes = 16 * kLimit};
  std::string address;
  std::unique_ptr<GrpcServer> server;
};

// For layer 0, with no data.
v1::ForwardDenseRequest RowRequest(int64_t rows);

// Sends rows of fp32 in place.
absl::StatusOr<Bytes> Forward(Client& client, Bytes bytes, DenseCall call = {});

}  // namespace glm_offload
