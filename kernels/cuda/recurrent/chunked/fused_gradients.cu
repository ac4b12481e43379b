// gradient_block.cuh's gradients on Hopper, for the calls that Job::fuses_gradients names. This
// kernel also sums d_q and d_k over a group's value heads and takes them back through the norm, so
// it reads each record once and writes only results.
//
// It is persistent. A thread block takes a chunk of one key head at a time, and goes through that
// head's value heads, 64 columns at a time:
//
//   warps 0 to 7   two teams, each with 64 channels of the gradients and one reader's E
//   warps 8 to 11  the movers, which run ahead of them by up to three stages

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/barrier.cuh"
#include "kernels/cuda/recurrent/chunked/gradient_block.cuh"

namespace attnd::cuda::chunked {
namespace {

constexpr int kTeams = kFusedKeyDim / kTileSize;
constexpr int kTeamWarps = kTeams * kBlocks;
constexpr int kStages = 3;
// A head has at least one stage, so the movers are at most kStages heads ahead.
constexpr int kFactorSlots = kStages + 1;

template <typename T>
struct Shared {
  // 64 columns of values.
  struct Stage {
    Tile<T> gradients[kReaders];  // dO and dV.
    Tile<T> written;
    StateTile<T> state[kTeams];
    StateTile<T> d_state[kTeams];
  };

  // Each token's sums over one team's channels.
  struct Sums {
    float d_decay[kChunkTokens];
    float carried[kChunkTokens];          // What of that passes through the next state.
    float d_write[kChunkTokens];          // k_write's gradient.
    float along[kReaders][kChunkTokens];  // q.d_q and k.d_k, over the heads so far.
  };

  Stage stages[kStages];
  Tile<T> readers[kReaders][kTeams];  // Q and K.
  Tile<T> pairs[kReaders];            // E
  Factors factors[kFactorSlots];
  Sums sums[kTeams];
  float self[kChunkTokens];    // What E's diagonal would be for queries.
  float overlaps[kTeamWarps];  // Each warp's share of the sum of S dS.
  ptx::Ring<kStages> stage_ring;
  ptx::Ring<1> reader_ring;
};

// Calls f(chunk, group) for each chunk and key head that falls to this thread block. `chunk` is
// that of the first of the `group` value heads.
template <typename F>
__device__ void ForEachKeyHead(const Job& job, F f) {
  const int group = job.work.geometry.value_heads / job.work.geometry.key_heads;
#pragma unroll 1
  for (int64_t entry = blockIdx.x * group; entry < job.entries(); entry += gridDim.x * group) {
    f(Chunk::Find(job, static_cast<int>(entry)), group);
  }
}

template <typename T>
__device__ void Move(const Job& job, Shared<T>& shared) {
  const recurrent::Work& work = job.work;
  ptx::Cursor<kStages> at;
  ptx::Cursor<1> readers_at;
  uint32_t heads = 0;
  const auto load_stage = [&](const Chunk& chunk, int column) {
    auto& stage = shared.stages[at.slot];
    shared.stage_ring.WaitEmpty(at);
    if (column == 0) {
      StartCopy(&shared.factors[heads++ % kFactorSlots], &job.records.factors[chunk.entry()],
                sizeof(Factors));
    }
    StartValues(job, chunk, column, stage);
    StartCopy(stage.state, chunk.StateRecord(job.records.states, column, 0), sizeof(stage.state));
    StartCopy(stage.d_state, chunk.StateRecord(job.records.d_states, column, 0),
              sizeof(stage.d_state));
    shared.stage_ring.full[at.slot].ArriveAfterCopies();
    at.Advance();
  };
  ForEachKeyHead(job, [&](const Chunk& first, int group) {
#pragma unroll 1
    for (int head = 0; head < group; ++head) {
#pragma unroll 1
      for (int column = 0; column < work.geometry.value_dim; column += kTileSize) {
        load_stage(first.Sibling(head), column);
      }
      if (head > 0) continue;
      // The teams are still at the last key head's, and need these only after the first stages.
      shared.reader_ring.WaitEmpty(readers_at);
#pragma unroll 1
      for (int team = 0; team < kTeams; ++team) {
        const int channel = team * kTileSize;
        shared.readers[kQuery][team].StartLoad(first.LikeQueries(work.tensors.q).From(0, channel));
        shared.readers[kKey][team].StartLoad(first.LikeKeys(work.tensors.k).From(0, channel));
      }
      shared.reader_ring.full[0].ArriveAfterCopies();
      readers_at.Advance();
    }
  });
  FinishCopies();
}

template <typename T, bool kDelta>
class Team {
 public:
  __device__ Team(const Job& job, Shared<T>& shared, int team, int warp)
      : work_(job.work), shared_(shared), team_(team), warp_(warp) {}

