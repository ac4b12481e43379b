// Any input and any result of any call can lie in a buffer, and has the same bits there.

#include <cstdint>
#include <future>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "common/error_info.h"
#include "common/text.h"
#include "gtest/gtest.h"
#include "kernels/types/host_device.h"
#include "proto/wire/kinds.h"
#include "proto/wire/transport.h"
#include "tests/support/lazy_gpu.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

// With slots this small, a few hundred tokens make a long call, and a few thousand an oversize one.
constexpr int64_t kBufferTestSlotBytes = 128 * kKiB;

// Hands out the ranges of a buffer in turn.
class Shelf {
 public:
  Shelf(Buffer buffer, int64_t misalignment) : buffer_(std::move(buffer)), skew_(misalignment) {}

  BufferRange Take(int64_t bytes) {
    return buffer_.At(skew_ + std::exchange(end_, end_ + RoundUp(bytes, 16)));
  }

  template <typename Tensors, size_t N>
  Tensors Put(const std::array<TensorField<Tensors>, N>& fields, Tensors tensors) {
    for (const auto& [id, member, name] : fields) {
      if (std::optional<TensorView>& tensor = tensors.*member) {
        tensor = buffer_.Put(*tensor, Take(std::ssize(tensor->bytes)).offset).value();
      }
    }
    return tensors;
  }

  Destinations RoomFor(const AttentionResult& like) {
    Destinations into;
    for (const auto& [id, member, destination, name] : kResultFields) {
      if (like.*member) into.*destination = Take(std::ssize((like.*member)->bytes));
    }
    return into;
  }

  // Gradients may differ in their last bits.
  void ExpectToHold(const absl::StatusOr<AttentionResult>& got, const AttentionResult& want) const {
    ASSERT_OK(got);
    for (const auto& [id, member, destination, name] : kResultFields) {
      ASSERT_EQ((*got.*member).has_value(), (want.*member).has_value()) << name;
      if (!(want.*member)) continue;
      EXPECT_EQ((*got.*member)->bytes, "") << name;
      ASSERT_OK_AND_ASSIGN(const HostTensor held, buffer_.Get((*got.*member)->view()));
      if (name[0] == 'd') {
        EXPECT_TRUE(IsNear(held, *(want.*member), want.d_q->dtype)) << name;
      } else {
        EXPECT_TRUE(held == want.*member) << name;
      }
    }
  }

 private:
  Buffer buffer_;
  int64_t skew_;
  int64_t end_ = 0;
};

class BuffersTest : public DeviceFixture {
 protected:
  void SetUp() override {
    options_.engine.batch_bytes = kBufferTestSlotBytes;
    client_options_.large_bytes = kGiB;
    DeviceFixture::SetUp();
  }

  // Device memory that is aligned and that isn't, and host memory.
  std::vector<Shelf> Shelves() const {
    constexpr int64_t kBytes = 8 * kMiB;
    std::vector<Shelf> shelves;
    shelves.emplace_back(client_->CreateBuffer(kBytes).value(), 16);
    shelves.emplace_back(client_->CreateBuffer(kBytes).value(), 3);
    shelves.emplace_back(client_->MapBuffer(kBytes).value(), 0);
    return shelves;
  }

  void ExpectTheSameInBuffers(const std::string& json, const ForwardInputs& inputs) {
    SCOPED_TRACE(json);
    const v1::Operator op = Op(json);
    ForwardOptions options{wire::HasLse(op), wire::HasState(op)};
    ASSERT_OK_AND_ASSIGN(const AttentionResult outputs, client_->Forward(op, inputs, options));
    const auto backward_of = [](const AttentionResult& forward) {
      return BackwardInputs{.d_out = ViewOf(forward.out),
                            .d_lse = ViewOf(forward.lse),
                            .d_state = ViewOf(forward.state),
                            .out = ViewOf(forward.out),
                            .lse = ViewOf(forward.lse)};
    };
    ASSERT_OK_AND_ASSIGN(const AttentionResult gradients,
                         client_->Backward(op, inputs, backward_of(outputs)));
    for (Shelf& shelf : Shelves()) {
      const ForwardInputs held = shelf.Put(kForwardFields, inputs);
      options.into = shelf.RoomFor(outputs);
      const absl::StatusOr<AttentionResult> forward = client_->Forward(op, held, options);
      ASSERT_NO_FATAL_FAILURE(shelf.ExpectToHold(forward, outputs));
      // No tensor travels for this call.
      shelf.ExpectToHold(
          client_->Backward(op, held, backward_of(*forward), {.into = shelf.RoomFor(gradients)}),
          gradients);
    }
  }

  const v1::Operator dense_ = Op(R"({"dense": {"causal": true, "window": 64, "sink_tokens": 4}})");
};

ATTND_ON_EVERY_DEVICE(BuffersTest);

