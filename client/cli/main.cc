// attnctl: reads the command line, and runs one command.

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <map>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/cli/bench.h"
#include "client/cli/bench_report.h"
#include "client/cli/inspect.h"
#include "client/cli/run.h"
#include "client/cli/top.h"
#include "client/cpp/client.h"
#include "common/file.h"
#include "common/printable.h"
#include "common/version.h"
#include "kernels/status_macros.h"
#include "kernels/types/geometry.h"

namespace attnd::cli {
namespace {

const std::map<std::string, Residence> kResidences = {{"ordinary", Residence::kOrdinary},
                                                      {"host", Residence::kMappedHost},
                                                      {"gpu", Residence::kMappedGpu}};

std::atomic<bool> interrupted = false;

// What has been written of the output, until it is whole.
std::atomic<const char*> draft_path = nullptr;

void RemoveDraftAndEnd(int signal) {
  if (const char* path = draft_path) unlink(path);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

// A signal that ends the program then leaves the output as it was, with no draft beside it.
void RemoveDraftOnSignals(const std::string& output) {
  std::error_code unknown;  // Such a path can't be written either.
  static const std::string& path =
      *new std::string(DraftOf(std::filesystem::weakly_canonical(output, unknown)));
  draft_path = path.c_str();
  for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXCPU, SIGXFSZ}) {
    // One that nohup has had ignored is left so.
    if (std::signal(signal, RemoveDraftAndEnd) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
}

// The first signal asks the run to stop, and the second stops it.
void CatchInterrupts() {
  struct sigaction action {};
  action.sa_handler = [](int signal) {
    if (interrupted.exchange(true)) RemoveDraftAndEnd(signal);
  };
  action.sa_flags = SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
}

class CommandLine {
 public:
  explicit CommandLine(CLI::App& app) {
    app.set_version_flag("--version", "attnctl " + Version());
    app.require_subcommand(1);
    app.fallthrough();
    AddAddress(app);

    run_ = app.add_subcommand("run", "Compute an operator over the tensors of some files");
    AddAddress(*run_);
    run_->add_option("--op", options_.op, R"(The operator, such as {"dense": {"causal": true}})")
        ->required();
    run_->add_option("--input", options_.inputs,
                     "Files with q, k and v, and d_out for gradients: .safetensors, .npz or .npy. "
                     "NAME=FILE names a file's one tensor")
        ->required();
    run_->add_option("--output", options_.output, "The .safetensors, .npz or .npy file to write")
        ->required();
    run_->add_flag("--head-major", options_.head_major,
                   "Inputs and outputs are [batch, heads, tokens, dim], as in PyTorch's SDPA");
    run_->add_option_function<std::string>(
        "--chunks", [this](const std::string& chunks) { options_.chunks = chunks; },
        "N,N,...: stream each batch row through a session, in steps of these lengths");

    AddBench(app);
    info_ = AddInspection(app, "info", "Describe the server");
    top_ = AddInspection(app, "top", "Show the server's load, until interrupted");
    top_->add_option("--interval", top_options_.interval_seconds, "Seconds between reports [2]");
    top_->add_option("--count", top_options_.count, "Stop after this many")
        ->check(CLI::PositiveNumber);
    CLI::App* sessions =
        AddInspection(app, "sessions", "List, show, delete, export or import sessions");
    sessions->require_subcommand(0, 1);
    // `list` passes these on, and the other commands must not seem to take them.
    const std::array filters = {
        sessions
            ->add_option("--label", labels_,
                         "NAME=VALUE that listed sessions must have; may repeat")
            ->allow_extra_args(false),
        sessions->add_option("--limit", list_options_.limit, "List at most this many"),
        sessions->add_option("--after", list_options_.after, "List those after this id")};
    AddInspection(*sessions, "list", "List the sessions (the default)");
    show_ = AddInspection(*sessions, "show", "Describe a session and its layers");
    show_->add_option("id", ids_, "The session")->required()->expected(1);
    delete_ = sessions->add_subcommand("delete", "Delete all these sessions, or none");
    AddAddress(*delete_);
    delete_->add_option("ids", ids_, "The sessions")->required();
    export_ = sessions->add_subcommand("export", "Write a snapshot of a session to a file");
    AddAddress(*export_);
    export_->add_option("id", export_id_, "The session")->required();
    export_->add_option("file", file_, "The safetensors file to write")->required();
    import_ = sessions->add_subcommand("import", "Make a session of a snapshot, and print its id");
    AddAddress(*import_);
    import_->add_option("file", file_, "The snapshot")->required();
    for (CLI::App* command : {show_, delete_, export_, import_}) {
      for (CLI::Option* filter : filters) command->excludes(filter);
    }
  }

  // Returns what to print.
  absl::StatusOr<std::string> Execute() {
    if (run_->parsed()) {
      RemoveDraftOnSignals(options_.output);
      if (options_.chunks) CatchInterrupts();
      options_.interrupted = [] { return interrupted.load(); };
      options_.warn = [](const std::string& text) {
        std::cerr << "attnctl: warning: " << text << "\n";
      };
      ATTND_RETURN_IF_ERROR(Run(options_));
      return "";
    }
    const Format format = json_ ? Format::kJson : Format::kText;
    if (bench_->parsed()) return ExecuteBench(format);
    ATTND_ASSIGN_OR_RETURN(const Client client,
                           Client::Connect(options_.address, {.retry = absl::ZeroDuration()}));
    if (top_->parsed()) return ExecuteTop(client, format);
    if (delete_->parsed()) {
      ATTND_RETURN_IF_ERROR(client.DeleteSessions(ids_));
      return "";
    }
    if (export_->parsed()) {
      RemoveDraftOnSignals(file_);
      ATTND_RETURN_IF_ERROR(WriteFile(
          file_, [&](ByteSink sink) { return client.ExportSession(export_id_, sink); },
          Readers::kOwner));
      return "";
    }
    if (import_->parsed()) return Import(client);
    if (info_->parsed()) return DescribeServer(client, format);
    if (show_->parsed()) return DescribeSession(client, ids_.front(), format);
    ATTND_ASSIGN_OR_RETURN(list_options_.labels, ParseLabels(labels_));
    return DescribeSessions(client, list_options_, format);
  }

 private:
  void AddBench(CLI::App& app) {
    bench_ = AddInspection(app, "bench", "Time the steps of some clients");
    BenchOptions& options = bench_options_;
    const auto count = [this](const char* name, auto& target, int least, int most,
                              const char* help) {
      bench_->add_option(name, target, help)->check(CLI::Range(least, most));
    };
    bench_->add_option("load", options.load, "decode, prefill or video")->required();
    count("--concurrency", options.concurrency, 1, 4096, "Clients, each with a session [1]");
    bench_->add_option("--seconds", options.seconds, "How long to time them [5]");
    bench_->add_option("--warmup", options.warmup_seconds, "Untimed seconds before that [0.5]");
    bench_->add_option("--path", path_, "The fastest path to take, such as striped [ATTND_PATH]");
    bench_
        ->add_option("--tensors", residence_,
                     "Where they live: ordinary memory, or a buffer mapped on the host or the gpu")
        ->check(CLI::IsMember(kResidences));
    count("--cached", options.cached, 0, kMaxTokens, "Tokens before each step's [the load's]");
    count("--tokens", options.tokens, 1, kMaxTokens, "Tokens in a step [the load's]");
    count("--heads", options.heads, 1, kMaxHeads, "Heads of q [the load's]");
    count("--kv-heads", options.kv_heads, 1, kMaxHeads,
          "Heads of k and v [--heads, or the load's]");
    count("--dim", options.dim, 1, kMaxDim, "The dim of a head [128]");
    bench_->add_option("--op", options.op, "The layer's operator [dense, causal but for video]");
  }

  absl::StatusOr<std::string> ExecuteBench(Format format) {
    BenchOptions& options = bench_options_;
    options.address = options_.address;
    options.residence = kResidences.at(residence_);
    if (path_) {
      ATTND_ASSIGN_OR_RETURN(options.fastest, ParsePath(*path_));
    }
    CatchInterrupts();
    options.interrupted = [] { return interrupted.load(); };
    if (isatty(STDERR_FILENO) != 0) {
      options.show_progress = [](const std::string& line) { std::cerr << "\r\033[K" << line; };
    }
    const absl::StatusOr<BenchResult> result = Bench(options);
    options.show_progress("");
    ATTND_RETURN_IF_ERROR(result.status());
    return ReportBench(*result, format);
  }

  absl::StatusOr<std::string> ExecuteTop(const Client& client, Format format) {
    top_options_.format = format;
    const bool redraws = format == Format::kText && isatty(STDOUT_FILENO) != 0;
    ATTND_RETURN_IF_ERROR(Top(client, top_options_, [&](const std::string& report) {
      std::cout << (redraws ? "\033[H\033[J" : "") << report
                << (format == Format::kText && !redraws ? "\n" : "") << std::flush;
      return std::cout.good();
    }));
    return "";
  }

  absl::StatusOr<std::string> Import(const Client& client) const {
    std::string id;
    ATTND_RETURN_IF_ERROR(ReadFile(file_, [&](ByteSource source) {
      ATTND_ASSIGN_OR_RETURN(Session session, client.ImportSession(source));
      id = session.Release();
      return absl::OkStatus();
    }));
    return id + "\n";
  }

  void AddAddress(CLI::App& command) {
    command.add_option("--address", options_.address,
                       "HOST:PORT or unix:PATH [ATTND_ADDRESS, or 127.0.0.1:8471]");
  }

  CLI::App* AddInspection(CLI::App& parent, const std::string& name, const std::string& help) {
    CLI::App* command = parent.add_subcommand(name, help);
    AddAddress(*command);
    command->add_flag("--json", json_, "Print JSON");
    return command;
  }

  RunOptions options_;
  BenchOptions bench_options_;
  TopOptions top_options_;
  ListOptions list_options_;
  std::vector<std::string> labels_;
  std::optional<std::string> path_;
  std::string residence_ = "ordinary";
  std::vector<std::string> ids_;
  std::string export_id_;
  std::string file_;
  bool json_ = false;
  CLI::App* run_;
  CLI::App* bench_;
  CLI::App* info_;
  CLI::App* top_;
  CLI::App* show_;
  CLI::App* delete_;
  CLI::App* export_;
  CLI::App* import_;
};

}  // namespace
}  // namespace attnd::cli

int main(int argc, char** argv) {
  CLI::App app("The command-line client of attnd.", "attnctl");
  attnd::cli::CommandLine command(app);
  CLI11_PARSE(app, argc, argv);
  // Debian builds Abseil with this debugging aid on, and it puts every lock through a global one.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  const absl::StatusOr<std::string> text = command.Execute();
  if (!text.ok()) {
    std::cerr << "attnctl: " << attnd::Printable(text.status().message()) << "\n";
    return EXIT_FAILURE;
  }
  return std::cout << *text << std::flush ? EXIT_SUCCESS : EXIT_FAILURE;
}
