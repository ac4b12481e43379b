// Checks of the shapes that callers send. Each error is an InvalidArgument that names the tensor,
// what was expected and what came.

#ifndef ATTND_KERNELS_CHECK_H_
#define ATTND_KERNELS_CHECK_H_

#include <cstdint>
#include <optional>
#include <variant>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/calls.h"
#include "kernels/operator.h"
#include "kernels/types/geometry.h"
#include "kernels/types/inputs.h"
#include "kernels/types/scan_geometry.h"
#include "kernels/types/tensor.h"

namespace attnd {

struct TensorType {
  DType dtype = DType::kFloat32;
  Shape shape;
};

// The outputs that an operator has for some inputs.
struct OutputTypes {
  TensorType out;
  std::optional<TensorType> lse;
  std::optional<TensorType> state;
};

struct CheckedCall {
  std::variant<ForwardCall, ScanCall> call;
  OutputTypes outputs;
};

// Checks the operator and every tensor, bytes included, and copies the indices into a call. What is
// left to the caller is to fill in its device pointers.
absl::StatusOr<CheckedCall> CheckForward(const Operator& op, const ForwardInputs& inputs);

// Checks the further tensors of a backward call against the outputs of its forward one.
absl::Status CheckBackward(const Operator& op, const OutputTypes& outputs,
                           const BackwardInputs& inputs);

// The rest are parts of those, which a session's steps share.

absl::Status CheckGeometry(const Geometry& geometry);
absl::Status CheckGeometry(const ScanGeometry& geometry);

OutputTypes OutputsOf(const Operator& op, const Geometry& geometry, int64_t batch, int64_t queries);
OutputTypes OutputsOf(const Operator& op, const ScanGeometry& geometry, int64_t batch,
                      int64_t tokens, int64_t sequences);

// Whether the operator has the outputs that a call asks for.
absl::Status CheckWanted(const Operator& op, bool return_lse, bool return_state);

// Refuses each tensor that only other operators take.
absl::Status CheckNoneUnused(const Operator& op, const ForwardInputs& inputs);

// Checks the bias, alibi_slopes and dropout_seed of a call with so many sequences and query heads.
// What is left is to fill in their device pointers, and the next check.
absl::StatusOr<Modifiers> ReadModifiers(const Operator& op, const ForwardInputs& inputs,
                                        int64_t sequences, int32_t heads);
// `most` has the most queries and the most keys of any sequence.
absl::Status CheckBiasCovers(const Bias& bias, SequenceLengths most);

// Checks the g, beta and initial_state of a recurrent operator that has these outputs, and notes
// the kinds of the first two in `geometry`.
absl::Status CheckScanExtras(const Operator& op, const ForwardInputs& inputs,
                             const OutputTypes& outputs, ScanGeometry& geometry);

}  // namespace attnd

#endif  // ATTND_KERNELS_CHECK_H_
