#include "engine/keyring.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "base/logging.h"
#include "base/status_macros.h"
#include "engine/access.h"

namespace glm_offload {
namespace {

constexpr absl::string_view kScheme = "Bearer ";

absl::Status NoTokenError() {
  return absl::UnauthenticatedError("expected the header \"authorization: Bearer TOKEN\"");
}

}  // namespace

absl::StatusOr<std::shared_ptr<Keyring>> Keyring::WithToken(const std::string& secret) {
  auto keyring = std::make_shared<Keyring>();
  keyring->admits_everyone_ = secret.empty();
  RETURN_IF_ERROR(keyring->Add({{secret.empty() ? "" : kTokenVariable, secret}}, /*log=*/false));
  return keyring;
}

absl::StatusOr<std::shared_ptr<Keyring>> Keyring::FromFile(const std::string& path) {
  auto keyring = std::make_shared<Keyring>();
  ASSIGN_OR_RETURN(const std::vector<Token> tokens, ReadTokenFile(path));
  RETURN_IF_ERROR(keyring->Add(tokens, /*log=*/false));
  if (CanBeReadAgain(path)) keyring->followed_file_ = path;
  return keyring;
}

absl::StatusOr<Credential> Keyring::CheckToken(absl::string_view secret) {
  if (admits_everyone_) return Find("", /*is_ticket=*/false);
  if (secret.empty()) return NoTokenError();
  absl::StatusOr<Credential> found = Find(secret, /*is_ticket=*/false);
  if (found.ok() || followed_file_.empty()) return found;
  const MutexLock lock(file_mutex_);
  // Strangers must not make us parse the file for each of their calls.
  std::error_code ignored;
  const auto written = std::filesystem::last_write_time(followed_file_, ignored);
  if (std::exchange(file_time_, written) != written) {
    const absl::StatusOr<std::vector<Token>> tokens = ReadAgain();
    if (tokens.ok()) Add(*tokens, /*log=*/true).IgnoreError();  // Refresh logs it.
  }
  return Find(secret, /*is_ticket=*/false);
}

absl::StatusOr<Credential> Keyring::CheckHeader(absl::string_view header) {
  return CheckToken(absl::StartsWithIgnoreCase(header, kScheme) ? header.substr(kScheme.size())
                                                                : "");
}

absl::StatusOr<Credential> Keyring::CheckTicket(absl::string_view ticket_secret) {
  return Find(ticket_secret, /*is_ticket=*/true);
}

absl::StatusOr<Credential> Keyring::Find(absl::string_view secret, bool is_ticket) {
  const MutexLock lock(mutex_);
  for (const Key& key : keys_) {
    if (SameSecret(secret, is_ticket ? key.ticket_secret : key.token.secret)) {
      return Credential{key.token.name, key.ticket_secret, key.revocation.get_token()};
    }
  }
  return absl::UnauthenticatedError(is_ticket ? "the ticket is wrong"
                                              : "the bearer token is wrong");
}

void Keyring::Refresh() {
  if (followed_file_.empty()) return;
  MutexLock lock(file_mutex_);
  const absl::StatusOr<std::vector<Token>> tokens = ReadAgain();
  const absl::Status status = tokens.ok() ? Add(*tokens, /*log=*/true) : tokens.status();
  if (std::exchange(file_status_, status) != status && !status.ok()) {
    LogEvent(spdlog::level::warn, "keeping the old tokens, since the token file cannot be used",
             {{"error", std::string(status.message())}});
  }
  lock.Unlock();
  if (status.ok()) RevokeMissing(*tokens);
}

absl::StatusOr<std::vector<Token>> Keyring::ReadAgain() {
  std::vector<Token> current;
  MutexLock lock(mutex_);
  current.reserve(keys_.size());
  for (const Key& key : keys_) current.push_back(key.token);
  lock.Unlock();
  return ReadTokenFile(followed_file_, current);
}

absl::Status Keyring::Add(const std::vector<Token>& tokens, bool log) {
  const MutexLock lock(mutex_);
  for (const Token& token : tokens) {
    const auto known =
        std::ranges::find(keys_, token.secret, [](const Key& key) { return key.token.secret; });
    if (known != keys_.end()) {
      known->token.name = token.name;
      continue;
    }
    ASSIGN_OR_RETURN(std::string ticket_secret, NewSecret());
    keys_.push_back({token, std::move(ticket_secret)});
    if (log) LogEvent(spdlog::level::info, "token added", {{"token", token.name}});
  }
  return absl::OkStatus();
}

void Keyring::RevokeMissing(const std::vector<Token>& tokens) {
  std::vector<Key> revoked;
  MutexLock lock(mutex_);
  for (Key& key : std::exchange(keys_, {})) {
    const bool missing = std::ranges::count(tokens, key.token.secret, &Token::secret) == 0;
    const bool missing_again = std::exchange(key.was_missing, missing) && missing;
    (missing_again ? revoked : keys_).push_back(std::move(key));
  }
  // Ending a call may start another on this thread, which checks its token.
  lock.Unlock();
  for (Key& key : revoked) {
    key.revocation.request_stop();
    LogEvent(spdlog::level::info, "token revoked", {{"token", key.token.name}});
  }
}

}  // namespace glm_offload
