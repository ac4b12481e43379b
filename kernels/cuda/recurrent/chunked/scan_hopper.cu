// scan.cuh's kernel, with wgmma.

#include "kernels/cuda/recurrent/chunked/scan.cuh"

namespace attnd::cuda::chunked {

cudaError_t ScanHopper(const Job& job, Direction direction, Chain& chain) {
  return LaunchScan<true>(job, direction, chain);
}

}  // namespace attnd::cuda::chunked
