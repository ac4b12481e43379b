// A generation that uses every kind of layer, for tests that interrupt it.

#ifndef ATTND_TESTS_SERVER_HYBRID_H_
#define ATTND_TESTS_SERVER_HYBRID_H_

#include <array>
#include <random>
#include <string>

#include "gtest/gtest.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {

class HybridFixture : public ServiceFixture {
 protected:
  Session CreateHybrid(const Client& client) const {
    return client
        .CreateSession(
            {LayerOf(Op(R"({"dense": {"causal": true, "window": 70, "sink_tokens": 3}})"), kTuned),
             LayerOf(Op(R"({"hierarchical": {"keep_ratio": 0.5, "frame_tokens": 64}})"), kTuned),
             LayerOf(Op(R"({"delta_rule": {"normalize_qk": true}})"), kTunedScan)})
        .value();
  }

  // The bits of some turns of a generation, in each of which every layer replaces its last step or
  // takes a new one.
  static std::string Generate(Session& session, int first_turn, int end_turn) {
    std::string bits;
    for (int turn = first_turn; turn < end_turn; ++turn) {
      std::mt19937 random(turn);
      const std::array tokens = {Tokens::Random(kTuned, 75, random),
                                 Tokens::Random(kTuned, 128, random),
                                 Tokens::Random(kTunedScan, /*with_beta=*/true, 9, random)};
      for (int32_t layer = 0; layer < 3; ++layer) {
        const ForwardInputs in = tokens[layer].Views();
        const StepInputs inputs{in.q, in.k, in.v, in.g, in.beta};
        const auto result =
            turn % 3 == 2 ? session.Replace(layer, inputs) : session.Append(layer, inputs);
        EXPECT_OK(result);
        if (result.ok()) bits += result->out->bytes;
      }
    }
    return bits;
  }

  // What the turns from 5 to 8 give when nothing comes between.
  std::string Uninterrupted() const {
    Session session = CreateHybrid(*client_);
    Generate(session, 0, 5);
    return Generate(session, 5, 8);
  }
};

}  // namespace attnd::test

#endif  // ATTND_TESTS_SERVER_HYBRID_H_
