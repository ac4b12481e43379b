// A step's change to its sessions, which happens to all of them or to none.

#ifndef ATTND_SERVER_STATE_STEP_H_
#define ATTND_SERVER_STATE_STEP_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/calls.h"
#include "kernels/operator.h"
#include "server/state/layer.h"
#include "server/state/page_table.h"
#include "server/state/session.h"

namespace attnd {

// A step whose tensors agree with its layers. What is left to check depends on their state.
struct CheckedStep {
  LeasedLayers layers;
  Operator op;             // The layers' own, or its override.
  LayerGeometry geometry;  // Theirs, with this step's g and beta.
  StepMode mode;
  std::vector<LayerStep> parts;  // One for each lease.
  // If it isn't null, it gets each layer's version when the step is placed.
  std::vector<uint64_t>* versions = nullptr;
  // If it isn't null, it has slots of the pool that were set aside for the step, which takes them.
  std::vector<int64_t>* reserved_slots = nullptr;
  Modifiers modifiers;
};

// A recurrent layer's part in a step. Its states are offsets in the pool, and none at position 0.
struct PlacedScan {
  int32_t tokens = 0;
  std::optional<int64_t> from;  // What its tokens, if any, start from.
  std::optional<int64_t> to;    // The layer's state after the step.
};

// Where a step's tokens go.
struct PlacedStep {
  PlacedStep() = default;
  PlacedStep(PlacedStep&&) = default;  // A copy's sequences would point into the original.
  PlacedStep& operator=(PlacedStep&&) = default;

  // Of shared pages that the step writes to. They come before all the kernels of its batch.
  std::vector<PageCopy> copies;

  // For softmax layers, less those with nothing to do.
  std::vector<PagedSequence> sequences;
  // What the sequences point into. It is a copy, since a session may be deleted at any time.
  std::vector<int64_t> pages;

  // For recurrent layers, one for each.
  std::vector<PlacedScan> scans;
};

// Says whose error it is.
absl::Status InSession(const absl::Status& error, const SessionState& session, int32_t layer);
// The refusal of a call that needs room for more pages than there is. `cause` is a sentence's
// start.
absl::Status PoolFull(absl::string_view cause, int64_t needed_bytes, int64_t free_bytes,
                      absl::string_view advice);
bool IsPoolFull(const absl::Status& status);
// PoolFull, for pages of such a layer that the pool can't hold, or that no tier can.
absl::Status NoRoomInPool(const LayerSpec& spec, int64_t pages, PageTable& table);
absl::Status NoRoomInAnyTier(const LayerSpec& spec, int64_t pages, PageTable& table);

// Whether the step's own layers, with this many more pages, fit a pool that has nothing else.
bool FitsAlone(const CheckedStep& step, int64_t more_pages, PageTable& table);
// What the step would need of the table, or else its refusal.
absl::StatusOr<PageNeeds> NeedsOf(const CheckedStep& step, const PageTable& table);

// Has the last word on a softmax step, before anything changes. The call has lengths, but no pages.
using AdmitStep = absl::FunctionRef<absl::Status(const StepCall&)>;

// The caller must hold the lock that guards the sessions and the table. The layers that change get
// this version. It is PoolFull if a layer is parked or room is short, which a Pager may mend.
absl::StatusOr<PlacedStep> PlaceStep(const CheckedStep& step, AdmitStep admit, uint64_t version,
                                     PageTable& table);

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_STEP_H_
