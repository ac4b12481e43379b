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
    ForwardInputs inputs = Valid();
    change(inputs);
    const absl::Status status = CheckForward(op, inputs).status();
    EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument) << cause;
    EXPECT_THAT(std::string(status.message()), HasSubstr(cause));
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
  const ForwardCall call = CheckForward({}, inputs).value();
  EXPECT_EQ(call.geometry, (Geometry{DType::kBFloat16, 6, 2, 8, 5}));
  EXPECT_THAT(call.sequences,
              ::testing::ElementsAre(::testing::FieldsAre(0, 1), ::testing::FieldsAre(4, 5)));
}

TEST_F(CheckTest, KeyRangesAreCutToTheKeys) {
  using ::testing::FieldsAre;
  ForwardInputs inputs = Valid();
  inputs.key_ranges = Ints({1, 4, 1, 2}, {INT32_MIN, INT32_MAX, 5, 2, 9, 10, 1, 3});
  EXPECT_THAT(
      CheckForward({}, inputs).value().key_ranges,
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
        t.v = Zeros({1, 6, 2, 513});
      },
      "v has dim 513");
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
