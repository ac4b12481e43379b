// Attention for a few queries over many keys, with mma.sync and cp.async, on any GPU. It reads
// bf16, fp16, int8 and latent pages, and plain tensors. For each step, which is a block of 64 keys:
//
//   S' = K Q'      P' = exp(factor (S' - max))      O' = decay O' + V' P'
//
// Everything is transposed, so that a product has 16 keys or columns and only 8 rows of queries.
// A thread block takes one tile, or one part of it. Its four warps each score 16 of a step's keys,
// agree on the rows' maxima, trade their weights, and each add up a quarter of the columns. So the
// output takes few registers, and there is room to fold one part after another as a merge would.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/cuda/softmax/decode/blocks.cuh"
#include "kernels/cuda/softmax/decode/kernels.h"
#include "kernels/cuda/softmax/int8/widen.cuh"

namespace attnd::cuda {
namespace decode {
namespace {

constexpr int kSide = 16;  // Of a product's `a`.
constexpr int kStepsLookedUp = 64;

template <typename T, int kDim, int kRowBands, bool kHasInt8 = false>
struct Config {
  using Element = T;  // Of the products.
  static constexpr bool kInt8 = kHasInt8;
  static constexpr bool kLatent = kDim == kLatentKeyDim;
  static constexpr int kKeyDim = kDim;
  static constexpr int kValueDim = kLatent ? kLatentValueDim : kDim;
  static constexpr int kBands = kRowBands;
  static constexpr int kElementBytes = kInt8 ? 1 : 2;
  using Block = decode::Block<kDim * kElementBytes>;

  // Values are needed later in a step than keys, so they have a slot more. A latent block is both,
  // and there is room for only one.
  static constexpr int SlotsFor(int depth) { return kLatent ? 1 : 2 * depth + 1; }
};

struct Parameters {
  softmax::Work work;
  Counters* counters;  // Null unless MergesItself.
  int depth;
};

template <typename C>
struct alignas(16) Int8Room {
  uint16_t scales[kMostDepth][2][kPageTokens];  // Of keys and of values, for each slot of keys.
  uint16_t queries[C::kBands * kBandRows][C::kKeyDim + kSide];
  float lines[kWarps][C::kKeyDim];
};

// The slots of keys, and then those of values, follow this.
template <typename C>
struct alignas(128) Shared {
  uint32_t weights[C::kBands][kPageTokens][kBandRows / 2];
  alignas(16) float2 maxima[C::kBands][kBandRows / 2][kWarps];  // For each pair of rows.
  float2 sums[C::kBands][kBandRows / 2][kWarps];
  uint32_t places[kStepsLookedUp];
  Job job;
  std::conditional_t<C::kInt8, Int8Room<C>, bool> int8;
};

// Of a product's sums, element i is for row 2 (lane % 4) + i % 2 of the band, and for key or column
// lane / 4 + 8 (i / 2).
template <typename C>
class Decoder {
 public:
  __device__ Decoder(const Parameters& parameters, Shared<C>& shared)
      : parameters_(parameters),
        work_(parameters.work),
        shared_(shared),
        job_(shared.job),
        keys_(BlockSource::Of(work_, job_, /*values=*/false).ForThisLane<Block>()),
        values_(BlockSource::Of(work_, job_, /*values=*/true).ForThisLane<Block>()),
        blocks_(job_) {}

  // The first steps have been looked up.
  __device__ void Run() {
    Start();
    const int part_steps = job_.tile.part_steps;
    int steps_in_part = 0;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const bool ends_part = ++steps_in_part == part_steps || step + 1 == steps_;
      Step(step, ends_part);
      if (!ends_part) continue;
      Fold();
      steps_in_part = 0;
    }
    Finish();
  }

  __device__ static void LookUp(const softmax::Work& work, const Job& job, int first_step,
                                Shared<C>& shared) {
    if (const int own = threadIdx.x; own < min(kStepsLookedUp, job.steps - first_step)) {
      shared.places[own] = BlockSource::PlaceOf(work, job, first_step + own);
    }
  }

 private:
  using T = typename C::Element;
  using Block = typename C::Block;
  using Scores = float[C::kBands][4];
  static constexpr int kBands = C::kBands;
  static constexpr int kWarpSquares = C::kValueDim / kWarps / kSide;

  __device__ int depth() const { return parameters_.depth; }
  __device__ Block KeysIn(int slot) const {
    return {ptx::SharedAddress(&shared_ + 1) + slot * Block::kBytes};
  }
  __device__ Block ValuesIn(int slot) const { return KeysIn(C::kLatent ? 0 : depth() + slot); }
  __device__ int RowIn(int band, int i) const { return band * kBandRows + 2 * pair_ + i % 2; }
  __device__ int KeyOf(int i) const { return warp_ * kWarpKeys + lane_ / 4 + i / 2 * 8; }

