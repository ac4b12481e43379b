// Files of tensors in any of the three formats: .safetensors, .npz and .npy.

#ifndef ATTND_CLIENT_CLI_TENSOR_FILE_H_
#define ATTND_CLIENT_CLI_TENSOR_FILE_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/cli/saved_array.h"

namespace attnd::cli {

// Tells the format by its first bytes. The tensors may point into `file`, which may be any bytes at
// all. The array of a .npy file is called `npy_name`, and a .npz may unpack to `most_bytes`.
// Converting a tensor takes at most four times its bytes.
absl::StatusOr<FileTensors> ParseTensorFile(absl::string_view file, const std::string& npy_name,
                                            uint64_t most_bytes);

// Whether a file of this name can take the results.
absl::Status CheckOutputName(const std::string& path, bool with_gradients);

// Tells the format by its name, and is safetensors by default. A .npy file gets only `out`.
absl::Status WriteTensorFile(const std::string& path, const NamedTensors& tensors);

}  // namespace attnd::cli

#endif  // ATTND_CLIENT_CLI_TENSOR_FILE_H_
