// The arithmetic of int8 pages. Shared by the CPU and the GPU. Snapshots hold its results, so it
// can't change.
//
// A key or a value is rotated, which spreads a few large channels over all of them. Each element is
// then stored as the byte 128 + round(x / scale), where the row's scale is the least bfloat16 that
// keeps every x / scale within 127. The rotation is orthogonal: kernels rotate the queries too,
// attend as usual, and rotate the results back.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_INT8_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_INT8_H_

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/types/host_device.h"

namespace attnd::softmax::int8 {

inline constexpr int32_t kMaxDim = 512;  // A warp holds a row in its registers.

// The threads that share a row. A GPU has its own.
struct OneThread {
  static constexpr int32_t kSize = 1;
  static int32_t rank() { return 0; }
  static void Sync() {}
};

ATTND_HOST_DEVICE float HadamardNorm(int32_t size) { return 1 / sqrtf(static_cast<float>(size)); }

// Multiplies by Sylvester's Hadamard matrix over the root of its size, which is its own inverse.
template <typename Team>
ATTND_HOST_DEVICE void Hadamard(float* x, int32_t size) {
  for (int32_t half = 1; half < size; half *= 2) {
    for (int32_t pair = Team::rank(); pair < size / 2; pair += Team::kSize) {
      float* low = x + pair + (pair & -half);
      const float sum = low[0] + low[half];
      low[half] = low[0] - low[half];
      low[0] = sum;
    }
    Team::Sync();
  }
  const float norm = HadamardNorm(size);
  for (int32_t i = Team::rank(); i < size; i += Team::kSize) x[i] *= norm;
  Team::Sync();
}

enum class Direction : uint8_t { kForth, kBack };

// Takes the largest power of two that fits at the row's start. If that is not the whole row, it
// then takes as many at the end.
template <typename Team = OneThread>
ATTND_HOST_DEVICE void Rotate(float* row, int32_t dim, Direction direction) {
  int32_t size = 1;
  while (2 * size <= dim) size *= 2;
  const int32_t rest = dim - size;
  const bool back = direction == Direction::kBack;
  Hadamard<Team>(row + (back ? rest : 0), size);
  if (rest > 0) Hadamard<Team>(row + (back ? 0 : rest), size);
}

// These order as magnitudes do, with NaN above all.
ATTND_HOST_DEVICE uint32_t MagnitudeBits(float x) { return std::bit_cast<uint32_t>(x) << 1 >> 1; }

// The scale of a row with this largest magnitude. It is NaN unless the whole row is finite.
ATTND_HOST_DEVICE uint16_t ScaleFor(uint32_t magnitude_bits) {
  constexpr uint32_t kInfinity = 0x7f800000;
  constexpr uint16_t kNan = 0x7fc0;
  if (magnitude_bits >= kInfinity) return kNan;
  const float scale = std::max(std::bit_cast<float>(magnitude_bits) / 127, 0x1p-120F);
  return static_cast<uint16_t>((std::bit_cast<uint32_t>(scale) + 0xffff) >> 16);
}

ATTND_HOST_DEVICE float ValueOfScale(uint16_t scale) {
  return std::bit_cast<float>(uint32_t{scale} << 16);
}

// The sum has no bits below the units, so it is rounded to the nearest, and ends in the byte.
ATTND_HOST_DEVICE uint8_t Encode(float x, float inverse_scale) {
  return static_cast<uint8_t>(std::bit_cast<uint32_t>(fmaf(x, inverse_scale, 0x1p23F + 128)));
}

ATTND_HOST_DEVICE float Decode(std::byte stored, uint16_t scale) {
  return static_cast<float>(static_cast<int32_t>(stored) - 128) * ValueOfScale(scale);
}

}  // namespace attnd::softmax::int8

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_INT8_H_
