#include "kernels/plan/softmax/block_runs.h"

#include <algorithm>
#include <utility>

namespace attnd::softmax {
namespace {

bool IsEmpty(KeyRange range) { return range.end <= range.start; }

KeyRange Overlap(KeyRange a, KeyRange b) {
  return {std::max(a.start, b.start), std::min(a.end, b.end)};
}

KeyRange Hull(KeyRange a, KeyRange b) {
  if (IsEmpty(a)) return b;
  if (IsEmpty(b)) return a;
  return {std::min(a.start, b.start), std::max(a.end, b.end)};
}

BlockRun BlocksTouching(KeyRange range) {
  if (IsEmpty(range)) return {};
  return {range.start / kPageTokens, CeilDiv(range.end, kPageTokens)};
}

BlockRun BlocksWithin(KeyRange range) {
  if (IsEmpty(range)) return {};
  return {CeilDiv(range.start, kPageTokens), range.end / kPageTokens};
}

BlockRuns RangeRuns(const RangePolicy& policy, const Member& member, int32_t first_query,
                    int32_t queries) {
  const KeyRange all{0, member.sequence.keys};
  const KeyRange earliest = policy.Recent(member.sequence, first_query);
  const KeyRange latest = policy.Recent(member.sequence, first_query + queries - 1);
  if (policy.window == 0 && policy.ranges_per_query == 0) {
    return {.first = BlocksTouching(latest), .whole = BlocksWithin(earliest)};
  }
  KeyRange first{0, std::min(policy.sink_tokens, latest.end)};
  KeyRange second = Overlap(all, {earliest.start, latest.end});
  KeyRange common = Overlap(all, Overlap(earliest, latest));

  if (const int64_t count = policy.ranges_per_query; count > 0) {
    const KeyRange allowed = Hull(first, second);
    first = second = {};
    KeyRange first_common = common;
    KeyRange second_common = common;
    for (int64_t query = first_query; query < first_query + queries; ++query) {
      const KeyRange a = member.ranges[query * count];
      const KeyRange b = member.ranges[query * count + count - 1];
      first = Hull(first, Overlap(a, allowed));
      second = Hull(second, Overlap(b, allowed));
      first_common = Overlap(first_common, a);
      second_common = Overlap(second_common, b);
    }
    common = std::max(first_common, second_common,
                      [](KeyRange a, KeyRange b) { return a.end - a.start < b.end - b.start; });
  }

  BlockRuns runs{BlocksTouching(first), BlocksTouching(second), BlocksWithin(common)};
  if (runs.second.start < runs.first.start) std::swap(runs.first, runs.second);
  runs.second.start = std::max(runs.second.start, runs.first.end);
  runs.second.end = std::max(runs.second.end, runs.second.start);
  return runs;
}

}  // namespace

BlockRuns RunsOf(const Pattern& pattern, const Member& member, int32_t first_query,
                 int32_t queries) {
  switch (pattern.kind) {
    case PolicyKind::kRanges:
      return RangeRuns(pattern.ranges, member, first_query, queries);
    case PolicyKind::kMap:
    case PolicyKind::kPicks:
      return {.first = {0, member.sequence.key_blocks()}};
    case PolicyKind::kGrid:
      return {.first = BlocksTouching(pattern.grid.Reach(member.sequence, first_query, queries))};
  }
  return {};
}

}  // namespace attnd::softmax
