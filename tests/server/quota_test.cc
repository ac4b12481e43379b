// Tokens' names and quotas, revoked tokens, and the bound on the log.

#include <string>
#include <vector>

#include "common/error_info.h"
#include "common/file.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/log.h"
#include "server/rpc/keyring.h"
#include "server/rpc/token_file.h"
#include "tests/server/state_folder.h"

namespace attnd::test {
namespace {

constexpr char kFirstSecret[] = "first-0123456789abcdef";
constexpr char kSecondSecret[] = "second-0123456789abcdef";

class QuotaTest : public StateFolderFixture {
 protected:
  QuotaTest() {
    options_.security.token_file = folder_ / "tokens";
    client_options_.security.token = kFirstSecret;
  }

  // The fixture's client has the first token, whose line ends with `settings`.
  void StartWith(const std::string& settings, const std::string& second = kSecondSecret) {
    const std::string text = absl::StrCat(kFirstSecret, " ", settings, "\n", second, "\n");
    ASSERT_OK(WriteFile(options_.security.token_file, {text}));
    Start("cpu");
  }

  Client Second() const {
    return Client::Connect(address(), {.security = {.token = kSecondSecret}}).value();
  }
  v1::Owner Own() const { return client_->GetServerInfo().value().owners(0); }
  bool Exists(const std::string& id) const { return server_->engine().sessions().Get(id).ok(); }
  // Room for so many pages, and for what a few sessions keep beside them.
  std::string BytesFor(int64_t pages) const {
    return absl::StrCat("bytes=", (pages + 1) * page_bytes_ - 1);
  }

