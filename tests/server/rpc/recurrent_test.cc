// Recurrent layers of sessions give what a stateless call over their tokens gives.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "common/error_info.h"
#include "gtest/gtest.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

constexpr char kLinear[] = R"({"linear": {}})";
constexpr char kGatedLinear[] = R"({"gated_linear": {}, "scale": 0.3})";
constexpr char kDeltaRule[] = R"({"delta_rule": {"normalize_qk": true}})";

struct ScanLayer {
  v1::Operator op;
  ScanGeometry geometry;

  v1::LayerSpec spec() const { return LayerOf(op, geometry); }
};

std::vector<ScanLayer> EveryScanLayer() {
  std::vector<ScanLayer> layers;
  for (const ScanGeometry& geometry : {kSmallScan, kTunedScan}) {
    for (const char* json : {kLinear, kGatedLinear, kDeltaRule}) {
      layers.push_back({Op(json), geometry});
      if (json == kLinear) layers.back().geometry.gate = Gate::kNone;
    }
  }
  return layers;
}

StepInputs ScanStep(const Tokens& tokens, const std::optional<HostTensor>& state = std::nullopt) {
  const ForwardInputs in = tokens.Views();
  return {.q = in.q,
          .k = in.k,
          .v = in.v,
          .g = in.g,
          .beta = in.beta,
          .initial_state = ViewOf(state),
          .return_state = true};
}

std::string BitsOf(const absl::StatusOr<AttentionResult>& result) {
  return result.value().out->bytes + result->state->bytes;
}

class RecurrentTest : public DeviceFixture {
 protected:
  Tokens Draw(const ScanLayer& layer, int64_t count) {
    return Tokens::Random(layer.geometry, layer.op.has_delta_rule(), count, random_);
  }

  // Positive, since the normaliser of `linear` must be.
  HostTensor DrawState(const ScanLayer& layer, int64_t sequences = 1) {
    const ScanGeometry& g = layer.geometry;
    const int64_t columns = g.value_dim + (layer.op.has_linear() ? 1 : 0);
    return RandomTensor(DType::kFloat32, {sequences, g.value_heads, g.key_dim, columns}, random_, 0,
                        2);
  }

  Session Open(const ScanLayer& layer) { return client_->CreateSession({layer.spec()}).value(); }

  // Whether a step's results are those of the last tokens of one call over `history`.
  testing::AssertionResult Continues(const absl::StatusOr<AttentionResult>& got,
                                     const v1::Operator& op, const Tokens& history,
                                     const std::optional<HostTensor>& state = std::nullopt) const {
    if (!got.ok()) return testing::AssertionFailure() << got.status();
    ForwardInputs inputs = history.Views();
    inputs.initial_state = ViewOf(state);
    const AttentionResult want = client_->Forward(op, inputs, {.return_state = true}).value();
    const testing::AssertionResult states = IsNear(*got->state, *want.state, history.q.dtype);
    if (!states || !got->out) return states;
    const int64_t tokens = got->out->shape[1];
    return IsNear(*got->out, SliceTokens(*want.out, history.count() - tokens, tokens),
                  history.q.dtype);
  }
};

ATTND_ON_EVERY_DEVICE(RecurrentTest);

