// Sessions that move to another server go on with the same bits.

#include "server/rpc/snapshot.h"

#include <future>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "client/cli/safetensors.h"
#include "common/error_info.h"
#include "common/text.h"
#include "gtest/gtest.h"
#include "proto/wire/transport.h"
#include "tests/server/hybrid.h"
#include "tests/support/lazy_gpu.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

class SnapshotTest : public HybridFixture, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override { Start(GetParam()); }
};

ATTND_ON_EVERY_DEVICE(SnapshotTest);

TEST_P(SnapshotTest, AGenerationMovedToAnotherServerHasTheSameBits) {
  const std::string want = Uninterrupted();
  Session session = CreateHybrid(*client_);
  Generate(session, 0, 5);
  ASSERT_OK(session.SetClientState("conv"));
  const std::string snapshot = Export(*client_, session.Release());

  options_.engine.sessions.replica = "other";
  ASSERT_NO_FATAL_FAILURE(Start(GetParam()));
  ASSERT_OK_AND_ASSIGN(session, Import(*client_, snapshot));
  EXPECT_TRUE(Export(*client_, session.id()) == snapshot);
  EXPECT_TRUE(Generate(session, 5, 8) == want);
  EXPECT_EQ(client_->GetSession(session.id()).value().client_state(), "conv");

  Start("cpu");
  ASSERT_OK_AND_ASSIGN(session, Import(*client_, snapshot));
  const auto floats = [](const std::string& bits) {
    return HostTensor{DType::kBFloat16, {std::ssize(bits) / 2}, bits};
  };
  EXPECT_TRUE(IsNear(floats(Generate(session, 5, 8)), floats(want), DType::kBFloat16));
}

TEST_P(SnapshotTest, WhatOthersLeftInAPageIsNotExported) {
  const Geometry odd = {DType::kFloat32, 2, 2, 6, 5};
  ASSERT_OK_AND_ASSIGN(Session session,
                       client_->CreateSession({LayerOf(Op(R"({"dense": {}})"), odd)}));
  const Tokens tokens = Random(70, odd);
  ASSERT_OK(session.Append(0, InputsOf(tokens)));
  ASSERT_OK(session.Truncate(66));
  const std::string snapshot = Export(*client_, session.id());

  std::string keys(2 * 2 * 64 * 24, '\0');
  for (int token = 0; token < 66; ++token) {
    for (int head = 0; head < 2; ++head) {
      keys.replace(((token / 64 * 2 + head) * 64 + token % 64) * 24, 24, tokens.k.bytes,
                   (token * 2 + head) * 24, 24);
    }
  }
  EXPECT_NE(snapshot.find(keys), std::string::npos);
  EXPECT_EQ(snapshot.find(std::string(4, '\xFF')), std::string::npos) << "The pool starts as NaN.";
}

using SnapshotFileTest = HybridFixture;

// The fixture is `Generate(session, 0, 2)`, exported. It must open in every later release.
TEST_F(SnapshotFileTest, FormatVersionOneStillOpens) {
  Start("cpu");
  Session fresh = CreateHybrid(*client_);
  Generate(fresh, 0, 2);
  ASSERT_OK_AND_ASSIGN(const std::string file, ReadFile(ATTND_FIXTURES "/session-v1.safetensors"));
  ASSERT_OK_AND_ASSIGN(Session stored, Import(*client_, file));
  EXPECT_EQ(client_->GetSession(stored.id()).value().client_state(), "conv");
  const auto next = [](Session& session) {
    const std::string bits = Generate(session, 2, 4);
    return HostTensor{DType::kBFloat16, {std::ssize(bits) / 2}, bits};
  };
  EXPECT_TRUE(IsNear(next(stored), next(fresh), DType::kBFloat16));
}

