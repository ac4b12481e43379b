#include "kernels/convert.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace attnd {
namespace {

constexpr uint32_t kHalfSign = 0x8000;
constexpr uint32_t kHalfInfinity = 0x7c00;
constexpr uint32_t kQuietNan = 0x7fff;  // In both 16-bit types.
constexpr int kHalfDroppedBits = 13;
constexpr uint32_t kHalfRebias = uint32_t{127 - 15} << 23;

uint32_t ShiftToNearestEven(uint32_t bits, int shift) {
  return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
}

float FromBFloat16(uint32_t bits) { return std::bit_cast<float>(bits << 16); }

uint32_t ToBFloat16(float x) {
  return std::isnan(x) ? kQuietNan : ShiftToNearestEven(std::bit_cast<uint32_t>(x), 16);
}

float FromHalf(uint32_t bits) {
  const uint32_t size = bits & ~kHalfSign;
  const uint32_t rebias = size >= kHalfInfinity ? 2 * kHalfRebias : kHalfRebias;
  const float x = size < 0x400 ? static_cast<float>(size) * 0x1p-24F
                               : std::bit_cast<float>((size << kHalfDroppedBits) + rebias);
  return (bits & kHalfSign) != 0 ? -x : x;
}

uint32_t ToHalf(float x) {
  if (std::isnan(x)) return kQuietNan;
  const uint32_t sign = std::signbit(x) ? kHalfSign : 0;
  const float size = std::abs(x);
  if (size < 0x1p-14F) return sign | static_cast<uint32_t>(std::nearbyint(size * 0x1p24F));
  const uint32_t bits = std::bit_cast<uint32_t>(size) - kHalfRebias;
  return sign | std::min(ShiftToNearestEven(bits, kHalfDroppedBits), kHalfInfinity);
}

template <float kWiden(uint32_t)>
void Widen(const std::byte* from, int64_t count, float* to) {
  for (int64_t i = 0; i < count; ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, from + 2 * i, 2);
    to[i] = kWiden(bits);
  }
}

template <uint32_t kNarrow(float)>
void Narrow(const float* from, int64_t count, std::byte* to) {
  for (int64_t i = 0; i < count; ++i) {
    const auto bits = static_cast<uint16_t>(kNarrow(from[i]));
    std::memcpy(to + 2 * i, &bits, 2);
  }
}

}  // namespace

void ToFloats(DType dtype, const std::byte* from, int64_t count, float* to) {
  if (dtype == DType::kBFloat16) {
    Widen<FromBFloat16>(from, count, to);
  } else if (dtype == DType::kFloat16) {
    Widen<FromHalf>(from, count, to);
  } else {
    std::copy_n(from, 4 * count, reinterpret_cast<std::byte*>(to));
  }
}

void FromFloats(const float* from, int64_t count, DType dtype, std::byte* to) {
  if (dtype == DType::kBFloat16) {
    Narrow<ToBFloat16>(from, count, to);
  } else if (dtype == DType::kFloat16) {
    Narrow<ToHalf>(from, count, to);
  } else {
    std::copy_n(reinterpret_cast<const std::byte*>(from), 4 * count, to);
  }
}

}  // namespace attnd
