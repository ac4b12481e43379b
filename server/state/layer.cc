#include "server/state/layer.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/error_info.h"
#include "kernels/calls.h"
#include "kernels/check.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "kernels/types/host_device.h"

namespace attnd {
namespace {

absl::Status CheckSerial(const LayerProgress& now, uint64_t serial) {
  if (serial == 0 || serial >= now.serial) return absl::OkStatus();
  return WithErrorInfo(
      absl::FailedPreconditionError(absl::StrFormat(
          "serial %d is below the layer's %d, so this step is a late duplicate. A new step needs "
          "a higher serial.",
          serial, now.serial)),
      {"STALE_SERIAL", {{"serial", absl::StrCat(now.serial)}}});
}

absl::Status CheckPosition(const LayerProgress& now, int64_t position) {
  if (position == now.length || position == now.previous_start) return absl::OkStatus();
  return WithErrorInfo(
      absl::FailedPreconditionError(absl::StrFormat(
          "position %d is neither %d, which appends, nor %d, which replaces the previous step.",
          position, now.length, now.previous_start)),
      {"WRONG_POSITION",
       {{"length", absl::StrCat(now.length)},
        {"previous_start", absl::StrCat(now.previous_start)}}});
}

absl::Status CheckWholeFrames(const Operator& op, int64_t tokens) {
  if (tokens % StepGranule(op) == 0) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "a %s layer takes whole frames of %d tokens, and %d tokens are not whole frames.",
      KindName(op), StepGranule(op), tokens));
}

// The shortest step that could start at `earliest` looks back the furthest.
int32_t DroppedPages(const Operator& op, int32_t earliest) {
  const int64_t shortest = StepGranule(op);
  const int64_t first_needed = FirstKeyInWindow(op, shortest, earliest + shortest);
  return std::max(0, static_cast<int32_t>(first_needed / kPageTokens) - SinkPages(op));
}

// Whether a recurrent layer's end state becomes its start state.
bool Swaps(const LayerProgress& now, const LayerProgress& next) {
  return next.previous_start > now.previous_start;
}

// A change releases the `leaving` pages that follow the sinks', and keeps the first `kept` of the
// rest.
struct Shedding {
  int64_t sinks;
  int64_t leaving;
  int64_t kept;
};

Shedding SheddingOf(const LayerSpec& spec, const LayerProgress& now, const LayerProgress& next) {
  const int64_t leaving = next.dropped_pages - now.dropped_pages;
  return {SinkPages(spec.op), leaving,
          std::min(HeldPages(spec, now) - leaving, HeldPages(spec, next))};
}

}  // namespace

int64_t CountShared(SharedPages shared) {
  return std::ssize(shared) - std::count(shared.begin(), shared.end(), std::nullopt);
}

int64_t HeldPages(const LayerSpec& spec, const LayerProgress& progress) {
  if (IsRecurrent(spec.op)) return progress.length > 0 ? 2 : 0;
  return CeilDiv(progress.length, kPageTokens) - progress.dropped_pages;
}

absl::Status CheckLayer(const LayerSpec& spec) {
  ATTND_RETURN_IF_ERROR(CheckSessionOperator(spec.op));
  if (IsRecurrent(spec.op) != std::holds_alternative<ScanGeometry>(spec.geometry)) {
    return Refuse(KindName(spec.op), " needs the other kind of geometry.");
  }
  if (IsRecurrent(spec.op) && spec.rollback_tokens != 0) {
    return Refuse("rollback_tokens is for softmax layers. A ", KindName(spec.op),
                  " layer can go back only to the start of its last step.");
  }
  if (spec.rollback_tokens < 0 || spec.rollback_tokens > kMaxTokens) {
    return Refuse("rollback_tokens is ", spec.rollback_tokens, ", but must be from 0 to ",
                  kMaxTokens, ".");
  }
  return std::visit([](const auto& geometry) { return CheckGeometry(geometry); }, spec.geometry);
}

absl::Status CheckProgress(const LayerSpec& spec, LayerProgress& progress) {
  const std::array positions = {0, progress.earliest, progress.previous_start, progress.length,
                                kMaxTokens};
  if (!std::ranges::is_sorted(positions) ||
      (IsRecurrent(spec.op) && progress.earliest != progress.previous_start)) {
    return Refuse("no layer has earliest ", progress.earliest, ", previous_start ",
                  progress.previous_start, " and length ", progress.length, ".");
  }
  for (const int32_t position : {progress.earliest, progress.previous_start, progress.length}) {
    ATTND_RETURN_IF_ERROR(CheckWholeFrames(spec.op, position));
  }
  progress.dropped_pages = DroppedPages(spec.op, progress.earliest);
  return absl::OkStatus();
}

