#include "embedded/library.h"

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <map>
#include <type_traits>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/synchronization/mutex.h"
#include "common/bytes.h"
#include "common/text.h"
#include "embedded/dlpack.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "server/flags.h"
#include "server/rpc/answer.h"
#include "server/rpc/convert.h"
#include "server/rpc/snapshot.h"

namespace attnd::embedded {
namespace {

// Puts a caller's tensors in a request. The kernels use those that they can reach where they lie.
class Binder {
 public:
  Binder(const Tensors& tensors, const DeviceInfo& device) : tensors_(tensors), device_(device) {
    loan_.stream = tensors.stream;
  }

  template <typename Request>
  absl::Status Bind(Request& request) {
    request.loan = &loan_;
    for (const attnd_tensor& input : tensors_.inputs) {
      ATTND_RETURN_IF_ERROR(BindInput(input, FindInput(input.name, request)));
    }
    for (const attnd_tensor& result : tensors_.results) {
      ATTND_RETURN_IF_ERROR(BindResult(result, request.into));
    }
    return absl::OkStatus();
  }

  // Copies out the results that a GPU couldn't write in place. It leaves those that the reply
  // needs.
  absl::Status Deliver(AttentionResult& result) const {
    for (const auto& [field, to] : host_results_) {
      const std::optional<HostTensor> from = std::exchange(result.*field->member, std::nullopt);
      if (!from || from->dtype != to.type.dtype || from->shape != to.type.shape) {
        return Refuse("The call ran, but has no ", field->name, " of that type and shape.");
      }
      std::ranges::copy(AsBytes(from->bytes), to.bytes.begin());
    }
    for (const ResultField& field : kResultFields) {
      std::optional<HostTensor>& tensor = result.*field.member;
      if (tensor && tensor->buffer && tensor->buffer->buffer_id.empty()) tensor.reset();
    }
    return absl::OkStatus();
  }

 private:
  template <typename Owner, size_t N>
  static std::optional<TensorView>* Find(absl::string_view name,
                                         const std::array<TensorField<Owner>, N>& fields,
                                         Owner& owner) {
    for (const auto& [field, member] : fields) {
      if (name == field) return &(owner.*member);
    }
    return nullptr;
  }

  static std::optional<TensorView>* FindInput(absl::string_view name, ForwardRequest& request) {
    return Find(name, kForwardFields, request.inputs);
  }
  static std::optional<TensorView>* FindInput(absl::string_view name, BackwardRequest& request) {
    std::optional<TensorView>* found = Find(name, kForwardFields, request.inputs);
    return found != nullptr ? found : Find(name, kBackwardFields, request.backward);
  }
  static std::optional<TensorView>* FindInput(absl::string_view name, StepRequest& request) {
    return Find(name, kStepFields<StepRequest>, request);
  }

  absl::Status BindInput(const attnd_tensor& input, std::optional<TensorView>* field) {
    if (field == nullptr || field->has_value()) {
      return Refuse("The call takes no input ", Quoted(input.name), ", or has it already.");
    }
    ATTND_ASSIGN_OR_RETURN(const CallerTensor tensor, FromDlpack(input, device_));
    const bool is_index = std::ranges::any_of(kIndexFields, [&](const auto& index) {
      return absl::string_view(input.name) == index.name;
    });
    if (is_index && tensor.is_on_gpu) return Refuse(input.name, " must be in host memory.");
    TensorView& view = field->emplace(TensorView{tensor.type.dtype, tensor.type.shape});
    if (is_index || !KernelsReach(tensor)) {
      view.bytes = tensor.bytes;
    } else {
      view.buffer = Lend(tensor);
    }
    return absl::OkStatus();
  }

  absl::Status BindResult(const attnd_tensor& result, Destinations& into) {
    const auto* const field =
        std::ranges::find(kResultFields, absl::string_view(result.name), &ResultField::name);
    if (field == kResultFields.end() || into.*field->destination) {
      return Refuse("The call has no result ", Quoted(result.name), ", or a place for it already.");
    }
    ATTND_ASSIGN_OR_RETURN(const CallerTensor tensor, FromDlpack(result, device_));
    if (KernelsReach(tensor)) {
      into.*field->destination = Lend(tensor);
    } else {
      host_results_.emplace_back(field, tensor);
    }
    return absl::OkStatus();
  }

  bool KernelsReach(const CallerTensor& tensor) const {
    return tensor.is_on_gpu || !device_.is_gpu;
  }

  BufferRange Lend(const CallerTensor& tensor) {
    loan_.tensors.push_back({tensor.type, tensor.bytes.data()});
    return {.offset = std::ssize(loan_.tensors) - 1};
  }

