// The log's formats, and entries with named fields.
#pragma once

#include <spdlog/common.h>

#include <cstdint>
#include <mutex>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/time/time.h"

namespace glm_offload {

// From now on each entry is one JSON object on a line. Call it before other threads log.
void UseJsonLog();

using LogFields = std::vector<std::pair<const char*, std::variant<std::string, int64_t, double>>>;

// A field may hold any bytes: it is quoted and escaped in both formats.
void LogEvent(spdlog::level::level_enum level, const std::string& message, const LogFields& fields);

// For entries that callers can cause, so that they cannot flood the log. Thread-safe.
class LimitedLog {
 public:
  static constexpr int kEntriesPerSecond = 20;

  // An entry that follows dropped ones says how many there were.
  void Write(spdlog::level::level_enum level, const std::string& message, LogFields fields,
             absl::Time now);

 private:
  std::mutex mutex_;  // Guards all below.
  absl::Time second_end_ = absl::InfinitePast();
  int written_ = 0;
  int64_t dropped_ = 0;
};

}  // namespace glm_offload
