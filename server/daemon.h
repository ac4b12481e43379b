// The life of the server's process: start, announce, wait for a signal or a fault, and stop.

#ifndef ATTND_SERVER_DAEMON_H_
#define ATTND_SERVER_DAEMON_H_

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kernels/backend.h"
#include "server/server.h"

namespace attnd {

using BackendOpener = std::function<absl::StatusOr<std::unique_ptr<Backend>>()>;

// Serves until a signal that would end the process, or until the device fails, and ends the process
// within `grace` of that. The exit status is 0 unless the start or the device failed, or a session
// could not be saved.
//
// It must be called before any other thread starts, since threads inherit the mask of signals.
[[noreturn]] void RunDaemon(const BackendOpener& open_backend, ServerOptions options,
                            absl::Duration grace, const LogOptions& log_options = {});

}  // namespace attnd

#endif  // ATTND_SERVER_DAEMON_H_
