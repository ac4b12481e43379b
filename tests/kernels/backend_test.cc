// What a Backend promises besides the values of its operators.

#include <algorithm>

#include "gmock/gmock.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/oracle.h"
#include "tests/kernels/run.h"
#include "tests/kernels/shapes.h"

namespace attnd::kernel_test {
namespace {

using ::testing::HasSubstr;

class ContractTest : public BackendTest {};

const Hierarchical kFrames{.keep_ratio = 0.3, .frame_tokens = 128, .keep_frames = 3};

TEST_P(ContractTest, ASequenceHasTheSameBitsInAnyBatch) {
  for (Attention batch :
       {RandomAttention(Causal(), Heads(4, 1),
                        {{1, 9000}, {1, 70}, {150, 2600}, {5, 900}, {17, 17}}),
        RandomAttention(Causal(), Heads(3, 1, 40, DType::kFloat32), {{1, 2000}, {30, 99}, {1, 5}}),
        RandomAttention({kFrames}, Heads(2, 2), {{128, 3840}, {128, 128}, {256, 1024}})}) {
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

TEST_P(ContractTest, SinkKeysReplaceTheStoredOnes) {
  Hierarchical frames = kFrames;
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
      RandomAttention({kFrames}, Heads(2, 2, 64), std::vector(40, SequenceLengths{128, 1024}));
  EXPECT_TRUE(HasSameBits(RunForward(**small, a), RunForward(backend(), a)));
}

TEST_P(ContractTest, ASequenceTooBigForScratchMemoryIsRefused) {
  for (const int32_t tokens : {1 << 20, kMaxTokens - 1}) {
    const ForwardCall call{.op = {Hierarchical{.block_size = 1}},
                           .geometry = Heads(kMaxHeads, 1),
                           .sequences = {{tokens, tokens + 1}}};
    const absl::Status status = backend().Admit(call);
    EXPECT_EQ(status.code(), absl::StatusCode::kResourceExhausted);
    EXPECT_THAT(std::string(status.message()), HasSubstr("scratch"));
  }
}

TEST_P(ContractTest, TooMuchMemoryIsRefusedAndHarmless) {
  EXPECT_EQ(backend().Allocate(MemoryKind::kDevice, int64_t{1} << 60).status().code(),
            absl::StatusCode::kResourceExhausted);
  ExpectCorrect(RandomAttention(Causal(), Heads(1, 1), {{5, 5}}));
}

ATTND_RUN_ON_ALL_BACKENDS(ContractTest);

TEST(OpenBackendTest, RefusesOtherNames) {
  for (const char* device : {"", "gpu", "cuda:", "cuda:-1", "cuda:x"}) {
    EXPECT_EQ(OpenBackend(device).status().code(), absl::StatusCode::kInvalidArgument) << device;
  }
  EXPECT_EQ(OpenBackend("cuda:999").status().code(), absl::StatusCode::kFailedPrecondition);
}

TEST(OpenBackendTest, AutoTakesAGpuIfThereIsOne) {
  const auto backend = OpenBackend("auto", {.scratch_bytes = 1 << 20});
  ASSERT_TRUE(backend.ok()) << backend.status();
  EXPECT_EQ((*backend)->info().is_gpu, OpenBackend("cuda", {.scratch_bytes = 1 << 20}).ok());
}

}  // namespace
}  // namespace attnd::kernel_test
