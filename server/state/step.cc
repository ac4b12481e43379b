#include "server/state/step.h"

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/error_info.h"
#include "common/text.h"
#include "kernels/check.h"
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
    ATTND_RETURN_IF_ERROR(CheckClientStateKept(session, step.parts[i].author.client_state_serial));
    changes.push_back({*next, &layer, step.parts[i].tokens});
  }
  return changes;
}

bool NeedsDevice(const Change& change, StepMode mode) {
  return change.tokens > 0 || mode.moves_sinks || mode.adds_terms;
}

// The pages that a step frees count towards those that it takes, so that a window can roll on in a
// pool that is full.
PageNeeds SumNeeds(const std::vector<Change>& changes, const PageTable& table) {
  PageNeeds sum;
  for (const Change& change : changes) {
    const PageNeeds needs = change.layer->PagesNeeded(change, table);
    sum.in_pool += needs.in_pool;
    sum.in_all += needs.in_all;
    sum.in_layers += needs.in_layers;
    sum.in_quota += needs.in_quota;
  }
  return sum;
}

absl::Status CheckRoom(const std::vector<Change>& changes, const CheckedStep& step,
                       PageTable& table) {
  const LayerSpec& spec = step.layers.spec;
  if (step.reserved_slots != nullptr) {
    for (const int64_t slot : std::exchange(*step.reserved_slots, {})) table.pool().Release(slot);
  }
  for (const Change& change : changes) {
    if (change.layer->TryResident(table)) continue;
    return NoRoomInPool(spec, std::ssize(change.layer->pages()), table);
  }
  const auto [in_pool, in_all, in_layers, in_quota] = SumNeeds(changes, table);
  if (const Account* account = step.layers.account();
      account != nullptr && account->ExcessBytes(in_quota * spec.page_bytes()) > 0) {
    return account->NoRoomForBytes(in_quota * spec.page_bytes());
  }
  if (in_pool > 0 && table.pool().Provide(spec.page_bytes(), in_pool) < in_pool) {
    return NoRoomInPool(spec, in_pool, table);
  }
  if (in_all <= 0 || table.CanAdd(spec.page_bytes(), in_all)) return absl::OkStatus();
  return NoRoomInAnyTier(spec, in_all, table);
}

// The step's sequences, with their lengths but no pages yet.
absl::StatusOr<std::vector<PagedSequence>> AdmitSequences(const CheckedStep& step,
                                                          const std::vector<Change>& changes,
                                                          AdmitStep admit) {
  StepCall call{
      .op = step.op, .geometry = std::get<Geometry>(step.geometry), .modifiers = step.modifiers};
  call.sequences.reserve(changes.size());
  SequenceLengths most;
  for (const Change& change : changes) {
    if (!NeedsDevice(change, step.mode)) continue;
    call.sequences.push_back({.queries = step.mode.attends ? change.tokens : 0,
                              .new_tokens = step.mode.stores ? change.tokens : 0,
                              .length = change.next.length,
                              .dropped_pages = change.next.dropped_pages});
    most = {std::max(most.queries, change.tokens), std::max(most.keys, change.next.length)};
  }
  ATTND_RETURN_IF_ERROR(CheckBiasCovers(step.modifiers.bias, most));
  ATTND_RETURN_IF_ERROR(admit(call));
  return std::move(call.sequences);
}

void ListSlots(const std::vector<Change>& changes, const PageTable& table, PlacedStep& placed) {
  const auto slot = [&table](std::optional<PageId> page) {
    return page ? std::optional(table.pool_slot(*page)) : std::nullopt;
  };
  placed.scans.reserve(changes.size());
  for (const Change& change : changes) {
    placed.scans.push_back({.tokens = change.tokens,
                            .from = slot(change.layer->StateAtPreviousStart()),
                            .to = slot(change.layer->StateAtLength())});
  }
}

void ListPages(const std::vector<Change>& changes, StepMode mode, const PageTable& table,
               PlacedStep& placed) {
  size_t total = 0;
  for (const Change& change : changes) {
    if (NeedsDevice(change, mode)) total += change.layer->pages().size();
  }
  placed.pages.resize(total);
  int64_t* next = placed.pages.data();
  auto sequence = placed.sequences.begin();
  for (const Change& change : changes) {
    if (!NeedsDevice(change, mode)) continue;
    const PageIds pages = change.layer->pages();
    (sequence++)->pages = {next, pages.size()};
    for (const PageId page : pages) *next++ = table.pool_slot(page);
  }
}

