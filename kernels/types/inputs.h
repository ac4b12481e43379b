// The tensors that a caller sends with a stateless call. attention_service.proto describes each.

#ifndef ATTND_KERNELS_TYPES_INPUTS_H_
#define ATTND_KERNELS_TYPES_INPUTS_H_

#include <array>
#include <optional>

#include "kernels/types/tensor.h"
#include "kernels/types/tensor_table.h"

namespace attnd {

struct ForwardInputs {
  std::optional<TensorView> q;
  std::optional<TensorView> k;
  std::optional<TensorView> v;
  std::optional<TensorView> cu_seqlens;
  std::optional<TensorView> cu_seqlens_k;
  std::optional<TensorView> key_ranges;
  std::optional<TensorView> block_map;
  std::optional<TensorView> block_sizes;
  std::optional<TensorView> query_block_sizes;
  std::optional<TensorView> gate;
  std::optional<TensorView> g;
  std::optional<TensorView> beta;
  std::optional<TensorView> initial_state;
  std::optional<TensorView> bias;
  std::optional<TensorView> alibi_slopes;
  std::optional<TensorView> dropout_seed;
};

// What a backward call has besides.
struct BackwardInputs {
  std::optional<TensorView> d_out;
  std::optional<TensorView> d_lse;
  std::optional<TensorView> d_state;
  std::optional<TensorView> out;
  std::optional<TensorView> lse;
};

// Which tensor of the table a member of such a struct holds.
template <typename Owner>
struct TensorField {
  TensorId id;
  std::optional<TensorView> Owner::*member;
  const char* name = NameOf(id);
};

inline constexpr std::array<TensorField<ForwardInputs>, 16> kForwardFields = {{
    {TensorId::kQ, &ForwardInputs::q},
    {TensorId::kK, &ForwardInputs::k},
    {TensorId::kV, &ForwardInputs::v},
    {TensorId::kCuSeqlens, &ForwardInputs::cu_seqlens},
    {TensorId::kCuSeqlensK, &ForwardInputs::cu_seqlens_k},
    {TensorId::kKeyRanges, &ForwardInputs::key_ranges},
    {TensorId::kBlockMap, &ForwardInputs::block_map},
    {TensorId::kBlockSizes, &ForwardInputs::block_sizes},
    {TensorId::kQueryBlockSizes, &ForwardInputs::query_block_sizes},
    {TensorId::kGate, &ForwardInputs::gate},
    {TensorId::kG, &ForwardInputs::g},
    {TensorId::kBeta, &ForwardInputs::beta},
    {TensorId::kInitialState, &ForwardInputs::initial_state},
    {TensorId::kBias, &ForwardInputs::bias},
    {TensorId::kAlibiSlopes, &ForwardInputs::alibi_slopes},
    {TensorId::kDropoutSeed, &ForwardInputs::dropout_seed},
}};

inline constexpr std::array<TensorField<BackwardInputs>, 5> kBackwardFields = {{
    {TensorId::kDOut, &BackwardInputs::d_out},
    {TensorId::kDLse, &BackwardInputs::d_lse},
    {TensorId::kDState, &BackwardInputs::d_state},
    {TensorId::kOut, &BackwardInputs::out},
    {TensorId::kLse, &BackwardInputs::lse},
}};

// The tensors of any struct that describes a step.
template <typename Step>
inline constexpr std::array<TensorField<Step>, 9> kStepFields = {{
    {TensorId::kQ, &Step::q},
    {TensorId::kK, &Step::k},
    {TensorId::kV, &Step::v},
    {TensorId::kG, &Step::g},
    {TensorId::kBeta, &Step::beta},
    {TensorId::kInitialState, &Step::initial_state},
    {TensorId::kSinkK, &Step::sink_k},
    {TensorId::kBias, &Step::bias},
    {TensorId::kAlibiSlopes, &Step::alibi_slopes},
}};

}  // namespace attnd

#endif  // ATTND_KERNELS_TYPES_INPUTS_H_
