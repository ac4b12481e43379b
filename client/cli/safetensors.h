// The safetensors format: the length of a header as 8 little-endian bytes, the header, which is
// JSON that gives each tensor's dtype, shape and range of bytes, and then those bytes.

#ifndef ATTND_CLIENT_CLI_SAFETENSORS_H_
#define ATTND_CLIENT_CLI_SAFETENSORS_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/tensor.h"

namespace attnd::cli {

using NamedTensors = std::map<std::string, TensorView>;

// The tensors point into `file`, which may be any bytes at all. InvalidArgument if it is damaged,
// or has a dtype that attnd doesn't.
absl::StatusOr<NamedTensors> ParseSafetensors(absl::string_view file);

// What comes before the tensors' bytes, which must follow in the order of their names.
std::string SafetensorsHeader(const NamedTensors& tensors);

}  // namespace attnd::cli

#endif  // ATTND_CLIENT_CLI_SAFETENSORS_H_
