// Chooses the layers to park: those whose next use is furthest.
//
// Idle sessions go first, the longest idle before the others. A model walks a busy session's layers
// in a circle, so there the furthest is the one that it has just left, and a session that steps
// seldom gives way to one that steps often. Time is counted in steps, of any session.
//
// Thread safety: none. SessionStore guards it.

#ifndef ATTND_SERVER_STATE_RESIDENCY_H_
#define ATTND_SERVER_STATE_RESIDENCY_H_

#include <cstdint>

#include "absl/container/flat_hash_set.h"
#include "absl/types/span.h"
#include "server/state/page_table.h"
#include "server/state/session.h"

namespace attnd {

class Residency {
 public:
  // A wait that only the layers of idle sessions exceed.
  static constexpr double kIdleWait = 1e15;

  int64_t now() const { return now_; }

  // Call Tick once for each step, and then NoteStep for each of its sessions.
  void Tick() { ++now_; }
  void NoteStep(SessionState& session, int32_t layer);
  // Every session that has a resident layer with pages must have been added.
  void Add(SessionState& session);
  void Remove(SessionState& session);

  // In how many steps the layer should be used again.
  double WaitOf(const SessionState& session, int32_t layer) const;
  // Parks layers whose wait exceeds `least_wait`, until `bytes` of the pool are cold or it has done
  // a slice of work. False if it found none.
  bool Park(int64_t bytes, double least_wait, PageTable& pages);

 private:
  bool IsIdle(const SessionState& session) const;

  int64_t now_ = 0;
  absl::flat_hash_set<SessionState*> sessions_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_RESIDENCY_H_
