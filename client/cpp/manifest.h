// The tensors that one call sends and expects, and the place that each would have in an arena.

#ifndef ATTND_CLIENT_CPP_MANIFEST_H_
#define ATTND_CLIENT_CPP_MANIFEST_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "attnd/v1/attention_service.pb.h"
#include "common/host_tensor.h"
#include "kernels/types/inputs.h"
#include "proto/wire/tensor.h"

namespace attnd {

// It points into the caller's tensors and into the request.
class Manifest {
 public:
  struct Input {
    const TensorView& tensor;
    v1::Tensor& field;
    std::optional<int64_t> offset;  // Unless it never goes in an arena.
  };

  // A result that the caller wants in host memory.
  struct Result {
    size_t index;  // In kResultFields.
    int64_t bytes;
    int64_t offset;
  };

  // Without a `replica`, the call is for that of its buffers, if it has any.
  Manifest(std::string replica, const Destinations& into, v1::Destinations& into_field);

  template <typename Tensors, size_t N>
  void Send(const std::array<TensorField<Tensors>, N>& fields, const Tensors& tensors,
            google::protobuf::Message& message) {
    for (const auto& [id, member, name] : fields) {
      if (const std::optional<TensorView>& tensor = tensors.*member) {
        Send(name, *tensor, wire::MutableFieldNamed<v1::Tensor>(message, name));
      }
    }
  }

  // These get it wrong only for a call that the server will refuse, and say why.
  struct Wanted {
    bool out = false;
    bool lse = false;
    bool state = false;
  };
  void ExpectOutputs(const v1::LayerSpec& layer, int64_t tokens, int64_t sequences, Wanted wanted);
  void ExpectOutputs(const v1::Operator& op, const ForwardInputs& inputs, Wanted wanted);
  void ExpectGradients(const ForwardInputs& inputs, bool of_bias);

  // An error if a tensor's bytes disagree with its shape.
  const absl::Status& status() const { return status_; }
  const std::string& replica() const { return replica_; }
  const std::vector<Input>& inputs() const { return inputs_; }
  const std::vector<Result>& results() const { return results_; }
  // The caller's own buffers.
  const std::vector<std::string>& buffer_ids() const { return buffer_ids_; }
  // The caller's buffers that get results.
  absl::Span<const std::string> written_buffer_ids() const {
    return absl::MakeConstSpan(buffer_ids_).first(written_buffers_);
  }
  int64_t input_bytes() const { return input_bytes_; }
  int64_t arena_bytes() const { return arena_bytes_; }
  // A call that may overwrite its inputs could give a wrong result if it were made twice.
  bool MayOverwriteInputs() const;

  // Fills in the request's `into`: the caller's, and the rest in this arena unless its id is empty.
  void PutDestinations(const std::string& arena_id, uint64_t call_id) const;

 private:
  void Send(const char* name, const TensorView& tensor, v1::Tensor& field);
  void Expect(std::optional<HostTensor> AttentionResult::*member, DType dtype, const Shape& shape);
  void Use(const BufferRange& range);
  int64_t Reserve(int64_t bytes);

  std::string replica_;
  const Destinations& into_;
  v1::Destinations& into_field_;
  absl::Status status_;
  std::vector<Input> inputs_;
  std::vector<Result> results_;
  std::vector<std::string> buffer_ids_;
  size_t written_buffers_ = 0;
  int64_t input_bytes_ = 0;
  int64_t arena_bytes_ = 0;
};

}  // namespace attnd

#endif  // ATTND_CLIENT_CPP_MANIFEST_H_
