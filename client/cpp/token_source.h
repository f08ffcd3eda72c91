// The token that a client shows: a fixed one, or one of a file that it follows.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "base/mutex.h"
#include "base/token_file.h"
#include "client/cpp/client.h"

namespace glm_offload {

// Thread-safe.
class TokenSource {
 public:
  // From `token` or `token_file`. Call it before the other methods.
  absl::Status Open(const ClientOptions& options);

  // Empty for none. The pointer stays the same until the token changes.
  using Secret = std::shared_ptr<const std::string>;
  Secret Current(absl::Time now = absl::Now());

  // Moves on to the file's next token, since servers get a new file sooner or later than we do.
  // Returns how many tokens there are, or 0 if there is no other.
  int ReplaceRefused(const Secret& refused);

 private:
  void ReadAgain(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Choose(size_t position) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  std::string followed_file_ ABSL_GUARDED_BY(mutex_);
  absl::Time read_at_ ABSL_GUARDED_BY(mutex_);
  std::vector<Token> tokens_ ABSL_GUARDED_BY(mutex_);
  size_t position_ ABSL_GUARDED_BY(mutex_) = 0;
  Secret current_ ABSL_GUARDED_BY(mutex_) = std::make_shared<std::string>();
};

}  // namespace glm_offload
