// One head of one sequence, in the padded floats that scan_math.h works on.

#ifndef ATTND_KERNELS_CPU_SCAN_HEAD_H_
#define ATTND_KERNELS_CPU_SCAN_HEAD_H_

#include <hwy/aligned_allocator.h>

#include <cstdint>

#include "kernels/cpu/scan_math.h"
#include "kernels/plan/recurrent/problem.h"

namespace attnd::cpu {

using Buffer = hwy::AlignedFreeUniquePtr<float[]>;

Buffer Zeros(int64_t floats);

struct ScanSizes {
  explicit ScanSizes(const recurrent::Problem& problem);

  int64_t state_floats() const { return int64_t{rows} * columns; }

  int32_t rows;
  int32_t columns;
  int32_t chunk_tokens = 0;  // The most that a chunk has.
  int64_t heads;             // Of all the sequences together.
  bool worth_sharing;        // Between threads.
};

// A thread keeps one, and moves it from head to head.
class ScanHead {
 public:
  ScanHead(const recurrent::Problem& problem, const ScanSizes& sizes);

  // `index` is below ScanSizes::heads.
  void MoveTo(int64_t index);
  const recurrent::Sequence& sequence() const { return *sequence_; }
  int32_t head() const { return head_; }

  // The result lasts until the next call.
  Chunk Load(int32_t chunk, bool with_queries);
  // A token of that chunk among the call's tokens, and among the rows of v.
  int64_t TokenAt(int32_t index) const { return first_token_ + index; }
  int64_t RowAt(int32_t index) const { return TokenAt(index) * g_.value_heads + head_; }

  // Between a padded state and this head's share of a sequence's. Null reads as zeros, and takes no
  // writes.
  void LoadState(const float* heads, float* state) const;
  void StoreState(const float* state, float* heads) const;

 private:
  void LoadFeatures(const std::byte* tensor, int64_t row, float* to) const;
  void LoadDecay(int64_t row, float* to) const;

  const recurrent::Problem& problem_;
  const recurrent::Work& work_;
  const ScanGeometry& g_;
  const ScanSizes sizes_;
  const Buffer q_, k_, decay_, v_, beta_;

  const recurrent::Sequence* sequence_ = nullptr;
  int32_t head_ = 0;
  int64_t first_token_ = 0;
};

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_SCAN_HEAD_H_
