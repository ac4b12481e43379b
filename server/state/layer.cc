#include "server/state/layer.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/error_info.h"
#include "kernels/calls.h"
#include "kernels/host_device.h"
#include "kernels/status_macros.h"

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

}  // namespace

int64_t LayerSpec::page_bytes() const {
  if (const auto* scan = std::get_if<ScanGeometry>(&geometry)) {
    return RoundUp(StateBytes(op, *scan), kPageAlignment);
  }
  return PageBytes(op, std::get<Geometry>(geometry));
}

std::optional<int64_t> Layer::StateAtPreviousStart() const {
  if (progress_.previous_start == 0) return std::nullopt;
  return pages_.front();
}

std::optional<int64_t> Layer::StateAtLength() const {
  // An empty replacement writes nothing.
  return progress_.length == progress_.previous_start ? StateAtPreviousStart() : pages_.back();
}

absl::StatusOr<LayerProgress> Layer::Plan(const Operator& op, StepMode mode,
                                          const LayerStep& step) const {
  if (!mode.stores) {
    ATTND_RETURN_IF_ERROR(CheckWholeFrames(op, progress_.length));
    // Only a step that attends alone can have more queries than keys.
    ATTND_RETURN_IF_ERROR(CheckSequence(op, std::get<Geometry>(spec_.geometry).query_heads,
                                        step.tokens, progress_.length));
    ATTND_RETURN_IF_ERROR(CheckStillHeld(op, step.tokens));
    return progress_;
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
    next.serial = std::max(next.serial, step.serial);
  }
  return next;
}

absl::StatusOr<LayerProgress> Layer::PlanStore(const Operator& op, const LayerStep& step) const {
  ATTND_RETURN_IF_ERROR(CheckSerial(progress_, step.serial));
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

  // No later step can start before this one, and the shortest that could replace it looks back
  // the furthest.
  const int32_t shortest = StepGranule(spec_.op);
  const int64_t first_needed = FirstKeyInWindow(spec_.op, shortest, step.position + shortest);
  return LayerProgress{
      .length = static_cast<int32_t>(length),
      .previous_start = static_cast<int32_t>(step.position),
      .serial = std::max(progress_.serial, step.serial),
      .dropped_pages = std::max(0, static_cast<int32_t>(first_needed / kPageTokens) - SinkPages())};
}

absl::Status Layer::CheckStillHeld(const Operator& op, int32_t queries) const {
  if (queries == 0 || progress_.dropped_pages == 0) return absl::OkStatus();
  const int64_t first_held = int64_t{SinkPages() + progress_.dropped_pages} * kPageTokens;
  const int64_t first_seen = FirstKeyInWindow(op, queries, progress_.length);
  if (first_seen >= first_held) return absl::OkStatus();
  return WithErrorInfo(
      absl::FailedPreconditionError(absl::StrFormat(
          "%d queries would see keys from position %d, but those before %d have left the window. "
          "Attend with no more queries than the last step had tokens.",
          queries, first_seen, first_held)),
      {"KEYS_DROPPED", {{"first_held", absl::StrCat(first_held)}}});
}

int32_t Layer::SinkPages() const { return attnd::SinkPages(spec_.op); }

int64_t Layer::HeldPages(const LayerProgress& progress) const {
  if (IsRecurrent(spec_.op)) return progress.length > 0 ? 2 : 0;
  return CeilDiv(progress.length, kPageTokens) - progress.dropped_pages;
}

// An append can move the window and a replacement can shorten the tail, but no step does both.
std::pair<int64_t, int64_t> Layer::Unneeded(const LayerProgress& next) const {
  if (const int64_t leaving = next.dropped_pages - progress_.dropped_pages; leaving > 0) {
    return {SinkPages(), SinkPages() + leaving};
  }
  return {std::min(HeldPages(next), HeldPages(progress_)), HeldPages(progress_)};
}

int64_t Layer::PagesToTake(const LayerProgress& next) const {
  const auto [first, last] = Unneeded(next);
  return HeldPages(next) - (HeldPages(progress_) - (last - first));
}

int64_t Layer::PagesToFree(const LayerProgress& next, const PagePool& pool) const {
  const auto [first, last] = Unneeded(next);
  return std::count_if(pages_.begin() + first, pages_.begin() + last,
                       [&pool](int64_t page) { return !pool.IsShared(page); });
}

void Layer::Shed(const LayerProgress& next, PagePool& pool) {
  const auto [first, last] = Unneeded(next);
  for (int64_t i = first; i < last; ++i) pool.Release(pages_[i]);
  pages_.erase(pages_.begin() + first, pages_.begin() + last);
}

void Layer::Advance(const LayerProgress& next, PagePool& pool) {
  const int64_t page_bytes = spec_.page_bytes();
  while (std::ssize(pages_) < HeldPages(next)) pages_.push_back(pool.Take(page_bytes));
  if (IsRecurrent(spec_.op) && next.previous_start > progress_.previous_start) {
    std::swap(pages_.front(), pages_.back());
  }
  progress_ = next;
}

void Layer::Clear(PagePool& pool) {
  for (const int64_t page : pages_) pool.Release(page);
  pages_.clear();
  progress_ = {};
}

}  // namespace attnd
