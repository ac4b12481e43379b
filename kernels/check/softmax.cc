// The checks of a softmax operator's tensors.

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/check.h"
#include "kernels/check/families.h"
#include "kernels/check/refuse.h"
#include "kernels/check/tensor.h"
#include "kernels/plan/softmax/int8.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

absl::StatusOr<Geometry> GeometryOf(const TensorView& q, const TensorView& k, const TensorView& v) {
  if (!std::equal(k.shape.begin(), k.shape.begin() + kDimAxis, v.shape.begin())) {
    return Refuse("v has shape ", ShapeString(v.shape),
                  ", but must have the batch, tokens and heads of k, ", ShapeString(k.shape), ".");
  }
  if (q.shape[kHeadAxis] % k.shape[kHeadAxis] != 0) {
    return Refuse("k has ", k.shape[kHeadAxis], " heads, which does not divide q's ",
                  q.shape[kHeadAxis], ".", kLayoutHint);
  }
  return Geometry{.dtype = q.dtype,
                  .query_heads = static_cast<int32_t>(q.shape[kHeadAxis]),
                  .kv_heads = static_cast<int32_t>(k.shape[kHeadAxis]),
                  .key_dim = static_cast<int32_t>(q.shape[kDimAxis]),
                  .value_dim = static_cast<int32_t>(v.shape[kDimAxis])};
}

absl::StatusOr<std::vector<int32_t>> ReadKeyLengths(const ForwardInputs& inputs) {
  const Shape& q = inputs.q->shape;
  const Shape& k = inputs.k->shape;
  if (!inputs.cu_seqlens) {
    if (inputs.cu_seqlens_k) return Refuse("cu_seqlens_k came without cu_seqlens.");
    return std::vector<int32_t>(k[kBatchAxis], static_cast<int32_t>(k[kTokenAxis]));
  }
  if (!inputs.cu_seqlens_k && k[kTokenAxis] != q[kTokenAxis]) {
    return Refuse("k has ", k[kTokenAxis], " tokens and q has ", q[kTokenAxis],
                  ", so cu_seqlens cannot cut both. Send cu_seqlens_k too.");
  }
  return ReadLengths("cu_seqlens_k", inputs.cu_seqlens_k.value_or(*inputs.cu_seqlens), "k",
                     *inputs.k);
}

absl::StatusOr<std::vector<SequenceLengths>> ReadSequences(const ForwardInputs& inputs) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<int32_t> queries, ReadQueryLengths(inputs));
  ATTND_ASSIGN_OR_RETURN(const std::vector<int32_t> keys, ReadKeyLengths(inputs));
  if (keys.size() != queries.size()) {
    return Refuse("cu_seqlens_k has ", keys.size(), " sequences, but cu_seqlens has ",
                  queries.size(), ".");
  }
  std::vector<SequenceLengths> sequences(queries.size());
  for (size_t n = 0; n < sequences.size(); ++n) sequences[n] = {queries[n], keys[n]};
  return sequences;
}

absl::Status ReadKeyRanges(const ForwardInputs& inputs, ForwardCall& call) {
  const TensorView& ranges = *inputs.key_ranges;
  if (inputs.cu_seqlens) return Refuse("key_ranges cannot be combined with cu_seqlens.");
  ATTND_RETURN_IF_ERROR(CheckBytes("key_ranges", ranges));
  const int64_t batch = inputs.q->shape[kBatchAxis];
  const int64_t queries = inputs.q->shape[kTokenAxis];
  if (ranges.dtype != DType::kInt32 || (ranges.shape != Shape{batch, queries, 1, 2} &&
                                        ranges.shape != Shape{batch, queries, 2, 2})) {
    return Refuse("key_ranges is ", Describe(ranges), ", but must be int32 [", batch, ", ", queries,
                  ", 1 or 2, 2].");
  }
  call.ranges_per_query = static_cast<int32_t>(ranges.shape[2]);
  call.key_ranges = CopyElements<KeyRange>(ranges);
  // A span may reach past the keys, or be empty: it names the keys that lie in it, if any.
  const auto keys = static_cast<int32_t>(inputs.k->shape[kTokenAxis]);
  for (KeyRange& range : call.key_ranges) {
    range.start = std::clamp(range.start, 0, keys);
    range.end = std::clamp(range.end, range.start, keys);
  }
  return absl::OkStatus();
}