TEST_P(RecurrentTest, RandomStepsOfAHybridSessionMatchTheModel) {
  struct Remembered {
    Tokens history;
    std::optional<HostTensor> initial_state;
    int64_t previous_start = 0;
  };
  const std::vector<ScanLayer> layers = EveryScanLayer();
  const v1::Operator dense = Op(R"({"dense": {"causal": true, "window": 70}})");
  std::vector<v1::LayerSpec> specs;
  std::vector<Remembered> models;
  for (const ScanLayer& layer : layers) {
    specs.push_back(layer.spec());
    models.push_back({Draw(layer, 0)});
  }
  specs.push_back(LayerOf(dense, kSmall));
  const std::vector<int64_t> lengths = {0, 1, 1, 2, 31, 63, 64, 65, 130};

  for (int round = 0; round < 3; ++round) {
    ASSERT_OK_AND_ASSIGN(Session session, client_->CreateSession(specs));
    std::vector<Remembered> now = models;
    Tokens attended = Random(0);
    for (int turn = 0; turn < 60; ++turn) {
      const auto index = static_cast<int32_t>(random_() % layers.size());
      auto& [history, initial_state, previous_start] = now[index];
      const Tokens tokens = Draw(layers[index], lengths[random_() % lengths.size()]);
      const bool replaces = random_() % 3 == 0;
      const int64_t position = replaces ? previous_start : history.count();
      SCOPED_TRACE(testing::Message() << "layer " << index << ": " << tokens.count()
                                      << " tokens at " << position << " of " << history.count());
      if (tokens.count() > 0 || position != history.count()) previous_start = position;
      history = history.Slice(0, position).Then(tokens);

      StepInputs inputs = ScanStep(tokens);
      if (position == 0) {
        initial_state.reset();
        if (tokens.count() > 0 && random_() % 2 == 0) initial_state = DrawState(layers[index]);
        inputs.initial_state = ViewOf(initial_state);
      }
      if (random_() % 4 == 0) inputs.q.reset();
      const auto result = replaces ? session.Replace(index, inputs) : session.Append(index, inputs);
      ASSERT_TRUE(Continues(result, layers[index].op, history, initial_state));
      ASSERT_EQ(result->out.has_value(), inputs.q.has_value());
      ASSERT_OK_AND_ASSIGN(const v1::Session state, client_->GetSession(session.id()));
      ASSERT_EQ(state.layers(index).length(), history.count());
      ASSERT_EQ(state.layers(index).previous_start(), previous_start);
      ASSERT_EQ(state.pool_bytes(), UsedBytes());

      // The softmax layer's pages come and go among the slots.
      const Tokens more = Random(9);
      attended = attended.Then(more);
      ASSERT_OK_AND_ASSIGN(const AttentionResult softmax,
                           session.Append(std::ssize(layers), InputsOf(more)));
      ASSERT_TRUE(IsClose(*softmax.out, *Oracle(dense, more.q, attended).out, kSmall.dtype));
    }
  }
  EXPECT_EQ(UsedBytes(), 0);
}

TEST_P(RecurrentTest, AReplacedStepLeavesNoTraceEvenOfNan) {
  for (const ScanLayer& layer : EveryScanLayer()) {
    Session plain = Open(layer);
    Session revised = Open(layer);
    for (const int64_t count : {1, 70, 1, 5}) {
      Tokens nan = Draw(layer, 1 + random_() % 100);
      std::ranges::fill(nan.v.bytes, '\xFF');
      ASSERT_OK(revised.Append(0, ScanStep(nan)));
      if (count == 5) {
        ASSERT_OK(revised.Replace(0, ScanStep(Draw(layer, 0))));
      }
      const Tokens tokens = Draw(layer, count);
      EXPECT_TRUE(BitsOf(revised.Replace(0, ScanStep(tokens))) ==
                  BitsOf(plain.Append(0, ScanStep(tokens))))
          << layer.op.ShortDebugString() << count;
    }
  }
}

TEST_P(RecurrentTest, AOneTokenFirstStepInAReusedSlotStartsFromZero) {
  for (const ScanLayer& layer : EveryScanLayer()) {
    Session earlier = Open(layer);
    for (int step = 0; step < 2; ++step) ASSERT_OK(earlier.Append(0, ScanStep(Draw(layer, 3))));
    ASSERT_OK(earlier.Close());
    const Tokens one = Draw(layer, 1);
    EXPECT_TRUE(Continues(Open(layer).Append(0, ScanStep(one)), layer.op, one));
  }
}

TEST_P(RecurrentTest, SessionsInOneRequestGetTheBitsThatEachGetsAlone) {
  for (const ScanLayer& layer : EveryScanLayer()) {
    std::vector<Session> packed;
    std::vector<Session> alone;
    for (int i = 0; i < 3; ++i) {
      packed.push_back(Open(layer));
      alone.push_back(Open(layer));
    }
    StepStream stream = client_->OpenStream();
    using Counts = std::vector<int64_t>;
    for (const Counts& counts : {Counts{5, 1, 130}, Counts{1, 0, 70}, Counts{1, 1, 1}}) {
      const Tokens tokens = Draw(layer, counts[0] + counts[1] + counts[2]);
      std::optional<HostTensor> states;
      std::vector<std::optional<HostTensor>> own(3);
      if (packed[0].length(0) == 0) {
        states = DrawState(layer, 3);
        for (int i = 0; i < 3; ++i) own[i] = DrawState(layer);
        states->bytes = own[0]->bytes + own[1]->bytes + own[2]->bytes;
      }
      std::string out;
      std::string state;
      for (int64_t i = 0, first = 0; i < 3; first += counts[i++]) {
        ASSERT_OK_AND_ASSIGN(const AttentionResult one,
                             alone[i].Append(0, ScanStep(tokens.Slice(first, counts[i]), own[i])));
        out += one.out->bytes;
        state += one.state->bytes;
      }
      const std::vector<SessionStep> parts = {
          {&packed[0], counts[0]}, {&packed[1], counts[1]}, {&packed[2], counts[2]}};
      EXPECT_TRUE(BitsOf(stream.Step(0, parts, ScanStep(tokens, states))) == out + state)
          << layer.op.ShortDebugString() << counts[0];
    }
  }
}

