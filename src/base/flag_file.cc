#include "base/flag_file.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/arithmetic.h"
#include "base/status_macros.h"
#include "base/text_file.h"

namespace glm_offload {
namespace {

absl::string_view Unquote(absl::string_view value) {
  const bool quoted = value.size() >= 2 && value.front() == value.back() &&
                      (value.front() == '"' || value.front() == '\'');
  return quoted ? value.substr(1, value.size() - 2) : value;
}

absl::Status AppendFlags(const std::string& path, std::vector<std::string>& flags) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path, "flag file", kMiB));
  int number = 0;
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    line = absl::StripAsciiWhitespace(line);
    if (line.empty() || line[0] == '#') continue;
    if (line[0] != '-' || absl::StrContains(line, '\0') || absl::StrContains(line, '\r')) {
      return absl::InvalidArgumentError(
          absl::StrFormat("expected --name=value in UTF-8 on line %d of %s", number, path));
    }
    const size_t name_end = line.find_first_of("= \t");
    std::string& flag = flags.emplace_back(line.substr(0, name_end));
    if (name_end == absl::string_view::npos) continue;
    const absl::string_view value =
        absl::StripPrefix(absl::StripAsciiWhitespace(line.substr(name_end)), "=");
    absl::StrAppend(&flag, "=", Unquote(absl::StripAsciiWhitespace(value)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ExpandFlagFiles(
    const std::vector<std::string>& arguments) {
  std::vector<std::string> expanded;
  for (size_t i = 0; i < arguments.size(); ++i) {
    absl::string_view argument = arguments[i];
    if (argument == "--flagfile" && i + 1 < arguments.size()) {
      argument = arguments[++i];
    } else if (!absl::ConsumePrefix(&argument, "--flagfile=")) {
      expanded.push_back(arguments[i]);
      continue;
    }
    RETURN_IF_ERROR(AppendFlags(std::string(argument), expanded));
  }
  return expanded;
}

}  // namespace glm_offload