  __device__ void Run(const Chunk& first, int group) {
#pragma unroll
    for (int d = 0; d < kBlocks; ++d) d_q_[d] = d_k_[d] = {};
#pragma unroll 1
    for (int head = 0; head < group; ++head, ++heads_) {
      Products products;
      MultiplyStages(products);
      if (head == 0) AwaitCopies(shared_.reader_ring, readers_at_);
      Carry(products);
      Sync();
      AddPairs(products);
      Accumulate(products, head == 0);
      Sync();
      if (warp_ == 0)
        team_ == 0 ? StoreGateGradient(first.Sibling(head))
                   : StoreBetaGradient(first.Sibling(head));
      if (head < group - 1) continue;
      Store(kQuery, d_q_, first.LikeQueries(work_.gradients.d_q));
      Store(kKey, d_k_, first.LikeKeys(work_.gradients.d_k));
    }
    shared_.reader_ring.Release(readers_at_);
    readers_at_.Advance();
  }

 private:
  static constexpr int kUsed = kDelta ? kReaders : 1;  // Without the delta rule keys don't read.

  // This warp's rows of the gradients as each reader, and as a writer before k_write.
  struct Products {
    Tokens read[kUsed];
    Tokens written;
  };

  __device__ static void Sync() { ptx::SyncNamed(1, kTeams * kThreads); }
  __device__ const Factors& factors() const { return shared_.factors[heads_ % kFactorSlots]; }
  __device__ auto& sums() const { return shared_.sums[team_]; }
  __device__ Block ReaderAt(int reader, int d) const {
    return Unpack(shared_.readers[reader][team_].LeftAt(warp_, d));
  }

  template <int kSlots>
  __device__ static void AwaitCopies(ptx::Ring<kSlots>& ring, ptx::Cursor<kSlots> at) {
    ring.WaitFull(at);
    ptx::FenceAsyncProxy();
  }

  __device__ static void Await(Products& products) {
    ptx::WaitProducts();
    for (Tokens& read : products.read) PinAll(read);
    PinAll(products.written);
  }

  // The products with S and dS, and this team's E.
  __device__ void MultiplyStages(Products& products) {
    const int own = kDelta ? team_ : kQuery;
    Tokens pairs;
    Block overlaps{};
    int column = 0;
#pragma unroll 1
    do {
      const auto& stage = shared_.stages[at_.slot];
      AwaitCopies(shared_.stage_ring, at_);
      const auto state = stage.state[team_].AsRight();
      const auto d_state = stage.d_state[team_].AsRight();
      const ptx::SharedMatrix gradient(&stage.gradients[own]);
      const ptx::SharedMatrix written(&stage.written);
      ptx::BeginProducts();
#pragma unroll
      for (int c = 0; c < kBlocks; ++c) {
        const uint32_t across = Tile<T>::ColumnOffset(c);
        const uint32_t down = Tile<T>::RowOffset(c);
        const bool adds = c > 0 || column > 0;
        ptx::Multiply<T, kTileSize>(pairs[0].x, gradient + across, written + across, adds);
#pragma unroll
        for (int reader = 0; reader < kUsed; ++reader) {
          ptx::Multiply<T, kTileSize, true>(products.read[reader][0].x,
                                            ptx::SharedMatrix(&stage.gradients[reader]) + across,
                                            state + down, adds);
        }
        ptx::Multiply<T, kTileSize, true>(products.written[0].x, written + across, d_state + down,
                                          adds);
      }
#pragma unroll
      for (int d = 0; d < kBlocks; ++d) {
        AddProduct(overlaps, AsLeft(stage.state[team_].TransposedRightAt(warp_, d)),
                   stage.d_state[team_].TransposedRightAt(warp_, d));
      }
      Await(products);
      PinAll(pairs);
      shared_.stage_ring.Release(at_);
      at_.Advance();
      column += kTileSize;
    } while (column < work_.geometry.value_dim);

    overlap_ = ptx::SumAcross(DiagonalShare(overlaps));
    if (kDelta || team_ == kQuery) SharePairs(own, pairs);
  }

