#include "kernels/cuda/recurrent/chunked/runner.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "kernels/cuda/recurrent/chunked/job.h"
#include "kernels/cuda/recurrent/chunked/layout.h"
#include "kernels/cuda/recurrent/kernels.h"
#include "kernels/status_macros.h"
#include "kernels/types/geometry.h"

namespace attnd::cuda::chunked {
namespace {

using recurrent::Sequence;
using recurrent::Work;

enum class Pass : uint8_t { kForward, kBackward };

// Calls f(pointer, bytes of an entry) for each record that the job needs.
template <typename F>
void ForEachRecord(const Job& job, Pass pass, Records& records, F f) {
  const Work& work = job.work;
  const ScanGeometry& g = work.geometry;
  const int64_t like_keys = int64_t{2} * kChunkTokens * g.key_dim;
  const int64_t like_channels = int64_t{4} * g.key_dim;
  f(records.factors, sizeof(Factors));
  if (work.rule.delta) f(records.inverses, sizeof(Triangle));
  if (g.gate == Gate::kPerChannel) {
    f(records.pairs, sizeof(Triangle));
    f(records.q_carry, like_keys);
    f(records.k_tail, like_keys);
    if (work.rule.delta) f(records.k_carry, like_keys);
    f(records.decays, like_channels);
  }
  if (pass == Pass::kForward) return;
  f(records.states, StateRecordBytes(g));
  f(records.d_states, StateRecordBytes(g));
  if (work.rule.delta || work.rule.normalises()) {
    f(records.written, int64_t{2} * kChunkTokens * g.value_dim);
  }
  if (job.fuses_gradients()) return;
  if (g.query_heads != g.value_heads) f(records.d_q, like_keys);
  if (g.key_heads != g.value_heads) f(records.d_k, like_keys);
  if (work.rule.normalises()) {
    f(records.sums, like_channels);
    f(records.d_sums, like_channels);
  }
}

int64_t BytesOfChunk(const Job& job, Pass pass) {
  int64_t bytes = 0;
  Records unused;
  ForEachRecord(job, pass, unused, [&](auto* /*record*/, int64_t entry) { bytes += entry; });
  return bytes * job.work.geometry.value_heads;
}

Records PlaceRecords(const Job& job, Pass pass, std::byte* memory) {
  Records records;
  ForEachRecord(job, pass, records, [&]<typename Entry>(Entry*& record, int64_t entry) {
    record = reinterpret_cast<Entry*>(memory);
    memory += entry * job.entries();
  });
  return records;
}

// Room for one sequence's state between two of its pieces.
int64_t CarryBytes(const Work& work) {
  return RoundUp(4 * work.state_floats() * work.geometry.value_heads, kPageAlignment);
}

// A backward pass has room for twice the chunks that its tokens would fill, so that very short
// sequences cost more launches and not more memory.
int64_t BackwardChunks(const recurrent::Problem& problem) {
  int64_t chunks = 0;
  for (const Sequence& sequence : problem.sequences) chunks += sequence.chunks();
  return std::min(chunks, int64_t{2} * CeilDiv(problem.tokens, kChunkTokens));
}

cudaError_t Scan(const Job& job, Direction direction, Chain& chain) {
  return (job.gpu.hopper ? ScanHopper : ScanPortable)(job, direction, chain);
}

cudaError_t ScanForward(Job job, Chain& chain) {
  // Of the results, only `linear`'s O has a part in the gradients.
  if (job.backward() && !job.work.rule.normalises()) job.work.tensors.q = nullptr;
  return Scan(job, Direction::kForward, chain);
}

cudaError_t ScanInReverse(const Job& job, Chain& chain) {
  return Scan(job, Direction::kReverse, chain);
}

// The segments get shorter, so that all of them end together.
Cuts ChooseCuts(const Job& job) {
  constexpr int kLeastChunks = 8;
  const Work& work = job.work;
  if (job.backward() || work.tensors.q == nullptr ||
      work.chunk_count < kLeastChunks * work.sequence_count) {
    return {};
  }
  const int64_t blocks = int64_t{work.sequence_count} * work.geometry.value_heads *
                         CeilDiv(work.geometry.value_dim, kTileSize);
  Cuts cuts{.count = static_cast<int32_t>(
                std::clamp<int64_t>(job.gpu.multiprocessors / blocks, 1, Cuts::kMost))};
  // The share of a chunk's time that answering its queries takes.
  const double answering = work.rule.delta ? 0.37 : 0.5;
  for (int segment = 0; segment < cuts.count; ++segment) {
    cuts.starts[segment] = static_cast<float>((1 - std::pow(answering, segment)) /
                                              (1 - std::pow(answering, cuts.count)));
  }
  return cuts;
}

// Gathers sequences into jobs of at most `capacity` chunks, and queues each as it fills.
class Batcher {
 public:
  Batcher(const Job& common, Pass pass, std::byte* memory, int64_t capacity, LaunchQueue& queue)
      : job_(common), pass_(pass), memory_(memory), capacity_(capacity), queue_(queue) {}

