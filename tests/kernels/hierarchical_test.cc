#include <algorithm>
#include <cmath>

#include "tests/kernels/fixture.h"
#include "tests/kernels/run.h"
#include "tests/kernels/shapes.h"

namespace attnd::kernel_test {
namespace {

class HierarchicalTest : public BackendTest {};

constexpr Hierarchical kFrames = {
    .keep_ratio = 0.25, .frame_tokens = 128, .keep_frames = 4, .sink_frames = 1, .near_frames = 2};

TEST_P(HierarchicalTest, EveryKernel) {
  for (const Geometry& g : EveryKernel(backend(), 2, 1)) {
    SCOPED_TRACE(Describe(g));
    ExpectCorrect(RandomAttention({kFrames}, g, {{128, 1280}}));
  }
}

TEST_P(HierarchicalTest, FirstChunkOneStageAndTwoStagesTogether) {
  ExpectCorrect(RandomAttention({kFrames}, Heads(2, 2, 64),
                                {{256, 256}, {256, 640}, {0, 128}, {640, 1920}, {3, 0}}));
}

TEST_P(HierarchicalTest, BlocksOfAnySize) {
  for (const int32_t block : {20, 96, 128, 192}) {
    SCOPED_TRACE(block);
    Hierarchical op = kFrames;
    op.block_size = block;
    op.frame_tokens = 2 * block;
    ExpectCorrect(RandomAttention({op}, Heads(2, 1, 64), {{2 * block, 18 * block}}));
  }
}

TEST_P(HierarchicalTest, RatiosAtTheExtremes) {
  for (const double ratio : {0.0, 0.01, 0.9, 1.0}) {
    for (const int32_t keep : {0, 2}) {
      const Hierarchical op{.keep_ratio = ratio, .frame_tokens = 128, .keep_frames = keep};
      ExpectCorrect(RandomAttention({op}, Heads(1, 1, 64), {{128, 1280}}));
    }
  }
}

TEST_P(HierarchicalTest, RaggedLengths) {
  ExpectCorrect(RandomAttention({kFrames}, Heads(2, 2, 64), {{72, 1100}, {200, 100}, {1, 999}}));
  ExpectCorrect(RandomAttention({kFrames}, Heads(2, 2, 64), {{72, 1152}}));
}

TEST_P(HierarchicalTest, RollingWindows) {
  for (const Window window : {Window{896, 128}, {512, 0}, {128, 128}}) {
    SCOPED_TRACE(window.tokens);
    Hierarchical op = kFrames;
    op.window = window;
    ExpectCorrect(RandomAttention({op}, Heads(2, 1, 64), {{256, 2048}, {128, 640}}));
    ExpectCorrect(RandomAttention({op}, Heads(2, 1, 64), {{100, 2021}}));
  }
}

TEST_P(HierarchicalTest, KeysOutsideTheWindowAreNotReadAndGetZeros) {
  Hierarchical op = kFrames;
  op.window = {512, 128};
  Attention a = RandomAttention({op}, Heads(2, 1, 64), {{128, 1280}});
  std::fill_n(&a.k[128 * 64], 640 * 64, NAN);
  std::fill_n(&a.v[128 * 64], 640 * 64, NAN);
  ExpectCorrect(a);
  const Gradients got = RunBackward(backend(), a).gradients;
  EXPECT_EQ(std::count(&got.d_k[128 * 64], &got.d_k[768 * 64], 0.F), 640 * 64);
  EXPECT_EQ(std::count(&got.d_v[128 * 64], &got.d_v[768 * 64], 0.F), 640 * 64);
}

TEST_P(HierarchicalTest, TiesGoToTheEarlierBlock) {
  const Hierarchical op{.keep_ratio = 0.1, .frame_tokens = 128, .keep_frames = 35};
  Attention a = RandomAttention({op}, Heads(1, 1, 64), {{128, 128 * 40}});
  std::fill(a.q.begin(), a.q.end(), 0.F);
  ExpectCorrect(a);
}

TEST_P(HierarchicalTest, MoreBlocksThanSharedMemoryHolds) {
  const Hierarchical op{.keep_ratio = 0.01, .frame_tokens = 640, .keep_frames = 40};
  ExpectCorrect(RandomAttention({op}, Heads(1, 1, 8), {{128, 64'000}}));
}

ATTND_RUN_ON_ALL_BACKENDS(HierarchicalTest);

}  // namespace
}  // namespace attnd::kernel_test
