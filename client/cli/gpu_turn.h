// A model on the server's GPU computes between its steps, and two processes take a while to hand a
// GPU over. This stands in for the model with an empty kernel, so that a benchmark pays that too.

#ifndef ATTND_CLIENT_CLI_GPU_TURN_H_
#define ATTND_CLIENT_CLI_GPU_TURN_H_

#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/cpp/gpu.h"
#include "kernels/status_macros.h"

namespace attnd::cli {

class GpuTurn {
 public:
  static absl::StatusOr<GpuTurn> On(int index) {
    constexpr const char* kPtx =
        ".version 7.0\n.target sm_80\n.address_size 64\n.entry idle() { ret; }";
    GpuTurn turn;
    ATTND_ASSIGN_OR_RETURN(turn.gpu_, Gpu::Open(index));
    ATTND_RETURN_IF_ERROR(turn.gpu_->InContext([&turn] {
      void* module = nullptr;
      ATTND_RETURN_IF_ERROR(CallCuda("cuModuleLoadData", &module, kPtx));
      return CallCuda("cuModuleGetFunction", &turn.kernel_, module, "idle");
    }));
    return turn;
  }

  absl::Status Take() const {
    return gpu_->InContext([this] {
      void* const none = nullptr;
      ATTND_RETURN_IF_ERROR(
          CallCuda("cuLaunchKernel", kernel_, 1U, 1U, 1U, 1U, 1U, 1U, 0U, none, none, none));
      return CallCuda("cuStreamSynchronize", none);
    });
  }

 private:
  std::shared_ptr<Gpu> gpu_;
  void* kernel_ = nullptr;
};

}  // namespace attnd::cli

#endif  // ATTND_CLIENT_CLI_GPU_TURN_H_