TEST_F(SnapshotFileTest, ADamagedSnapshotIsRefusedAndLeavesNothing) {
  Start("cpu");
  Session session = CreateHybrid(*client_);
  Generate(session, 0, 2);
  const std::string good = Export(*client_, session.id());
  ASSERT_OK(session.Close());
  const auto with = [&good](const char* from, const char* to) {
    return absl::StrReplaceAll(good, {{from, to}});
  };
  const auto with_header = [](const std::string& json) {
    const uint64_t size = json.size();
    return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + json;
  };
  const std::string nested = std::string(50, '[') + std::string(50, ']');
  std::string flipped = good;
  flipped[good.size() / 2] ^= 1;
  for (const auto& [bytes, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "cut short"},
           {good.substr(0, 100), "cut short"},
           {good.substr(0, good.size() - 1), "cut short"},
           {good + "x", "after its end"},
           {flipped, "checksum"},
           {"not a snapshot at all", "doesn't begin as"},
           {with_header(R"({"a":)" + nested + "}"), "doesn't begin as"},
           {with_header(R"({'"':"]]\"]",a:)" + nested + "}"), "doesn't begin as"},
           {with_header(R"({"a":[)" + absl::StrJoin(std::vector(300'000, 0), ",") + "]}"),
            "doesn't begin as"},
           {cli::SafetensorsHeader({}), "not one that ExportSession wrote"},
           {with(R"("version":"1")", R"("version":"2")"), "newer server"},
           {with("sink_tokens", "sunk_tokens"), "doesn't know"},
           {with(R"(length\":\"150)", R"(length\":\"950)"), "not those of the session"},
           {with(R"(length\":\"150)", R"(length\":\"-15)"), "no layer has"},
           {with(R"(length\":\"256)", R"(length\":\"255)"), "whole frames"},
           {with(R"(length\":\"150)", R"(length\":\"151)"), "checksum"}}) {
    const absl::Status status = Import(*client_, bytes).status();
    EXPECT_ERROR(status, kInvalidArgument, cause);
    EXPECT_EQ(GetErrorInfo(status).reason, "BAD_SNAPSHOT");
    EXPECT_EQ(UsedBytes(), 0);
  }
  options_.engine.pool_bytes = 200 * kKiB;
  Start("cpu");
  EXPECT_ERROR(Import(*client_, good), kResourceExhausted, "The pool is full");
  EXPECT_EQ(UsedBytes(), 0);
}

TEST_F(SnapshotFileTest, TheLongestHeaderLoads) {
  Start("cpu");
  const Geometry tiny{
      .dtype = DType::kFloat16, .query_heads = 1, .kv_heads = 1, .key_dim = 1, .value_dim = 1};
  const v1::LayerSpec layer =
      LayerOf(Op(R"({"hierarchical": {"keep_ratio": 0.5, "frame_tokens": 64}})"), tiny);
  Session session = client_->CreateSession(std::vector(kMaxLayers, layer)).value();
  const Tokens frame = Random(64, tiny);
  for (int32_t i = 0; i < kMaxLayers; ++i) {
    ASSERT_OK(session.Append(i, {.k = frame.k.view(), .v = frame.v.view()}));
  }
  EXPECT_EQ(Import(*client_, Export(*client_, session.id())).value().length(kMaxLayers - 1), 64);
}

TEST_F(SnapshotFileTest, SnapshotsWaitForKernelsThatUseTheirPages) {
  auto owned = std::make_unique<LazyGpu>();
  LazyGpu& gpu = *owned;
  Start(std::move(owned));
  const v1::LayerSpec layer = LayerOf(Op(R"({"dense": {}})"), kSmall);
  const Tokens tokens = Random(64);
  Session session = client_->CreateSession({layer}).value();
  ASSERT_OK(session.Append(0, InputsOf(tokens)));
  const std::string want = Export(*client_, session.id());
  const int64_t one_page = UsedBytes();

  // An export of what a kernel is yet to write.
  session = client_->CreateSession({layer}).value();
  gpu.Hold();
  auto step = std::async(std::launch::async, [&] { return session.Append(0, InputsOf(tokens)); });
  WaitUntil([&] { return gpu.counts().launches.size() == 2; });
  auto exported =
      std::async(std::launch::async, [&, id = session.id()] { return Export(*client_, id); });
  exported.wait_for(std::chrono::milliseconds(50));
  gpu.Resume();
  EXPECT_TRUE(exported.get() == want);
  ASSERT_OK(step.get());

  // An import into a page that a deleted session's kernel is yet to write.
  const Tokens other = Random(64);
  gpu.Hold();
  step = std::async(std::launch::async, [&] { return session.Replace(0, InputsOf(other)); });
  WaitUntil([&] { return gpu.counts().launches.size() == 3; });
  ASSERT_OK(client_->DeleteSessions({session.id()}));
  auto imported = std::async(std::launch::async, [&] { return Import(*client_, want).value(); });
  WaitUntil([&] { return UsedBytes() == one_page; });
  imported.wait_for(std::chrono::milliseconds(50));
  gpu.Resume();
  ASSERT_OK(step.get());
  EXPECT_TRUE(Export(*client_, imported.get().id()) == want);
}

TEST_F(SnapshotFileTest, AStalledTransferGivesBackItsPages) {
  options_.engine.sessions.default_ttl = absl::Milliseconds(200);  // Sessions age by `clock_`.
  Start("cpu");
  Session session = client_->CreateSession({LayerOf(Op(R"({"dense": {}})"), kTuned)}).value();
  const Tokens tokens = Random(4096, kTuned);
  for (int mebibytes = 0; mebibytes < 30; mebibytes += 2) {
    ASSERT_OK(session.Append(0, {.k = tokens.k.view(), .v = tokens.v.view()}));
  }
  v1::ExportSessionRequest request;
  request.set_session_id(session.id());
  MessageStream unread(*raw_, wire::kExportSession);
  ASSERT_OK_AND_ASSIGN(const absl::Cord header, unread.Exchange(wire::Encode(request).value()));
  ASSERT_OK(session.Close());
  WaitUntil([&] { return UsedBytes() == 0; });

  // The two messages have the same field.
  MessageStream unfinished(*raw_, wire::kImportSession);
  EXPECT_ERROR(unfinished.Exchange(header), kUnavailable, "");
  WaitUntil([&] { return UsedBytes() == 0; });
}

}  // namespace
}  // namespace attnd::test
