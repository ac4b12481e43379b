#include "server/engine/layout.h"

#include "kernels/types/host_device.h"

namespace attnd {

Layout::Layout(absl::Span<Job* const> jobs, std::byte* staging) {
  tensors.staging_ = staging;
  const auto strides = [first = jobs.front()](TensorId id) {
    return first->operand(id).strides != nullptr ? *first->operand(id).strides : Strides{};
  };
  tensors.strides_ = {strides(TensorId::kQ), strides(TensorId::kK), strides(TensorId::kV)};
  int64_t end = 0;
  const auto pack = [&](Route route, std::vector<Staged>* list) {
    for (size_t index = 0; index < kDeviceTensors; ++index) {
      for (const Job* job : jobs) {
        const Operand& operand = job->payload[index];
        if (operand.route != route || operand.bytes == 0) continue;
        std::byte*& start = tensors.starts_[index];
        if (start == nullptr) start = operand.in_place ? operand.in_buffer : staging + end;
        if (operand.in_place) continue;
        if (list != nullptr) list->push_back({operand, end});
        end += operand.bytes;
      }
      end = RoundUp(end, kPageAlignment);
    }
    return end;
  };
  inputs_end = pack(Route::kIn, &inputs);
  outputs_end = pack(Route::kOut, &outputs);
  pack(Route::kDeviceOnly, nullptr);
}

}  // namespace attnd
