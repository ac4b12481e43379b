// Decides which waiting jobs go in the next launch. It has no timer: it is asked when the device
// has room, and batches whatever has queued until then.
//
//  - Short and long jobs take turns, and each kind goes in order of arrival. A long job that
//    is not ready may be overtaken.
//  - A short job that has waited out one long job goes before the next.
//  - Short steps with the same operator, geometry and mode share a launch, whatever their client or
//    layer. Long steps and stateless calls go alone.
//  - No step overtakes another of the same session, and no batch holds a session's layer twice.
//
// Thread safety: none. Dispatcher guards its scheduler.

#ifndef ATTND_SERVER_ENGINE_SCHEDULER_H_
#define ATTND_SERVER_ENGINE_SCHEDULER_H_

#include <cstdint>
#include <vector>

#include "server/engine/job.h"

namespace attnd {

class Scheduler {
 public:
  // The kinds of job that the device could take now.
  struct Room {
    bool for_short = true;
    bool for_long = true;
  };

  // A batch of short jobs takes at most `batch_bytes`, which each of them must fit.
  explicit Scheduler(int64_t batch_bytes) : batch_bytes_(batch_bytes) {}

  int64_t waiting() const { return static_cast<int64_t>(queue_.size()); }

  void Push(Job* job) { queue_.push_back(job); }
  // Whether the job was still waiting.
  bool Withdraw(Job* job) { return std::erase(queue_, job) > 0; }
  void NoteLongJobEnded();
  // Empty if no job can go now.
  std::vector<Job*> NextBatch(Room room);
  std::vector<Job*> TakeAll();

 private:
  bool HasOverdueJob() const;
  std::vector<Job*> TakeBatch(bool of_long_jobs);

  const int64_t batch_bytes_;
  std::vector<Job*> queue_;  // In order of arrival.
  bool long_jobs_turn_ = false;
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_SCHEDULER_H_
