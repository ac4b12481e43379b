#include "kernels/plan/softmax/video_sparse.h"

#include <algorithm>

#include "kernels/status_macros.h"

namespace attnd::softmax {
namespace {

using enum Array;

std::vector<MeansStep> GradientSteps(const BackwardCall& call) {
  const PackedGradients& gradients = call.gradients;
  std::vector<MeansStep> steps = {
      Pool{.tensor = gradients.d_out, .to = kDOut, .gate = call.forward.gate},
      Multiply{Transposed(kWeights), {kDOut}, kDValues},
      Multiply{{kDOut}, Transposed(kValues), kDWeights},
      Unweigh{},
      Multiply{{kDWeights}, {kKeys}, kDQueries},
      Multiply{Transposed(kDWeights), {kQueries}, kDKeys},
      Spread{kDQueries, gradients.d_q},
      Spread{kDKeys, gradients.d_k},
      Spread{kDValues, gradients.d_v}};
  if (gradients.d_gate != nullptr) {
    steps.emplace_back(
        Spread{.from = kOut, .tensor = gradients.d_gate, .gate = gradients.d_out, .adds = false});
  }
  return steps;
}

// The fine branch, without the pointers that lie in the workspace.
BackwardCall FineCallOf(const BackwardCall& call) {
  BackwardCall fine = call;
  fine.forward.op.kind = BlockSparse{std::get<VideoSparse>(call.forward.op.kind).block_size};
  fine.forward.block_map_is_shared = false;
  fine.gradients.d_lse = nullptr;
  fine.gradients.d_gate = nullptr;
  return fine;
}

// Offsets in the workspace. It starts with the sequences' maps, back to back.
struct Layout {
  std::vector<Sequence> sequences;
  int64_t out = 0;  // Of the fine branch, as are the next two.
  int64_t lse = 0;
  int64_t workspace = 0;

  explicit Layout(const Problem& problem) {
    const Work& work = problem.common;
    int64_t used = 0;
    sequences.reserve(problem.members.size());
    for (const Member& member : problem.members) {
      Sequence& sequence = sequences.emplace_back(member.sequence);
      sequence.pattern_offset = used;
      used += work.selection.MapRows(work.geometry, sequence) * work.selection.KeyCells(sequence);
    }
    const auto take = [&](int64_t bytes, int64_t alignment) {
      used = RoundUp(used, alignment) + bytes;
      return used - bytes;
    };
    for (Sequence& sequence : sequences) {
      sequence.selection_offset =
          take(4 * MeansView{work, sequence}.Floats(kBackwardArrays), kTensorAlignment);
    }
    out = take(work.total_queries * work.geometry.out_bytes(), kPageAlignment);
    lse = take(work.total_queries * work.geometry.lse_bytes(), kPageAlignment);
    workspace = take(0, kPageAlignment);
  }
};

}  // namespace

int64_t MeansLaunch::TableBytes() const {
  return std::ssize(sequences) * int64_t{sizeof(Sequence)} + 3 * kTableAlignment +
         4 * (std::ssize(problem.policy_table) + std::ssize(problem.query_cell_sizes));
}

Work MeansLaunch::Bind(Plan::Place place) const {
  Work work = problem.common;
  work.scratch = workspace;
  work.sequences = Put(place, sequences);
  work.sequence_count = static_cast<int32_t>(sequences.size());
  work.pattern.map.cell_sizes = Put(place, problem.policy_table);
  work.selection.query_cell_sizes = Put(place, problem.query_cell_sizes);
  for (const Sequence& sequence : sequences) {
    work.most_queries = std::max(work.most_queries, sequence.queries);
    work.most_keys = std::max(work.most_keys, sequence.keys);
  }
  return work;
}

absl::StatusOr<int64_t> VideoSparseWorkspaceBytes(const Backend& backend,
                                                  const BackwardCall& call) {
  ATTND_RETURN_IF_ERROR(backend.Admit(call.forward));  // So no size below can overflow.
  const BackwardCall fine = FineCallOf(call);
  ATTND_RETURN_IF_ERROR(backend.Admit(fine.forward));
  ATTND_ASSIGN_OR_RETURN(const int64_t fine_bytes, backend.WorkspaceBytes(fine));
  return Layout(ProblemOf(call.forward)).workspace + fine_bytes;
}

absl::Status VideoSparseBackward(Backend& backend, const BackwardCall& call, int64_t table_bytes,
                                 RunMeansSteps run) {
  const Problem problem = ProblemOf(call.forward);
  const Layout layout(problem);
  const int64_t room = table_bytes - MeansLaunch{problem}.TableBytes();
  const size_t most = std::clamp<size_t>(room / sizeof(Sequence), 1, kMostSequencesInLaunch);
  const auto run_on_all = [&](const std::vector<MeansStep>& steps) {
    for (size_t first = 0; first < layout.sequences.size(); first += most) {
      const auto some = absl::MakeSpan(layout.sequences).subspan(first, most);
      ATTND_RETURN_IF_ERROR(run({problem, some, call.workspace}, steps));
    }
    return absl::OkStatus();
  };

  BackwardCall fine = FineCallOf(call);
  fine.forward.block_map = reinterpret_cast<const uint8_t*>(call.workspace);
  fine.forward.tensors.out = call.workspace + layout.out;
  fine.forward.tensors.lse = reinterpret_cast<float*>(call.workspace + layout.lse);
  fine.workspace = call.workspace + layout.workspace;

  ATTND_RETURN_IF_ERROR(run_on_all(StepsBefore(problem.common)));
  ATTND_RETURN_IF_ERROR(backend.Forward(fine.forward));
  ATTND_RETURN_IF_ERROR(backend.Backward(fine));
  return run_on_all(GradientSteps(call));
}

}  // namespace attnd::softmax
