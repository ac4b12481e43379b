#ifndef ATTND_KERNELS_PLAN_SOFTMAX_RANGE_POLICY_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_RANGE_POLICY_H_

#include <algorithm>
#include <cstdint>

#include "kernels/plan/softmax/key_mask.h"
#include "kernels/plan/softmax/sequence.h"

namespace attnd::softmax {

// dense: a window, sinks, and the caller's ranges.
struct RangePolicy {
  bool causal = false;
  int32_t window = 0;
  int32_t sink_tokens = 0;
  int32_t ranges_per_query = 0;
  const KeyRange* ranges = nullptr;

  // The query's window, without the sinks. It may start, or even end, before the first key.
  ATTND_HOST_DEVICE KeyRange Recent(const Sequence& sequence, int32_t query) const {
    const int32_t end = causal ? sequence.keys - sequence.queries + query + 1 : sequence.keys;
    return {window == 0 ? 0 : std::max(end, 0) - window, end};
  }

  ATTND_HOST_DEVICE KeyMask Visible(const Sequence& sequence, int32_t /*head*/, int32_t query,
                                    int32_t block) const {
    const KeyRange recent = Recent(sequence, query);
    if (window == 0 && ranges_per_query == 0) return KeysBefore(recent.end, block);
    const KeyMask seen =
        KeysIn(recent, block) | KeysBefore(std::min(sink_tokens, recent.end), block);
    if (ranges_per_query == 0) return seen;
    const KeyRange* own = ranges + sequence.pattern_offset + int64_t{query} * ranges_per_query;
    return seen & (KeysIn(own[0], block) | KeysIn(own[ranges_per_query - 1], block));
  }

  ATTND_HOST_DEVICE static KeyMask Filled(const Sequence& sequence, int32_t block) {
    return KeysBefore(sequence.keys, block);
  }

  bool operator==(const RangePolicy&) const = default;
};

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_RANGE_POLICY_H_
