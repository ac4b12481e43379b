// Functions of the CUDA driver, asked of the runtime: a program that links the driver can't start
// without one.

#ifndef ATTND_KERNELS_CUDA_DRIVER_H_
#define ATTND_KERNELS_CUDA_DRIVER_H_

#include <cuda.h>
#include <cuda_runtime_api.h>

// ATTND_CALL_DRIVER(cuMemRelease, handle) is cuMemRelease(handle), or CUDA_ERROR_NOT_FOUND.
#define ATTND_CALL_DRIVER(name, ...)                                                             \
  [&] {                                                                                          \
    static const auto function = reinterpret_cast<decltype(&(name))>(cuda::FindInDriver(#name)); \
    return function != nullptr ? function(__VA_ARGS__) : CUDA_ERROR_NOT_FOUND;                   \
  }()

namespace attnd::cuda {

inline void* FindInDriver(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  return function;
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_DRIVER_H_
