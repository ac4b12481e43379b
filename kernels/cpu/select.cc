#include "kernels/cpu/select.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/cpu/pages.h"
#include "kernels/softmax/selection_view.h"

namespace attnd::cpu {
namespace {

using softmax::SelectionView;

// Marks the `count` highest scores. Ties go to the lower index; -inf and NaN are never taken.
void MarkTop(absl::Span<const float> scores, int32_t count, uint8_t* marks) {
  std::vector<int32_t> order;
  for (int32_t i = 0; i < std::ssize(scores); ++i) {
    marks[i] = 0;
    if (scores[i] > -INFINITY) order.push_back(i);
  }
  const auto end = order.begin() + std::min<int64_t>(count, std::ssize(order));
  std::nth_element(order.begin(), end, order.end(), [&](int32_t a, int32_t b) {
    return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
  });
  std::for_each(order.begin(), end, [&](int32_t i) { marks[i] = 1; });
}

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

}  // namespace

void Select(const softmax::Work& work) {
  const Geometry& g = work.geometry;
  for (const softmax::Sequence& sequence : absl::MakeSpan(work.sequences, work.sequence_count)) {
    const SelectionView view{work, sequence};
    const int32_t units_to_pool = work.store.paged ? 0 : work.selection.KeyUnits(sequence);
    const int32_t query_cells = work.selection.QueryCells(sequence);
#pragma omp parallel
    {
#pragma omp for collapse(2)
      for (int32_t unit = 0; unit < units_to_pool; ++unit) {
        for (int32_t head = 0; head < g.kv_heads; ++head) {
          Mean(g, work.store.Keys(g, sequence, head, unit * work.selection.unit_tokens),
               view.KeysIn(unit), view.ScratchMean(head, unit));
        }
      }
#pragma omp for collapse(2)
      for (int32_t head = 0; head < g.query_heads; ++head) {
        for (int32_t cell = 0; cell < query_cells; ++cell) SelectRow(view, head, cell);
      }
    }
  }
}

}  // namespace attnd::cpu
