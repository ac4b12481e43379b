// The codec against Protobuf's own encoder and parser.

#include "proto/wire/codec.h"

#include <memory>
#include <random>
#include <string>

#include "gtest/gtest.h"
#include "proto/wire/slices.h"
#include "proto/wire/tensor.h"
#include "tests/support/status.h"
#include "tests/support/tokens.h"

namespace attnd::test {
namespace {

v1::StreamStepsRequest SomeStep(const Tokens& tokens, wire::Payloads* payloads,
                                const std::shared_ptr<void>& owner = nullptr) {
  v1::StreamStepsRequest request;
  v1::StepRequest& step = *request.mutable_step();
  step.set_layer(-1);
  step.add_entries()->set_session_id("a.b");
  step.mutable_op()->set_scale(0.5);
  *step.mutable_q() = wire::ToProto(tokens.q.view(), payloads, owner);
  *step.mutable_k() = wire::ToProto(tokens.k.view(), payloads, owner);
  *step.mutable_v() = wire::ToProto({.buffer = BufferRange{"a.c", 7}}, payloads, owner);
  return request;
}

absl::Cord InPieces(const std::string& bytes, size_t size) {
  absl::Cord pieces;
  for (size_t at = 0; at < bytes.size(); at += size) {
    pieces.Append(Borrow(AsBytes(bytes).subspan(at, size)));
  }
  return pieces;
}

TEST(CodecTest, EncodesTheBytesThatProtobufDoesAndDecodesThemFromAnyPieces) {
  std::mt19937 random(1);
  for (const int64_t count : {0, 1, 300}) {
    const Tokens tokens = Tokens::Random(kSmall, count, random);
    const std::string plain = SomeStep(tokens, nullptr).SerializeAsString();
    wire::Payloads sent;
    EXPECT_TRUE(wire::Encode(SomeStep(tokens, &sent), &sent).value() == plain);

    for (const size_t size : {1, 513, 600, 1 << 20}) {
      v1::StreamStepsRequest request;
      wire::Payloads received;
      ASSERT_OK(wire::Decode(InPieces(plain, size), request, &received));
      EXPECT_TRUE(received.Of(request.step().k().data()) == tokens.k.bytes);
      EXPECT_TRUE(wire::Encode(request, &received).value() == plain);
    }
  }
}

TEST(CodecTest, ATensorReachesSlicesAndComesBackWithNoCopy) {
  std::mt19937 random(1);
  const Tokens tokens = Tokens::Random(kSmall, 1000, random);
  const auto owner = std::make_shared<int>();
  absl::Cord q;
  {
    wire::Payloads sent;
    grpc::ByteBuffer slices =
        wire::ToSlices(wire::Encode(SomeStep(tokens, &sent, owner), &sent).value());
    v1::StreamStepsRequest request;
    wire::Payloads received;
    ASSERT_OK(wire::Decode(wire::TakeSlices(slices), request, &received));
    q = received.Of(request.step().q().data());
  }
  EXPECT_EQ(AsBytes(q.TryFlat().value()).data(), tokens.q.view().bytes.data());
  EXPECT_GT(owner.use_count(), 1);
  q.Clear();
  EXPECT_EQ(owner.use_count(), 1);
}

TEST(CodecTest, AgreesWithProtobufOnCutJoinedAndSpoiledMessages) {
  std::mt19937 random(1);
  const std::string one = SomeStep(Tokens::Random(kSmall, 1, random), nullptr).SerializeAsString();
  const std::string both =
      one + SomeStep(Tokens::Random(kSmall, 2, random), nullptr).SerializeAsString();
  int parsed = 0;
  const auto compare = [&parsed](const std::string& bytes, bool may_hold_group) {
    v1::StreamStepsRequest theirs;
    v1::StreamStepsRequest ours;
    wire::Payloads payloads;
    const bool is_message = theirs.ParseFromString(bytes);
    if (wire::Decode(absl::Cord(bytes), ours, &payloads).ok()) {
      ASSERT_TRUE(is_message);
      EXPECT_TRUE(wire::Encode(ours, &payloads).value() == theirs.SerializeAsString());
      ++parsed;
    } else if (!may_hold_group) {
      EXPECT_FALSE(is_message) << bytes.size();
    }
  };
  for (size_t size = 0; size <= both.size(); ++size) compare(both.substr(0, size), false);
  EXPECT_EQ(parsed, 3);
  for (size_t at = 0; at < one.size(); ++at) {
    std::string spoiled = one;
    spoiled[at] = static_cast<char>(random() % 128);
    compare(spoiled, true);
  }
}

}  // namespace
}  // namespace attnd::test
