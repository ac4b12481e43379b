// Assertions on absl::Status and absl::StatusOr.

#ifndef ATTND_TESTS_SUPPORT_STATUS_H_
#define ATTND_TESTS_SUPPORT_STATUS_H_

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "gtest/gtest.h"
#include "kernels/status_macros.h"

namespace attnd::test {

using Code = absl::StatusCode;

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// For EXPECT_PRED2, which prints both.
inline bool Contains(const std::string& text, const std::string& part) {
  return absl::StrContains(text, part);
}

// Whether the result has this code, and its message holds `cause`.
template <typename Result>
testing::AssertionResult Has(const Result& result, Code code, const std::string& cause = "") {
  const absl::Status status = StatusOf(result);
  if (status.code() == code && absl::StrContains(status.message(), cause)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "got " << status << "\nwanted " << code << ": " << cause;
}

}  // namespace attnd::test

#define ASSERT_OK(result) ASSERT_TRUE(::attnd::test::Has(result, ::absl::StatusCode::kOk))
#define EXPECT_OK(result) EXPECT_TRUE(::attnd::test::Has(result, ::absl::StatusCode::kOk))
#define EXPECT_ERROR(result, code, cause) \
  EXPECT_TRUE(::attnd::test::Has(result, ::absl::StatusCode::code, cause))

#define ASSERT_OK_AND_ASSIGN(target, expression) \
  ASSERT_OK_AND_ASSIGN_AS(ATTND_JOIN(attnd_result_, __LINE__), target, expression)
#define ASSERT_OK_AND_ASSIGN_AS(result, target, expression) \
  auto result = (expression);                               \
  ASSERT_OK(result);                                        \
  target = *std::move(result)

#endif  // ATTND_TESTS_SUPPORT_STATUS_H_
