// A backend whose batches finish only when a test lets them.
#pragma once

#include <condition_variable>
#include <mutex>
#include <vector>

#include "backend/backend.h"

namespace glm_offload {

class HeldBackend final : public Backend {
 public:
  // `inner` computes the batches, if there is one. Its "device" memory is host memory.
  explicit HeldBackend(BackendInfo info, std::unique_ptr<Backend> inner = nullptr)
      : info_(std::move(info)), inner_(std::move(inner)) {}

  // From now on, lets only `batches` more finish.
  void Allow(int64_t batches);
  void AllowAll() { Allow(int64_t{1} << 60); }
  void FailWith(const absl::Status& error);

  // Waits until `count` batches have started, and returns all that have.
  std::vector<Batch> AwaitStarted(size_t count) const;

  const BackendInfo& info() const override { return info_; }
  absl::Status Start(const Batch& batch) override;
  absl::Status Finish(Batch& batch) override;
  absl::StatusOr<std::shared_ptr<std::byte>> AllocateHostMemory(int64_t bytes) override;
  absl::StatusOr<SharedDeviceMemory> AllocateSharedDeviceMemory(int64_t bytes) override;
  absl::StatusOr<DeviceMemory> QueryMemory() const override { return DeviceMemory{}; }

 private:
  const BackendInfo info_;
  const std::unique_ptr<Backend> inner_;
  mutable std::mutex mutex_;  // Guards all below.
  mutable std::condition_variable changed_;
  std::vector<Batch> started_;
  int64_t allowed_ = 0;
  absl::Status error_;
};

}  // namespace glm_offload
