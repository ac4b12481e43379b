#ifndef ATTND_KERNELS_PLAN_SOFTMAX_PICK_POLICY_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_PICK_POLICY_H_

#include <algorithm>
#include <cstdint>

#include "kernels/plan/softmax/key_mask.h"
#include "kernels/plan/softmax/sequence.h"

namespace attnd::softmax {

// moba: each query has picked some chunks of keys. The picks are [heads, groups of 64 queries,
// chunks], a word with a bit for each query of the group, so one load tells how a slice sees a
// chunk. Chunks need not line up with blocks.
struct PickPolicy {
  using Word = uint64_t;
  static constexpr int32_t kGroup = 64;

  int32_t chunk_tokens = kPageTokens;
  std::byte* picks = nullptr;

  ATTND_HOST_DEVICE KeyMask Visible(const Sequence& sequence, int32_t head, int32_t query,
                                    int32_t block) const {
    const Word* words = Words(sequence, head, query / kGroup);
    KeyMask keys = 0;
    ForEachChunk(sequence, block, [&](int32_t chunk, KeyMask own) {
      if ((words[chunk] >> query % kGroup & 1) != 0) keys |= own;
    });
    return keys;
  }

  ATTND_HOST_DEVICE static KeyMask Filled(const Sequence& sequence, int32_t block) {
    return KeysBefore(sequence.keys, block);
  }

  ATTND_HOST_DEVICE Coverage Cover(const Sequence& sequence, int32_t head, int32_t first_query,
                                   int32_t queries, int32_t block) const {
    const Word* words = Words(sequence, head, first_query / kGroup);
    const Word asking = KeysIn({first_query, first_query + queries}, first_query / kGroup);
    Coverage coverage{.some = false, .whole = Filled(sequence, block) == kAllKeys};
    ForEachChunk(sequence, block, [&](int32_t chunk, KeyMask /*own*/) {
      coverage.some |= (words[chunk] & asking) != 0;
      coverage.whole &= (words[chunk] & asking) == asking;
    });
    return coverage;
  }

  // Neighbouring queries pick different chunks, so a slice sees far more blocks than any of its
  // queries does. Kernels that can do so take a chunk at a time instead, with the queries that
  // picked it, unless chunks would fill too little of a block.
  ATTND_HOST_DEVICE bool WorthGathering() const { return 2 * chunk_tokens >= kPageTokens; }

  ATTND_HOST_DEVICE KeyRange KeysOf(const Sequence& sequence, int32_t chunk) const {
    return {chunk * chunk_tokens, std::min((chunk + 1) * chunk_tokens, sequence.keys)};
  }

  ATTND_HOST_DEVICE Word* Words(const Sequence& sequence, int32_t head, int32_t group) const {
    const int64_t row = int64_t{head} * CeilDiv(sequence.queries, kGroup) + group;
    return reinterpret_cast<Word*>(picks + sequence.pattern_offset) +
           row * CeilDiv(sequence.keys, chunk_tokens);
  }

  // Calls `f` with each chunk that has keys in the block, and those keys.
  template <typename F>
  ATTND_HOST_DEVICE void ForEachChunk(const Sequence& sequence, int32_t block, F f) const {
    const int32_t end = std::min((block + 1) * kPageTokens, sequence.keys);
    ATTND_NO_UNROLL
    for (int32_t chunk = block * kPageTokens / chunk_tokens; chunk * chunk_tokens < end; ++chunk) {
      f(chunk, KeysIn(KeysOf(sequence, chunk), block));
    }
  }
};

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_PICK_POLICY_H_
