// A call that was checked and admitted, on its way to the device.

#ifndef ATTND_SERVER_ENGINE_JOB_H_
#define ATTND_SERVER_ENGINE_JOB_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <variant>

#include "absl/types/span.h"
#include "kernels/calls.h"
#include "server/state/step.h"

namespace attnd {

// The host memory that a job moves to and from the device. Any part may be empty.
struct Payload {
  // kExtra is a step's sink_k, or a stateless call's block_map.
  enum Input : uint8_t { kQ, kK, kV, kExtra, kInputs };
  enum Output : uint8_t { kOut, kLse, kOutputs };

  std::array<absl::Span<const std::byte>, kInputs> inputs;
  std::array<absl::Span<std::byte>, kOutputs> outputs;
};

struct Job {
  std::variant<ForwardCall, CheckedStep> work;
  bool wants_lse = false;
  int64_t bytes = 0;     // Of its inputs and outputs.
  bool is_long = false;  // It takes enough time that others would notice it.
  Payload payload;

  const CheckedStep* step() const { return std::get_if<CheckedStep>(&work); }
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_JOB_H_
