#include "kernels/cuda/recurrent/runner.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "kernels/status_macros.h"

namespace attnd::cuda {
namespace {

using recurrent::Problem;
using recurrent::Sequence;
using recurrent::Work;

constexpr int64_t kFlagBytes = kPageAlignment;

static_assert(kMostScanSequences * sizeof(Sequence) <= LaunchQueue::kSlotBytes,
              "A launch's table must fit in a slot of the queue");

// Queues `kernel` over the sequences, in as many launches as they need.
absl::Status AddLaunches(const std::function<cudaError_t(const Work&, Chain&)>& kernel, Work work,
                         std::vector<Sequence> sequences, LaunchQueue& queue) {
  for (size_t first = 0; first < sequences.size(); first += kMostScanSequences) {
    const auto some = absl::MakeSpan(sequences).subspan(first, kMostScanSequences);
    work.sequence_count = static_cast<int32_t>(some.size());
    work.chunk_count = recurrent::NumberChunks(some);
    const int64_t bytes = work.sequence_count * int64_t{sizeof(Sequence)};
    ATTND_RETURN_IF_ERROR(queue.Reserve(bytes));
    work.sequences = static_cast<const Sequence*>(queue.Place(some.data(), bytes));
    queue.Add(std::bind_front(kernel, work));
  }
  return absl::OkStatus();
}

}  // namespace

bool ScanRunner::IsChunked(const Work& common) const {
  return path_ != CodePath::kPlain && chunked_.Serves(common);
}

// A sequence's kernel depends on that sequence alone, so that the batch can't change its bits.
absl::Status ScanRunner::Forward(const Problem& problem, LaunchQueue& queue) const {
  std::vector<Sequence> single;
  std::vector<Sequence> others;
  for (const Sequence& sequence : problem.sequences) {
    (sequence.tokens == 1 && path_ != CodePath::kPlain ? single : others).push_back(sequence);
  }
  ATTND_RETURN_IF_ERROR(AddLaunches(ScanToken, problem.common, std::move(single), queue));
  if (IsChunked(problem.common)) return chunked_.Forward(problem.common, others, queue);
  return AddLaunches(ScanPlain, problem.common, std::move(others), queue);
}

// The plain kernels reuse the chunked ones' workspace. Before it is the flag that calls for them.
int64_t ScanRunner::WorkspaceBytes(const Problem& problem) const {
  const int64_t plain = PlainScanWorkspaceBytes(problem.common, RoomOf(problem, nullptr));
  if (!IsChunked(problem.common)) return plain;
  const int64_t chunked = chunked_.WorkspaceBytes(problem);
  return chunked::MayOverflow(problem.common) ? kFlagBytes + std::max(chunked, plain) : chunked;
}

absl::Status ScanRunner::Backward(Problem problem, std::byte* workspace, LaunchQueue& queue) const {
  if (problem.sequences.empty()) return absl::OkStatus();
  if (IsChunked(problem.common)) {
    if (!chunked::MayOverflow(problem.common)) return chunked_.Backward(problem, workspace, queue);
    auto* flag = problem.common.overflows = reinterpret_cast<int32_t*>(workspace);
    workspace += kFlagBytes;
    queue.Add([flag](Chain& chain) {
      chain.started = false;  // The next kernel follows a fill, and must wait for all of it.
      return cudaMemsetAsync(flag, 0, sizeof(*flag), chain.stream);
    });
    ATTND_RETURN_IF_ERROR(chunked_.Backward(problem, workspace, queue));
  }
  const PlainScanRoom room = RoomOf(problem, workspace);
  queue.Add(std::bind_front(BeginBackwardPlain, problem.common, room));
  ATTND_RETURN_IF_ERROR(AddLaunches(
      [room](const Work& work, Chain& chain) { return BackwardPlain(work, room, chain); },
      problem.common, std::move(problem.sequences), queue));
  queue.Add(std::bind_front(FinishBackwardPlain, problem.common, room));
  return absl::OkStatus();
}

PlainScanRoom ScanRunner::RoomOf(const Problem& problem, std::byte* workspace) const {
  return {.tokens = problem.tokens,
          .sequences = problem.call_sequences,
          .multiprocessors = multiprocessors_,
          .workspace = workspace};
}

}  // namespace attnd::cuda
