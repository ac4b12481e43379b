// Backward calls carry every tensor of every operator to the device, and its gradient back.

#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "proto/wire/kinds.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

// Inputs by name.
using NamedInputs = std::map<std::string, HostTensor>;

template <typename Inputs, size_t N>
Inputs ViewsOf(const std::array<TensorField<Inputs>, N>& fields, const NamedInputs& tensors) {
  Inputs inputs;
  for (const auto& [id, member, name] : fields) {
    if (tensors.contains(name)) inputs.*member = tensors.at(name).view();
  }
  return inputs;
}

double Dot(const HostTensor& a, const HostTensor& b) {
  const std::vector<float> x = Floats(a);
  const std::vector<float> y = Floats(b);
  double sum = 0;
  for (size_t i = 0; i < x.size(); ++i) sum += double{x[i]} * y.at(i);
  return sum;
}

// x + step * direction, in float32.
HostTensor Moved(HostTensor x, const HostTensor& direction, float step) {
  std::vector<float> values = Floats(x);
  const std::vector<float> along = Floats(direction);
  for (size_t i = 0; i < values.size(); ++i) values[i] += step * along[i];
  std::memcpy(x.bytes.data(), values.data(), x.bytes.size());
  return x;
}

class BackwardTest : public DeviceFixture {
 protected:
  static NamedInputs Named(const Tokens& tokens) {
    NamedInputs named = {{"q", tokens.q}, {"k", tokens.k}, {"v", tokens.v}};
    if (tokens.g) named["g"] = *tokens.g;
    if (tokens.beta) named["beta"] = *tokens.beta;
    return named;
  }

  HostTensor Like(const HostTensor& tensor) {
    return RandomTensor(tensor.dtype, tensor.shape, random_);
  }

  AttentionResult Outputs(const v1::Operator& op, const NamedInputs& tensors) const {
    return client_
        ->Forward(op, ViewsOf(kForwardFields, tensors), {wire::HasLse(op), wire::HasState(op)})
        .value();
  }

  absl::StatusOr<AttentionResult> Gradients(const v1::Operator& op, const NamedInputs& tensors,
                                            bool return_outputs = false) const {
    return client_->Backward(op, ViewsOf(kForwardFields, tensors),
                             ViewsOf(kBackwardFields, tensors), {return_outputs});
  }

  // The loss whose gradients are the d_out, d_lse and d_state among the tensors.
  double Loss(const v1::Operator& op, const NamedInputs& tensors) const {
    const AttentionResult outputs = Outputs(op, tensors);
    double loss = 0;
    for (const auto& [id, member, destination, name] : kOutputFields) {
      if (outputs.*member) loss += Dot(*(outputs.*member), tensors.at(std::string("d_") + name));
    }
    return loss;
  }

  void AddOutputGradients(const AttentionResult& outputs, NamedInputs& tensors) {
    for (const auto& [id, member, destination, name] : kOutputFields) {
      if (outputs.*member) tensors[std::string("d_") + name] = Like(*(outputs.*member));
    }
  }

  // Compares the slope along each gradient with a finite difference.
  void ExpectTrueGradients(const std::string& json, NamedInputs tensors) {
    SCOPED_TRACE(json);
    const v1::Operator op = Op(json);
    const AttentionResult outputs = Outputs(op, tensors);
    AddOutputGradients(outputs, tensors);
    ASSERT_OK_AND_ASSIGN(const AttentionResult result, Gradients(op, tensors));
    ASSERT_OK_AND_ASSIGN(const AttentionResult both,
                         Gradients(op, tensors, /*return_outputs=*/true));
    for (const auto& [id, member, destination, name] : kOutputFields) {
      EXPECT_FALSE(result.*member) << name;
      EXPECT_TRUE(both.*member == outputs.*member) << name;
    }
    for (const auto& [id, member, destination, d_name] : kGradientFields) {
      const std::string name = d_name + std::strlen("d_");
      ASSERT_EQ((result.*member).has_value(), tensors.contains(name)) << name;
      if (!tensors.contains(name)) continue;
      const HostTensor& gradient = *(result.*member);
      ASSERT_EQ(gradient.shape, tensors[name].shape) << name;
      EXPECT_TRUE(IsNear(*(both.*member), gradient, DType::kFloat32)) << name;

      const double slope = std::sqrt(Dot(gradient, gradient));
      const double step = name == "g" ? 1e-3 : 1e-2;
      const auto loss_at = [&](double distance) {
        NamedInputs moved = tensors;
        moved[name] = Moved(moved[name], gradient, static_cast<float>(distance / slope));
        return Loss(op, moved);
      };
      EXPECT_NEAR((loss_at(step) - loss_at(-step)) / (2 * step), slope, 0.01 * slope) << name;
    }
  }
};

ATTND_ON_EVERY_DEVICE(BackwardTest);

