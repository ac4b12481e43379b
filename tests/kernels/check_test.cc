#include "kernels/check.h"

#include <cmath>
#include <deque>
#include <functional>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace attnd {
namespace {

using ::testing::HasSubstr;

// A valid call of 4 queries and 6 keys, which a test then changes.
class CheckTest : public ::testing::Test {
 protected:
  TensorView Zeros(const Shape& shape, DType dtype = DType::kBFloat16) {
    return {dtype, shape, bytes_.emplace_back(TensorBytes("", dtype, shape).value())};
  }

  TensorView Ints(const Shape& shape, const std::vector<int32_t>& values) {
    const auto* first = reinterpret_cast<const std::byte*>(values.data());
    return {DType::kInt32, shape, bytes_.emplace_back(first, first + 4 * values.size())};
  }

  void ExpectRefusal(const Operator& op, const std::function<void(ForwardInputs&)>& change,
                     const std::string& cause) {
    ForwardInputs inputs = IsRecurrent(op) ? ValidScan() : Valid();
    change(inputs);
    const absl::Status status = CheckForward(op, inputs).status();
    EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument) << cause;
    EXPECT_THAT(std::string(status.message()), HasSubstr(cause));
  }

  static ForwardCall Softmax(const Operator& op, const ForwardInputs& inputs) {
    return std::get<ForwardCall>(CheckForward(op, inputs).value().call);
  }

  // For a recurrent operator.
  ForwardInputs ValidScan() {
    return {.q = Zeros({1, 4, 2, 8}), .k = Zeros({1, 4, 3, 8}), .v = Zeros({1, 4, 6, 5})};
  }

  ForwardInputs Valid() {
    return {.q = Zeros({1, 4, 6, 8}), .k = Zeros({1, 6, 2, 8}), .v = Zeros({1, 6, 2, 5})};
  }

 private:
  std::deque<std::vector<std::byte>> bytes_;
};

TEST_F(CheckTest, ReadsGeometryAndPackedLengths) {
  ForwardInputs inputs = Valid();
  inputs.cu_seqlens = Ints({3}, {0, 0, 4});
  inputs.cu_seqlens_k = Ints({3}, {0, 1, 6});
  const ForwardCall call = Softmax({}, inputs);
  EXPECT_EQ(call.geometry, (Geometry{DType::kBFloat16, 6, 2, 8, 5}));
  EXPECT_THAT(call.sequences,
              ::testing::ElementsAre(::testing::FieldsAre(0, 1), ::testing::FieldsAre(4, 5)));
}

TEST_F(CheckTest, KeyRangesAreCutToTheKeys) {
  using ::testing::FieldsAre;
  ForwardInputs inputs = Valid();
  inputs.key_ranges = Ints({1, 4, 1, 2}, {INT32_MIN, INT32_MAX, 5, 2, 9, 10, 1, 3});
  EXPECT_THAT(
      Softmax({}, inputs).key_ranges,
      ::testing::ElementsAre(FieldsAre(0, 6), FieldsAre(5, 5), FieldsAre(6, 6), FieldsAre(1, 3)));
}

TEST_F(CheckTest, RefusesBadTensors) {
  ExpectRefusal(
      {}, [](auto& t) { t.v.reset(); }, "v is missing");
  ExpectRefusal(
      {}, [](auto& t) { t.q->shape[1] = -4; }, "negative");
  ExpectRefusal(
      {},
      [](auto& t) {
        t.k->shape = {0, INT64_MAX, 2, 8};
      },
      "overflows");
  ExpectRefusal(
      {}, [](auto& t) { t.k->shape[1] = 7; }, "takes 224 bytes, but 192 came");
  ExpectRefusal(
      {},
      [&](auto& t) {
        t.q = Zeros({4, 6, 8});
      },
      "[batch, tokens, heads, dim]");
  ExpectRefusal(
      {},
      [&](auto& t) {
        t.q = Zeros({1, 4, 5, 8});
      },
      "does not divide q's 5");
  ExpectRefusal(
      {},
      [&](auto& t) {
        t.q = Zeros({1, 4, 0, 8});
      },
      "q has 0 heads");
  ExpectRefusal(
      {},
      [&](auto& t) {
        t.v = Zeros({1, 6, 2, 1025});
      },
      "v has dim 1025");
  ExpectRefusal(
      {},
      [&](auto& t) {
        t.v = Zeros({1, 5, 2, 8});
      },
      "tokens and heads of k");
  ExpectRefusal(
      {},
      [&](auto& t) {
        t.q = Zeros({1, 4, 6, 9});
      },
      "batch and dim of q");
  ExpectRefusal(
      {}, [&](auto& t) { t.k->dtype = DType::kFloat16; }, "k is float16");
  ExpectRefusal(
      {},
      [&](auto& t) {
        t.q = Zeros({1LL << 40, 0, 6, 8});
      },
      "over the limit");
}

