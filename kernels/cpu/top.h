#ifndef ATTND_KERNELS_CPU_TOP_H_
#define ATTND_KERNELS_CPU_TOP_H_

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "absl/types/span.h"

namespace attnd::cpu {

// Marks the `count` highest scores. Ties go to the lower index; -inf and NaN are never taken.
inline void MarkTop(absl::Span<const float> scores, int32_t count, uint8_t* marks) {
  std::vector<int32_t> order;
  for (int32_t i = 0; i < std::ssize(scores); ++i) {
    marks[i] = 0;
    if (scores[i] > -INFINITY) order.push_back(i);
  }
  const auto end = order.begin() + std::min<int64_t>(count, std::ssize(order));
  std::nth_element(order.begin(), end, order.end(), [&](int32_t a, int32_t b) {
    return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
  });
  std::for_each(order.begin(), end, [&](int32_t i) { marks[i] = 1; });
}

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_TOP_H_
