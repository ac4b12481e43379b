#include "kernels/cpu/cpu_backend.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <utility>

#include "kernels/cpu/attend.h"
#include "kernels/cpu/backward.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/means.h"
#include "kernels/cpu/pages.h"
#include "kernels/cpu/scan.h"
#include "kernels/cpu/select.h"
#include "kernels/plan/softmax/backward_problem.h"
#include "kernels/plan/softmax/launches.h"
#include "kernels/plan/softmax/video_sparse.h"
#include "kernels/status_macros.h"

namespace attnd::cpu {
namespace {

using Clock = std::chrono::steady_clock;

class CpuEvent final : public Event {
 public:
  void Stamp() { time_ = Clock::now(); }

  absl::Status Wait() const override { return absl::OkStatus(); }
  absl::StatusOr<double> SecondsSince(const Event& earlier) const override {
    const Clock::time_point start = static_cast<const CpuEvent&>(earlier).time_;
    return std::chrono::duration<double>(time_.load() - start).count();
  }

 private:
  std::atomic<Clock::time_point> time_;
};

softmax::Tiling ChooseTiling(const softmax::Problem& problem, const softmax::Member& member) {
  if (member.policy == softmax::PolicyKind::kPicks &&
      problem.common.pattern.picks.WorthGathering()) {
    return {.slices = kGatheredSlices};
  }
  const bool packs = member.policy == softmax::PolicyKind::kRanges;
  softmax::Tiling tiling{.packed_heads =
                             packs ? softmax::MostPackedHeads(problem.common.geometry) : 1};
  // Slices share the loading of keys, which costs about half of one, but fewer and larger tiles may
  // leave threads idle in the last wave. The choice does not change a row's bits.
  const auto time_with = [&](int32_t slices) {
    const int64_t tiles = int64_t{problem.common.geometry.query_heads / tiling.packed_heads} *
                          CeilDiv(member.sequence.queries, slices * tiling.slice_tokens());
    return CeilDiv(tiles, omp_get_max_threads()) * (2 * slices + 1);
  };
  for (int32_t slices = 2; slices <= softmax::kMaxSlices; ++slices) {
    if (time_with(slices) < time_with(tiling.slices)) tiling.slices = slices;
  }
  return tiling;
}

// A tile's blocks share the work of loading a slice and of adding to its sums.
softmax::Tiling ChooseKeyTiling(const softmax::Problem& /*problem*/,
                                const softmax::Member& /*member*/) {
  return {.key_blocks = softmax::kMaxKeyBlocks};
}

const void* InPlace(const void* table, int64_t /*bytes*/) { return table; }

absl::Status RunSteps(const softmax::MeansLaunch& launch,
                      const std::vector<softmax::MeansStep>& steps) {
  TakeSteps(launch.Bind(InPlace), steps);
  return absl::OkStatus();
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(Memory scratch, int64_t scratch_bytes)
      : info_{.device = "cpu", .name = ProcessorName(), .code_path = "cpu"},
        scratch_(std::move(scratch)),
        limit_{.tables = int64_t{256} << 20, .scratch = scratch_bytes} {}

  const DeviceInfo& info() const override { return info_; }
  absl::StatusOr<int64_t> FreeBytes() const override { return AvailableBytes(); }

  absl::StatusOr<Memory> Allocate(MemoryKind /*kind*/, int64_t bytes) override {
    return AllocateHost(bytes);
  }
  absl::StatusOr<SharedMemory> AllocateShared(MemoryKind /*kind*/, int64_t bytes) override {
    return AllocateSharedHost(bytes);
  }
  absl::StatusOr<std::unique_ptr<GrowingMemory>> AllocateGrowing(int64_t bytes) override {
    return AllocateGrowingHost(bytes);
  }
  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override {
    return std::make_unique<CpuEvent>();
  }

  absl::Status Record(Lane /*lane*/, Event& event) override {
    static_cast<CpuEvent&>(event).Stamp();
    return absl::OkStatus();
  }
  absl::Status Copy(Lane /*lane*/, std::byte* to, const std::byte* from, int64_t bytes) override {
    std::copy_n(from, bytes, to);
    return absl::OkStatus();
  }
  absl::Status Fill(Lane /*lane*/, std::byte* to, uint8_t value, int64_t bytes) override {
    std::fill_n(to, bytes, std::byte{value});
    return absl::OkStatus();
  }

  absl::Status Admit(const ForwardCall& call) const override {
    return softmax::Admit(softmax::ProblemOf(call), ChooseTiling, limit_);
  }
  absl::Status Admit(const StepCall& call) const override {
    return softmax::Admit(softmax::ProblemOf(call), ChooseTiling, limit_);
  }

  absl::StatusOr<int64_t> WorkspaceBytes(const BackwardCall& call) const override {
    if (std::holds_alternative<VideoSparse>(call.forward.op.kind))
      return softmax::VideoSparseWorkspaceBytes(*this, call);
    return AdmitBackward(softmax::ProblemOf(call.forward));
  }

  absl::Status Forward(const ForwardCall& call) override { return Solve(softmax::ProblemOf(call)); }
  absl::Status Step(const StepCall& call) override {
    for (const softmax::Writes& writes : softmax::WritesOf(call)) WritePages(writes);
    return Solve(softmax::ProblemOf(call));
  }
  absl::Status Backward(const BackwardCall& call) override {
    if (std::holds_alternative<VideoSparse>(call.forward.op.kind)) {
      return softmax::VideoSparseBackward(*this, call, limit_.tables, RunSteps);
    }
    return SolveBackward(softmax::ProblemOf(call));
  }

  // Scans take no scratch memory.
  absl::Status Admit(const ScanCall& /*call*/) const override { return absl::OkStatus(); }
  absl::StatusOr<int64_t> WorkspaceBytes(const ScanBackwardCall& call) const override {
    return ScanWorkspaceBytes(recurrent::ProblemOf(call));
  }
  absl::Status Scan(const ScanCall& call) override {
    ScanForward(recurrent::ProblemOf(call));
    return absl::OkStatus();
  }
  absl::Status Backward(const ScanBackwardCall& call) override {
    ScanBackward(recurrent::ProblemOf(call), call.workspace);
    return absl::OkStatus();
  }

 private:
  absl::Status Solve(const softmax::Problem& problem) {
    return softmax::ForEachPlan(problem, ChooseTiling, limit_, [&](const softmax::Plan& plan) {
      const softmax::Work work = plan.Bind(InPlace, scratch_.get());
      if (work.selects) Select(work);
      Attend(work);
      TakeSteps(work, softmax::StepsAfter(work));
      return absl::OkStatus();
    });
  }

  softmax::SumLayout SumsOf(const softmax::Problem& problem) const {
    const int32_t dim = problem.common.geometry.key_dim;
    return {.dim = dim, .copies = softmax::CopiesOfSums(problem, dim, threads_)};
  }

  absl::StatusOr<int64_t> AdmitBackward(const softmax::Problem& problem) const {
    ATTND_RETURN_IF_ERROR(softmax::Admit(problem, ChooseKeyTiling, limit_));
    return softmax::WorkspaceBytes(problem, SumsOf(problem));
  }

  absl::Status SolveBackward(const softmax::BackwardProblem& problem) {
    if (HasIdleKeys(problem.forward)) {
      std::fill_n(problem.gradients.d_k, problem.forward.common.store.k_bytes, std::byte{0});
      std::fill_n(problem.gradients.d_v, problem.forward.common.store.v_bytes, std::byte{0});
    }
    if (problem.gradients.d_bias != nullptr) {
      std::fill_n(problem.gradients.d_bias, problem.forward.common.modifiers.bias.bytes(),
                  std::byte{0});
    }
    return softmax::ForEachPlan(
        problem.forward, ChooseKeyTiling, limit_, [&](const softmax::Plan& plan) {
          const softmax::BackwardWork work = WithGradients(
              plan.BindBackward(InPlace, scratch_.get()), problem, SumsOf(problem.forward));
          if (work.forward.selects) Select(work.forward);
          cpu::Backward(work);
          return absl::OkStatus();
        });
  }

  const DeviceInfo info_;
  const Memory scratch_;
  const softmax::Footprint limit_;
  // Read once, since each calling thread may have its own number.
  const int32_t threads_ = omp_get_max_threads();
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> Open(const BackendOptions& options) {
  ATTND_ASSIGN_OR_RETURN(Memory scratch, AllocateHost(options.scratch_bytes));
  return std::make_unique<CpuBackend>(std::move(scratch), options.scratch_bytes);
}

}  // namespace attnd::cpu
