#include "kernels/check.h"

#include <algorithm>
#include <vector>

#include "kernels/refuse.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

constexpr const char* kLayoutHint =
    " Tensors are [batch, tokens, heads, dim]; is this one head-major?";

// The axes of q, k and v.
enum Axis : uint8_t { kBatch, kTokens, kHeads, kDim };

std::string Describe(const TensorView& tensor) {
  return absl::StrCat(DTypeName(tensor.dtype), " ", ShapeString(tensor.shape));
}

absl::Status CheckPerToken(const char* name, const std::optional<TensorView>& tensor) {
  if (!tensor) return Refuse(name, " is missing. Attention needs q, k and v.");
  ATTND_RETURN_IF_ERROR(CheckBytes(name, *tensor));
  const Shape& shape = tensor->shape;
  if (!IsFloat(tensor->dtype) || shape.size() != 4) {
    return Refuse(name, " is ", Describe(*tensor),
                  ", but must be float32, float16 or bfloat16 [batch, tokens, heads, dim].");
  }
  if (shape[kHeads] < 1 || shape[kHeads] > kMaxHeads) {
    return Refuse(name, " has ", shape[kHeads], " heads, but must have 1 to ", kMaxHeads, ".",
                  kLayoutHint);
  }
  if (shape[kDim] < 1 || shape[kDim] > kMaxDim) {
    return Refuse(name, " has dim ", shape[kDim], ", but must have 1 to ", kMaxDim, ".");
  }
  if (shape[kBatch] > kMaxSequences) {
    return Refuse(name, " has a batch of ", shape[kBatch], ", over the limit of ", kMaxSequences,
                  ".");
  }
  if (shape[kTokens] > kMaxTokens / std::max<int64_t>(shape[kBatch], 1)) {
    return Refuse(name, " is ", Describe(*tensor), ", over the limit of ", kMaxTokens, " tokens.");
  }
  return absl::OkStatus();
}

absl::StatusOr<Geometry> GeometryOf(const TensorView& q, const TensorView& k, const TensorView& v) {
  if (k.dtype != q.dtype || v.dtype != q.dtype) {
    return Refuse("q, k and v must have one type, but q is ", DTypeName(q.dtype), ", k is ",
                  DTypeName(k.dtype), " and v is ", DTypeName(v.dtype), ".");
  }
  if (k.shape[kBatch] != q.shape[kBatch] || k.shape[kDim] != q.shape[kDim]) {
    return Refuse("k has shape ", ShapeString(k.shape), ", but must have the batch and dim of q, ",
                  ShapeString(q.shape), ".");
  }
  if (!std::equal(k.shape.begin(), k.shape.begin() + kDim, v.shape.begin())) {
    return Refuse("v has shape ", ShapeString(v.shape),
                  ", but must have the batch, tokens and heads of k, ", ShapeString(k.shape), ".");
  }
  if (q.shape[kHeads] % k.shape[kHeads] != 0) {
    return Refuse("k has ", k.shape[kHeads], " heads, which does not divide q's ", q.shape[kHeads],
                  ".", kLayoutHint);
  }
  return Geometry{.dtype = q.dtype,
                  .query_heads = static_cast<int32_t>(q.shape[kHeads]),
                  .kv_heads = static_cast<int32_t>(k.shape[kHeads]),
                  .key_dim = static_cast<int32_t>(q.shape[kDim]),
                  .value_dim = static_cast<int32_t>(v.shape[kDim])};
}

template <typename Element>
std::vector<Element> CopyElements(const TensorView& tensor) {
  std::vector<Element> elements(tensor.bytes.size() / sizeof(Element));
  std::copy(tensor.bytes.begin(), tensor.bytes.end(),
            reinterpret_cast<std::byte*>(elements.data()));
  return elements;
}