  __device__ float* line() const {
    if constexpr (C::kInt8) return shared_.int8.lines[warp_];
    return nullptr;
  }

  // New keys are stored while the first loads are in flight, unless those would read them.
  __device__ void Start() {
    const int first_new_step = job_.FirstNewStep(work_);
    const int early = min(first_new_step, depth());
#pragma unroll 1
    for (int step = 0; step <= depth(); ++step) {
      if (step == early) {
        LoadQueries();
        if (first_new_step < steps_) StoreNewKeys<C::kInt8>(work_, job_, line());
        __syncthreads();
      }
      if (step < depth()) Fetch(step, step, step);
    }
  }

  // In int8 a lane's four elements of a square are neighbours, as its four bytes of a key are.
  __device__ void LoadQueries() {
    if constexpr (C::kInt8) {
      auto& staged = shared_.int8.queries;
      RotateQueries(work_, job_, {reinterpret_cast<std::byte*>(staged), sizeof(staged[0])}, line());
      __syncthreads();
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const int row = band * kBandRows + lane_ / 4;
      const softmax::Row place = work_.RowOf(job_.sequence, job_.tile, row);
      const void* from = work_.Queries(job_.sequence, place.head, place.query).first;
      if constexpr (C::kInt8) from = shared_.int8.queries[row];
      const int pairs = row < job_.rows ? work_.geometry.key_dim / 2 : 0;
#pragma unroll
      for (int i = 0; i < C::kKeyDim / 8; ++i) {
        const int at = C::kInt8 ? i / 2 * 8 + 2 * pair_ + i % 2 : 4 * i + pair_;
        q_[band][i] = at < pairs ? static_cast<const uint32_t*>(from)[at] : 0;
      }
    }
  }

  // Of a warp's first four lanes, two copy the scales of its keys, and two those of its values.
  __device__ int OwnScale() const { return warp_ * kWarpKeys + lane_ % 2 * 8; }
  __device__ const std::byte* FindScales() const {
    const Geometry& g = work_.geometry;
    return work_.store.k + 2 * OwnScale() +
           (lane_ < 2 ? g.PageKeyScales(job_.kv_head) : g.PageValueScales(job_.kv_head));
  }

  // Closes a group of copies even if there is no such step, so that they can be counted.
  __device__ void Fetch(int step, int key_slot, int value_slot) {
    if (step < steps_) {
      const Geometry& g = work_.geometry;
      const uint32_t place = shared_.places[step & (kStepsLookedUp - 1)];
      const int tokens = key_count_ - blocks_[step] * kPageTokens;
      KeysIn(key_slot).Fetch(keys_.At(place), keys_.stride, tokens, g.key_dim * C::kElementBytes);
      if constexpr (!C::kLatent) {
        ValuesIn(value_slot)
            .Fetch(values_.At(place), values_.stride, tokens, g.value_dim * C::kElementBytes);
      }
      if constexpr (C::kInt8) {
        auto& scales = shared_.int8.scales[key_slot][lane_ / 2 % 2];
        if (lane_ < 4)
          ptx::CopyAsync(ptx::SharedAddress(&scales[OwnScale()]),
                         scales_source_ + place * kPageAlignment);
      }
    }
    ptx::CommitCopies();
  }

  __device__ void AwaitOldestStep() const {
    static_assert(kMostDepth == 4, "Each depth needs its own instruction.");
    if (depth() == 1) ptx::WaitCopies<0>();
    if (depth() == 2) ptx::WaitCopies<1>();
    if (depth() == 3) ptx::WaitCopies<2>();
    if (depth() == 4) ptx::WaitCopies<3>();
    __syncwarp();
  }

  __device__ void Step(int step, bool ends_part) {
    const int ahead = step + depth();
    if ((ahead & (kStepsLookedUp - 1)) == 0) LookUp(work_, job_, ahead, shared_);
    AwaitOldestStep();
    Scores scores;
    Score(scores);
    float value_scales[2] = {1, 1};
    Adjust(blocks_[step], scores, value_scales);
    ShareMaxima(scores);
    __syncthreads();  // This step's keys are spent, as are the last step's values.
    if constexpr (!C::kLatent)
      Fetch(ahead, key_slot_, value_slot_ == 0 ? depth() : value_slot_ - 1);
    Weigh(scores, value_scales, ends_part);
    __syncthreads();
    AddValues();
    if constexpr (C::kLatent) {
      __syncthreads();
      Fetch(ahead, 0, 0);
      __syncthreads();  // Before the next look-up.
    }
    if (++key_slot_ == depth()) key_slot_ = 0;
    if (++value_slot_ > depth()) value_slot_ = 0;
  }

