#include "kernels/cuda/softmax/band/runner.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <vector>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/softmax/band/work.h"
#include "kernels/plan/softmax/problem.h"
#include "kernels/status_macros.h"

namespace attnd::cuda::band {
namespace {

// Wider windows fill enough of the general kernels' blocks.
constexpr int32_t kLargestSize = 65;
// A launch gives each strip a row of its grid.
constexpr size_t kMostStrips = 65535;

std::optional<Work> WorkOf(const ForwardCall& call) {
  const auto* op = std::get_if<Neighborhood>(&call.op.kind);
  if (op == nullptr || op->grid.size() > 1 || call.modifiers.any()) return std::nullopt;
  const softmax::Work general = softmax::ProblemOf(ForwardCall{call.op, call.geometry}).common;
  const softmax::AxisWindow& window = general.pattern.grid.axes[softmax::kGridAxes - 1];
  const int32_t dim = call.geometry.key_dim;
  if (SizeOf(call.geometry.dtype) != 2 || call.geometry.value_dim != dim ||
      (dim != 64 && dim != 128 && dim != 256) || general.logits.reshaped ||
      window.size > kLargestSize) {
    return std::nullopt;
  }
  return Work{.geometry = call.geometry,
              .scale = general.logits.factor,
              .size = window.size,
              .dilation = window.dilation,
              .shifts = window.shifts,
              .tensors = call.tensors};
}

// Strips that cover every query, or every key too.
std::vector<Strip> StripsOf(const ForwardCall& call, const Work& work, bool every_key) {
  std::vector<Strip> strips;
  int32_t query_token = 0;
  int32_t key_token = 0;
  for (const auto [queries, keys] : call.sequences) {
    const int32_t unqueried = keys - queries;
    for (int32_t phase = 0; phase < std::min(work.dilation, keys); ++phase) {
      const auto positions_before = [&](int32_t token) {
        return token <= phase ? 0 : (token - phase - 1) / work.dilation + 1;
      };
      Strip strip{.length = positions_before(keys),
                  .first_query = positions_before(unqueried),
                  .query_token = query_token - unqueried + phase,
                  .key_token = key_token + phase};
      for (strip.start = every_key ? 0 : strip.first_query; strip.start < strip.length;
           strip.start += work.strip_positions()) {
        strips.push_back(strip);
      }
    }
    query_token += queries;
    key_token += keys;
  }
  return strips;
}

absl::Status Queue(cudaError_t (*kernel)(const Work&, Chain&), Work work,
                   absl::Span<const Strip> strips, LaunchQueue& queue) {
  for (size_t first = 0; first < strips.size(); first += kMostStrips) {
    work.strip_count = static_cast<int32_t>(strips.subspan(first, kMostStrips).size());
    const int64_t bytes = work.strip_count * int64_t{sizeof(Strip)};
    ATTND_RETURN_IF_ERROR(queue.Reserve(bytes));
    work.strips = static_cast<const Strip*>(queue.Place(&strips[first], bytes));
    queue.Add(std::bind_front(kernel, work));
  }
  return absl::OkStatus();
}

}  // namespace

bool Serves(const ForwardCall& call) {
  const std::optional<Work> work = WorkOf(call);
  return work.has_value() && work->forward_bytes() <= kPortableSharedBytes;
}

bool Serves(const BackwardCall& call) {
  const std::optional<Work> work = WorkOf(call.forward);
  return work.has_value() && work->backward_bytes() <= kPortableSharedBytes;
}

absl::Status Solve(const ForwardCall& call, LaunchQueue& queue) {
  const Work work = WorkOf(call).value();
  return Queue(AttendBand, work, StripsOf(call, work, /*every_key=*/false), queue);
}

absl::Status Solve(const BackwardCall& call, LaunchQueue& queue) {
  Work work = WorkOf(call.forward).value();
  work.gradients = call.gradients;
  return Queue(BackwardBand, work, StripsOf(call.forward, work, /*every_key=*/true), queue);
}

}  // namespace attnd::cuda::band
