// Where copies of a Hub model lie on disk.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "checkpoint/hub/settings.h"

namespace glm_offload {

// A model's folder in huggingface_hub's cache or in ours. In both, refs/REVISION holds a commit
// hash and snapshots/COMMIT/ is a checkpoint folder, which may be incomplete.
class CachedModel {
 public:
  explicit CachedModel(std::filesystem::path root) : root_(std::move(root)) {}

  static CachedModel InHubCache(const HubSettings& settings, const std::string& id);
  // A stored format: see docs/downloads.md before changing it.
  static CachedModel InDownloadCache(const HubSettings& settings, const std::string& id);
  // Holds only refs: the pins for a model's folder in a cache, when that is given as a path.
  static CachedModel PinsOfFolder(const HubSettings& settings, const std::filesystem::path& folder);

  bool exists() const;
  std::filesystem::path RefFile(const std::string& revision) const {
    return root_ / "refs" / revision;
  }
  std::optional<std::string> CommitOf(const std::string& revision) const;
  std::filesystem::path Snapshot(const std::string& commit) const;
  absl::Status Pin(const std::string& revision, const std::string& commit) const;

 private:
  std::filesystem::path root_;
};

}  // namespace glm_offload
