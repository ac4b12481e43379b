#include "server/engine/check_step.h"

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <optional>
#include <string>
#include <vector>

#include "kernels/refuse.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

absl::StatusOr<StepMode> ModeOf(const StepRequest& request) {
  if (request.k.has_value() != request.v.has_value()) {
    return Refuse(request.k ? "k came without v" : "v came without k",
                  ". Send both to store, or neither to attend only.");
  }
  const StepMode mode{.attends = request.q.has_value(),
                      .stores = request.k.has_value(),
                      .moves_sinks = request.sink_k.has_value()};
  if (!mode.attends && !mode.stores) {
    return Refuse("The step has no q, k or v. Send q to attend, k and v to store, or all three.");
  }
  if (mode.moves_sinks && !mode.stores) {
    return Refuse("sink_k came without k and v, but a step that only attends changes nothing.");
  }
  if (request.return_lse && !mode.attends) {
    return Refuse("return_lse is set, but a step without q has no lse.");
  }
  return mode;
}

absl::Status CheckOverride(const Operator& op, const Operator& own) {
  if (op.kind.index() != own.kind.index()) {
    return Refuse("op is ", KindName(op), ", but the layer is ", KindName(own),
                  ". A step cannot change the kind of operator.");
  }
  if (const Window window = WindowOf(op), fixed = WindowOf(own); window != fixed) {
    return Refuse("op has window ", window.tokens, " and sink_tokens ", window.sink_tokens,
                  ", but must repeat the layer's, ", fixed.tokens, " and ", fixed.sink_tokens, ".");
  }
  if (std::holds_alternative<Neighborhood>(op.kind) && op.kind != own.kind) {
    return Refuse(
        "op must repeat the layer's neighborhood, which decides the keys that it holds. Only scale "
        "can change.");
  }
  return CheckSessionOperator(op);
}

absl::Status CheckTensor(const char* name, const std::optional<TensorView>& tensor, DType dtype,
                         const Shape& shape, const char* axes) {
  if (!tensor) return absl::OkStatus();
  ATTND_RETURN_IF_ERROR(CheckBytes(name, *tensor));
  if (tensor->dtype == dtype && tensor->shape == shape) return absl::OkStatus();
  return Refuse(name, " is ", DTypeName(tensor->dtype), " ", ShapeString(tensor->shape),
                ", but this layer and step call for ", DTypeName(dtype), " ", ShapeString(shape),
                ", which is ", axes, ".");
}

// Returns the number of tokens that the tensors pack.
absl::StatusOr<int64_t> CheckTensors(const StepRequest& request, const LayerSpec& spec) {
  const Geometry& g = spec.geometry;
  const TensorView& first = request.q ? *request.q : *request.k;
  if (first.shape.size() != 4) {
    return Refuse(request.q ? "q" : "k", " has shape ", ShapeString(first.shape),
                  ", but must be [1, tokens, heads, dim].");
  }
  const int64_t tokens = first.shape[1];
  ATTND_RETURN_IF_ERROR(CheckTensor("q", request.q, g.dtype, {1, tokens, g.query_heads, g.key_dim},
                                    "[1, tokens, heads, dim]"));
  ATTND_RETURN_IF_ERROR(CheckTensor("k", request.k, g.dtype, {1, tokens, g.kv_heads, g.key_dim},
                                    "[1, tokens, kv heads, dim]"));
  ATTND_RETURN_IF_ERROR(CheckTensor("v", request.v, g.dtype, {1, tokens, g.kv_heads, g.value_dim},
                                    "[1, tokens, kv heads, value dim]"));
  if (tokens > kMaxTokens) {
    return Refuse("The step has ", tokens, " tokens, over the limit of ", kMaxTokens, ".");
  }

  const int64_t sinks = WindowOf(spec.op).sink_tokens;
  if (request.sink_k && sinks == 0) return Refuse("sink_k came, but the layer has no sink_tokens.");
  ATTND_RETURN_IF_ERROR(CheckTensor("sink_k", request.sink_k, g.dtype,
                                    {std::ssize(request.entries), sinks, g.kv_heads, g.key_dim},
                                    "[entries, sink_tokens, kv heads, dim]"));
  return tokens;
}

absl::StatusOr<std::vector<LayerStep>> SplitTokens(const std::vector<StepEntry>& entries,
                                                   int64_t packed) {
  std::vector<LayerStep> parts;
  int64_t sum = 0;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (!entries[i].tokens && entries.size() > 1) {
      return Refuse("entries[", i, "].tokens is missing. With several entries, each needs it.");
    }
    const int64_t tokens = entries[i].tokens.value_or(packed);
    if (tokens < 0 || tokens > packed) {
      return Refuse("entries[", i, "].tokens is ", tokens, ", but must be from 0 to the ", packed,
                    " that the tensors hold.");
    }
    sum += tokens;
    parts.push_back({entries[i].position, static_cast<int32_t>(tokens), entries[i].serial});
  }
  if (sum != packed) {
    return Refuse("The entries' tokens add up to ", sum, ", but the tensors hold ", packed, ".");
  }
  return parts;
}

}  // namespace

absl::StatusOr<CheckedStep> CheckStep(const StepRequest& request, SessionStore& store) {
  if (request.entries.empty()) return Refuse("The step has no entries. Name a session in one.");
  CheckedStep step;
  ATTND_ASSIGN_OR_RETURN(step.mode, ModeOf(request));

  std::vector<std::string> ids;
  ids.reserve(request.entries.size());
  for (const StepEntry& entry : request.entries) ids.push_back(entry.session_id);
  ATTND_ASSIGN_OR_RETURN(step.layers, store.Lease(ids, request.layer));

  const LayerSpec& spec = step.layers.spec;
  if (request.op) ATTND_RETURN_IF_ERROR(CheckOverride(*request.op, spec.op));
  step.op = request.op.value_or(spec.op);
  ATTND_ASSIGN_OR_RETURN(const int64_t tokens, CheckTensors(request, spec));
  ATTND_ASSIGN_OR_RETURN(step.parts, SplitTokens(request.entries, tokens));
  return step;
}

}  // namespace attnd
