// The tuned kernels against the plain ones, at sizes that take the oracle too long.

#include "tests/kernels/run.h"
#include "tests/kernels/shapes.h"

namespace attnd::kernel_test {
namespace {

class FullSizeTest : public ::testing::TestWithParam<CodePath> {
 protected:
  void SetUp() override {
    auto tuned = OpenBackend("cuda", {.code_path = GetParam()});
    if (absl::IsFailedPrecondition(tuned.status())) GTEST_SKIP() << tuned.status().message();
    ASSERT_TRUE(tuned.ok()) << tuned.status();
    tuned_ = *std::move(tuned);
    plain_ = OpenBackend("cuda", {.code_path = CodePath::kPlain}).value();
  }

  // A race would show as bits that change from run to run.
  template <typename Run>
  void ExpectAgreement(const Attention& a, Run run) {
    const Result got = run(*tuned_, a);
    EXPECT_TRUE(IsClose(got, run(*plain_, a), a.call.geometry.dtype));
    for (int repeat = 0; repeat < 2; ++repeat) EXPECT_TRUE(HasSameBits(run(*tuned_, a), got));
  }

  // Two runs sum in different orders, but differ by no more than some last bits.
  void ExpectGradientsToAgree(const Attention& a) {
    const DType dtype = a.call.geometry.dtype;
    const Gradients got = RunBackward(*tuned_, a).gradients;
    EXPECT_TRUE(IsClose(got, RunBackward(*plain_, a).gradients, dtype));
    const Gradients again = RunBackward(*tuned_, a).gradients;
    for (const auto tensor : {&Gradients::d_q, &Gradients::d_k, &Gradients::d_v}) {
      EXPECT_LT(Error(again.*tensor, got.*tensor), Tolerance(dtype) / 2);
    }
  }

  static Result Paged(Backend& backend, const Attention& a) { return RunPaged(backend, a); }

 private:
  std::unique_ptr<Backend> tuned_;
  std::unique_ptr<Backend> plain_;
};

TEST_P(FullSizeTest, WanChunk) {
  Attention a = RandomAttention({Dense{}}, Heads(12, 12), {{4608, 32'256}});
  ExpectAgreement(a, RunForward);
  for (const int32_t block : {64, 128}) {
    a.call.op = {
        Hierarchical{.keep_ratio = 0.12, .block_size = block, .sink_frames = 1, .near_frames = 2}};
    ExpectAgreement(a, Paged);
  }
}

TEST_P(FullSizeTest, CausalPrefill) {
  ExpectAgreement(RandomAttention(Causal(), Heads(8, 2), {{8192, 8192}, {3000, 5000}}), Paged);
}

TEST_P(FullSizeTest, Decode) {
  std::vector<SequenceLengths> sequences = {{1, 131'072}};
  for (int n = 0; n < 40; ++n) sequences.push_back({1 + n % 3, 700 + 61 * n});
  ExpectAgreement(RandomAttention(Causal(), Heads(8, 2), sequences), Paged);
}

TEST_P(FullSizeTest, BlockSparse) {
  Attention a = RandomAttention({BlockSparse{}}, Heads(2, 2), {{49'152, 49'152}});
  AddBlockMap(a, 1.0 / 12);
  ExpectAgreement(a, RunForward);
}

TEST_P(FullSizeTest, VideoSparse) {
  const Attention a = RandomAttention({VideoSparse{64}}, Heads(2, 1), {{49'152, 49'152}});
  ExpectAgreement(a, RunForward);
  ExpectGradientsToAgree(a);
}

// The running sums of five heads take two rounds.
TEST_P(FullSizeTest, Moba) {
  Attention a = RandomAttention({Moba{1040, 6}}, Heads(5, 1), {{29'120, 29'120}, {999, 3000}});
  ExpectAgreement(a, RunForward);
  a.call.op = {Moba{208}};
  ExpectAgreement(a, RunForward);
  ExpectGradientsToAgree(a);
}

TEST_P(FullSizeTest, WanChunkBackward) {
  Attention a = RandomAttention({Dense{}}, Heads(2, 2), {{4608, 32'256}});
  ExpectGradientsToAgree(a);
  for (const int32_t block : {64, 128}) {
    a.call.op = {
        Hierarchical{.keep_ratio = 0.12, .block_size = block, .sink_frames = 1, .near_frames = 2}};
    ExpectGradientsToAgree(a);
  }
}

TEST_P(FullSizeTest, CausalBackward) {
  ExpectGradientsToAgree(
      RandomAttention(Causal(), Heads(8, 4, 64, DType::kFloat16), {{8192, 8192}, {3000, 5000}}));
}

TEST_P(FullSizeTest, BlockSparseBackward) {
  Attention a = RandomAttention({BlockSparse{}}, Heads(2, 1), {{49'152, 49'152}});
  AddBlockMap(a, 1.0 / 12);
  ExpectGradientsToAgree(a);
}

TEST_P(FullSizeTest, NarrowNeighborhoodsOfMoreThan65535Sequences) {
  std::vector<SequenceLengths> sequences(66'000, {1, 2});
  sequences.push_back({30'000, 30'000});
  const Attention a = RandomAttention({Neighborhood{}}, Heads(2, 1, 64), sequences);
  ExpectAgreement(a, RunForward);
  ExpectGradientsToAgree(a);
}

INSTANTIATE_TEST_SUITE_P(, FullSizeTest, ::testing::Values(CodePath::kBest, CodePath::kPortable),
                         [](const auto& info) {
                           return info.param == CodePath::kBest ? "cuda" : "cuda_portable";
                         });

}  // namespace
}  // namespace attnd::kernel_test
