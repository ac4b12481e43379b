#include "kernels/plan/softmax/means.h"

namespace attnd::softmax {

using enum Array;

std::vector<MeansStep> StepsBefore(const Work& work) {
  if (!work.selects || work.store.paged) return {};
  const Pool keys{.tensor = work.store.k, .to = kKeys, .strides = work.store.k_strides};
  if (work.selection.selector != Selector::kVideoSparse) return {keys};
  return {Pool{.tensor = work.q, .to = kQueries, .strides = work.q_strides},
          keys,
          Pool{.tensor = work.store.v, .to = kValues, .strides = work.store.v_strides},
          Multiply{{kQueries}, Transposed(kKeys), kWeights},
          Weigh{},
          Multiply{{kWeights}, {kValues}, kOut}};
}

std::vector<MeansStep> StepsAfter(const Work& work) {
  if (!work.selects || work.selection.selector != Selector::kVideoSparse) return {};
  return {Spread{.from = kOut, .tensor = work.out, .gate = work.selection.gate}};
}

}  // namespace attnd::softmax
