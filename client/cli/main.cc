// attnctl: reads the command line, and runs one command.

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/status/statusor.h"
#include "client/cli/inspect.h"
#include "client/cli/run.h"
#include "client/cpp/client.h"
#include "common/version.h"
#include "kernels/status_macros.h"

namespace attnd::cli {
namespace {

volatile std::sig_atomic_t interrupted = 0;

// The first signal asks the run to stop, and the second stops it.
void CatchInterrupts() {
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) { interrupted = 1; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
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

    run_ = app.add_subcommand("run", "Compute an operator over the tensors of a file");
    AddAddress(*run_);
    run_->add_option("--op", options_.op, R"(The operator, such as {"dense": {"causal": true}})")
        ->required();
    run_->add_option("--input", options_.input,
                     "A safetensors file with q, k and v, and d_out for gradients")
        ->required();
    run_->add_option("--output", options_.output, "The safetensors file to write")->required();
    run_->add_option_function<std::string>(
        "--chunks", [this](const std::string& chunks) { options_.chunks = chunks; },
        "N,N,...: stream each batch row through a session, in steps of these lengths");

    info_ = AddInspection(app, "info", "Describe the server");
    CLI::App* sessions = AddInspection(app, "sessions", "List, show or delete sessions");
    sessions->require_subcommand(0, 1);
    AddInspection(*sessions, "list", "List the sessions (the default)");
    show_ = AddInspection(*sessions, "show", "Describe a session and its layers");
    show_->add_option("id", ids_, "The session")->required()->expected(1);
    delete_ = sessions->add_subcommand("delete", "Delete all these sessions, or none");
    AddAddress(*delete_);
    delete_->add_option("ids", ids_, "The sessions")->required();
  }

  // Returns what to print.
  absl::StatusOr<std::string> Execute() {
    if (run_->parsed()) {
      if (options_.chunks) CatchInterrupts();
      options_.interrupted = [] { return interrupted != 0; };
      ATTND_RETURN_IF_ERROR(Run(options_));
      return "";
    }
    ATTND_ASSIGN_OR_RETURN(const Client client, Client::Connect(options_.address));
    if (delete_->parsed()) {
      ATTND_RETURN_IF_ERROR(client.DeleteSessions(ids_));
      return "";
    }
    const Format format = json_ ? Format::kJson : Format::kText;
    if (info_->parsed()) return DescribeServer(client, format);
    if (show_->parsed()) return DescribeSession(client, ids_.front(), format);
    return DescribeSessions(client, format);
  }

 private:
  void AddAddress(CLI::App& command) {
    command.add_option("--address", options_.address,
                       "HOST:PORT or unix:PATH [ATTND_ADDRESS, or 127.0.0.1:8471]");
  }

  CLI::App* AddInspection(CLI::App& parent, const std::string& name, const std::string& help) {
    CLI::App* command = parent.add_subcommand(name, help);
    AddAddress(*command);
    command->add_flag("--json", json_, "Print the server's message as JSON");
    return command;
  }

  RunOptions options_;
  std::vector<std::string> ids_;
  bool json_ = false;
  CLI::App* run_;
  CLI::App* info_;
  CLI::App* show_;
  CLI::App* delete_;
};

}  // namespace
}  // namespace attnd::cli

int main(int argc, char** argv) {
  CLI::App app("The command-line client of attnd.", "attnctl");
  attnd::cli::CommandLine command(app);
  CLI11_PARSE(app, argc, argv);
  const absl::StatusOr<std::string> text = command.Execute();
  if (!text.ok()) {
    std::cerr << "attnctl: " << text.status().message() << "\n";
    return EXIT_FAILURE;
  }
  return std::cout << *text << std::flush ? EXIT_SUCCESS : EXIT_FAILURE;
}
