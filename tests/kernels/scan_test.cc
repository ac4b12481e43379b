// The recurrent operators, forward and backward.

#include "tests/kernels/scan.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "kernels/plan/recurrent/problem.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/scan_oracle.h"
#include "tests/kernels/scan_shapes.h"

namespace attnd::kernel_test {
namespace {

// A scan for each rule and gate. The geometry's own gate is not used.
std::vector<Scan> EveryRule(ScanGeometry geometry, const std::vector<int32_t>& lengths) {
  std::vector<Scan> scans;
  for (const Operator& op : {kLinear, kGatedLinear, kDelta}) {
    for (const Gate gate : kGates) {
      geometry.gate = gate;
      scans.push_back(RandomScan(op, geometry, lengths, scans.size()));
    }
  }
  return scans;
}

// Those, for a tuned kernel and for a plain one.
std::vector<Scan> EveryScanKernel(const std::vector<int32_t>& lengths) {
  std::vector<Scan> scans = EveryRule(Sizes(1, 2, 64, 64), lengths);
  for (Scan& scan : EveryRule(Sizes(1, 2, 20, 9, Gate::kNone, kF32), lengths)) {
    scans.push_back(std::move(scan));
  }
  return scans;
}

class ScanTest : public BackendTest {
 protected:
  void ExpectCorrect(const Scan& scan) const {
    EXPECT_TRUE(IsClose(RunScan(backend(), scan), Oracle(scan), scan));
  }

