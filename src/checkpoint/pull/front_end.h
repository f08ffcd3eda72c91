// Copies a checkpoint without the MLPs that a server will run.
//
// A stored format: see docs/front-end-checkpoint.md before changing it.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/format/checkpoint.h"
#include "checkpoint/pull/batched_reads.h"
#include "checkpoint/pull/companion_files.h"

namespace glm_offload {

struct FrontEnd {
  Checkpoint left_out;
  std::vector<StoredTensor> kept;       // In order of name.
  std::shared_ptr<BatchedReads> reads;  // Watches the files of both.
};

// All but the MLPs of these layers, in order of name. It reads every shard's header.
absl::StatusOr<std::vector<StoredTensor>> FindKeptTensors(const Checkpoint& left_out);

// Reads the config, the index and every shard's header. `layers` is as for SelectLayers.
absl::StatusOr<FrontEnd> InspectFrontEnd(const std::shared_ptr<Repository>& repository,
                                         const std::string& layers);

// Resumes, repairs and refuses as ExtractLayers does. It never replaces the config or a companion
// file, which the user may have edited.
absl::Status WriteFrontEnd(const FrontEnd& front_end, const CompanionFiles& companions,
                           const std::string& origin, const std::filesystem::path& folder,
                           bool allow_progress_bar);

}  // namespace glm_offload
