#include "server/engine/layout.h"

#include "kernels/types/host_device.h"

namespace attnd {

Layout::Layout(absl::Span<Job* const> jobs, std::byte* staging) {
  parts.staging_ = staging;
  int64_t end = 0;
  const auto pack = [&](Route route, std::vector<Staged>* list) {
    for (size_t part = 0; part < kParts; ++part) {
      for (const Job* job : jobs) {
        const Operand& operand = job->payload[part];
        if (operand.route != route || operand.bytes == 0) continue;
        std::byte*& start = parts.starts_[part];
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
