// The float32 arrays that selection keeps for one sequence's cells, and the steps that work on
// them. Shared by the CPU and the GPU, which each carry out the steps.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_MEANS_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_MEANS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <variant>
#include <vector>

#include "kernels/plan/softmax/work.h"
#include "kernels/types/host_device.h"

namespace attnd::softmax {

// In the order in which they lie from Sequence::selection_offset. Each has a row for each head and
// cell. Every selection has the first; video_sparse has five, and in its backward pass all.
enum class Array : uint8_t {
  kKeys,     // Means, [kv_heads, key cells, key_dim].
  kValues,   // Means, [kv_heads, key cells, value_dim].
  kQueries,  // Means, [heads, query cells, key_dim].
  kOut,      // Attention among those, [heads, query cells, value_dim].
  kWeights,  // Its scores and then its weights, [heads, query cells, key cells].
  kDKeys,    // The gradient of each.
  kDValues,
  kDQueries,
  kDOut,
  kDWeights,
};
inline constexpr int kForwardArrays = 5;
inline constexpr int kBackwardArrays = 2 * kForwardArrays;

// to[cell] = the sum over the cell's tokens of tensor * gate, divided by CellRows::divisor.
struct Pool {
  const std::byte* tensor = nullptr;
  Array to = Array::kKeys;
  const std::byte* gate = nullptr;  // Null for ones.
  Strides strides;                  // Of both.
};

// Pool's transpose: each of a cell's tokens gains, or becomes, from[cell] * gate / divisor.
struct Spread {
  Array from = Array::kOut;
  std::byte* tensor = nullptr;
  const std::byte* gate = nullptr;
  bool adds = true;
};

// c = a b, for each key head. The query heads of its group count as more rows.
struct Multiply {
  struct Factor {
    Array array = Array::kKeys;
    bool transposed = false;
  };
  Factor a;
  Factor b;
  Array c = Array::kOut;
};

constexpr Multiply::Factor Transposed(Array array) { return {array, true}; }

// Marks each row's `top_k` scores in the map, and turns the row into softmax weights.
struct Weigh {};
// Turns the gradient of those weights into the gradient of the scores.
struct Unweigh {};

using MeansStep = std::variant<Pool, Spread, Multiply, Weigh, Unweigh>;

// The steps that a forward launch of any operator takes, before and after it attends.
std::vector<MeansStep> StepsBefore(const Work& work);
std::vector<MeansStep> StepsAfter(const Work& work);

// Rows are padded to whole 16-byte vectors.
struct Matrix {
  float* data = nullptr;
  int64_t rows = 0;
  int32_t columns = 0;

  ATTND_HOST_DEVICE int32_t stride() const { return RoundUp(columns, 4); }
  ATTND_HOST_DEVICE float* operator[](int64_t row) const { return data + row * stride(); }
};

// The rows of a tensor that one row of an array stands for.
struct CellRows {
  int64_t offset;  // In bytes, as is the stride.
  int64_t stride;
  int32_t count;
  float divisor;

  ATTND_HOST_DEVICE int64_t operator[](int32_t row) const { return offset + row * stride; }
};

struct MeansView {
  const Work& work;
  Sequence sequence;

  // Without its data.
  ATTND_HOST_DEVICE Matrix Shape(Array array) const {
    const Geometry& g = work.geometry;
    const Array kind = KindOf(array);
    const int32_t key_cells = work.selection.KeyCells(sequence);
    return {.rows = OverKeys(array) ? int64_t{g.kv_heads} * key_cells
                                    : work.selection.MapRows(g, sequence),
            .columns = kind == Array::kWeights                           ? key_cells
                       : kind == Array::kKeys || kind == Array::kQueries ? g.key_dim
                                                                         : g.value_dim};
  }

  // What the first few arrays take.
  ATTND_HOST_DEVICE int64_t Floats(int arrays) const {
    int64_t floats = 0;
    for (int array = 0; array < arrays; ++array) {
      const Matrix shape = Shape(static_cast<Array>(array));
      floats += shape.rows * shape.stride();
    }
    return floats;
  }

  ATTND_HOST_DEVICE Matrix Of(Array array) const {
    Matrix matrix = Shape(array);
    matrix.data = reinterpret_cast<float*>(work.scratch + sequence.selection_offset) +
                  Floats(static_cast<int>(array));
    return matrix;
  }

  ATTND_HOST_DEVICE Matrix Of(Array array, int32_t kv_head) const {
    const Matrix whole = Of(array);
    const int64_t rows = whole.rows / work.geometry.kv_heads;
    return {whole[kv_head * rows], rows, whole.columns};
  }

  ATTND_HOST_DEVICE int32_t HeadsOf(Array array) const {
    return OverKeys(array) ? work.geometry.kv_heads : work.geometry.query_heads;
  }
  ATTND_HOST_DEVICE int32_t CellsOf(Array array) const {
    return OverKeys(array) ? work.selection.KeyCells(sequence)
                           : work.selection.QueryCells(sequence);
  }

  // A mean is over the filled slots, one or more, but kOut goes whole to all of a cell's tokens.
  ATTND_HOST_DEVICE CellRows RowsOf(Array array, int32_t head, int32_t cell,
                                    const Strides& given) const {
    const bool keys = OverKeys(array);
    const bool is_mean = KindOf(array) != Array::kOut;
    const int32_t first = cell * work.selection.cell_tokens;
    const int32_t* sizes = keys ? work.pattern.map.cell_sizes : work.selection.query_cell_sizes;
    const int32_t count =
        std::min(is_mean && sizes != nullptr ? sizes[cell] : work.selection.cell_tokens,
                 (keys ? sequence.keys : sequence.queries) - first);
    const int32_t token =
        keys ? sequence.first_key + sequence.Stored(first) : sequence.first_query + first;
    const Strides strides =
        given.OrPacked(HeadsOf(array), work.geometry.Bytes(1, Shape(array).columns));
    return {.offset = strides.Offset(token, head),
            .stride = strides.token,
            .count = count,
            .divisor = static_cast<float>(is_mean ? count : 1)};
  }

  // The row of the map that goes with a row of kWeights.
  ATTND_HOST_DEVICE uint8_t* Marks(int64_t row) const {
    return reinterpret_cast<uint8_t*>(work.scratch) + sequence.pattern_offset +
           row * work.selection.KeyCells(sequence);
  }

  ATTND_HOST_DEVICE static Array KindOf(Array array) {
    return static_cast<Array>(static_cast<int>(array) % kForwardArrays);
  }
  ATTND_HOST_DEVICE static bool OverKeys(Array array) { return KindOf(array) <= Array::kValues; }
};

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_MEANS_H_