int64_t LayerSpec::page_bytes() const {
  if (const auto* scan = std::get_if<ScanGeometry>(&geometry)) {
    return RoundUp(StateBytes(op, *scan), kPageAlignment);
  }
  return PageBytes(op, std::get<Geometry>(geometry));
}

std::optional<PageId> Layer::StateAtPreviousStart() const {
  if (progress_.previous_start == 0) return std::nullopt;
  return pages_.front();
}

std::optional<PageId> Layer::StateAtLength() const {
  // An empty replacement writes nothing.
  return progress_.length == progress_.previous_start ? StateAtPreviousStart() : pages_.back();
}

bool Layer::TryResident(PageTable& table) {
  if (is_resident()) return true;
  if (!std::ranges::all_of(pages(), [&table](PageId id) { return table.IsInPool(id); })) {
    return false;
  }
  if (is_parked()) table.AddResident(pages_);
  residence_ = Residence::kResident;
  return true;
}

void Layer::Park(int64_t due, PageTable& table) {
  if (!is_parked()) table.RemoveResident(pages_, due);
  residence_ = Residence::kParked;
}

void Layer::Claim(PageTable& table) {
  ++claims_;
  if (!is_parked()) return;
  table.AddResident(pages_);
  residence_ = Residence::kArriving;
}

void Layer::Unclaim(PageTable& table) {
  if (--claims_ == 0 && !TryResident(table)) Park(/*due=*/0, table);
}

absl::StatusOr<LayerChange> Layer::Plan(const Operator& op, StepMode mode,
                                        const LayerStep& step) const {
  if (!mode.stores) {
    ATTND_RETURN_IF_ERROR(CheckVersion(step.author.base_version));
    ATTND_RETURN_IF_ERROR(CheckWholeFrames(op, progress_.length));
    // Only a step that attends alone can have more queries than keys.
    ATTND_RETURN_IF_ERROR(CheckSequence(op, std::get<Geometry>(spec_.geometry).query_heads,
                                        step.tokens, progress_.length));
    ATTND_RETURN_IF_ERROR(CheckStillHeld(op, step.tokens));
    return LayerChange{progress_};
  }
  ATTND_ASSIGN_OR_RETURN(LayerProgress next, PlanStore(op, step));
  if (mode.moves_sinks) {
    if (const int32_t sinks = WindowOf(op).sink_tokens; next.length < sinks) {
      return WithErrorInfo(absl::FailedPreconditionError(absl::StrFormat(
                               "sink_k has keys for %d sinks, but the layer would hold only %d "
                               "tokens. Send it once the layer has all its sinks.",
                               sinks, next.length)),
                           {.reason = "SINKS_INCOMPLETE"});
    }
    next.serial = std::max(next.serial, step.author.serial);
  }
  LayerChange change{next, /*writes_tokens=*/step.tokens > 0, mode.moves_sinks};
  if (step.tokens == 0 && step.position == progress_.length && !mode.moves_sinks) return change;
  change.record = RecordOf(step.author, step.position);
  if (mode.moves_sinks) change.record->sink_stamp = step.author.writer + step.author.serial;
  return change;
}

absl::Status Layer::CheckVersion(uint64_t expected) const {
  const bool is_recovered = last_change_.is_recovered;
  if (expected == 0 ? !is_recovered : expected == last_change_.version) return absl::OkStatus();
  const char* cause = is_recovered ? "the server crashed, and took it back to its last checkpoint"
                                   : "another writer has changed it";
  const char* other_way =
      !is_recovered ? ", or give each writer a fork of its own"
      : expected == 0
          ? ", or send the layer's version from GetSession. With a client that has no versions, "
            "export the session, import that, and use the copy"
          : "";
  return WithErrorInfo(
      absl::FailedPreconditionError(
          absl::StrFormat("%s, and it now has %d tokens. Resume the session to go on from there%s.",
                          cause, progress_.length, other_way)),
      {expected == 0 ? "RECOVERED" : "WRONG_VERSION",
       {{"length", absl::StrCat(progress_.length)}}});
}

absl::Status Layer::CheckAuthor(const Authorship& author, int64_t kept) const {
  // Serials order one writer's changes, and say nothing of another's.
  if (author.writer == last_change_.writer) {
    ATTND_RETURN_IF_ERROR(CheckSerial(progress_, author.serial));
  }
  if (author.base_version == 0 || !last_change_.IsRedoneBy(author, kept)) {
    ATTND_RETURN_IF_ERROR(CheckVersion(author.base_version));
  }
  return CheckSerial(progress_, author.serial);
}

