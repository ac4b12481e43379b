// Sessions give what a stateless call over their tokens gives.

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <string>
#include <thread>
#include <vector>

#include "common/error_info.h"
#include "common/text.h"
#include "gtest/gtest.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

class SessionsTest : public DeviceFixture {
 protected:
  testing::AssertionResult Matches(const absl::StatusOr<AttentionResult>& got,
                                   const v1::Operator& op, const HostTensor& queries,
                                   const Tokens& history) const {
    if (!got.ok()) return testing::AssertionFailure() << got.status();
    const AttentionResult want = Oracle(op, queries, history);
    const testing::AssertionResult out = IsClose(*got->out, *want.out, queries.dtype);
    return out ? IsClose(*got->lse, *want.lse, queries.dtype) : out;
  }

  // Takes random steps in two sessions, beside a model that only remembers their tokens.
  void Wander(const std::string& json, const Geometry& geometry, int64_t granule, int64_t sinks);
};

ATTND_ON_EVERY_DEVICE(SessionsTest);

struct Model {
  Session session;
  Tokens history;
  int64_t previous_start = 0;
};

void SessionsTest::Wander(const std::string& json, const Geometry& geometry, int64_t granule,
                          int64_t sinks) {
  SCOPED_TRACE(json + " in " + DTypeName(geometry.dtype));
  const v1::Operator op = Op(json);
  std::vector<Model> models;
  for (int i = 0; i < 2; ++i) {
    ASSERT_OK_AND_ASSIGN(Session session, client_->CreateSession({LayerOf(op, geometry)}));
    models.push_back({std::move(session), Random(0, geometry)});
  }
  const std::vector<int64_t> lengths = granule == 1
                                           ? std::vector<int64_t>{0, 1, 1, 2, 31, 63, 64, 65, 130}
                                           : std::vector<int64_t>{0, granule, granule, 2 * granule};
  for (int turn = 0; turn < 60; ++turn) {
    auto& [session, history, previous_start] = models[random_() % models.size()];
    const Tokens tokens = Random(lengths[random_() % lengths.size()], geometry);
    const bool replaces = random_() % 3 == 0;
    const int64_t position = replaces ? previous_start : history.count();
    SCOPED_TRACE(testing::Message() << "turn " << turn << ": " << tokens.count() << " tokens at "
                                    << position << " of " << history.count());
    if (tokens.count() > 0 || position != history.count()) previous_start = position;
    history = history.Slice(0, position).Then(tokens);

    StepInputs inputs = InputsOf(tokens);
    const Tokens new_sinks = Random(sinks, geometry);
    if (sinks > 0 && history.count() >= sinks && random_() % 4 == 0) {
      inputs.sink_k = new_sinks.k.view();
      history.k = JoinTokens(new_sinks.k, SliceTokens(history.k, sinks, history.count() - sinks));
    }
    const bool in_two_halves = random_() % 4 == 0;
    if (in_two_halves) inputs = {.k = inputs.k, .v = inputs.v, .sink_k = inputs.sink_k};
    auto result = replaces ? session.Replace(0, inputs) : session.Append(0, inputs);
    if (in_two_halves) {
      ASSERT_OK(result);
      EXPECT_FALSE(result->out.has_value());
      result = session.Append(0, {.q = tokens.q.view(), .return_lse = true});
    }
    ASSERT_TRUE(Matches(result, op, tokens.q, history));

    ASSERT_OK_AND_ASSIGN(const v1::Session state, client_->GetSession(session.id()));
    ASSERT_EQ(state.layers(0).length(), history.count());
    ASSERT_EQ(state.layers(0).previous_start(), previous_start);
  }
  models.clear();
  EXPECT_EQ(UsedBytes(), 0);
}

TEST_P(SessionsTest, RandomDenseStepsMatchTheModel) {
  for (const Geometry& geometry : {kSmall, kTuned}) {
    Wander(R"({"dense": {"causal": true}})", geometry, 1, 0);
    Wander(R"({"dense": {"causal": true, "window": 70, "sink_tokens": 3}})", geometry, 1, 3);
    Wander(R"({"dense": {"causal": true, "window": 1}})", geometry, 1, 0);
    Wander(R"({"dense": {"window": 100, "sink_tokens": 65}, "scale": 0.1})", geometry, 1, 65);
  }
}

