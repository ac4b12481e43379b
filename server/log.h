// The server's log, on standard error. A thread of its own writes it, so a reader that has stalled
// holds up neither a call nor the saving of sessions.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_LOG_H_
#define ATTND_SERVER_LOG_H_

#include <memory>

#include "absl/strings/string_view.h"

namespace spdlog {
class logger;
namespace details {
class thread_pool;
}  // namespace details
}  // namespace spdlog

namespace attnd {

class Log {
 public:
  Log();

  void Info(absl::string_view line) const;
  void Warn(absl::string_view line) const;
  void Error(absl::string_view line) const;
  // Returns once every line is written, or the reader has taken none for a second.
  void Flush() const;

 private:
  const std::shared_ptr<spdlog::details::thread_pool> writer_;
  const std::shared_ptr<spdlog::logger> logger_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_LOG_H_
