// What the rest of the server knows about a device.
//
//   RETURN_IF_ERROR(backend.Start(batch));   // Returns at once.
//   RETURN_IF_ERROR(backend.Finish(batch));  // Returns when the outputs are written.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tensor/dtype.h"
#include "tensor/scope.h"

namespace glm_offload {

// Consecutive rows of one request. Both buffers lie in memory that the backend allocated or
// adopted, and are either the same or disjoint.
struct RowSpan {
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  int64_t rows = 0;
  DType dtype = DType::kBf16;
  Scope scope = Scope::kMlp;
  bool on_device = false;
  bool overflowed_f16 = false;  // Set by Finish: a finite result became infinite in fp16.
};

struct Batch {
  int layer = 0;  // A position in Model::layers.
  std::vector<RowSpan> spans;

  int64_t rows() const {
    int64_t total = 0;
    for (const RowSpan& span : spans) total += span.rows;
    return total;
  }
};

struct BackendOptions {
  int64_t max_batch_rows = 0;  // 0 leaves it to the backend.
  int threads = 1;
  bool fp8_activations = false;
  // Only the benchmark turns this off, to measure what it costs.
  bool batch_invariant = true;
};

struct BackendInfo {
  std::string device;       // "cpu" or "cuda:N".
  std::string description;  // The processor or card.
  std::string weight_format;
  int64_t weight_bytes = 0;
  int64_t max_batch_rows = 0;
  int max_batches_in_flight = 1;
  // With fewer rows waiting, overlapping their copies gains less than merging them with later ones.
  int64_t min_rows_to_overlap = 0;
  bool batch_invariant = true;
  // With fewer rows waiting, a batch takes so much longer than a round trip that the callers who
  // were just answered are worth waiting for.
  int64_t min_rows_not_to_linger = 0;
};

struct DeviceMemory {
  int64_t used_bytes = 0;
  int64_t total_bytes = 0;
};

// cudaMalloc packs smaller allocations into one block, and an IPC handle maps the whole block.
inline constexpr int64_t kSharedMemoryGranularity = 2 * kMiB;

// Zeroed device memory that one other process can map.
struct SharedDeviceMemory {
  std::shared_ptr<std::byte> memory;
  std::string ipc_handle;
  std::string pci_bus_id;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual const BackendInfo& info() const = 0;

  // A batch has 1 to max_batch_rows rows. Batches finish in the order that they start. One thread
  // at a time may start them while another finishes them. After an error the backend is unusable.
  virtual absl::Status Start(const Batch& batch) = 0;
  virtual absl::Status Finish(Batch& batch) = 0;

  // The rest is thread-safe.
  virtual absl::StatusOr<std::shared_ptr<std::byte>> AllocateHostMemory(int64_t bytes) = 0;
  // Makes memory from elsewhere as usable as that, for as long as the result is held.
  virtual absl::StatusOr<std::shared_ptr<std::byte>> AdoptHostMemory(
      const std::shared_ptr<std::byte>& memory, int64_t /*bytes*/) {
    return memory;
  }
  virtual absl::StatusOr<SharedDeviceMemory> AllocateSharedDeviceMemory(int64_t bytes) = 0;
  virtual absl::StatusOr<DeviceMemory> QueryMemory() const = 0;
};

}  // namespace glm_offload
