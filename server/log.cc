#include "server/log.h"

#include <array>
#include <cstddef>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/printable.h"
#include "google/protobuf/stubs/logging.h"
#include "grpc/support/log.h"
#include "server/state/clock.h"
#include "spdlog/async.h"
#include "spdlog/sinks/stdout_sinks.h"

namespace attnd {
namespace {

// Room for a line about each session, at the default --max-sessions. Beyond it the oldest go.
constexpr size_t kMostUnwrittenLines = 16'384;
constexpr absl::Duration kLongestStall = absl::Seconds(1);

constexpr std::array kLevelNames = {"debug", "info", "warning", "error"};

const Log* log_of_libraries = nullptr;

// A failed handshake or a string that is not UTF-8 makes such a line, so clients can cause them.
void WriteLibrarysLine(const char* library, bool is_error, absl::string_view message) {
  if (absl::StartsWith(message, "assertion failed") || absl::StartsWith(message, "CHECK failed")) {
    log_of_libraries->Write(LogLevel::kError, message, {{"library", library}});
    return log_of_libraries->Flush();  // The process is about to abort.
  }
  const LogLevel level = is_error ? LogLevel::kWarning : LogLevel::kInfo;
  // The others come only if GRPC_VERBOSITY asks for them.
  std::optional<Log::Fields> fields =
      is_error ? log_of_libraries->Admit(level, library) : Log::Fields();
  if (!fields) return;
  fields->emplace_back("library", library);
  log_of_libraries->Write(level, message, *fields);
}

}  // namespace

std::optional<int64_t> LogLimiter::Admit(const std::string& kind, absl::Time now) {
  if (now >= period_end_) {
    period_end_ = now + kPeriod;
    written_ = 0;
    for (auto& [name, counts] : kinds_) counts.written = 0;
  }
  Counts& counts = kinds_[kind];
  if (counts.written == kLinesOfAKind || written_ == kLinesInAll) {
    ++counts.left_out;
    return std::nullopt;
  }
  ++counts.written;
  ++written_;
  return std::exchange(counts.left_out, 0);
}

Log::Log(const LogOptions& options)
    : options_(options),
      writer_(std::make_shared<spdlog::details::thread_pool>(kMostUnwrittenLines, 1)),
      logger_(std::make_shared<spdlog::async_logger>(
          "attnd", std::make_shared<spdlog::sinks::stderr_sink_mt>(), writer_,
          spdlog::async_overflow_policy::overrun_oldest)) {
  const std::string time = "%Y-%m-%dT%H:%M:%S.%e%z";
  logger_->set_pattern(options.is_json ? R"({"time":")" + time + R"(",%v})" : time + " %v");
}

void Log::Write(LogLevel level, absl::string_view message, const Fields& fields) const {
  if (level < options_.level) return;
  const char* name = kLevelNames[static_cast<size_t>(level)];
  std::string line = options_.is_json ? absl::StrCat(R"("level":")", name, R"(","message":)",
                                                     PrintableInQuotes(message))
                                      : absl::StrCat(name, ": ", Printable(message));
  for (const auto& [key, value] : fields) {
    if (value.empty()) continue;
    absl::StrAppend(&line, options_.is_json ? ",\"" : " ", key, options_.is_json ? "\":" : "=",
                    PrintableInQuotes(value));
  }
  logger_->info(line);
}

std::optional<Log::Fields> Log::Admit(LogLevel level, const std::string& kind) const {
  if (level < options_.level) return std::nullopt;
  const absl::MutexLock lock(&mutex_);
  const std::optional<int64_t> left_out = limiter_.Admit(kind, SteadyNow());
  if (!left_out) return std::nullopt;
  return Fields{{"left_out", *left_out > 0 ? absl::StrCat(*left_out) : ""}};
}

void Log::TakeLibrariesLines() const {
  log_of_libraries = this;
  gpr_set_log_function([](gpr_log_func_args* line) {
    WriteLibrarysLine("grpc", line->severity == GPR_LOG_SEVERITY_ERROR, line->message);
  });
  google::protobuf::SetLogHandler([](google::protobuf::LogLevel level, const char* /*file*/,
                                     int /*line*/, const std::string& message) {
    WriteLibrarysLine("protobuf", level > google::protobuf::LOGLEVEL_INFO, message);
  });
}

void Log::Flush() const {
  logger_->flush();  // This leaves the queue only after the last line has been written.
  absl::Time progressed = SteadyNow();
  for (size_t left = writer_->queue_size(); left > 0 && SteadyNow() - progressed < kLongestStall;) {
    absl::SleepFor(absl::Milliseconds(1));
    if (const size_t before = std::exchange(left, writer_->queue_size()); left < before) {
      progressed = SteadyNow();
    }
  }
}

}  // namespace attnd
