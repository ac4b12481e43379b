#include "server/daemon.h"

#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <iostream>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "common/text.h"
#include "common/version.h"
#include "kernels/status_macros.h"
#include "spdlog/sinks/stdout_sinks.h"
#include "spdlog/spdlog.h"

namespace attnd {
namespace {

// The share of the grace period that open calls get. The rest is for cancelling them.
constexpr double kPatienceShare = 0.8;
// An idle stream is open too. Where sessions are saved, its client need only try again.
constexpr absl::Duration kPatienceBeforeSaving = absl::Seconds(1);

// From now on these stay pending until they are waited for, in every thread.
sigset_t BlockStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

// Each buffer and each connection holds a file open, and the usual soft limit is 1,024.
void AllowManyFiles() {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

absl::StatusOr<std::unique_ptr<Server>> Start(const BackendOpener& open_backend,
                                              const ServerOptions& options) {
  ATTND_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, open_backend());
  return Server::Start(std::move(backend), options);
}

// Scripts read the lines on standard output.
void Announce(Server& server, spdlog::logger& log) {
  const Engine& engine = server.engine();
  log.info("attnd {} on {} ({}, {} kernels): a pool of {}, calls of up to {}", Version(),
           engine.device().device, engine.device().name, engine.device().code_path,
           FormatBytes(engine.memory().pool_bytes), FormatBytes(engine.memory().max_call_bytes));
  if (const int64_t restored = server.engine().sessions().Usage().sessions; restored > 0) {
    log.info("Restored {} sessions", restored);
  }
  for (const Address& address : server.addresses()) {
    std::cout << "attnd: listening on " << address.ToString() << "\n";
  }
  if (server.metrics_address()) {
    std::cout << "attnd: metrics on " << server.metrics_address()->ToString() << "\n";
  }
  std::cout << "attnd: ready\n" << std::flush;
}

// A SIGINT cuts the wait short. So does another SIGTERM, unless that would cost sessions:
// supervisors send several.
void WaitOutGrace(const sigset_t& signals, absl::Duration grace, bool saves) {
  for (const absl::Time end = SteadyNow() + grace; SteadyNow() < end;) {
    const timespec limit = absl::ToTimespec(std::max(end - SteadyNow(), absl::ZeroDuration()));
    const int signal = sigtimedwait(&signals, nullptr, &limit);
    if (signal == SIGINT || (signal == SIGTERM && !saves)) return;
  }
}

}  // namespace

void RunDaemon(const BackendOpener& open_backend, ServerOptions options, absl::Duration grace) {
  const sigset_t signals = BlockStopSignals();
  std::signal(SIGPIPE, SIG_IGN);  // Whoever read the announcement may have gone.
  AllowManyFiles();
  spdlog::logger log("attnd", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  log.set_pattern("%Y-%m-%dT%H:%M:%S.%e%z %l: %v");

  std::atomic<int> exit_status = EXIT_SUCCESS;
  options.engine.hooks.on_fault = [&](const absl::Status& fault) {
    log.critical("{}", std::string(fault.message()));
    if (exit_status.exchange(EXIT_FAILURE) == EXIT_SUCCESS) kill(getpid(), SIGTERM);
  };
  options.report_loss = [&log](const absl::Status& loss) {
    log.error("{}", std::string(loss.message()));
  };
  const bool saves = !options.state_dir.empty();
  const absl::StatusOr<std::unique_ptr<Server>> server = Start(open_backend, options);
  if (!server.ok()) {
    log.error("{}", std::string(server.status().message()));
    std::_Exit(EXIT_FAILURE);
  }
  Announce(**server, log);

  int stop_signal = 0;
  sigwait(&signals, &stop_signal);
  log.info("Stopping, with {} sessions open", (*server)->engine().sessions().Usage().sessions);
  // Whichever of the two threads is done first ends the process. Neither runs destructors: the
  // system frees everything sooner, and the metrics endpoint alone takes two seconds to close.
  const std::thread stopper([&] {
    const absl::Duration patience = grace * kPatienceShare;
    if (const absl::Status saved =
            (*server)->Stop(saves ? std::min(patience, kPatienceBeforeSaving) : patience);
        !saved.ok()) {
      log.error("{}", std::string(saved.message()));
      exit_status = EXIT_FAILURE;
    }
    std::_Exit(exit_status);
  });
  WaitOutGrace(signals, grace, saves);
  log.warn("Exiting with calls unfinished{}", saves ? ", or sessions unsaved" : "");
  std::_Exit(saves ? EXIT_FAILURE : exit_status.load());
}

}  // namespace attnd
