// Bearer tokens, and the files that hold them:
//
//   # A comment.
//   front-end-a 3f9c1d
//   b71e02
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace glm_offload {

inline constexpr char kTokenVariable[] = "GLM_OFFLOAD_TOKEN";

struct Token {
  std::string name;  // "line N" if the file gives none.
  std::string secret;

  bool operator==(const Token&) const = default;
};

// `text` without the white space or byte-order mark that files and editors add. An empty result
// means no token. `source` names the text in the error.
absl::StatusOr<std::string> ParseToken(absl::string_view text, absl::string_view source);

// At least one token, in the file's order. No error quotes the file. A line that has only the name
// of one of the `current` tokens is an error, as is written by echo "chat $UNSET".
absl::StatusOr<std::vector<Token>> ReadTokenFile(const std::string& path,
                                                 const std::vector<Token>& current = {});

// False for a pipe, such as a shell's <(...), whose second reading would be empty or block.
bool CanBeReadAgain(const std::string& path);

}  // namespace glm_offload
