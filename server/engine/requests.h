// What the engine takes. attention_service.proto says what each field means. The tensors are views,
// and must stay valid until the call returns.

#ifndef ATTND_SERVER_ENGINE_REQUESTS_H_
#define ATTND_SERVER_ENGINE_REQUESTS_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "common/host_tensor.h"
#include "kernels/check.h"
#include "kernels/operator.h"
#include "kernels/types/inputs.h"
#include "kernels/types/strides.h"
#include "kernels/types/tensor.h"
#include "server/state/versions.h"

namespace attnd {

// If there is one, the caller's thread asks it now and then while the call waits. Once it is true,
// the call is dropped as Cancelled, unless it has been launched.
using IsAbandoned = std::function<bool()>;

// What a caller in the same process lends for one call: tensors that the kernels can reach, and a
// stream. A BufferRange with no id names one of the tensors, by its index as the offset.
struct Loan {
  struct Tensor {
    TensorType type;
    std::byte* data = nullptr;
    Strides strides;   // Only q, k and v may have other than the default.
    int64_t span = 0;  // The bytes from its first element to the end of its last.
  };

  absl::InlinedVector<Tensor, 8> tensors;
  void* stream = nullptr;
};

struct ForwardRequest {
  Operator op;
  ForwardInputs inputs;
  bool return_lse = false;
  bool return_state = false;
  Destinations into;
  IsAbandoned is_abandoned;
  uint64_t call_id = 0;
  const Loan* loan = nullptr;
};

struct BackwardRequest {
  Operator op;
  ForwardInputs inputs;
  BackwardInputs backward;
  bool return_outputs = false;
  bool return_d_bias = false;
  Destinations into;
  IsAbandoned is_abandoned;
  uint64_t call_id = 0;
  const Loan* loan = nullptr;
};

struct StepEntry {
  std::string session_id;
  int64_t position = 0;
  std::optional<int64_t> tokens;
  Authorship author;
};

struct StepRequest {
  int32_t layer = 0;
  std::vector<StepEntry> entries;
  std::optional<TensorView> q;
  std::optional<TensorView> k;
  std::optional<TensorView> v;
  std::optional<TensorView> g;
  std::optional<TensorView> beta;
  std::optional<TensorView> initial_state;
  std::optional<TensorView> sink_k;
  std::optional<TensorView> bias;
  std::optional<TensorView> alibi_slopes;
  std::optional<Operator> op;
  bool return_lse = false;
  bool return_state = false;
  Destinations into;
  IsAbandoned is_abandoned;
  uint64_t call_id = 0;
  const Loan* loan = nullptr;
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_REQUESTS_H_
