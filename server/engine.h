// A loaded model behind its queue: everything between a request's bytes and its reply's bytes.
#pragma once

#include <functional>
#include <memory>

#include "batching/batch_queue.h"
#include "batching/buffer_pool.h"
#include "metrics/metrics.h"
#include "model/model.h"
#include "server/device_regions.h"
#include "wire/codec.h"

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
  static absl::StatusOr<std::unique_ptr<Engine>> Create(const Model& model,
                                                        std::unique_ptr<Backend> backend,
                                                        const Options& options, Metrics& metrics);

  struct Caller {
    const void* key = nullptr;  // For Cancel.
    absl::Time deadline = absl::InfiniteFuture();
    bool local = false;
  };

  // A serialized ForwardDenseResponse: `prefix`, then `data`, which `owner` keeps valid.
  struct Reply {
    std::string prefix;
    absl::Span<const std::byte> data;
    std::shared_ptr<std::byte> owner;
  };
  using Done = std::function<void(absl::StatusOr<Reply>)>;

  // `request` is a serialized ForwardDenseRequest, and is not used after this returns. `done` is
  // called once, perhaps before that.
  void Forward(const wire::Pieces& request, const Caller& caller, Done done);
  void Cancel(const void* key) { queue_->Cancel(key); }

  absl::StatusOr<v1::DeviceRegion> OpenRegion(int64_t bytes, const Caller& caller);
  void CloseRegion(const std::string& id) { regions_->Close(id); }

  const v1::ModelInfo& info() const { return info_; }
  Metrics::Levels MeasureLevels() const;

 private:
  struct Call;

  absl::StatusOr<BatchQueue::Request> Admit(const wire::Pieces& request, const Caller& caller,
                                            Call& call);
  void Answer(Call& call, const BatchQueue::Outcome& outcome);

  Metrics* metrics_ = nullptr;
  v1::ModelInfo info_;
  std::unique_ptr<Backend> backend_;
  std::shared_ptr<BufferPool> buffers_;
  std::unique_ptr<DeviceRegions> regions_;
  std::unique_ptr<BatchQueue> queue_;
};

}  // namespace glm_offload