  absl::Status Add(const Sequence& sequence) {
    if (chunks_ + sequence.chunks() > capacity_ || sequences_.size() == kMostScanSequences) {
      ATTND_RETURN_IF_ERROR(Flush());
    }
    sequences_.push_back(sequence);
    chunks_ += sequence.chunks();
    return absl::OkStatus();
  }

  absl::Status Flush() {
    if (sequences_.empty()) return absl::OkStatus();
    Work& work = job_.work;
    work.sequence_count = static_cast<int32_t>(sequences_.size());
    work.chunk_count = recurrent::NumberChunks(absl::MakeSpan(sequences_));
    const int64_t bytes = work.sequence_count * int64_t{sizeof(Sequence)};
    const bool guarded = pass_ == Pass::kForward && MayOverflow(work);
    const std::vector<int32_t> flags(guarded ? sequences_.size() : 0);
    ATTND_RETURN_IF_ERROR(queue_.Reserve(2 * bytes + kTensorAlignment));  // The flags take less.
    if (guarded) {
      const int64_t flag_bytes = std::ssize(flags) * int64_t{sizeof(int32_t)};
      work.overflows = static_cast<int32_t*>(queue_.Place(flags.data(), flag_bytes));
    }
    work.sequences = static_cast<const Sequence*>(queue_.Place(sequences_.data(), bytes));
    job_.records = PlaceRecords(job_, pass_, memory_);
    job_.cuts = ChooseCuts(job_);
    QueueKernels();
    if (guarded) queue_.Add(std::bind_front(ScanPlain, work));
    sequences_.clear();
    chunks_ = 0;
    return absl::OkStatus();
  }

 private:
  void QueueKernels() {
    const auto add = [this](auto kernel) { queue_.Add(std::bind_front(kernel, job_)); };
    const Work& work = job_.work;
    if (work.chunk_count == 0)
      return pass_ == Pass::kForward ? add(ScanForward) : add(ScanInReverse);
    add(job_.per_channel() ? PrepareChannels : Prepare);
    add(ScanForward);
    if (pass_ == Pass::kForward) return;
    if (work.rule.normalises()) add(DivideGradients);
    add(ScanInReverse);
    if (job_.fuses_gradients()) return add(FusedGradients);
    add(job_.per_channel() ? ChunkChannelGradients : ChunkGradients);
    if (work.rule.features != recurrent::Features::kIdentity || job_.records.d_q != nullptr ||
        job_.records.d_k != nullptr) {
      add(FeatureGradients);
    }
  }

  Job job_;
  const Pass pass_;
  std::byte* const memory_;
  const int64_t capacity_;
  LaunchQueue& queue_;
  std::vector<Sequence> sequences_;
  int64_t chunks_ = 0;
};

}  // namespace

bool MayOverflow(const Work& work) {
  return work.geometry.dtype == DType::kFloat16 ||
         (work.rule.delta && work.rule.features == recurrent::Features::kIdentity);
}

bool Runner::Serves(const Work& common) const {
  return chunked::Serves(common.geometry, common.rule, gpu_.shared_bytes) &&
         2 * CarryBytes(common) + BytesOfChunk({.work = common, .gpu = gpu_}, Pass::kForward) <=
             std::ssize(scratch_);
}

absl::Status Runner::Forward(const Work& common, absl::Span<const Sequence> sequences,
                             LaunchQueue& queue) const {
  // Thread blocks of a head all read `linear`'s last column, so a piece can't write where it reads.
  const int64_t carry_bytes = CarryBytes(common);
  const Job job{.work = common, .gpu = gpu_};
  const int64_t capacity =
      (std::ssize(scratch_) - 2 * carry_bytes) / BytesOfChunk(job, Pass::kForward);
  Batcher batcher(job, Pass::kForward, scratch_.data() + 2 * carry_bytes, capacity, queue);
  for (Sequence rest : sequences) {
    for (int64_t piece = 0; rest.chunks() > capacity; ++piece) {
      Sequence front = rest;
      front.tokens = static_cast<int32_t>(capacity * kChunkTokens);
      front.final_state = reinterpret_cast<float*>(scratch_.data() + piece % 2 * carry_bytes);
      ATTND_RETURN_IF_ERROR(batcher.Add(front));  // It fills a job by itself.
      rest.first_token += front.tokens;
      rest.tokens -= front.tokens;
      rest.initial_state = front.final_state;
    }
    ATTND_RETURN_IF_ERROR(batcher.Add(rest));
  }
  return batcher.Flush();
}

int64_t Runner::WorkspaceBytes(const recurrent::Problem& problem) const {
  return BackwardChunks(problem) *
         BytesOfChunk({.work = problem.common, .gpu = gpu_}, Pass::kBackward);
}

absl::Status Runner::Backward(const recurrent::Problem& problem, std::byte* workspace,
                              LaunchQueue& queue) const {
  Batcher batcher({.work = problem.common, .gpu = gpu_}, Pass::kBackward, workspace,
                  BackwardChunks(problem), queue);
  for (const Sequence& sequence : problem.sequences) {
    ATTND_RETURN_IF_ERROR(batcher.Add(sequence));
  }
  return batcher.Flush();
}

}  // namespace attnd::cuda::chunked
