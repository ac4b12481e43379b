#include "client/cli/run.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/cli/file.h"
#include "client/cli/safetensors.h"
#include "client/cpp/client.h"
#include "common/text.h"
#include "google/protobuf/util/json_util.h"
#include "kernels/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/tensor.h"

namespace attnd::cli {
namespace {

// If attnctl is killed outright, its session lasts no longer than this.
constexpr absl::Duration kSessionTtl = absl::Minutes(1);

struct InputField {
  const char* name;
  std::optional<TensorView> ForwardInputs::*field;
  bool per_token;  // Only these can be cut into steps.
};

constexpr std::array<InputField, 8> kInputFields = {{
    {"q", &ForwardInputs::q, true},
    {"k", &ForwardInputs::k, true},
    {"v", &ForwardInputs::v, true},
    {"cu_seqlens", &ForwardInputs::cu_seqlens, false},
    {"cu_seqlens_k", &ForwardInputs::cu_seqlens_k, false},
    {"key_ranges", &ForwardInputs::key_ranges, false},
    {"block_map", &ForwardInputs::block_map, false},
    {"block_sizes", &ForwardInputs::block_sizes, false},
}};

absl::StatusOr<v1::Operator> ParseOperator(const std::string& json) {
  v1::Operator op;
  const auto status = google::protobuf::util::JsonStringToMessage(json, &op);
  if (status.ok()) return op;
  const std::string cause(status.message());
  return Refuse("--op is not an operator (", cause.substr(0, cause.find('\n')),
                R"(). Write it like {"dense": {"causal": true}}; )",
                "the kinds are dense, neighborhood, block_sparse, hierarchical and sliding_tile.");
}

absl::StatusOr<std::vector<int64_t>> ParseChunks(const std::string& text) {
  std::vector<int64_t> chunks;
  for (const absl::string_view piece : absl::StrSplit(text, ',')) {
    int64_t& tokens = chunks.emplace_back();
    if (!absl::SimpleAtoi(piece, &tokens) || tokens < 0 || tokens > kMaxTokens) {
      return Refuse("--chunks has ", Quoted(piece), ", which is not a number of tokens. Write it ",
                    "like 100,1,1.");
    }
  }
  return chunks;
}

absl::StatusOr<ForwardInputs> ReadInputs(absl::string_view file, bool chunked) {
  ATTND_ASSIGN_OR_RETURN(const NamedTensors tensors, ParseSafetensors(file));
  ForwardInputs inputs;
  for (const auto& [name, tensor] : tensors) {
    if (name == "d_out" || name == "d_lse") {
      return Refuse("it holds ", name, ", which asks for gradients, and attnd computes only the ",
                    "forward pass. Remove that tensor.");
    }
    const auto* input = std::ranges::find(kInputFields, name, &InputField::name);
    if (input == kInputFields.end()) {
      const auto put_name = [](std::string* out, const InputField& in) { *out += in.name; };
      return Refuse("it holds the unknown tensor ", Quoted(name), ". The inputs are ",
                    absl::StrJoin(kInputFields, ", ", put_name), ".");
    }
    if (chunked && !input->per_token) {
      return Refuse("it holds ", name, ", and a session takes only q, k and v. Remove that ",
                    "tensor, or run without --chunks.");
    }
    inputs.*input->field = tensor;
  }
  return inputs;
}

// Checks that the tensors can be cut into these chunks, and returns their layer.
absl::StatusOr<v1::LayerSpec> LayerFor(const v1::Operator& op, const ForwardInputs& inputs,
                                       const std::vector<int64_t>& chunks) {
  // Any operator will do for the shapes. The server checks the real one.
  ATTND_ASSIGN_OR_RETURN(const ForwardCall call, CheckForward({.kind = Dense()}, inputs));
  const int64_t tokens = inputs.q->shape[1];
  if (inputs.k->shape[1] != tokens) {
    return Refuse("With --chunks every token has a query and a key, but q has ", tokens,
                  " tokens and k has ", inputs.k->shape[1], ".");
  }
  int64_t sum = 0;
  for (const int64_t chunk : chunks) sum += chunk;
  if (sum != tokens) {
    return Refuse("--chunks adds up to ", sum, " tokens, but q has ", tokens, ".");
  }
  v1::LayerSpec layer;
  *layer.mutable_op() = op;
  layer.set_dtype(wire::ToProto(call.geometry.dtype));
  layer.set_query_heads(call.geometry.query_heads);
  layer.set_kv_heads(call.geometry.kv_heads);
  layer.set_key_dim(call.geometry.key_dim);
  layer.set_value_dim(call.geometry.value_dim);
  return layer;
}

// Some tokens of a [batch, tokens, heads, dim] tensor, whose rows are counted back to back.
TensorView Slice(const TensorView& tensor, int64_t first, int64_t tokens) {
  const int64_t token_bytes = tensor.shape[2] * tensor.shape[3] * SizeOf(tensor.dtype);
  return {.dtype = tensor.dtype,
          .shape = {1, tokens, tensor.shape[2], tensor.shape[3]},
          .bytes = tensor.bytes.subspan(first * token_bytes, tokens * token_bytes)};
}

absl::StatusOr<AttentionResult> Stream(const Client& client, const v1::Operator& op,
                                       const ForwardInputs& inputs, const RunOptions& options) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<int64_t> chunks, ParseChunks(*options.chunks));
  ATTND_ASSIGN_OR_RETURN(const v1::LayerSpec layer, LayerFor(op, inputs, chunks));
  const Shape& q = inputs.q->shape;
  HostTensor out{inputs.q->dtype, {q[0], q[1], q[2], layer.value_dim()}};
  int64_t first = 0;
  // One session even if there are no tokens, so that a bad operator is always refused.
  do {
    ATTND_ASSIGN_OR_RETURN(Session session, client.CreateSession({layer}, kSessionTtl));
    for (size_t i = 0; i < chunks.size() && q[0] > 0; first += chunks[i++]) {
      if (options.interrupted()) return absl::CancelledError("Interrupted.");
      ATTND_ASSIGN_OR_RETURN(const AttentionResult step,
                             session.Append(0, {.q = Slice(*inputs.q, first, chunks[i]),
                                                .k = Slice(*inputs.k, first, chunks[i]),
                                                .v = Slice(*inputs.v, first, chunks[i])}));
      if (step.out) out.bytes += step.out->bytes;
    }
    ATTND_RETURN_IF_ERROR(session.Close());
  } while (first < q[0] * q[1]);
  ATTND_RETURN_IF_ERROR(CheckBytes("The server's out", out.view()));
  return AttentionResult{.out = std::move(out)};
}

