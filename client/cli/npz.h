// NumPy's .npz format: a zip archive with a NAME.npy for each array.

#ifndef ATTND_CLIENT_CLI_NPZ_H_
#define ATTND_CLIENT_CLI_NPZ_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/cli/saved_array.h"
#include "common/file.h"

namespace attnd::cli {

// `file` may be any bytes at all. A small one can unpack to a great deal, so it is refused if that
// would be over `most_bytes`.
absl::StatusOr<FileTensors> ParseNpz(absl::string_view file, uint64_t most_bytes);

// Uncompressed, as by numpy.savez.
absl::Status WriteNpz(const NamedTensors& tensors, ByteSink sink);

}  // namespace attnd::cli

#endif  // ATTND_CLIENT_CLI_NPZ_H_