// How many tokens, at least `least`, are at the front of each block of `tokens`. Empty if absent.
absl::StatusOr<std::vector<int32_t>> ReadBlockSizes(const char* name,
                                                    const std::optional<TensorView>& tensor,
                                                    int64_t tokens, int32_t block_size,
                                                    int32_t least) {
  if (!tensor) return std::vector<int32_t>();
  const int64_t blocks = CeilDiv(tokens, block_size);
  ATTND_RETURN_IF_ERROR(CheckType(name, tensor, {DType::kInt32, {blocks}}, "one for each block"));
  std::vector<int32_t> sizes = CopyElements<int32_t>(*tensor);
  for (int64_t block = 0; block < blocks; ++block) {
    if (sizes[block] < least || sizes[block] > block_size) {
      return Refuse(name, "[", block, "] is ", sizes[block], ", but must be from ", least,
                    " to block_size, ", block_size, ".");
    }
    // The last block may be cut short, and then holds no more than the tokens that there are.
    sizes[block] =
        static_cast<int32_t>(std::min<int64_t>(sizes[block], tokens - block * block_size));
  }
  return sizes;
}

absl::Status ReadBlockMap(const ForwardInputs& inputs, int32_t block_size, ForwardCall& call) {
  if (inputs.cu_seqlens) return Refuse("block_sparse cannot be combined with cu_seqlens.");
  if (!inputs.block_map) return Refuse("block_map is missing, and block_sparse needs it.");
  const TensorView& map = *inputs.block_map;
  ATTND_RETURN_IF_ERROR(CheckBytes("block_map", map));
  const Shape& q = inputs.q->shape;
  const int64_t key_blocks = CeilDiv(inputs.k->shape[kTokenAxis], block_size);
  const Shape whole = {q[kBatchAxis], q[kHeadAxis], CeilDiv(q[kTokenAxis], block_size), key_blocks};
  const Shape shared(whole.begin() + 1, whole.end());
  const Shape broadcast = {1, shared[0], shared[1], shared[2]};
  call.block_map_is_shared = map.shape == shared || map.shape == broadcast;
  if (map.dtype != DType::kBool || (map.shape != whole && !call.block_map_is_shared)) {
    return Refuse("block_map is ", Describe(map), ", but with blocks of ", block_size,
                  " must be bool ", ShapeString(whole), " or ", ShapeString(shared), ".");
  }
  ATTND_ASSIGN_OR_RETURN(call.block_sizes,
                         ReadBlockSizes("block_sizes", inputs.block_sizes,
                                        inputs.k->shape[kTokenAxis], block_size, 0));
  return absl::OkStatus();
}

