#include "server/flags.h"

#include <cstdint>
#include <cstdlib>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "common/text.h"
#include "common/version.h"
#include "kernels/backend.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/transport.h"
#include "server/daemon.h"
#include "server/default_state_dir.h"

namespace attnd {
namespace {

absl::StatusOr<absl::Duration> ParseDuration(const std::string& text) {
  absl::Duration duration;
  if (absl::ParseDuration(text, &duration) && duration > absl::ZeroDuration() &&
      duration <= absl::Hours(24 * 365 * 100)) {
    return duration;
  }
  return Refuse(Quoted(text), " is not a duration. Write it like 30s, 10m or 1.5h, above zero.");
}

absl::StatusOr<int> ParseCount(const std::string& text) {
  if (int count = 0; absl::SimpleAtoi(text, &count) && count >= 1 && count <= 1'000'000'000) {
    return count;
  }
  return Refuse(Quoted(text), " is not a whole number from 1 to 1000000000.");
}

absl::StatusOr<double> ParseWork(const std::string& text) {
  if (double work = 0; absl::SimpleAtod(text, &work) && work >= 1 && work <= 1e30) return work;
  return Refuse(Quoted(text), " is not a number from 1 to 1e30.");
}

absl::StatusOr<LogLevel> ParseLogLevel(const std::string& text) {
  if (text == "debug") return LogLevel::kDebug;
  if (text == "info") return LogLevel::kInfo;
  if (text == "warning") return LogLevel::kWarning;
  if (text == "error") return LogLevel::kError;
  return Refuse(Quoted(text), " is not debug, info, warning or error.");
}

absl::StatusOr<bool> ParseIsJson(const std::string& text) {
  if (text == "text" || text == "json") return text == "json";
  return Refuse(Quoted(text), " is not text or json.");
}

// An unset shell variable gives an empty one, which must not pass for leaving the flag out.
absl::StatusOr<std::string> ParseFileName(const std::string& text) {
  if (!text.empty()) return text;
  return Refuse("it is empty. Is a shell variable unset?");
}

// Adds a flag whose text `parse` turns into `target`. It isn't a CLI11 validator, since newer
// releases silently ignore an environment variable that fails one.
template <typename Target, typename Parse>
CLI::Option* AddParsed(CLI::App& app, const std::string& name, Target& target, Parse parse,
                       const std::string& help, absl::Status& error) {
  const auto read = [name, parse, &target, &error](const std::string& text) {
    if (const auto value = parse(text); value.ok()) {
      target = *value;
    } else {
      error.Update(Refuse(name, ": ", value.status().message()));
    }
  };
  return app.add_option_function<std::string>(name, read, help);
}

void DefineFlags(CLI::App& app, Flags& flags) {
  EngineOptions& engine = flags.server.engine;
  const auto size = [&](const std::string& name, auto& target, const std::string& help) {
    AddParsed(app, name, target, ParseBytes, help, flags.error)->type_name("SIZE");
  };
  const auto duration = [&](const std::string& name, auto& target, const std::string& help) {
    AddParsed(app, name, target, ParseDuration, help, flags.error)
        ->type_name("DURATION")
        ->default_str(absl::FormatDuration(target));
  };
  const auto count = [&](const std::string& name, auto& target, const std::string& help) {
    AddParsed(app, name, target, ParseCount, help, flags.error)
        ->type_name("COUNT")
        ->default_str(absl::StrCat(target));
  };

  app.option_defaults()->always_capture_default();
  app.add_option("--listen", flags.listen, "HOST:PORT or unix:PATH; may repeat")->delimiter(',');
  app.add_option("--metrics", flags.metrics, "HOST:PORT for Prometheus, or off");
  app.add_option("--local-socket", flags.local_socket,
                 "on or off: whether clients on this host may map buffers and step without gRPC");
  ServerSecurity& security = flags.server.security;
  app.add_option("--token-file", security.token_file,
                 "Bearer tokens, one on each line, with any names and quotas");
  app.add_option("--tls-cert", security.tls_cert, "The server's certificate chain, as PEM");
  app.add_option("--tls-key", security.tls_key, "Its private key");
  app.add_option("--tls-client-ca", security.tls_client_ca,
                 "Requires client certificates that this signed");
  app.add_flag("--allow-unauthenticated", security.allow_unauthenticated,
               "Let in anyone who can connect, and not only the server's own user and root");
  app.add_option("--device", flags.device, "auto, cuda, cuda:N or cpu");
  app.add_option("--replica", engine.sessions.replica,
                 "The name that begins session and buffer ids");
  size("--pool-bytes", engine.pool_bytes,
       "Memory for sessions, such as 8GiB [half a GPU's free memory, or a quarter of the host's]");
  size("--host-cache-bytes", engine.host_cache_bytes,
       "Host memory for what the pool can't hold, or 0 [up to a quarter of what is free]");
  size("--state-bytes", flags.server.state_bytes,
       "What sessions may take of the state folder, or 0 for no folder [half of the disk's room]");
  duration("--unclaimed-ttl", engine.sessions.unclaimed_ttl,
           "How long the state folder keeps a session whose client has gone silent");
  size("--prefix-bytes", engine.prefix_bytes,
       "What kept prefixes may take, or 0 to keep none [a quarter of the pool]");
  duration("--prefix-ttl", engine.sessions.prefix_ttl, "How long a kept prefix lasts unused");
  duration("--session-ttl", engine.sessions.default_ttl,
           "How long a session or buffer may stay idle");
  count("--max-sessions", engine.sessions.max_sessions, "Sessions open at once");
  size("--session-host-bytes", engine.session_host_bytes,
       "What sessions may keep outside the pool, such as client_state [4GiB, or less on a small "
       "host]");
  size("--device-buffer-bytes", engine.device_buffer_bytes,
       "The most that buffers may take of the GPU [a quarter of its free memory]");
  size("--host-buffer-bytes", engine.host_buffer_bytes,
       "The most that buffers may take of the host [a quarter of its free memory; on a CPU, an "
       "eighth]");
  count("--max-buffers", engine.max_buffers, "Buffers at once");
  count("--max-calls", flags.server.max_calls, "Calls and streams open at once");
  size("--max-call-bytes", engine.max_call_bytes,
       "One call's inputs and outputs [8GiB, or less on a small device or host]");
  size("--max-bytes-in-flight", engine.max_bytes_in_flight,
       "The same for all calls together [up to twice --max-call-bytes]");
  AddParsed(app, "--max-call-work", engine.max_call_work, ParseWork,
            "One call's multiply-adds [1e17 on a GPU, 1e14 on a CPU]", flags.error)
      ->type_name("NUMBER");
  size("--batch-bytes", engine.batch_bytes, "Staging for each of three long calls [64MiB]");
  size("--scratch-bytes", flags.scratch_bytes,
       "The kernels' working memory [1GiB, or less on a CPU with little]");
  const std::map<std::string, CodePath> code_paths = {
      {"auto", CodePath::kBest}, {"portable", CodePath::kPortable}, {"plain", CodePath::kPlain}};
  app.add_option_function<std::string>(
         "--code-path",
         [&flags, code_paths](const std::string& name) {
           flags.backend.code_path = code_paths.at(name);
         },
         "A GPU's kernels: the fastest, those for any GPU, or the fp32 ones [auto]")
      ->check(CLI::IsMember(code_paths));
  AddParsed(app, "--state-dir", flags.state_dir, ParseFileName,
            "A folder in which sessions are parked and saved, or off [one in ~/.local/state/attnd]",
            flags.error)
      ->type_name("FOLDER");
  AddParsed(app, "--shutdown-grace", flags.grace, ParseDuration,
            "The longest time from SIGTERM to exit [as long as saving takes, or else 5s]",
            flags.error)
      ->type_name("DURATION");
  AddParsed(app, "--log-level", flags.log.level, ParseLogLevel,
            "The least that is logged: debug, info, warning or error [info]", flags.error);
  AddParsed(app, "--log-format", flags.log.is_json, ParseIsJson, "text or json [text]",
            flags.error);

  for (CLI::Option* option : app.get_options()) {
    if (option == app.get_help_ptr()) continue;
    option->envname(absl::StrCat("ATTND_", absl::AsciiStrToUpper(absl::StrReplaceAll(
                                               option->get_lnames()[0], {{"-", "_"}}))));
  }
  app.set_version_flag("--version", absl::StrCat("attnd ", Version()));
}

// An unset shell variable gives an empty value, which must never turn security off. CLI11 would
// skip an empty variable, and would read `--flag=` as the flag alone.
absl::Status CheckSecurityIsNotEmpty(const CLI::App& app, absl::Span<char* const> arguments) {
  for (const std::string name :
       {"--token-file", "--tls-cert", "--tls-key", "--tls-client-ca", "--allow-unauthenticated"}) {
    const CLI::Option& option = *app.get_option(name);
    const char* variable = std::getenv(option.get_envname().c_str());
    const bool in_variable = option.empty() && variable != nullptr && *variable == '\0';
    if (in_variable || absl::c_linear_search(option.results(), "") ||
        absl::c_linear_search(arguments, name + "=")) {
      return Refuse(in_variable ? option.get_envname() : name,
                    " is empty. Is a shell variable unset? Give it a value, or leave it out.");
    }
  }
  return absl::OkStatus();
}

absl::Status Finish(Flags& flags) {
  ATTND_RETURN_IF_ERROR(flags.error);
  if (flags.listen.empty()) return Refuse("--listen names no address.");
  for (const std::string& text : flags.listen) {
    ATTND_ASSIGN_OR_RETURN(flags.server.listen.emplace_back(), Address::Parse(text));
  }
  if (flags.server.state_bytes == 0) flags.state_dir = "off";
  if (!flags.state_dir) {
    ATTND_ASSIGN_OR_RETURN(
        flags.server.state_dir,
        DefaultStateDir(flags.server.engine.sessions.replica, flags.server.listen.front()));
    flags.server.state_dir_is_default = true;
  } else if (*flags.state_dir != "off") {
    flags.server.state_dir = *flags.state_dir;
  }
  if (flags.local_socket != "on" && flags.local_socket != "off") {
    return Refuse("--local-socket is ", Quoted(flags.local_socket), ", but must be on or off.");
  }
  flags.server.local_socket = flags.local_socket == "on";
  if (flags.metrics == "off") return absl::OkStatus();
  const absl::StatusOr<Address> metrics = Address::Parse(flags.metrics);
  if (!metrics.ok() || metrics->is_unix()) {
    return Refuse("--metrics is ", Quoted(flags.metrics), ", but must be HOST:PORT or off.");
  }
  flags.server.metrics = *metrics;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Flags> ParseEngineFlags(const std::vector<std::string>& arguments) {
  Flags flags;
  CLI::App app;
  DefineFlags(app, flags);
  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::ParseError& error) {
    return Refuse(error.what());
  }
  ATTND_RETURN_IF_ERROR(flags.error);
  if (flags.server.state_bytes == 0) flags.state_dir = "off";
  return flags;
}

absl::StatusOr<std::unique_ptr<Backend>> OpenDevice(const Flags& flags) {
  BackendOptions options = flags.backend;
  options.scratch_bytes = flags.scratch_bytes.value_or(options.scratch_bytes);
  ATTND_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, OpenBackend(flags.device, options));
  if (flags.scratch_bytes || backend->info().is_gpu) return backend;
  // Only now is it known that `auto` means the CPU.
  ATTND_ASSIGN_OR_RETURN(const int64_t free_bytes, backend->FreeBytes());
  options.scratch_bytes = CpuScratchBytes(options.scratch_bytes, free_bytes);
  return OpenBackend("cpu", options);
}

int RunProgram(int argc, char** argv) {
  Flags flags;
  CLI::App app("Computes attention over gRPC, and keeps its clients' keys and values.", "attnd");
  DefineFlags(app, flags);
  CLI11_PARSE(app, argc, argv);
  absl::Status status = CheckSecurityIsNotEmpty(app, {argv, static_cast<size_t>(argc)});
  status.Update(Finish(flags));
  if (!status.ok()) return app.exit(CLI::ValidationError(std::string(status.message())));
  // Debian builds Abseil with this debugging aid on, and it puts every lock through a global one.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  RunDaemon([&flags] { return OpenDevice(flags); }, flags.server,
            flags.grace.value_or(flags.server.state_dir.empty() ? absl::Seconds(5)
                                                                : absl::InfiniteDuration()),
            flags.log);
}

}  // namespace attnd
