// How work is shared among a GPU's multiprocessors. Planning needs no GPU.

#include <map>
#include <set>
#include <tuple>

#include "gtest/gtest.h"
#include "kernels/cuda/softmax/hopper/shapes.h"
#include "kernels/plan/softmax/kept_plans.h"
#include "kernels/plan/softmax/launches.h"
#include "tests/kernels/shapes.h"

namespace attnd::kernel_test {
namespace {

constexpr int32_t kWorkers = 132;
constexpr int64_t kScratchBytes = 1 << 28;

softmax::Tiling ForHopper(const softmax::Problem& problem, const softmax::Member& member) {
  return cuda::hopper::ChooseTiling(problem.common.geometry, problem.common.pattern,
                                    member.sequence.queries, kWorkers);
}

// Calls `f` with each launch, and expects its tables to be no larger than were reserved.
template <typename F>
void ForEachLaunch(const ForwardCall& call, softmax::ChooseTiling choose, int64_t scratch_bytes,
                   F f) {
  const auto launch = [&](const softmax::Plan& plan) {
    int64_t placed = 0;
    const auto place = [&](const void* table, int64_t bytes) {
      placed += RoundUp(bytes, softmax::kTableAlignment);
      return table;
    };
    f(plan.BindBackward(place, nullptr), plan.footprint());
    EXPECT_LE(placed, plan.footprint().tables);
    EXPECT_LE(plan.footprint().scratch, scratch_bytes);
    return absl::OkStatus();
  };
  EXPECT_TRUE(ForEachPlan(softmax::ProblemOf(call), choose, {1 << 24, scratch_bytes}, launch).ok());
}

// By their offsets, some pieces of scratch memory and their sizes.
void ExpectApart(const std::map<int64_t, int64_t>& pieces, int64_t scratch_bytes) {
  int64_t end = 0;
  for (const auto& [offset, bytes] : pieces) {
    EXPECT_GE(offset, end);
    end = offset + bytes;
  }
  EXPECT_LE(end, scratch_bytes);
}

struct Shares {
  int32_t tiles = 0;
  int32_t merges = 0;
  int32_t first_part_steps = 0;  // Of the first sequence.
};

// Expects each query and head to meet each of its blocks once.
Shares ShareOut(const ForwardCall& call, int64_t scratch_bytes = kScratchBytes) {
  Shares shares;
  std::map<std::pair<int32_t, int32_t>, int32_t>
      blocks_left;  // By first query in the call, and head.
  int64_t rows = 0;
  ForEachLaunch(call, ForHopper, scratch_bytes,
                [&](const softmax::BackwardWork& bound, softmax::Footprint footprint) {
                  const softmax::Work& work = bound.forward;
                  std::map<int64_t, int64_t> partials;
                  for (int32_t turn = 0; turn < work.tile_count; ++turn) {
                    const softmax::Tile tile = work.TileAt(turn);
                    const softmax::Sequence& sequence = work.sequences[tile.sequence];
                    const auto [left, is_new] = blocks_left.insert(
                        {{sequence.first_query + tile.first_query, tile.head}, tile.runs.size()});
                    EXPECT_EQ(work.VisitsOf(tile).start, tile.runs.size() - left->second);
                    left->second -= work.VisitsOf(tile).size();
                    if (is_new) rows += work.RealRows(sequence, tile);
                    if (tile.parts > 1) partials[tile.partial_offset] = tile.partial_bytes;
                    if (sequence.first_query == 0) shares.first_part_steps = tile.part_steps;
                  }
                  EXPECT_EQ(std::ssize(partials), work.merge_count);
                  ExpectApart(partials, footprint.scratch);
                  shares.tiles += work.tile_count;
                  shares.merges += work.merge_count;
                });
  for (const auto& [tile, left] : blocks_left) EXPECT_EQ(left, 0);
  for (const SequenceLengths lengths : call.sequences)
    rows -= lengths.queries * call.geometry.query_heads;
  EXPECT_EQ(rows, 0);
  return shares;
}

ForwardCall Decode(int32_t batch, int32_t keys) {
  return {Causal(), Heads(32, 8), std::vector(batch, SequenceLengths{1, keys})};
}

TEST(PlanTest, DecodeIsSharedOutOnlyWhereWorkersWouldBeIdle) {
  const Shares alone = ShareOut(Decode(1, 4096));
  EXPECT_EQ(alone.tiles, 128);
  const Shares full = ShareOut(Decode(64, 4096));
  EXPECT_EQ(full.merges, 0);
  EXPECT_EQ(full.first_part_steps, alone.first_part_steps);
  EXPECT_EQ(ShareOut(Decode(1, 4096), /*scratch_bytes=*/0).first_part_steps,
            alone.first_part_steps);

  ForwardCall ragged = Decode(100, 700);
  ragged.sequences[40].keys = 100'001;
  ragged.sequences[7].keys = 0;
  EXPECT_EQ(ShareOut(ragged).merges, 8);
}

TEST(PlanTest, ALongPrefillSplitsItsLastWaveAndShortOnesDoNot) {
  EXPECT_EQ(ShareOut({{Dense{}}, Heads(12, 12), {{4608, 32'256}}}).merges, 288 % kWorkers);
  EXPECT_GT(ShareOut({{Dense{}}, Heads(40, 40), {{700, 9000}, {1, 9000}, {300, 20'000}}}).merges,
            0);
  EXPECT_EQ(
      ShareOut({{Dense{}}, Heads(16, 16), std::vector(4, SequenceLengths{4096, 4096})}).merges, 0);
}

TEST(PlanTest, ABackwardCallWithFewKeysFillsTheWorkers) {
  const auto choose = [](const softmax::Problem&, const softmax::Member&) {
    return softmax::Tiling{.workers = kWorkers, .key_blocks = 2, .splits_key_tiles = true};
  };
  const auto check = [](const softmax::BackwardWork& work, softmax::Footprint footprint) {
    EXPECT_GE(work.forward.tile_count, 3 * kWorkers);
    std::set<std::tuple<int32_t, int32_t, int32_t>> met;
    std::map<int64_t, int64_t> partials;
    for (int32_t turn = 0; turn < work.forward.tile_count; ++turn) {
      const softmax::KeyTile tile = work.TileAt(turn);
      for (int32_t slice = tile.slices.start; slice < tile.slices.end; ++slice) {
        EXPECT_TRUE(met.insert({tile.kv_head, tile.first_block, slice}).second);
      }
      partials[tile.partial_offset] = tile.parts * softmax::KeyPartial::TileBytes(work.forward);
    }
    EXPECT_EQ(met.size(), 12 * 4 * 512);
    EXPECT_EQ(std::ssize(partials), work.forward.merge_count);
    ExpectApart(partials, footprint.scratch);
  };
  ForEachLaunch({{Dense{}}, Heads(12, 12), {{32'760, 512}}}, choose, kScratchBytes, check);
}

TEST(PlanTest, AKeptPlanServesOnlyCallsThatAreLaidOutAlike) {
  const std::vector<int64_t> pages = {0, 512};
  const std::vector<int64_t> other_pages = {1024, 2048};
  const StepCall first{.op = Causal(), .geometry = Heads(4, 2), .sequences = {{1, 1, 100, pages}}};
  const softmax::Problem problem = softmax::ProblemOf(first);
  softmax::KeptPlans kept;
  kept.Keep(problem, {.forward = problem.common}, /*epoch=*/3);
  const auto bind = [&](const StepCall& call, int64_t epoch = 3) {
    return kept.Bind(softmax::ProblemOf(call), epoch,
                     [](const void* table, int64_t) { return table; });
  };

  float lse = 0;
  StepCall next_layer = first;
  next_layer.tensors.lse = &lse;
  next_layer.sequences[0].pages = other_pages;
  const auto bound = bind(next_layer);
  ASSERT_TRUE(bound.has_value());
  EXPECT_EQ(bound->forward.lse, &lse);
  EXPECT_EQ(bound->forward.store.PageOf({}, 70), 2048);

  EXPECT_FALSE(bind(next_layer, /*epoch=*/4));
  for (void (*change)(StepCall&) : std::initializer_list<void (*)(StepCall&)>{
           [](StepCall& call) { ++call.sequences[0].length; },
           [](StepCall& call) { ++call.sequences[0].queries; },
           [](StepCall& call) { call.sequences.push_back(call.sequences[0]); },
           [](StepCall& call) {
             call.op = Causal({50, 0});
           },
           [](StepCall& call) { call.op = {Dense{}}; }, [](StepCall& call) { call.op.scale = 0.5; },
           [](StepCall& call) { call.geometry.value_dim = 64; }}) {
    StepCall other = first;
    change(other);
    EXPECT_FALSE(bind(other));
  }
}

}  // namespace
}  // namespace attnd::kernel_test
