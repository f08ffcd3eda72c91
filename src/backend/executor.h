// Runs batches of rows through a model's layers. It is all that the queue knows about a device.
//
//   RETURN_IF_ERROR(executor.Start(batch));   // Returns at once.
//   RETURN_IF_ERROR(executor.Finish(batch));  // Returns when the outputs are written.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "glm_offload/types.h"
#include "tensor/dtype.h"

namespace glm_offload {

// Consecutive rows of one request. Both buffers lie in memory that the DeviceAllocator
// allocated or pinned, and are either the same or disjoint.
struct RowSpan {
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  int64_t rows = 0;
  DType dtype = DType::kBf16;
  Scope scope = Scope::kMlp;
  bool on_device = false;
  bool overflowed_f16 = false;  // Set by Finish: a finite result became infinite in fp16.

  // `count` of the rows from `first` on. Each has `hidden` values.
  RowSpan Subspan(int64_t first, int64_t count, int64_t hidden) const {
    const int64_t offset = first * hidden * SizeOf(dtype);
    return {input + offset, output + offset, count, dtype, scope, on_device};
  }
};

struct Batch {
  int layer = 0;  // A position in Model::layers.
  std::vector<RowSpan> spans;
  // Set by Finish on an expert layer: how many of the rows chose each routed expert.
  std::vector<int32_t> rows_by_expert;

  int64_t rows() const {
    int64_t total = 0;
    for (const RowSpan& span : spans) total += span.rows;
    return total;
  }
};

// Advice to the scheduler. It affects only speed.
struct SchedulerHints {
  // On a dense layer, a smaller batch costs nearly as much as one of this size, so it can pay to
  // wait for other callers. 0 means that waiting never pays.
  int64_t preferred_batch_rows = 0;
  // While a batch is in flight, start another only if this many rows wait. Fewer rows gain more
  // from merging with later ones than from overlapping their copies.
  int64_t min_rows_to_pipeline = 0;
};

struct ExecutorCapabilities {
  // The device can fail between batches, which only running a batch reveals.
  bool can_fail_while_idle = false;
  // A batch that takes longer than this has hung.
  absl::Duration default_batch_timeout = absl::Minutes(10);
};

// An accelerator's batches take milliseconds.
inline constexpr ExecutorCapabilities kAcceleratorCapabilities = {
    .can_fail_while_idle = true, .default_batch_timeout = absl::Seconds(30)};

struct ExecutorInfo {
  std::string device;             // "cpu" or "cuda:N". For display: decide by `capabilities`.
  std::string description;        // The processor or card.
  std::string weight_format;      // Such as "fp8", or "bf16+fp8" for a mix.
  bool int8_activations = false;  // Some product may round its input to 8 bits.
  int64_t weight_bytes = 0;
  int64_t max_batch_rows = 0;  // On a dense layer.
  // On an expert layer, which spreads its rows over many experts. 0 if none is served.
  int64_t max_expert_batch_rows = 0;
  int max_batches_in_flight = 1;
  bool batch_invariant = true;
  SchedulerHints hints;
  ExecutorCapabilities capabilities;
};

class Executor {
 public:
  virtual ~Executor() = default;

  virtual const ExecutorInfo& info() const = 0;

  // A batch has from one row to its layer's limit. Batches finish in the order that they start. One
  // thread at a time may start them while another finishes them. After an error the executor is
  // unusable.
  virtual absl::Status Start(const Batch& batch) = 0;
  virtual absl::Status Finish(Batch& batch) = 0;
};

}  // namespace glm_offload
