#include "server/engine/scheduler.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"

namespace attnd {
namespace {

// Steps that share a launch have their tensors back to back. That suits slopes for each entry.
bool HasStackableTerms(const CheckedStep& step) {
  const Modifiers& modifiers = step.modifiers;
  return !modifiers.bias.present &&
         (!modifiers.alibi.present || modifiers.alibi.sequence_stride > 0);
}

bool CanShareLaunch(const Job& first, const Job& other) {
  const CheckedStep* a = first.step();
  const CheckedStep* b = other.step();
  return a != nullptr && b != nullptr && !first.is_long && a->op == b->op &&
         a->geometry == b->geometry && a->mode == b->mode && HasStackableTerms(*a) &&
         HasStackableTerms(*b) && first.returns(TensorId::kLse) == other.returns(TensorId::kLse) &&
         first.returns(TensorId::kState) == other.returns(TensorId::kState);
}

// What the jobs earlier in the queue forbid to the later ones.
class Conflicts {
 public:
  bool Forbid(const Job& job) const {
    const CheckedStep* step = job.step();
    if (step == nullptr) return false;
    return std::ranges::any_of(step->layers.leases, [&](const SessionLease& lease) {
      return claims_.contains({&lease.get(), kEveryLayer}) ||
             claims_.contains({&lease.get(), step->layers.index});
    });
  }

  // A job in the batch claims its layers, and one left waiting claims its whole sessions.
  void Add(const Job& job, bool in_batch) {
    const CheckedStep* step = job.step();
    if (step == nullptr) return;
    for (const SessionLease& lease : step->layers.leases) {
      claims_.emplace(&lease.get(), in_batch ? step->layers.index : kEveryLayer);
    }
  }

 private:
  static constexpr int32_t kEveryLayer = -1;

  absl::flat_hash_set<std::pair<const SessionState*, int32_t>> claims_;
};

}  // namespace

void Scheduler::NoteLongJobEnded() {
  for (Job* job : queue_) job->is_overdue = !job->is_long;
}

std::vector<Job*> Scheduler::NextBatch(Room room) {
  if (room.for_long && HasOverdueJob()) room.for_long = false;
  std::vector<Job*> batch;
  for (const bool is_long : {long_jobs_turn_, !long_jobs_turn_}) {
    if (batch.empty() && (is_long ? room.for_long : room.for_short)) batch = TakeBatch(is_long);
  }
  if (!batch.empty()) long_jobs_turn_ = !batch.front()->is_long;
  return batch;
}

std::vector<Job*> Scheduler::TakeAll() { return std::exchange(queue_, {}); }

// One that must follow another job of its session doesn't count, since that may be a long one.
bool Scheduler::HasOverdueJob() const {
  if (std::ranges::none_of(queue_, &Job::is_overdue)) return false;
  Conflicts conflicts;
  for (const Job* job : queue_) {
    if (job->is_overdue && !conflicts.Forbid(*job)) return true;
    conflicts.Add(*job, /*in_batch=*/false);
  }
  return false;
}

std::vector<Job*> Scheduler::TakeBatch(bool of_long_jobs) {
  const auto could_go = [&](const Job* job) {
    return job->is_long == of_long_jobs && job->is_ready;
  };
  if (std::ranges::none_of(queue_, could_go)) return {};
  std::vector<Job*> batch;
  std::vector<Job*> left;
  Conflicts conflicts;
  int64_t bytes = 0;
  for (Job* job : queue_) {
    const bool suits = batch.empty() ||
                       (bytes + job->bytes <= batch_bytes_ && CanShareLaunch(*batch.front(), *job));
    const bool take = could_go(job) && suits && !conflicts.Forbid(*job);
    (take ? batch : left).push_back(job);
    if (take) bytes += job->bytes;
    if (job != queue_.back()) conflicts.Add(*job, take);
  }
  queue_ = std::move(left);
  return batch;
}

}  // namespace attnd
