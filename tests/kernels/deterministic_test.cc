// A deterministic operator's gradients are right, and have the same bits on every run.

#include <omp.h>

#include <utility>

#include "tests/kernels/fixture.h"
#include "tests/kernels/run.h"
#include "tests/kernels/scan_oracle.h"
#include "tests/kernels/scan_shapes.h"
#include "tests/kernels/shapes.h"

namespace attnd::kernel_test {
namespace {

class DeterministicTest : public BackendTest {
 protected:
  // One thread would always add in the same order.
  DeterministicTest() { omp_set_num_threads(3); }
  ~DeterministicTest() override { omp_set_num_threads(threads_); }

  int runs() const { return backend().info().is_gpu ? 4 : 2; }

  void ExpectRepeats(Attention a) const {
    a.call.op.deterministic = true;
    const Gradients first = RunBackward(backend(), a).gradients;
    for (int run = 1; run < runs(); ++run) {
      const Gradients again = RunBackward(backend(), a).gradients;
      EXPECT_TRUE(SameBits(again.d_q, first.d_q));
      EXPECT_TRUE(SameBits(again.d_k, first.d_k));
      EXPECT_TRUE(SameBits(again.d_v, first.d_v));
    }
    a.call.op.deterministic = false;
    EXPECT_TRUE(IsClose(first, RunBackward(backend(), a).gradients, a.call.geometry.dtype));
  }

 private:
  const int threads_ = omp_get_max_threads();
};

TEST_P(DeterministicTest, EveryKernel) {
  for (const Geometry& g : EveryKernel(backend(), 2, 1)) {
    SCOPED_TRACE(Describe(g));
    ExpectRepeats(RandomAttention(Causal(), g, {{400, 400}, {0, 5}, {5, 0}, {200, 9}, {40, 2300}}));
  }
}

TEST_P(DeterministicTest, MoreTilesThanMultiprocessors) {
  if (!backend().info().is_gpu) GTEST_SKIP() << "It is about GPUs.";
  for (const Operator& op : {Causal(), Causal({700, 70}), Operator{Dense{}}}) {
    ExpectRepeats(RandomAttention(op, Heads(12, 6), {{3000, 3000}, {2900, 2100}}));
  }
}

TEST_P(DeterministicTest, EverySoftmaxOperator) {
  for (const DType dtype : {kBf16, kF32}) {
    const Geometry g = Heads(2, 1, 64, dtype);
    for (const Operator& op :
         {Causal({200, 70}), Operator{Neighborhood{}}, Operator{Neighborhood{{24, 32}, {13, 7}}},
          Operator{SlidingTile{128, {6}, {{3}}}}, Operator{VideoSparse{5}}, Operator{Moba{96, 4}},
          Operator{Moba{8, 9}}, Operator{Hierarchical{.keep_ratio = 0.6, .frame_tokens = 128}}}) {
      SCOPED_TRACE(KindName(op));
      ExpectRepeats(RandomAttention(op, g, {{256, 768}, {768, 768}}));
    }
    Attention sparse = RandomAttention({BlockSparse{}}, g, {{300, 900}});
    AddBlockMap(sparse, 0.5);
    ExpectRepeats(std::move(sparse));
  }
}

TEST_P(DeterministicTest, KeyRanges) {
  Attention a = RandomAttention({Dense{}}, Heads(4, 2, 64), {{500, 1500}});
  a.call.ranges_per_query = 2;
  for (int32_t query = 0; query < 500; ++query) {
    const int32_t start = query / 64 * 577 % 1100;
    a.call.key_ranges.insert(a.call.key_ranges.end(), {{start, start + 400}, {query, query + 9}});
  }
  ExpectRepeats(std::move(a));
}

TEST_P(DeterministicTest, EveryScan) {
  for (Operator op : {kLinear, kGatedLinear, kDelta}) {
    op.deterministic = true;
    for (const ScanGeometry& g :
         {Sizes(1, 2, 40, 72, Gate::kPerChannel, kF32), Sizes(2, 4, 64, 64, Gate::kPerHead, kF32),
          Sizes(1, 2, 128, 128, Gate::kPerHead), Sizes(1, 2, 64, 64, Gate::kPerChannel, kF16)}) {
      const Scan scan = RandomScan(op, g, {130, 0, 7});
      SCOPED_TRACE(scan.Describe());
      const Tensors first = RunScan(backend(), scan);
      EXPECT_TRUE(IsClose(first, Oracle(scan), scan));
      for (int run = 1; run < runs(); ++run)
        EXPECT_TRUE(HasSameBits(RunScan(backend(), scan), first));
    }
  }
}

ATTND_RUN_ON_ALL_BACKENDS(DeterministicTest);

}  // namespace
}  // namespace attnd::kernel_test