  __device__ void SharePairs(int reader, const Tokens& products) const {
    const Factors& f = factors();
    const Block scale =
        reader == kQuery ? ByRow(f.q_scale, warp_) : Constant(-1) * ByRow(f.k_scale, warp_);
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      if (j > warp_) break;
      Block scaled = products[j] * scale * DecayBetween(f, warp_, j);
      if (j == warp_) {
        if (reader == kQuery) StoreDiagonal(scaled, shared_.self, warp_);
        scaled = StrictlyLower(scaled);
      }
      shared_.pairs[reader].Set(warp_, j, Pack<T>(scaled));
    }
    ptx::FenceAsyncProxy();
  }

  // Multiplies in each token's decay from the chunk's start, and to its end.
  __device__ void Carry(Products& products) {
    const Factors& f = factors();
    const Block tail = DecayToEnd(f, warp_);
    const Block carries[] = {ByRow(f.q_carry, warp_), Constant(-1) * ByRow(f.k_carry, warp_)};
    carried_ = {};
#pragma unroll
    for (int d = 0; d < kBlocks; ++d) {
#pragma unroll
      for (int reader = 0; reader < kUsed; ++reader) {
        products.read[reader][d] = products.read[reader][d] * carries[reader];
      }
      products.written[d] = products.written[d] * tail;
      carried_.Add(ReaderAt(kKey, d) * products.written[d]);
    }
  }

  __device__ void AddPairs(Products& products) const {
    const ptx::SharedMatrix keys(&shared_.readers[kKey][team_]);
    PinAll(products.written);
#pragma unroll
    for (int reader = 0; reader < kUsed; ++reader) {
      Left<T> weighed[kBlocks];
#pragma unroll
      for (int j = 0; j < kBlocks; ++j) {
        weighed[j] = Pack<T>(Unpack(shared_.pairs[reader].LeftAt(warp_, j)) *
                             ByColumn(factors().k_write, j));
      }
      const ptx::SharedMatrix pairs(&shared_.pairs[reader]);
      const ptx::SharedMatrix rows(&shared_.readers[reader][team_]);
      PinAll(weighed);
      PinAll(products.read[reader]);
      ptx::BeginProducts();
#pragma unroll
      for (int j = 0; j < kBlocks; ++j) {
        const uint32_t down = Tile<T>::RowOffset(j);
        ptx::AddProduct<T, kTileSize>(products.read[reader][0].x, weighed[j].r, keys + down);
        ptx::Multiply<T, kTileSize, true, true>(products.written[0].x, pairs + down, rows + down,
                                                true);
      }
    }
    Await(products);
  }

  // Adds the head's gradients, with each query's own key, to the group's.
  __device__ void Accumulate(const Products& products, bool is_first) {
    const Block k_write = ByRow(factors().k_write, warp_);
    const Block own = k_write * ByRow(shared_.self, warp_);
    RowSums as_query;
    RowSums as_key;
    RowSums as_writer;
    RowSums with_own_key;
#pragma unroll
    for (int d = 0; d < kBlocks; ++d) {
      const Block q = ReaderAt(kQuery, d);
      const Block k = ReaderAt(kKey, d);
      as_query.Add(q * products.read[kQuery][d]);
      as_writer.Add(k * products.written[d]);
      with_own_key.Add(q * k);
      d_q_[d] = d_q_[d] + products.read[kQuery][d] + own * k;
      d_k_[d] = d_k_[d] + k_write * products.written[d] + own * q;
      if constexpr (kDelta) {
        as_key.Add(k * products.read[kKey][d]);
        d_k_[d] = d_k_[d] + products.read[kKey][d];
      }
    }

    if (ptx::LaneIndex() == 0) shared_.overlaps[team_ * kBlocks + warp_] = overlap_;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = warp_ * kBlockSize + Block::RowOf(2 * half);
      const float write = k_write.x[2 * half];
      const float query = as_query.Total(half);
      const float key = kDelta ? as_key.Total(half) : 0;
      const float writer = as_writer.Total(half);
      const float self = shared_.self[token] * with_own_key.Total(half);
      const float carried = carried_.Total(half);
      if (ptx::LaneIndex() % 4 != 0) continue;
      auto& [along_q, along_k] = sums().along;
      sums().d_decay[token] = query + key - write * writer;
      sums().carried[token] = write * carried;
      sums().d_write[token] = writer + self;
      along_q[token] = (is_first ? 0 : along_q[token]) + query + write * self;
      along_k[token] = (is_first ? 0 : along_k[token]) + key + write * (writer + self);
    }
  }