TEST_P(RecurrentTest, ConcurrentClientsGetTheBitsThatEachGetsAlone) {
  constexpr int kClients = 8;
  const ScanLayer layer{Op(kDeltaRule), kTunedScan};
  const auto generate = [&](const Tokens& tokens, std::string& bits) {
    Session session = Open(layer);
    for (int64_t at = 0, count = tokens.count() - 20; at < tokens.count(); at += count, count = 1) {
      bits += BitsOf(session.Append(0, ScanStep(tokens.Slice(at, count))));
    }
  };
  std::vector<Tokens> inputs;
  std::vector<std::string> alone(kClients);
  std::vector<std::string> together(kClients);
  for (int i = 0; i < kClients; ++i) {
    inputs.push_back(Draw(layer, 21 + 3 * i * i));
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

TEST_P(RecurrentTest, AFullPoolRefusesAFirstStepWholeAndNeverALaterOne) {
  const ScanLayer layer{Op(kGatedLinear), kSmallScan};
  options_.engine.pool_bytes = 3 * kPageAlignment;  // Three slots.
  ASSERT_NO_FATAL_FAILURE(Start(GetParam()));
  Session running = Open(layer);
  Session late = Open(layer);
  const Tokens tokens = Draw(layer, 300);
  ASSERT_OK(running.Append(0, ScanStep(tokens.Slice(0, 100))));

  const absl::Status full =
      client_->OpenStream().Step(0, {{&running, 1}, {&late, 1}}, ScanStep(Draw(layer, 2))).status();
  EXPECT_EQ(GetErrorInfo(full).reason, "POOL_FULL");
  EXPECT_EQ(GetErrorInfo(full).metadata["needed_bytes"], std::to_string(2 * kPageAlignment));
  EXPECT_TRUE(Continues(running.Append(0, ScanStep(tokens.Slice(100, 200))), layer.op, tokens));

  // A first step that is undone gives its slots back.
  ASSERT_OK(running.Close());
  ASSERT_OK(late.Append(0, ScanStep(tokens)));
  ASSERT_OK(late.Replace(0, ScanStep(Draw(layer, 0))));
  EXPECT_EQ(UsedBytes(), 0);
}

TEST_P(RecurrentTest, AStepChoosesItsOwnGateAndScale) {
  ScanLayer layer{Op(kGatedLinear), kSmallScan};
  Session session = Open(layer);
  Tokens history = Draw(layer, 30);
  std::ranges::fill(history.g->bytes, '\0');
  StepInputs ungated = ScanStep(history);
  ungated.g.reset();
  ASSERT_OK(session.Append(0, ungated));

  const Tokens tokens = Draw(layer, 4);
  StepInputs scaled = ScanStep(tokens);
  scaled.op = Op(R"({"gated_linear": {}, "scale": 2})");
  EXPECT_TRUE(Continues(session.Append(0, scaled), *scaled.op, history.Then(tokens)));
  EXPECT_TRUE(Continues(session.Replace(0, ScanStep(tokens)), layer.op, history.Then(tokens)));
}

TEST_P(RecurrentTest, ASessionReportsItsLayersWithTheirDefaults) {
  v1::LayerSpec spec = ScanLayer{Op(kDeltaRule), {DType::kFloat16, 2, 6, 6, 8, 8}}.spec();
  v1::LayerSpec brief = spec;
  brief.clear_value_heads();
  brief.clear_value_dim();
  ASSERT_OK_AND_ASSIGN(const Session session, client_->CreateSession({brief}));
  EXPECT_EQ(client_->GetSession(session.id())->layers(0).spec().DebugString(), spec.DebugString());
}

}  // namespace
}  // namespace attnd::test
