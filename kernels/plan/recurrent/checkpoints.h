// Where a backward scan keeps the states from which it recomputes. Safe to include from device
// code.
//
// It keeps the state before every chunk but a sequence's first, which is the initial state. Those
// points lie a chunk or more apart in the call's tokens, so their positions can number them, and
// short sequences cost nothing.

#ifndef ATTND_KERNELS_PLAN_RECURRENT_CHECKPOINTS_H_
#define ATTND_KERNELS_PLAN_RECURRENT_CHECKPOINTS_H_

#include <cstdint>

#include "kernels/plan/recurrent/work.h"

namespace attnd::recurrent {

// For a call of this many tokens.
inline int64_t CheckpointCount(int32_t tokens) { return tokens / kChunkTokens; }

// `chunk` is at least 1.
ATTND_HOST_DEVICE int64_t CheckpointBefore(const Sequence& sequence, int32_t chunk) {
  return sequence.first_token / kChunkTokens + chunk - 1;
}

}  // namespace attnd::recurrent

#endif  // ATTND_KERNELS_PLAN_RECURRENT_CHECKPOINTS_H_
