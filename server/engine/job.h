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
#include "kernels/types/tensor_table.h"
#include "server/state/buffer_store.h"
#include "server/state/step.h"

namespace attnd {

enum class Route : uint8_t { kIn, kOut, kDeviceOnly };

// One tensor of one job.
struct Operand {
  Route route = Route::kIn;
  int64_t bytes = 0;
  // Ordinary host memory, for kIn and for kOut.
  absl::Cord from;
  std::byte* to = nullptr;
  // Or else the tensor's place in a buffer or a loan, and whether the kernels use it there, with no
  // staging.
  std::byte* in_buffer = nullptr;
  bool in_place = false;
  const Strides* strides = nullptr;  // A loan's, if it isn't packed. It is then in place.
};

// By TensorId. Most are empty.
using Payload = std::array<Operand, kDeviceTensors>;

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
  Operand& operand(TensorId id) { return payload[IndexOf(id)]; }
  const Operand& operand(TensorId id) const { return payload[IndexOf(id)]; }
  bool returns(TensorId id) const { return operand(id).route == Route::kOut; }
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_JOB_H_