// Reads the offsets that cut the tensor called `packed`, of this many tokens, into sequences.
absl::StatusOr<std::vector<int32_t>> ReadOffsets(const char* name, const TensorView& tensor,
                                                 const char* packed, int64_t tokens) {
  ATTND_RETURN_IF_ERROR(CheckBytes(name, tensor));
  if (tensor.dtype != DType::kInt32 || tensor.shape.size() != 1 || tensor.shape[0] < 1 ||
      tensor.shape[0] > kMaxSequences + 1) {
    return Refuse(name, " is ", Describe(tensor),
                  ", but must be int32 [sequences + 1], for at most ", kMaxSequences,
                  " sequences.");
  }
  std::vector<int32_t> offsets = CopyElements<int32_t>(tensor);
  if (offsets.front() != 0 || offsets.back() != tokens) {
    return Refuse(name, " runs from ", offsets.front(), " to ", offsets.back(),
                  ", but must run from 0 to the ", tokens, " tokens of ", packed, ".");
  }
  const auto fall = std::is_sorted_until(offsets.begin(), offsets.end());
  if (fall != offsets.end()) {
    return Refuse(name, " must not decrease, but falls from ", *(fall - 1), " to ", *fall,
                  " at index ", fall - offsets.begin(), ".");
  }
  return offsets;
}

absl::StatusOr<std::vector<SequenceLengths>> ReadSequences(const ForwardInputs& inputs) {
  const Shape& q = inputs.q->shape;
  const Shape& k = inputs.k->shape;
  if (!inputs.cu_seqlens) {
    if (inputs.cu_seqlens_k) return Refuse("cu_seqlens_k came without cu_seqlens.");
    return std::vector<SequenceLengths>(
        q[kBatch], {static_cast<int32_t>(q[kTokens]), static_cast<int32_t>(k[kTokens])});
  }
  if (q[kBatch] != 1) {
    return Refuse("cu_seqlens packs sequences into a batch of 1, but q has ", q[kBatch], ".");
  }
  ATTND_ASSIGN_OR_RETURN(const std::vector<int32_t> queries,
                         ReadOffsets("cu_seqlens", *inputs.cu_seqlens, "q", q[kTokens]));
  if (!inputs.cu_seqlens_k && k[kTokens] != q[kTokens]) {
    return Refuse("k has ", k[kTokens], " tokens and q has ", q[kTokens],
                  ", so cu_seqlens cannot cut both. Send cu_seqlens_k too.");
  }
  ATTND_ASSIGN_OR_RETURN(
      const std::vector<int32_t> keys,
      ReadOffsets("cu_seqlens_k", inputs.cu_seqlens_k.value_or(*inputs.cu_seqlens), "k",
                  k[kTokens]));
  if (keys.size() != queries.size()) {
    return Refuse("cu_seqlens_k has ", keys.size() - 1, " sequences, but cu_seqlens has ",
                  queries.size() - 1, ".");
  }
  std::vector<SequenceLengths> sequences(queries.size() - 1);
  for (size_t n = 0; n < sequences.size(); ++n) {
    sequences[n] = {queries[n + 1] - queries[n], keys[n + 1] - keys[n]};
  }
  return sequences;
}

absl::Status ReadKeyRanges(const ForwardInputs& inputs, ForwardCall& call) {
  const TensorView& ranges = *inputs.key_ranges;
  if (inputs.cu_seqlens) return Refuse("key_ranges cannot be combined with cu_seqlens.");
  ATTND_RETURN_IF_ERROR(CheckBytes("key_ranges", ranges));
  const int64_t batch = inputs.q->shape[kBatch];
  const int64_t queries = inputs.q->shape[kTokens];
  if (ranges.dtype != DType::kInt32 || (ranges.shape != Shape{batch, queries, 1, 2} &&
                                        ranges.shape != Shape{batch, queries, 2, 2})) {
    return Refuse("key_ranges is ", Describe(ranges), ", but must be int32 [", batch, ", ", queries,
                  ", 1 or 2, 2].");
  }
  call.ranges_per_query = static_cast<int32_t>(ranges.shape[2]);
  call.key_ranges = CopyElements<KeyRange>(ranges);
  // A span may reach past the keys, or be empty: it names the keys that lie in it, if any.
  const auto keys = static_cast<int32_t>(inputs.k->shape[kTokens]);
  for (KeyRange& range : call.key_ranges) {
    range.start = std::clamp(range.start, 0, keys);
    range.end = std::clamp(range.end, range.start, keys);
  }
  return absl::OkStatus();
}

