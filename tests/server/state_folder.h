// A server with a state folder, which a test can stop, crash and damage.

#ifndef ATTND_TESTS_SERVER_STATE_FOLDER_H_
#define ATTND_TESTS_SERVER_STATE_FOLDER_H_

#include <sys/resource.h>

#include <csignal>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "tests/server/hybrid.h"
#include "tests/support/process.h"

namespace attnd::test {

// Gives the call's status, while every write of this process beyond that offset of a file fails.
inline absl::Status WithWritesFailingAt(int64_t offset, absl::FunctionRef<absl::Status()> call) {
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  const rlimit low = {static_cast<rlim_t>(offset), before.rlim_max};
  setrlimit(RLIMIT_FSIZE, &low);
  absl::Status status = call();
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  return status;
}

class StateFolderFixture : public HybridFixture {
 protected:
  StateFolderFixture() {
    options_.listen = {{.path = folder_ / "attnd.sock"}};
    options_.state_dir = state_;
    options_.report_loss = [this](const absl::Status& loss) {
      const absl::MutexLock lock(&mutex_);
      losses_.emplace_back(loss.message());
    };
  }

  void TearDown() override { server_ = nullptr; }

  std::vector<std::string> Files() const {
    std::vector<std::string> names;
    for (const auto& file : std::filesystem::directory_iterator(state_)) {
      names.push_back(file.path().filename());
    }
    return names;
  }

  std::vector<std::string> TakeLosses() {
    const absl::MutexLock lock(&mutex_);
    return std::exchange(losses_, {});
  }

  // Ends the server, and leaves the folder as it was before. No checkpoint may be under way.
  void Crash() {
    const std::filesystem::path copy = folder_ / "copy";
    std::filesystem::create_directory(copy);
    std::error_code removed_meanwhile;
    for (const std::string& name : Files()) {
      std::filesystem::copy(state_ / name, copy, removed_meanwhile);
    }
    server_ = nullptr;
    std::filesystem::remove_all(state_);
    std::filesystem::rename(copy, state_);
  }

  StoreUsage Usage() const { return server_->engine().sessions().Usage(); }
  const TierTraffic& Traffic() const { return server_->engine().traffic(); }
  int64_t Checkpoints() const {
    return server_->engine().sessions().storage()->Usage().checkpoints;
  }

  Session CreateEmpty(const Geometry& geometry = kSmall) const {
    return client_->CreateSession({LayerOf(Op(R"({"dense": {}})"), geometry)}).value();
  }

  Session CreateDense(int64_t tokens) {
    Session session = CreateEmpty();
    EXPECT_OK(session.Append(0, InputsOf(Random(tokens))));
    return session;
  }

  const TempFolder folder_;
  const std::filesystem::path state_ = folder_ / "state";
  const int64_t page_bytes_ = PageBytes({}, kSmall);

 private:
  absl::Mutex mutex_;
  std::vector<std::string> losses_;
};

}  // namespace attnd::test

#endif  // ATTND_TESTS_SERVER_STATE_FOLDER_H_
