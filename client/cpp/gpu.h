// One of the client's own GPUs, through a driver that is opened only if it is asked for. So the
// client builds without CUDA, and runs without a GPU.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_CLIENT_CPP_GPU_H_
#define ATTND_CLIENT_CPP_GPU_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/types/file_descriptor.h"

namespace attnd {

// Null if there is no driver, or no such function in it.
void* FindCudaFunction(const char* name);

// Calls a function of cuda.h. Nothing checks the arguments, whose types must be exactly its own.
template <typename... Arguments>
absl::Status CallCuda(const char* name, Arguments... arguments) {
  auto* function = reinterpret_cast<int (*)(Arguments...)>(FindCudaFunction(name));
  if (function == nullptr) return absl::FailedPreconditionError("There is no CUDA driver here.");
  const int error = function(arguments...);
  if (error == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(name + (" failed with CUDA error " + std::to_string(error)));
}

// Its errors are FailedPrecondition.
class Gpu : public std::enable_shared_from_this<Gpu> {
 public:
  // `index` is as for cudaSetDevice.
  static absl::StatusOr<std::shared_ptr<Gpu>> Open(int index);
  ~Gpu();

  // As `GetServerInfoResponse.gpu_uuid`.
  const std::string& uuid() const { return uuid_; }

  // Runs `work` in the GPU's primary context, which is the one that the CUDA runtime uses.
  absl::Status InContext(absl::FunctionRef<absl::Status()> work) const;
  // Maps a device buffer's file there, for as long as the result lasts.
  absl::StatusOr<std::shared_ptr<std::byte>> Map(const FileDescriptor& file, size_t bytes) const;

 private:
  Gpu() = default;

  int device_ = 0;
  void* context_ = nullptr;
  std::string uuid_;
};

// Pinned host memory through which a GPU's bytes cross, on a stream of its own. Its copies block.
// One thread at a time may use it.
class BounceBuffer {
 public:
  static absl::StatusOr<std::unique_ptr<BounceBuffer>> Create(int gpu, size_t bytes);
  BounceBuffer(const BounceBuffer&) = delete;
  ~BounceBuffer();

  std::byte* data() const { return data_; }
  absl::Status CopyFromGpu(const std::byte* from, size_t bytes) { return Copy(data_, from, bytes); }
  absl::Status CopyToGpu(std::byte* to, size_t bytes) { return Copy(to, data_, bytes); }

 private:
  BounceBuffer() = default;

  absl::Status Copy(std::byte* to, const std::byte* from, size_t bytes);

  std::shared_ptr<Gpu> gpu_;
  std::byte* data_ = nullptr;
  void* stream_ = nullptr;
};

}  // namespace attnd

#endif  // ATTND_CLIENT_CPP_GPU_H_
