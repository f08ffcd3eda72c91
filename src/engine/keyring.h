// The bearer tokens that the server accepts, which follow a file.
#pragma once

#include <filesystem>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "base/token_file.h"

namespace glm_offload {

// What a caller has shown.
struct Credential {
  std::string name;  // Of the token. Empty if the server admits everyone.
  // Stands for the token on the local socket, which another program might be listening on.
  std::string ticket_secret;
  std::stop_token revoked;
};

inline absl::Status RevokedError() {
  return absl::UnauthenticatedError("the bearer token has been revoked");
}

// Thread-safe.
class Keyring {
 public:
  // An empty `secret` admits everyone.
  static absl::StatusOr<std::shared_ptr<Keyring>> WithToken(const std::string& secret);
  static absl::StatusOr<std::shared_ptr<Keyring>> FromFile(const std::string& path);

  // A token that is not known makes it look in the file first.
  absl::StatusOr<Credential> CheckToken(absl::string_view secret);
  // Checks an `authorization` header.
  absl::StatusOr<Credential> CheckHeader(absl::string_view header);
  absl::StatusOr<Credential> CheckTicket(absl::string_view ticket_secret);

  // Reads the file again. A token is revoked when two such readings in a row lack it, since one may
  // catch the file half written. A file that cannot be used changes nothing, and is logged.
  void Refresh();

 private:
  struct Key {
    Token token;
    std::string ticket_secret;
    std::stop_source revocation;
    bool was_missing = false;
  };

  absl::StatusOr<Credential> Find(absl::string_view secret, bool is_ticket);
  absl::StatusOr<std::vector<Token>> ReadAgain();
  absl::Status Add(const std::vector<Token>& tokens, bool log);
  void RevokeMissing(const std::vector<Token>& tokens);

  bool admits_everyone_ = false;
  std::string followed_file_;
  // Held while the file is read, so that an older reading cannot undo a revocation.
  Mutex file_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  absl::Status file_status_ ABSL_GUARDED_BY(file_mutex_);
  std::filesystem::file_time_type file_time_ ABSL_GUARDED_BY(file_mutex_);
  Mutex mutex_;
  std::vector<Key> keys_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace glm_offload
