// NumPy's .npy format: a magic string, a version, the length of a header, the header, which is a
// Python dict of one array's dtype, order and shape, and then that array's bytes.

#ifndef ATTND_CLIENT_CLI_NPY_H_
#define ATTND_CLIENT_CLI_NPY_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/cli/saved_array.h"

namespace attnd::cli {

inline constexpr absl::string_view kNpyMagic = "\x93NUMPY";

// The tensor may point into `file`, which may be any bytes at all. Errors call it `name`.
absl::StatusOr<FileTensor> ParseNpy(absl::string_view file, const std::string& name = "its array");

// What comes before the tensor's bytes.
std::string NpyHeader(const TensorView& tensor);

}  // namespace attnd::cli

#endif  // ATTND_CLIENT_CLI_NPY_H_
