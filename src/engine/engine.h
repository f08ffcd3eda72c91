// A loaded model behind its queue: everything between a parsed request and its reply.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "backend/backend.h"
#include "batching/batch_queue.h"
#include "batching/buffer_pool.h"
#include "engine/device_regions.h"
#include "engine/reporter.h"
#include "engine/tensor_request.h"
#include "model/model.h"
#include "model/weight_sample.h"

namespace glm_offload {

// Thread-safe.
class Engine {
 public:
  struct Options {
    int64_t max_queue_bytes = 0;
    int64_t max_request_bytes = 0;
    int64_t max_region_bytes = 0;
    int threads = 1;
    std::function<void(const absl::Status&)> on_device_failure;
  };

  // Fails if `backend` disagrees with the reference.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(const Model& model, Backend backend,
                                                        const Options& options, Reporter& reporter);

  // Names one call. It comes before the call, which may end on another thread at any time.
  RequestId NewHandle() { return ++last_handle_; }

  // `done` is called once, perhaps before this returns. `caller` must last until then.
  using Done = std::function<void(absl::StatusOr<TensorReply>)>;
  void Forward(RequestId handle, TensorRequest request, const Caller& caller, Done done);
  // Does nothing if the call has ended, or Forward has not yet queued it.
  void Cancel(RequestId handle, const absl::Status& reason) { queue_->Cancel(handle, reason); }

  absl::StatusOr<v1::DeviceRegion> OpenRegion(int64_t bytes, const Caller& caller);
  void CloseRegion(const std::string& id) { regions_->Close(id); }

  // Sends a row through the device, unseen by the metrics, so that a failure shows without a call.
  void ProbeDevice();

  const v1::ModelInfo& info() const { return info_; }
  // `layer` is a position among the served layers.
  const LayerSample& weight_sample(int layer) const { return weight_samples_[layer]; }
  const ExecutorCapabilities& capabilities() const {
    return backend_.executor->info().capabilities;
  }
  DeviceAllocator& allocator() const { return *backend_.allocator; }
  BatchQueue& queue() const { return *queue_; }
  // How many requests have found the queue full.
  int64_t refusals() const { return refusals_; }
  Metrics::Levels MeasureLevels() const;

 private:
  struct Call;

  absl::StatusOr<BatchQueue::Request> Admit(Call& call);
  absl::Status PlaceRows(Call& call, RowSpan& rows);
  void Answer(Call& call, BatchQueue::Outcome outcome);
  void RecordBatch(const Batch& batch, const BatchQueue::BatchTimes& times);

  Reporter* reporter_ = nullptr;
  v1::ModelInfo info_;
  std::vector<LayerSample> weight_samples_;  // Taken at start-up, since the files may change.
  uint64_t replica_id_ = 0;
  std::atomic<RequestId> last_handle_ = 0;
  std::atomic<int64_t> refusals_ = 0;
  Backend backend_;
  std::shared_ptr<std::byte> probe_row_;
  std::atomic<bool> probing_ = false;
  std::shared_ptr<BufferPool> buffers_;
  std::unique_ptr<DeviceRegions> regions_;
  std::unique_ptr<BatchQueue> queue_;
};

}  // namespace glm_offload
