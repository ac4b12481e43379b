// CheckForward for each family, once the operator has passed and no tensor is unused.

#ifndef ATTND_KERNELS_CHECK_FAMILIES_H_
#define ATTND_KERNELS_CHECK_FAMILIES_H_

#include "absl/status/statusor.h"
#include "kernels/check.h"

namespace attnd {

absl::StatusOr<CheckedCall> CheckSoftmax(const Operator& op, const ForwardInputs& inputs);
absl::StatusOr<CheckedCall> CheckScan(const Operator& op, const ForwardInputs& inputs);

}  // namespace attnd

#endif  // ATTND_KERNELS_CHECK_FAMILIES_H_
