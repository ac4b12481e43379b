// Random steps, forks, truncations, moves and deletes, beside a model that only remembers tokens.

#include <algorithm>
#include <list>
#include <string>
#include <vector>

#include "common/error_info.h"
#include "common/file.h"
#include "common/text.h"
#include "gtest/gtest.h"
#include "proto/wire/kinds.h"
#include "server/rpc/operators.h"
#include "tests/server/state_folder.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

struct ModelledLayer {
  std::string json;
  LayerGeometry geometry;
  int64_t granule = 1;
  int64_t sinks = 0;
  int32_t rollback = 0;
  bool has_window = false;
};

struct Modelled {
  Session session;
  Tokens history;
  int64_t previous_start = 0;
  int64_t promised = 0;  // The least length that the contract lets it go back to.
};

// With "tiers", the sessions have a lazy GPU whose pool holds about one of them, and are also
// synced and restarted, and counted towards a quota.
class ModelTest : public StateFolderFixture, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    if (has_tiers()) {
      options_.security.token_file = folder_ / "tokens";
      client_options_.security.token = "a-token-0123456789";
      ASSERT_OK(WriteFile(options_.security.token_file, {"a-token-0123456789 bytes=1GiB"}));
      return;
    }
    options_.state_dir = "";
    Start(GetParam());
  }

  void Wander(const ModelledLayer& layer) {
    SCOPED_TRACE(layer.json);
    layer_ = layer;
    op_ = Op(layer.json);
    v1::LayerSpec spec = LayerOf(op_, layer.geometry);
    spec.set_rollback_tokens(layer.rollback);
    if (has_tiers()) {
      const int64_t page_bytes =
          LayerSpec{rpc::OperatorOf(op_).value(), layer.geometry}.page_bytes();
      const int64_t pages = recurrent() ? 3 : layer.has_window ? 8 : 24;
      options_.engine.pool_bytes = pages * page_bytes;
      options_.engine.host_cache_bytes = pages / 2 * page_bytes;
      Start("lazy");
    }
    models_.push_back({client_->CreateSession({spec}).value(), RandomTokens(0)});
    for (int turn = 0; turn < 150 && !HasFailure(); ++turn) {
      SCOPED_TRACE(turn);
      const auto model = std::next(models_.begin(), Below(std::ssize(models_)));
      const int64_t move = Below(12);
      if (has_tiers() && Below(8) == 0) {
        ASSERT_OK(model->session.Sync());
      }
      if (has_tiers() && turn % 50 == 49) Restart(/*crashes=*/turn == 99);
      if (move < 6) {
        Step(*model, /*replaces=*/move < 2);
      } else if (move < 8) {
        Truncate(*model);
      } else if (move < 11 && models_.size() < 6) {
        Session copy = move < 10 ? model->session.Fork().value()
                                 : Import(*client_, Export(*client_, model->session.id())).value();
        models_.push_back(
            {std::move(copy), model->history, model->previous_start, model->promised});
      } else if (models_.size() > 1) {
        models_.erase(model);
      }
    }
    for (Modelled& model : models_) Step(model, /*replaces=*/false);
    models_.clear();
    WaitUntil([&] {  // The pager's thread may be parking the last pages.
      return UsedBytes() + Usage().host_cache_used_bytes + Usage().state_used_bytes == 0;
    });
    for (const Account& account : server_->engine().sessions().Accounts()) {
      EXPECT_EQ(account.bytes, 0);
      EXPECT_EQ(account.sessions, 0);
    }
  }

 private:
  bool has_tiers() const { return GetParam() == "tiers"; }

  void Restart(bool crashes) {
    std::vector<std::string> ids;
    for (Modelled& model : models_) {
      if (crashes) {
        ASSERT_OK(model.session.Sync());
      }
      ids.push_back(model.session.Release());
    }
    if (crashes) Crash();
    Start("lazy");
    for (auto id = ids.begin(); Modelled & model : models_) {
      model.session = client_->ResumeSession(*id++).value();
    }
  }

  int64_t Below(int64_t end) { return static_cast<int64_t>(random_() % end); }
  bool recurrent() const { return wire::HasState(op_); }
  PageFormat format() const {
    return recurrent() ? PageFormat::kExact : std::get<Geometry>(layer_.geometry).format;
  }

  Tokens RandomTokens(int64_t count) {
    if (!recurrent()) return Random(count, std::get<Geometry>(layer_.geometry));
    return Tokens::Random(std::get<ScanGeometry>(layer_.geometry), op_.has_delta_rule(), count,
                          random_);
  }

  void Step(Modelled& model, bool replaces) {
    auto& [session, history, previous_start, promised] = model;
    const int64_t count = layer_.granule > 1 ? layer_.granule * Below(3)
                                             : std::array{0, 1, 1, 5, 63, 64, 130}[Below(7)];
    const Tokens tokens = RandomTokens(count);
    const int64_t position = replaces ? previous_start : history.count();
    if (count > 0 || position != history.count()) {
      previous_start = position;
      if (recurrent()) promised = position;
      if (layer_.has_window)
        promised = std::max(promised, std::min(position, position + count - layer_.rollback));
    }
    history = history.Slice(0, position).Then(tokens);

    const ForwardInputs views = tokens.Views();
    StepInputs inputs{views.q, views.k, views.v, views.g, views.beta};
    if (format() == PageFormat::kLatent) inputs.v.reset();
    const Tokens sinks = RandomTokens(layer_.sinks);
    if (layer_.sinks > 0 && history.count() >= layer_.sinks && Below(3) == 0) {
      inputs.sink_k = sinks.k.view();
      history.k =
          JoinTokens(sinks.k, SliceTokens(history.k, layer_.sinks, history.count() - layer_.sinks));
      if (format() == PageFormat::kLatent) {
        history.v = JoinTokens(
            sinks.v, SliceTokens(history.v, layer_.sinks, history.count() - layer_.sinks));
      }
    }
    ASSERT_OK_AND_ASSIGN(const AttentionResult got,
                         replaces ? session.Replace(0, inputs) : session.Append(0, inputs));
    if (recurrent()) {
      const HostTensor all = *client_->Forward(op_, history.Views()).value().out;
      EXPECT_TRUE(IsNear(*got.out, SliceTokens(all, position, count), all.dtype));
    } else if (format() == PageFormat::kInt8) {
      EXPECT_EQ(got.out->bytes, OutOfFreshSession(history, tokens));
    } else {
      EXPECT_TRUE(IsClose(*got.out, *Oracle(op_, tokens.q, history).out, tokens.q.dtype));
    }
  }

  // A token is rounded once, whatever happens to its page, so the way to a history changes no bit.
  std::string OutOfFreshSession(const Tokens& history, const Tokens& last) {
    Session fresh = client_->CreateSession({LayerOf(op_, layer_.geometry)}).value();
    const int64_t before = history.count() - last.count();
    for (int64_t first = 0; first < before; first += 2 * kPageTokens) {
      const Tokens some = history.Slice(first, std::min<int64_t>(2 * kPageTokens, before - first));
      EXPECT_OK(fresh.Append(0, {.k = some.k.view(), .v = some.v.view()}));
    }
    return fresh.Append(0, InputsOf(history.Slice(before, last.count()))).value().out->bytes;
  }

  void Truncate(Modelled& model) {
    auto& [session, history, previous_start, promised] = model;
    const v1::Layer layer = client_->GetSession(session.id()).value().layers(0);
    ASSERT_EQ(layer.length(), history.count());
    ASSERT_EQ(layer.previous_start(), previous_start);
    ASSERT_LE(layer.earliest(), promised);
    const int64_t granule = layer_.granule;
    for (const int64_t beyond : {layer.earliest() - granule, layer.length() + granule}) {
      if (beyond < 0) continue;
      EXPECT_EQ(GetErrorInfo(session.Truncate(beyond)).reason, "CANNOT_TRUNCATE");
    }
    const int64_t room = layer.length() - layer.earliest();
    const int64_t back = Below(4) == 0 || recurrent()
                             ? room
                             : granule * Below(std::min<int64_t>(room, 150) / granule + 1);
    ASSERT_OK(session.Truncate(layer.length() - back));
    history = history.Slice(0, layer.length() - back);
    previous_start = std::min(previous_start, history.count());
    promised = std::min(promised, history.count());
  }

  ModelledLayer layer_;
  v1::Operator op_;
  std::list<Modelled> models_;
};