LastChange Layer::RecordOf(const Authorship& author, int64_t kept) const {
  return {.writer = author.writer,
          .base_version = author.base_version,
          .kept_tokens = static_cast<uint64_t>(kept),
          .sink_stamp = kept == 0 ? 0 : last_change_.sink_stamp};
}

void Layer::Record(const LayerChange& change, uint64_t version) {
  progress_ = change.next;
  if (!change.record) return;
  last_change_ = *change.record;
  last_change_.version = version;
}

absl::StatusOr<LayerProgress> Layer::PlanStore(const Operator& op, const LayerStep& step) const {
  ATTND_RETURN_IF_ERROR(CheckAuthor(step.author, step.position));
  ATTND_RETURN_IF_ERROR(CheckPosition(progress_, step.position));
  const int64_t length = step.position + step.tokens;
  ATTND_RETURN_IF_ERROR(CheckWholeFrames(spec_.op, step.tokens));
  ATTND_RETURN_IF_ERROR(CheckWholeFrames(op, step.tokens));
  ATTND_RETURN_IF_ERROR(CheckWholeFrames(op, length));
  if (length > kMaxTokens) {
    return WithErrorInfo(absl::ResourceExhaustedError(absl::StrFormat(
                             "the layer would have %d tokens, over the limit of %d. Start a new "
                             "session.",
                             length, kMaxTokens)),
                         {.reason = "TOO_MANY_TOKENS"});
  }
  if (step.tokens == 0 && step.position == progress_.length) return progress_;

  LayerProgress next{.length = static_cast<int32_t>(length),
                     .previous_start = static_cast<int32_t>(step.position),
                     .serial = std::max(progress_.serial, step.author.serial)};
  if (IsRecurrent(spec_.op)) {
    next.earliest = next.previous_start;
    return next;
  }
  const int32_t back = std::min(next.previous_start, next.length - spec_.rollback_tokens);
  const int32_t earliest = std::max(progress_.earliest, back - back % StepGranule(spec_.op));
  next.dropped_pages = DroppedPages(spec_.op, earliest);
  next.earliest = next.dropped_pages > 0 ? earliest : progress_.earliest;
  return next;
}

absl::StatusOr<LayerChange> Layer::PlanTruncation(int64_t length, const Authorship& author) const {
  if (length < 0) return Refuse("length is ", length, ", but must not be negative.");
  ATTND_RETURN_IF_ERROR(CheckAuthor(author, length));
  const int32_t earliest = progress_.earliest;
  const bool recurrent = IsRecurrent(spec_.op);
  if (length < earliest || length > progress_.length ||
      (recurrent && length != earliest && length != progress_.length)) {
    const char* why =
        length > progress_.length ? "Truncation adds no tokens."
        : recurrent
            ? "A recurrent layer keeps its state only at the two ends of its last step."
            : "Earlier keys have left the window. A larger rollback_tokens would keep more.";
    return WithErrorInfo(
        absl::FailedPreconditionError(
            absl::StrFormat("it cannot be truncated to %d tokens, only to %d %s %d. %s", length,
                            earliest, recurrent ? "or" : "up to", progress_.length, why)),
        {"CANNOT_TRUNCATE",
         {{"earliest", absl::StrCat(earliest)}, {"length", absl::StrCat(progress_.length)}}});
  }
  ATTND_RETURN_IF_ERROR(CheckWholeFrames(spec_.op, length));
  LayerProgress next = progress_;
  next.length = static_cast<int32_t>(length);
  next.previous_start = std::min(next.previous_start, next.length);
  next.serial = std::max(next.serial, author.serial);
  return LayerChange{.next = next, .record = RecordOf(author, length)};
}

absl::Status Layer::CheckStillHeld(const Operator& op, int32_t queries) const {
  if (queries == 0 || progress_.dropped_pages == 0) return absl::OkStatus();
  const int64_t first_held = int64_t{SinkPages(spec_.op) + progress_.dropped_pages} * kPageTokens;
  const int64_t first_seen = FirstKeyInWindow(op, queries, progress_.length);
  if (first_seen >= first_held) return absl::OkStatus();
  return WithErrorInfo(
      absl::FailedPreconditionError(absl::StrFormat(
          "%d queries would see keys from position %d, but those before %d have left the window. "
          "Attend with no more queries than the last step had tokens.",
          queries, first_seen, first_held)),
      {"KEYS_DROPPED", {{"first_held", absl::StrCat(first_held)}}});
}

