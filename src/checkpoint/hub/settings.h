// How to reach the Hugging Face Hub, from the variables that its own client reads.
#pragma once

#include <filesystem>
#include <string>

#include "absl/time/time.h"

namespace glm_offload {

struct HubSettings {
  std::string endpoint = "https://huggingface.co";  // No trailing slash.
  std::string token;                                // Empty if there is none.
  bool offline = false;
  absl::Duration stall_timeout = absl::Seconds(30);
  std::string ca_file;  // Empty for the system's.
  bool progress_bar = true;
  std::filesystem::path hub_cache;       // huggingface_hub's, which we only read.
  std::filesystem::path download_cache;  // Ours.

  static HubSettings FromEnvironment();
};

}  // namespace glm_offload
