// Early returns for absl::Status, which Abseil itself does not ship.

#ifndef ATTND_KERNELS_STATUS_MACROS_H_
#define ATTND_KERNELS_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"

#define ATTND_RETURN_IF_ERROR(expression)                                                  \
  do {                                                                                     \
    if (absl::Status attnd_status = (expression); !attnd_status.ok()) return attnd_status; \
  } while (false)

// ATTND_ASSIGN_OR_RETURN(const int n, Count()) declares `n`, or returns Count()'s error.
#define ATTND_ASSIGN_OR_RETURN(target, expression) \
  ATTND_ASSIGN_OR_RETURN_AS(ATTND_JOIN(attnd_result_, __LINE__), target, expression)

#define ATTND_ASSIGN_OR_RETURN_AS(result, target, expression) \
  auto result = (expression);                                 \
  if (!result.ok()) return std::move(result).status();        \
  target = *std::move(result)

#define ATTND_JOIN(a, b) ATTND_JOIN_EXPANDED(a, b)
#define ATTND_JOIN_EXPANDED(a, b) a##b

#endif  // ATTND_KERNELS_STATUS_MACROS_H_