std::string AdviceOn(const LayerSpec& spec, const char* flags) {
  return absl::StrCat("Delete sessions", IsRecurrent(spec.op) ? "" : ", give the layer a window,",
                      " or raise ", flags, ".");
}

}  // namespace

absl::Status InSession(const absl::Status& error, const SessionState& session, int32_t layer) {
  ErrorInfo info = GetErrorInfo(error);
  info.metadata["session_id"] = session.id;
  return WithErrorInfo({error.code(), absl::StrCat("Session ", session.id, ", layer ", layer, ": ",
                                                   error.message())},
                       info);
}

absl::Status PoolFull(absl::string_view cause, int64_t needed_bytes, int64_t free_bytes,
                      absl::string_view advice) {
  return WithErrorInfo(
      absl::ResourceExhaustedError(absl::StrFormat(
          "%s: the call needs %s more, and %s is free for pages of its size. Nothing changed. %s",
          cause, FormatBytes(needed_bytes), FormatBytes(free_bytes), advice)),
      {"POOL_FULL",
       {{"needed_bytes", absl::StrCat(needed_bytes)}, {"free_bytes", absl::StrCat(free_bytes)}}});
}

bool IsPoolFull(const absl::Status& status) {
  return absl::IsResourceExhausted(status) && GetErrorInfo(status).reason == "POOL_FULL";
}

absl::Status NoRoomInPool(const LayerSpec& spec, int64_t pages, PageTable& table) {
  const int64_t page_bytes = spec.page_bytes();
  return PoolFull("The pool is full", pages * page_bytes,
                  table.pool().FreePages(page_bytes, pages) * page_bytes,
                  AdviceOn(spec, "--pool-bytes"));
}

absl::Status NoRoomInAnyTier(const LayerSpec& spec, int64_t pages, PageTable& table) {
  const int64_t page_bytes = spec.page_bytes();
  const bool has_host = table.host().bytes() > 0;
  return PoolFull(table.has_disk() ? "The state folder is full"
                  : has_host       ? "The pool is full, and so is the host cache"
                                   : "The pool is full",
                  pages * page_bytes, table.SpareBytes(page_bytes) / page_bytes * page_bytes,
                  AdviceOn(spec, table.has_disk() ? "--state-bytes"
                                 : has_host       ? "--pool-bytes or --host-cache-bytes"
                                                  : "--pool-bytes"));
}

bool FitsAlone(const CheckedStep& step, int64_t more_pages, PageTable& table) {
  const int64_t room = table.pool().bytes() / step.layers.spec.page_bytes() - more_pages;
  int64_t pages = 0;
  for (const SessionLease& lease : step.layers.leases) {
    pages += std::ssize(step.layers.of(lease).pages());
  }
  if (pages <= room || step.layers.leases.size() == 1) return pages <= room;
  absl::flat_hash_set<PageId> distinct;
  for (const SessionLease& lease : step.layers.leases) {
    const PageIds held = step.layers.of(lease).pages();
    distinct.insert(held.begin(), held.end());
    if (std::ssize(distinct) > room) return false;
  }
  return true;
}

absl::StatusOr<PageNeeds> NeedsOf(const CheckedStep& step, const PageTable& table) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<Change> changes, PlanChanges(step));
  return SumNeeds(changes, table);
}

absl::StatusOr<PlacedStep> PlaceStep(const CheckedStep& step, AdmitStep admit, uint64_t version,
                                     PageTable& table) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<Change> changes, PlanChanges(step));
  PlacedStep placed;
  if (!IsRecurrent(step.op)) {
    ATTND_ASSIGN_OR_RETURN(placed.sequences, AdmitSequences(step, changes, admit));
  }
  ATTND_RETURN_IF_ERROR(CheckRoom(changes, step, table));

  // Nothing fails from here on.
  const PageCharge charge(step.layers.account(), table);
  for (const Change& change : changes) change.layer->Shed(change, table);
  for (const Change& change : changes) {
    const std::vector<PageCopy> copies = change.layer->Advance(change, version, table);
    placed.copies.insert(placed.copies.end(), copies.begin(), copies.end());
    if (step.versions != nullptr) step.versions->push_back(change.layer->last_change().version);
  }
  if (IsRecurrent(step.op)) {
    ListSlots(changes, table, placed);
  } else {
    ListPages(changes, step.mode, table, placed);
  }
  return placed;
}

}  // namespace attnd
