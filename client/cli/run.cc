#include "client/cli/run.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "client/cli/input_files.h"
#include "client/cli/layout.h"
#include "client/cli/tensor_file.h"
#include "client/cpp/client.h"
#include "common/text.h"
#include "google/protobuf/util/json_util.h"
#include "kernels/check.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/kinds.h"
#include "proto/wire/tensor.h"

namespace attnd::cli {
namespace {

// If attnctl is killed outright, its session lasts no longer than this.
constexpr absl::Duration kSessionTtl = absl::Minutes(1);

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

// An operator that takes the same tensors. The server checks the real one.
Operator StandInFor(const v1::Operator& op) {
  if (op.has_linear()) return {Linear()};
  if (op.has_gated_linear()) return {GatedLinear()};
  if (op.has_delta_rule()) return {DeltaRule()};
  return {Dense()};
}

absl::Status CheckChunks(const ForwardInputs& inputs, const std::vector<int64_t>& chunks) {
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
  return absl::OkStatus();
}

// Some tokens of a [batch, tokens, ...] tensor, whose rows are counted back to back.
std::optional<TensorView> TokensOf(std::optional<TensorView> tensor, int64_t first,
                                   int64_t tokens) {
  if (!tensor) return std::nullopt;
  int64_t token_bytes = SizeOf(tensor->dtype);
  for (size_t axis = 2; axis < tensor->shape.size(); ++axis) token_bytes *= tensor->shape[axis];
  tensor->shape[0] = 1;
  tensor->shape[1] = tokens;
  tensor->bytes = tensor->bytes.subspan(first * token_bytes, tokens * token_bytes);
  return tensor;
}

// One row of a batch that has some.
TensorView RowOf(TensorView tensor, int64_t row) {
  const size_t row_bytes = tensor.bytes.size() / std::exchange(tensor.shape[0], 1);
  tensor.bytes = tensor.bytes.subspan(row * row_bytes, row_bytes);
  return tensor;
}

// The part of a bias that a row's queries need when they are its latest tokens.
HostTensor ChunkOfBias(const TensorView& bias, int64_t row, int64_t first_query, int64_t tokens) {
  const TensorView own = bias.shape[0] == 1 ? bias : RowOf(bias, row);
  const bool one_row = own.shape[2] == 1;
  HostTensor chunk{own.dtype, {1, own.shape[1], one_row ? 1 : tokens, first_query + tokens}};
  for (int64_t head = 0; head < own.shape[1]; ++head) {
    for (int64_t query = 0; query < chunk.shape[2]; ++query) {
      const int64_t line = head * own.shape[2] + (one_row ? 0 : first_query + query);
      chunk.bytes.append(
          reinterpret_cast<const char*>(&own.bytes[line * own.shape[3] * SizeOf(own.dtype)]),
          chunk.shape[3] * SizeOf(own.dtype));
    }
  }
  return chunk;
}

// Appends one row's chunks to a new session's layer, and their results to `out`.
absl::Status StreamRow(Session& session, const ForwardInputs& inputs, int64_t row,
                       const std::vector<int64_t>& chunks, const RunOptions& options,
                       HostTensor& out) {
  for (const int64_t tokens : chunks) {
    if (options.interrupted()) return absl::CancelledError("Interrupted.");
    const int64_t first = row * inputs.q->shape[1] + session.length(0);
    StepInputs step{.q = TokensOf(inputs.q, first, tokens),
                    .k = TokensOf(inputs.k, first, tokens),
                    .v = TokensOf(inputs.v, first, tokens),
                    .g = TokensOf(inputs.g, first, tokens),
                    .beta = TokensOf(inputs.beta, first, tokens)};
    if (inputs.initial_state && session.length(0) == 0 && tokens > 0) {
      step.initial_state = RowOf(*inputs.initial_state, row);
    }
    if (const auto& slopes = inputs.alibi_slopes) {
      step.alibi_slopes =
          slopes->shape.size() == 1 || slopes->shape[0] == 1 ? *slopes : RowOf(*slopes, row);
    }
    HostTensor bias;
    if (inputs.bias) {
      bias = ChunkOfBias(*inputs.bias, row, session.length(0), tokens);
      step.bias = bias.view();
    }
    ATTND_ASSIGN_OR_RETURN(const AttentionResult result, session.Append(0, step));
    if (result.out) out.bytes += result.out->bytes;
  }
  return absl::OkStatus();
}

absl::StatusOr<AttentionResult> Stream(const Client& client, const v1::Operator& op,
                                       const ForwardInputs& inputs, const RunOptions& options) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<int64_t> chunks, ParseChunks(*options.chunks));
  ATTND_ASSIGN_OR_RETURN(const CheckedCall checked, CheckForward(StandInFor(op), inputs));
  ATTND_RETURN_IF_ERROR(CheckChunks(inputs, chunks));
  v1::LayerSpec layer;
  *layer.mutable_op() = op;
  std::visit([&layer](const auto& call) { wire::PutGeometry(call.geometry, layer); }, checked.call);

