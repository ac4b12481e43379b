#include "kernels/plan/softmax/means.h"

namespace attnd::softmax {

using enum Array;

std::vector<MeansStep> StepsBefore(const Work& work) {
  if (!work.selects || work.store.paged) return {};
  if (work.selection.selector != Selector::kVideoSparse) return {Pool{work.store.k, kKeys}};
  return {Pool{work.q, kQueries},
          Pool{work.store.k, kKeys},
          Pool{work.store.v, kValues},
          Multiply{{kQueries}, Transposed(kKeys), kWeights},
          Weigh{},
          Multiply{{kWeights}, {kValues}, kOut}};
}

std::vector<MeansStep> StepsAfter(const Work& work) {
  if (!work.selects || work.selection.selector != Selector::kVideoSparse) return {};
  return {Spread{.from = kOut, .tensor = work.out, .gate = work.selection.gate}};
}

}  // namespace attnd::softmax
