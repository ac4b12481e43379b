// Chooses and queues the kernels of softmax calls. Admit is thread-safe; the rest is not.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_RUNNER_H_
#define ATTND_KERNELS_CUDA_SOFTMAX_RUNNER_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/backend.h"
#include "kernels/cuda/launch_queue.h"
#include "kernels/softmax/backward_problem.h"
#include "kernels/softmax/plan.h"
#include "kernels/softmax/problem.h"
#include "kernels/softmax/video_sparse.h"

namespace attnd::cuda {

class SoftmaxRunner {
 public:
  // CodePath::kBest stands for Hopper's kernels.
  SoftmaxRunner(CodePath path, int32_t multiprocessors, absl::Span<std::byte> scratch)
      : path_(path), multiprocessors_(multiprocessors), scratch_(scratch) {}

  CodePath path() const { return path_; }

  absl::Status Admit(const softmax::Problem& problem) const;

  static absl::Status Write(const softmax::Writes& writes, LaunchQueue& queue);
  absl::Status Solve(const softmax::Problem& problem, LaunchQueue& queue) const;
  // Also flushes the queue.
  static absl::Status RunSteps(LaunchQueue& queue, const softmax::MeansLaunch& launch,
                               const std::vector<softmax::MeansStep>& steps);

  // Admits the problem's gradients, and returns the bytes of their workspace.
  absl::StatusOr<int64_t> AdmitBackward(const softmax::Problem& problem) const;
  absl::Status SolveBackward(const softmax::BackwardProblem& problem, LaunchQueue& queue) const;

 private:
  // The room that the counter of claimed tiles takes beside a plan's tables.
  static constexpr int64_t kCounterBytes = softmax::kTableAlignment;

  CodePath PathOf(const softmax::Work& work) const;
  // Whether the portable kernels take the member a chunk at a time. They do so on Hopper too.
  bool Gathers(const softmax::Problem& problem, const softmax::Member& member) const;
  softmax::Tiling TilingOf(const softmax::Problem& problem, const softmax::Member& member) const;
  softmax::Footprint limit() const;
  absl::Status Launch(const softmax::Plan& plan, LaunchQueue& queue) const;
  CodePath BackwardPathOf(const softmax::Work& work) const;
  softmax::Tiling BackwardTilingOf(const softmax::Problem& problem,
                                   const softmax::Member& member) const;
  absl::Status LaunchBackward(const softmax::BackwardProblem& problem, const softmax::Plan& plan,
                              LaunchQueue& queue) const;

  CodePath path_;
  int32_t multiprocessors_;
  absl::Span<std::byte> scratch_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_RUNNER_H_
