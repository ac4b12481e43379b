#include "server/log.h"

#include <cstddef>
#include <string>
#include <utility>

#include "absl/time/clock.h"
#include "server/state/clock.h"
#include "spdlog/async.h"
#include "spdlog/sinks/stdout_sinks.h"

namespace attnd {
namespace {

// Room for a line about each session, at the default --max-sessions. Beyond it the oldest go.
constexpr size_t kMostUnwrittenLines = 16'384;
constexpr absl::Duration kLongestStall = absl::Seconds(1);

}  // namespace

Log::Log()
    : writer_(std::make_shared<spdlog::details::thread_pool>(kMostUnwrittenLines, 1)),
      logger_(std::make_shared<spdlog::async_logger>(
          "attnd", std::make_shared<spdlog::sinks::stderr_sink_mt>(), writer_,
          spdlog::async_overflow_policy::overrun_oldest)) {
  logger_->set_pattern("%Y-%m-%dT%H:%M:%S.%e%z %l: %v");
}

void Log::Info(absl::string_view line) const { logger_->info(std::string(line)); }
void Log::Warn(absl::string_view line) const { logger_->warn(std::string(line)); }
void Log::Error(absl::string_view line) const { logger_->error(std::string(line)); }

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
