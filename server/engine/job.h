// A call that was checked and admitted, on its way to the device.

#ifndef ATTND_SERVER_ENGINE_JOB_H_
#define ATTND_SERVER_ENGINE_JOB_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <variant>

#include "kernels/calls.h"
#include "server/state/step.h"

namespace attnd {

// Everything that a job can need in staging memory.
enum class Part : uint8_t {
  // Inputs.
  kQ,
  kK,
  kV,
  kBlockMap,
  kGate,
  kG,
  kBeta,
  kInitialState,
  kSinkK,
  // Outputs, of which a backward call may bring the first two, or keep them on the device.
  kOut,
  kLse,
  kState,
  // The gradients of outputs, and of inputs.
  kDOut,
  kDLse,
  kDState,
  kDQ,
  kDK,
  kDV,
  kDGate,
  kDG,
  kDBeta,
  kDInitialState,
  kWorkspace,
};

inline constexpr size_t kParts = static_cast<size_t>(Part::kWorkspace) + 1;

enum class Route : uint8_t { kIn, kOut, kDeviceOnly };

// One part of one job.
struct Cargo {
  Route route = Route::kIn;
  int64_t bytes = 0;
  // Host memory, for kIn and for kOut.
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
};

// By Part. Most are empty.
using Payload = std::array<Cargo, kParts>;

// A call with no session: one pass, or the forward one and then the backward.
struct StatelessWork {
  std::variant<ForwardCall, ScanCall> call;
  bool forward = true;
  bool backward = false;
};

struct Job {
  std::variant<StatelessWork, CheckedStep> work;
  bool wants_lse = false;
  bool wants_state = false;
  int64_t bytes = 0;     // Of its payload.
  bool is_long = false;  // It takes enough time that others would notice it.
  Payload payload;

  const CheckedStep* step() const { return std::get_if<CheckedStep>(&work); }
  Cargo& cargo(Part part) { return payload[static_cast<size_t>(part)]; }
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_JOB_H_