  __device__ void Score(Scores& scores) const {
    constexpr int kChains = kBands == 1 ? 2 : 1;  // Of products that wait for each other.
    float sums[kChains][kBands][4] = {};
    const auto add = [&](int square, const uint32_t* a) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        ptx::Mma<T>(sums[square % kChains][band], a, q_[band][2 * square],
                    q_[band][2 * square + 1]);
      }
    };
    const Block keys = KeysIn(key_slot_);
#pragma unroll
    for (int i = 0; i < C::kKeyDim * C::kElementBytes / 32; ++i) {
      uint32_t words[4];
      ptx::LoadMatrices(words, keys.At(warp_ * kWarpKeys + lane_ % 16, 2 * i + lane_ / 16));
      if constexpr (C::kInt8) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint4 x =
              int8::Widener(int8::kStandInScale).Widen(words[2 * half], words[2 * half + 1]);
          const uint32_t a[] = {x.x, x.z, x.y, x.w};
          add(2 * i + half, a);
        }
      } else {
        add(i, words);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) {
      scores[i / 4][i % 4] = sums[0][i / 4][i % 4];
      if constexpr (kChains == 2) scores[i / 4][i % 4] += sums[1][i / 4][i % 4];
    }
  }

  // Scales, reshapes and masks. A slot that holds no key may have any scale.
  __device__ void Adjust(int block, Scores& scores, float (&value_scales)[2]) const {
    if constexpr (C::kInt8) {
      const int tokens = key_count_ - block * kPageTokens;
      const auto& scales = shared_.int8.scales[key_slot_];
      const auto factor_of = [](uint16_t x) {
        return softmax::int8::ValueOfScale(x) / int8::kStandInScale;
      };
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = factor_of(scales[0][KeyOf(i)]);
        value_scales[i / 2] = KeyOf(i) < tokens ? factor_of(scales[1][KeyOf(i)]) : 0;
#pragma unroll
        for (auto& band : scores) band[i] *= scale;
      }
    }
    if (work_.logits.reshaped) [[unlikely]] {
#pragma unroll
      for (auto& band : scores) Reshape(work_.logits, band);
    }
    if (!blocks_.whole.Holds(block)) [[unlikely]]
      Mask(block, scores);
    if (work_.modifiers.adds()) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < 4 * kBands; ++i) {
        float& score = scores[i / 4][i % 4];
        score = AddTerms(work_, job_, RowIn(i / 4, i), block, KeyOf(i % 4), score);
      }
    }
  }

  // Each lane asks the policy about one row.
  __device__ void Mask(int block, Scores& scores) const {
    const softmax::Row place = work_.RowOf(job_.sequence, job_.tile, lane_);
    const auto visible = static_cast<uint32_t>(
        (lane_ < job_.rows
             ? work_.pattern.ranges.Visible(job_.sequence, place.head, place.query, block)
             : 0) >>
        warp_ * kWarpKeys);
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) {
      const uint32_t seen = __shfl_sync(ptx::kAllLanes, visible, RowIn(i / 4, i));
      if ((seen >> KeyOf(i % 4) % kWarpKeys & 1) == 0) scores[i / 4][i % 4] = -INFINITY;
    }
  }

  // Joins a number for each of the lane's two rows over the warp's keys, for the other warps to
  // read.
  template <typename Join>
  __device__ void Share(float2 own, float2 (&to)[kBandRows / 2][kWarps], Join join) const {
#pragma unroll
    for (int step = kQuadLanes; step < ptx::kWarpThreads; step *= 2) {
      own = {join(own.x, __shfl_xor_sync(ptx::kAllLanes, own.x, step)),
             join(own.y, __shfl_xor_sync(ptx::kAllLanes, own.y, step))};
    }
    if (lane_ < kQuadLanes) to[pair_][warp_] = own;
  }

  __device__ void ShareMaxima(const Scores& scores) const {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const float* s = scores[band];
      Share({fmaxf(s[0], s[2]), fmaxf(s[1], s[3])}, shared_.maxima[band],
            [](float a, float b) { return fmaxf(a, b); });
    }
  }

  __device__ void Weigh(Scores& scores, const float (&value_scales)[2], bool ends_part) {
    const float slope = work_.logits.factor * std::numbers::log2e_v<float>;
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      float* s = scores[band];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        RowScale& scale = scales_[band][row];
        float top = scale.max;
#pragma unroll
        for (const float2& each : shared_.maxima[band][pair_])
          top = fmaxf(top, row == 0 ? each.x : each.y);
        const float base = top == -INFINITY ? 0 : top;
        const float decay = ptx::Exp2((scale.max - base) * slope);
        s[row] = ptx::Exp2((s[row] - base) * slope);
        s[row + 2] = ptx::Exp2((s[row + 2] - base) * slope);
        scale = {top, fmaf(scale.sum, decay, s[row] + s[row + 2])};
#pragma unroll
        for (auto& square : out_[band]) {
          square[row] *= decay;
          square[row + 2] *= decay;
        }
      }
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        shared_.weights[band][KeyOf(i)][pair_] =
            PackPair<T>(s[i] * value_scales[i / 2], s[i + 1] * value_scales[i / 2]);
      }
    }
    if (!ends_part) return;
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      Share({scales_[band][0].sum, scales_[band][1].sum}, shared_.sums[band],
            [](float a, float b) { return a + b; });
    }
  }

  __device__ void AddValues() {
    const Block values = ValuesIn(value_slot_);
#pragma unroll
    for (int key = 0; key < kPageTokens; key += 2 * kSide) {
      uint32_t weights[kBands][4];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        ptx::LoadMatricesTransposed(weights[band],
                                    ptx::SharedAddress(shared_.weights[band][key + lane_]));
      }
#pragma unroll
      for (int square = 0; square < kWarpSquares; ++square) {
        uint32_t a[2][4];
        LoadValues(a, values, key, warp_ * kWarpSquares + square);
#pragma unroll
        for (int i = 0; i < 2 * kBands; ++i) {
          const uint32_t* b = &weights[i % kBands][i / kBands * 2];
          ptx::Mma<T>(out_[i % kBands][square], a[i / kBands], b[0], b[1]);
        }
      }
    }
  }

  // Two squares of V', for the 32 keys from `key`. ldmatrix moves bytes in pairs, so in int8 a
  // square's first eight rows are the even columns, and its last eight the odd ones.
  __device__ void LoadValues(uint32_t (&a)[2][4], Block values, int key, int square) const {
    if constexpr (C::kInt8) {
      uint32_t words[4];
      ptx::LoadMatricesTransposed(words, values.At(key + lane_, square));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        a[i / 2][i % 2 * 2] = int8::Widener(int8::kStandInScale).Widen<0, 2>(words[i]);
        a[i / 2][i % 2 * 2 + 1] = int8::Widener(int8::kStandInScale).Widen<1, 3>(words[i]);
      }
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = key + half * kSide + lane_ % 8 + lane_ / 16 * 8;
        ptx::LoadMatricesTransposed(a[half], values.At(row, 2 * square + lane_ / 8 % 2));
      }
    }
  }

  __device__ int ColumnOf(int square, int half) const {
    return (warp_ * kWarpSquares + square) * kSide +
           (C::kInt8 ? lane_ / 4 * 2 + half : lane_ / 4 + 8 * half);
  }

  // Does to the part that has just ended what a merge would, and starts the next.
  __device__ void Fold() {
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      const int band = i / 2;
      const int row = i % 2;
      RowScale part{.max = scales_[band][row].max};
#pragma unroll
      for (const float2 each : shared_.sums[band][pair_]) part.sum += row == 0 ? each.x : each.y;
      const RowScale::Weights weights = folded_scales_[band][row].Fold(part, work_.logits.factor);
      scales_[band][row] = {};
#pragma unroll
      for (int j = 0; j < 2 * kWarpSquares; ++j) {
        float& sum = out_[band][j / 2][j % 2 * 2 + row];
        float& folded = folded_[band][j / 2][j % 2 * 2 + row];
        folded = weights.Add(folded, sum);
        sum = 0;
      }
    }
  }

  // A whole tile's results go through the slots' memory, to become rows.
  __device__ void Finish() const {
    constexpr int kStride = (C::kValueDim + 4) * sizeof(float);
    const StagedRows staged{reinterpret_cast<std::byte*>(&shared_ + 1), kStride};
    const bool is_split = job_.tile.parts > 1;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      const int row = RowIn(i / 2, i);
      if (row >= job_.rows) continue;
      const softmax::Row place = work_.RowOf(job_.sequence, job_.tile, row);
      const softmax::Partial partial = work_.PartialOf(job_.tile, place, job_.tile.part);
      const RowScale scale = folded_scales_[i / 2][i % 2];
      float* to = is_split ? partial.values : staged.At<float>(row);
      const float factor = is_split ? 1 : scale.Normaliser();
#pragma unroll
      for (int j = 0; j < 2 * kWarpSquares; ++j) {
        const int column = ColumnOf(j / 2, j % 2);
        if (column < work_.geometry.value_dim)
          to[column] = folded_[i / 2][j / 2][j % 2 * 2 + i % 2] * factor;
      }
      if (threadIdx.x >= kQuadLanes) continue;
      if (is_split) {
        *reinterpret_cast<float2*>(partial.max) = {scale.max, scale.sum};
      } else if (work_.lse != nullptr) {
        work_.lse[work_.IndexOf(job_.sequence, place)] = scale.Lse(work_.logits.factor);
      }
    }
    Counters* counters = parameters_.counters;
    if (is_split && (counters == nullptr || !MergeIfLast(work_, job_, *counters, staged))) return;
    __syncthreads();
    WriteResults(work_, job_, staged, line());
  }

  const Parameters& parameters_;
  const softmax::Work& work_;
  Shared<C>& shared_;
  const Job& job_;
  const BlockSource keys_;
  const BlockSource values_;
  const StepBlocks blocks_;
  const int steps_ = job_.steps;
  const int key_count_ = job_.sequence.keys;
  const uint32_t warp_ = threadIdx.x / ptx::kWarpThreads;
  const uint32_t lane_ = threadIdx.x % ptx::kWarpThreads;
  const uint32_t pair_ = lane_ % kQuadLanes;  // Of a band's rows.
  const std::byte* const scales_source_ = C::kInt8 ? FindScales() : nullptr;
  int key_slot_ = 0;
  int value_slot_ = 0;
  uint32_t q_[kBands][C::kKeyDim / 8];
  RowScale scales_[kBands][2];  // Their sums are of this thread's keys alone.
  float out_[kBands][kWarpSquares][4] = {};
  RowScale folded_scales_[kBands][2];
  float folded_[kBands][kWarpSquares][4] = {};
};

