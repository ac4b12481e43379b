#include "client/cpp/manifest.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "client/cpp/connection.h"
#include "kernels/types/host_device.h"
#include "proto/wire/kinds.h"

namespace attnd {
namespace {

constexpr int64_t kArenaAlignment = 256;
// Beyond any memory, and far from overflow.
constexpr int64_t kLargestResult = int64_t{1} << 56;

bool IsIndex(std::string_view name) {
  return std::ranges::any_of(kTensorTable, [name](const TensorEntry& entry) {
    return IsIndices(entry.id) && name == entry.name;
  });
}

}  // namespace

Manifest::Manifest(std::string replica, const Destinations& into, v1::Destinations& into_field)
    : replica_(std::move(replica)), into_(into), into_field_(into_field) {
  for (const ResultField& field : kResultFields) {
    if (into.*field.destination) Use(*(into.*field.destination));
  }
  written_buffers_ = buffer_ids_.size();
}

void Manifest::Send(const char* name, const TensorView& tensor, v1::Tensor& field) {
  status_.Update(CheckBytes(name, tensor));
  if (tensor.buffer) Use(*tensor.buffer);
  // The server would only copy indices back out of a buffer.
  const bool moves =
      !tensor.buffer && !tensor.bytes.empty() && tensor.pieces.empty() && !IsIndex(name);
  const int64_t bytes = std::ssize(tensor.bytes);
  inputs_.push_back({tensor, field, moves ? std::optional(Reserve(bytes)) : std::nullopt});
  input_bytes_ += bytes;
}

void Manifest::ExpectOutputs(const v1::LayerSpec& layer, int64_t tokens, int64_t sequences,
                             Wanted wanted) {
  const DType dtype = wire::FromProto("", layer.dtype()).value_or(DType::kFloat32);
  const bool recurrent = wire::HasState(layer.op());
  const int64_t heads = recurrent ? layer.value_heads() : layer.query_heads();
  if (wanted.out) Expect(&AttentionResult::out, dtype, {tokens, heads, layer.value_dim()});
  if (wanted.lse && wire::HasLse(layer.op())) {
    Expect(&AttentionResult::lse, DType::kFloat32, {tokens, heads});
  }
  if (wanted.state && recurrent) {
    const int64_t columns = int64_t{layer.value_dim()} + (layer.op().has_linear() ? 1 : 0);
    Expect(&AttentionResult::state, DType::kFloat32, {sequences, heads, layer.key_dim(), columns});
  }
}

void Manifest::ExpectOutputs(const v1::Operator& op, const ForwardInputs& inputs, Wanted wanted) {
  if (!status_.ok() || !inputs.q || !inputs.v) return;
  const Shape& q = inputs.q->shape;
  const Shape& v = inputs.v->shape;
  if (q.size() != 4 || v.size() != 4) return;
  v1::LayerSpec layer;
  *layer.mutable_op() = op;
  layer.set_dtype(wire::ToProto(inputs.q->dtype));
  layer.set_query_heads(static_cast<int32_t>(q[2]));
  layer.set_key_dim(static_cast<int32_t>(q[3]));
  layer.set_value_heads(static_cast<int32_t>(v[2]));
  layer.set_value_dim(static_cast<int32_t>(v[3]));
  const bool packed = inputs.cu_seqlens && !inputs.cu_seqlens->shape.empty();
  ExpectOutputs(layer, q[0] * q[1], packed ? inputs.cu_seqlens->shape[0] - 1 : q[0], wanted);
}

void Manifest::ExpectGradients(const ForwardInputs& inputs, bool of_bias) {
  const auto gradient = [this](auto member, const std::optional<TensorView>& input) {
    if (input) Expect(member, input->dtype, input->shape);
  };
  gradient(&AttentionResult::d_q, inputs.q);
  gradient(&AttentionResult::d_k, inputs.k);
  gradient(&AttentionResult::d_v, inputs.v);
  gradient(&AttentionResult::d_gate, inputs.gate);
  gradient(&AttentionResult::d_g, inputs.g);
  gradient(&AttentionResult::d_beta, inputs.beta);
  gradient(&AttentionResult::d_initial_state, inputs.initial_state);
  if (of_bias) gradient(&AttentionResult::d_bias, inputs.bias);
}

bool Manifest::MayOverwriteInputs() const {
  for (const ResultField& field : kResultFields) {
    const std::optional<BufferRange>& range = into_.*field.destination;
    const auto shares_buffer = [&range](const Input& input) {
      return input.tensor.buffer && input.tensor.buffer->buffer_id == range->buffer_id;
    };
    if (range && std::ranges::any_of(inputs_, shares_buffer)) return true;
  }
  return false;
}

void Manifest::PutDestinations(const std::string& arena_id, uint64_t call_id) const {
  into_field_.Clear();
  into_field_.set_call_id(call_id);
  const auto put = [this](const ResultField& field, const BufferRange& range) {
    wire::MutableFieldNamed<v1::BufferRange>(into_field_, field.name) = wire::ToProto(range);
  };
  for (const ResultField& field : kResultFields) {
    if (into_.*field.destination) put(field, *(into_.*field.destination));
  }
  if (arena_id.empty()) return;
  for (const Result& result : results_) put(kResultFields[result.index], {arena_id, result.offset});
}

void Manifest::Expect(std::optional<HostTensor> AttentionResult::*member, DType dtype,
                      const Shape& shape) {
  const auto* field = std::ranges::find(kResultFields, member, &ResultField::member);
  const int64_t bytes = TensorBytes("", dtype, shape).value_or(0);
  if (bytes == 0 || bytes > kLargestResult || into_.*field->destination) return;
  results_.push_back({static_cast<size_t>(field - kResultFields.begin()), bytes, Reserve(bytes)});
}

void Manifest::Use(const BufferRange& range) {
  buffer_ids_.push_back(range.buffer_id);
  if (replica_.empty()) replica_ = ReplicaOf(range.buffer_id);
}

int64_t Manifest::Reserve(int64_t bytes) {
  return std::exchange(arena_bytes_, arena_bytes_ + RoundUp(bytes, kArenaAlignment));
}

}  // namespace attnd
