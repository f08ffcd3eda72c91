// What the fuzzers of a checkpoint's files share.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace glm_offload {

using Files = std::map<std::string, std::string>;

// Of one dense layer, with hidden size 8 and intermediate size 8.
std::string SmallConfig(const std::string& more_fields = "");
std::string SmallWeights();

// Loads the checkpoint and reads its weights, as far as it is valid. Aborts on a read past the end
// of a file, which the header's checks should have ruled out.
void LoadAndRead(const Files& files);

}  // namespace glm_offload
