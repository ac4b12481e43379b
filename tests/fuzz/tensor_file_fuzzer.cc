// attnctl's readers of .safetensors, .npz and .npy give whole tensors, or say what is wrong.

#include <string>

#include "client/cli/tensor_file.h"
#include "common/text.h"
#include "tests/fuzz/fuzzer.h"

namespace attnd::test {

void Fuzz(absl::string_view input) {
  const absl::StatusOr<cli::FileTensors> tensors = cli::ParseTensorFile(input, "q", kMiB);
  if (!tensors.ok()) return Require(!tensors.status().message().empty(), "An error has words.");
  for (const auto& [name, tensor] : *tensors) {
    // The copy reads every byte.
    const std::string bytes(reinterpret_cast<const char*>(tensor.bytes.data()),
                            tensor.bytes.size());
    const absl::StatusOr<int64_t> wanted = TensorBytes(name.c_str(), tensor.dtype, tensor.shape);
    Require(wanted.ok() && *wanted == std::ssize(bytes), "A tensor has the bytes of its shape.");
  }
}

}  // namespace attnd::test