TEST_P(BuffersTest, ANewBufferIsZerosAndKeepsWhatIsWritten) {
  const HostTensor data = RandomTensor(DType::kFloat32, {1'200'001}, random_);
  for (int round = 0; round < 2; ++round) {
    ASSERT_OK_AND_ASSIGN(const Buffer buffer, client_->CreateBuffer(std::ssize(data.bytes) + 6));
    ASSERT_OK(buffer.Write(5 * round, AsBytes(data.bytes).subspan(round * 100)));
    std::string want(buffer.size(), '\0');
    want.replace(5 * round, data.bytes.size() - round * 100, data.bytes, round * 100);
    std::string got(buffer.size(), 'x');
    ASSERT_OK(buffer.Read(0, AsWritableBytes(got)));
    EXPECT_TRUE(got == want);
  }
  EXPECT_EQ(client_->GetServerInfo().value().buffers(), 0);
}

TEST_P(BuffersTest, SoftmaxCallsForwardAndBackward) {
  for (const int32_t count : {8, 256}) {
    const Tokens tokens = Random(count, kTuned);
    const HostTensor offsets = IntTensor({0, 3, count});
    ForwardInputs packed = tokens.Views();
    packed.cu_seqlens = offsets.view();
    ExpectTheSameInBuffers(R"({"dense": {"causal": true}})", packed);
  }
  const Tokens tokens = Random(256, {DType::kBFloat16, 2, 2, 64, 64});
  const HostTensor sizes = IntTensor({64, 9, 64, 30});
  const HostTensor map{DType::kBool, {2, 4, 4}, std::string(16, 1) + std::string(15, 1) + '\0'};
  ForwardInputs sparse = tokens.Views();
  sparse.block_sizes = sizes.view();
  sparse.block_map = map.view();
  ExpectTheSameInBuffers(R"({"block_sparse": {}})", sparse);
  sparse.block_map.reset();
  sparse.gate = tokens.v.view();
  ExpectTheSameInBuffers(R"({"video_sparse": {"top_k": 2}})", sparse);
  ExpectTheSameInBuffers(R"({"neighborhood": {"size": [7]}})", tokens.Views());
  ExpectTheSameInBuffers(R"({"moba": {"chunk_tokens": 64, "top_k": 2}})", tokens.Views());
}

TEST_P(BuffersTest, RecurrentCallsForwardAndBackward) {
  for (const int64_t count : {3, 200}) {
    const Tokens tokens = Tokens::Random(kTunedScan, /*with_beta=*/true, count, random_);
    const HostTensor state = RandomTensor(DType::kFloat32, {1, 2, 64, 64}, random_);
    ForwardInputs inputs = tokens.Views();
    inputs.initial_state = state.view();
    ExpectTheSameInBuffers(R"({"delta_rule": {"normalize_qk": true}})", inputs);
  }
}

TEST_P(BuffersTest, Steps) {
  const v1::Operator delta = Op(R"({"delta_rule": {"normalize_qk": true}})");
  ASSERT_OK_AND_ASSIGN(Session session, client_->CreateSession(
                                            {LayerOf(dense_, kTuned), LayerOf(delta, kTunedScan)}));
  const Tokens sinks = Random(4, kTuned);
  for (const int64_t count : {5, 300}) {
    const Tokens softmax = Random(count, kTuned);
    const Tokens scan = Tokens::Random(kTunedScan, /*with_beta=*/true, count, random_);
    std::vector<StepInputs> steps = {InputsOf(softmax), InputsOf(scan)};
    steps[0].sink_k = sinks.k.view();
    steps[1].g = scan.g->view();
    steps[1].beta = scan.beta->view();
    steps[1].return_state = std::exchange(steps[1].return_lse, false);
    for (const int layer : {0, 1}) {
      ASSERT_OK_AND_ASSIGN(const AttentionResult want, session.Append(layer, steps[layer]));
      for (Shelf& shelf : Shelves()) {
        StepInputs held = shelf.Put(kStepFields<StepInputs>, steps[layer]);
        held.into = shelf.RoomFor(want);
        shelf.ExpectToHold(session.Replace(layer, held), want);
      }
    }
  }
}

TEST_P(BuffersTest, AResultMayOverwriteAnInput) {
  const Tokens tokens = Random(500, {DType::kBFloat16, 2, 2, 64, 64});
  ASSERT_OK_AND_ASSIGN(const AttentionResult want, client_->Forward(dense_, tokens.Views()));
  for (Shelf& shelf : Shelves()) {
    const ForwardInputs held = shelf.Put(kForwardFields, tokens.Views());
    shelf.ExpectToHold(client_->Forward(dense_, held, {.into = {.out = held.k->buffer}}), want);
  }
}

TEST_P(BuffersTest, WithNoQueriesTheGradientsInABufferBecomeZeros) {
  const Tokens tokens = Random(9);
  const HostTensor none = SliceTokens(tokens.q, 0, 0);
  const HostTensor d_out{kSmall.dtype, {1, 0, 4, 12}};
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, client_->CreateBuffer(kKiB));
  ASSERT_OK_AND_ASSIGN(const TensorView k, buffer.Put(tokens.k.view()));
  ASSERT_OK(client_->Backward(dense_, {.q = none.view(), .k = k, .v = tokens.v.view()},
                              {.d_out = d_out.view()}, {.into = {.d_k = k.buffer}}));
  EXPECT_TRUE(buffer.Get(k).value().bytes == std::string(tokens.k.bytes.size(), '\0'));
}