  HostTensor out{checked.outputs.out.dtype, checked.outputs.out.shape};
  const int64_t rows = inputs.q->shape[1] == 0 ? 0 : inputs.q->shape[0];
  // One session even if there are no tokens, so that a bad operator is always refused.
  for (int64_t row = 0; row < std::max<int64_t>(rows, 1); ++row) {
    ATTND_ASSIGN_OR_RETURN(Session session, client.CreateSession({layer}, kSessionTtl));
    if (row < rows) ATTND_RETURN_IF_ERROR(StreamRow(session, inputs, row, chunks, options, out));
    ATTND_RETURN_IF_ERROR(session.Close());
  }
  ATTND_RETURN_IF_ERROR(CheckBytes("The server's out", out.view()));
  return AttentionResult{.out = std::move(out)};
}

absl::StatusOr<AttentionResult> Compute(const Client& client, const v1::Operator& op,
                                        const CallInputs& inputs, const RunOptions& options) {
  if (options.chunks) return Stream(client, op, inputs.forward, options);
  if (inputs.backward)
    return client.Backward(
        op, inputs.forward, *inputs.backward,
        {.return_outputs = true, .return_d_bias = inputs.forward.bias.has_value()});
  return client.Forward(op, inputs.forward,
                        {.return_lse = wire::HasLse(op), .return_state = wire::HasState(op)});
}

absl::Status WriteOutputs(const std::string& path, const AttentionResult& result,
                          const Layout& layout) {
  FileTensors tensors;
  for (const ResultField& field : kResultFields) {
    if (const auto& tensor = result.*field.member) {
      tensors[field.name] = layout.Restore(field.name, tensor->view());
    }
  }
  return WriteTensorFile(path, {tensors.begin(), tensors.end()});
}

}  // namespace

absl::StatusOr<v1::Operator> ParseOperator(const std::string& json) {
  v1::Operator op;
  const auto status = google::protobuf::util::JsonStringToMessage(json, &op);
  if (status.ok()) return op;
  const std::string cause(status.message());
  return Refuse("--op is not an operator (", cause.substr(0, cause.find('\n')),
                R"(). Write it like {"dense": {"causal": true}}; )", "the kinds are ",
                wire::KindNames(), ".");
}

absl::Status Run(const RunOptions& options) {
  ATTND_ASSIGN_OR_RETURN(const v1::Operator op, ParseOperator(options.op));
  ATTND_ASSIGN_OR_RETURN(FileTensors tensors,
                         ReadInputFiles(options.inputs, options.chunks.has_value()));
  ATTND_ASSIGN_OR_RETURN(const Layout layout, Layout::Adopt(tensors, options.head_major));
  if (const auto warning = layout.Suspect(tensors)) options.warn(*warning);
  const CallInputs inputs = InputsFrom(tensors);
  ATTND_RETURN_IF_ERROR(CheckOutputName(options.output, inputs.backward.has_value()));

  ATTND_ASSIGN_OR_RETURN(const Client client,
                         Client::Connect(options.address, {.retry = absl::ZeroDuration()}));
  const absl::StatusOr<AttentionResult> result = Compute(client, op, inputs, options);
  if (!result.ok()) return layout.Explain(result.status());
  return WriteOutputs(options.output, *result, layout);
}

}  // namespace attnd::cli
