// The tensor-core instructions of one warp, for bf16, fp16 and TF32. sm_80.
//
// Operands are made of 8 x 8 matrices, each one register: a lane holds columns 2 (lane % 4) and
// 2 (lane % 4) + 1 of row lane / 4. With (row, column) for a matrix's corner,
//
//   a  16 x 16 [m, k]  is (0, 0), (8, 0), (0, 8), (8, 8)
//   b   8 x 16 [n, k]  is (0, 0), (0, 8)
//   d  16 x  8 [m, n]  is (0, 0), (8, 0), at two floats each
//
// So two neighbouring d, packed in pairs, are an a.

#ifndef ATTND_KERNELS_CUDA_PTX_MMA_CUH_
#define ATTND_KERNELS_CUDA_PTX_MMA_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace attnd::cuda::ptx {

// d[0..4) += a[0..4) b'
template <typename T>
__device__ void Mma(float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
#define ATTND_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    ATTND_MMA("f16");
  } else {
    static_assert(std::is_same_v<T, __nv_bfloat16>, "Mma takes fp16 or bf16.");
    ATTND_MMA("bf16");
  }
#undef ATTND_MMA
}

// The same in TF32, over a depth of 8. A register is one element, so a matrix is 8 x 4: a lane
// holds column lane % 4 of row lane / 4.
__device__ inline void MmaTf32(float* d, const uint32_t* a, const uint32_t* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Four matrices from shared memory. Lane 8 i + r gives the address of row r of matrix i.
__device__ inline void LoadMatrices(uint32_t* to, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address)
               : "memory");
}

// As LoadMatrices, with each matrix transposed.
__device__ inline void LoadMatricesTransposed(uint32_t* to, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address)
               : "memory");
}

// Of one matrix in registers.
__device__ inline uint32_t Transpose(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

}  // namespace attnd::cuda::ptx

#endif  // ATTND_KERNELS_CUDA_PTX_MMA_CUH_
