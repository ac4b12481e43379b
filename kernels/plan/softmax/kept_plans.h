// The last few plans, for calls that are laid out alike. A model's layers mostly are: they differ
// only in their tensors and their pages, so all but the first need no planning and almost no
// upload.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_KEPT_PLANS_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_KEPT_PLANS_H_

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/plan/softmax/plan.h"
#include "kernels/plan/softmax/problem.h"

namespace attnd::softmax {

// Only for `dense` without key ranges, and for one way of choosing tilings. An `epoch` is a number
// that changes when tables that were placed may no longer be read. Not thread-safe.
class KeptPlans {
 public:
  // `bound` is the one launch that covers the problem.
  void Keep(const Problem& problem, const BackwardWork& bound, int64_t epoch);

  // What Plan::BindBackward would give, if a kept plan fits. It places only the pages.
  std::optional<BackwardWork> Bind(const Problem& problem, int64_t epoch, Plan::Place place);

  // What Bind may place.
  static int64_t TableBytes(const Problem& problem);

 private:
  struct Kept {
    std::vector<Sequence> sequences;
    std::vector<size_t> page_counts;
    BackwardWork bound;
    int64_t epoch = -1;

    bool Fits(const Problem& problem) const;
  };

  std::array<Kept, 4> kept_;  // A model may alternate between kinds of layer.
  size_t oldest_ = 0;
  std::vector<uint32_t> pages_;
};

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_KEPT_PLANS_H_