INSTANTIATE_TEST_SUITE_P(On, ModelTest, testing::Values("cpu", "lazy", "cuda", "tiers"),
                         [](const auto& test) { return test.param; });

TEST_P(ModelTest, Dense) {
  Wander({R"({"dense": {"causal": true}})", kTuned});
  Wander({R"({"dense": {"causal": true, "window": 1}})", kSmall, 1, 0, 0, true});
  Wander({R"({"dense": {"causal": true, "window": 70, "sink_tokens": 65}})", kSmall, 1, 65, 100,
          true});
  Wander({R"({"dense": {"window": 40, "sink_tokens": 3}})", kTuned, 1, 3, 7, true});
}

TEST_P(ModelTest, NeighborhoodAndHierarchical) {
  Wander({R"({"neighborhood": {"size": [9], "dilation": [3]}})", kSmall, 1, 0, 20, true});
  const std::string frames =
      R"({"hierarchical": {"keep_ratio": 0.4, "keep_frames": 3, "frame_tokens": 64)";
  Wander({frames + "}}", Geometry{DType::kFloat32, 2, 1, 6, 5}, 64});
  Wander({frames + R"(, "window": 256, "sink_tokens": 64}})", kTuned, 64, 64, 100, true});
}

TEST_P(ModelTest, Int8AndLatentPages) {
  for (const Geometry& g : {Geometry{DType::kFloat16, 4, 2, 48, 48, PageFormat::kInt8},
                            Geometry{DType::kFloat32, 2, 1, 12, 7, PageFormat::kLatent}}) {
    Wander(
        {R"({"dense": {"causal": true, "window": 70, "sink_tokens": 65}})", g, 1, 65, 100, true});
    Wander(
        {R"({"hierarchical": {"keep_ratio": 0.4, "keep_frames": 3, "frame_tokens": 64}})", g, 64});
  }
}

