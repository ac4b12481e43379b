// Runs a kernel with no server, on the GPU if there is one.

#include <attnd/kernels/backend.h>
#include <attnd/kernels/status_macros.h>

#include <array>
#include <iostream>

using attnd::Lane;

// With a scale of zero, each token gets the mean of the values up to its own.
absl::Status RunningMeans() {
  std::array<float, 4> values = {2, 4, 6, 8};
  auto* host = reinterpret_cast<std::byte*>(values.data());
  constexpr int64_t kBytes = sizeof(values);

  ATTND_ASSIGN_OR_RETURN(const auto backend, attnd::OpenBackend("auto"));
  ATTND_ASSIGN_OR_RETURN(const auto x, backend->Allocate(attnd::MemoryKind::kDevice, kBytes));
  ATTND_ASSIGN_OR_RETURN(const auto out, backend->Allocate(attnd::MemoryKind::kDevice, kBytes));
  ATTND_ASSIGN_OR_RETURN(const auto done, backend->NewEvent());

  attnd::ForwardCall call{.geometry = {attnd::DType::kFloat32, /*query_heads=*/1, /*kv_heads=*/1,
                                       /*key_dim=*/1, /*value_dim=*/1},
                          .sequences = {{.queries = 4, .keys = 4}},
                          .tensors = {.q = x.get(), .k = x.get(), .v = x.get(), .out = out.get()}};
  call.op.kind = attnd::Dense{.causal = true};
  call.op.scale = 0;
  ATTND_RETURN_IF_ERROR(backend->Admit(call));
  ATTND_RETURN_IF_ERROR(backend->Copy(Lane::kCompute, x.get(), host, kBytes));
  ATTND_RETURN_IF_ERROR(backend->Forward(call));
  ATTND_RETURN_IF_ERROR(backend->Copy(Lane::kCompute, host, out.get(), kBytes));
  ATTND_RETURN_IF_ERROR(backend->Record(Lane::kCompute, *done));
  ATTND_RETURN_IF_ERROR(done->Wait());

  for (const float mean : values) std::cout << mean << "\n";
  return absl::OkStatus();
}

int main() {
  const absl::Status status = RunningMeans();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