template <typename C>
__global__ void __launch_bounds__(kThreads, ResidentBlocks(C::kKeyDim, C::kBands))
    DecodeKernel(const __grid_constant__ Parameters parameters,
                 const __grid_constant__ FewPages few) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  const Job job = Job::Find(parameters.work, few);
  if (threadIdx.x == 0) shared.job = job;
  Decoder<C>::LookUp(parameters.work, job, 0, shared);
  __syncthreads();
  AwaitEarlierKernels();
  Decoder<C>(parameters, shared).Run();
}

template <typename C>
cudaError_t LaunchConfig(const Parameters& parameters, const FewPages& few, Chain& chain) {
  static_assert(sizeof(Shared<C>) + C::SlotsFor(1) * C::Block::kBytes <= kPortableSharedBytes,
                "Some GPUs have no more.");
  const Grid grid{dim3(parameters.work.tile_count), kThreads,
                  sizeof(Shared<C>) + C::SlotsFor(parameters.depth) * C::Block::kBytes};
  return Launch(chain, DecodeKernel<C>, grid, parameters, few);
}

template <typename T, bool kInt8>
cudaError_t LaunchType(const Parameters& parameters, const FewPages& few, Chain& chain) {
  const auto launch = [&]<int kDim>() {
    if (parameters.work.tiling.form == kFirstForm + 1) {
      return LaunchConfig<Config<T, kDim, BandsFor(kDim, 1), kInt8>>(parameters, few, chain);
    }
    return LaunchConfig<Config<T, kDim, MostBands(kDim), kInt8>>(parameters, few, chain);
  };
  const int dim = PaddedDim(parameters.work.geometry);
  if constexpr (!kInt8) {
    if (dim == kLatentKeyDim) return launch.template operator()<kLatentKeyDim>();
  }
  if (dim == 64) return launch.template operator()<64>();
  return dim == 128 ? launch.template operator()<128>() : launch.template operator()<256>();
}

}  // namespace
}  // namespace decode

cudaError_t AttendDecode(const softmax::Work& work, const uint32_t* pages,
                         hopper::Counters* counters, Chain& chain) {
  const decode::Parameters parameters{
      .work = work,
      .counters = decode::MergesItself(work) ? counters : nullptr,
      .depth = decode::DepthOf(work.geometry, decode::BandsOf(work.tiling))};
  const decode::FewPages few(work, pages);
  if (work.geometry.is_int8())
    return decode::LaunchType<__nv_bfloat16, true>(parameters, few, chain);
  return WithTunedElement(work.geometry.dtype, [&]<typename T>(T) {
    return decode::LaunchType<T, false>(parameters, few, chain);
  });
}

}  // namespace attnd::cuda
