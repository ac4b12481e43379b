// A bad request gets an error that names the cause, changes nothing, and leaves the server serving.

#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "common/error_info.h"
#include "google/protobuf/empty.pb.h"
#include "google/protobuf/unknown_field_set.h"
#include "gtest/gtest.h"
#include "proto/wire/codec.h"
#include "proto/wire/status.h"
#include "proto/wire/tensor.h"
#include "proto/wire/transport.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

using google::protobuf::Message;

constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

// How to spoil a good request, and what the server must then say.
template <typename Request>
struct Fault {
  std::string cause;
  std::function<void(Request&)> spoil;
  Code code = Code::kInvalidArgument;
};

void AddUnknownField(Message& message, int number, const std::string& bytes = "") {
  message.GetReflection()->MutableUnknownFields(&message)->AddLengthDelimited(number, bytes);
}

class MalformedTest : public DeviceFixture {
 protected:
  void SetUp() override {
    DeviceFixture::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    const v1::LayerSpec frames =
        LayerOf(Op(R"({"hierarchical": {"keep_ratio": 1, "frame_tokens": 64}})"), kSmall);
    for (const Geometry& last : {kSmall, kTuned}) {
      ASSERT_OK_AND_ASSIGN(Session session,
                           client_->CreateSession({LayerOf(op_, kSmall), frames, LayerOf(op_, last),
                                                   LayerOf(delta_, kSmallScan)}));
      for (int step = 0; step < 2; ++step) {
        v1::StepRequest store = DeltaStep(session.id(), 5 * step, 5);
        store.mutable_entries(0)->set_serial(2);
        v1::StepResponse response;
        ASSERT_OK(raw_->Call(wire::kStep, store, response));
      }
      ASSERT_OK(session.Append(0, InputsOf(Random(200))));
      ASSERT_OK(session.Append(0, InputsOf(Random(4))));
      ids_.push_back(session.Release());
    }
    before_ = State();
  }

  v1::StepRequest DeltaStep(const std::string& id, int64_t position, int64_t tokens) {
    v1::StepRequest step =
        StepOf(id, position, Tokens::Random(kSmallScan, /*with_beta=*/true, tokens, random_));
    step.set_layer(3);
    step.set_return_state(true);
    return step;
  }

  // All that can be seen of the sessions, their keys, values and states included.
  std::string State() {
    v1::GetServerInfoResponse info = client_->GetServerInfo().value();
    info.clear_load();  // It counts time and refusals.
    std::string state = info.SerializeAsString();
    for (const std::string& id : ids_) {
      state += client_->GetSession(id).value().SerializeAsString();
      v1::StepRequest attend = StepOf(id, 0, probe_);
      attend.clear_k();
      attend.clear_v();
      v1::StepResponse response;
      EXPECT_OK(raw_->Call(wire::kStep, attend, response));
      state += response.outputs().out().data();
      EXPECT_OK(raw_->Call(wire::kStep, DeltaStep(id, 10, 0), response));
      state += response.outputs().state().data();
    }
    return state;
  }

  void ExpectRefused(const absl::Status& status, Code code, const std::string& cause) {
    EXPECT_TRUE(Has(status, code, cause));
    EXPECT_TRUE(State() == before_) << "The state changed after: " << cause;
    EXPECT_EQ(Health(*raw_), "SERVING");
  }

  template <typename Request>
  void ExpectRefused(const char* method, const Request& good,
                     const std::vector<Fault<Request>>& faults) {
    google::protobuf::Empty response;
    for (const Fault<Request>& fault : faults) {
      Request request = good;
      fault.spoil(request);
      ExpectRefused(raw_->Call(method, request, response), fault.code, fault.cause);
    }
    EXPECT_OK(raw_->Call(method, good, response));
  }

  std::vector<Fault<v1::StepRequest>> StepFaults();

