#include "client/cpp/token_source.h"

#include "base/status_macros.h"

namespace glm_offload {
namespace {

// Shorter than a server takes to revoke a token.
constexpr absl::Duration kReadPeriod = absl::Milliseconds(250);

}  // namespace

absl::Status TokenSource::Open(const ClientOptions& options) {
  const MutexLock lock(mutex_);
  if (options.token_file.empty()) {
    ASSIGN_OR_RETURN(tokens_.emplace_back().secret,
                     ParseToken(options.token, "the option `token`"));
  } else if (!options.token.empty()) {
    return absl::InvalidArgumentError("expected the option `token` or `token_file`, got both");
  } else {
    ASSIGN_OR_RETURN(tokens_, ReadTokenFile(options.token_file));
    if (CanBeReadAgain(options.token_file)) followed_file_ = options.token_file;
    read_at_ = absl::Now();
  }
  Choose(0);
  return absl::OkStatus();
}

TokenSource::Secret TokenSource::Current(absl::Time now) {
  const MutexLock lock(mutex_);
  if (absl::AbsDuration(now - read_at_) >= kReadPeriod) ReadAgain(now);
  return current_;
}

int TokenSource::ReplaceRefused(const Secret& refused) {
  const MutexLock lock(mutex_);
  ReadAgain(absl::Now());
  // Of the calls that were refused together, only the first moves on.
  for (size_t skipped = 0; *current_ == *refused && skipped < tokens_.size(); ++skipped) {
    Choose((position_ + 1) % tokens_.size());
  }
  return *current_ == *refused ? 0 : std::ssize(tokens_);
}

void TokenSource::ReadAgain(absl::Time now) {
  read_at_ = now;
  if (followed_file_.empty()) return;
  absl::StatusOr<std::vector<Token>> tokens = ReadTokenFile(followed_file_, tokens_);
  // A file that is being rewritten is empty or absent for a moment.
  if (!tokens.ok() || *tokens == tokens_) return;
  tokens_ = *std::move(tokens);
  Choose(0);
}

void TokenSource::Choose(size_t position) {
  position_ = position;
  const std::string& secret = tokens_[position].secret;
  if (*current_ != secret) current_ = std::make_shared<std::string>(secret);
}

}  // namespace glm_offload
