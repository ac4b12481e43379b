// A bias, ALiBi and dropout, alone and together.

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include "tests/kernels/fixture.h"
#include "tests/kernels/oracle.h"
#include "tests/kernels/run.h"
#include "tests/kernels/shapes.h"

namespace attnd::kernel_test {
namespace {

class ModifiersTest : public BackendTest {};

// The bits of the axes that a bias broadcasts.
constexpr int kOverSequences = 1;
constexpr int kOverHeads = 2;
constexpr int kOverQueries = 4;

Attention Biased(Attention a, int broadcast, std::optional<DType> dtype = std::nullopt) {
  Bias bias{.present = true,
            .dtype = dtype.value_or(a.call.geometry.dtype),
            .sequences = static_cast<int32_t>(a.call.sequences.size()),
            .heads = a.call.geometry.query_heads};
  for (const auto [queries, keys] : a.call.sequences) {
    bias.queries = std::max(bias.queries, queries);
    bias.keys = std::max(bias.keys, keys);
  }
  if ((broadcast & kOverSequences) != 0) bias.sequences = 1;
  if ((broadcast & kOverHeads) != 0) bias.heads = 1;
  if ((broadcast & kOverQueries) != 0) bias.queries = 1;
  std::mt19937 random(5);
  a.bias = Normal(bias.bytes() / SizeOf(bias.dtype), bias.dtype, random);
  a.call.modifiers.bias = bias;
  return a;
}

Attention Sloped(Attention a, bool for_each_sequence) {
  const int32_t heads = a.call.geometry.query_heads;
  a.alibi_slopes.resize(heads * (for_each_sequence ? a.call.sequences.size() : 1));
  for (int i = 0; float& slope : a.alibi_slopes)
    slope = std::exp2(-1.F - static_cast<float>(i++ % 7));
  a.call.modifiers.alibi = {.present = true, .sequence_stride = for_each_sequence ? heads : 0};
  return a;
}

Attention Dropped(Attention a, double rate) {
  a.call.op.dropout = rate;
  a.call.modifiers.dropout = Dropout(rate, 7);
  return a;
}

Attention WithAll(Attention a) { return Dropped(Sloped(Biased(std::move(a), 0), true), 0.3); }

TEST_P(ModifiersTest, EveryKernel) {
  for (const Geometry& g : EveryKernel(backend(), 2, 1)) {
    SCOPED_TRACE(Describe(g));
    ExpectCorrect(WithAll(RandomAttention(Causal(), g, {{131, 131}, {0, 9}, {1, 328}, {40, 200}})));
  }
}

TEST_P(ModifiersTest, EachAlone) {
  for (const Geometry& g : {Heads(4, 2, 64), Heads(3, 1, 128, DType::kFloat16)}) {
    SCOPED_TRACE(Describe(g));
    const Attention a = RandomAttention(Causal(), g, {{264, 264}, {0, 0}, {3, 131}, {5, 0}});
    ExpectCorrect(Biased(a, kOverSequences));
    ExpectCorrect(Sloped(a, false));
    ExpectCorrect(Dropped(a, 0.1));
  }
}

TEST_P(ModifiersTest, BiasBroadcastsOverAnyAxes) {
  for (int broadcast = 0; broadcast < 8; ++broadcast) {
    SCOPED_TRACE(broadcast);
    const Attention a = RandomAttention({Dense{}}, Heads(4, 2, 32), {{70, 136}, {130, 65}});
    ExpectCorrect(Biased(a, broadcast));
  }
}

TEST_P(ModifiersTest, BiasOfAnyTypeAndLength) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    for (const int32_t keys : {131, 132}) {
      ExpectCorrect(Biased(RandomAttention({Dense{}}, Heads(2, 2, 64), {{70, keys}}), 0, dtype));
    }
  }
}

