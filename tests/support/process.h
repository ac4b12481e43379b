// The programs that were built beside the test, run as a user would run them.

#ifndef ATTND_TESTS_SUPPORT_PROCESS_H_
#define ATTND_TESTS_SUPPORT_PROCESS_H_

#include <sys/types.h>

#include <cstdio>
#include <filesystem>
#include <string>
#include <vector>

namespace attnd::test {

// A new folder, removed with all in it on destruction.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  ~TempFolder();

  const std::filesystem::path& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

struct Outcome {
  int status = 0;  // 128 plus the signal, if one ended the program.
  std::string out;
  std::string err;
};

// Where a program that was built beside the test is. An absolute path stays as it is.
std::string ProgramPath(const std::string& program);

// Killed on destruction, if it still runs.
class Process {
 public:
  // The environment is `variables`, as NAME=VALUE, and the test's own less ATTND_*. Unless they say
  // otherwise, the default state folder is a temporary one.
  Process(const std::string& program, std::vector<std::string> arguments,
          std::vector<std::string> variables = {});
  Process(const Process&) = delete;
  ~Process();

  // The next line of standard output, without its end. Empty if there is none.
  std::string ReadLine();
  // What it has written to standard error so far.
  std::string Errors() const;
  pid_t pid() const { return pid_; }
  void Signal(int signal) const;
  // Returns once SIGSTOP has stopped all its threads.
  void Freeze() const;
  // Waits for the end. `out` has what ReadLine didn't take.
  Outcome Finish();

 private:
  TempFolder folder_;
  pid_t pid_ = 0;
  std::FILE* out_ = nullptr;
};

}  // namespace attnd::test

#endif  // ATTND_TESTS_SUPPORT_PROCESS_H_
