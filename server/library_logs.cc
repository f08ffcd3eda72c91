#include "server/library_logs.h"

#include <google/protobuf/stubs/common.h>
#include <grpc/grpc.h>
#include <grpc/support/log.h>
#include <spdlog/spdlog.h>

#include "absl/time/clock.h"
#include "base/logging.h"
#include "server/grpc/shed_calls.h"

// Both libraries have moved from logs of their own to Abseil's.
#if __has_include("absl/log/initialize.h")
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink_registry.h"
#define GLM_ABSEIL_HAS_LOG
#endif
#if GOOGLE_PROTOBUF_VERSION < 4022000
#include <google/protobuf/stubs/logging.h>
#endif

namespace glm_offload {
namespace {

// Information is of no use to an operator, unless that has asked gRPC for it.
void Write(absl::string_view text, bool is_information = false) {
  static const bool verbose = std::getenv("GRPC_VERBOSITY") != nullptr;
  if (is_information) NoteTraceLine(text);
  if (is_information && !verbose) return;
  static LimitedLog& log = *new LimitedLog;
  log.Write(spdlog::level::warn, "library message", {{"text", std::string(text)}}, absl::Now());
}

}  // namespace

void CaptureLibraryLogs() {
  if (const absl::Status status = UseBackgroundLog(); !status.ok()) {
    spdlog::warn("a blocked standard error will block the server: {}",
                 std::string(status.message()));
  }
#ifdef GLM_ABSEIL_HAS_LOG
  struct Sink final : absl::LogSink {
    void Send(const absl::LogEntry& entry) override {
      if (const absl::LogSeverity level = entry.log_severity();
          level != absl::LogSeverity::kFatal) {
        return Write(entry.text_message(), level == absl::LogSeverity::kInfo);
      }
      // A fatal entry comes twice, the second time with the stack.
      const absl::string_view text =
          entry.stacktrace().empty() ? entry.text_message_with_prefix() : entry.stacktrace();
      LogEvent(spdlog::level::critical, "library failure", {{"text", std::string(text)}});
    }
  };
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfinity);
  absl::AddLogSink(new Sink);
#endif
#if GLM_GRPC_MINOR_VERSION < 65
  if (std::getenv("GRPC_VERBOSITY") == nullptr) gpr_set_log_verbosity(GPR_LOG_SEVERITY_INFO);
  gpr_set_log_function([](gpr_log_func_args* entry) {
    Write(entry->message, entry->severity != GPR_LOG_SEVERITY_ERROR);
  });
#endif
  grpc_tracer_set_enabled(kSheddingTracer, 1);
#if GOOGLE_PROTOBUF_VERSION < 4022000
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel, const char*, int, const std::string& text) { Write(text); });
#endif
}

}  // namespace glm_offload
