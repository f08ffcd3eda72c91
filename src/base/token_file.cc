#include "base/token_file.h"

#include <algorithm>
#include <cerrno>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace glm_offload {

absl::StatusOr<std::string> ReadTokenFile(const std::string& path) {
  constexpr size_t kMaxBytes = 4096;
  std::string text(kMaxBytes + 1, '\0');
  std::ifstream file(path, std::ios::binary);
  if (!file || file.read(text.data(), text.size()).bad()) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot read the token file ", path));
  }
  text.resize(file.gcount());
  const absl::string_view token =
      absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF"));
  if (token.empty() || text.size() > kMaxBytes ||
      !std::all_of(token.begin(), token.end(), absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(absl::StrCat("expected ", path, " to hold one token: up to ",
                                                   kMaxBytes, " ASCII characters with no spaces"));
  }
  return std::string(token);
}

}  // namespace glm_offload
