#pragma once

#include "client/cpp/region/cuda_mapping.h"
#include "client/cpp/target.h"

namespace glm_offload {

// A device region, and the one replica that has it. Thread-safe.
class MappedRegion final : public DeviceRegion {
 public:
  static absl::StatusOr<std::unique_ptr<DeviceRegion>> Open(Target& target, int64_t bytes,
                                                            CallDeadline& deadline);
  ~MappedRegion() override;

  const v1::DeviceRegion& description() const override { return description_; }
  void* data() const override { return mapping_->data(); }
  absl::Status Write(int64_t offset, absl::Span<const std::byte> bytes) override;
  absl::Status Read(int64_t offset, absl::Span<std::byte> bytes) const override;

  absl::StatusOr<CallStats> Send(Chunk& chunk, Target& target, TransportPool& transports,
                                 CallDeadline& deadline) const;

 private:
  absl::Status CheckAccess(int64_t offset, int64_t bytes) const;

  std::shared_ptr<Replica> replica_;
  std::unique_ptr<wire::GrpcCall> lease_;
  v1::DeviceRegion description_;
  std::unique_ptr<CudaMapping> mapping_;  // Unmapped before the lease ends.
  // A call ended without the server's answer, so its batch may write to the memory at any time.
  mutable std::atomic<bool> retired_ = false;
};

}  // namespace glm_offload
