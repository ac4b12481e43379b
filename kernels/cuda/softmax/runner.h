// Chooses and queues the kernels of softmax calls. Admit is thread-safe; the rest is not.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_RUNNER_H_
#define ATTND_KERNELS_CUDA_SOFTMAX_RUNNER_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/backend.h"
#include "kernels/cuda/launch_queue.h"
#include "kernels/cuda/softmax/hopper/shapes.h"
#include "kernels/plan/softmax/backward_problem.h"
#include "kernels/plan/softmax/kept_plans.h"
#include "kernels/plan/softmax/launches.h"
#include "kernels/plan/softmax/plan.h"
#include "kernels/plan/softmax/problem.h"
#include "kernels/plan/softmax/video_sparse.h"

namespace attnd::cuda {

class SoftmaxRunner {
 public:
  // CodePath::kBest stands for Hopper's kernels.
  SoftmaxRunner(CodePath path, int32_t multiprocessors, absl::Span<std::byte> scratch,
                hopper::Counters* counters)
      : path_(path), multiprocessors_(multiprocessors), scratch_(scratch), counters_(counters) {}

  CodePath path() const { return path_; }

  absl::Status Admit(const softmax::Problem& problem) const;

  absl::Status Step(const StepCall& call, LaunchQueue& queue);
  absl::Status Solve(const softmax::Problem& problem, LaunchQueue& queue);
  // Also flushes the queue.
  static absl::Status RunSteps(LaunchQueue& queue, const softmax::MeansLaunch& launch,
                               const std::vector<softmax::MeansStep>& steps);

  // Admits the problem's gradients, and returns the bytes of their workspace.
  absl::StatusOr<int64_t> AdmitBackward(const softmax::Problem& problem) const;
  absl::Status SolveBackward(const softmax::BackwardProblem& problem, LaunchQueue& queue);

 private:
  // The room that a backward launch's counters take beside a plan's tables.
  static constexpr int64_t kCounterBytes = softmax::kTableAlignment;

  enum class Family : uint8_t { kHopper, kPortable, kFloat32, kPlain };

  static absl::Status Write(const softmax::Writes& writes, LaunchQueue& queue);
  // Whether every member goes to a decode kernel, with its queries in one tile.
  bool IsDecode(const softmax::Problem& problem) const;
  Family FamilyOf(const softmax::Work& work) const;
  // Whether the portable kernels take the member a chunk at a time. They do so on Hopper too.
  bool Gathers(const softmax::Problem& problem, const softmax::Member& member) const;
  // Whether the decode kernel could take the work, given few enough queries.
  bool MayDecode(const softmax::Work& work, softmax::PolicyKind policy) const;
  // Whether Hopper's main loop could, which is then the faster.
  bool HasHopperDecodeForm(const softmax::Work& work) const;
  // Whether Hopper's kernel for latent pages takes it, with any number of queries.
  bool IsHopperLatent(const softmax::Work& work, softmax::PolicyKind policy) const;
  softmax::Tiling FamilyTilingOf(const softmax::Problem& problem,
                                 const softmax::Member& member) const;
  softmax::Tiling TilingOf(const softmax::Problem& problem, const softmax::Member& member) const;
  softmax::Footprint limit() const;
  // Calls `launch` with each launch of the problem, bound to its tables. It may place counters.
  absl::Status ForEachLaunch(const softmax::Problem& problem, softmax::ChooseTiling choose,
                             softmax::KeptPlans& kept, LaunchQueue& queue,
                             absl::FunctionRef<void(const softmax::BackwardWork&)> launch) const;
  void Launch(const softmax::Work& work, LaunchQueue& queue) const;
  void AttendBetweenPasses(const softmax::Work& work, LaunchQueue& queue) const;
  // The main loop, and any merge.
  void Attend(softmax::Work work, LaunchQueue& queue) const;
  Family BackwardFamilyOf(const softmax::Problem& problem) const;
  softmax::SumLayout SumsOf(const softmax::Problem& problem) const;
  softmax::Tiling BackwardTilingOf(const softmax::Problem& problem,
                                   const softmax::Member& member) const;
  void LaunchBackward(Family family, softmax::BackwardWork work, LaunchQueue& queue) const;

  CodePath path_;
  int32_t multiprocessors_;
  absl::Span<std::byte> scratch_;
  hopper::Counters* counters_;
  softmax::KeptPlans kept_forward_;
  softmax::KeptPlans kept_backward_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_RUNNER_H_
