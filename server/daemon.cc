#include "server/daemon.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <iostream>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/synchronization/notification.h"
#include "common/error_info.h"
#include "common/text.h"
#include "common/version.h"
#include "kernels/status_macros.h"
#include "server/log.h"

namespace attnd {
namespace {

// The share of the grace period that open calls get. The rest is for cancelling them.
constexpr double kPatienceShare = 0.8;
// Once the sessions are saved, the client of a call that is still open need only try again.
constexpr absl::Duration kGraceAfterSaving = absl::Milliseconds(1250);

// Otherwise the next files to be opened would take their numbers, and get the log.
void OpenClosedStandardFiles() {
  for (const int file : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(file, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

// Every signal that would end the process. From now on they stay pending until they are waited for,
// in every thread. A real fault, such as a bad address, still ends the process at once.
sigset_t BlockStopSignals() {
  // The write that raises one of these fails, which is enough.
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_IGN);
  sigset_t signals;
  sigfillset(&signals);
  for (const int harmless : {SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH}) {
    sigdelset(&signals, harmless);
  }
  // One that nohup has had ignored, or that a profiler handles, is left so.
  for (int signal = 1; signal < NSIG; ++signal) {
    struct sigaction action {};
    if (signal != SIGTERM && signal != SIGINT && sigaction(signal, nullptr, &action) == 0 &&
        action.sa_handler != SIG_DFL) {
      sigdelset(&signals, signal);
    }
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

void RaiseToHardLimit(int resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(resource, &limit);
}

// At the hard limit on processor time comes SIGKILL, and `ulimit -t` puts the soft one, which
// raises SIGXCPU, at the same point. This keeps the last quarter, or an hour, for saving.
void KeepProcessorTimeForSaving() {
  rlimit seconds{};
  if (getrlimit(RLIMIT_CPU, &seconds) != 0 || seconds.rlim_max == RLIM_INFINITY) return;
  const rlim_t kept = std::clamp<rlim_t>(seconds.rlim_max / 4, 1, 3600);
  if (seconds.rlim_max <= kept) return;
  seconds.rlim_cur = std::min(seconds.rlim_cur, seconds.rlim_max - kept);
  setrlimit(RLIMIT_CPU, &seconds);
}

absl::StatusOr<std::unique_ptr<Server>> Start(const BackendOpener& open_backend,
                                              const ServerOptions& options) {
  ATTND_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, open_backend());
  return Server::Start(std::move(backend), options);
}

// Scripts read the lines on standard output.
void Announce(Server& server, const ServerOptions& options, const Log& log) {
  Engine& engine = server.engine();
  log.Info(absl::StrFormat(
      "attnd %s on %s (%s, %s kernels): a pool of %s, a host cache of %s, calls of up to %s",
      Version(), engine.device().device, engine.device().name, engine.device().code_path,
      FormatBytes(engine.memory().pool_bytes), FormatBytes(engine.memory().host_cache_bytes),
      FormatBytes(engine.memory().max_call_bytes)));
  if (options.state_dir.empty()) {
    log.Info("There is no --state-dir, so sessions end when the server does");
  } else {
    const StoreUsage usage = engine.sessions().Usage();
    log.Info(absl::StrFormat("Restored %d sessions from %s, where they may take %s", usage.sessions,
                             options.state_dir, FormatBytes(usage.state_bytes)));
    if (usage.state_bytes < usage.pool_bytes) {
      log.Warn(
          "The state folder has less room than the pool, and the server takes no more than it can "
          "save. Give --state-dir a larger disk, or raise --state-bytes");
    }
  }
  const std::vector<SessionPtr> restored = engine.sessions().All();
  const auto is_revoked = [](const SessionPtr& one) { return one->ttl_if_revoked.has_value(); };
  if (const int64_t revoked = std::ranges::count_if(restored, is_revoked); revoked > 0) {
    const SessionOptions& limits = engine.sessions().options();
    log.Warn(absl::StrFormat(
        "%d sessions belong to no token in %s. Unless it is put back, they are unclaimed within "
        "%s, "
        "and then expire after %s, or when others need their room",
        revoked, options.security.token_file, absl::FormatDuration(limits.default_ttl),
        absl::FormatDuration(limits.unclaimed_ttl)));
  }
  for (const Address& address : server.addresses()) {
    log.Info(DescribeAccess(address, options.security));
  }
  log.Flush();
  for (const Address& address : server.addresses()) {
    std::cout << "attnd: listening on " << address.ToString() << "\n";
  }
  if (server.metrics_address()) {
    std::cout << "attnd: metrics on " << server.metrics_address()->ToString() << "\n";
  }
  std::cout << "attnd: ready\n" << std::flush;
}

// Whether a stop signal came within a moment.
bool PollSignals(const sigset_t& signals) {
  const timespec moment = absl::ToTimespec(absl::Milliseconds(5));
  return sigtimedwait(&signals, nullptr, &moment) > 0;
}

// Stops a server on a thread of its own, which exists from the start: by the time of the stop,
// calls may have taken all the threads that the system allows.
class Stopper {
 public:
  Stopper(Server& server, bool saves, absl::Duration grace, const Log& log,
          std::atomic<int>& exit_status)
      : server_(server),
        saves_(saves),
        grace_(grace),
        calls_grace_(saves ? std::min(grace, kGraceAfterSaving) : grace),
        log_(log),
        exit_status_(exit_status) {
    std::thread(&Stopper::SaveAndDrain, this).detach();
  }

  // Ends the process when the stop is done or the grace is over. No destructor runs: the system
  // frees everything sooner, and a kernel may never end.
  [[noreturn]] void StopAndExit(const sigset_t& signals) {
    const absl::Time end = SteadyNow() + grace_;
    asked_.Notify();
    // Supervisors and terminals send several signals, so a further one must not cost sessions.
    while (saves_ && !saved_ && SteadyNow() < end) {
      if (PollSignals(signals) && !saved_) log_.Warn("Still saving. Only SIGKILL cuts that short");
    }
    if (saves_ && !saved_) {
      exit_status_ = EXIT_FAILURE;
      server_.ReportUnsaved("--shutdown-grace ran out before it was saved.");
    }
    const absl::Time calls_end = std::min(end, SteadyNow() + calls_grace_);
    while (!drained_ && SteadyNow() < calls_end && !PollSignals(signals)) {
    }
    if (!drained_) log_.Warn("Exiting with calls unfinished");
    if (!saves_ || exit_status_ != EXIT_SUCCESS) {
      server_.ReportUnsaved(saves_ ? "The save failed." : "The server has no --state-dir.");
    }
    log_.Flush();
    std::_Exit(exit_status_);
  }

 private:
  void SaveAndDrain() {
    asked_.WaitForNotification();
    if (const absl::Status status = server_.Save(); !status.ok()) {
      log_.Error(status.message());
      exit_status_ = EXIT_FAILURE;
    }
    saved_ = true;
    server_.Drain(calls_grace_ * kPatienceShare);
    drained_ = true;
  }

  Server& server_;
  const bool saves_;
  const absl::Duration grace_;
  const absl::Duration calls_grace_;
  const Log& log_;
  std::atomic<int>& exit_status_;
  absl::Notification asked_;
  std::atomic<bool> saved_ = false;
  std::atomic<bool> drained_ = false;
};

}  // namespace

void RunDaemon(const BackendOpener& open_backend, ServerOptions options, absl::Duration grace,
               const LogOptions& log_options) {
  OpenClosedStandardFiles();
  const sigset_t signals = BlockStopSignals();
  // Each buffer and each connection holds a file open, and the usual soft limit is 1,024.
  RaiseToHardLimit(RLIMIT_NOFILE);
  const bool saves = !options.state_dir.empty();
  if (saves) {
    KeepProcessorTimeForSaving();
    RaiseToHardLimit(RLIMIT_FSIZE);
  }
  const Log log(log_options);
  log.TakeLibrariesLines();
  options.log = &log;

  std::atomic<int> exit_status = EXIT_SUCCESS;
  options.engine.hooks.on_fault = [&](const absl::Status& fault) {
    log.Error(fault.message());
    if (exit_status.exchange(EXIT_FAILURE) == EXIT_SUCCESS) kill(getpid(), SIGTERM);
  };
  options.engine.hooks.on_expiry = [&log](const Expiry& expiry) { log.Info(expiry.ToString()); };
  options.report_loss = [&log](const absl::Status& loss) {
    // A client can read a damaged page again and again.
    const bool may_repeat = GetErrorInfo(loss).reason == "SESSION_DAMAGED";
    const auto fields = may_repeat ? log.Admit(LogLevel::kError, "damage") : Log::Fields();
    if (fields) log.Write(LogLevel::kError, loss.message(), *fields);
  };
  const absl::StatusOr<std::unique_ptr<Server>> server = Start(open_backend, options);
  if (!server.ok()) {
    log.Error(server.status().message());
    log.Flush();
    std::_Exit(EXIT_FAILURE);
  }
  Stopper stopper(**server, saves, grace, log, exit_status);
  Announce(**server, options, log);

  int stop_signal = 0;
  sigwait(&signals, &stop_signal);
  log.Info(absl::StrFormat("Stopping on signal %d (%s), with %d sessions open", stop_signal,
                           strsignal(stop_signal),
                           (*server)->engine().sessions().Usage().sessions));
  stopper.StopAndExit(signals);
}

}  // namespace attnd