  const v1::Operator op_ = Op(R"({"dense": {"causal": true, "window": 64, "sink_tokens": 4}})");
  const v1::Operator delta_ = Op(R"({"delta_rule": {"normalize_qk": true}})");
  const Tokens probe_ = Random(1);
  std::vector<std::string> ids_;
  std::string before_;
};

ATTND_ON_EVERY_DEVICE(MalformedTest);

std::vector<Fault<v1::StepRequest>> MalformedTest::StepFaults() {
  using R = v1::StepRequest;
  const auto entry = [](R& r) { return r.mutable_entries(0); };
  const auto share = [](R& r, const std::string& id, int64_t position) {
    r.mutable_entries(0)->set_tokens(3);
    v1::StepEntry& other = *r.add_entries();
    other.set_session_id(id);
    other.set_position(position);
    other.set_tokens(1);
  };
  const auto attend_only = [](R& r) {
    r.clear_k();
    r.clear_v();
  };
  const std::string first = ids_[0];
  const std::string second = ids_[1];
  const R one = StepOf(first, 0, Random(1));
  const R many = StepOf(first, 204, Random(80));
  const R too_big = StepOf(first, 204, Random(53'000));
  return {
      {"no entries", [](R& r) { r.clear_entries(); }},
      {"id is empty", [=](R& r) { entry(r)->clear_session_id(); }},
      {"no session \"test.0\"", [=](R& r) { entry(r)->set_session_id("test.0"); }, Code::kNotFound},
      {"no session \"xxx", [=](R& r) { entry(r)->set_session_id(std::string(100'000, 'x')); },
       Code::kNotFound},
      {"replica \"other\"", [=](R& r) { entry(r)->set_session_id("other.0"); }, Code::kUnavailable},
      {"named twice", [=](R& r) { share(r, first, 204); }},
      {"layer is 4", [](R& r) { r.set_layer(4); }},
      {"layer is -1", [](R& r) { r.set_layer(-1); }},
      {"Layer 2 differs",
       [=](R& r) {
         share(r, second, 0);
         r.set_layer(2);
       }},
      {"neither 204, which appends, nor 200", [=](R& r) { entry(r)->set_position(kHuge); },
       Code::kFailedPrecondition},
      {second + ", layer 0: position 7", [=](R& r) { share(r, second, 7); },
       Code::kFailedPrecondition},
      {"late duplicate", [=](R& r) { entry(r)->set_serial(1); }, Code::kFailedPrecondition},
      {"entries[0].tokens is -1", [=](R& r) { entry(r)->set_tokens(-1); }},
      {"add up to 3", [=](R& r) { entry(r)->set_tokens(3); }},
      {"entries[0].tokens is missing",
       [=](R& r) {
         share(r, second, 204);
         entry(r)->clear_tokens();
       }},
      {"k came without v", [](R& r) { r.clear_v(); }},
      {"no q, k or v",
       [=](R& r) {
         attend_only(r);
         r.clear_q();
       }},
      {"has no lse",
       [](R& r) {
         r.clear_q();
         r.set_return_lse(true);
       }},
      {"q has shape [1, 4, 4]", [](R& r) { r.mutable_q()->mutable_shape()->RemoveLast(); }},
      {"k is float32 [1, 2, 4, 8]",
       [](R& r) { r.mutable_k()->mutable_shape()->SwapElements(1, 2); }},
      {"k is float32 [1, 1, 2, 8]", [=](R& r) { *r.mutable_k() = one.k(); }},
      {"v is int32", [](R& r) { r.mutable_v()->set_dtype(v1::DATA_TYPE_INT32); }},
      {"v is float32 [1, 4, 2, 12], which takes 384 bytes, but 383 came",
       [](R& r) { r.mutable_v()->mutable_data()->pop_back(); }},
      {"q has shape [1, -4, 4, 8]", [](R& r) { r.mutable_q()->set_shape(1, -4); }},
      {"overflows", [](R& r) { r.mutable_q()->set_shape(1, kHuge); }},
      {"whole frames of 64",
       [=](R& r) {
         r.set_layer(1);
         entry(r)->set_position(0);
       }},
      {"cannot change the kind",
       [](R& r) { *r.mutable_op() = Op(R"({"hierarchical": {"keep_ratio": 1}})"); }},
      {"must repeat the layer's, 64 and 4", [](R& r) { r.mutable_op()->mutable_dense(); }},
      {"scale is nan",
       [op = op_](R& r) {
         *r.mutable_op() = op;
         r.mutable_op()->set_scale(NAN);
       }},
      {"sink_k is float32 [1, 1, 2, 8]", [=](R& r) { *r.mutable_sink_k() = one.k(); }},
      {"g is for recurrent operators, not dense", [](R& r) { *r.mutable_g() = r.k(); }},
      {"dense has no state", [](R& r) { r.set_return_state(true); }},
      {"no sink_tokens",
       [](R& r) {
         *r.mutable_sink_k() = r.k();
         r.set_layer(1);
       }},
      {"sink_k came without k",
       [=](R& r) {
         *r.mutable_sink_k() = r.k();
         attend_only(r);
       }},
      {"hold only 1 tokens",
       [=](R& r) {
         const v1::Tensor sinks = r.k();
         r = one;
         r.set_layer(2);
         *r.mutable_sink_k() = sinks;
       },
       Code::kFailedPrecondition},
      {"have left the window",
       [=](R& r) {
         r = many;
         attend_only(r);
       },
       Code::kFailedPrecondition},
      {"--max-call-bytes", [=](R& r) { r = too_big; }, Code::kResourceExhausted},
      {"field number 99", [](R& r) { AddUnknownField(r, 99); }},
      {"The bytes are not", [](R& r) { AddUnknownField(r, R::kQFieldNumber, "\xFF"); }},
  };
}

TEST_P(MalformedTest, Steps) {
  ExpectRefused(wire::kStep, StepOf(ids_[0], 204, Random(4)), StepFaults());
}

TEST_P(MalformedTest, RecurrentSteps) {
  using R = v1::StepRequest;
  const auto entry = [](R& r) { return r.mutable_entries(0); };
  const v1::Tensor state =
      wire::ToProto(RandomTensor(DType::kFloat32, {1, 3, 7, 5}, random_).view());
  const R empty = DeltaStep(ids_[0], 0, 0);
  ExpectRefused(
      wire::kStep, DeltaStep(ids_[0], 10, 4),
      {{"neither 10, which appends, nor 5", [=](R& r) { entry(r)->set_position(0); },
        Code::kFailedPrecondition},
       {"late duplicate", [=](R& r) { entry(r)->set_serial(1); }, Code::kFailedPrecondition},
       {ids_[1] + ", layer 3: position 7",
        [&](R& r) {
          entry(r)->set_tokens(2);
          *r.add_entries() = r.entries(0);
          r.mutable_entries(1)->set_session_id(ids_[1]);
          r.mutable_entries(1)->set_position(7);
        },
        Code::kFailedPrecondition},
       {"cannot attend only",
        [](R& r) {
          r.clear_k();
          r.clear_v();
        }},
       {"delta_rule has no lse", [](R& r) { r.set_return_lse(true); }},
       {"no sink_tokens", [](R& r) { *r.mutable_sink_k() = r.k(); }},
       {"k is float32 [1, 4, 1, 7]", [](R& r) { *r.mutable_k() = r.q(); }},
       {"beta is missing", [](R& r) { r.clear_beta(); }},
       {"g is float32 [1, 4, 3, 5]", [](R& r) { *r.mutable_g() = r.v(); }},
       {"which takes 48 bytes, but 47 came",
        [](R& r) { r.mutable_beta()->mutable_data()->pop_back(); }},
       {"initial_state is float32 [1, 4, 3, 5]", [](R& r) { *r.mutable_initial_state() = r.v(); }},
       {"4 tokens at position 10", [=](R& r) { *r.mutable_initial_state() = state; }},
       {"0 tokens at position 0",
        [=](R& r) {
          r = empty;
          *r.mutable_initial_state() = state;
        }},
       {"cannot change the kind", [](R& r) { r.mutable_op()->mutable_gated_linear(); }},
       {"what its state means", [](R& r) { r.mutable_op()->mutable_delta_rule(); }}});
}

TEST_P(MalformedTest, BackwardCalls) {
  using R = v1::BackwardRequest;
  const v1::StepRequest tensors = DeltaStep("", 0, 3);
  R good;
  *good.mutable_op() = delta_;
  v1::Inputs& inputs = *good.mutable_inputs();
  *inputs.mutable_q() = *inputs.mutable_k() = tensors.k();
  *inputs.mutable_v() = *good.mutable_d_out() = tensors.v();
  *inputs.mutable_beta() = tensors.beta();
  const auto dense = [](R& r) {
    r.mutable_op()->mutable_dense();
    r.mutable_inputs()->clear_beta();
  };
  ExpectRefused(
      wire::kBackward, good,
      {{"op has no kind", [](R& r) { r.clear_op(); }},
       {"v is missing", [](R& r) { r.mutable_inputs()->clear_v(); }},
       {"d_out is missing", [](R& r) { r.clear_d_out(); }},
       {"d_out has no dtype", [](R& r) { r.mutable_d_out()->clear_dtype(); }},
       {"d_out is float32 [1, 3, 3, 7], but must be float32 [1, 3, 3, 5]",
        [](R& r) { *r.mutable_d_out() = r.inputs().k(); }},
       {"takes 180 bytes, but 0 came", [](R& r) { r.mutable_d_out()->clear_data(); }},
       {"d_state is float32 [1, 3, 3, 5]", [](R& r) { *r.mutable_d_state() = r.d_out(); }},
       {"d_lse came, but delta_rule has no lse",
        [](R& r) { *r.mutable_d_lse() = r.inputs().beta(); }},
       {"d_state came, but dense has no state",
        [=](R& r) {
          dense(r);
          *r.mutable_d_state() = r.d_out();
        }},
       {"lse is float32 [1, 3, 3, 5]",
        [=](R& r) {
          dense(r);
          *r.mutable_lse() = *r.mutable_out() = r.d_out();
        }},
       {"field number 99", [](R& r) { AddUnknownField(r, 99); }}});
}

TEST_P(MalformedTest, StepsOnAStreamAreRefusedInBand) {
  MessageStream stream(*raw_, wire::kStreamSteps);
  v1::StreamStepsRequest good;
  *good.mutable_step() = StepOf(ids_[0], 204, Random(4));
  v1::StreamStepsResponse response;
  for (const Fault<v1::StepRequest>& fault : StepFaults()) {
    v1::StreamStepsRequest request = good;
    fault.spoil(*request.mutable_step());
    ASSERT_OK(Exchange(stream, request, response));
    ExpectRefused(wire::FromRefusal(response.refusal()), fault.code, fault.cause);
    EXPECT_FALSE(response.refusal().reason().empty());
  }
  ASSERT_OK(Exchange(stream, good, response));
  EXPECT_TRUE(response.step().outputs().has_out());
}

TEST_P(MalformedTest, StatelessCalls) {
  using R = v1::ForwardRequest;
  const v1::StepRequest tensors = StepOf("", 0, Random(3));
  R good;
  *good.mutable_op() = op_;
  *good.mutable_inputs()->mutable_q() = tensors.q();
  *good.mutable_inputs()->mutable_k() = tensors.k();
  *good.mutable_inputs()->mutable_v() = tensors.v();
  const auto q = [](R& r) { return r.mutable_inputs()->mutable_q(); };
  const auto k = [](R& r) { return r.mutable_inputs()->mutable_k(); };
  ExpectRefused(
      wire::kForward, good,
      {{"op has no kind", [](R& r) { r.clear_op(); }},
       {"op has field number 77",
        [](R& r) {
          r.clear_op();
          AddUnknownField(*r.mutable_op(), 77);
        }},
       {"dense has field number 50",
        [](R& r) { AddUnknownField(*r.mutable_op()->mutable_dense(), 50); }},
       {"keep_ratio is missing", [](R& r) { r.mutable_op()->mutable_hierarchical(); }},
       {"dense.window is -1", [](R& r) { r.mutable_op()->mutable_dense()->set_window(-1); }},
       {"block_map is missing", [](R& r) { r.mutable_op()->mutable_block_sparse(); }},
       {"moba.chunk_tokens is 0", [](R& r) { r.mutable_op()->mutable_moba(); }},
       {"linear has field number 1",
        [](R& r) { AddUnknownField(*r.mutable_op()->mutable_linear(), 1); }},
       {"dense has no state", [](R& r) { r.set_return_state(true); }},
       {"video_sparse has no lse",
        [](R& r) {
          r.mutable_op()->mutable_video_sparse()->set_top_k(1);
          r.set_return_lse(true);
        }},
       {"q is missing", [](R& r) { r.clear_inputs(); }},
       {"q has no dtype", [=](R& r) { q(r)->clear_dtype(); }},
       {"k has the unknown dtype 42",
        [=](R& r) { k(r)->set_dtype(static_cast<v1::DataType>(42)); }},
       {"takes 384 bytes, but 0 came", [=](R& r) { q(r)->clear_data(); }},
       {"q has shape [-1, 3, 4, 8]", [=](R& r) { q(r)->set_shape(0, -1); }},
       {"overflows", [=](R& r) { q(r)->set_shape(0, kHuge); }},
       {"q has 0 heads",
        [=](R& r) {
          q(r)->set_shape(2, 0);
          q(r)->clear_data();
        }},
       {"100000 dimensions",
        [=](R& r) {
          while (q(r)->shape_size() < 100'000) q(r)->add_shape(1);
        }},
       {"head-major", [=](R& r) { q(r)->mutable_shape()->SwapElements(1, 2); }},
       {"cu_seqlens is float32",
        [](R& r) { *r.mutable_inputs()->mutable_cu_seqlens() = r.inputs().q(); }},
       {"not an attnd.v1.ForwardRequest", [](R& r) { AddUnknownField(r, 1, "\xFF"); }}});
}

TEST_P(MalformedTest, NewSessions) {
  using R = v1::CreateSessionRequest;
  R good;
  *good.add_layers() = *good.add_layers() = LayerOf(op_, kSmall);
  const auto last = [](R& r) { return r.mutable_layers(1); };
  ExpectRefused(wire::kCreateSession, good,
                {{"layers, not 0", [](R& r) { r.clear_layers(); }},
                 {"layers, not 1025",
                  [](R& r) {
                    while (r.layers_size() <= kMaxLayers) *r.add_layers() = r.layers(0);
                  }},
                 {"Layer 1: op has no kind", [=](R& r) { last(r)->clear_op(); }},
                 {"not block_sparse", [=](R& r) { last(r)->mutable_op()->mutable_block_sparse(); }},
                 {"Layer 1: the spec has no dtype", [=](R& r) { last(r)->clear_dtype(); }},
                 {"dtype is bool", [=](R& r) { last(r)->set_dtype(v1::DATA_TYPE_BOOL); }},
                 {"query_heads is 0", [=](R& r) { last(r)->clear_query_heads(); }},
                 {"does not divide", [=](R& r) { last(r)->set_kv_heads(3); }},
                 {"value_dim is 1025", [=](R& r) { last(r)->set_value_dim(1025); }},
                 {"value_heads is for recurrent", [=](R& r) { last(r)->set_value_heads(4); }},
                 {"each must divide value_heads, 6",
                  [=](R& r) {
                    last(r)->mutable_op()->mutable_linear();
                    last(r)->set_value_heads(6);
                  }},
                 {"key_dim is 257",
                  [=](R& r) {
                    last(r)->mutable_op()->mutable_linear();
                    last(r)->set_key_dim(257);
                  }},
                 {"must be positive", [](R& r) { r.mutable_ttl(); }},
                 {"must be positive", [](R& r) { r.mutable_ttl()->set_seconds(-kHuge); }},
                 {"must be at most", [](R& r) { r.mutable_ttl()->set_seconds(kHuge); }}});
}

TEST_P(MalformedTest, TooManyFields) {
  constexpr int kMost = wire::kMaxFields;
  const std::string too_many = "over 500000 fields";
  using R = v1::StepRequest;
  const auto fill = [](google::protobuf::UnknownFieldSet& fields) {
    for (int i = 0; i < kMost; ++i) fields.AddVarint(15, 0);
  };
  const auto unknown = [](Message& m) { return m.GetReflection()->MutableUnknownFields(&m); };
  ExpectRefused(wire::kStep, StepOf(ids_[0], 204, Random(4000)),
                {{too_many,
                  [](R& r) {
                    while (r.entries_size() < kMost) r.add_entries();
                  }},
                 {too_many,
                  [](R& r) {
                    while (r.q().shape_size() < kMost) r.mutable_q()->add_shape(1);
                  }},
                 {too_many, [=](R& r) { fill(*unknown(*r.mutable_op()->mutable_dense())); }},
                 {"not an attnd.v1.StepRequest", [=](R& r) { fill(*unknown(r)->AddGroup(15)); }}});
  before_ = State();

  v1::DeleteSessionRequest remove;
  v1::DeleteSessionResponse response;
  while (remove.session_ids_size() < kMost) remove.add_session_ids();
  ExpectRefused(raw_->Call(wire::kDeleteSession, remove, response), Code::kInvalidArgument,
                "id is empty");
  remove.add_session_ids();
  ExpectRefused(raw_->Call(wire::kDeleteSession, remove, response), Code::kInvalidArgument,
                too_many);
}

TEST_P(MalformedTest, OtherSessionCalls) {
  v1::ListSessionsRequest list;
  ExpectRefused(wire::kListSessions, list,
                {{"page_size is -1", [](auto& r) { r.set_page_size(-1); }}});

  v1::GetSessionRequest get;
  get.set_session_id(ids_[0]);
  ExpectRefused(wire::kGetSession, get, {{"id is empty", [](auto& r) { r.Clear(); }}});

  v1::GetSessionResponse response;
  const absl::Status misrouted = raw_->Call(wire::kGetSession, get, response, {.replica = "other"});
  ExpectRefused(misrouted, Code::kUnavailable, "replica \"other\"");
  EXPECT_EQ(GetErrorInfo(misrouted).reason, "WRONG_REPLICA");
  ExpectRefused(raw_->Call("/attnd.v1.AttentionService/Nothing", get, response),
                Code::kUnimplemented, "");

  v1::DeleteSessionRequest remove;
  remove.add_session_ids(ids_[0]);
  ExpectRefused(wire::kDeleteSession, remove,
                {{"no session", [](auto& r) { r.add_session_ids("test.0"); }, Code::kNotFound},
                 {"named twice", [&](auto& r) { r.add_session_ids(ids_[0]); }}});
}

TEST_P(MalformedTest, EveryMethodRefusesAFieldThatItDoesNotKnow) {
  google::protobuf::Empty newer;
  AddUnknownField(newer, 99);
  const google::protobuf::ServiceDescriptor& service =
      *v1::StepRequest::descriptor()->file()->service(0);
  for (int i = 0; i < service.method_count(); ++i) {
    const std::string path = absl::StrCat("/", service.full_name(), "/", service.method(i)->name());
    if (path == wire::kStreamSteps) continue;  // It refuses in-band.
    google::protobuf::Empty response;
    ExpectRefused(raw_->Call(path.c_str(), newer, response), Code::kInvalidArgument,
                  "The request has field number 99");
  }
}

}  // namespace
}  // namespace attnd::test
