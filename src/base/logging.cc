#include "base/logging.h"

#include <spdlog/formatter.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"

namespace glm_offload {
namespace {

using Json = nlohmann::ordered_json;

std::atomic<bool> json_log = false;
// spdlog formats an entry on the thread that writes it, and has no fields of its own.
thread_local const LogFields* current_fields = nullptr;

Json ToJson(const LogFields::value_type::second_type& value) {
  return std::visit([](const auto& held) { return Json(held); }, value);
}

std::string Dump(const Json& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

class JsonFormatter final : public spdlog::formatter {
 public:
  void format(const spdlog::details::log_msg& entry, spdlog::memory_buf_t& out) override {
    const auto text = [](spdlog::string_view_t view) {
      return std::string(view.data(), view.size());
    };
    Json json = {{"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", absl::FromChrono(entry.time),
                                           absl::UTCTimeZone())},
                 {"level", text(spdlog::level::to_string_view(entry.level))},
                 {"message", text(entry.payload)}};
    if (current_fields != nullptr) {
      for (const auto& [name, value] : *current_fields) json[name] = ToJson(value);
    }
    out.append(Dump(json) + "\n");
  }

  std::unique_ptr<formatter> clone() const override { return std::make_unique<JsonFormatter>(); }
};

}  // namespace

void UseJsonLog() {
  json_log = true;
  spdlog::set_formatter(std::make_unique<JsonFormatter>());
}

void LogEvent(spdlog::level::level_enum level, const std::string& message,
              const LogFields& fields) {
  std::string text = message;
  if (!json_log) {
    for (const auto& [name, value] : fields) {
      absl::StrAppend(&text, " ", name, "=", Dump(ToJson(value)));
    }
  }
  current_fields = &fields;
  spdlog::log(level, "{}", text);
  current_fields = nullptr;
}

void LimitedLog::Write(spdlog::level::level_enum level, const std::string& message,
                       LogFields fields, absl::Time now) {
  {
    const std::lock_guard lock(mutex_);
    if (now >= second_end_) {
      second_end_ = now + absl::Seconds(1);
      written_ = 0;
    }
    if (written_ == kEntriesPerSecond) {
      ++dropped_;
      return;
    }
    ++written_;
    if (dropped_ > 0) fields.emplace_back("entries_dropped", std::exchange(dropped_, 0));
  }
  LogEvent(level, message, fields);
}

}  // namespace glm_offload