TEST_P(SessionsTest, RandomHierarchicalStepsMatchTheModel) {
  const std::string frames = R"({"hierarchical": {"keep_ratio": 0.4, "keep_frames": 3, )";
  for (const Geometry& geometry : {kSmall, kTuned}) {
    Wander(frames + R"("frame_tokens": 64, "sink_frames": 1, "near_frames": 1}})", geometry, 64, 0);
    Wander(frames + R"("frame_tokens": 128, "window": 640, "sink_tokens": 128}})", geometry, 128,
           128);
  }
}

TEST_P(SessionsTest, OneRequestPacksSeveralSessionsAndAnEmptyOneAmongThem) {
  const v1::Operator op = Op(R"({"dense": {"causal": true, "window": 50, "sink_tokens": 2}})");
  std::vector<Model> models;
  std::vector<SessionStep> parts;
  for (int i = 0; i < 3; ++i) {
    ASSERT_OK_AND_ASSIGN(Session session,
                         client_->CreateSession({LayerOf(op, kSmall), LayerOf(op, kTuned)}));
    models.push_back({std::move(session), Random(100 + i, kTuned)});
    ASSERT_OK(models[i].session.Append(1, InputsOf(models[i].history)));
  }
  const Tokens packed = Random(75, kTuned);
  const Tokens sinks = Random(3 * 2, kTuned);
  StepInputs inputs = InputsOf(packed);
  inputs.sink_k = {kTuned.dtype, {3, 2, kTuned.kv_heads, kTuned.key_dim}, sinks.k.view().bytes};
  parts = {{&models[0].session, 5}, {&models[1].session, 0}, {&models[2].session, 70}};
  ASSERT_OK_AND_ASSIGN(const AttentionResult result, client_->OpenStream().Step(1, parts, inputs));

  int64_t first = 0;
  for (int i = 0; i < 3; first += parts[i++].tokens) {
    const Tokens own = packed.Slice(first, parts[i].tokens);
    Tokens history = models[i].history.Then(own);
    history.k = JoinTokens(sinks.Slice(2 * i, 2).k, SliceTokens(history.k, 2, history.count() - 2));
    EXPECT_TRUE(IsClose(SliceTokens(*result.out, first, own.count()),
                        *Oracle(op, own.q, history).out, kTuned.dtype));
    const HostTensor query = Random(1, kTuned).q;
    EXPECT_TRUE(Matches(models[i].session.Append(1, {.q = query.view(), .return_lse = true}), op,
                        query, history));
  }
}

TEST_P(SessionsTest, AnOverrideLastsForOneStep) {
  const v1::Operator own = Op(R"({"hierarchical": {"keep_ratio": 0.9, "frame_tokens": 64}})");
  const v1::Operator other = Op(R"({"hierarchical": {"keep_ratio": 0.2, "frame_tokens": 64}})");
  ASSERT_OK_AND_ASSIGN(Session session, client_->CreateSession({LayerOf(own, kTuned)}));
  const Tokens history = Random(640, kTuned);
  const Tokens last = history.Slice(576, 64);
  ASSERT_OK(session.Append(0, InputsOf(history.Slice(0, 576))));
  StepInputs overridden = InputsOf(last);
  overridden.op = other;
  EXPECT_TRUE(Matches(session.Append(0, overridden), other, last.q, history));
  EXPECT_TRUE(Matches(session.Replace(0, InputsOf(last)), own, last.q, history));
}

