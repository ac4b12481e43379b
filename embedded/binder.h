// Puts a caller's tensors in a request. The kernels use those that they can reach where they lie.

#ifndef ATTND_EMBEDDED_BINDER_H_
#define ATTND_EMBEDDED_BINDER_H_

#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "embedded/c.h"
#include "embedded/dlpack.h"
#include "kernels/status_macros.h"
#include "server/engine/requests.h"

namespace attnd::embedded {

struct Tensors {
  absl::Span<const attnd_tensor> inputs;
  absl::Span<const attnd_tensor> results;
  void* stream = nullptr;
};

// For one request, which it must outlive.
class Binder {
 public:
  explicit Binder(const DeviceInfo& device) : device_(device) {}
  Binder(const Binder&) = delete;

  template <typename Request>
  absl::Status Bind(const Tensors& tensors, Request& request) {
    request.loan = &loan_;
    loan_.stream = tensors.stream;
    for (const attnd_tensor& input : tensors.inputs) {
      ATTND_RETURN_IF_ERROR(BindInput(input, FindInput(input.name, request)));
    }
    for (const attnd_tensor& result : tensors.results) {
      ATTND_RETURN_IF_ERROR(BindResult(result, request.into));
    }
    return absl::OkStatus();
  }

  // The tensors that the kernels reach, in the order in which they came.
  Loan& loan() { return loan_; }

  // Copies out the results that a GPU couldn't write in place. It leaves those that the reply
  // needs.
  absl::Status Deliver(AttentionResult& result) const;

 private:
  struct Input {
    TensorId id{};
    std::optional<TensorView>* field = nullptr;  // Null if the request has no such input.
  };

  static Input FindInput(absl::string_view name, ForwardRequest& request);
  static Input FindInput(absl::string_view name, BackwardRequest& request);
  static Input FindInput(absl::string_view name, StepRequest& request);
  template <typename Owner, size_t N>
  static Input Find(absl::string_view name, const std::array<TensorField<Owner>, N>& fields,
                    Owner& owner);

  absl::Status BindInput(const attnd_tensor& given, Input input);
  absl::Status BindResult(const attnd_tensor& result, Destinations& into);
  bool KernelsReach(const CallerTensor& tensor) const {
    return tensor.is_on_gpu || !device_.is_gpu;
  }
  BufferRange Lend(const CallerTensor& tensor);

  const DeviceInfo& device_;
  Loan loan_;
  std::vector<std::pair<const ResultField*, CallerTensor>> host_results_;
};

}  // namespace attnd::embedded

#endif  // ATTND_EMBEDDED_BINDER_H_
