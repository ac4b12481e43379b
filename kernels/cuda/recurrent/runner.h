// Chooses and queues the kernels of scans. WorkspaceBytes is thread-safe; the rest is not.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_RUNNER_H_
#define ATTND_KERNELS_CUDA_RECURRENT_RUNNER_H_

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "kernels/cuda/launch_queue.h"
#include "kernels/cuda/recurrent/chunked/runner.h"
#include "kernels/cuda/recurrent/kernels.h"
#include "kernels/plan/recurrent/problem.h"

namespace attnd::cuda {

class ScanRunner {
 public:
  ScanRunner(CodePath path, int32_t multiprocessors, const chunked::Runner& chunked)
      : path_(path), multiprocessors_(multiprocessors), chunked_(chunked) {}

  absl::Status Forward(const recurrent::Problem& problem, LaunchQueue& queue) const;

  int64_t WorkspaceBytes(const recurrent::Problem& problem) const;
  absl::Status Backward(recurrent::Problem problem, std::byte* workspace, LaunchQueue& queue) const;

 private:
  bool IsChunked(const recurrent::Work& common) const;
  PlainScanRoom RoomOf(const recurrent::Problem& problem, std::byte* workspace) const;

  CodePath path_;
  int32_t multiprocessors_;
  chunked::Runner chunked_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_RECURRENT_RUNNER_H_
