// Hopper's asynchronous matrix product, D[64, N] (+)= A[64, 16] B[16, N], by a warpgroup. sm_90a.
//
// Lane l of warp w holds N / 2 floats of D. Its d[i] is at
//
//   row 16 w + l / 4 + 8 (i / 2 % 2),  column 8 (i / 4) + 2 (l % 4) + i % 2.
//
// An A in registers is eight such elements in pairs, so one product's D can be the next one's A.

#ifndef ATTND_KERNELS_CUDA_PTX_WGMMA_CUH_
#define ATTND_KERNELS_CUDA_PTX_WGMMA_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/ptx/warp.cuh"

namespace attnd::cuda::ptx {

// A matrix in shared memory, in rows of 128 bytes with TMA's 128-byte swizzle.
class SharedMatrix {
 public:
  // A transposed B wider than 64 columns finds its next 64 columns `panel_stride` bytes further on.
  __device__ explicit SharedMatrix(const void* start, uint32_t panel_stride = 16)
      : low_(SharedAddress(start) >> 4 | panel_stride >> 4 << 16) {}

  // One with no swizzle, made of 8 x 8 squares that are each 128 bytes in a row. The strides are
  // from a square to the next along the summed elements, and along the other side.
  __device__ static SharedMatrix OfSquares(const void* start, uint32_t summed_stride,
                                           uint32_t other_stride) {
    SharedMatrix matrix(start, summed_stride);
    matrix.high_ = other_stride >> 4;
    return matrix;
  }

  __device__ SharedMatrix operator+(uint32_t bytes) const {
    SharedMatrix moved = *this;
    moved.low_ += bytes >> 4;
    return moved;
  }

  __device__ uint64_t descriptor() const {
    uint64_t bits;
    asm("mov.b64 %0, {%1, %2};" : "=l"(bits) : "r"(low_), "r"(high_));
    return bits;
  }

 private:
  static constexpr uint32_t kEightRowStride = 1024 >> 4;
  static constexpr uint32_t kSwizzle128 = 1U << 30;

  uint32_t low_;
  uint32_t high_ = kEightRowStride | kSwizzle128;
};

// Products run in groups: Begin, some products, and Wait.
__device__ inline void BeginProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void WaitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Or, to have several groups running: Commit each, and wait for all but the last kRunning.
__device__ inline void CommitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kRunning>
__device__ void WaitCommitted() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kRunning) : "memory");
}

// Four 8 x 8 matrices of packed pairs, to shared memory. Lane 8 i + r gives the address for row r
// of matrix i.
__device__ inline void StoreMatrices(uint32_t address, const uint32_t* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

// As StoreMatrices, with each matrix transposed.
__device__ inline void StoreMatricesTransposed(uint32_t address, const uint32_t* from) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
      : "memory");
}

// Two floats to shared memory. Under a condition the compiler would store them one by one.
__device__ inline void StorePair(float* to, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(SharedAddress(to)), "f"(first), "f"(second)
               : "memory");
}

// Keeps the compiler from moving work on these registers past a Begin or a Wait.
template <int kCount>
__device__ void Pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}
template <int kCount>
__device__ void Pin(uint32_t (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// The instruction names each register of D, so its text is put together by macros.
// clang-format off
#define ATTND_D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                    "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ATTND_D_64 ATTND_D8(0), ATTND_D8(8), ATTND_D8(16), ATTND_D8(24)
#define ATTND_D_96 ATTND_D_64, ATTND_D8(32), ATTND_D8(40)
#define ATTND_D_128 ATTND_D_96, ATTND_D8(48), ATTND_D8(56)
#define ATTND_NAMES_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ATTND_NAMES_96 ATTND_NAMES_64 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define ATTND_NAMES_128 ATTND_NAMES_96 ", " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define ATTND_WGMMA_OF(type, n, adds, rest, ...)                                   \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0;"                 \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type     \
               " {" ATTND_NAMES_##n "}, " rest "; }" : ATTND_D_##n : __VA_ARGS__)
#define ATTND_WGMMA(...)                                                           \
  if constexpr (std::is_same_v<T, __half>) ATTND_WGMMA_OF("f16", __VA_ARGS__);     \
  else ATTND_WGMMA_OF("bf16", __VA_ARGS__)
// clang-format on

// A lies with the 16 summed elements along its rows, unless it is transposed. So does B, unless it
// has its N columns there.
template <typename T, int kN, bool kColumnsAlongRows = false, bool kTransposedA = false>
__device__ void Multiply(float* d, SharedMatrix a, SharedMatrix b, bool adds) {
  static_assert(kN == 64 || kN == 96 || kN == 128, "Wider products are made of these.");
  if constexpr (kN == 64) {
    ATTND_WGMMA(64, "%34", "%32, %33, adds, 1, 1, %36, %35", "l"(a.descriptor()),
                "l"(b.descriptor()), "r"(int{adds}), "n"(int{kColumnsAlongRows}),
                "n"(int{kTransposedA}));
  } else if constexpr (kN == 96) {
    ATTND_WGMMA(96, "%50", "%48, %49, adds, 1, 1, %52, %51", "l"(a.descriptor()),
                "l"(b.descriptor()), "r"(int{adds}), "n"(int{kColumnsAlongRows}),
                "n"(int{kTransposedA}));
  } else {
    ATTND_WGMMA(128, "%66", "%64, %65, adds, 1, 1, %68, %67", "l"(a.descriptor()),
                "l"(b.descriptor()), "r"(int{adds}), "n"(int{kColumnsAlongRows}),
                "n"(int{kTransposedA}));
  }
}

// A is four registers. B lies with its N columns along its rows, or else with the summed elements.
template <typename T, int kN, bool kColumnsAlongRows = true>
__device__ void AddProduct(float* d, const uint32_t* a, SharedMatrix b, bool adds = true) {
  static_assert(kN == 64 || kN == 96 || kN == 128, "Wider products are made of these.");
  if constexpr (kN == 64) {
    ATTND_WGMMA(64, "%37", "{%32, %33, %34, %35}, %36, adds, 1, 1, %38", "r"(a[0]), "r"(a[1]),
                "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(int{adds}),
                "n"(int{kColumnsAlongRows}));
  } else if constexpr (kN == 96) {
    ATTND_WGMMA(96, "%53", "{%48, %49, %50, %51}, %52, adds, 1, 1, %54", "r"(a[0]), "r"(a[1]),
                "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(int{adds}),
                "n"(int{kColumnsAlongRows}));
  } else {
    ATTND_WGMMA(128, "%69", "{%64, %65, %66, %67}, %68, adds, 1, 1, %70", "r"(a[0]), "r"(a[1]),
                "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(int{adds}),
                "n"(int{kColumnsAlongRows}));
  }
}

// AddProduct for a B of any width, whose panels of 64 columns are `panel_stride` bytes apart.
template <typename T, int kN>
__device__ void AddWideProduct(float* d, const uint32_t* a, SharedMatrix b, uint32_t panel_stride) {
  AddProduct<T, (kN < 128 ? kN : 128)>(d, a, b);
  if constexpr (kN > 128) AddProduct<T, kN - 128>(d + 64, a, b + 2 * panel_stride);
}

#undef ATTND_WGMMA
#undef ATTND_WGMMA_OF
#undef ATTND_NAMES_128
#undef ATTND_NAMES_96
#undef ATTND_NAMES_64
#undef ATTND_D_128
#undef ATTND_D_96
#undef ATTND_D_64
#undef ATTND_D8

}  // namespace attnd::cuda::ptx

#endif  // ATTND_KERNELS_CUDA_PTX_WGMMA_CUH_
