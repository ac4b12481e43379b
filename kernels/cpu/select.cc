#include "kernels/cpu/select.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/convert.h"
#include "kernels/cpu/means.h"
#include "kernels/cpu/pages.h"
#include "kernels/cpu/top.h"
#include "kernels/plan/softmax/moba_view.h"
#include "kernels/plan/softmax/selection_view.h"

namespace attnd::cpu {
namespace {

using softmax::MobaView;
using softmax::PickPolicy;
using softmax::SelectionView;

// Sums rank as means do, since all the cells of a frame, and the units of a cell, are full.
void SelectRow(const SelectionView& view, int32_t head, int32_t query_cell) {
  const Geometry& g = view.work.geometry;
  const softmax::Selection& selection = view.work.selection;
  std::array<float, kMaxDim> query{};
  Mean(g, view.work.Queries(view.sequence, head, query_cell * selection.cell_tokens),
       view.QueriesIn(query_cell), query.data());

  const int32_t cells = selection.KeyCells(view.sequence);
  float* scores = view.Scores(head, query_cell);
  std::fill_n(scores, cells, 0.F);
  for (int32_t unit = 0; unit < selection.KeyUnits(view.sequence); ++unit) {
    const float* key = view.KeyMean(head / g.group(), unit);
    scores[unit / selection.units_per_cell()] +=
        std::inner_product(key, key + g.key_dim, query.begin(), 0.F);
  }

  uint8_t* marks = view.Map(head, query_cell);
  const int32_t frames = selection.ContestedFrames(view.sequence);
  const int64_t per_frame = selection.cells_per_frame();
  float* frame_scores = scores + cells;
  for (int32_t frame = 0; frame < frames; ++frame) {
    const float* first = scores + frame * per_frame;
    frame_scores[frame] = selection.AlwaysPicked(frame, frames)
                              ? INFINITY
                              : std::accumulate(first, first + per_frame, 0.F);
  }
  MarkTop(absl::MakeSpan(frame_scores, frames), selection.keep_frames, marks);
  for (int32_t frame = 0; frame < frames; ++frame) {
    if (marks[frame] == 0) std::fill_n(scores + frame * per_frame, per_frame, -INFINITY);
  }
  MarkTop(absl::MakeSpan(scores, cells), selection.CellsToKeep(view.sequence), marks);
}

void SelectFrames(const SelectionView& view) {
  const int32_t query_cells = view.work.selection.QueryCells(view.sequence);
#pragma omp parallel for collapse(2)
  for (int32_t head = 0; head < view.work.geometry.query_heads; ++head) {
    for (int32_t cell = 0; cell < query_cells; ++cell) SelectRow(view, head, cell);
  }
}

// Turns scores into shares, with none for the own chunk, and returns how many of the highest join
// under the threshold rule.
int32_t ApplyThreshold(const MobaView& view, std::vector<float>& scores, int32_t own) {
  const float least = *std::min_element(scores.begin(), scores.end());
  for (float& score : scores) score -= least;
  const float total = std::accumulate(scores.begin(), scores.end(), 0.F);
  if (own >= 0) scores[own] = 0;
  if (!std::isfinite(total)) return 1;

  std::vector<float> rising = scores;
  std::sort(rising.begin(), rising.end());
  std::partial_sum(rising.begin(), rising.end(), rising.begin());
  const auto joining = std::upper_bound(rising.begin(), rising.end(), view.SharesToLeave(total));
  return std::max(1, static_cast<int32_t>(rising.end() - joining));
}

void PickForGroup(const MobaView& view, int32_t head, int32_t group) {
  const softmax::Work& work = view.work;
  const Geometry& g = work.geometry;
  const softmax::Matrix means =
      softmax::MeansView{work, view.sequence}.Of(softmax::Array::kKeys, head / g.group());
  const int32_t first = group * PickPolicy::kGroup;
  const softmax::Rows queries = work.Queries(view.sequence, head, first);
  PickPolicy::Word* words = work.pattern.picks.Words(view.sequence, head, group);
  std::fill_n(words, view.chunks(), 0);

  std::array<float, kMaxDim> query{};
  std::vector<float> scores(view.chunks());
  std::vector<uint8_t> marks(view.chunks());
  for (int32_t row = 0; row < std::min(PickPolicy::kGroup, view.sequence.queries - first); ++row) {
    ToFloats(g.dtype, queries[row], g.key_dim, query.data());
    for (int32_t chunk = 0; chunk < view.chunks(); ++chunk) {
      scores[chunk] =
          std::transform_reduce(means[chunk], means[chunk] + g.key_dim, query.begin(), 0.F);
    }
    const int32_t own = view.OwnChunk(first + row);
    int32_t count = work.selection.top_k;
    if (count == 0) {
      count = ApplyThreshold(view, scores, own);
    } else if (own >= 0) {
      scores[own] = INFINITY;
    }
    MarkTop(scores, count, marks.data());
    // Scores of NaN pick nothing, but every query must have a chunk.
    if (own < 0 && std::count(marks.begin(), marks.end(), 1) == 0) marks[0] = 1;
    for (int32_t chunk = 0; chunk < view.chunks(); ++chunk) {
      if (marks[chunk] != 0 || chunk == own) words[chunk] |= PickPolicy::Word{1} << row;
    }
  }
}

void PickChunks(const MobaView& view) {
  const int32_t groups = CeilDiv(view.sequence.queries, PickPolicy::kGroup);
#pragma omp parallel for collapse(2)
  for (int32_t head = 0; head < view.work.geometry.query_heads; ++head) {
    for (int32_t group = 0; group < groups; ++group) PickForGroup(view, head, group);
  }
}

}  // namespace

void Select(const softmax::Work& work) {
  TakeSteps(work, softmax::StepsBefore(work));
  const softmax::Selector selector = work.selection.selector;
  for (const softmax::Sequence& sequence : absl::MakeSpan(work.sequences, work.sequence_count)) {
    if (selector == softmax::Selector::kHierarchical) SelectFrames({work, sequence});
    if (selector == softmax::Selector::kMoba) PickChunks({work, sequence});
  }
}

}  // namespace attnd::cpu