absl::Status ReadVideoBlocks(const ForwardInputs& inputs, int32_t block_size, ForwardCall& call) {
  if (inputs.cu_seqlens && (inputs.block_sizes || inputs.query_block_sizes)) {
    return Refuse(inputs.block_sizes ? "block_sizes" : "query_block_sizes",
                  " cannot be combined with cu_seqlens.");
  }
  // An empty block would have no mean.
  ATTND_ASSIGN_OR_RETURN(call.block_sizes,
                         ReadBlockSizes("block_sizes", inputs.block_sizes,
                                        inputs.k->shape[kTokenAxis], block_size, 1));
  ATTND_ASSIGN_OR_RETURN(call.query_block_sizes,
                         ReadBlockSizes("query_block_sizes", inputs.query_block_sizes,
                                        inputs.q->shape[kTokenAxis], block_size, 1));
  call.has_gate = inputs.gate.has_value();
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckGeometry(const Geometry& geometry) {
  ATTND_RETURN_IF_ERROR(CheckFloat(geometry.dtype));
  ATTND_RETURN_IF_ERROR(CheckExtent("query_heads", geometry.query_heads, kMaxHeads));
  ATTND_RETURN_IF_ERROR(CheckExtent("kv_heads", geometry.kv_heads, kMaxHeads));
  ATTND_RETURN_IF_ERROR(CheckExtent("key_dim", geometry.key_dim, kMaxDim));
  ATTND_RETURN_IF_ERROR(CheckExtent("value_dim", geometry.value_dim, kMaxDim));
  if (geometry.query_heads % geometry.kv_heads != 0) {
    return Refuse("kv_heads is ", geometry.kv_heads, ", which does not divide query_heads, ",
                  geometry.query_heads, ".");
  }
  if (geometry.is_latent() && geometry.value_dim > geometry.key_dim) {
    return Refuse("value_dim is ", geometry.value_dim,
                  ", but a latent layer's values are part of its keys, whose key_dim is ",
                  geometry.key_dim, ".");
  }
  if (geometry.is_int8() && geometry.larger_dim() > softmax::int8::kMaxDim) {
    return Refuse("cache_dtype int8 takes dims up to ", softmax::int8::kMaxDim, ", not ",
                  geometry.larger_dim(), ".");
  }
  return absl::OkStatus();
}

OutputTypes OutputsOf(const Operator& op, const Geometry& geometry, int64_t batch,
                      int64_t queries) {
  OutputTypes outputs{
      .out = {geometry.dtype, {batch, queries, geometry.query_heads, geometry.value_dim}}};
  if (HasLse(op)) outputs.lse = {DType::kFloat32, {batch, queries, geometry.query_heads}};
  return outputs;
}

absl::StatusOr<CheckedCall> CheckSoftmax(const Operator& op, const ForwardInputs& inputs) {
  ATTND_RETURN_IF_ERROR(CheckQkv(inputs, kMaxDim));
  ForwardCall call{.op = op};
  ATTND_ASSIGN_OR_RETURN(call.geometry, GeometryOf(*inputs.q, *inputs.k, *inputs.v));
  ATTND_ASSIGN_OR_RETURN(call.sequences, ReadSequences(inputs));
  SequenceLengths most;
  for (const auto [queries, keys] : call.sequences) {
    ATTND_RETURN_IF_ERROR(CheckSequence(op, call.geometry.query_heads, queries, keys));
    most = {std::max(most.queries, queries), std::max(most.keys, keys)};
  }
  ATTND_ASSIGN_OR_RETURN(call.modifiers, ReadModifiers(op, inputs, std::ssize(call.sequences),
                                                       call.geometry.query_heads));
  if (!call.sequences.empty()) ATTND_RETURN_IF_ERROR(CheckBiasCovers(call.modifiers.bias, most));

  if (inputs.key_ranges) ATTND_RETURN_IF_ERROR(ReadKeyRanges(inputs, call));
  if (const auto* sparse = std::get_if<BlockSparse>(&op.kind)) {
    ATTND_RETURN_IF_ERROR(ReadBlockMap(inputs, sparse->block_size, call));
  }
  if (const auto* video = std::get_if<VideoSparse>(&op.kind)) {
    ATTND_RETURN_IF_ERROR(ReadVideoBlocks(inputs, video->block_size, call));
  }
  const Shape& q = inputs.q->shape;
  const OutputTypes outputs = OutputsOf(op, call.geometry, q[kBatchAxis], q[kTokenAxis]);
  ATTND_RETURN_IF_ERROR(CheckType("gate", inputs.gate, outputs.out, "that of out"));
  return CheckedCall{std::move(call), outputs};
}

}  // namespace attnd
