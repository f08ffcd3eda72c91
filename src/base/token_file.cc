#include "base/token_file.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text_file.h"

namespace glm_offload {
namespace {

constexpr size_t kMaxBytes = 4096;
constexpr char kVariable[] = "GLM_OFFLOAD_TOKEN";

absl::StatusOr<std::string> ParseToken(absl::string_view text, const std::string& source) {
  const absl::string_view token = absl::StripAsciiWhitespace(text);
  if (token.empty() || token.size() > kMaxBytes ||
      !std::all_of(token.begin(), token.end(), absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(absl::StrCat("expected ", source,
                                                   " to hold one token: up to ", kMaxBytes,
                                                   " ASCII characters with no spaces"));
  }
  return std::string(token);
}

}  // namespace

absl::StatusOr<std::string> ReadTokenFile(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path, "token file", kMaxBytes));
  return ParseToken(text, path);
}

absl::StatusOr<std::string> FindToken(const std::string& path) {
  if (!path.empty()) return ReadTokenFile(path);
  const char* text = std::getenv(kVariable);
  if (text == nullptr) return "";
  return ParseToken(text, kVariable);
}

}  // namespace glm_offload
