// A call that was checked and admitted, on its way to the device.

#ifndef ATTND_SERVER_ENGINE_JOB_H_
#define ATTND_SERVER_ENGINE_JOB_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <variant>
#include <vector>

#include "absl/strings/cord.h"
#include "kernels/calls.h"
#include "server/state/buffer_store.h"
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

// As messages call it.
inline const char* NameOf(Part part) {
  static constexpr std::array<const char*, kParts> kNames = {"q",        "k",
                                                             "v",        "block_map",
                                                             "gate",     "g",
                                                             "beta",     "initial_state",
                                                             "sink_k",   "out",
                                                             "lse",      "state",
                                                             "d_out",    "d_lse",
                                                             "d_state",  "d_q",
                                                             "d_k",      "d_v",
                                                             "d_gate",   "d_g",
                                                             "d_beta",   "d_initial_state",
                                                             "workspace"};
  return kNames[static_cast<size_t>(part)];
}

enum class Route : uint8_t { kIn, kOut, kDeviceOnly };

// One part of one job.
struct Operand {
  Route route = Route::kIn;
  int64_t bytes = 0;
  // Ordinary host memory, for kIn and for kOut.
  absl::Cord from;
  std::byte* to = nullptr;
  // Or else the part's place in a buffer or a loan, and whether the kernels use it there, with no
  // staging.
  std::byte* in_buffer = nullptr;
  bool in_place = false;
};

// By Part. Most are empty.
using Payload = std::array<Operand, kParts>;

// A call with no session: one pass, or the forward one and then the backward.
struct StatelessWork {
  std::variant<ForwardCall, ScanCall> call;
  bool forward = true;
  bool backward = false;
};

struct Job {
  std::variant<StatelessWork, CheckedStep> work;
  int64_t bytes = 0;        // Of staging.
  bool is_long = false;     // It takes enough time that others would notice it.
  bool is_ready = true;     // A long job is not, until its inputs are on the device.
  bool is_overdue = false;  // A short job that was waiting when a long one ended.
  Payload payload;
  std::vector<BufferLease> buffers;
  void* stream = nullptr;  // An embedded caller's.

  const CheckedStep* step() const { return std::get_if<CheckedStep>(&work); }
  Operand& operand(Part part) { return payload[static_cast<size_t>(part)]; }
  const Operand& operand(Part part) const { return payload[static_cast<size_t>(part)]; }
  bool returns(Part part) const { return operand(part).route == Route::kOut; }
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_JOB_H_