  // The CPU has one kernel for all of these, so it takes a sample.
  void ExpectTunedShapesCorrect(const Operator& op) const {
    constexpr std::pair<int32_t, int32_t> kDims[] = {{64, 64},  {128, 128}, {256, 256},
                                                     {64, 128}, {128, 256}, {256, 64}};
    uint32_t seed = 0;
    for (const Gate gate : kGates) {
      for (const DType dtype : {kBf16, kF16}) {
        for (const auto& [key_dim, value_dim] : kDims) {
          if (++seed % 7 != 1 && !backend().info().is_gpu) continue;
          ExpectCorrect(
              RandomScan(op, Sizes(1, 2, key_dim, value_dim, gate, dtype), {141, 0, 1, 23}, seed));
        }
      }
    }
  }
};

TEST_P(ScanTest, Linear) { ExpectTunedShapesCorrect(kLinear); }
TEST_P(ScanTest, GatedLinear) { ExpectTunedShapesCorrect(kGatedLinear); }
TEST_P(ScanTest, DeltaRule) { ExpectTunedShapesCorrect(kDelta); }

TEST_P(ScanTest, DeltaRuleWithRawKeys) {
  for (const Gate gate : kGates) {
    ExpectCorrect(RandomScan(kRawDelta, Sizes(2, 2, 64, 64, gate), {150, 1}));
    ExpectCorrect(RandomScan(kRawDelta, Sizes(1, 1, 128, 128, gate, kF16), {70, 1}));
    ExpectCorrect(RandomScan(kRawDelta, Sizes(1, 2, 33, 5, gate, kF32), {150, 1}));
  }
}

TEST_P(ScanTest, OddDims) {
  for (const ScanGeometry& geometry :
       {Sizes(2, 2, 24, 40, Gate::kNone, kF32), Sizes(1, 1, 7, 133), Sizes(1, 2, 65, 3),
        Sizes(1, 1, 255, 1, Gate::kNone, kF32), Sizes(1, 1, 2, 256, Gate::kNone, kF16),
        Sizes(1, 1, 64, 64, Gate::kNone, kF32)}) {
    for (const Scan& scan : EveryRule(geometry, {131, 1, 9})) ExpectCorrect(scan);
  }
  for (const Operator& op : {kGatedLinear, kRawDelta}) {
    ExpectCorrect(RandomScan(op, Sizes(1, 1, 1, 1, Gate::kPerChannel, kF32), {70, 1}));
  }
}

TEST_P(ScanTest, RaggedLengthsFromZero) {
  for (const Scan& scan : EveryRule(Sizes(1, 1, 64, 64), {0, 64, 63, 2, 65, 0, 128, 1, 193, 0})) {
    ExpectCorrect(FromZero(scan));
  }
}

TEST_P(ScanTest, QueryHeadsAndKeyHeadsAreGroupedApart) {
  for (const int32_t query_heads : {1, 2, 6}) {
    ScanGeometry geometry = Sizes(3, 6, 64, 64, Gate::kPerHead);
    geometry.query_heads = query_heads;
    for (const Operator& op : {kLinear, kGatedLinear, kDelta}) {
      ExpectCorrect(RandomScan(op, geometry, {70, 1}));
    }
  }
}

// Hopper has one kernel for these gradients, which also sums the groups.
TEST_P(ScanTest, KeyDimsFrom80To128InGroupsOfAnySize) {
  Operator no_scale = kDelta;
  no_scale.scale = 0;
  ExpectCorrect(RandomScan(kDelta, Sizes(2, 6, 80, 72, Gate::kPerHead), {70, 0, 3}));
  ExpectCorrect(RandomScan(kDelta, Sizes(1, 4, 128, 8, Gate::kNone, kF16), {130}));
  ExpectCorrect(RandomScan(kRawDelta, Sizes(1, 2, 96, 64, Gate::kPerHead), {70}));
  ExpectCorrect(RandomScan(kGatedLinear, Sizes(1, 3, 112, 200, Gate::kPerHead), {70}));
  ExpectCorrect(RandomScan(no_scale, Sizes(1, 1, 128, 64, Gate::kPerHead), {70}));
}

// A GPU cuts a long sequence alone into segments. With more heads than multiprocessors it does not,
// and a thread block on Hopper takes twice the columns.
TEST_P(ScanTest, ALongSequenceHasTheSameBitsAloneAndInACrowd) {
  if (!backend().info().is_gpu) GTEST_SKIP() << "The CPU takes any batch alike.";
  for (const auto& [key_dim, value_dim] : {std::pair(128, 136), std::pair(48, 72)}) {
    for (const Scan& scan : EveryRule(Sizes(1, 2, key_dim, value_dim), {520})) {
      const Tensors crowded = RunScan(backend(), scan, {.copies = 50});
      EXPECT_TRUE(IsClose(crowded, Oracle(scan), scan));
      EXPECT_TRUE(HasSameBits(crowded, RunScan(backend(), ForwardOnly(scan)))) << scan.Describe();
    }
  }
}

TEST_P(ScanTest, GatesAndBetaHaveTypesOfTheirOwn) {
  for (const Gate gate : {Gate::kPerHead, Gate::kPerChannel}) {
    for (const auto& [g_dtype, beta_dtype] : {std::pair(kBf16, kF32), std::pair(kF16, kF16)}) {
      ExpectCorrect(
          RandomScan(kDelta, {kBf16, 3, 3, 3, 64, 64, gate, g_dtype, beta_dtype}, {70, 1}));
    }
  }
}

TEST_P(ScanTest, Scale) {
  for (Operator op : {kGatedLinear, kDelta}) {
    op.scale = -0.7;
    ExpectCorrect(RandomScan(op, Sizes(1, 1, 64, 64, Gate::kPerHead), {70, 1}));
  }
}

TEST_P(ScanTest, NoTokensAtAll) {
  for (const Scan& scan : EveryScanKernel({0, 0})) {
    const Tensors got = RunScan(backend(), scan);
    EXPECT_TRUE(HasSameBits(got, {{"state", scan.inputs.at("initial_state")},
                                  {"d_initial_state", scan.inputs.at("d_state")}}));
    ExpectCorrect(FromZero(scan));
  }
  ExpectCorrect(RandomScan(kDelta, Sizes(1, 1, 64, 64), {}));
}

TEST_P(ScanTest, AFirstStepStartsFromZeroWhateverItsSlotHeld) {
  for (Scan scan : EveryScanKernel({1, 1, 5, 5})) {
    scan.FillToken("initial_state", 0, 0);
    scan.FillToken("initial_state", 3, 0);
    ExpectCorrect(scan);
  }
}

TEST_P(ScanTest, MoreThan65535Sequences) {
  const Scan scan = RandomScan(kDelta, Sizes(1, 1, 3, 2, Gate::kPerHead, kF32), {1, 2});
  EXPECT_TRUE(IsClose(RunScan(backend(), scan, {.copies = 70'000}), Oracle(scan), scan));
}

// Extreme values.

TEST_P(ScanTest, NoDecayAndFastDecay) {
  for (Scan scan : EveryRule(Sizes(1, 1, 64, 64), {150, 1})) {
    if (scan.geometry.gate == Gate::kNone) continue;
    for (const float factor : {50.F, 0.F}) {
      scan.Change("g", [&](float g) { return g * factor; });
      SCOPED_TRACE(factor);
      ExpectCorrect(scan);
    }
  }
}

// These gradients are too ill-conditioned to compare.
TEST_P(ScanTest, SteepDecayIsCorrectAndHasFiniteGradients) {
  for (Scan scan : EveryRule(Sizes(1, 1, 64, 64), {150, 1})) {
    if (scan.geometry.gate == Gate::kNone) continue;
    scan.Change("g", [](float g) { return 3000 * g; });
    for (const float most : {0.F, -60.F, -INFINITY}) {
      scan.Change("g", [&](float g) { return std::min(g, most); });
      const Tensors got = RunScan(backend(), scan);
      EXPECT_TRUE(IsClose(got, Oracle(ForwardOnly(scan)), scan)) << "g is at most " << most;
      for (const auto& [name, values] : got) {
        EXPECT_TRUE(std::isfinite(std::reduce(values.begin(), values.end())))
            << name << " of " << scan.Describe() << "; g is at most " << most;
      }
    }
  }
}

TEST_P(ScanTest, AGateOfMinusInfinityResetsTheState) {
  for (Scan scan : EveryScanKernel({200, 1})) {
    if (scan.geometry.gate == Gate::kNone) continue;
    for (const int32_t token : {63, 90, 91, 128, 200}) scan.FillToken("g", token, -INFINITY);
    scan.inputs["g"][150 * scan.Width("g")] = -INFINITY;
    ExpectCorrect(scan);
  }
}

TEST_P(ScanTest, ZeroKeysAndQueries) {
  for (Scan scan : EveryScanKernel({70, 1})) {
    for (const int32_t token : {5, 70}) scan.FillToken("k", token, 0);
    scan.FillToken("q", 9, 0);
    ExpectCorrect(ForwardOnly(scan));
  }
}

TEST_P(ScanTest, KeysThatAreAlike) {
  for (const Gate gate : kGates) {
    Scan scan = RandomScan(kDelta, Sizes(1, 1, 64, 64, gate), {150});
    scan.Change("k", [](float x) { return x + 1; });
    ExpectCorrect(scan);
  }
}

TEST_P(ScanTest, AVanishingNormaliserIsClamped) {
  Scan scan = FromZero(RandomScan(kLinear, Sizes(2, 2, 64, 64), {70, 1}));
  scan.FillToken("q", 5, -200);
  scan.Change("k", [](float x) { return x - 25; });
  ExpectCorrect(scan);
}

TEST_P(ScanTest, LinearInFloat16HasAnyLengthAndAnyFeatures) {
  for (const Gate gate : {Gate::kNone, Gate::kPerHead, Gate::kPerChannel}) {
    const Scan usual = FromZero(RandomScan(kLinear, Sizes(1, 1, 64, 64, gate, kF16), {3000}));
    ExpectCorrect(usual);
    ExpectCorrect(Without(usual, {"d_state"}));
    for (const char* name : {"q", "k"}) {
      for (const float shift : {-14.F, -5.F, 40.F}) {
        Scan shifted = FromZero(RandomScan(kLinear, usual.geometry, {300}));
        shifted.Change(name, [&](float x) { return x + shift; });
        ExpectCorrect(ForwardOnly(shifted));
      }
    }
  }
}

TEST_P(ScanTest, LargeActivations) {
  for (Scan scan : EveryRule(Sizes(1, 1, 64, 64), {150, 1})) {
    for (const char* name : {"q", "k", "v"}) scan.Change(name, [](float x) { return 8 * x; });
    ExpectCorrect(scan);
    for (const char* name : {"q", "k", "v"}) scan.Change(name, [](float) { return 133'120; });
    ExpectCorrect(ForwardOnly(scan));
  }
}

TEST_P(ScanTest, AStateMayOutgrowFloat16) {
  for (Scan scan : EveryRule(Sizes(1, 1, 64, 64, Gate::kNone, kF16), {70, 1, 130})) {
    // The last sequence's state is ordinary, and must not notice the others'.
    const Scan last{scan.op, scan.geometry, {130}, Slice(scan, scan.inputs, 2, 0, 130)};
    std::vector<float>& states = scan.inputs["initial_state"];
    std::for_each(states.begin(), states.end() - std::ssize(states) / 3,
                  [](float& x) { x *= 3e4F; });
    scan.op.scale = 1e-3;
    ExpectCorrect(ForwardOnly(scan));

    Scan alone = ForwardOnly(last);
    alone.op = scan.op;
    EXPECT_TRUE(HasSameBits(RunScan(backend(), alone),
                            Slice(scan, RunScan(backend(), ForwardOnly(scan)), 2, 0, 130)));
  }
}

TEST_P(ScanTest, AStateMayOutgrowFloat16InABackwardPass) {
  for (const Gate gate : kGates) {
    Scan scan =
        Without(RandomScan(kGatedLinear, Sizes(1, 2, 64, 64, gate, kF16), {70, 130}), {"d_state"});
    scan.Change("initial_state", [](float x) { return 3e4F * x; });
    scan.op.scale = 1e-2;
    ExpectCorrect(scan);
  }
}

// The float32 results are judged. Those in float16 can't hold such numbers.
TEST_P(ScanTest, AStateOrItsGradientMayBeTooSmallForFloat16) {
  constexpr float kTiny = 0x1p-27F;
  for (const Gate gate : {Gate::kPerHead, Gate::kPerChannel}) {
    const Scan usual = RandomScan(kDelta, Sizes(1, 2, 64, 64, gate, kF16), {130});
    const auto expect_correct = [&](const Scan& scan, const std::vector<std::string>& names) {
      const Tensors all = Oracle(scan);
      Tensors want;
      for (const std::string& name : names) want[name] = all.at(name);
      EXPECT_TRUE(IsClose(RunScan(backend(), scan), want, scan));
    };
    const auto scaled = [](Scan scan, const std::string& name, float factor) {
      scan.Change(name, [&](float x) { return x * factor; });
      return scan;
    };
    expect_correct(scaled(scaled(usual, "d_out", 0), "d_state", kTiny), {"d_g", "d_initial_state"});
    expect_correct(scaled(scaled(usual, "d_out", 0x1p-21F), "d_state", 0),
                   {"d_g", "d_initial_state"});
    expect_correct(scaled(scaled(usual, "v", 0), "initial_state", kTiny), {"d_g", "state"});

    // It starts at an ordinary size, and decays on its way back.
    Scan fading = scaled(usual, "d_out", 0);
    fading.Change("g", [](float) { return -0.25F; });
    expect_correct(fading, {"d_initial_state"});
  }
}

// Its value over its length is beyond float16.
TEST_P(ScanTest, AShortKeyMayHaveALargeValue) {
  for (const float element : {0.F, 1.F / 65'536}) {
    Scan scan = RandomScan(kDelta, Sizes(1, 1, 64, 64, Gate::kPerHead, kF16), {150});
    scan.FillToken("k", 5, element);
    scan.FillToken("v", 5, 512);
    scan.FillToken("beta", 5, 1);
    ExpectCorrect(ForwardOnly(scan));
    const std::vector<float> d_q = RunScan(backend(), scan).at("d_q");
    EXPECT_TRUE(std::isfinite(std::reduce(d_q.begin(), d_q.end())));
  }
}

// Each token multiplies what the state recalls by -3.
TEST_P(ScanTest, TheDeltaRuleMayDivergeWithRawKeys) {
  Scan scan = FromZero(RandomScan(kRawDelta, Sizes(1, 1, 64, 64), {20}));
  scan.Change("k", [](float) { return 0.25F; });
  scan.Change("beta", [](float) { return 1.F; });
  ExpectCorrect(ForwardOnly(scan));
}

TEST_P(ScanTest, EmptySequencesWithNothingToWriteAreNoWork) {
  ScanCall call{.op = kDelta, .geometry = Sizes(kMaxHeads, kMaxHeads, kMaxScanDim, kMaxScanDim)};
  call.sequences.resize(kMaxSequences);
  EXPECT_TRUE(recurrent::ProblemOf(call).sequences.empty());
  EXPECT_TRUE(recurrent::ProblemOf(ScanBackwardCall{call}).sequences.empty());
  EXPECT_TRUE(backend().Scan(call).ok());
  EXPECT_TRUE(backend().Backward(ScanBackwardCall{call}).ok());
}

// The server asks before it has any memory to point at.
TEST_P(ScanTest, TheWorkspaceDoesNotDependOnPointers) {
  ScanBackwardCall call{{.op = kDelta,
                         .geometry = Sizes(1, 1, 64, 64, Gate::kNone, kF32),
                         .sequences = {{.tokens = 0}, {.tokens = 5}, {.tokens = 0}}}};
  const int64_t bytes = backend().WorkspaceBytes(call).value();
  float unused = 0;
  call.gradients.d_initial_state = &unused;
  EXPECT_EQ(backend().WorkspaceBytes(call).value(), bytes);
}

// Properties.

TEST_P(ScanTest, AnyChunkingEqualsOneCall) {
  constexpr int32_t kTokens = 300;
  constexpr int32_t kSteps[] = {0, 1, 1, 1, 2, 27, 64, 65, 130};
  std::mt19937 random(4);
  for (const Scan& whole : EveryScanKernel({kTokens})) {
    Tensors joined = {{"state", whole.inputs.at("initial_state")}};
    for (int32_t done = 0; done < kTokens;) {
      const int32_t count = std::min(kSteps[random() % std::size(kSteps)], kTokens - done);
      Scan step{whole.op, whole.geometry, {count}, Slice(whole, whole.inputs, 0, done, count)};
      step.inputs["initial_state"] = joined["state"];
      Tensors got = RunScan(backend(), ForwardOnly(step));
      joined["out"].insert(joined["out"].end(), got["out"].begin(), got["out"].end());
      joined["state"] = got["state"];
      done += count;
    }
    EXPECT_TRUE(IsClose(joined, RunScan(backend(), ForwardOnly(whole)), whole));
  }
}

TEST_P(ScanTest, ASequenceHasTheSameBitsInAnyBatch) {
  for (const Scan& scan : EveryScanKernel({1, 70, 0, 5, 1, 130, 64})) {
    Scan batch = ForwardOnly(scan);
    // Not even NaN reaches a neighbour.
    constexpr size_t kSpoiled = 3;
    for (const char* name : {"q", "k", "v", "g", "beta"}) {
      if (batch.inputs.contains(name)) batch.FillToken(name, 71, NAN);
    }
    const Tensors together = RunScan(backend(), batch);
    for (size_t n = 0; n < batch.lengths.size(); ++n) {
      if (n == kSpoiled) continue;
      const int32_t tokens = batch.lengths[n];
      const Scan alone{
          batch.op, batch.geometry, {tokens}, Slice(batch, batch.inputs, n, 0, tokens)};
      EXPECT_TRUE(HasSameBits(RunScan(backend(), alone), Slice(batch, together, n, 0, tokens)))
          << alone.Describe();
    }
  }
}

TEST_P(ScanTest, WhatIsAskedForAndWhereStatesLieChangeNoBits) {
  for (const Scan& scan : EveryScanKernel({70, 1, 0})) {
    SCOPED_TRACE(scan.Describe());
    const Scan forward = ForwardOnly(scan);
    const Tensors all = RunScan(backend(), forward);
    EXPECT_TRUE(HasSameBits(all, RunScan(backend(), Without(forward, {"q"})))) << "store only";
    EXPECT_TRUE(HasSameBits(all, RunScan(backend(), forward, {.final_states = false})));
    const Tensors misaligned = RunScan(backend(), scan, {.misalign_states = true});
    EXPECT_TRUE(HasSameBits(misaligned, all)) << "misaligned";
    EXPECT_TRUE(IsClose(misaligned, RunScan(backend(), scan), scan)) << "misaligned";
  }
}

TEST_P(ScanTest, GradientsAgreeWithFiniteDifferences) {
  constexpr float kStep = 1.F / 512;
  const auto dot = [](const std::vector<float>& a, const std::vector<float>& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  };
  std::mt19937 random(5);
  for (const Scan& scan : EveryRule(Sizes(1, 2, 6, 5, Gate::kNone, kF32), {70, 1, 0, 3})) {
    const Tensors got = RunScan(backend(), scan);
    for (const auto& input : ForwardOnly(scan).inputs) {
      const std::string& name = input.first;
      const std::vector<float> direction = Normal(std::ssize(input.second), kF32, random);
      const auto loss = [&](float step) {
        Scan moved = ForwardOnly(scan);
        auto along = direction.begin();
        moved.Change(name, [&](float x) { return x + step * *along++; });
        const Tensors result = RunScan(backend(), moved);
        return dot(result.at("out"), scan.inputs.at("d_out")) +
               dot(result.at("state"), scan.inputs.at("d_state"));
      };
      const std::vector<float>& gradient = got.at("d_" + name);
      EXPECT_NEAR((loss(kStep) - loss(-kStep)) / (2 * kStep), dot(gradient, direction),
                  1e-2 * std::sqrt(dot(gradient, gradient)))
          << name << " of " << scan.Describe();
    }
  }
}

ATTND_RUN_ON_ALL_BACKENDS(ScanTest);

}  // namespace
}  // namespace attnd::kernel_test
