// A fixture that runs a test on each backend, and skips those that this machine lacks.

#ifndef ATTND_TESTS_KERNELS_FIXTURE_H_
#define ATTND_TESTS_KERNELS_FIXTURE_H_

#include <memory>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/backend.h"
#include "tests/kernels/attention.h"

namespace attnd::kernel_test {

class BackendTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;

  // A backend of this test's kind, for a test that needs its own.
  static absl::StatusOr<std::unique_ptr<Backend>> Open(int64_t scratch_bytes);

  Backend& backend() const { return *backend_; }

  // Expects the oracle's result from a stateless call, with its gradients if there is a d_out, and
  // from pages where a session could run it.
  void ExpectCorrect(const Attention& attention) const;

 private:
  Backend* backend_ = nullptr;
};

#define ATTND_RUN_ON_ALL_BACKENDS(suite)                                                    \
  INSTANTIATE_TEST_SUITE_P(, suite,                                                         \
                           ::testing::Values("cpu", "cuda", "cuda_portable", "cuda_plain"), \
                           [](const auto& info) { return info.param; })

}  // namespace attnd::kernel_test

#endif  // ATTND_TESTS_KERNELS_FIXTURE_H_
