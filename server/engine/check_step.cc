#include "server/engine/check_step.h"

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <optional>
#include <string>
#include <vector>

#include "kernels/check/refuse.h"
#include "kernels/check/tensor.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

absl::StatusOr<StepMode> ModeOf(const StepRequest& request) {
  if (request.v && !request.k) {
    return Refuse("v came without k. Send both to store, or neither to attend only.");
  }
  const StepMode mode{.attends = request.q.has_value(),
                      .stores = request.k.has_value(),
                      .moves_sinks = request.sink_k.has_value(),
                      .brings_state = request.initial_state.has_value(),
                      .adds_terms = request.bias || request.alibi_slopes};
  if (!mode.attends && !mode.stores) {
    return Refuse("The step has no q, k or v. Send q to attend, k and v to store, or all three.");
  }
  if (mode.moves_sinks && !mode.stores) {
    return Refuse("sink_k came without k and v, but a step that only attends changes nothing.");
  }
  if (mode.adds_terms && !mode.attends) {
    return Refuse(request.bias ? "bias" : "alibi_slopes",
                  " came without q. It is not stored, so send it with each step that attends.");
  }
  if (request.return_lse && !mode.attends) {
    return Refuse("return_lse is set, but a step without q has no lse.");
  }
  return mode;
}

absl::Status CheckHasValues(const StepRequest& request, const LayerSpec& spec) {
  const auto* g = std::get_if<Geometry>(&spec.geometry);
  if (g != nullptr && g->is_latent()) {
    if (!request.v) return absl::OkStatus();
    return Refuse("v came, but the layer is latent: its values are the first ", g->value_dim,
                  " elements of its keys. Send k alone.");
  }
  if (request.v || !request.k) return absl::OkStatus();
  return Refuse("k came without v. Send both to store, or neither to attend only.");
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
  if (IsRecurrent(op) && op.kind != own.kind) {
    return Refuse("op must repeat the layer's ", KindName(own),
                  ", which decides what its state means. Only scale can change.");
  }
  return CheckSessionOperator(op);
}

// The number of tokens that the tensors pack, going by the first.
absl::StatusOr<int64_t> PackedTokens(const StepRequest& request) {
  const char* name = request.q ? "q" : "k";
  const TensorView& first = request.q ? *request.q : *request.k;
  if (first.shape.size() != 4) {
    return Refuse(name, " has shape ", ShapeString(first.shape),
                  ", but must be [1, tokens, heads, dim].");
  }
  ATTND_RETURN_IF_ERROR(CheckBytes(name, first));
  const int64_t tokens = first.shape[kTokenAxis];
  if (tokens <= kMaxTokens) return tokens;
  return Refuse("The step has ", tokens, " tokens, over the limit of ", kMaxTokens, ".");
}

// Either family's q, k and v.
template <typename AnyGeometry>
absl::Status CheckTokens(const StepRequest& request, int64_t tokens, const AnyGeometry& g,
                         int32_t key_heads, int32_t value_heads) {
  ATTND_RETURN_IF_ERROR(CheckType("q", request.q, {g.dtype, {1, tokens, g.query_heads, g.key_dim}},
                                  "this layer's [1, tokens, heads, dim]"));
  ATTND_RETURN_IF_ERROR(CheckType("k", request.k, {g.dtype, {1, tokens, key_heads, g.key_dim}},
                                  "this layer's [1, tokens, kv heads, dim]"));
  return CheckType("v", request.v, {g.dtype, {1, tokens, value_heads, g.value_dim}},
                   "this layer's [1, tokens, value heads, value dim]");
}

absl::Status CheckSinkKeys(const StepRequest& request, const Operator& op, const Geometry& g) {
  return CheckType(
      "sink_k", request.sink_k,
      {g.dtype, {std::ssize(request.entries), WindowOf(op).sink_tokens, g.kv_heads, g.key_dim}},
      "[entries, sink_tokens, kv heads, dim]");
}

