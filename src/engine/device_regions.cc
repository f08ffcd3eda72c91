#include "engine/device_regions.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "engine/access.h"
#include "engine/validate.h"
#include "wire/errors.h"

namespace glm_offload {

absl::StatusOr<v1::DeviceRegion> DeviceRegions::Open(int64_t bytes) {
  if (bytes <= 0) {
    return absl::InvalidArgumentError(absl::StrFormat("expected a positive size, got %d", bytes));
  }
  const int64_t charged = RoundUp(std::min(bytes, max_total_bytes_ + 1), kSharedMemoryGranularity);
  const int64_t others = total_bytes_.fetch_add(charged);
  absl::Cleanup refund = [&] { total_bytes_ -= charged; };
  if (others + charged > max_total_bytes_) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "no room for a device region of %d bytes with %d of %d in use; see --max_region_mib", bytes,
        others, max_total_bytes_));
  }
  ASSIGN_OR_RETURN(SharedDeviceMemory shared, allocator_.AllocateSharedDeviceMemory(bytes));
  v1::DeviceRegion reply;
  ASSIGN_OR_RETURN(*reply.mutable_id(), NewSecret());
  reply.set_ipc_handle(shared.ipc_handle);
  reply.set_pci_bus_id(shared.pci_bus_id);
  reply.set_size_bytes(bytes);
  // A closed region still counts while a running request holds it.
  std::move(refund).Cancel();
  const auto release = [this, charged, memory = shared.memory](std::byte*) mutable {
    memory.reset();
    total_bytes_ -= charged;
  };
  const MutexLock lock(mutex_);
  regions_[reply.id()].reset(new Region{{shared.memory.get(), release}, bytes});
  return reply;
}

void DeviceRegions::Close(const std::string& id) {
  decltype(regions_)::node_type closed;  // Freed outside the lock, since that waits for the GPU.
  const MutexLock lock(mutex_);
  closed = regions_.extract(id);
}

absl::StatusOr<std::shared_ptr<DeviceRegions::Region>> DeviceRegions::Locate(
    const v1::DeviceLocation& location, int64_t bytes, RowSpan& rows) const {
  const MutexLock lock(mutex_);
  const auto found = regions_.find(location.region_id());
  if (found == regions_.end()) {
    return absl::InvalidArgumentError(
        "expected the id of a device region that is open on this server");
  }
  const Region& region = *found->second;
  if (region.retired) return wire::RetiredRegionError();
  RETURN_IF_ERROR(
      CheckOffsets(location.input_offset(), location.output_offset(), bytes, region.bytes));
  rows.input = region.memory.get() + location.input_offset();
  rows.output = region.memory.get() + location.output_offset();
  return found->second;
}

}  // namespace glm_offload
