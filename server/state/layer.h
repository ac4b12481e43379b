// One layer of one session: the append-or-replace rule, and the pages that the layer holds.
//
// A recurrent layer's pages are two slots: its state at the start of its previous step, and at the
// end. A step reads the first and writes the second, and an append first swaps them. The state at
// position 0 is never kept, since a step there brings its own or starts from zeros.
//
// A step has two halves, so that a request can change all its sessions or none. Plan decides what
// the layer would become, or refuses, and changes nothing. Shed and Advance then make it so, and
// cannot fail.
//
// Thread safety: none. SessionStore guards its layers.

#ifndef ATTND_SERVER_STATE_LAYER_H_
#define ATTND_SERVER_STATE_LAYER_H_

#include <cstdint>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/geometry.h"
#include "kernels/operator.h"
#include "kernels/scan_geometry.h"
#include "server/state/page_pool.h"

namespace attnd {

// The second is for recurrent operators.
using LayerGeometry = std::variant<Geometry, ScanGeometry>;

struct LayerSpec {
  Operator op;
  LayerGeometry geometry;  // With no gate: that is each step's choice.

  int64_t page_bytes() const;

  bool operator==(const LayerSpec&) const = default;
};

// Which tensors a step brings.
struct StepMode {
  bool attends = false;       // q
  bool stores = false;        // k and v
  bool moves_sinks = false;   // sink_k
  bool brings_state = false;  // initial_state

  bool operator==(const StepMode&) const = default;
};

// One session's part in a step.
struct LayerStep {
  int64_t position = 0;
  int32_t tokens = 0;
  uint64_t serial = 0;  // Zero opts out.
};

// How far a layer has come.
struct LayerProgress {
  int32_t length = 0;
  int32_t previous_start = 0;
  uint64_t serial = 0;
  // The pages just after the sinks' that have left the window.
  int32_t dropped_pages = 0;

  bool operator==(const LayerProgress&) const = default;
};

class Layer {
 public:
  explicit Layer(const LayerSpec& spec) : spec_(spec) {}

  const LayerSpec& spec() const { return spec_; }
  const LayerProgress& progress() const { return progress_; }
  // As PagedSequence lists them.
  absl::Span<const int64_t> pages() const { return pages_; }
  // The slots that hold a recurrent layer's state at these two positions, unless that is 0.
  std::optional<int64_t> StateAtPreviousStart() const;
  std::optional<int64_t> StateAtLength() const;

  // `op` is the layer's operator, or one that may stand in for it.
  absl::StatusOr<LayerProgress> Plan(const Operator& op, StepMode mode,
                                     const LayerStep& step) const;

  // The pages that Advance would take, and those that Shed would free.
  int64_t PagesToTake(const LayerProgress& next) const;
  int64_t PagesToFree(const LayerProgress& next, const PagePool& pool) const;

  // Releases the pages that `next` doesn't hold. Advance must follow.
  void Shed(const LayerProgress& next, PagePool& pool);
  // Takes the pages that `next` adds, which the pool must have.
  void Advance(const LayerProgress& next, PagePool& pool);

  // Makes the layer as new.
  void Clear(PagePool& pool);

 private:
  absl::StatusOr<LayerProgress> PlanStore(const Operator& op, const LayerStep& step) const;
  absl::Status CheckStillHeld(const Operator& op, int32_t queries) const;

  int32_t SinkPages() const;
  int64_t HeldPages(const LayerProgress& progress) const;
  // The pages that `next` doesn't hold, as indices [first, last) of `pages_`.
  std::pair<int64_t, int64_t> Unneeded(const LayerProgress& next) const;

  LayerSpec spec_;
  LayerProgress progress_;
  std::vector<int64_t> pages_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_LAYER_H_
