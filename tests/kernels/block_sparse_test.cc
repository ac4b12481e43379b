#include <algorithm>
#include <cmath>

#include "tests/kernels/fixture.h"
#include "tests/kernels/shapes.h"

namespace attnd::kernel_test {
namespace {

class BlockSparseTest : public BackendTest {};

Attention Sparse(int32_t block, const Geometry& g, int batch, SequenceLengths lengths,
                 double density, bool shared = false) {
  Attention a = RandomAttention({BlockSparse{block}}, g, std::vector(batch, lengths));
  AddBlockMap(a, density, shared);
  return a;
}

TEST_P(BlockSparseTest, EveryKernel) {
  for (const Geometry& g : EveryKernel(backend(), 2, 1)) {
    SCOPED_TRACE(Describe(g));
    ExpectCorrect(Sparse(64, g, 1, {210, 900}, 0.25));
    ExpectCorrect(Sparse(128, g, 1, {140, 570}, 0.4));
  }
}

TEST_P(BlockSparseTest, BlocksOfAnySize) {
  for (const int32_t block : {1, 16, 50, 96, 192, 256, 1000}) {
    SCOPED_TRACE(block);
    ExpectCorrect(Sparse(block, Heads(3, 3, 64), 1, {300, 570}, 0.4));
  }
}

TEST_P(BlockSparseTest, BatchesWithTheirOwnMapsOrOne) {
  for (const bool shared : {false, true}) {
    ExpectCorrect(Sparse(64, Heads(4, 2, 64), 3, {130, 300}, 0.5, shared));
  }
}

TEST_P(BlockSparseTest, EmptyAndFullMaps) {
  for (const int32_t block : {64, 128}) {
    for (const double density : {0.0, 1.0}) {
      ExpectCorrect(Sparse(block, Heads(1, 1, 64), 1, {200, 2600}, density));
    }
    ExpectCorrect(Sparse(block, Heads(1, 1), 2, {5, 0}, 1));
  }
}

TEST_P(BlockSparseTest, SplitLists) {
  for (const int32_t block : {64, 128}) {
    ExpectCorrect(Sparse(block, Heads(1, 1, 64), 1, {200, 20'000}, 0.03));
  }
}

// Below zero, across it and above it. A weight overflows if a kernel misses one of the leaps.
TEST_P(BlockSparseTest, ScoresThatLeap) {
  for (const Geometry& g : EveryKernel(backend(), 1, 1)) {
    for (const int32_t block : {64, 128, 192}) {
      SCOPED_TRACE(absl::StrCat(Describe(g), " in blocks of ", block));
      Attention a = Sparse(block, g, 1, {100, 800}, 1);
      a.d_out.clear();
      for (int query = 0; query < 100; ++query) {
        a.q[query * g.key_dim] = query % 3 == 0 ? std::round(std::sqrt(g.key_dim)) : 0;
      }
      for (int key = 0; key < 800; ++key) a.k[key * g.key_dim] = std::floor(key / 200.F) * 96 - 160;
      ExpectCorrect(a);
    }
  }
}

TEST_P(BlockSparseTest, ManyTilesForEachMultiprocessor) {
  ExpectCorrect(Sparse(64, Heads(30, 3, 64), 10, {70, 400}, 0.15));
}

TEST_P(BlockSparseTest, NanInUnusedSlots) {
  for (const int32_t block : {24, 64, 128}) {
    SCOPED_TRACE(block);
    Attention a = Sparse(block, Heads(2, 2), 1, {200, 9 * block - 3}, 0.6);
    a.call.block_sizes = {block, 17, 0, 1, block - 1, block, 9, 20, block};
    for (int key = 0; key < a.call.sequences[0].keys; ++key) {
      if (key % block < a.call.block_sizes[key / block]) continue;
      std::fill_n(&a.k[key * 256], 256, NAN);
      std::fill_n(&a.v[key * 256], 256, NAN);
    }
    ExpectCorrect(a);
  }
}

ATTND_RUN_ON_ALL_BACKENDS(BlockSparseTest);

}  // namespace
}  // namespace attnd::kernel_test
