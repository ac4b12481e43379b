#include "kernels/cuda/recurrent/runner.h"

#include <functional>
#include <vector>

#include "kernels/status_macros.h"

namespace attnd::cuda {
namespace {

using recurrent::Problem;
using recurrent::Sequence;
using recurrent::Work;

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
    if (sequence.tokens == 0 && sequence.final_state == nullptr) continue;
    (sequence.tokens == 1 && path_ != CodePath::kPlain ? single : others).push_back(sequence);
  }
  ATTND_RETURN_IF_ERROR(AddLaunches(ScanToken, problem.common, std::move(single), queue));
  if (IsChunked(problem.common)) return chunked_.Forward(problem.common, others, queue);
  return AddLaunches(ScanPlain, problem.common, std::move(others), queue);
}

int64_t ScanRunner::WorkspaceBytes(const Problem& problem) const {
  if (IsChunked(problem.common)) return chunked::Runner::WorkspaceBytes(problem);
  return PlainScanWorkspaceBytes(problem.common, RoomOf(problem, nullptr));
}

absl::Status ScanRunner::Backward(const Problem& problem, std::byte* workspace,
                                  LaunchQueue& queue) const {
  if (problem.sequences.empty()) return absl::OkStatus();
  if (IsChunked(problem.common)) return chunked_.Backward(problem, workspace, queue);
  const PlainScanRoom room = RoomOf(problem, workspace);
  queue.Add(std::bind_front(BeginBackwardPlain, problem.common, room));
  ATTND_RETURN_IF_ERROR(AddLaunches(
      [room](const Work& work, Chain& chain) { return BackwardPlain(work, room, chain); },
      problem.common, problem.sequences, queue));
  queue.Add(std::bind_front(FinishBackwardPlain, problem.common, room));
  return absl::OkStatus();
}

PlainScanRoom ScanRunner::RoomOf(const Problem& problem, std::byte* workspace) const {
  return {.tokens = problem.tokens,
          .sequences = static_cast<int32_t>(problem.sequences.size()),
          .multiprocessors = multiprocessors_,
          .workspace = workspace};
}

}  // namespace attnd::cuda