  // These two are from one warp.
  __device__ void StoreGateGradient(const Chunk& chunk) const {
    if (work_.geometry.gate == Gate::kNone) return;
    const auto& [low, high] = shared_.sums;
    const int lane = ptx::LaneIndex();
    const int later = lane + ptx::kWarpThreads;
    StoreGateSums(work_, chunk, factors(),
                  low.carried[lane] + high.carried[lane] + low.carried[later] + high.carried[later],
                  lane < kTeamWarps ? shared_.overlaps[lane] : 0, [&](int token) {
                    return shared_.sums[0].d_decay[token] + shared_.sums[1].d_decay[token];
                  });
  }

  __device__ void StoreBetaGradient(const Chunk& chunk) const {
    if (!kDelta) return;
    const auto& [low, high] = shared_.sums;
    for (int token = ptx::LaneIndex(); token < chunk.tokens(); token += ptx::kWarpThreads) {
      StoreFloat(work_.geometry.beta_dtype, work_.gradients.d_beta, chunk.IndexOf(token),
                 (low.d_write[token] + high.d_write[token]) * factors().k_scale[token]);
    }
  }

  // A gradient has been divided by the length already. What is left of the norm is to take out its
  // part along x.
  __device__ void Store(int reader, const Tokens& gradient, const Matrix& to) const {
    Block along{};
    if (work_.rule.features == recurrent::Features::kUnitLength) {
      const Block scaled = ByRow(reader == kQuery ? factors().q_scale : factors().k_scale, warp_);
      const float scale = reader == kQuery && work_.rule.scale != 0 ? work_.rule.scale : 1;
      const Block inverse_length = Block::Of([&](int e) { return scaled.x[e] / scale; });
      along = (ByRow(shared_.sums[0].along[reader], warp_) +
               ByRow(shared_.sums[1].along[reader], warp_)) *
              inverse_length * inverse_length;
    }
#pragma unroll
    for (int d = 0; d < kBlocks; ++d) {
      const Left<T> packed = Pack<T>(gradient[d] - ReaderAt(reader, d) * along);
      to.From(0, team_ * kTileSize).Store(warp_, d, packed);
      if (work_.overflows != nullptr) CheckFinite(packed, work_.overflows);
    }
  }

  const recurrent::Work& work_;
  Shared<T>& shared_;
  const int team_;
  const int warp_;
  ptx::Cursor<kStages> at_;
  ptx::Cursor<1> readers_at_;
  uint32_t heads_ = 0;

  Tokens d_q_;
  Tokens d_k_;
  RowSums carried_;
  float overlap_ = 0;
};

template <typename T, bool kDelta>
__global__ void __launch_bounds__((kTeams + 1) * kThreads, 1)
    FusedGradientsKernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *static_cast<Shared<T>*>(ptx::KeepInRegister(memory));
  if (threadIdx.x == 0) {
    shared.stage_ring.Init(kTeamWarps, kThreads);
    shared.reader_ring.Init(kTeamWarps, kThreads);
  }
  // E's blocks above the diagonal stay zero.
  for (int i = threadIdx.x; i < sizeof(shared.pairs) / sizeof(uint4); i += blockDim.x) {
    reinterpret_cast<uint4*>(shared.pairs)[i] = {};
  }
  ptx::FenceAsyncProxy();
  __syncthreads();
  AwaitEarlierKernels();

  const int warp = ptx::WarpIndex();
  if (warp < kTeamWarps) {
    ptx::GrowRegisters<232>();
    Team<T, kDelta> team(job, shared, warp / kBlocks, warp % kBlocks);
    ForEachKeyHead(job, [&](const Chunk& first, int group) { team.Run(first, group); });
  } else {
    ptx::ShrinkRegisters<40>();
    Move(job, shared);
  }
}

}  // namespace

cudaError_t FusedGradients(const Job& job, Chain& chain) {
  const ScanGeometry& g = job.work.geometry;
  const auto blocks =
      std::min<int64_t>(int64_t{job.work.chunk_count} * g.key_heads, job.gpu.multiprocessors);
  return WithTunedElement(g.dtype, [&]<typename T>(T) {
    static_assert(sizeof(Shared<T>) <= 227 << 10, "The stages do not fit in shared memory.");
    const Grid grid{dim3(blocks), (kTeams + 1) * kThreads, sizeof(Shared<T>)};
    return Launch(
        chain, job.work.rule.delta ? FusedGradientsKernel<T, true> : FusedGradientsKernel<T, false>,
        grid, job);
  });
}

}  // namespace attnd::cuda::chunked
