#include "client/cpp/leased_region.h"

#include "absl/strings/str_format.h"
#include "base/cpu_limit.h"
#include "base/status_macros.h"
#include "client/cpp/cuda_mapping.h"
#include "client/cpp/grpc_call.h"
#include "wire/grpc_transport.h"
#include "wire/methods.h"

namespace glm_offload {
namespace {

class MappedRegion final : public LeasedRegion {
 public:
  MappedRegion(Channels& channels, std::string fingerprint)
      : channel_(channels.Unbalanced()),
        token_(channels.token()),
        fingerprint_(std::move(fingerprint)),
        lease_(channel_, wire::kOpenDeviceRegion, token_) {}

  absl::Status Map(int64_t bytes, bool shared_memory, Patience& patience) {
    v1::OpenDeviceRegionRequest request;
    request.set_size_bytes(bytes);
    ASSIGN_OR_RETURN(grpc::ByteBuffer reply,
                     lease_.Exchange(wire::Assemble(request.SerializeAsString(), {}), patience));
    RETURN_IF_ERROR(wire::Split(wire::Received(reply).pieces(), {}, description_).status());
    ASSIGN_OR_RETURN(mapping_, CudaMapping::Open(description_));
    // Only for its socket, which is quicker than gRPC.
    if (shared_memory) Swap(OpenSharedMemoryLane(channel_, token_, patience).value_or(nullptr));
    return absl::OkStatus();
  }

  const v1::DeviceRegion& description() const override { return description_; }
  void* data() const override { return mapping_->data(); }

  absl::Status Write(int64_t offset, absl::Span<const std::byte> bytes) override {
    RETURN_IF_ERROR(CheckRange(offset, bytes.size()));
    return mapping_->Copy(mapping_->data() + offset, bytes.data(), bytes.size());
  }

  absl::Status Read(int64_t offset, absl::Span<std::byte> bytes) const override {
    RETURN_IF_ERROR(CheckRange(offset, bytes.size()));
    return mapping_->Copy(bytes.data(), mapping_->data() + offset, bytes.size());
  }

  absl::StatusOr<CallStats> Send(Chunk chunk) const override {
    chunk.request.set_weights_fingerprint(fingerprint_);
    chunk.spin = spin_;
    std::unique_ptr<Lane> lane = Swap(nullptr);
    if (lane == nullptr) lane = NewStreamLane(channel_, token_);
    const absl::StatusOr<v1::ForwardDenseResponse> response = lane->Carry(chunk);
    const bool shared_memory = lane->shares_memory();
    if (lane->usable()) Swap(std::move(lane));
    return StatsOf(response, shared_memory);
  }

 private:
  absl::Status CheckRange(int64_t offset, int64_t bytes) const {
    if (offset >= 0 && offset <= description_.size_bytes() - bytes) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrFormat("%d bytes at offset %d do not fit in a region of %d", bytes, offset,
                        description_.size_bytes()));
  }

  std::unique_ptr<Lane> Swap(std::unique_ptr<Lane> lane) const {
    const std::lock_guard lock(mutex_);
    return std::exchange(idle_, std::move(lane));
  }

  const Channels::Channel channel_;
  const std::string token_;
  const std::string fingerprint_;
  const absl::Duration spin_ = SpinTime();
  GrpcCall lease_;
  v1::DeviceRegion description_;
  std::unique_ptr<CudaMapping> mapping_;  // Unmapped before the lease ends.
  mutable std::mutex mutex_;              // Guards all below.
  mutable std::unique_ptr<Lane> idle_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<DeviceRegion>> LeasedRegion::Open(Target& target, int64_t bytes,
                                                                 Patience& patience) {
  ASSIGN_OR_RETURN(const v1::ModelInfo* info, target.Pinned(patience));
  auto region = std::make_unique<MappedRegion>(target.channels(), info->weights_fingerprint());
  RETURN_IF_ERROR(region->Map(bytes, target.channels().options().shared_memory, patience));
  return region;
}

}  // namespace glm_offload