TEST_F(CheckTest, RefusesBadIndices) {
  ExpectRefusal(
      {Neighborhood{}},
      [&](auto& t) {
        t.q = Zeros({1, 7, 6, 8});
      },
      "7 queries and 6 keys");
  const Operator sparse{BlockSparse{.block_size = 4}};
  ExpectRefusal(
      {},
      [&](auto& t) {
        t.cu_seqlens = Ints({2}, {0, 3});
      },
      "0 to the 4 tokens");
  ExpectRefusal(
      {},
      [&](auto& t) {
        t.cu_seqlens = Ints({4}, {0, 3, 2, 4});
      },
      "from 3 to 2");
  ExpectRefusal(
      {},
      [&](auto& t) {
        t.cu_seqlens = Ints({2}, {0, 4});
      },
      "Send cu_seqlens_k");
  ExpectRefusal(
      {},
      [&](auto& t) {
        t.cu_seqlens_k = Ints({2}, {0, 6});
      },
      "without cu_seqlens");
  ExpectRefusal(
      {},
      [&](auto& t) {
        t.key_ranges = Ints({2}, {0, 6});
      },
      "[1, 4, 1 or 2, 2]");
  ExpectRefusal(
      {}, [&](auto& t) { t.block_sizes = Ints({1}, {1}); }, "is for block_sparse");
  ExpectRefusal(
      sparse, [](auto&) {}, "block_map is missing");
  ExpectRefusal(
      sparse,
      [&](auto& t) {
        t.block_map = Zeros({6, 1, 1}, DType::kBool);
      },
      "[6, 1, 2]");
  ExpectRefusal(
      sparse,
      [&](auto& t) {
        t.block_map = Zeros({6, 1, 2}, DType::kBool);
        t.block_sizes = Ints({2}, {4, 5});
      },
      "block_sizes[1] is 5");
}

TEST_F(CheckTest, ALastBlockHoldsNoMoreThanTheTokensThatThereAre) {
  ForwardInputs inputs = Valid();
  inputs.block_sizes = Ints({2}, {2, 5});
  inputs.query_block_sizes = Ints({1}, {5});
  const ForwardCall call = Softmax({VideoSparse{.top_k = 1, .block_size = 5}}, inputs);
  EXPECT_THAT(call.block_sizes, ::testing::ElementsAre(2, 1));
  EXPECT_THAT(call.query_block_sizes, ::testing::ElementsAre(4));
}

TEST_F(CheckTest, ReadsAScansGatesAndOutputs) {
  ForwardInputs inputs = ValidScan();
  inputs.g = Zeros({1, 4, 6, 8}, DType::kFloat16);
  inputs.cu_seqlens = Ints({3}, {0, 1, 4});
  const CheckedCall checked = CheckForward({Linear()}, inputs).value();
  const auto& call = std::get<ScanCall>(checked.call);
  EXPECT_EQ(call.geometry,
            (ScanGeometry{DType::kBFloat16, 2, 3, 6, 8, 5, Gate::kPerChannel, DType::kFloat16}));
  EXPECT_EQ(call.sequences.at(1).tokens, 3);
  EXPECT_EQ(checked.outputs.out.shape, (Shape{1, 4, 6, 5}));
  EXPECT_EQ(checked.outputs.state->shape, (Shape{2, 6, 8, 6}));
  EXPECT_FALSE(checked.outputs.lse);
}

