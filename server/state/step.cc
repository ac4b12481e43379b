#include "server/state/step.h"

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/error_info.h"
#include "common/text.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

struct Change : LayerChange {
  Layer* layer;
  int32_t tokens;
};

absl::StatusOr<std::vector<Change>> PlanChanges(const CheckedStep& step) {
  std::vector<Change> changes;
  changes.reserve(step.parts.size());
  for (size_t i = 0; i < step.parts.size(); ++i) {
    SessionState& session = step.layers.leases[i].get();
    if (session.deleted) {
      return WithErrorInfo(absl::NotFoundError(absl::StrCat(
                               "Session ", session.id, " was deleted while this step waited.")),
                           {.reason = "SESSION_NOT_FOUND"});
    }
    Layer& layer = session.layers[step.layers.index];
    const absl::StatusOr<LayerChange> next = layer.Plan(step.op, step.mode, step.parts[i]);
    if (!next.ok()) return InSession(next.status(), session, step.layers.index);
    changes.push_back({*next, &layer, step.parts[i].tokens});
  }
  return changes;
}

bool NeedsDevice(const Change& change, StepMode mode) {
  return change.tokens > 0 || mode.moves_sinks;
}

// The pages that a step frees count towards those that it takes, so that a window can roll on in a
// pool that is full.
absl::Status CheckRoom(const std::vector<Change>& changes, const LayerSpec& spec, PagePool& pool) {
  int64_t needed = 0;
  for (const Change& change : changes) {
    needed += change.layer->PagesNeeded(change, pool);
  }
  return CheckFreePages(spec, needed, pool);
}

// The step's sequences, with their lengths but no pages yet.
absl::StatusOr<std::vector<PagedSequence>> AdmitSequences(const CheckedStep& step,
                                                          const std::vector<Change>& changes,
                                                          AdmitStep admit) {
  StepCall call{.op = step.op, .geometry = std::get<Geometry>(step.geometry)};
  for (const Change& change : changes) {
    if (!NeedsDevice(change, step.mode)) continue;
    call.sequences.push_back({.queries = step.mode.attends ? change.tokens : 0,
                              .new_tokens = step.mode.stores ? change.tokens : 0,
                              .length = change.next.length,
                              .dropped_pages = change.next.dropped_pages});
  }
  ATTND_RETURN_IF_ERROR(admit(call));
  return std::move(call.sequences);
}

void ListSlots(const std::vector<Change>& changes, PlacedStep& placed) {
  placed.scans.reserve(changes.size());
  for (const Change& change : changes) {
    placed.scans.push_back({.tokens = change.tokens,
                            .from = change.layer->StateAtPreviousStart(),
                            .to = change.layer->StateAtLength()});
  }
}

void ListPages(const std::vector<Change>& changes, StepMode mode, PlacedStep& placed) {
  size_t total = 0;
  for (const Change& change : changes) total += change.layer->pages().size();
  placed.pages.reserve(total);  // So that the spans below stay valid.
  auto sequence = placed.sequences.begin();
  for (const Change& change : changes) {
    if (!NeedsDevice(change, mode)) continue;
    const absl::Span<const int64_t> pages = change.layer->pages();
    placed.pages.insert(placed.pages.end(), pages.begin(), pages.end());
    (sequence++)->pages = absl::MakeConstSpan(placed.pages).last(pages.size());
  }
}

}  // namespace

absl::Status InSession(const absl::Status& error, const SessionState& session, int32_t layer) {
  ErrorInfo info = GetErrorInfo(error);
  info.metadata["session_id"] = session.id;
  return WithErrorInfo({error.code(), absl::StrCat("Session ", session.id, ", layer ", layer, ": ",
                                                   error.message())},
                       info);
}

absl::Status CheckFreePages(const LayerSpec& spec, int64_t needed, PagePool& pool) {
  const int64_t page_bytes = spec.page_bytes();
  const int64_t free = pool.Provide(page_bytes, needed);
  if (free >= needed) return absl::OkStatus();
  return WithErrorInfo(
      absl::ResourceExhaustedError(absl::StrFormat(
          "The pool is full: the call needs %s more, and %s of %s is free for pages of its size. "
          "Nothing changed. Delete sessions%s or raise --pool-bytes.",
          FormatBytes(needed * page_bytes), FormatBytes(free * page_bytes),
          FormatBytes(pool.bytes()), IsRecurrent(spec.op) ? "" : ", give the layer a window,")),
      {"POOL_FULL",
       {{"needed_bytes", absl::StrCat(needed * page_bytes)},
        {"free_bytes", absl::StrCat(free * page_bytes)}}});
}

absl::StatusOr<PlacedStep> PlaceStep(const CheckedStep& step, AdmitStep admit, uint64_t version,
                                     PagePool& pool) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<Change> changes, PlanChanges(step));
  PlacedStep placed;
  if (!IsRecurrent(step.op)) {
    ATTND_ASSIGN_OR_RETURN(placed.sequences, AdmitSequences(step, changes, admit));
  }
  ATTND_RETURN_IF_ERROR(CheckRoom(changes, step.layers.spec, pool));

  // Nothing fails from here on.
  for (const Change& change : changes) change.layer->Shed(change, pool);
  for (const Change& change : changes) {
    const std::vector<PageCopy> copies = change.layer->Advance(change, version, pool);
    placed.copies.insert(placed.copies.end(), copies.begin(), copies.end());
    if (step.versions != nullptr) step.versions->push_back(change.layer->last_change().version);
  }
  if (IsRecurrent(step.op)) {
    ListSlots(changes, placed);
  } else {
    ListPages(changes, step.mode, placed);
  }
  return placed;
}

}  // namespace attnd
