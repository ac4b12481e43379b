// The one table of every tensor that a call can take, return or need on the device.
// attention_service.proto describes each.

#ifndef ATTND_KERNELS_TYPES_TENSOR_TABLE_H_
#define ATTND_KERNELS_TYPES_TENSOR_TABLE_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace attnd {

// Indexes kTensorTable, and a job's operands.
enum class TensorId : uint8_t {
  kQ,
  kK,
  kV,
  kBlockMap,
  kGate,
  kG,
  kBeta,
  kInitialState,
  kSinkK,
  kBias,
  kAlibiSlopes,
  kOut,
  kLse,
  kState,
  kDQ,
  kDK,
  kDV,
  kDGate,
  kDG,
  kDBeta,
  kDInitialState,
  kDBias,
  kDOut,
  kDLse,
  kDState,
  kWorkspace,
  kCuSeqlens,
  kCuSeqlensK,
  kKeyRanges,
  kBlockSizes,
  kQueryBlockSizes,
  kDropoutSeed,
};

enum class TensorRole : uint8_t {
  kInput,
  kOutput,  // A backward call may bring it, or compute it again.
  kGradientOfInput,
  kGradientOfOutput,
  kWorkspace,
  kIndices,  // An input that the host reads, and the device never sees.
};

struct TensorEntry {
  TensorId id;
  const char* name;  // In messages and files.
  TensorRole role;
  std::optional<TensorId> gradient;
};

inline constexpr auto kTensorTable = [] {
  using enum TensorId;
  using Role = TensorRole;
  return std::to_array<TensorEntry>({
      {kQ, "q", Role::kInput, kDQ},
      {kK, "k", Role::kInput, kDK},
      {kV, "v", Role::kInput, kDV},
      {kBlockMap, "block_map", Role::kInput},
      {kGate, "gate", Role::kInput, kDGate},
      {kG, "g", Role::kInput, kDG},
      {kBeta, "beta", Role::kInput, kDBeta},
      {kInitialState, "initial_state", Role::kInput, kDInitialState},
      {kSinkK, "sink_k", Role::kInput},
      {kBias, "bias", Role::kInput, kDBias},
      {kAlibiSlopes, "alibi_slopes", Role::kInput},
      {kOut, "out", Role::kOutput, kDOut},
      {kLse, "lse", Role::kOutput, kDLse},
      {kState, "state", Role::kOutput, kDState},
      {kDQ, "d_q", Role::kGradientOfInput},
      {kDK, "d_k", Role::kGradientOfInput},
      {kDV, "d_v", Role::kGradientOfInput},
      {kDGate, "d_gate", Role::kGradientOfInput},
      {kDG, "d_g", Role::kGradientOfInput},
      {kDBeta, "d_beta", Role::kGradientOfInput},
      {kDInitialState, "d_initial_state", Role::kGradientOfInput},
      {kDBias, "d_bias", Role::kGradientOfInput},
      {kDOut, "d_out", Role::kGradientOfOutput},
      {kDLse, "d_lse", Role::kGradientOfOutput},
      {kDState, "d_state", Role::kGradientOfOutput},
      {kWorkspace, "workspace", Role::kWorkspace},
      {kCuSeqlens, "cu_seqlens", Role::kIndices},
      {kCuSeqlensK, "cu_seqlens_k", Role::kIndices},
      {kKeyRanges, "key_ranges", Role::kIndices},
      {kBlockSizes, "block_sizes", Role::kIndices},
      {kQueryBlockSizes, "query_block_sizes", Role::kIndices},
      {kDropoutSeed, "dropout_seed", Role::kIndices},
  });
}();

constexpr size_t IndexOf(TensorId id) { return static_cast<size_t>(id); }
constexpr const TensorEntry& EntryOf(TensorId id) { return kTensorTable[IndexOf(id)]; }
constexpr const char* NameOf(TensorId id) { return EntryOf(id).name; }
constexpr bool IsIndices(TensorId id) { return EntryOf(id).role == TensorRole::kIndices; }

// How many tensors the device may see. They come first in the table.
inline constexpr size_t kDeviceTensors = IndexOf(TensorId::kWorkspace) + 1;

static_assert(
    [] {
      for (size_t i = 0; i < kTensorTable.size(); ++i) {
        const TensorId id = kTensorTable[i].id;
        if (IndexOf(id) != i || IsIndices(id) != (i >= kDeviceTensors)) return false;
      }
      return true;
    }(),
    "The table must be in TensorId's order, with the indices last.");

}  // namespace attnd

#endif  // ATTND_KERNELS_TYPES_TENSOR_TABLE_H_
