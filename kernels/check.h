// Checks of the shapes that callers send. Each error is an InvalidArgument that names the tensor,
// what was expected and what came.

#ifndef ATTND_KERNELS_CHECK_H_
#define ATTND_KERNELS_CHECK_H_

#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/calls.h"
#include "kernels/geometry.h"
#include "kernels/operator.h"
#include "kernels/tensor.h"

namespace attnd {

// The tensors of a stateless call, as `Inputs` in attention_service.proto describes them.
struct ForwardInputs {
  std::optional<TensorView> q;
  std::optional<TensorView> k;
  std::optional<TensorView> v;
  std::optional<TensorView> cu_seqlens;
  std::optional<TensorView> cu_seqlens_k;
  std::optional<TensorView> key_ranges;
  std::optional<TensorView> block_map;
  std::optional<TensorView> block_sizes;
};

absl::Status CheckGeometry(const Geometry& geometry);

// Checks the operator and every tensor, bytes included, and copies the indices into a call. What is
// left to the caller is to fill in its device pointers: `tensors` and `block_map`.
absl::StatusOr<ForwardCall> CheckForward(const Operator& op, const ForwardInputs& inputs);

}  // namespace attnd

#endif  // ATTND_KERNELS_CHECK_H_
