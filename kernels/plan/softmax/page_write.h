// A step's new keys and values on their way into pages. Shared by the CPU and the GPU.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_PAGE_WRITE_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_PAGE_WRITE_H_

#include <cstddef>
#include <cstdint>

#include "kernels/plan/softmax/sequence.h"
#include "kernels/types/geometry.h"
#include "kernels/types/host_device.h"

namespace attnd::softmax {

// Consecutive tokens that go to one page.
struct PageWrite {
  int64_t page = 0;
  int32_t first_token = 0;  // In the source.
  int16_t first_slot = 0;
  int16_t tokens = 0;
};

struct WriteSource {
  Geometry geometry;
  std::byte* pool = nullptr;
  const std::byte* k = nullptr;
  const std::byte* v = nullptr;  // Null to leave the values alone.
  bool keeps_means = false;      // If so, each write fills its page.
  Strides k_strides;
  Strides v_strides;

  ATTND_HOST_DEVICE Rows Keys(const PageWrite& write, int32_t head) const {
    return HeadRows(k, k_strides, write.first_token, head);
  }
  ATTND_HOST_DEVICE Rows Values(const PageWrite& write, int32_t head) const {
    return HeadRows(v, v_strides, write.first_token, head);
  }
};

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_PAGE_WRITE_H_
