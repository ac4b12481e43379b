// The tensors that the --input arguments of `attnctl run` name.

#ifndef ATTND_CLIENT_CLI_INPUT_FILES_H_
#define ATTND_CLIENT_CLI_INPUT_FILES_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/saved_array.h"
#include "kernels/types/inputs.h"

namespace attnd::cli {

struct CallInputs {
  ForwardInputs forward;
  std::optional<BackwardInputs> backward;  // If the files have any of them.
};

// Each argument is FILE, or NAME=FILE for a file of one tensor. The tensors own their bytes, and
// each has the name of an input that a call takes, or if `chunked`, that a session does.
absl::StatusOr<FileTensors> ReadInputFiles(const std::vector<std::string>& arguments, bool chunked);

// Views of those tensors.
CallInputs InputsFrom(const FileTensors& tensors);

}  // namespace attnd::cli

#endif  // ATTND_CLIENT_CLI_INPUT_FILES_H_
