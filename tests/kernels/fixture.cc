#include "tests/kernels/fixture.h"

#include <algorithm>
#include <map>

#include "tests/kernels/oracle.h"
#include "tests/kernels/run.h"

namespace attnd::kernel_test {

absl::StatusOr<std::unique_ptr<Backend>> BackendTest::Open(int64_t scratch_bytes) {
  const CodePath path = GetParam() == "cuda_plain"      ? CodePath::kPlain
                        : GetParam() == "cuda_portable" ? CodePath::kPortable
                                                        : CodePath::kBest;
  return OpenBackend(GetParam() == "cpu" ? "cpu" : "cuda",
                     {.scratch_bytes = scratch_bytes, .code_path = path});
}

void BackendTest::SetUp() {
  // Opening a GPU is slow, so tests share backends. They outlive the CUDA runtime's own teardown.
  static auto* const backends = new std::map<std::string, absl::StatusOr<std::unique_ptr<Backend>>>;
  if (!backends->contains(GetParam())) (*backends)[GetParam()] = Open(int64_t{256} << 20);
  const auto& opened = backends->at(GetParam());
  if (absl::IsFailedPrecondition(opened.status())) GTEST_SKIP() << opened.status().message();
  ASSERT_TRUE(opened.ok()) << opened.status();
  backend_ = opened->get();
}

void BackendTest::ExpectCorrect(const Attention& attention) const {
  const ForwardCall& call = attention.call;
  const Result want = Oracle(attention);
  const Result got = (attention.d_out.empty() ? RunForward : RunBackward)(backend(), attention);
  EXPECT_TRUE(IsClose(got, want, call.geometry.dtype)) << "stateless";
  EXPECT_TRUE(IsClose(got.gradients, want.gradients, call.geometry.dtype)) << "backward";

  const int32_t granule = StepGranule(call.op);
  const bool fits_session =
      CheckSessionOperator(call.op).ok() && call.ranges_per_query == 0 &&
      std::all_of(call.sequences.begin(), call.sequences.end(),
                  [&](SequenceLengths lengths) { return lengths.keys % granule == 0; });
  if (fits_session) {
    EXPECT_TRUE(IsClose(RunPaged(backend(), attention), want, call.geometry.dtype)) << "paged";
  }
}

}  // namespace attnd::kernel_test
