// neighborhood and sliding_tile.

#include <algorithm>
#include <cmath>
#include <random>

#include "tests/kernels/fixture.h"
#include "tests/kernels/oracle.h"
#include "tests/kernels/run.h"
#include "tests/kernels/shapes.h"

namespace attnd::kernel_test {
namespace {

class GridTest : public BackendTest {};

TEST_P(GridTest, EveryKernel) {
  for (const Geometry& g : EveryKernel(backend(), 2, 1)) {
    SCOPED_TRACE(Describe(g));
    ExpectCorrect(RandomAttention({Neighborhood{}}, g, {{300, 300}, {1, 500}, {0, 0}, {5, 5}}));
    ExpectCorrect(RandomAttention({SlidingTile{192, {4}, {{1}, {2}}, 9}}, g, {{800, 800}}));
  }
}

TEST_P(GridTest, OneAxis) {
  for (const bool shift : {false, true}) {
    for (const auto& [size, dilation] :
         {std::pair{1, 1}, {8, 1}, {400, 1}, {33, 3}, {4, 64}, {5, 100}, {3, 2000}}) {
      SCOPED_TRACE(absl::StrCat(shift, " ", size, " ", dilation));
      const Neighborhood op{.size = {size}, .dilation = {dilation}, .shift_borders = shift};
      ExpectCorrect(
          RandomAttention({op}, Heads(1, 1, 64), {{701, 701}, {70, 1000}, {1, 900}, {3, 3}}));
    }
  }
}

// A GPU has kernels for these, which take 16 to 64 tokens at a time, and the halo around them.
TEST_P(GridTest, NarrowWindowsOnOneAxis) {
  std::mt19937 random(7);
  const auto up_to = [&](int32_t most) { return static_cast<int32_t>(random() % most) + 1; };
  for (const int32_t dim : {64, 128, 256}) {
    for (const int32_t size : {2, 11, 18, 37, 65}) {
      for (const bool shift : {false, true}) {
        const Neighborhood op{.size = {size}, .dilation = {up_to(3)}, .shift_borders = shift};
        SCOPED_TRACE(absl::StrCat(dim, " ", size, " ", op.dilation[0], " ", shift));
        const int32_t keys = 65 * op.dilation[0] + up_to(size);
        ExpectCorrect(RandomAttention({op}, Heads(2, up_to(2), dim),
                                      {{keys, keys}, {0, 9}, {up_to(40), 150}, {17, 17}, {1, 1}}));
      }
    }
  }
}

TEST_P(GridTest, NanInANeighbourStaysOutOfTheHalo) {
  Attention a = RandomAttention({Neighborhood{}}, Heads(1, 1, 64), {{9, 9}, {70, 70}, {9, 9}});
  const Result want = ShareOf(Oracle(a), a, 1);
  for (std::vector<float>* tensor : {&a.q, &a.k, &a.v, &a.d_out}) {
    std::fill_n(tensor->begin(), 9 * 64, NAN);
    std::fill_n(tensor->rbegin(), 9 * 64, NAN);
  }
  const Result got = ShareOf(RunBackward(backend(), a), a, 1);
  EXPECT_TRUE(IsClose(got, want, DType::kBFloat16));
  EXPECT_TRUE(IsClose(got.gradients, want.gradients, DType::kBFloat16));
}

TEST_P(GridTest, RandomGrids) {
  std::mt19937 random(5);
  const auto up_to = [&](int32_t most) { return static_cast<int32_t>(random() % most) + 1; };
  for (int trial = 0; trial < 40; ++trial) {
    SCOPED_TRACE(trial);
    Neighborhood op{.shift_borders = trial % 2 == 0};
    const int axes = 2 + trial / 2 % 2;
    int32_t keys = 1;
    for (int axis = 0; axis < axes; ++axis) {
      op.grid.push_back(up_to(axes == 3 ? 11 : axis == 0 ? 12 : 90));
      op.size.push_back(up_to(trial % 5 == 0 ? 100 : 8));
      op.dilation.push_back(trial % 5 == 0 ? 1 : up_to(3));
      keys *= op.grid.back();
    }
    ExpectCorrect(RandomAttention({op}, Heads(1, 1, 64), {{keys, keys}, {up_to(keys), keys}}));
  }
}

TEST_P(GridTest, TilesOfAnySizeWithTextAndNanPadding) {
  for (const int32_t tile : {5, 32, 64, 128}) {
    for (const int32_t text : {0, 70}) {
      SCOPED_TRACE(absl::StrCat(tile, " ", text));
      const SlidingTile op{tile, {2, 1, 4}, {{1, 1, 3}, {2, 3, 1}, {1, 1, 2}}, text};
      const int32_t real = 8 * tile + text;
      Attention a = RandomAttention({op}, Heads(3, 1, 64), {{real + 80, real + 80}});
      std::fill(a.k.begin() + real * 64, a.k.end(), NAN);
      std::fill(a.v.begin() + real * 64, a.v.end(), NAN);
      ExpectCorrect(a);
    }
  }
}

TEST_P(GridTest, OneWindowForAllHeadsAndFewerQueries) {
  ExpectCorrect(RandomAttention({SlidingTile{128, {3, 3}, {{2, 1}}}}, Heads(2, 2, 64),
                                {{300, 1152}, {0, 0}, {1, 1200}}));
}

TEST_P(GridTest, ScratchMemoryFollowsTheWindowAndNotTheKeys) {
  ForwardCall call{.geometry = Heads(1, 1), .sequences = {{8'000'000, 8'000'000}}};
  call.op.kind = Neighborhood{};
  EXPECT_TRUE(backend().Admit(call).ok());
}

ATTND_RUN_ON_ALL_BACKENDS(GridTest);

}  // namespace
}  // namespace attnd::kernel_test
