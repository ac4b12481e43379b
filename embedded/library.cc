#include "embedded/library.h"

#include <filesystem>
#include <iostream>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/synchronization/mutex.h"
#include "common/bytes.h"
#include "common/text.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "server/flags.h"
#include "server/rpc/answer.h"
#include "server/rpc/convert.h"
#include "server/rpc/snapshot.h"

namespace attnd::embedded {
namespace {

template <typename Proto>
auto Decode(const absl::Cord& bytes, const rpc::Host& host)
    -> decltype(rpc::FromProto(Proto(), {})) {
  Proto proto;
  wire::Payloads payloads;
  ATTND_RETURN_IF_ERROR(wire::Decode(bytes, proto, &payloads));
  ATTND_RETURN_IF_ERROR(rpc::CheckRequest(proto, {}, host.replica()));
  return rpc::FromProto(proto, payloads);
}

template <typename Proto, typename Response, typename Method>
absl::StatusOr<absl::Cord> ComputeWith(Method method, const absl::Cord& bytes,
                                       const Tensors& tensors, const rpc::Host& host) {
  ATTND_ASSIGN_OR_RETURN(auto request, Decode<Proto>(bytes, host));
  Binder binder(host.engine.device());
  ATTND_RETURN_IF_ERROR(binder.Bind(tensors, request));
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
  const auto report = [](const absl::Status& loss) { Report(loss.message()); };
  options.hooks.on_damage = report;
  const auto on_device_full = std::make_shared<std::atomic<void (*)()>>();
  options.hooks.on_device_full = [on_device_full] {
    if (const auto callback = on_device_full->load()) callback();
  };
  ATTND_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, OpenDevice(flags));
  ATTND_ASSIGN_OR_RETURN(std::unique_ptr<Engine> engine,
                         Engine::CreateEmbedded(std::move(backend), options));
  ATTND_ASSIGN_OR_RETURN(rpc::Keyring keyring, rpc::Keyring::Load(""));
  auto library = absl::WrapUnique(new Library(std::move(engine), std::move(keyring)));
  library->on_device_full_ = on_device_full;
  if (flags.state_dir.value_or("off") == "off") return library;
  std::error_code unknown;  // The path is then empty, and is refused.
  const std::string path = std::filesystem::absolute(*flags.state_dir, unknown);
  ATTND_ASSIGN_OR_RETURN(library->state_dir_, StateDir::Open(path, /*is_default=*/false, report));
  ATTND_RETURN_IF_ERROR(
      library->state_dir_->Restore(*library->engine_, flags.server.state_bytes, absl::OkStatus));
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

absl::StatusOr<std::unique_ptr<Appender>> Library::NewAppender(const absl::Cord& request,
                                                               const Tensors& tensors) {
  ATTND_ASSIGN_OR_RETURN(StepRequest step, Decode<v1::StepRequest>(request, host_));
  return Appender::Create(std::move(step), tensors, engine_->device());
}

absl::Status Library::Append(Appender& appender, void* const* data, void* stream) {
  absl::Status status = appender.Append(*engine_, data, stream);
  if (!status.ok()) engine_->Sweep();  // As after any step that is refused.
  return status;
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
