#include "base/text_file.h"

#include <cerrno>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace glm_offload {

absl::StatusOr<std::string> ReadTextFile(const std::string& path, const char* kind,
                                         size_t max_bytes) {
  std::string text(max_bytes + 1, '\0');
  std::ifstream file(path, std::ios::binary);
  if (!file || file.read(text.data(), text.size()).bad()) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot read the ", kind, " ", path));
  }
  text.resize(file.gcount());
  if (text.size() > max_bytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("expected the ", kind, " ", path, " to hold at most ", max_bytes, " bytes"));
  }
  return std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"));
}

}  // namespace glm_offload
