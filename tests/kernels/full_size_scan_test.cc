// A GPU's default kernels against its plain ones, at sizes that take the oracle too long.

#include <memory>
#include <vector>

#include "tests/kernels/scan_oracle.h"
#include "tests/kernels/scan_shapes.h"

namespace attnd::kernel_test {
namespace {

class FullSizeScanTest : public ::testing::Test {
 protected:
  void SetUp() override {
    auto tuned = OpenBackend("cuda", {.scratch_bytes = 1 << 20});
    if (absl::IsFailedPrecondition(tuned.status())) GTEST_SKIP() << tuned.status().message();
    ASSERT_TRUE(tuned.ok()) << tuned.status();
    tuned_ = *std::move(tuned);
    plain_ = OpenBackend("cuda", {.scratch_bytes = 1 << 20, .code_path = CodePath::kPlain}).value();
  }

  // A race would show as bits that change from run to run.
  void ExpectAgreement(const Scan& scan) const {
    const Tensors got = RunScan(*tuned_, scan);
    EXPECT_TRUE(IsClose(got, RunScan(*plain_, scan), scan));
    EXPECT_TRUE(HasSameBits(got, RunScan(*tuned_, ForwardOnly(scan)))) << scan.Describe();
  }

  void ExpectCopiesCorrect(const Scan& scan, const ScanOptions& options) const {
    const Tensors got = RunScan(*tuned_, scan, options);
    Tensors want = Oracle(scan);
    if (!options.final_states) want.erase("state");
    EXPECT_TRUE(IsClose(got, want, scan));
    EXPECT_TRUE(IsClose(RunScan(*plain_, scan, options), want, scan)) << "plain";
  }

  std::unique_ptr<Backend> tuned_;
  std::unique_ptr<Backend> plain_;
};

const std::vector<int32_t> kFourLong(4, 8192);

TEST_F(FullSizeScanTest, Linear) {
  ExpectAgreement(FromZero(RandomScan(kLinear, Sizes(2, 2, 64, 64), kFourLong)));
}

TEST_F(FullSizeScanTest, GatedLinear) {
  ExpectAgreement(RandomScan(kGatedLinear, Sizes(2, 2, 128, 128, Gate::kPerHead), kFourLong));
}

TEST_F(FullSizeScanTest, DeltaRule) {
  ExpectAgreement(RandomScan(kDelta, Sizes(1, 2, 128, 128, Gate::kPerHead), kFourLong));
}

TEST_F(FullSizeScanTest, OneLongSequence) {
  ExpectAgreement(RandomScan(kDelta, Sizes(1, 2, 128, 128, Gate::kPerHead), {32'768}));
}

TEST_F(FullSizeScanTest, GatesPerChannel) {
  for (const Operator& op : {kGatedLinear, kDelta}) {
    ExpectAgreement(RandomScan(op, Sizes(1, 1, 128, 128, Gate::kPerChannel), {8192, 8192}));
  }
}

TEST_F(FullSizeScanTest, MoreHeadsThanMultiprocessors) {
  std::vector<int32_t> lengths(10);
  for (size_t n = 0; n < lengths.size(); ++n) lengths[n] = 1 + 47 * n;
  ExpectAgreement(RandomScan(kDelta, Sizes(16, 32, 128, 128, Gate::kPerHead), lengths));
}

TEST_F(FullSizeScanTest, OneTokenForManySessions) {
  const std::vector<int32_t> ones(32, 1);
  ExpectAgreement(ForwardOnly(RandomScan(kDelta, Sizes(16, 32, 128, 128, Gate::kPerHead), ones)));
}

TEST_F(FullSizeScanTest, MoreThan65535Heads) {
  ExpectCopiesCorrect(RandomScan(kDelta, Sizes(16, 32, 64, 64, Gate::kPerHead), {1, 3}),
                      {.copies = 2100});
}

TEST_F(FullSizeScanTest, MoreThan2To31Elements) {
  if (tuned_->FreeBytes().value() < int64_t{60} << 30) GTEST_SKIP() << "It needs 60 GiB.";
  constexpr int32_t kTokens = 131;
  const Scan scan = FromZero(RandomScan(kDelta, Sizes(32, 32, 64, 64, Gate::kPerHead), {kTokens}));
  const int32_t copies = (int64_t{1} << 31) / (kTokens * scan.Width("q")) + 2;
  ExpectCopiesCorrect(scan, {.final_states = false, .copies = copies});
}

}  // namespace
}  // namespace attnd::kernel_test
