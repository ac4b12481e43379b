// Files of tensors in the safetensors format, which common/safetensors_header.h describes.

#ifndef ATTND_CLIENT_CLI_SAFETENSORS_H_
#define ATTND_CLIENT_CLI_SAFETENSORS_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/cli/saved_array.h"

namespace attnd::cli {

// Whether the file starts as one does.
bool IsSafetensors(absl::string_view file);

// The tensors may point into `file`, which may be any bytes at all. InvalidArgument if it is
// damaged, or holds what can't be converted to attnd's types.
absl::StatusOr<FileTensors> ParseSafetensors(absl::string_view file);

// What comes before the tensors' bytes, which must follow in the order of their names.
std::string SafetensorsHeader(const NamedTensors& tensors);

}  // namespace attnd::cli

#endif  // ATTND_CLIENT_CLI_SAFETENSORS_H_
