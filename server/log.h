// The server's log, on standard error. A thread of its own writes it, so a reader that has stalled
// holds up neither a call nor the saving of sessions. Each entry is one line, whatever its text.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_LOG_H_
#define ATTND_SERVER_LOG_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace spdlog {
class logger;
namespace details {
class thread_pool;
}  // namespace details
}  // namespace spdlog

namespace attnd {

enum class LogLevel : uint8_t { kDebug, kInfo, kWarning, kError };

struct LogOptions {
  LogLevel level = LogLevel::kInfo;  // The least that is written.
  bool is_json = false;
};

// Bounds the lines that clients can cause: a few of each kind in a period, so that one flood hides
// no other, and a number in all. Thread safety: none.
class LogLimiter {
 public:
  static constexpr absl::Duration kPeriod = absl::Seconds(10);
  static constexpr int kLinesOfAKind = 5;
  static constexpr int kLinesInAll = 200;

  // Nothing if the line must be left out. Otherwise, how many of its kind were since the last.
  // Clients must not be able to make up kinds, since each is remembered.
  std::optional<int64_t> Admit(const std::string& kind, absl::Time now);

 private:
  struct Counts {
    int written = 0;  // In this period.
    int64_t left_out = 0;
  };

  absl::Time period_end_ = absl::InfinitePast();
  int written_ = 0;
  std::map<std::string, Counts> kinds_;
};

class Log {
 public:
  // Names and values that follow the message. One whose value is empty is left out.
  using Fields = std::vector<std::pair<const char*, std::string>>;

  explicit Log(const LogOptions& options = {});

  void Write(LogLevel level, absl::string_view message, const Fields& fields = {}) const;
  void Info(absl::string_view message) const { Write(LogLevel::kInfo, message); }
  void Warn(absl::string_view message) const { Write(LogLevel::kWarning, message); }
  void Error(absl::string_view message) const { Write(LogLevel::kError, message); }
  // For a line that clients can cause: nothing if it is to be left out, by its level or by a
  // LogLimiter, and otherwise the first of its fields.
  std::optional<Fields> Admit(LogLevel level, const std::string& kind) const;
  // Returns once every line is written, or the reader has taken none for a second.
  void Flush() const;

  // From now on the lines of gRPC and Protobuf come here too. The log must then never end.
  void TakeLibrariesLines() const;

 private:
  const LogOptions options_;
  const std::shared_ptr<spdlog::details::thread_pool> writer_;
  const std::shared_ptr<spdlog::logger> logger_;
  mutable absl::Mutex mutex_;
  mutable LogLimiter limiter_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd

#endif  // ATTND_SERVER_LOG_H_
