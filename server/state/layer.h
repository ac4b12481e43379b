// One layer of one session: the append-or-replace rule, and the pages that the layer holds.
//
// A recurrent layer's pages are two slots: its state at the start of its previous step, and at the
// end. A step reads the first and writes the second, and an append first swaps them. The state at
// position 0 is never kept, since a step there brings its own or starts from zeros.
//
// A page that a fork or a checkpoint shares is never written. The layer that would write to it
// takes another first, and has the old one's contents copied there unless it will overwrite them
// all.
//
// Only a resident layer, whose pages are all in the pool, can take a step. A parked layer's pages
// may be in any tier.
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
#include "kernels/operator.h"
#include "kernels/types/geometry.h"
#include "kernels/types/scan_geometry.h"
#include "server/state/page_table.h"
#include "server/state/versions.h"

namespace attnd {

// The second is for recurrent operators.
using LayerGeometry = std::variant<Geometry, ScanGeometry>;

struct LayerSpec {
  Operator op;
  LayerGeometry geometry;  // With no gate: that is each step's choice.
  int32_t rollback_tokens = 0;

  int64_t page_bytes() const;

  bool operator==(const LayerSpec&) const = default;
};

// Which tensors a step brings.
struct StepMode {
  bool attends = false;       // q
  bool stores = false;        // k and v
  bool moves_sinks = false;   // sink_k
  bool brings_state = false;  // initial_state
  bool adds_terms = false;    // bias or alibi_slopes

  bool operator==(const StepMode&) const = default;
};

// One session's part in a step.
struct LayerStep {
  int64_t position = 0;
  int32_t tokens = 0;
  Authorship author;
};

// How far a layer has come.
struct LayerProgress {
  int32_t length = 0;
  int32_t previous_start = 0;
  uint64_t serial = 0;
  // The least length to which it can go back, and the pages just after the sinks' that no step from
  // there on could see.
  int32_t earliest = 0;
  int32_t dropped_pages = 0;

  // What a snapshot holds of a softmax layer's last page, and of a recurrent layer's two slots.
  int32_t TokensInLastPage() const { return (length - 1) % kPageTokens + 1; }
  bool SavesStartState() const { return previous_start > 0; }
  bool SavesEndState() const { return length > previous_start; }

  bool operator==(const LayerProgress&) const = default;
};

// What a step or a truncation does to a layer.
struct LayerChange {
  LayerProgress next;
  bool writes_tokens = false;  // Those from `next.previous_start` on.
  bool writes_sinks = false;
  std::optional<LastChange> record;  // Less its version. Nothing if the layer stays as it is.
};

// The pages that a change adds, less those that it frees.
struct PageNeeds {
  int64_t in_pool = 0;
  int64_t in_all = 0;     // Of the tiers together.
  int64_t in_layers = 0;  // Of the layers' lists, whatever they share.
  int64_t in_quota = 0;   // As `in_all`, but a page that only a checkpoint keeps counts as freed.
};

// For each page that is wanted, one to share if there is one. Those left out have none.
using SharedPages = absl::Span<const std::optional<PageId>>;
int64_t CountShared(SharedPages shared);

int64_t HeldPages(const LayerSpec& spec, const LayerProgress& progress);

absl::Status CheckLayer(const LayerSpec& spec);
// Checks that such a layer could have come this far, and fills in `dropped_pages`.
absl::Status CheckProgress(const LayerSpec& spec, LayerProgress& progress);

class Layer {
 public:
  Layer(const LayerSpec& spec, const LastChange& last_change)
      : spec_(spec), last_change_(last_change) {}

  const LayerSpec& spec() const { return spec_; }
  const LayerProgress& progress() const { return progress_; }
  const LastChange& last_change() const { return last_change_; }
  // As PagedSequence lists them.
  PageIds pages() const { return absl::MakeConstSpan(pages_).first(HeldPages(spec_, progress_)); }
  // The slots that hold a recurrent layer's state at these two positions, unless that is 0.
  std::optional<PageId> StateAtPreviousStart() const;
  std::optional<PageId> StateAtLength() const;

  bool is_parked() const { return residence_ == Residence::kParked; }
  bool is_resident() const { return residence_ == Residence::kResident; }
  bool is_claimed() const { return claims_ > 0; }
  // Makes it resident if its pages are all in the pool.
  bool TryResident(PageTable& table);
  // `due` is as in Page.
  void Park(int64_t due, PageTable& table);
  // Between these two it is not parked, and those of its pages that are in the pool stay there.
  void Claim(PageTable& table);
  void Unclaim(PageTable& table);

  // `op` is the layer's operator, or one that may stand in for it.
  absl::StatusOr<LayerChange> Plan(const Operator& op, StepMode mode, const LayerStep& step) const;
  absl::StatusOr<LayerChange> PlanTruncation(int64_t length, const Authorship& author) const;
  // For a call that builds on the layer. Zero passes, unless the layer is recovered.
  absl::Status CheckVersion(uint64_t expected) const;

  // The pages that Advance would take, less those that Shed would free. `in_pool` holds only for a
  // resident layer.
  PageNeeds PagesNeeded(const LayerChange& change, const PageTable& table) const;

  // Releases the pages that the change doesn't keep. Advance must follow.
  void Shed(const LayerChange& change, PageTable& table);
  // Takes the pages that it adds or unshares, for which the table must have room. The copies must
  // be made before anything is written.
  std::vector<PageCopy> Advance(const LayerChange& change, uint64_t version, PageTable& table);

  // Takes on a change's progress and version, which is all that a truncation needs. The pages that
  // it drops stay taken until the next step, or ReleaseSurplus, which says how many there were.
  void Record(const LayerChange& change, uint64_t version);
  int64_t ReleaseSurplus(PageTable& table);

  Layer Fork(bool may_be_resident, PageTable& table) const;
  // Puts a new layer at this point, parked. The table must have room for the pages that it doesn't
  // share, which hold anything.
  void Resume(const LayerProgress& progress, SharedPages shared, PageTable& table);
  // Empties the layer, and says how many pages it had.
  int64_t Clear(PageTable& table);

 private:
  enum class Residence : uint8_t { kParked, kArriving, kResident };

  // For a change that keeps the first `kept` tokens.
  absl::Status CheckAuthor(const Authorship& author, int64_t kept) const;
  LastChange RecordOf(const Authorship& author, int64_t kept) const;
  absl::StatusOr<LayerProgress> PlanStore(const Operator& op, const LayerStep& step) const;
  absl::Status CheckStillHeld(const Operator& op, int32_t queries) const;

  // Calls visit(index, must_be_copied) for each kept page that the change writes to. The indices
  // are those of `pages_` once it has been shed.
  template <typename Visit>
  void ForEachWritten(const LayerChange& change, int64_t kept, Visit visit) const;

  LayerSpec spec_;
  LayerProgress progress_;
  LastChange last_change_;
  std::vector<PageId> pages_;
  Residence residence_ = Residence::kResident;
  int32_t claims_ = 0;
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_LAYER_H_