TEST_P(ModelTest, Recurrent) {
  Wander({R"({"delta_rule": {"normalize_qk": true}})", kSmallScan});
  Wander({R"({"gated_linear": {}})", kTunedScan});
  ScanGeometry ungated = kSmallScan;
  ungated.gate = Gate::kNone;
  Wander({R"({"linear": {}})", ungated});
}

using ForkTest = DeviceFixture;
ATTND_ON_EVERY_DEVICE(ForkTest);

TEST_P(ForkTest, AHundredForksOfALongSessionTakeNoMemoryUntilTheyDiverge) {
  const Tokens prompt = Random(32'000 - 10);
  const v1::Operator op = Op(R"({"dense": {"causal": true}})");
  ASSERT_OK_AND_ASSIGN(Session session, client_->CreateSession({LayerOf(op, kSmall)}));
  ASSERT_OK(session.Append(0, {.k = prompt.k.view(), .v = prompt.v.view()}));
  const int64_t alone = UsedBytes();
  ASSERT_OK_AND_ASSIGN(std::vector<Session> forks,
                       Session::Fork(std::vector<const Session*>(100, &session)));
  EXPECT_EQ(UsedBytes(), alone);

  // In one step, each takes its own copy of the last page, but for the last to be left with it.
  ASSERT_OK(session.Close());
  std::vector<SessionStep> parts;
  parts.reserve(forks.size());
  for (Session& fork : forks) parts.push_back({&fork, 1});
  const Tokens next = Random(100);
  ASSERT_OK_AND_ASSIGN(const AttentionResult result,
                       client_->OpenStream().Step(0, parts, InputsOf(next)));
  EXPECT_EQ(UsedBytes(), alone + 99 * PageBytes({}, kSmall));
  for (const int n : {0, 50, 99}) {
    const Tokens own = next.Slice(n, 1);
    EXPECT_TRUE(IsClose(SliceTokens(*result.lse, n, 1), *Oracle(op, own.q, prompt.Then(own)).lse,
                        kSmall.dtype));
  }
}

TEST_P(ForkTest, RefusalsChangeNoSession) {
  options_.engine.pool_bytes = 2 * PageBytes({}, kSmall);
  options_.engine.sessions.max_sessions = 3;
  ASSERT_NO_FATAL_FAILURE(Start(GetParam()));
  const v1::LayerSpec layer = LayerOf(Op(R"({"dense": {}})"), kSmall);
  ASSERT_OK_AND_ASSIGN(Session first, client_->CreateSession({layer, layer}));
  for (const int index : {0, 1}) ASSERT_OK(first.Append(index, InputsOf(Random(10 + index))));
  ASSERT_OK(first.SetClientState("conv"));
  EXPECT_ERROR(first.SetClientState(std::string(4 * kMiB + 1, 'x')), kInvalidArgument,
               "over the limit");
  EXPECT_ERROR(Session::Fork({&first, &first, &first}), kResourceExhausted, "--max-sessions");
  ASSERT_OK_AND_ASSIGN(Session second, first.Fork());
  EXPECT_EQ(client_->GetSession(second.id()).value().client_state(), "conv");

  // There is no page to copy the shared one to.
  EXPECT_ERROR(second.Append(0, InputsOf(Random(1))), kResourceExhausted, "The pool is full");
  EXPECT_ERROR(Session::Truncate({{&first, 0}, {&second, 11}}), kFailedPrecondition,
               "layer 0: it cannot be truncated to 11");
  EXPECT_ERROR(Session::Truncate({{&first, 0}, {&second, 1, {2}}}), kInvalidArgument,
               "layers 0 to 1");
  EXPECT_ERROR(first.Truncate(-1), kInvalidArgument, "negative");
  EXPECT_EQ(client_->GetSession(first.id()).value().layers(0).length(), 10);

  ASSERT_OK(first.Truncate(0, {0}));
  EXPECT_EQ(first.length(1), 11);
  EXPECT_OK(second.Append(0, InputsOf(Random(1))));
}

}  // namespace
}  // namespace attnd::test