TEST_P(ModifiersTest, EveryMask) {
  const Geometry g = Heads(2, 1, 64);
  ExpectCorrect(WithAll(RandomAttention({Neighborhood{}}, g, {{200, 200}, {1, 100}})));
  ExpectCorrect(WithAll(RandomAttention({SlidingTile{64, {4}, {{1}, {3}}, 9}}, g, {{272, 272}})));
  Attention sparse = RandomAttention({BlockSparse{32}}, g, {{200, 328}, {200, 328}});
  AddBlockMap(sparse, 0.3);
  ExpectCorrect(WithAll(sparse));
}

TEST_P(ModifiersTest, PositionsCountKeysThatLeftTheWindow) {
  const Attention a = RandomAttention(Causal({100, 4}), Heads(2, 1, 64), {{1, 1000}, {70, 600}});
  ExpectCorrect(Sloped(Biased(a, 0), true));
}

TEST_P(ModifiersTest, SplitKeys) {
  const Attention a = RandomAttention(Causal(), Heads(2, 1, 64), {{1, 9000}, {20, 3100}});
  ExpectCorrect(Biased(a, kOverQueries));
  ExpectCorrect(Dropped(a, 0.5));
}

TEST_P(ModifiersTest, SplitQueries) {
  ExpectCorrect(WithAll(RandomAttention({Dense{}}, Heads(1, 1, 64), {{2500, 40}})));
}

TEST_P(ModifiersTest, SoftcapAndAnyScale) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    for (const Operator& op : {Operator{Dense{.softcap = 2}}, {Dense{}, -0.1}, {Dense{}, 0}}) {
      const Attention a = RandomAttention(op, Heads(2, 1, 64, dtype), {{70, 136}});
      ExpectCorrect(WithAll(a));
      ExpectCorrect(Dropped(a, 0.2));
    }
  }
}

TEST_P(ModifiersTest, DroppingAllLeavesTheLse) {
  ExpectCorrect(Dropped(RandomAttention(Causal(), Heads(2, 1, 64), {{70, 136}}), 1));
}

// Models hide keys, and whole rows, with -inf or with their type's least value.
TEST_P(ModifiersTest, BiasThatHides) {
  constexpr int kKeys = 200;
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    for (const float hiding : {-INFINITY, -0x1.fep127F}) {
      SCOPED_TRACE(absl::StrCat(DTypeName(dtype), " ", hiding));
      Attention a = Biased(RandomAttention({Dense{}}, Heads(2, 1, 64, dtype), {{70, kKeys}}), 0);
      for (size_t i = 0; i < a.bias.size(); ++i) {
        if (i % kKeys < 130 || i / kKeys % 9 == 0) a.bias[i] = hiding;
      }
      ExpectCorrect(a);
    }
  }
}

TEST_P(ModifiersTest, NanInTheBiasOfUnseenKeysReachesNothing) {
  constexpr int kTokens = 136;
  Attention a = Biased(RandomAttention(Causal(), Heads(1, 1, 64), {{kTokens, kTokens}}), 0);
  for (size_t i = 0; i < a.bias.size(); ++i) {
    if (i % kTokens > i / kTokens) a.bias[i] = NAN;
  }
  ExpectCorrect(a);
}

TEST_P(ModifiersTest, LargestDim) {
  ExpectCorrect(WithAll(RandomAttention(Causal(), Heads(1, 1, kMaxDim), {{20, 100}})));
}

TEST_P(ModifiersTest, AKeptPlanTakesEachCallsOwn) {
  const Attention a = RandomAttention(Causal(), Heads(2, 1, 64), {{70, 136}});
  for (const Attention& call :
       {a, Dropped(a, 0.2), Dropped(a, 0.6), Biased(a, 0), Sloped(a, false), a}) {
    ExpectCorrect(call);
  }
}

ATTND_RUN_ON_ALL_BACKENDS(ModifiersTest);

}  // namespace
}  // namespace attnd::kernel_test
