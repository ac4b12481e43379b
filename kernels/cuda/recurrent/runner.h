// Chooses and queues the kernels of scans. WorkspaceBytes is thread-safe; the rest is not.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_RUNNER_H_
#define ATTND_KERNELS_CUDA_RECURRENT_RUNNER_H_

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "kernels/cuda/launch_queue.h"
#include "kernels/cuda/recurrent/kernels.h"
#include "kernels/recurrent/problem.h"

namespace attnd::cuda {

class ScanRunner {
 public:
  ScanRunner(CodePath path, int32_t multiprocessors)
      : path_(path), multiprocessors_(multiprocessors) {}

  absl::Status Forward(const recurrent::Problem& problem, LaunchQueue& queue) const;

  int64_t WorkspaceBytes(const recurrent::Problem& problem) const;
  absl::Status Backward(const recurrent::Problem& problem, std::byte* workspace,
                        LaunchQueue& queue) const;

 private:
  using Kernel = cudaError_t (*)(const recurrent::Work&, Chain&);

  // It sees one sequence alone, so that the batch can't change that sequence's bits.
  Kernel ForwardKernel(const recurrent::Work& common, const recurrent::Sequence& sequence) const;
  PlainScanRoom RoomOf(const recurrent::Problem& problem, std::byte* workspace) const;

  CodePath path_;
  int32_t multiprocessors_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_RECURRENT_RUNNER_H_