TEST_P(BuffersTest, BadRangesAreRefusedAndChangeNothing) {
  ASSERT_OK_AND_ASSIGN(Session session, client_->CreateSession({LayerOf(dense_, kSmall)}));
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, client_->CreateBuffer(1000));
  const Tokens tokens = Random(2);
  const auto step = [&](std::optional<BufferRange> k, Destinations into) {
    StepInputs inputs = InputsOf(tokens);
    if (k) inputs.k = {.shape = tokens.k.shape, .buffer = std::move(k)};
    inputs.into = std::move(into);
    return session.Append(0, inputs);
  };
  for (const int64_t offset : {int64_t{873}, int64_t{-1}, std::numeric_limits<int64_t>::max()}) {
    EXPECT_ERROR(step(buffer.At(offset), {}), kInvalidArgument, "k takes 128 bytes at offset");
    EXPECT_ERROR(step({}, {.out = buffer.At(offset)}), kInvalidArgument,
                 "into.out takes 384 bytes");
  }
  EXPECT_ERROR(step(BufferRange{"test.0"}, {}), kNotFound, "no buffer \"test.0\"");
  EXPECT_ERROR(step(BufferRange{"other.0"}, {}), kUnavailable, "replica \"other\"");
  EXPECT_ERROR(step(BufferRange{}, {}), kInvalidArgument, "buffer id is empty");
  EXPECT_ERROR(step({}, {.d_q = buffer.At(0)}), kInvalidArgument, "returns no d_q");
  EXPECT_ERROR(step({}, {.out = buffer.At(0), .lse = buffer.At(383)}), kInvalidArgument,
               "overlaps into.lse");
  EXPECT_EQ(UsedBytes(), 0);

  // Indices are checked wherever they come from.
  ForwardInputs packed = tokens.Views();
  packed.cu_seqlens = buffer.Tensor(DType::kInt32, {2});
  EXPECT_ERROR(client_->Forward(dense_, packed), kInvalidArgument, "cu_seqlens runs from 0 to 0");
  packed.cu_seqlens = buffer.Tensor(DType::kInt32, {251});
  EXPECT_ERROR(client_->Forward(dense_, packed), kInvalidArgument, "cu_seqlens takes 1004 bytes");
  packed.cu_seqlens = packed.cu_seqlens_k = buffer.Tensor(DType::kInt32, {4 * kMiB});
  EXPECT_ERROR(client_->Forward(dense_, packed), kResourceExhausted, "indices take 32.0 MiB");

  v1::WriteBufferRequest write;
  write.set_buffer_id(buffer.id());
  write.set_offset(999);
  write.set_data("ab");
  v1::ReadBufferRequest read;
  read.set_buffer_id(buffer.id());
  read.set_size(1001);
  v1::CreateBufferRequest create;
  create.set_location(static_cast<v1::Location>(3));
  v1::ReadBufferResponse response;
  EXPECT_ERROR(raw_->Call(wire::kWriteBuffer, write, response), kInvalidArgument, "data takes 2");
  EXPECT_ERROR(raw_->Call(wire::kReadBuffer, read, response), kInvalidArgument,
               "offsets 0 to 1000");
  EXPECT_ERROR(raw_->Call(wire::kCreateBuffer, create, response), kInvalidArgument,
               "location is 3");
  read.set_size(1000);
  ASSERT_OK(raw_->Call(wire::kReadBuffer, read, response));
  EXPECT_EQ(response.data(), std::string(1000, '\0'));
  EXPECT_OK(step(buffer.At(872), {.out = buffer.At(0), .lse = buffer.At(384)}));
}

using BufferLifeTest = ServiceFixture;

TEST_F(BufferLifeTest, ACallOutlivesTheDeletionOfItsBufferAndThenFreesIt) {
  auto owned = std::make_unique<LazyGpu>();
  LazyGpu& gpu = *owned;
  Start(std::move(owned));
  const v1::Operator op = Op(R"({"dense": {}})");
  const Tokens tokens = Random(30);
  ASSERT_OK_AND_ASSIGN(const AttentionResult want, client_->Forward(op, tokens.Views()));
  ASSERT_OK_AND_ASSIGN(Buffer buffer, client_->CreateBuffer(kMiB));
  ForwardInputs inputs = tokens.Views();
  ASSERT_OK_AND_ASSIGN(inputs.k, buffer.Put(*inputs.k));

  gpu.Hold();
  auto call = std::async(std::launch::async, [&] { return client_->Forward(op, inputs); });
  WaitUntil([&] { return gpu.counts().launches.size() == 2; });
  EXPECT_OK(buffer.Close());
  EXPECT_ERROR(client_->Forward(op, inputs), kNotFound, "no buffer");
  EXPECT_EQ(client_->GetServerInfo().value().device_buffer_bytes(), kMiB);
  gpu.Resume();
  EXPECT_TRUE(call.get().value().out == want.out);
  EXPECT_EQ(client_->GetServerInfo().value().device_buffer_bytes(), 0);
}

}  // namespace
}  // namespace attnd::test
