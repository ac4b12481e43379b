// Online softmax attention in true fp32, without tensor cores: any float type, any dims, any GPU.
// It also checks the tuned kernels at sizes that the CPU can't reach.
//
// A thread block takes 16 rows of a one-slice tile, and up to 512 of their columns. For each block
// of 64 keys:
//
//   scores   a thread has one key and eight rows; keys come through shared memory in 32-dim strips
//   weights  a warp has four rows
//   values   a thread has every 128th column of all 16 rows, and reads values from global memory

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/cuda/softmax/modifiers.cuh"
#include "kernels/plan/softmax/int8.h"

namespace attnd::cuda {
namespace {

using ptx::kWarpThreads;
using softmax::KeyMask;

constexpr int kThreads = 128;
constexpr int kRows = 16;
constexpr int kDimsAtOnce = 32;
constexpr int kColumns = 512;
constexpr int kColumnsPerThread = kColumns / kThreads;

struct Shared {
  float k[kPageTokens][kDimsAtOnce + 1];  // Padded against bank conflicts.
  float scores[kRows][kPageTokens];
  float max[kRows];
  float sum[kRows];
  float decay[kRows];
  KeyMask visible[kRows];
  float q[kMaxDim][kRows];  // A launch has room only for its own dim.
};

struct StoredRows {
  softmax::Rows rows;
  const uint16_t* scales;  // Null unless they are int8.

  template <typename T>
  __device__ float At(int row, int d) const {
    return scales == nullptr ? LoadElement<T>(rows[row], d)
                             : softmax::int8::Decode(rows[row][d], scales[row]);
  }
};

template <typename T>
struct PlainTile {
  const softmax::Work& work;
  Shared& shared;
  softmax::Tile tile;
  softmax::Sequence sequence;
  float out[kColumnsPerThread][kRows] = {};

  __device__ softmax::Row RowAt(int row) const {
    return work.RowOf(sequence, tile, blockIdx.y * kRows + row);
  }

  __device__ static int ColumnAt(int index) {
    return blockIdx.z * kColumns + index * kThreads + threadIdx.x;
  }

  __device__ void Begin() {
    const int dim = work.geometry.key_dim;
    for (int row = 0; row < kRows; ++row) {
      const softmax::Row place = RowAt(row);
      const std::byte* query = work.Queries(sequence, place.head, place.query).first;
      for (int d = threadIdx.x; d < RoundUp(dim, kDimsAtOnce); d += kThreads) {
        shared.q[d][row] = place.real && d < dim ? LoadElement<T>(query, d) : 0;
      }
    }
    if (threadIdx.x < kRows) {
      shared.max[threadIdx.x] = -INFINITY;
      shared.sum[threadIdx.x] = 0;
    }
  }