TEST_F(CheckTest, RefusesWhatASelectionOrAScanCannotUse) {
  using T = ForwardInputs;
  struct Spoilt {
    Operator op;
    std::optional<TensorView> T::*member;
    TensorView tensor;
    const char* cause;
  };
  const Operator video{VideoSparse{.top_k = 1, .block_size = 4}};
  const Operator gated{GatedLinear()};
  const Operator delta{DeltaRule()};
  const Spoilt cases[] = {
      {video, &T::block_sizes, Ints({2}, {4, 0}), "block_sizes[1] is 0, but must be from 1"},
      {video, &T::query_block_sizes, Ints({2}, {4, 4}), "must be int32 [1]"},
      {video, &T::gate, Zeros({1, 4, 6, 8}), "must be bfloat16 [1, 4, 6, 5]"},
      {video, &T::g, Zeros({1, 4, 6}), "g is for recurrent operators, not video_sparse"},
      {gated, &T::gate, Zeros({1, 4, 6, 5}), "gate is for video_sparse"},
      {gated, &T::beta, Zeros({1, 4, 6}), "beta is for delta_rule, not gated_linear"},
      {gated, &T::cu_seqlens_k, Ints({2}, {0, 4}), "is for softmax operators"},
      {gated, &T::k, Zeros({1, 5, 3, 8}), "k has shape [1, 5, 3, 8], but a recurrent"},
      {gated, &T::v, Zeros({2, 4, 6, 5}), "v has shape [2, 4, 6, 5], but a recurrent"},
      {gated, &T::q, Zeros({1, 4, 4, 8}), "q has 4 heads, which does not divide v's 6"},
      {gated, &T::k, Zeros({1, 4, 12, 8}), "k has 12 heads, which does not divide v's 6"},
      {gated, &T::q, Zeros({1, 4, 12, 8}), "For grouped queries, repeat the heads of v"},
      {gated, &T::v, Zeros({1, 4, 6, 257}), "v has dim 257, but must have 1 to 256"},
      {gated, &T::g, Zeros({1, 4, 3}), "[1, 4, 6] for each head of v, or [1, 4, 6, 8]"},
      {gated, &T::g, Zeros({1, 4, 6}, DType::kInt32), "g is int32"},
      {gated, &T::initial_state, Zeros({1, 6, 8, 5}), "must be float32 [1, 6, 8, 5]"},
      {{Linear()}, &T::initial_state, Zeros({1, 6, 8, 5}, DType::kFloat32), "value dim + 1"},
      {delta, &T::g, Zeros({1, 4, 6}), "beta is missing"},
      {delta, &T::beta, Zeros({1, 4, 6, 8}), "beta is bfloat16 [1, 4, 6, 8]"}};
  for (const Spoilt& one : cases) {
    ExpectRefusal(
        one.op, [&](T& t) { t.*one.member = one.tensor; }, one.cause);
  }
  const auto pack = [&](T& t) {
    t.cu_seqlens = Ints({2}, {0, 4});
    t.cu_seqlens_k = Ints({2}, {0, 6});
    t.query_block_sizes = Ints({1}, {4});
  };
  ExpectRefusal(video, pack, "query_block_sizes cannot be combined with cu_seqlens");
}

TEST_F(CheckTest, RefusesBadParameters) {
  const std::pair<Operator, const char*> cases[] = {
      {{Dense{}, NAN}, "scale"},
      {{Dense{.softcap = -1}}, "softcap"},
      {{Dense{.window = {-1, 0}}}, "dense.window"},
      {{Neighborhood{.grid = {2, 2}}}, "grid has 4 tokens, but a sequence has 6"},
      {{Neighborhood{.grid = {1, 1, 2, 3}}}, "1 to 3"},
      {{Neighborhood{.grid = {2, 3}, .size = {3}}}, "the grid has 2 axes"},
      {{Neighborhood{.dilation = {0}}}, "dilation is 0"},
      {{Neighborhood{.size = {1 << 20}, .dilation = {1 << 20}}}, "over the limit"},
      {{SlidingTile{.tile_tokens = 2, .grid = {3}}}, "windows is missing"},
      {{SlidingTile{.tile_tokens = 2, .grid = {3}, .windows = {{1}, {1}}}}, "each of q's 6"},
      {{SlidingTile{.tile_tokens = 2, .grid = {3}, .windows = {{1}}, .text_tokens = 1}},
       "only 6 keys"},
      {{SlidingTile{
           .tile_tokens = 1 << 29, .grid = {1 << 29, 1 << 29, 64}, .windows = {{1, 1, 1}}}},
       "fewer than"},
      {{VideoSparse{}}, "top_k is 0"},
      {{Moba{.chunk_tokens = 2, .threshold = NAN}}, "moba.threshold"},
      {{BlockSparse{0}}, "block_size is 0"},
      {{Hierarchical{.keep_ratio = 12}}, "keep_ratio"},
      {{Hierarchical{.frame_tokens = 100}}, "multiple of block_size"},
      {{Hierarchical{.sink_frames = 4, .near_frames = 3}}, "too few"},
      {{Hierarchical{.window = {1000, 0}}}, "multiple of frame_tokens"},
      {{Hierarchical{.block_size = 32, .window = {1536, 1536}}}, "multiple of 64"}};
  for (const auto& [op, cause] : cases)
    ExpectRefusal(
        op, [](auto&) {}, cause);
}

}  // namespace
}  // namespace attnd