// With no tokens a first step changes nothing, and so would lose the state.
absl::Status CheckAllAreFirst(const std::vector<LayerStep>& parts) {
  for (size_t i = 0; i < parts.size(); ++i) {
    if (parts[i].position != 0 || parts[i].tokens == 0) {
      return Refuse("initial_state is for a layer's first tokens, but entries[", i, "] has ",
                    parts[i].tokens, " tokens at position ", parts[i].position, ".");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<LayerStep>> SplitTokens(const std::vector<StepEntry>& entries,
                                                   int64_t packed) {
  std::vector<LayerStep> parts;
  parts.reserve(entries.size());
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
    parts.push_back({entries[i].position, static_cast<int32_t>(tokens), entries[i].author});
  }
  if (sum != packed) {
    return Refuse("The entries' tokens add up to ", sum, ", but the tensors hold ", packed, ".");
  }
  return parts;
}

// Fills in the step's parts, and the gates of its geometry.
absl::Status CheckTensors(const StepRequest& request, CheckedStep& step) {
  const ForwardInputs extras{.g = request.g,
                             .beta = request.beta,
                             .initial_state = request.initial_state,
                             .bias = request.bias,
                             .alibi_slopes = request.alibi_slopes};
  ATTND_RETURN_IF_ERROR(CheckNoneUnused(step.op, extras));
  if (request.sink_k && WindowOf(step.op).sink_tokens == 0) {
    return Refuse("sink_k came, but the layer has no sink_tokens.");
  }
  ATTND_ASSIGN_OR_RETURN(const int64_t tokens, PackedTokens(request));
  ATTND_ASSIGN_OR_RETURN(step.parts, SplitTokens(request.entries, tokens));

  if (const auto* g = std::get_if<Geometry>(&step.geometry)) {
    ATTND_RETURN_IF_ERROR(CheckTokens(request, tokens, *g, g->kv_heads, g->kv_heads));
    ATTND_ASSIGN_OR_RETURN(step.modifiers,
                           ReadModifiers(step.op, extras, std::ssize(step.parts), g->query_heads));
    return CheckSinkKeys(request, step.op, *g);
  }
  if (!step.mode.stores) {
    return Refuse("The step has no k or v, but a ", KindName(step.op),
                  " layer cannot attend only.");
  }
  auto& g = std::get<ScanGeometry>(step.geometry);
  ATTND_RETURN_IF_ERROR(CheckTokens(request, tokens, g, g.key_heads, g.value_heads));
  ATTND_RETURN_IF_ERROR(CheckScanExtras(step.op, extras, OutputsOf(step), g));
  return step.mode.brings_state ? CheckAllAreFirst(step.parts) : absl::OkStatus();
}

}  // namespace

OutputTypes OutputsOf(const CheckedStep& step) {
  int64_t tokens = 0;
  for (const LayerStep& part : step.parts) tokens += part.tokens;
  if (const auto* scan = std::get_if<ScanGeometry>(&step.geometry)) {
    return OutputsOf(step.op, *scan, 1, tokens, std::ssize(step.parts));
  }
  return OutputsOf(step.op, std::get<Geometry>(step.geometry), 1, tokens);
}

absl::StatusOr<CheckedStep> CheckStep(const StepRequest& request, SessionStore& store) {
  if (request.entries.empty()) return Refuse("The step has no entries. Name a session in one.");
  CheckedStep step;
  ATTND_ASSIGN_OR_RETURN(step.mode, ModeOf(request));

  std::vector<absl::string_view> ids;
  ids.reserve(request.entries.size());
  for (const StepEntry& entry : request.entries) ids.emplace_back(entry.session_id);
  ATTND_ASSIGN_OR_RETURN(step.layers, store.Lease(ids, request.layer));

  const LayerSpec& spec = step.layers.spec;
  ATTND_RETURN_IF_ERROR(CheckHasValues(request, spec));
  if (request.op) ATTND_RETURN_IF_ERROR(CheckOverride(*request.op, spec.op));
  step.op = request.op.value_or(spec.op);
  step.geometry = spec.geometry;
  ATTND_RETURN_IF_ERROR(CheckWanted(step.op, request.return_lse, request.return_state));
  ATTND_RETURN_IF_ERROR(CheckTensors(request, step));
  return step;
}

}  // namespace attnd