TEST_P(SessionsTest, NanThatAnotherSessionLeftInAPageReachesNoResult) {
  const v1::Operator op = Op(R"({"dense": {}})");
  for (const Geometry& geometry : {kSmall, kTuned}) {
    Tokens nan = Random(256, geometry);
    for (HostTensor* tensor : {&nan.k, &nan.v}) std::ranges::fill(tensor->bytes, '\xFF');
    ASSERT_OK_AND_ASSIGN(Session session, client_->CreateSession({LayerOf(op, geometry)}));
    ASSERT_OK(session.Append(0, InputsOf(nan)));
    ASSERT_OK_AND_ASSIGN(session, client_->CreateSession({LayerOf(op, geometry)}));

    const Tokens tokens = Random(70, geometry);
    EXPECT_TRUE(Matches(session.Append(0, InputsOf(tokens)), op, tokens.q, tokens));
    ASSERT_OK(session.Replace(0, InputsOf(nan)));
    const Tokens one = tokens.Slice(0, 1);
    EXPECT_TRUE(Matches(session.Replace(0, InputsOf(one)), op, one.q, one));
  }
}

TEST_P(SessionsTest, AFullPoolRefusesCleanlyAndAWindowRollsPastIt) {
  const int64_t page_bytes = PageBytes({}, kSmall);
  options_.engine.pool_bytes = 4 * page_bytes;
  ASSERT_NO_FATAL_FAILURE(Start(GetParam()));
  const v1::Operator all = Op(R"({"dense": {"causal": true}})");
  const Tokens tokens = Random(1000);

  ASSERT_OK_AND_ASSIGN(Session session, client_->CreateSession({LayerOf(all, kSmall)}));
  ASSERT_OK(session.Append(0, InputsOf(tokens.Slice(0, 192))));
  const absl::Status full = session.Append(0, InputsOf(tokens.Slice(192, 65))).status();
  EXPECT_ERROR(full, kResourceExhausted, "The pool is full");
  ErrorInfo info = GetErrorInfo(full);
  EXPECT_EQ(info.reason, "POOL_FULL");
  EXPECT_EQ(info.metadata["needed_bytes"], std::to_string(2 * page_bytes));
  EXPECT_EQ(info.metadata["free_bytes"], std::to_string(page_bytes));
  const Tokens fits = tokens.Slice(192, 64);
  EXPECT_TRUE(Matches(session.Append(0, InputsOf(fits)), all, fits.q, tokens.Slice(0, 256)));

  const v1::Operator window = Op(R"({"dense": {"causal": true, "window": 100}})");
  ASSERT_OK_AND_ASSIGN(session, client_->CreateSession({LayerOf(window, kSmall)}));
  for (int64_t end = 50; end <= 1000; end += 50) {
    const Tokens step = tokens.Slice(end - 50, 50);
    ASSERT_TRUE(Matches(session.Append(0, InputsOf(step)), window, step.q, tokens.Slice(0, end)));
  }
}

TEST_P(SessionsTest, ConcurrentClientsGetTheBitsThatEachGetsAlone) {
  constexpr int kClients = 12;
  const v1::LayerSpec layer = LayerOf(Op(R"({"dense": {"causal": true}})"), kTuned);
  const auto generate = [&](const Tokens& tokens, std::string& bits) {
    ASSERT_OK_AND_ASSIGN(const Client client, Client::Connect(address()));
    ASSERT_OK_AND_ASSIGN(Session session, client.CreateSession({layer, layer}));
    for (int64_t at = 0, count = tokens.count() - 20; at < tokens.count(); at += count, count = 1) {
      for (int32_t index = 0; index < 2; ++index) {
        ASSERT_OK_AND_ASSIGN(const AttentionResult result,
                             session.Append(index, InputsOf(tokens.Slice(at, count))));
        bits += result.out->bytes + result.lse->bytes;
      }
    }
  };
  std::vector<Tokens> inputs;
  std::vector<std::string> alone(kClients);
  std::vector<std::string> together(kClients);
  for (int i = 0; i < kClients; ++i) {
    inputs.push_back(Random(21 + 4 * i * i, kTuned));
    generate(inputs[i], alone[i]);
  }
  {
    std::vector<std::jthread> clients;
    clients.reserve(kClients);
    for (int i = 0; i < kClients; ++i)
      clients.emplace_back([&, i] { generate(inputs[i], together[i]); });
  }
  for (int i = 0; i < kClients; ++i) EXPECT_TRUE(together[i] == alone[i]) << "client " << i;
}