  const Tensors& tensors_;
  const DeviceInfo& device_;
  Loan loan_;
  std::vector<std::pair<const ResultField*, CallerTensor>> host_results_;
};

template <typename Proto, typename Response, typename Method>
absl::StatusOr<absl::Cord> ComputeWith(Method method, const absl::Cord& bytes,
                                       const Tensors& tensors, const rpc::Host& host) {
  Proto proto;
  wire::Payloads payloads;
  ATTND_RETURN_IF_ERROR(wire::Decode(bytes, proto, &payloads));
  ATTND_RETURN_IF_ERROR(rpc::CheckRequest(proto, {}, host.replica()));
  ATTND_ASSIGN_OR_RETURN(auto request, rpc::FromProto(proto, payloads));
  Binder binder(tensors, host.engine.device());
  ATTND_RETURN_IF_ERROR(binder.Bind(request));
  absl::StatusOr<AttentionResult> result = (host.engine.*method)(std::move(request));
  if (!result.ok()) {
    host.engine.Sweep();  // The pool may have grown in vain, by all of the GPU's free memory.
    return result.status();
  }
  ATTND_RETURN_IF_ERROR(binder.Deliver(*result));
  wire::Payloads reply_payloads;
  return wire::Encode(rpc::ResponseOf<Response>(*result, reply_payloads), &reply_payloads);
}

// An embedded engine has no log of its own.
void Report(absl::string_view line) { std::cerr << absl::StrCat("attnd: ", line, "\n"); }

}  // namespace

absl::StatusOr<std::unique_ptr<Library>> Library::Open(const std::vector<std::string>& arguments) {
  ATTND_ASSIGN_OR_RETURN(const Flags flags, ParseEngineFlags(arguments));
  const KeepCurrentGpu keep(flags.device != "cpu");
  // Debian builds Abseil with this debugging aid on, and it puts every lock through a global one.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  EngineOptions options = flags.server.engine;
  options.hooks.on_expiry = [](const Expiry& expiry) { Report(expiry.ToString()); };
  ATTND_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, OpenDevice(flags));
  ATTND_ASSIGN_OR_RETURN(std::unique_ptr<Engine> engine,
                         Engine::CreateEmbedded(std::move(backend), options));
  ATTND_ASSIGN_OR_RETURN(rpc::Keyring keyring, rpc::Keyring::Load(""));
  auto library = absl::WrapUnique(new Library(std::move(engine), std::move(keyring)));
  if (flags.state_dir.value_or("off") == "off") return library;
  const auto report = [](const absl::Status& loss) { Report(loss.message()); };
  std::error_code unknown;  // The path is then empty, and is refused.
  const std::string path = std::filesystem::absolute(*flags.state_dir, unknown);
  ATTND_ASSIGN_OR_RETURN(library->state_dir_, StateDir::Open(path, /*is_default=*/false, report));
  ATTND_RETURN_IF_ERROR(library->state_dir_->Restore(*library->engine_, absl::OkStatus));
  return library;
}

Library::Library(std::unique_ptr<Engine> engine, rpc::Keyring keyring)
    : engine_(std::move(engine)), host_{*engine_, metrics_, std::move(keyring)} {}

absl::Status Library::Save() {
  absl::Status saved;
  absl::call_once(saving_, [&] {
    if (!state_dir_) return;
    engine_->sessions().StopExpiry();
    saved = state_dir_->Save(*engine_, [](const std::string& /*id*/) {});
    state_dir_->Unlock();
  });
  return saved;
}

absl::StatusOr<absl::Cord> Library::Call(absl::string_view method, const absl::Cord& request) {
  absl::StatusOr<absl::Cord> reply = Refuse("There is no method ", Quoted(method), ".");
  rpc::ForEachUnaryMethod([&]<typename Request>(absl::string_view path, Request* /*type*/) {
    if (path.substr(path.rfind('/') + 1) == method)
      reply = rpc::Answer<Request>(request, host_, {}, {});
  });
  engine_->Sweep();
  return reply;
}

absl::StatusOr<absl::Cord> Library::Compute(absl::string_view method, const absl::Cord& request,
                                            const Tensors& tensors) {
  if (method == "Step") {
    return ComputeWith<v1::StepRequest, v1::StepResponse>(&Engine::Step, request, tensors, host_);
  }
  if (method == "Forward") {
    return ComputeWith<v1::ForwardRequest, v1::ForwardResponse>(&Engine::Forward, request, tensors,
                                                                host_);
  }
  if (method == "Backward") {
    return ComputeWith<v1::BackwardRequest, v1::BackwardResponse>(&Engine::Backward, request,
                                                                  tensors, host_);
  }
  return Refuse("The method is ", Quoted(method), ", but must be Forward, Backward or Step.");
}

absl::Status Library::Export(const absl::Cord& request, ByteSink sink) {
  ATTND_ASSIGN_OR_RETURN(const DetachedSession frozen, rpc::FreezeForExport(request, host_, {}));
  return rpc::WriteSnapshot(*engine_, *frozen, sink);
}

absl::StatusOr<absl::Cord> Library::Import(ByteSource source) {
  const absl::StatusOr<v1::ImportSessionResponse> response = rpc::Import(source, host_, {});
  engine_->Sweep();
  if (!response.ok()) return response.status();
  return wire::Encode(*response);
}

}  // namespace attnd::embedded
