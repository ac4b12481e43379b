// Every state folder that a release has written opens whole.
//
// Each fixture is a folder, `state`, and an export of each of its four sessions, which are forks.
// state-v1 has whole snapshots, state-v1-forks has page files in pieces, and state-v2 a catalogue.

#include <sys/stat.h>

#include <chrono>
#include <filesystem>
#include <map>
#include <string>

#include "common/file.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/server/state_folder.h"

namespace attnd::test {
namespace {

class MigrationTest : public StateFolderFixture {
 protected:
  // What the four sessions take when they share all that they did.
  static constexpr int64_t kSharedBytes = 15'360;

  void CopyFixture(const std::string& name) {
    const std::filesystem::path fixture = std::filesystem::path(ATTND_FIXTURES) / name;
    std::filesystem::copy(fixture / "state", state_,
                          std::filesystem::copy_options::overwrite_existing |
                              std::filesystem::copy_options::recursive);
    for (const auto& file : std::filesystem::directory_iterator(fixture / "exports")) {
      exports_[file.path().filename()] = ReadFile(file.path()).value();
    }
  }

  // Later releases add to a header, and so to the checksum.
  static std::string TensorsIn(const std::string& snapshot) {
    const size_t start = snapshot.find_first_not_of(' ', snapshot.find("]}}") + 3);
    return snapshot.substr(start, snapshot.size() - start - 16);
  }

  void ExpectWhole() {
    EXPECT_EQ(Usage().sessions, 4);
    EXPECT_EQ(Usage().state_used_bytes, kSharedBytes);
    for (const auto& [id, want] : exports_) {
      EXPECT_TRUE(TensorsIn(Export(*client_, id)) == TensorsIn(want));
      const v1::Session got = client_->GetSession(id).value();
      const v1::Session imported = client_->GetSession(Import(*client_, want)->id()).value();
      EXPECT_EQ(got.ttl().seconds(), imported.ttl().seconds());
      for (int i = 0; i < 3; ++i) {
        EXPECT_EQ(got.layers(i).length(), imported.layers(i).length());
        EXPECT_EQ(got.layers(i).previous_start(), imported.layers(i).previous_start());
        EXPECT_FALSE(got.layers(i).recovered());
      }
    }
  }

