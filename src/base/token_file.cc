#include "base/token_file.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "base/text_file.h"

namespace glm_offload {
namespace {

constexpr size_t kMaxTokenBytes = 4096;
constexpr size_t kMaxFileBytes = size_t{1} << 20;

std::vector<absl::string_view> WordsOf(absl::string_view text) {
  return absl::StrSplit(text, absl::ByAnyChar(" \t\r\n\f\v"), absl::SkipEmpty());
}

}  // namespace

absl::StatusOr<std::string> ParseToken(absl::string_view text, absl::string_view source) {
  const absl::string_view token = absl::StripAsciiWhitespace(absl::StripPrefix(text, "\uFEFF"));
  // gRPC would abort the process on a header with other characters.
  if (token.size() > kMaxTokenBytes || !std::ranges::all_of(token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(
        absl::StrCat("expected ", source, " to hold one token: up to ", kMaxTokenBytes,
                     " ASCII characters with no spaces, saved as UTF-8"));
  }
  return std::string(token);
}

absl::StatusOr<std::vector<Token>> ReadTokenFile(const std::string& path,
                                                 const std::vector<Token>& current) {
  ASSIGN_OR_RETURN(std::string text, ReadTextFile(path, "token file", kMaxFileBytes));
  // Files that were joined with cat have a byte-order mark on later lines.
  absl::StrReplaceAll({{"\r\n", "\n"}, {"\r", "\n"}, {"\uFEFF", ""}}, &text);
  // A generated token may start with #.
  const bool has_comments = WordsOf(text).size() > 1;
  std::vector<Token> tokens;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const std::string place = absl::StrCat("line ", ++number);
    const std::vector<absl::string_view> words = WordsOf(line);
    if (words.empty() || (has_comments && absl::StartsWith(words[0], "#"))) continue;
    // In "TOKEN #comment", the token would be logged as the name of a token that anyone can guess.
    if (words.size() > 2 || (words.size() == 2 && absl::StartsWith(words[1], "#"))) {
      return absl::InvalidArgumentError(
          absl::StrCat("expected ", place, " of ", path,
                       " to hold a token, or a name and a token; a comment takes a whole line"));
    }
    ASSIGN_OR_RETURN(std::string secret,
                     ParseToken(words.back(), absl::StrCat(place, " of ", path)));
    if (words.size() == 1 && std::ranges::count(current, secret, &Token::name) > 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("expected a token after the name on ", place, " of ", path));
    }
    tokens.push_back({words.size() == 2 ? std::string(words[0]) : place, std::move(secret)});
  }
  if (!tokens.empty()) return tokens;
  return absl::InvalidArgumentError(absl::StrCat("expected ", path, " to hold one token or more"));
}

bool CanBeReadAgain(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

}  // namespace glm_offload
