#include "tests/support/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <set>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "gtest/gtest.h"

namespace attnd::test {
namespace {

namespace fs = std::filesystem;

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

}  // namespace

TempFolder::TempFolder() {
  std::string name = fs::temp_directory_path() / "attnd-test-XXXXXX";
  EXPECT_NE(mkdtemp(name.data()), nullptr);
  path_ = name;
}

TempFolder::~TempFolder() { fs::remove_all(path_); }

std::string ProgramPath(const std::string& program) {
  return fs::read_symlink("/proc/self/exe").parent_path() / program;
}

Process::Process(const std::string& program, std::vector<std::string> arguments,
                 std::vector<std::string> variables) {
  arguments.insert(arguments.begin(), ProgramPath(program));
  variables.push_back("XDG_STATE_HOME=" + folder_ / "state");
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!std::string(*variable).starts_with("ATTND_")) variables.emplace_back(*variable);
  }
  // The first value of a name counts, which a shell would not see to.
  std::set<std::string> names;
  std::erase_if(variables, [&names](const std::string& variable) {
    return !names.insert(variable.substr(0, variable.find('='))).second;
  });

  std::array<int, 2> ends{};
  EXPECT_EQ(pipe2(ends.data(), O_CLOEXEC), 0);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, (folder_ / "err").c_str(),
                                   O_WRONLY | O_CREAT, 0600);
  // Whoever runs the tests may have had some signals ignored, as nohup does.
  sigset_t all;
  sigfillset(&all);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF);
  if (posix_spawn(&pid_, arguments[0].c_str(), &actions, &attributes, Pointers(arguments).data(),
                  Pointers(variables).data()) != 0) {
    ADD_FAILURE() << "Cannot run " << arguments[0];
    pid_ = 0;
  }
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  close(ends[1]);
  out_ = fdopen(ends[0], "r");
}

Process::~Process() {
  Signal(SIGKILL);
  Finish();
  std::fclose(out_);
}

std::string Process::ReadLine() {
  std::string line;
  for (int c = 0; (c = std::fgetc(out_)) != EOF && c != '\n';) line += static_cast<char>(c);
  return line;
}

std::string Process::Errors() const {
  return (std::ostringstream() << std::ifstream(folder_ / "err").rdbuf()).str();
}

void Process::Signal(int signal) const {
  if (pid_ > 0) kill(pid_, signal);
}

void Process::Freeze() const {
  Signal(SIGSTOP);
  siginfo_t stopped{};
  waitid(P_PID, pid_, &stopped, WSTOPPED | WEXITED | WNOWAIT);
}

Outcome Process::Finish() {
  Outcome outcome{.status = -1};
  if (pid_ <= 0) return outcome;
  for (int c = 0; (c = std::fgetc(out_)) != EOF;) outcome.out += static_cast<char>(c);
  int status = 0;
  waitpid(std::exchange(pid_, 0), &status, 0);
  outcome.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  outcome.err = Errors();
  return outcome;
}

}  // namespace attnd::test
