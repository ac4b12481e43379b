// Brings parked layers back to the pool, and makes room there for steps.
//
// A step whose layers are resident, and for whose pages there is room, never comes here. Any other
// does that work on its own thread, one step at a time, while the rest go on. The pager's thread
// fetches the layers that follow a step's, keeps the pool's headroom, and shrinks the host cache.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_ENGINE_PAGER_H_
#define ATTND_SERVER_ENGINE_PAGER_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/mutex.h"
#include "server/engine/evictor.h"
#include "server/engine/executor.h"
#include "server/engine/page_copier.h"

namespace attnd {

class Pager {
 public:
  // Keeps the same layer of some sessions in the pool, and slots for them to grow by.
  class Claim {
   public:
    Claim(Pager& pager, std::vector<SessionPtr> sessions, int32_t layer);
    Claim(const Claim&) = delete;
    ~Claim();

    std::vector<int64_t>& slots() { return slots_; }

   private:
    friend class Pager;

    Pager& pager_;
    const std::vector<SessionPtr> sessions_;
    const int32_t layer_;
    std::vector<int64_t> slots_;
    bool is_ready_ = false;
  };

  // Gives the reason to stop waiting, if there is one.
  using CheckWanted = absl::FunctionRef<absl::Status()>;

  // `on_device_full` is as in EngineHooks.
  Pager(Backend& backend, SessionStore& store, Executor& executor, Mover& mover,
        absl::Span<std::byte> pool, std::function<void()> on_device_full);
  ~Pager();

  PageCopier& copier() { return copier_; }

  // Returns once the step could be placed, or with its refusal. The claim, if there is one, must
  // last until then, and its slots are the step's `reserved_slots`.
  absl::StatusOr<std::unique_ptr<Claim>> MakeReady(const CheckedStep& step,
                                                   CheckWanted check_wanted);
  // Has the pager's thread fetch the layers that follow these.
  void Prefetch(const LeasedLayers& layers);
  // Has it do what upkeep is due. To be called every second or so.
  void Tend();

  // Writes the same part of each of these pages, which no kernel or other copy may be using.
  absl::Status Write(PageIds ids, int64_t offset, const absl::Cord& parts);

 private:
  // Makes sure that the tiers together have room for the step. True if the pool is ready too.
  absl::StatusOr<bool> ReserveInTiers(const CheckedStep& step);
  // The slots that a step with resident layers needs, unless it could never have so many.
  absl::StatusOr<int64_t> SlotsNeeded(const CheckedStep& step)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(paging_);
  // As Evictor::TakeSlots, but it parks any layer, and waits for others' claims and copies until it
  // has `least`. PoolFull if it can't.
  absl::Status AwaitSlots(int64_t page_bytes, int64_t least, int64_t count,
                          std::vector<int64_t>& slots, CheckWanted check_wanted)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(paging_);
  // Pins some of the layer's pages that are not in the pool.
  void PinMissing(Layer& layer, Pinned& missing);
  // Puts as many of the pinned pages in the pool as there are slots.
  absl::Status Load(Pinned& missing) ABSL_EXCLUSIVE_LOCKS_REQUIRED(paging_);
  absl::Status Fetch(Layer& layer, CheckWanted check_wanted) ABSL_EXCLUSIVE_LOCKS_REQUIRED(paging_);

  void Work();
  // Fetches the session's next parked layer, if that is worth its room. False if it didn't.
  absl::StatusOr<bool> FetchAhead(const SessionPtr& session) ABSL_EXCLUSIVE_LOCKS_REQUIRED(paging_);
  // What a pool that can grow no more lacks of its headroom.
  int64_t LackOfHeadroom(const SessionStore::Locked& locked) const;

  Backend& backend_;
  SessionStore& store_;
  Executor& executor_;
  Mover& mover_;
  const absl::Span<std::byte> pool_;
  const std::function<void()> on_device_full_;
  PageCopier copier_;

  absl::Mutex paging_;
  Evictor evictor_ ABSL_GUARDED_BY(paging_);
  absl::Time device_last_full_ ABSL_GUARDED_BY(paging_) = absl::InfinitePast();
  // The claims of steps that have been made ready, and so will end by themselves.
  std::atomic<int> ready_claims_ = 0;

  absl::Mutex mutex_;
  int waiting_steps_ ABSL_GUARDED_BY(mutex_) = 0;  // They go before the pager's thread.
  std::deque<SessionPtr> ahead_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<const SessionState*> queued_ ABSL_GUARDED_BY(mutex_);
  bool needs_upkeep_ ABSL_GUARDED_BY(mutex_) = false;
  bool may_shrink_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_destroyed_ ABSL_GUARDED_BY(mutex_) = false;
  // When the store was last seen to have taken a step, and how many it had by then.
  absl::Time last_busy_ ABSL_GUARDED_BY(mutex_);
  int64_t steps_seen_ ABSL_GUARDED_BY(mutex_) = 0;
  std::thread worker_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_PAGER_H_
