// How the tensors of a recurrent operator lie in memory. Safe to include from device code.

#ifndef ATTND_KERNELS_TYPES_SCAN_GEOMETRY_H_
#define ATTND_KERNELS_TYPES_SCAN_GEOMETRY_H_

#include <cstddef>
#include <cstdint>

#include "kernels/types/dtype.h"
#include "kernels/types/host_device.h"

namespace attnd {

inline constexpr int32_t kMaxScanDim = 256;

// What the log decay `g` has a value for.
enum class Gate : uint8_t { kNone, kPerHead, kPerChannel };

// There is a state for each value head. Query heads and key heads each divide those.
struct ScanGeometry {
  DType dtype = DType::kBFloat16;  // Of q, k, v and out.
  int32_t query_heads = 0;
  int32_t key_heads = 0;
  int32_t value_heads = 0;
  int32_t key_dim = 0;
  int32_t value_dim = 0;

  Gate gate = Gate::kNone;
  DType g_dtype = DType::kFloat32;
  DType beta_dtype = DType::kFloat32;

  // The heads of q and of k that a value head reads.
  ATTND_HOST_DEVICE int32_t QueryHead(int32_t head) const {
    return head / (value_heads / query_heads);
  }
  ATTND_HOST_DEVICE int32_t KeyHead(int32_t head) const { return head / (value_heads / key_heads); }

  // The elements of g for one token and head.
  ATTND_HOST_DEVICE int32_t gate_dim() const {
    if (gate == Gate::kNone) return 0;
    return gate == Gate::kPerHead ? 1 : key_dim;
  }

  // Bytes that one token takes in each tensor. `out` is as v.
  ATTND_HOST_DEVICE int64_t q_bytes() const { return Bytes(dtype, query_heads, key_dim); }
  ATTND_HOST_DEVICE int64_t k_bytes() const { return Bytes(dtype, key_heads, key_dim); }
  ATTND_HOST_DEVICE int64_t v_bytes() const { return Bytes(dtype, value_heads, value_dim); }
  ATTND_HOST_DEVICE int64_t g_bytes() const { return Bytes(g_dtype, value_heads, gate_dim()); }
  ATTND_HOST_DEVICE int64_t beta_bytes() const { return Bytes(beta_dtype, value_heads, 1); }

  ATTND_HOST_DEVICE static int64_t Bytes(DType type, int32_t heads, int32_t dim) {
    return int64_t{SizeOf(type)} * heads * dim;
  }

  bool operator==(const ScanGeometry&) const = default;
};

// A state is float32 [value_heads, key_dim, StateColumns], and is aligned to its elements alone. No
// final state overlaps another state of the call.
struct ScanSequence {
  int32_t tokens = 0;                    // If zero, the final state is the initial one.
  const float* initial_state = nullptr;  // Null for zeros.
  float* final_state = nullptr;          // Null if not wanted.
};

// The tokens of all a call's sequences, back to back, as [tokens, heads, dim].
struct ScanTensors {
  const std::byte* q = nullptr;  // Null, with `out`, to update the states only.
  const std::byte* k = nullptr;
  const std::byte* v = nullptr;
  const std::byte* g = nullptr;     // If there is a gate.
  const std::byte* beta = nullptr;  // For delta_rule.
  std::byte* out = nullptr;
};

// What a backward scan reads and writes, each laid out as the tensor that it is named for. Those of
// states hold all the sequences', back to back.
struct ScanGradients {
  const std::byte* d_out = nullptr;
  const float* d_state = nullptr;  // Null for zeros.
  std::byte* d_q = nullptr;
  std::byte* d_k = nullptr;
  std::byte* d_v = nullptr;
  std::byte* d_g = nullptr;          // If there is a gate.
  std::byte* d_beta = nullptr;       // For delta_rule.
  float* d_initial_state = nullptr;  // Null if not wanted.
};

}  // namespace attnd

#endif  // ATTND_KERNELS_TYPES_SCAN_GEOMETRY_H_