TEST_P(SessionsTest, DeleteExpiryAndStepsRacingFreeASessionExactlyOnce) {
  const v1::LayerSpec layer = LayerOf(Op(R"({"dense": {}})"), kSmall);
  const Tokens tokens = Random(70);
  for (int round = 0; round < 30; ++round) {
    const int64_t expired = server_->engine().sessions().Usage().expired_sessions;
    ASSERT_OK_AND_ASSIGN(Session session, client_->CreateSession({layer}, absl::Seconds(1)));
    ASSERT_OK(session.Append(0, InputsOf(tokens)));
    std::atomic<int> deletes = 0;
    const auto remove = [&, id = session.id()] { deletes += client_->DeleteSessions({id}).ok(); };
    {
      const std::jthread stepper([&] {
        absl::Status status;
        while (status.ok()) status = session.Replace(0, InputsOf(tokens)).status();
        EXPECT_ERROR(status, kNotFound, session.id());
      });
      const std::jthread first(remove);
      const std::jthread second(remove);
      clock_.Advance(absl::Seconds(1));
    }
    EXPECT_EQ(deletes + server_->engine().sessions().Usage().expired_sessions - expired, 1);
    ASSERT_EQ(UsedBytes(), 0);
  }
}

TEST_P(SessionsTest, CallsTooBigForASlotOrAnOrdinaryReplyWork) {
  const v1::Operator op = Op(R"({"dense": {"causal": true, "window": 4}})");
  const Tokens tokens = Random(9000, kTuned);
  ASSERT_OK_AND_ASSIGN(Session session, client_->CreateSession({LayerOf(op, kTuned)}));
  const absl::StatusOr<AttentionResult> result = session.Append(0, InputsOf(tokens));
  ASSERT_TRUE(Matches(result, op, tokens.q, tokens));
  EXPECT_GT(result->out->bytes.size(), 4 * kMiB);
  // A small call gives the last queries the same.
  const Tokens end = tokens.Slice(8990, 10);
  EXPECT_TRUE(IsClose(SliceTokens(*result->out, 8995, 5), *Oracle(op, end.Slice(5, 5).q, end).out,
                      kTuned.dtype));
}

TEST_P(SessionsTest, ZeroSizesGiveEmptyOrZeroResults) {
  const v1::Operator op = Op(R"({"dense": {}})");
  Tokens none = Random(0);
  EXPECT_EQ(Oracle(op, none.q, Random(5)).out->shape, (Shape{1, 0, 4, 12}));

  const HostTensor queries = Random(3).q;
  const std::string zeros(3 * kSmall.out_bytes(), '\0');
  EXPECT_EQ(Oracle(op, queries, none).out->bytes, zeros);
  ASSERT_OK_AND_ASSIGN(Session session, client_->CreateSession({LayerOf(op, kSmall)}));
  EXPECT_TRUE(
      Matches(session.Append(0, {.q = queries.view(), .return_lse = true}), op, queries, none));

  for (HostTensor* tensor : {&none.q, &none.k, &none.v}) tensor->shape = {0, 7, 2, 8};
  EXPECT_EQ(Oracle(op, none.q, none).lse->shape, (Shape{0, 7, 2}));
}

TEST_P(SessionsTest, ABlockMapReachesTheDevice) {
  const Tokens tokens = Random(128, kTuned);
  HostTensor map{DType::kBool, {kTuned.query_heads, 2, 2}};
  for (int head = 0; head < kTuned.query_heads; ++head) map.bytes += std::string("\0\1\0\1", 4);
  ASSERT_OK_AND_ASSIGN(const AttentionResult result,
                       client_->Forward(Op(R"({"block_sparse": {}})"), {.q = tokens.q.view(),
                                                                        .k = tokens.k.view(),
                                                                        .v = tokens.v.view(),
                                                                        .block_map = map.view()}));
  EXPECT_FALSE(result.lse.has_value());
  EXPECT_TRUE(IsClose(*result.out,
                      *Oracle(Op(R"({"dense": {}})"), tokens.q, tokens.Slice(64, 64)).out,
                      kTuned.dtype));
}

}  // namespace
}  // namespace attnd::test
