// How tokens lie in memory: in packed tensors, and in pages. Safe to include from device code.

#ifndef ATTND_KERNELS_TYPES_GEOMETRY_H_
#define ATTND_KERNELS_TYPES_GEOMETRY_H_

#include <cstddef>
#include <cstdint>

#include "kernels/types/dtype.h"
#include "kernels/types/host_device.h"
#include "kernels/types/strides.h"

namespace attnd {

inline constexpr int32_t kMaxDim = 1024;
inline constexpr int32_t kMaxHeads = 1024;
inline constexpr int32_t kMaxSequences = 1 << 20;  // In a call.
// Of a sequence, and of a whole call. It leaves room to add two positions in 32 bits.
inline constexpr int32_t kMaxTokens = 1'000'000'000;

// Keys are stored, fetched and masked in blocks of this many tokens. A page holds one block.
inline constexpr int32_t kPageTokens = 64;
// A page's offset in the pool is a multiple of this, and so is its size.
inline constexpr int64_t kPageAlignment = 512;

// The keys [start, end).
struct KeyRange {
  int32_t start = 0;
  int32_t end = 0;
};

// The tokens of all a call's sequences, back to back, as [tokens, heads, dim].
struct PackedTensors {
  const std::byte* q = nullptr;
  const std::byte* k = nullptr;
  const std::byte* v = nullptr;
  std::byte* out = nullptr;
  float* lse = nullptr;  // Null if not wanted.
  InputStrides strides;  // Unless these say otherwise.
};

// What a softmax backward pass reads and writes, each packed, and shaped as its name says.
struct PackedGradients {
  const std::byte* d_out = nullptr;
  const float* d_lse = nullptr;  // Null for zeros.
  std::byte* d_q = nullptr;
  std::byte* d_k = nullptr;
  std::byte* d_v = nullptr;
  std::byte* d_gate = nullptr;  // Null unless the call has a gate.
  std::byte* d_bias = nullptr;  // Null unless the call has a bias, and wants its gradient.
};

// How a layer's pages hold its keys and values.
enum class PageFormat : uint8_t {
  kExact,   // As they came.
  kInt8,    // Rotated and rounded to 8 bits, as kernels/plan/softmax/int8.h describes.
  kLatent,  // The keys alone. A token's value is the first `value_dim` elements of its key.
};

struct Geometry {
  DType dtype = DType::kBFloat16;
  int32_t query_heads = 0;
  int32_t kv_heads = 0;
  int32_t key_dim = 0;
  int32_t value_dim = 0;
  PageFormat format = PageFormat::kExact;  // A stateless call has no other.

  ATTND_HOST_DEVICE bool is_int8() const { return format == PageFormat::kInt8; }
  ATTND_HOST_DEVICE bool is_latent() const { return format == PageFormat::kLatent; }

  // Query heads that share a key head.
  ATTND_HOST_DEVICE int32_t group() const { return query_heads / kv_heads; }

  ATTND_HOST_DEVICE int32_t larger_dim() const { return key_dim > value_dim ? key_dim : value_dim; }

  // Bytes that one token takes in each tensor.
  ATTND_HOST_DEVICE int64_t q_bytes() const { return Bytes(query_heads, key_dim); }
  ATTND_HOST_DEVICE int64_t k_bytes() const { return Bytes(kv_heads, key_dim); }
  ATTND_HOST_DEVICE int64_t v_bytes() const { return Bytes(kv_heads, value_dim); }
  ATTND_HOST_DEVICE int64_t out_bytes() const { return Bytes(query_heads, value_dim); }
  ATTND_HOST_DEVICE int64_t lse_bytes() const { return int64_t{4} * query_heads; }

  // Bytes from one token's key, or value, to the next in a page.
  ATTND_HOST_DEVICE int32_t PageKeyStride() const {
    return is_int8() ? key_dim : SizeOf(dtype) * key_dim;
  }
  ATTND_HOST_DEVICE int32_t PageValueStride() const {
    if (is_latent()) return PageKeyStride();
    return is_int8() ? value_dim : SizeOf(dtype) * value_dim;
  }

  // A page has these parts, in order. The functions give one head's offset.
  //
  //   keys          [kv_heads, 64, key_dim]
  //   values        [kv_heads, 64, value_dim]     unless it is latent
  //   key scales    bfloat16 [kv_heads, 64]       in int8
  //   value scales  bfloat16 [kv_heads, 64]       in int8
  //   mean keys     float32 [kv_heads, mean_dim]  in a hierarchical layer
  ATTND_HOST_DEVICE int64_t PageKeys(int32_t head) const {
    return int64_t{head} * kPageTokens * PageKeyStride();
  }
  ATTND_HOST_DEVICE int64_t PageValues(int32_t head) const {
    return (is_latent() ? 0 : PageKeys(kv_heads)) + int64_t{head} * kPageTokens * PageValueStride();
  }
  ATTND_HOST_DEVICE int64_t PageKeyScales(int32_t head) const {
    return PageValues(kv_heads) + (is_int8() ? int64_t{2} * head * kPageTokens : 0);
  }
  ATTND_HOST_DEVICE int64_t PageValueScales(int32_t head) const {
    return PageKeyScales(kv_heads + head);
  }
  ATTND_HOST_DEVICE int64_t PageMean(int32_t head) const {
    return PageValueScales(kv_heads) + int64_t{4} * head * mean_dim();
  }
  // Mean keys are padded with zeros to whole 16-byte vectors.
  ATTND_HOST_DEVICE int32_t mean_dim() const { return RoundUp(key_dim, 4); }

  ATTND_HOST_DEVICE int64_t Bytes(int32_t heads, int32_t dim) const {
    return int64_t{SizeOf(dtype)} * heads * dim;
  }

  bool operator==(const Geometry&) const = default;
};

}  // namespace attnd

#endif  // ATTND_KERNELS_TYPES_GEOMETRY_H_
