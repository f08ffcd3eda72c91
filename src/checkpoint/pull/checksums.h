// The checksums in a layer file's safetensors metadata: one for each block of each tensor, so that
// any thread can verify the bytes that it is reading anyway.
//
// A stored format: see docs/downloads.md before changing it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/format/safetensors.h"

namespace glm_offload {

inline constexpr int64_t kChecksumLength = 16;
// Fills the place of a checksum whose block is not written yet.
inline constexpr char kChecksumPlaceholder = '-';

// XXH3-64, in hex.
std::string Checksum(absl::string_view bytes);

// The header of a file whose checksums are filled in as its blocks arrive.
struct ChecksumHeader {
  std::string bytes;
  int64_t block_size = 0;
  std::vector<int64_t> checksum_offsets;  // Where in `bytes` each tensor's checksums start.
};

ChecksumHeader EncodeChecksumHeader(absl::Span<const StoredTensor> tensors,
                                    const std::string& origin);

// False for the files that release 0.1.0 wrote.
bool HasChecksums(const SafetensorsHeader& header);

// A view of `file` that checks each block when it is first read, and fails with kDataLoss if it is
// damaged. A file without checksums is returned as it is. Unless `origin` is empty, the file must
// have been written for it.
absl::StatusOr<std::shared_ptr<const ByteSource>> VerifyReads(
    std::shared_ptr<const ByteSource> file, const std::string& origin);

}  // namespace glm_offload