absl::Status ReadBlocks(const ForwardInputs& inputs, int32_t block_size, ForwardCall& call) {
  if (inputs.cu_seqlens) return Refuse("block_sparse cannot be combined with cu_seqlens.");
  if (!inputs.block_map) return Refuse("block_map is missing, and block_sparse needs it.");
  const TensorView& map = *inputs.block_map;
  ATTND_RETURN_IF_ERROR(CheckBytes("block_map", map));
  const Shape& q = inputs.q->shape;
  const int64_t key_blocks = CeilDiv(inputs.k->shape[kTokens], block_size);
  const Shape whole = {q[kBatch], q[kHeads], CeilDiv(q[kTokens], block_size), key_blocks};
  const Shape shared(whole.begin() + 1, whole.end());
  const Shape broadcast = {1, shared[0], shared[1], shared[2]};
  call.block_map_is_shared = map.shape == shared || map.shape == broadcast;
  if (map.dtype != DType::kBool || (map.shape != whole && !call.block_map_is_shared)) {
    return Refuse("block_map is ", Describe(map), ", but with blocks of ", block_size,
                  " must be bool ", ShapeString(whole), " or ", ShapeString(shared), ".");
  }

  if (!inputs.block_sizes) return absl::OkStatus();
  const TensorView& sizes = *inputs.block_sizes;
  ATTND_RETURN_IF_ERROR(CheckBytes("block_sizes", sizes));
  if (sizes.dtype != DType::kInt32 || sizes.shape != Shape{key_blocks}) {
    return Refuse("block_sizes is ", Describe(sizes), ", but must be int32 [", key_blocks,
                  "], one for each block of keys.");
  }
  call.block_sizes = CopyElements<int32_t>(sizes);
  for (int64_t block = 0; block < key_blocks; ++block) {
    if (const int32_t size = call.block_sizes[block]; size < 0 || size > block_size) {
      return Refuse("block_sizes[", block, "] is ", size, ", but must be from 0 to block_size, ",
                    block_size, ".");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckGeometry(const Geometry& geometry) {
  if (!IsFloat(geometry.dtype)) {
    return Refuse("dtype is ", DTypeName(geometry.dtype),
                  ", but must be float32, float16 or bfloat16.");
  }
  const auto check = [](const char* field, int32_t value, int32_t most) {
    if (value >= 1 && value <= most) return absl::OkStatus();
    return Refuse(field, " is ", value, ", but must be from 1 to ", most, ".");
  };
  ATTND_RETURN_IF_ERROR(check("query_heads", geometry.query_heads, kMaxHeads));
  ATTND_RETURN_IF_ERROR(check("kv_heads", geometry.kv_heads, kMaxHeads));
  ATTND_RETURN_IF_ERROR(check("key_dim", geometry.key_dim, kMaxDim));
  ATTND_RETURN_IF_ERROR(check("value_dim", geometry.value_dim, kMaxDim));
  if (geometry.query_heads % geometry.kv_heads != 0) {
    return Refuse("kv_heads is ", geometry.kv_heads, ", which does not divide query_heads, ",
                  geometry.query_heads, ".");
  }
  return absl::OkStatus();
}

absl::StatusOr<ForwardCall> CheckForward(const Operator& op, const ForwardInputs& inputs) {
  ATTND_RETURN_IF_ERROR(CheckOperator(op));
  ATTND_RETURN_IF_ERROR(CheckPerToken("q", inputs.q));
  ATTND_RETURN_IF_ERROR(CheckPerToken("k", inputs.k));
  ATTND_RETURN_IF_ERROR(CheckPerToken("v", inputs.v));
  ForwardCall call{.op = op};
  ATTND_ASSIGN_OR_RETURN(call.geometry, GeometryOf(*inputs.q, *inputs.k, *inputs.v));
  ATTND_ASSIGN_OR_RETURN(call.sequences, ReadSequences(inputs));
  for (const auto [queries, keys] : call.sequences) {
    ATTND_RETURN_IF_ERROR(CheckSequence(op, call.geometry.query_heads, queries, keys));
  }

  if (inputs.key_ranges) {
    if (!std::holds_alternative<Dense>(op.kind)) {
      return Refuse("key_ranges is for dense, not ", KindName(op), ".");
    }
    ATTND_RETURN_IF_ERROR(ReadKeyRanges(inputs, call));
  }
  if (const auto* sparse = std::get_if<BlockSparse>(&op.kind)) {
    ATTND_RETURN_IF_ERROR(ReadBlocks(inputs, sparse->block_size, call));
  } else if (inputs.block_map || inputs.block_sizes) {
    return Refuse(inputs.block_map ? "block_map" : "block_sizes", " is for block_sparse, not ",
                  KindName(op), ".");
  }
  return call;
}

}  // namespace attnd
