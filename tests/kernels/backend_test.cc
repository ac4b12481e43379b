// What a Backend promises besides the values of its operators.

#include <omp.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <tuple>

#include "gmock/gmock.h"
#include "tests/kernels/arena.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/oracle.h"
#include "tests/kernels/run.h"
#include "tests/kernels/shapes.h"

namespace attnd::kernel_test {
namespace {

using ::testing::HasSubstr;

class ContractTest : public BackendTest {};

const Hierarchical kFewFrames{.keep_ratio = 0.3, .frame_tokens = 128, .keep_frames = 3};

TEST_P(ContractTest, ASequenceHasTheSameBitsInAnyBatch) {
  for (Attention batch :
       {RandomAttention(Causal(), Heads(4, 1),
                        {{1, 9000}, {1, 70}, {150, 2600}, {5, 900}, {17, 17}}),
        RandomAttention(Causal(), Heads(3, 1, 40, DType::kFloat32), {{1, 2000}, {30, 99}, {1, 5}}),
        RandomAttention({kFewFrames}, Heads(2, 2), {{128, 3840}, {128, 128}, {256, 1024}})}) {
    // Huge scores in one sequence send a whole warp down another branch.
    const Geometry& g = batch.call.geometry;
    const int64_t token = g.query_heads * g.key_dim;
    for (int64_t i = 0; i < token; ++i)
      batch.q[batch.call.sequences[0].queries * token + i] *= 4096;

    const Result stateless = RunForward(backend(), batch);
    const Result paged = RunPaged(backend(), batch);
    for (size_t n = 0; n < batch.call.sequences.size(); ++n) {
      EXPECT_TRUE(
          HasSameBits(RunForward(backend(), Alone(batch, n)), ShareOf(stateless, batch, n)));
      EXPECT_TRUE(HasSameBits(RunPaged(backend(), Alone(batch, n)), ShareOf(paged, batch, n)));
    }
  }
}

// Alone, a sequence's parts are shared out and merged. In a full batch one worker folds them all.
TEST_P(ContractTest, DecodeHasTheSameBitsInAFullBatch) {
  if (!backend().info().is_gpu) GTEST_SKIP() << "The CPU does not cut decode into parts.";
  for (const int32_t dim : {40, 128, 256}) {
    std::vector<SequenceLengths> sequences = {{1, 20'000}};
    for (int n = 0; n < 50; ++n) sequences.push_back({1 + n % 2, 1500 - 13 * n});
    Attention batch = RandomAttention(Causal(), Heads(8, 4, dim), sequences);
    batch.d_out.clear();
    const Result paged = RunPaged(backend(), batch);
    for (const size_t n : {0, 1, 2, 25, 50}) {
      const Attention alone = Alone(batch, n);
      EXPECT_TRUE(HasSameBits(RunPaged(backend(), alone), ShareOf(paged, batch, n)))
          << dim << " " << n;
      EXPECT_TRUE(IsClose(ShareOf(paged, batch, n), Oracle(alone), DType::kBFloat16));
    }
  }
}

// On Hopper the kernel that attends stores these steps' keys itself: in one page or two, in a
// tile's last part or its last two. The second run is a model's next layer, which reuses the plan
// and finds its pages with the launch, or in pinned memory if they are many.
TEST_P(ContractTest, DecodeStoresItsNewKeysAndReusesItsPlan) {
  const std::vector<SequenceLengths> few = {{1, 1}, {1, 65}, {5, 258}, {16, 520}, {2, 1025}};
  std::vector<SequenceLengths> many = few;
  many.resize(backend().info().is_gpu ? 40 : 6, {1, 1000});
  for (const auto& [op, geometry, sequences] :
       {std::tuple(Causal(), Heads(4, 1, 128), few), std::tuple(Causal(), Heads(4, 2, 40), many),
        std::tuple(Causal({3, 70}), Heads(2, 2, 256), few),
        std::tuple(Operator{Dense{}}, Heads(128, 1, 64), std::vector<SequenceLengths>{{1, 600}})}) {
    for (const uint32_t seed : {1, 2}) {
      Attention layer = RandomAttention(op, geometry, sequences, seed);
      layer.d_out.clear();
      EXPECT_TRUE(IsClose(RunPaged(backend(), layer), Oracle(layer), geometry.dtype))
          << Describe(geometry) << ", layer " << seed;
    }
  }
}

// --gtest_random_seed draws other shapes.
TEST_P(ContractTest, RandomShapes) {
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  const auto up_to = [&](int32_t most) { return 1 + static_cast<int32_t>(random() % most); };
  const auto dim = [&] { return up_to(4) == 1 ? 1 + up_to(255) : 8 * up_to(32); };
  for (int round = 0; round < (backend().info().is_gpu ? 100 : 4); ++round) {
    Geometry g =
        Heads(0, up_to(3), dim(),
              std::array{DType::kFloat32, DType::kFloat16, DType::kBFloat16}[random() % 3]);
    g.query_heads = g.kv_heads * up_to(3);
    if (up_to(2) == 1) g.value_dim = dim();
    std::vector<SequenceLengths> sequences(up_to(3));
    for (auto& [queries, keys] : sequences) {
      queries = up_to(2) == 1 ? up_to(4) : up_to(280);
      keys = queries + up_to(queries <= 4 ? 2500 : 150);
    }
    const Operator op =
        std::array{Causal(), Operator{Dense{}}, Causal({1 + up_to(300), up_to(70) - 1}),
                   Operator{Dense{.softcap = 20}}}[random() % 4];
    SCOPED_TRACE(absl::StrCat("round ", round, ": ", Describe(g)));
    const Attention batch = RandomAttention(op, g, sequences, random());
    ExpectCorrect(batch);
    const size_t n = random() % sequences.size();
    EXPECT_TRUE(HasSameBits(RunForward(backend(), Alone(batch, n)),
                            ShareOf(RunForward(backend(), batch), batch, n)));
  }
}

TEST_P(ContractTest, GradientsAgreeWithFiniteDifferences) {
  constexpr float kStep = 1.F / 64;
  const auto dot = [](const std::vector<float>& a, const std::vector<float>& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus<>(),
                              std::multiplies<double>());
  };
  const Geometry g{DType::kFloat32, 4, 2, 12, 5};
  std::mt19937 random(6);
  for (const Operator& op : {Causal({50, 3}), Operator{Dense{.softcap = 1.5}, 0.4},
                             Operator{BlockSparse{16}}, Operator{Neighborhood{}}}) {
    SCOPED_TRACE(KindName(op));
    Attention a = RandomAttention(op, g, {{70, 300}, {70, 300}}, random());
    if (std::holds_alternative<BlockSparse>(op.kind)) AddBlockMap(a, 0.7);
    const Gradients got = RunBackward(backend(), a).gradients;
    for (const auto& [input, gradient] : {std::pair{&Attention::q, &got.d_q},
                                          {&Attention::k, &got.d_k},
                                          {&Attention::v, &got.d_v}}) {
      const std::vector<float> direction = Normal(std::ssize(*gradient), g.dtype, random);
      const auto loss = [&, input = input](float step) {
        Attention moved = a;
        for (size_t i = 0; i < direction.size(); ++i) (moved.*input)[i] += step * direction[i];
        const Result result = RunForward(backend(), moved);
        return dot(result.out, a.d_out) + dot(result.lse, a.d_lse);
      };
      EXPECT_NEAR((loss(kStep) - loss(-kStep)) / (2 * kStep), dot(*gradient, direction),
                  2e-3 * std::sqrt(dot(*gradient, *gradient)));
    }
  }
}

TEST_P(ContractTest, AMissingGradientOfLseIsZeros) {
  Attention a = RandomAttention(Causal(), Heads(2, 1), {{150, 200}});
  a.d_lse.clear();
  ExpectCorrect(a);
}

// The last of many sequences lies past element 2^31 of every tensor. The others are zeros.
TEST_P(ContractTest, MoreThanTwoBillionElements) {
  Attention a = RandomAttention(Causal(), Heads(32, 32), {{100, 100}});
  a.d_lse.clear();
  const int64_t size = std::ssize(a.q);
  const int64_t before = CeilDiv(int64_t{1} << 31, size);
  const int64_t bytes = 2 * (before + 1) * size;
  if (!backend().info().is_gpu || backend().FreeBytes().value() < 11 * bytes) {
    GTEST_SKIP() << "This needs a GPU with 48 GB free.";
  }
  Arena arena(backend());
  const auto input = [&](const std::vector<float>& last) {
    std::byte* all = arena.Nans(bytes);
    ExpectOk(backend().Fill(Lane::kCompute, all, 0, bytes));
    arena.CopyNow(all + 2 * before * size, arena.Put(last, DType::kBFloat16), 2 * size);
    return all;
  };
  const int64_t rows = size / a.call.geometry.key_dim;
  auto* lse = reinterpret_cast<float*>(arena.Nans(4 * (before + 1) * rows));
  BackwardCall call{.forward = a.call,
                    .gradients = {.d_out = input(a.d_out),
                                  .d_q = arena.Nans(bytes),
                                  .d_k = arena.Nans(bytes),
                                  .d_v = arena.Nans(bytes)}};
  call.forward.sequences.resize(before + 1, a.call.sequences[0]);
  call.forward.tensors = {input(a.q), input(a.k), input(a.v), arena.Nans(bytes), lse};
  call.workspace = arena.Nans(backend().WorkspaceBytes(call).value());
  ExpectOk(backend().Forward(call.forward));
  ExpectOk(backend().Backward(call));

  const auto result_of = [&](int64_t sequence) -> Result {
    const auto get = [&](const std::byte* all) {
      return arena.Get(all + 2 * sequence * size, size, DType::kBFloat16);
    };
    return {get(call.forward.tensors.out),
            arena.Get(lse + sequence * rows, rows, DType::kFloat32),
            {get(call.gradients.d_q), get(call.gradients.d_k), get(call.gradients.d_v)}};
  };
  const Result want = Oracle(a);
  EXPECT_TRUE(IsClose(result_of(before), want, DType::kBFloat16));
  EXPECT_TRUE(IsClose(result_of(before).gradients, want.gradients, DType::kBFloat16));
  const std::vector<float> zeros(size);
  EXPECT_TRUE(IsClose(result_of(0).gradients, {zeros, zeros, zeros}, DType::kBFloat16));
}

TEST_P(ContractTest, SinkKeysReplaceTheStoredOnes) {
  Hierarchical frames = kFewFrames;
  frames.window = {640, 128};
  for (const Operator& op : {Causal({200, 70}), Operator{frames}}) {
    const Attention old = RandomAttention(op, Heads(2, 2, 64), {{128, 1280}, {256, 256}});
    const int64_t sink_floats = int64_t{WindowOf(op).sink_tokens} * 128;
    std::vector<float> sink_k = RandomAttention(op, Heads(2, 2, 64), {{0, 256}}, 9).k;
    sink_k.resize(2 * sink_floats);
    Attention moved = old;
    std::copy_n(sink_k.begin(), sink_floats, moved.k.begin());
    std::copy_n(sink_k.begin() + sink_floats, sink_floats, moved.k.begin() + 1280 * 128);
    EXPECT_TRUE(IsClose(RunPaged(backend(), old, sink_k), Oracle(moved), DType::kBFloat16));
  }
}

TEST_P(ContractTest, ABatchTooBigForScratchMemoryRunsInPieces) {
  const auto small = Open(200 << 10);
  ASSERT_TRUE(small.ok()) << small.status();
  const Attention a =
      RandomAttention({kFewFrames}, Heads(2, 2, 64), std::vector(40, SequenceLengths{128, 1024}));
  const Result got = RunBackward(**small, a);
  const Result want = RunBackward(backend(), a);
  EXPECT_TRUE(HasSameBits(got, want));
  EXPECT_TRUE(IsClose(got.gradients, want.gradients, DType::kBFloat16));
}

TEST_P(ContractTest, ASequenceTooBigForScratchMemoryIsRefused) {
  for (const int32_t tokens : {1 << 20, kMaxTokens - 1}) {
    const ForwardCall call{.op = {Hierarchical{.block_size = 1}},
                           .geometry = Heads(kMaxHeads, 1),
                           .sequences = {{tokens, tokens + 1}}};
    const absl::Status status = backend().Admit(call);
    EXPECT_EQ(status.code(), absl::StatusCode::kResourceExhausted);
    EXPECT_THAT(std::string(status.message()), HasSubstr("scratch"));
    EXPECT_EQ(backend().WorkspaceBytes(BackwardCall{call}).status().code(), status.code());
  }
}

TEST_P(ContractTest, TooMuchMemoryIsRefusedAndHarmless) {
  EXPECT_EQ(backend().Allocate(MemoryKind::kDevice, int64_t{1} << 60).status().code(),
            absl::StatusCode::kResourceExhausted);
  ExpectCorrect(RandomAttention(Causal(), Heads(1, 1), {{5, 5}}));
}

ATTND_RUN_ON_ALL_BACKENDS(ContractTest);

// The number of threads decides how many slices a tile has.
TEST(CpuBackendTest, TheNumberOfThreadsChangesNoBits) {
  const auto cpu = OpenBackend("cpu", {.scratch_bytes = 1 << 20}).value();
  Attention attention = RandomAttention({Dense{.causal = true, .window = {150, 3}}},
                                        {DType::kFloat32, 1, 1, 16, 16}, {{384, 500}});
  attention.d_out.clear();
  const int before = omp_get_max_threads();
  std::vector<Result> results;
  for (const int threads : {1, 3, 6}) {
    omp_set_num_threads(threads);
    results.push_back(RunForward(*cpu, attention));
  }
  omp_set_num_threads(before);
  EXPECT_TRUE(HasSameBits(results[0], results[1]));
  EXPECT_TRUE(HasSameBits(results[0], results[2]));
}

}  // namespace
}  // namespace attnd::kernel_test