  const std::vector<v1::LayerSpec> layers_ = {LayerOf(Op(R"({"dense": {}})"), kSmall)};
};

TEST_F(QuotaTest, BytesCountEachPageOnceAndNotWhatOnlyACheckpointKeeps) {
  StartWith(BytesFor(4));
  Session session = CreateDense(3 * kPageTokens + 1);
  Session fork = session.Fork().value();
  EXPECT_EQ(Own().bytes() / page_bytes_, 4);
  const absl::Status refused = fork.Append(0, InputsOf(Random(1))).status();
  EXPECT_ERROR(refused, kResourceExhausted, "bytes=");
  EXPECT_EQ(GetErrorInfo(refused).reason, "QUOTA_EXCEEDED");
  EXPECT_ERROR(Import(*client_, Export(*client_, fork.id())), kResourceExhausted, "bytes=");
  EXPECT_ERROR(fork.SetClientState(std::string(page_bytes_, 'x')), kResourceExhausted, "bytes=");
  EXPECT_OK(Import(Second(), Export(*client_, fork.id())));

  ASSERT_OK(session.Close());
  ASSERT_OK(fork.Sync());
  EXPECT_OK(fork.Replace(0, InputsOf(Random(4 * kPageTokens))));
  ASSERT_OK(fork.Truncate(kPageTokens));
  EXPECT_EQ(Own().bytes() / page_bytes_, 1);
  ASSERT_OK(fork.Close());
  WaitUntil([&] { return Own().bytes() == 0; });
}

TEST_F(QuotaTest, ALoweredQuotaCostsNoSessionAndLetsThemShrink) {
  StartWith("");
  Session session = CreateDense(4 * kPageTokens);
  const std::string fork = session.Fork().value().Release();
  const std::string lasting = client_->CreateSession(layers_, absl::Hours(9)).value().Release();
  const std::string id = session.Release();
  clock_.Advance(absl::Hours(2));
  const int64_t bytes = Own().bytes();

  StartWith("sessions=1 ttl=1h " + BytesFor(1));
  EXPECT_EQ(Own().bytes(), bytes);
  EXPECT_EQ(Own().sessions(), 3);
  clock_.Advance(absl::Minutes(9));
  session = client_->ResumeSession(id).value();
  EXPECT_OK(session.Truncate(10));
  EXPECT_TRUE(Exists(fork));
  clock_.Advance(absl::Minutes(2));
  EXPECT_FALSE(Exists(fork));
  EXPECT_OK(session.Append(0, InputsOf(Random(1))));
  clock_.Advance(absl::Hours(8));
  EXPECT_TRUE(Exists(lasting));
}

TEST_F(QuotaTest, OnlyATokensOwnUnclaimedSessionsGiveWayToItsQuota) {
  StartWith("sessions=2 " + BytesFor(2));
  const std::string theirs = Second().CreateSession(layers_).value().Release();
  clock_.Advance(absl::Minutes(1));
  const std::string empty = client_->CreateSession(layers_).value().Release();
  clock_.Advance(absl::Minutes(1));
  const std::string full = CreateDense(2 * kPageTokens).Release();
  EXPECT_ERROR(client_->CreateSession(layers_), kResourceExhausted, "sessions=");
  clock_.Advance(absl::Hours(1));

  Session session = client_->CreateSession(layers_).value();
  EXPECT_FALSE(Exists(empty));
  EXPECT_ERROR(Session::Fork({&session, &session}), kResourceExhausted, "sessions=");
  EXPECT_ERROR(session.Append(0, InputsOf(Random(3 * kPageTokens))), kResourceExhausted, "bytes=");
  EXPECT_TRUE(Exists(full));
  EXPECT_OK(session.Append(0, InputsOf(Random(1))));
  EXPECT_FALSE(Exists(full));
  EXPECT_TRUE(Exists(theirs));
  EXPECT_EQ(Own().sessions(), 1);
}

TEST_F(QuotaTest, NoneGivesWayToAStepThatThePoolCouldNotHold) {
  options_.engine.pool_bytes = 3 * page_bytes_;
  StartWith(BytesFor(5));
  const std::string id = CreateDense(2 * kPageTokens).Release();
  clock_.Advance(absl::Hours(1));
  Session session = client_->CreateSession(layers_).value();
  EXPECT_ERROR(session.Append(0, InputsOf(Random(4 * kPageTokens))), kResourceExhausted,
               "--pool-bytes");
  EXPECT_TRUE(Exists(id));
}

TEST_F(QuotaTest, ADamagedSnapshotTakesNoSessionsRoom) {
  StartWith(BytesFor(3));
  const std::string id = CreateDense(2 * kPageTokens).Release();
  const std::string whole = Export(*client_, id);
  clock_.Advance(absl::Hours(1));
  EXPECT_ERROR(Import(*client_, whole.substr(0, whole.size() - 1)), kInvalidArgument, "cut short");
  EXPECT_TRUE(Exists(id));
  EXPECT_OK(Import(*client_, whole));
  EXPECT_FALSE(Exists(id));
}

TEST_F(QuotaTest, TheLogShowsNoPartOfAToken) {
  const std::string secret = "0123456789abcdef.\"" + std::string(200, 'x');
  StartWith("", secret);
  const rpc::Keyring keyring = rpc::Keyring::Load(options_.security.token_file).value();
  EXPECT_EQ(keyring.WithoutSecrets("No session " + Quoted(secret)), "No session \"[secret]...\"");
  EXPECT_EQ(keyring.WithoutSecrets("Replica 0123456789abcdef."), "Replica [secret]");
  EXPECT_EQ(keyring.WithoutSecrets(absl::StrCat("id=", kFirstSecret, ";")), "id=[secret];");
  EXPECT_EQ(keyring.WithoutSecrets("0123456789abcde!"), "0123456789abcde!");
}

TEST_F(QuotaTest, ALongerTtlIsRefusedOrIfItIsInheritedCut) {
  StartWith("ttl=1h");
  EXPECT_ERROR(client_->CreateSession(layers_, absl::Hours(2)), kResourceExhausted, "quota is 1h");
  EXPECT_ERROR(client_->CreateBuffer(1, {.ttl = absl::Hours(2)}), kResourceExhausted, "is 1h");
  const Client second = Second();
  const Session theirs = second.CreateSession(layers_, absl::Hours(2)).value();
  const Session copy = Import(*client_, Export(second, theirs.id())).value();
  EXPECT_EQ(client_->GetSession(copy.id()).value().ttl().seconds(), 3600);
}

TEST_F(QuotaTest, ARevokedTokensSessionsWaitAWeekWhateverTheirTtl) {
  StartWith("role=admin");
  const std::string brief = Second().CreateSession(layers_, absl::Minutes(1)).value().Release();
  Session lasting = Second().CreateSession(layers_, absl::Hours(24 * 365)).value();
  ASSERT_OK(lasting.Append(0, InputsOf(Random(100))));
  const std::string want = Export(Second(), lasting.id());
  const std::string id = lasting.Release();

  StartWith("role=admin", "mistyped-0123456789abcdef");
  clock_.Advance(absl::Hours(24));
  EXPECT_TRUE(client_->GetSession(brief).value().revoked());
  StartWith("role=admin");
  EXPECT_TRUE(Export(Second(), id) == want);
  EXPECT_FALSE(client_->GetSession(brief).value().unclaimed());
  EXPECT_FALSE(client_->GetSession(brief).value().revoked());

  for (int start = 0; start < 2; ++start) {  // A restart doesn't begin the week again.
    StartWith("role=admin", "");
    EXPECT_EQ(client_->ListSessions().value().size(), 2);
    clock_.Advance(absl::Hours(24 * 4));
    EXPECT_EQ(Exists(id), start == 0);
  }
  WaitUntil([&] { return Usage().sessions + Usage().state_used_bytes == 0; });
}

TEST_F(QuotaTest, ABadLineIsNamedButNeverShown) {
  const std::string path = options_.security.token_file;
  const std::string first = absl::StrCat(kFirstSecret, " name=a");
  for (const auto& [line, complaint] : std::vector<std::pair<std::string, std::string>>{
           {" name=0123456789abcdef bytes=1GiB", "is not a token"},
           {"$ 0123456789abcdef", "unknown word, number 2"},
           {"$ bytes=8 GiB", "unknown word, number 3"},
           {"$ bytes=8G", "bytes= takes a size"},
           {"$ sessions=-1", "sessions= takes"},
           {"$ ttl=0s", "ttl= takes"},
           {"$ role=0123456789", "role= takes admin"},
           {"$ name=0123456789!", "name= takes"},
           {"$ ttl=1h ttl=2h", "ttl= twice"},
           {"$ name=a", "repeats a name"},
           {first + " sessions=1", "repeats a token"}}) {
    const std::string second = line[0] == '$' ? kSecondSecret + line.substr(1) : line;
    ASSERT_OK(WriteFile(path, {absl::StrCat(first, "\n", second)}));
    const absl::Status status = rpc::ReadTokenFile(path).status();
    EXPECT_ERROR(status, kInvalidArgument, complaint);
    EXPECT_ERROR(status, kInvalidArgument, "Line 2");
    EXPECT_THAT(std::string(status.message()), testing::Not(testing::HasSubstr("0123456789")));
  }
  ASSERT_OK(
      WriteFile(path, {absl::StrCat(first, "\tbytes=1KiB  # Hers\r\n", first, " bytes=1024")}));
  EXPECT_TRUE(rpc::ReadTokenFile(path).value().at(kFirstSecret) == (Owner{"a", {.bytes = kKiB}}));
}

TEST(LogLimiterTest, AFloodHidesNoOtherKindAndItsNextLineCountsIt) {
  LogLimiter limiter;
  const absl::Time start = absl::UnixEpoch();
  int written = 0;
  for (int n = 0; n < 1000; ++n) written += limiter.Admit("flood", start) ? 1 : 0;
  EXPECT_EQ(written, LogLimiter::kLinesOfAKind);
  for (int n = 0; n < 1000; ++n) written += limiter.Admit(std::to_string(n), start) ? 1 : 0;
  EXPECT_EQ(written, LogLimiter::kLinesInAll);
  EXPECT_EQ(limiter.Admit("flood", start + LogLimiter::kPeriod), 1000 - LogLimiter::kLinesOfAKind);
  EXPECT_EQ(limiter.Admit("flood", start + LogLimiter::kPeriod), 0);
}

}  // namespace
}  // namespace attnd::test