absl::Status WriteOutputs(const std::string& path, const AttentionResult& result) {
  NamedTensors tensors;
  if (result.out) tensors["out"] = result.out->view();
  if (result.lse) tensors["lse"] = result.lse->view();
  const std::string header = SafetensorsHeader(tensors);
  std::vector<absl::string_view> pieces = {header};
  for (const auto& [name, tensor] : tensors) {
    pieces.emplace_back(reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size());
  }
  return WriteFile(path, pieces);
}

}  // namespace

absl::Status Run(const RunOptions& options) {
  ATTND_ASSIGN_OR_RETURN(const v1::Operator op, ParseOperator(options.op));
  ATTND_ASSIGN_OR_RETURN(const std::string file, ReadFile(options.input));
  const absl::StatusOr<ForwardInputs> inputs = ReadInputs(file, options.chunks.has_value());
  if (!inputs.ok()) return Refuse(options.input, ": ", inputs.status().message());

  ATTND_ASSIGN_OR_RETURN(const Client client, Client::Connect(options.address));
  ATTND_ASSIGN_OR_RETURN(const AttentionResult result,
                         options.chunks ? Stream(client, op, *inputs, options)
                                        : client.Forward(op, *inputs, /*return_lse=*/true));
  return WriteOutputs(options.output, result);
}

}  // namespace attnd::cli
