// The chunks of one thread block of a scan, the stages that they pass through, and the barriers
// at which its teams hand them on.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_PIPELINE_CUH_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_PIPELINE_CUH_

#include "kernels/cuda/ptx/barrier.cuh"
#include "kernels/cuda/recurrent/chunked/stage.cuh"

namespace attnd::cuda::chunked {

// How far a chunk has come. Each team of scanners is told of its being paired at a barrier of its
// own, so that the teams need not keep in step.
enum Progress : uint8_t { kLoaded, kScanned, kPaired };

// A team's place among the chunks.
struct Turn {
  int chunk = 0;
  int stage = 0;
};

template <typename C>
class Pipeline {
 public:
  __device__ Pipeline(const Job& job, const Layout& layout, Direction direction, std::byte* shared)
      : job_(job),
        layout_(layout),
        shared_(shared),
        reversed_(direction == Direction::kReverse),
        tiles_(CeilDiv(job.work.geometry.value_dim, scanners() * kTileSize)),
        head_(blockIdx.x / tiles_ % job.work.geometry.value_heads),
        place_(blockIdx.x / tiles_ / job.work.geometry.value_heads),
        sequence_(job.work.sequences[place_]),
        first_(job, sequence_, head_),
        first_answered_(job.work.tensors.q == nullptr ? INT32_MAX : StartOf(blockIdx.y)),
        chunks_(is_last_segment() ? sequence_.chunks() : StartOf(blockIdx.y + 1)) {}

  __device__ const Job& job() const { return job_; }
  __device__ bool reversed() const { return reversed_; }
  __device__ int stages() const { return layout_.stages; }
  __device__ int scanners() const { return C::kScanners > 1 ? layout_.scanners : 1; }
  __device__ int first_column() const { return blockIdx.x % tiles_ * scanners() * kTileSize; }
  // From the sequence's first to the last of this thread block's segment.
  __device__ int chunks() const { return chunks_; }
  __device__ bool is_last_segment() const { return blockIdx.y == gridDim.y - 1; }
  // The turns before this one don't need their queries.
  __device__ int first_answered() const { return first_answered_; }
  __device__ bool Answers(Turn turn) const { return turn.chunk >= first_answered_; }

  __device__ void Advance(Turn& turn) const {
    ++turn.chunk;
    if (++turn.stage == layout_.stages) turn.stage = 0;
  }
  __device__ Chunk ChunkAt(Turn turn) const {
    return first_.Later(reversed_ ? chunks() - 1 - turn.chunk : turn.chunk);
  }
  __device__ Stage<C> StageAt(Turn turn) const {
    return {job_, layout_, shared_ + turn.stage * layout_.stage_bytes};
  }

  __device__ void Announce(Progress progress, Turn turn, int scanner = 0) const {
    ptx::ArriveNamed(BarrierOf(progress, turn) + scanner, ThreadsAt(progress));
  }
  __device__ void Await(Progress progress, Turn turn, int scanner = 0) const {
    ptx::SyncNamed(BarrierOf(progress, turn) + scanner, ThreadsAt(progress));
  }
  // For the team that pairs, among its own warps.
  __device__ static void SyncPairers() { ptx::SyncNamed(1, kThreads); }

  // The head's state at the two ends of the scan. Either may be null.
  __device__ const float* first_state() const {
    return reversed_ ? OfHead(job_.work.gradients.d_state, sequence_.index)
                     : OfHead(sequence_.initial_state, 0);
  }
  __device__ float* last_state() const {
    if (!is_last_segment()) return nullptr;
    return reversed_ ? OfHead(job_.work.gradients.d_initial_state, sequence_.index)
                     : OfHead(sequence_.final_state, 0);
  }

  __device__ int32_t* overflow() const {
    return job_.work.overflows == nullptr ? nullptr : job_.work.OverflowOf(place_);
  }
  __device__ float* sums() const { return reinterpret_cast<float*>(shared_ + layout_.sums); }

 private:
  static_assert(2 + kStageBarriers <= 16, "A thread block has 16 barriers.");
  __device__ int BarrierOf(Progress progress, Turn turn) const {
    return 2 + turn.stage * (kPaired + scanners()) + progress;
  }
  __device__ int ThreadsAt(Progress progress) const {
    return (progress == kScanned ? 1 + scanners() : 2) * kThreads;
  }

  __device__ int StartOf(int segment) const {
    return static_cast<int>(job_.cuts.starts[segment] * static_cast<float>(sequence_.chunks()));
  }

  template <typename Float>
  __device__ Float* OfHead(Float* states, int64_t sequence) const {
    if (states == nullptr) return nullptr;
    const recurrent::Work& work = job_.work;
    return states + (sequence * work.geometry.value_heads + head_) * work.state_floats();
  }

  const Job& job_;
  const Layout& layout_;
  std::byte* const shared_;
  const bool reversed_;
  const int tiles_;  // The thread blocks of a head.
  const int head_;
  const int place_;  // The sequence's, in the job.
  const recurrent::Sequence sequence_;
  const Chunk first_;
  const int first_answered_;
  const int chunks_;
};

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_PIPELINE_CUH_