template <typename Visit>
void Layer::ForEachWritten(const LayerChange& change, int64_t kept, Visit visit) const {
  const LayerProgress& next = change.next;
  if (IsRecurrent(spec_.op)) {
    if (change.writes_tokens && kept > 0) visit(Swaps(progress_, next) ? 0 : 1, false);
    return;
  }
  const int64_t first =
      change.writes_tokens ? next.previous_start / kPageTokens - next.dropped_pages : kept;
  const int64_t sinks = change.writes_sinks ? std::min<int64_t>(SinkPages(spec_.op), first) : 0;
  for (int64_t index = 0; index < sinks; ++index) visit(index, true);
  for (int64_t index = first; index < kept; ++index) {
    visit(index, index == first && next.previous_start % kPageTokens != 0);
  }
}

PageNeeds Layer::PagesNeeded(const LayerChange& change, const PageTable& table) const {
  const Shedding shed = SheddingOf(spec_, progress_, change.next);
  const int64_t added = HeldPages(spec_, change.next) - shed.kept;
  PageNeeds needs{added, added, HeldPages(spec_, change.next) - HeldPages(spec_, progress_), added};
  const auto release = [&](int64_t index) {
    needs.in_quota -= table[pages_[index]].layers == 1 ? 1 : 0;
    needs.in_pool -= table.LeavesPoolOnRelease(pages_[index]) ? 1 : 0;
    needs.in_all -= table.IsShared(pages_[index]) ? 0 : 1;
  };
  for (int64_t i = 0; i < shed.leaving; ++i) release(shed.sinks + i);
  for (int64_t i = shed.kept + shed.leaving; i < std::ssize(pages_); ++i) release(i);
  ForEachWritten(change, shed.kept, [&](int64_t index, bool /*must_be_copied*/) {
    ++needs.in_pool;
    ++needs.in_all;
    ++needs.in_quota;
    release(index < shed.sinks ? index : index + shed.leaving);
  });
  return needs;
}

void Layer::Shed(const LayerChange& change, PageTable& table) {
  const auto release = [&](int64_t first, int64_t last) {
    if (first >= last) return;
    table.Release(absl::MakeConstSpan(pages_).subspan(first, last - first), !is_parked());
    pages_.erase(pages_.begin() + first, pages_.begin() + last);
  };
  const Shedding shed = SheddingOf(spec_, progress_, change.next);
  release(shed.sinks, shed.sinks + shed.leaving);
  release(shed.kept, std::ssize(pages_));
  if (static_cast<size_t>(HeldPages(spec_, change.next)) < pages_.capacity() / 4) {
    pages_.shrink_to_fit();
  }
}

std::vector<PageCopy> Layer::Advance(const LayerChange& change, uint64_t version,
                                     PageTable& table) {
  std::vector<PageCopy> copies;
  ForEachWritten(change, std::ssize(pages_), [&](int64_t index, bool must_be_copied) {
    const PageCopy copy = table.MakeWritable(pages_[index]);
    if (must_be_copied && copy.from != copy.to) copies.push_back(copy);
  });
  while (std::ssize(pages_) < HeldPages(spec_, change.next))
    pages_.push_back(table.Add(spec_.page_bytes()));
  if (IsRecurrent(spec_.op) && Swaps(progress_, change.next))
    std::swap(pages_.front(), pages_.back());
  Record(change, version);
  return copies;
}

int64_t Layer::ReleaseSurplus(PageTable& table) {
  const int64_t before = std::ssize(pages_);
  Shed({progress_}, table);
  return before - std::ssize(pages_);
}

Layer Layer::Fork(bool may_be_resident, PageTable& table) const {
  Layer fork(spec_, last_change_);
  fork.progress_ = progress_;
  fork.pages_.assign(pages().begin(), pages().end());
  if (!may_be_resident || !is_resident()) fork.residence_ = Residence::kParked;
  table.Hold(fork.pages_, fork.is_resident());
  return fork;
}

void Layer::Resume(const LayerProgress& progress, SharedPages shared, PageTable& table) {
  progress_ = progress;
  residence_ = Residence::kParked;
  pages_.resize(HeldPages(spec_, progress));
  int64_t to_take = std::ssize(pages_) - CountShared(shared);
  for (size_t i = 0; i < pages_.size(); ++i) {
    const std::optional<PageId> page = i < shared.size() ? shared[i] : std::nullopt;
    if (page) table.Hold({*page}, /*is_resident=*/false);
    pages_[i] = page ? *page : table.AddBlank(spec_.page_bytes(), to_take--);
  }
}

int64_t Layer::Clear(PageTable& table) {
  progress_ = {};
  const std::vector<PageId> pages = std::exchange(pages_, {});
  table.Release(pages, !is_parked());
  return std::ssize(pages);
}

}  // namespace attnd
