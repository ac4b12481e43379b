// The vector arithmetic of scans, with the widest instructions that the processor has.
//
// A state is held transposed, [columns, rows], so that a vector's lanes are key channels, as they
// are in q, k and g. Both of its sizes are padded with zeros.

#ifndef ATTND_KERNELS_CPU_SCAN_MATH_H_
#define ATTND_KERNELS_CPU_SCAN_MATH_H_

#include <cstdint>

#include "kernels/plan/recurrent/work.h"

namespace attnd::cpu {

inline constexpr int32_t kRowGranule = 16;
// The columns of a state are independent, and go through a chunk this many at a time.
inline constexpr int32_t kStripColumns = 4;

// Some tokens of one head, with their features applied.
struct Chunk {
  int32_t tokens = 0;
  int32_t rows = 0;              // A multiple of kRowGranule.
  int32_t columns = 0;           // A multiple of kStripColumns.
  const float* q = nullptr;      // [tokens, rows]
  const float* k = nullptr;      // [tokens, rows]
  const float* decay = nullptr;  // [tokens, rows], or null without a gate.
  const float* v = nullptr;      // [tokens, columns]
  const float* beta = nullptr;   // [tokens], or null unless under the delta rule.
};

// Each is laid out as what it is named for. d_g is as `decay`, and d_out as v.
struct ChunkGradients {
  const float* d_out = nullptr;
  float* d_q = nullptr;
  float* d_k = nullptr;
  float* d_g = nullptr;
  float* d_v = nullptr;
  float* d_beta = nullptr;
};

// Takes `state` through the chunk. Unless `out` is null, writes S'q there, laid out as v.
void Advance(const Chunk& chunk, float* state, float* out);

// Takes `d_state` from the chunk's end back to its start, where the state was `state`. `history` is
// room for [tokens + 1, kStripColumns, rows].
void Retreat(const Chunk& chunk, const float* state, float* d_state, float* history,
             const ChunkGradients& gradients);

// These work in place, on a row of `dim` floats and then zeros up to a multiple of kRowGranule.
void Exponentiate(int32_t dim, float* row);
void ApplyFeatures(recurrent::Features features, int32_t dim, float* row);
// Turns the gradient of the features of `raw` into that of `raw`.
void ChainFeatures(recurrent::Features features, int32_t dim, const float* raw, float* gradient);

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_SCAN_MATH_H_
