// The attnd program, small enough to start at once.

#ifndef ATTND_TESTS_SUPPORT_DAEMON_H_
#define ATTND_TESTS_SUPPORT_DAEMON_H_

#include <string>
#include <vector>

#include "absl/strings/strip.h"
#include "gtest/gtest.h"
#include "server/peer_user.h"
#include "tests/support/process.h"

namespace attnd::test {

// The variables for it. A test's own flags and variables come first, and so override these.
inline std::vector<std::string> Small(std::vector<std::string> variables = {}) {
  variables.insert(variables.end(), {"ATTND_LISTEN=127.0.0.1:0", "ATTND_METRICS=off",
                                     "ATTND_DEVICE=cpu", "ATTND_POOL_BYTES=8MiB",
                                     "ATTND_MAX_CALL_BYTES=8MiB", "ATTND_SCRATCH_BYTES=8MiB"});
  if (!CheckKernelNamesPeers().ok()) variables.emplace_back("ATTND_ALLOW_UNAUTHENTICATED=1");
  return variables;
}

// The rest of the next line that it prints.
inline std::string ReadAfter(Process& process, const std::string& prefix) {
  const std::string line = process.ReadLine();
  EXPECT_TRUE(line.starts_with(prefix)) << line << process.Errors();
  return std::string(absl::StripPrefix(line, prefix));
}

// Arguments for /bin/sh, which runs `setup`, such as a ulimit, and then becomes attnd.
inline std::vector<std::string> AfterShell(const std::string& setup) {
  return {"-c", setup + "; exec \"$0\"", ProgramPath("attnd")};
}

}  // namespace attnd::test

#endif  // ATTND_TESTS_SUPPORT_DAEMON_H_
