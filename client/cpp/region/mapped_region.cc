#include "client/cpp/region/mapped_region.h"

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "wire/errors.h"
#include "wire/grpc_call.h"
#include "wire/methods.h"

namespace glm_offload {

absl::StatusOr<std::unique_ptr<DeviceRegion>> MappedRegion::Open(Target& target, int64_t bytes,
                                                                 CallDeadline& deadline) {
  auto region = std::make_unique<MappedRegion>();
  v1::OpenDeviceRegionRequest request;
  request.set_size_bytes(bytes);
  RETURN_IF_ERROR(
      target.Retry(deadline, IsReplicaFault, [&](const auto& replica, CallDeadline& attempt) {
        v1::ModelInfo info;
        RETURN_IF_ERROR(target.AskModelInfo(*replica, info, attempt));
        region->replica_ = replica;
        region->lease_ = replica->NewCall(wire::kOpenDeviceRegion);
        return region->lease_->Ask(request, region->description_, attempt);
      }));
  ASSIGN_OR_RETURN(region->mapping_, CudaMapping::Open(region->description_));
  return region;
}

MappedRegion::~MappedRegion() = default;

absl::Status MappedRegion::Write(int64_t offset, absl::Span<const std::byte> bytes) {
  RETURN_IF_ERROR(CheckAccess(offset, bytes.size()));
  return mapping_->Copy(mapping_->data() + offset, bytes.data(), bytes.size());
}

absl::Status MappedRegion::Read(int64_t offset, absl::Span<std::byte> bytes) const {
  RETURN_IF_ERROR(CheckAccess(offset, bytes.size()));
  return mapping_->Copy(bytes.data(), mapping_->data() + offset, bytes.size());
}

absl::StatusOr<CallStats> MappedRegion::Send(Chunk& chunk, Target& target,
                                             TransportPool& transports,
                                             CallDeadline& deadline) const {
  absl::StatusOr<CallStats> stats;
  const auto send = [&](const auto& replica, CallDeadline& attempt) {
    RETURN_IF_ERROR(CheckAccess(0, 0));
    const absl::Status status = (stats = transports.Send(replica, chunk, attempt)).status();
    const bool answered = status.ok() || absl::IsInvalidArgument(status) ||
                          absl::IsNotFound(status) || absl::IsOutOfRange(status) ||
                          wire::IsQueueFull(status);
    if (!answered) retired_ = true;
    return stats.status();
  };
  // A call that may have run cannot be repeated, since its output may have replaced its input.
  RETURN_IF_ERROR(target.Retry(deadline, wire::IsQueueFull, send, replica_));
  return stats;
}

absl::Status MappedRegion::CheckAccess(int64_t offset, int64_t bytes) const {
  if (retired_) return wire::RetiredRegionError();
  if (offset >= 0 && offset <= description_.size_bytes() - bytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%d bytes at offset %d do not fit in a region of %d", bytes, offset,
                      description_.size_bytes()));
}

}  // namespace glm_offload