  __device__ void Score(StoredRows keys, KeyMask filled, int first_key) {
    constexpr int kRowsPerThread = kRows * kPageTokens / kThreads;
    const int key = threadIdx.x % kPageTokens;
    const int first_row = threadIdx.x / kPageTokens * kRowsPerThread;
    const int dim = work.geometry.key_dim;
    float sums[kRowsPerThread] = {};
    for (int first = 0; first < dim; first += kDimsAtOnce) {
      __syncthreads();
#pragma unroll 4
      for (int i = threadIdx.x; i < kPageTokens * kDimsAtOnce; i += kThreads) {
        const int j = i / kDimsAtOnce;
        const int d = i % kDimsAtOnce;
        const bool real = (filled >> j & 1) != 0 && first + d < dim;
        shared.k[j][d] = real ? keys.At<T>(j, first + d) : 0;
      }
      __syncthreads();
#pragma unroll 4
      for (int d = 0; d < kDimsAtOnce; ++d) {
#pragma unroll
        for (int i = 0; i < kRowsPerThread; ++i) {
          sums[i] += shared.q[first + d][first_row + i] * shared.k[key][d];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      const bool seen = (shared.visible[first_row + i] >> key & 1) != 0;
      shared.scores[first_row + i][key] = seen ? work.logits.Reshape(sums[i]) : -INFINITY;
    }
    if (!work.modifiers.adds()) return;
#pragma unroll 1
    for (int row = first_row; row < first_row + kRowsPerThread; ++row) {
      if ((shared.visible[row] >> key & 1) == 0) continue;
      const softmax::Row place = RowAt(row);
      shared.scores[row][key] = WithTerms(work, work.TermsOf(sequence, place.head, place.query),
                                          first_key + key, shared.scores[row][key]);
    }
  }

  __device__ void Weigh(int first_key) {
    const int lane = ptx::LaneIndex();
    const float factor = work.logits.factor;
    for (int row = ptx::WarpIndex(); row < kRows; row += kThreads / kWarpThreads) {
      float& low = shared.scores[row][lane];
      float& high = shared.scores[row][lane + kWarpThreads];
      const float old_max = shared.max[row];
      const float max = fmaxf(old_max, ptx::MaxAcross(fmaxf(low, high)));
      const float base = max == -INFINITY ? 0 : max;
      low = expf((low - base) * factor);
      high = expf((high - base) * factor);
      const float added = ptx::SumAcross(low + high);
      const softmax::Row place = RowAt(row);
      low *= DropoutFactor(work, sequence, place.head, place.query, first_key + lane);
      high *=
          DropoutFactor(work, sequence, place.head, place.query, first_key + lane + kWarpThreads);
      __syncwarp();
      if (lane == 0) {
        shared.max[row] = max;
        shared.decay[row] = expf((old_max - base) * factor);
        shared.sum[row] = shared.sum[row] * shared.decay[row] + added;
      }
    }
  }

  __device__ void Accumulate(StoredRows values, KeyMask filled) {
#pragma unroll
    for (int column = 0; column < kColumnsPerThread; ++column) {
      const int d = ColumnAt(column);
      if (d >= work.geometry.value_dim) continue;
#pragma unroll
      for (int row = 0; row < kRows; ++row) out[column][row] *= shared.decay[row];
#pragma unroll 4
      for (int key = 0; key < kPageTokens; ++key) {
        const float value = (filled >> key & 1) != 0 ? values.At<T>(key, d) : 0;
#pragma unroll
        for (int row = 0; row < kRows; ++row) out[column][row] += shared.scores[row][key] * value;
      }
    }
  }

  __device__ void Step(int block) {
    const Geometry& g = work.geometry;
    const int head = tile.head / g.group();
    if (threadIdx.x < kRows) {
      const softmax::Row row = RowAt(threadIdx.x);
      shared.visible[threadIdx.x] =
          row.real ? work.pattern.Visible(sequence, row.head, row.query, block) : 0;
    }
    const KeyMask filled = work.pattern.Filled(sequence, block);
    const int key = block * kPageTokens;
    Score({work.store.Keys(g, sequence, head, key),
           work.store.Scales(g, sequence, head, key, /*of_values=*/false)},
          filled, key);
    __syncthreads();
    Weigh(block * kPageTokens);
    __syncthreads();
    Accumulate({work.store.Values(g, sequence, head, key),
                work.store.Scales(g, sequence, head, key, /*of_values=*/true)},
               filled);
  }

  __device__ void Finish() {
    const int dim = work.geometry.value_dim;
    __syncthreads();
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const softmax::Row place = RowAt(row);
      if (!place.real) continue;
      const float sum = shared.sum[row];
      const float scale = sum == 0 ? 0 : 1 / sum;
      const int64_t index = work.IndexOf(sequence, place);
      const softmax::Partial partial = work.PartialOf(tile, place, tile.part);
#pragma unroll
      for (int column = 0; column < kColumnsPerThread; ++column) {
        const int d = ColumnAt(column);
        if (d < dim && tile.parts > 1) partial.values[d] = out[column][row];
        if (d < dim && tile.parts == 1) {
          StoreElement<T>(work.out, index * dim + d, out[column][row] * scale);
        }
      }
      if (ColumnAt(0) != 0) continue;
      if (tile.parts > 1) {
        *partial.max = shared.max[row];
        *partial.sum = sum;
      } else if (work.lse != nullptr) {
        work.lse[index] = shared.max[row] * work.logits.factor + logf(sum);
      }
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    PlainKernel(const __grid_constant__ softmax::Work work) {
  extern __shared__ __align__(16) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  AwaitEarlierKernels();
  const softmax::Tile tile = work.TileAt(blockIdx.x);
  PlainTile<T> rows{work, shared, tile, work.sequences[tile.sequence]};
  if (!rows.RowAt(0).real) return;
  rows.Begin();
  const softmax::BlockRun visits = work.VisitsOf(tile);
  for (int index = visits.start; index < visits.end; ++index) {
    rows.Step(work.VisitAt(tile, index).block());
  }
  rows.Finish();
}

}  // namespace

cudaError_t AttendPlain(const softmax::Work& work, Chain& chain) {
  const Geometry& g = work.geometry;
  const Grid grid{
      dim3(work.tile_count, softmax::kSliceRows / kRows, CeilDiv(g.value_dim, kColumns)), kThreads,
      offsetof(Shared, q) + RoundUp(g.key_dim, kDimsAtOnce) * sizeof(Shared::q[0])};
  return WithElement(work.geometry.dtype,
                     [&]<typename T>(T) { return Launch(chain, PlainKernel<T>, grid, work); });
}

}  // namespace attnd::cuda