  std::map<std::string, std::string> exports_;
};

TEST_F(MigrationTest, EachFormatOpensWholeEvenInAPoolThatItOutgrows) {
  options_.engine.pool_bytes = kSharedBytes * 2 / 3;
  for (const char* name : {"state-v1", "state-v1-forks", "state-v2"}) {
    SCOPED_TRACE(name);
    server_ = nullptr;
    std::filesystem::remove_all(state_);
    exports_.clear();
    CopyFixture(name);
    for (int start = 0; start < 2; ++start) {
      ASSERT_NO_FATAL_FAILURE(Start("lazy"));
      ExpectWhole();
    }
    server_ = nullptr;
    EXPECT_THAT(Files(),
                testing::UnorderedElementsAre("catalogue.db", "00000000.chunk", "reserve"));
    EXPECT_THAT(TakeLosses(), testing::IsEmpty());
  }
}

TEST_F(MigrationTest, OneThatACrashCutShortIsFinished) {
  // The crash comes before the commit, and then after it.
  for (int start = 0; start < 2; ++start) {
    server_ = nullptr;
    CopyFixture("state-v1-forks");
    for (const auto& [id, want] : exports_) {
      std::filesystem::rename(state_ / (id + ".session"), state_ / (id + ".session.migrating"));
    }
    ASSERT_NO_FATAL_FAILURE(Start("cpu"));
    ExpectWhole();
  }
  EXPECT_THAT(Files(), testing::Not(testing::Contains(testing::HasSubstr(".session"))));
  EXPECT_THAT(TakeLosses(), testing::IsEmpty());
}

TEST_F(MigrationTest, AFileThatCameLaterReplacesItsSessionsCheckpoint) {
  Start("cpu");
  const std::string id = CreateDense(200).Release();
  Session later = CreateDense(207);
  const std::string want = Export(*client_, later.id());
  ASSERT_OK(later.Close());
  server_ = nullptr;
  ASSERT_OK(WriteFile(state_ / (id + ".session"), {want}));
  for (int start = 0; start < 2; ++start) {
    Start("cpu");
    EXPECT_TRUE(Export(*client_, id) == want);
  }
  EXPECT_THAT(TakeLosses(), testing::ElementsAre(testing::HasSubstr("replaces the checkpoint")));
}

TEST_F(MigrationTest, NoSessionAgesDuringOne) {
  CopyFixture("state-v1");
  const std::filesystem::path last = state_ / ("test." + std::string(32, 'a') + ".session");
  ASSERT_OK(WriteFile(last, {"damaged"}));
  std::filesystem::last_write_time(last,
                                   std::filesystem::last_write_time(last) - std::chrono::hours(1));
  options_.report_loss = [this](const absl::Status&) { clock_.Advance(absl::Hours(24 * 365)); };
  Start("cpu");
  EXPECT_EQ(Usage().sessions, 4);
  EXPECT_EQ(Usage().unclaimed_sessions, 0);
  clock_.Advance(absl::Hours(24 * 365));
  EXPECT_EQ(Usage().sessions, 0);
}

TEST_F(MigrationTest, NothingIsAddedToAPageThatWasCommittedEarly) {
  Start("cpu");
  const Session session = CreateDense(10);
  const DetachedSession first = server_->engine().Freeze(session.id(), {}).value();
  const std::vector<LayerInfo> layers = LayersOf(*first);
  const PageId page = first->layers[0].pages()[0];
  LoadedPages loaded;
  loaded.Add("save", {10}, *first);
  EXPECT_EQ(loaded.Find("save", {11}, layers).shared[0], page);
  loaded.Seal();
  loaded.Add("save", {9}, *first);
  EXPECT_EQ(loaded.Find("save", {10}, layers).shared[0], page);
  EXPECT_EQ(loaded.Find("save", {11}, layers).shared[0], std::nullopt);
}

TEST_F(MigrationTest, ADeleteRemovesASessionThatWasLeftInTheFolder) {
  CopyFixture("state-v1");
  options_.state_dir_is_default = true;
  options_.engine.sessions.max_sessions = 1;
  Start("cpu");
  for (const auto& [id, want] : exports_) EXPECT_OK(server_->engine().sessions().Delete({id}));
  options_.engine.sessions.max_sessions = 4;
  Start("cpu");
  EXPECT_EQ(Usage().sessions, 0);
}

TEST_F(MigrationTest, WhatDoesNotFitStopsTheStartOrWaitsInTheDefaultFolder) {
  CopyFixture("state-v1-forks");
  options_.engine.sessions.max_sessions = 1;
  const std::vector<std::string> before = Files();
  EXPECT_ERROR(Server::Start(OpenBackend("cpu", {.scratch_bytes = kMiB}).value(), options_),
               kFailedPrecondition, "--max-sessions");
  EXPECT_THAT(Files(), testing::UnorderedElementsAreArray(before));
  options_.state_dir_is_default = true;
  Start("cpu");
  EXPECT_THAT(TakeLosses(),
              testing::AllOf(testing::SizeIs(3), testing::Each(testing::HasSubstr("is kept"))));
  options_.engine.sessions.max_sessions = 4;
  Start("cpu");
  for (const auto& [id, want] : exports_) {
    EXPECT_TRUE(TensorsIn(Export(*client_, id)) == TensorsIn(want));
  }
}

TEST_F(MigrationTest, ADamagedFileOrADraftCostsOnlyItsSession) {
  CopyFixture("state-v1-forks");
  const std::string cut = exports_.begin()->first + ".session";
  const std::string pipe = "test." + std::string(32, 'b') + ".session";
  const std::string unfinished = "test." + std::string(32, 'a');
  std::filesystem::resize_file(state_ / cut, 2000);
  ASSERT_EQ(mkfifo((state_ / pipe).c_str(), S_IRWXU), 0);
  for (const std::string& name :
       {unfinished + ".session.partial-12", std::string("my.partial-1")}) {
    ASSERT_OK(WriteFile(state_ / name, {"bytes"}));
  }
  Start("cpu");
  EXPECT_EQ(Usage().sessions, 3);
  EXPECT_THAT(Files(), testing::IsSupersetOf(
                           {cut + ".damaged", pipe + ".damaged", std::string("my.partial-1")}));
  EXPECT_THAT(TakeLosses(),
              testing::UnorderedElementsAre(testing::HasSubstr(unfinished + " is lost"),
                                            testing::HasSubstr("cut short"),
                                            testing::HasSubstr("not a regular file")));
}

TEST_F(MigrationTest, ADamagedPageFileCostsThoseWhoHoldThePage) {
  CopyFixture("state-v1-forks");
  for (const std::string& name : Files()) {
    if (name.ends_with(".piece-1")) std::filesystem::resize_file(state_ / name, 2383);
  }
  Start("cpu");
  const std::vector<std::string> losses = TakeLosses();
  EXPECT_THAT(losses, testing::Each(testing::HasSubstr("shares is damaged")));
  EXPECT_EQ(Usage().sessions + std::ssize(losses), 4);
  EXPECT_THAT(Usage().sessions, testing::AllOf(testing::Gt(0), testing::Lt(4)));
}

}  // namespace
}  // namespace attnd::test
