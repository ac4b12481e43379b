// One sequence of a softmax launch, and where its keys are. Shared by the CPU and the GPU.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_SEQUENCE_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_SEQUENCE_H_

#include <cstddef>
#include <cstdint>

#include "kernels/types/geometry.h"
#include "kernels/types/host_device.h"

namespace attnd::softmax {

struct Sequence {
  int32_t queries = 0;
  int32_t keys = 0;
  int32_t first_query = 0;  // Its first token in q, out and lse.
  int32_t first_key = 0;    // Its first token in k and v, or its first entry in the page table.

  // The keys that a pattern counts may differ from those in memory by one run after the sinks:
  // a dense layer counts keys whose pages are gone, and a hierarchical one skips keys that are
  // still there. Keys from `jump_at` on lie `jump` tokens further along.
  int32_t jump_at = 0;
  int32_t jump = 0;

  // The first keys, which the call does not write: they can be read while it stores the others.
  int32_t settled_keys = 0;
  int32_t first_new_key = 0;  // Its first token in a step's k and v.
  int32_t index = 0;          // Its place among the call's, by which Modifiers know it.

  int64_t pattern_offset = 0;    // Its first key range, or the first byte of its map or picks.
  int64_t selection_offset = 0;  // Its bytes of scratch memory for selection.

  ATTND_HOST_DEVICE int32_t key_blocks() const { return CeilDiv(keys, kPageTokens); }
  ATTND_HOST_DEVICE int32_t Stored(int32_t key) const { return key < jump_at ? key : key + jump; }

  bool operator==(const Sequence&) const = default;
};

// Consecutive tokens of one head.
struct Rows {
  const std::byte* first;
  int64_t stride;

  ATTND_HOST_DEVICE const std::byte* operator[](int32_t row) const { return first + row * stride; }
};

// One head of a tensor, from `token` on.
ATTND_HOST_DEVICE Rows HeadRows(const std::byte* tensor, const Strides& strides, int32_t token,
                                int32_t head) {
  return {tensor + strides.Offset(token, head), strides.token};
}

// Keys and values, in tensors or in pages.
struct KeyStore {
  const std::byte* k = nullptr;  // Both are the pool if there is a page table.
  const std::byte* v = nullptr;
  int64_t k_bytes = 0;  // Of the pool, or else as if the tensors were packed.
  int64_t v_bytes = 0;
  bool paged = false;
  const uint32_t* pages = nullptr;  // Their pool offsets, in units of kPageAlignment.
  int32_t page_count = 0;
  // A step's k and v, if the kernel that attends is also to store them.
  const std::byte* new_k = nullptr;
  const std::byte* new_v = nullptr;
  Strides k_strides;  // Of the tensors, or of a step's.
  Strides v_strides;

  // The pool offset of the page that holds a key.
  ATTND_HOST_DEVICE int64_t PageOf(const Sequence& sequence, int32_t key) const {
    return pages[sequence.first_key + sequence.Stored(key) / kPageTokens] * kPageAlignment;
  }

  // A head's rows from `key` on. In pages, `key` starts a block and the rows end with it.
  ATTND_HOST_DEVICE Rows Keys(const Geometry& g, const Sequence& sequence, int32_t head,
                              int32_t key) const {
    if (paged) return {k + PageOf(sequence, key) + g.PageKeys(head), g.PageKeyStride()};
    return HeadRows(k, k_strides, sequence.first_key + sequence.Stored(key), head);
  }

  ATTND_HOST_DEVICE Rows Values(const Geometry& g, const Sequence& sequence, int32_t head,
                                int32_t key) const {
    if (paged) return {v + PageOf(sequence, key) + g.PageValues(head), g.PageValueStride()};
    return HeadRows(v, v_strides, sequence.first_key + sequence.Stored(key), head);
  }

  // In int8 pages, the scales of a head's block from `key`. Null in any other store.
  ATTND_HOST_DEVICE const uint16_t* Scales(const Geometry& g, const Sequence& sequence,
                                           int32_t head, int32_t key, bool of_values) const {
    if (!g.is_int8()) return nullptr;
    return reinterpret_cast<const uint16_t*>(
        k + PageOf(sequence, key) + (of_values ? g.PageValueScales(head) : g.PageKeyScales(head)));
  }
};

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_SEQUENCE_H_