TEST_P(BackwardTest, SoftmaxGradientsAgreeWithFiniteDifferences) {
  const NamedInputs tensors = Named(Random(24));
  const auto with = [&tensors](NamedInputs more) {
    more.insert(tensors.begin(), tensors.end());
    return more;
  };
  ExpectTrueGradients(R"({"dense": {"causal": true}})",
                      with({{"cu_seqlens", IntTensor({0, 5, 5, 24})}}));
  ExpectTrueGradients(R"({"neighborhood": {"grid": [4, 6], "size": [3, 3]}})", tensors);
  ExpectTrueGradients(
      R"({"sliding_tile": {"tile_tokens": 4, "grid": [6], "windows": [{"size": [3]}]}})", tensors);
  ExpectTrueGradients(
      R"({"block_sparse": {"block_size": 12}})",
      with({{"block_map",
             {DType::kBool, {4, 2, 2}, std::string("\1\0\1\1\0\1\1\0\1\1\1\1\0\1\0\1", 16)}},
            {"block_sizes", IntTensor({7, 12})}}));
  // These three pick everything, since a choice that flipped would break the difference.
  ExpectTrueGradients(R"({"hierarchical": {"keep_ratio": 1, "block_size": 8, "frame_tokens": 8}})",
                      with({{"q", Random(8).q}}));
  ExpectTrueGradients(R"({"moba": {"chunk_tokens": 10, "top_k": 3}})", tensors);
  ExpectTrueGradients(R"({"video_sparse": {"top_k": 3, "block_size": 10}})",
                      with({{"gate", RandomTensor(DType::kFloat32, {1, 24, 4, 12}, random_)},
                            {"block_sizes", IntTensor({3, 10, 10})},
                            {"query_block_sizes", IntTensor({10, 1, 2})}}));
}

TEST_P(BackwardTest, RecurrentGradientsAgreeWithFiniteDifferences) {
  const auto packed = [this](Gate gate, bool with_beta, int64_t columns) {
    ScanGeometry geometry = kSmallScan;
    geometry.gate = gate;
    NamedInputs tensors = Named(Tokens::Random(geometry, with_beta, 24, random_));
    tensors["cu_seqlens"] = IntTensor({0, 5, 5, 24});
    tensors["initial_state"] = RandomTensor(DType::kFloat32, {3, 3, 7, columns}, random_, 0, 2);
    return tensors;
  };
  ExpectTrueGradients(R"({"linear": {}})", packed(Gate::kNone, false, 6));
  ExpectTrueGradients(R"({"gated_linear": {}})", packed(Gate::kPerChannel, false, 5));
  NamedInputs delta = packed(Gate::kPerHead, true, 5);
  ExpectTrueGradients(R"({"delta_rule": {"normalize_qk": true}})", delta);
  delta.erase("initial_state");
  ExpectTrueGradients(R"({"delta_rule": {"normalize_qk": true}})", delta);
}

TEST_P(BackwardTest, ItStartsFromOutAndLseOnlyIfBothCame) {
  const v1::Operator op = Op(R"({"dense": {"causal": true}})");
  NamedInputs tensors = Named(Random(100, kTuned));
  const AttentionResult outputs = Outputs(op, tensors);
  AddOutputGradients(outputs, tensors);
  const HostTensor want = Gradients(op, tensors).value().d_q.value();
  const auto is_right = [&] {
    return IsNear(*Gradients(op, tensors).value().d_q, want, kTuned.dtype);
  };

  tensors["lse"] = Like(*outputs.lse);
  EXPECT_TRUE(is_right());
  tensors["out"] = *outputs.out;
  EXPECT_FALSE(is_right());
  tensors["lse"] = *outputs.lse;
  EXPECT_TRUE(is_right());
}

TEST_P(BackwardTest, EachGradientHasItsInputsType) {
  ScanGeometry geometry = kTunedScan;
  geometry.g_dtype = DType::kFloat16;
  NamedInputs tensors = Named(Tokens::Random(geometry, /*with_beta=*/true, 70, random_));
  tensors["g"].shape.push_back(1);
  tensors["d_out"] = Like(tensors["v"]);
  const v1::Operator op = Op(R"({"delta_rule": {"normalize_qk": true}})");
  ASSERT_OK_AND_ASSIGN(const AttentionResult result, Gradients(op, tensors));
  EXPECT_EQ(result.d_k->dtype, DType::kBFloat16);
  EXPECT_EQ(result.d_beta->dtype, DType::kBFloat16);
  EXPECT_EQ(result.d_g->dtype, DType::kFloat16);
  EXPECT_EQ(result.d_g->shape, (Shape{1, 70, 2, 1}));
}

TEST_P(BackwardTest, WithNoQueriesOrNoKeysGradientsAreZerosAndAStatePassesThrough) {
  for (const auto& [queries, keys] : {std::pair(0, 5), std::pair(5, 0)}) {
    NamedInputs tensors = Named(Random(keys));
    tensors["q"] = Random(queries).q;
    tensors["d_out"] = RandomTensor(kSmall.dtype, {1, queries, 4, 12}, random_);
    for (const char* json : {R"({"dense": {}})", R"({"video_sparse": {"top_k": 1}})"}) {
      ASSERT_OK_AND_ASSIGN(const AttentionResult result, Gradients(Op(json), tensors));
      EXPECT_EQ(Floats(*result.d_q), std::vector<float>(queries * 4 * 8)) << json;
      EXPECT_EQ(Floats(*result.d_v), std::vector<float>(keys * 2 * 12)) << json;
    }
  }
  NamedInputs tensors = Named(Tokens::Random(kSmallScan, /*with_beta=*/true, 0, random_));
  tensors["initial_state"] = RandomTensor(DType::kFloat32, {1, 3, 7, 5}, random_);
  tensors["d_state"] = Like(tensors["initial_state"]);
  tensors["d_out"] = tensors["v"];
  ASSERT_OK_AND_ASSIGN(const AttentionResult result,
                       Gradients(Op(R"({"delta_rule": {}})"), tensors, /*return_outputs=*/true));
  EXPECT_TRUE(result.state == tensors["initial_state"]);
  EXPECT_TRUE(result.d_initial_state == tensors["d_state"]);
}

}  // namespace
}  // namespace attnd::test
