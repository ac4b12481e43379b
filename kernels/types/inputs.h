// The tensors that a caller sends with a stateless call. attention_service.proto describes each.

#ifndef ATTND_KERNELS_TYPES_INPUTS_H_
#define ATTND_KERNELS_TYPES_INPUTS_H_

#include <array>
#include <optional>

#include "kernels/types/tensor.h"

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
};

// What a backward call has besides.
struct BackwardInputs {
  std::optional<TensorView> d_out;
  std::optional<TensorView> d_lse;
  std::optional<TensorView> d_state;
  std::optional<TensorView> out;
  std::optional<TensorView> lse;
};

// A member of such a struct, and its name in messages and files.
template <typename Owner>
struct TensorField {
  const char* name;
  std::optional<TensorView> Owner::*member;
};

inline constexpr std::array<TensorField<ForwardInputs>, 13> kForwardFields = {{
    {"q", &ForwardInputs::q},
    {"k", &ForwardInputs::k},
    {"v", &ForwardInputs::v},
    {"cu_seqlens", &ForwardInputs::cu_seqlens},
    {"cu_seqlens_k", &ForwardInputs::cu_seqlens_k},
    {"key_ranges", &ForwardInputs::key_ranges},
    {"block_map", &ForwardInputs::block_map},
    {"block_sizes", &ForwardInputs::block_sizes},
    {"query_block_sizes", &ForwardInputs::query_block_sizes},
    {"gate", &ForwardInputs::gate},
    {"g", &ForwardInputs::g},
    {"beta", &ForwardInputs::beta},
    {"initial_state", &ForwardInputs::initial_state},
}};

// Those that the host reads, and the device never sees.
inline constexpr std::array<TensorField<ForwardInputs>, 5> kIndexFields = {{
    {"cu_seqlens", &ForwardInputs::cu_seqlens},
    {"cu_seqlens_k", &ForwardInputs::cu_seqlens_k},
    {"key_ranges", &ForwardInputs::key_ranges},
    {"block_sizes", &ForwardInputs::block_sizes},
    {"query_block_sizes", &ForwardInputs::query_block_sizes},
}};

inline constexpr std::array<TensorField<BackwardInputs>, 5> kBackwardFields = {{
    {"d_out", &BackwardInputs::d_out},
    {"d_lse", &BackwardInputs::d_lse},
    {"d_state", &BackwardInputs::d_state},
    {"out", &BackwardInputs::out},
    {"lse", &BackwardInputs::lse},
}};

// The tensors of any struct that describes a step.
template <typename Step>
inline constexpr std::array<TensorField<Step>, 7> kStepFields = {{
    {"q", &Step::q},
    {"k", &Step::k},
    {"v", &Step::v},
    {"g", &Step::g},
    {"beta", &Step::beta},
    {"initial_state", &Step::initial_state},
    {"sink_k", &Step::sink_k},
}};

}  // namespace attnd

#endif  // ATTND_KERNELS_TYPES_INPUTS_H_
