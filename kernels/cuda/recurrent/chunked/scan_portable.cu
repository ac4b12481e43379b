// scan.cuh's kernel, with mma.sync.

#include "kernels/cuda/recurrent/chunked/scan.cuh"

namespace attnd::cuda::chunked {

cudaError_t ScanPortable(const Job& job, Direction direction, Chain& chain) {
  return LaunchScan<false>(job, direction, chain);
}

}  // namespace attnd::cuda::chunked
