// The flags and variables of the program attnd, some of which an embedded engine takes too.

#ifndef ATTND_SERVER_FLAGS_H_
#define ATTND_SERVER_FLAGS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kernels/backend.h"
#include "proto/wire/transport.h"
#include "server/server.h"

namespace attnd {

struct Flags {
  std::vector<std::string> listen = {wire::kDefaultAddress};
  std::string metrics = "127.0.0.1:8472";
  std::string local_socket = "on";
  std::string device = "auto";
  std::optional<std::string> state_dir;
  std::optional<absl::Duration> grace;
  std::optional<int64_t> scratch_bytes;
  LogOptions log;
  BackendOptions backend;
  ServerOptions server;
  absl::Status error;  // The first that a flag's value had.
};

// Reads these and the variables, but makes nothing of the flags for the network.
absl::StatusOr<Flags> ParseEngineFlags(const std::vector<std::string>& arguments);
absl::StatusOr<std::unique_ptr<Backend>> OpenDevice(const Flags& flags);

// Runs the server that the command line describes. It returns an exit status only if it starts
// none.
int RunProgram(int argc, char** argv);

}  // namespace attnd

#endif  // ATTND_SERVER_FLAGS_H_
