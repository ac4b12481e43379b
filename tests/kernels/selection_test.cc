// video_sparse and moba, forward and backward.

#include <algorithm>
#include <cmath>
#include <random>

#include "tests/kernels/fixture.h"
#include "tests/kernels/oracle.h"
#include "tests/kernels/run.h"
#include "tests/kernels/shapes.h"

namespace attnd::kernel_test {
namespace {

Attention Gated(Attention a) {
  std::mt19937 random(7);
  a.gate = Normal(std::ssize(a.d_out), a.call.geometry.dtype, random);
  a.call.has_gate = true;
  return a;
}

void ExpectSameBitsAlone(Backend& backend, const Attention& batch) {
  const Result together = RunForward(backend, batch);
  for (size_t n = 0; n < batch.call.sequences.size(); ++n) {
    EXPECT_TRUE(HasSameBits(RunForward(backend, Alone(batch, n)), ShareOf(together, batch, n)));
  }
}

class VideoSparseTest : public BackendTest {};

TEST_P(VideoSparseTest, EveryKernel) {
  for (const Geometry& g : EveryKernel(backend(), 4, 2)) {
    SCOPED_TRACE(Describe(g));
    ExpectCorrect(Gated(RandomAttention({VideoSparse{2}}, g, {{130, 400}})));
  }
}

TEST_P(VideoSparseTest, EverySelectionAtTheLargestDim) {
  const Hierarchical frames{.keep_ratio = 0.5, .frame_tokens = 64};
  for (const Operator& op : {Operator{VideoSparse{2}}, {Moba{64, 2}}, {frames}}) {
    SCOPED_TRACE(KindName(op));
    ExpectCorrect(RandomAttention(op, Heads(1, 1, kMaxDim), {{64, 256}}));
  }
}

TEST_P(VideoSparseTest, PackedRaggedAndEmpty) {
  const Attention a = RandomAttention({VideoSparse{3}}, Heads(2, 1, 64),
                                      {{70, 500}, {0, 64}, {5, 0}, {300, 100}, {1, 1}});
  ExpectCorrect(a);
  ExpectCorrect(Gated(a));
}

TEST_P(VideoSparseTest, BlocksOfAnySize) {
  for (const int32_t block : {1, 20, 128, 200, 5000}) {
    SCOPED_TRACE(block);
    ExpectCorrect(Gated(RandomAttention({VideoSparse{2, block}}, Heads(2, 1, 64), {{150, 700}})));
  }
}

TEST_P(VideoSparseTest, MoreBlocksThanRegistersHold) {
  ExpectCorrect(RandomAttention({VideoSparse{30, 2}}, Heads(1, 1, 8), {{9, 2500}}));
}

TEST_P(VideoSparseTest, NanInUnusedSlotsReachesNothing) {
  Attention a = Gated(RandomAttention({VideoSparse{3}}, Heads(2, 2, 64), {{150, 350}, {150, 350}}));
  a.call.block_sizes = {64, 17, 63, 1, 48, 64};
  a.call.query_block_sizes = {5, 1, 64};
  for (int token = 0; token < 700; ++token) {
    if (token % 350 % 64 < a.call.block_sizes[token % 350 / 64]) continue;
    std::fill_n(&a.k[token * 128], 128, NAN);
    std::fill_n(&a.v[token * 128], 128, NAN);
  }
  ExpectCorrect(a);
}

TEST_P(VideoSparseTest, TiesGoToTheEarlierBlock) {
  Attention a = RandomAttention({VideoSparse{2}}, Heads(1, 1, 64), {{128, 640}});
  std::fill(a.q.begin(), a.q.end(), 0.F);
  ExpectCorrect(a);
}

// Blocks are ranked before they are scaled. A large scale makes the coarse weights far from even.
TEST_P(VideoSparseTest, AnyScale) {
  for (const double scale : {-0.5, 0.0, 3.0}) {
    SCOPED_TRACE(scale);
    ExpectCorrect(Gated(RandomAttention({VideoSparse{2, 4}, scale},
                                        Heads(2, 1, 16, DType::kFloat32), {{300, 300}})));
  }
}

TEST_P(VideoSparseTest, ASequenceHasTheSameBitsInAnyBatch) {
  ExpectSameBitsAlone(backend(), Gated(RandomAttention({VideoSparse{4}}, Heads(2, 1),
                                                       {{64, 5000}, {700, 700}, {3, 70}})));
}

ATTND_RUN_ON_ALL_BACKENDS(VideoSparseTest);

class MobaTest : public BackendTest {};

TEST_P(MobaTest, EveryKernel) {
  for (const Geometry& g : EveryKernel(backend(), 2, 1)) {
    SCOPED_TRACE(Describe(g));
    ExpectCorrect(RandomAttention({Moba{.chunk_tokens = 96, .top_k = 2}}, g, {{330, 330}}));
  }
}

TEST_P(MobaTest, ChunksOfAnySize) {
  for (const int32_t chunk : {1, 7, 32, 64, 150, 5000}) {
    for (const Moba& op : {Moba{chunk, 3}, Moba{chunk}}) {
      SCOPED_TRACE(absl::StrCat(chunk, " tokens, top ", op.top_k));
      ExpectCorrect(RandomAttention({op}, Heads(2, 2, 64), {{70, 400}}));
    }
  }
}

TEST_P(MobaTest, PackedRaggedAndEmpty) {
  for (const Moba& op : {Moba{50, 1}, Moba{50, 2}, Moba{50}}) {
    ExpectCorrect(RandomAttention({op, -0.2}, Heads(2, 1, 64),
                                  {{410, 410}, {0, 64}, {5, 0}, {1, 300}, {200, 120}, {1, 1}}));
  }
}

TEST_P(MobaTest, Thresholds) {
  for (const double threshold : {0.0, 0.1, 0.6, 1.0}) {
    SCOPED_TRACE(threshold);
    ExpectCorrect(RandomAttention({Moba{.chunk_tokens = 32, .threshold = threshold}},
                                  Heads(1, 1, 64), {{300, 300}}));
  }
}

TEST_P(MobaTest, TiesGoToTheEarlierChunk) {
  for (const Moba& op : {Moba{64, 2}, Moba{64, 0, 0.3}, Moba{64, 0, 0}}) {
    Attention a = RandomAttention({op}, Heads(1, 1, 64), {{128, 640}});
    // First only two chunks differ from the rest, and then all scores are zero.
    for (int chunk = 3; chunk < 10; ++chunk) {
      std::copy_n(&a.k[2 * 64 * 64], 64 * 64, &a.k[chunk * 64 * 64]);
    }
    ExpectCorrect(a);
    std::fill(a.q.begin(), a.q.end(), 0.F);
    ExpectCorrect(a);
  }
}

TEST_P(MobaTest, MoreQueriesThanAWindow) {
  ExpectCorrect(RandomAttention({Moba{40, 2}}, Heads(1, 1, 64), {{2200, 2200}}));
}

// Such a query scores nothing, and here has no chunk of its own either.
TEST_P(MobaTest, ANanQuerySpoilsOnlyItsOwnResult) {
  for (const Moba& op : {Moba{64, 2}, Moba{64}}) {
    Attention a = RandomAttention({op}, Heads(1, 1, 64), {{300, 200}});
    const Result want = Oracle(a);
    a.q[0] = NAN;
    Result got = RunForward(backend(), a);
    EXPECT_TRUE(std::isnan(got.out[0]));
    std::copy_n(want.out.begin(), 64, got.out.begin());
    got.lse[0] = want.lse[0];
    EXPECT_TRUE(IsClose(got, want, DType::kBFloat16));
  }
}

TEST_P(MobaTest, ASequenceHasTheSameBitsInAnyBatch) {
  for (const Moba& op : {Moba{100, 3}, Moba{100}, Moba{9}}) {
    ExpectSameBitsAlone(backend(),
                        RandomAttention({op}, Heads(2, 1), {{64, 3000}, {700, 700}, {3, 70}}));
  }
}

ATTND_RUN_ON_ALL_BACKENDS(MobaTest);

}  // namespace
}  // namespace attnd::kernel_test
