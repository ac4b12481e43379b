// Between the axes and types of a user's tensors and those of a call.

#ifndef ATTND_CLIENT_CLI_LAYOUT_H_
#define ATTND_CLIENT_CLI_LAYOUT_H_

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/cli/saved_array.h"

namespace attnd::cli {

class Layout {
 public:
  // Gives the inputs a batch axis, token-major order and a call's types, and remembers how they
  // were. What else is wrong with them is for the server to say.
  static absl::StatusOr<Layout> Adopt(FileTensors& inputs, bool head_major);

  // A warning, if adopted inputs look as if their heads and tokens had changed places. Most such
  // calls are valid, so nothing else would tell.
  std::optional<std::string> Suspect(const FileTensors& inputs) const;

  // A result, laid out as the inputs were.
  FileTensor Restore(const std::string& name, const TensorView& result) const;

  // A refusal of the call, with what it takes to match its shapes to the files'.
  absl::Status Explain(const absl::Status& error) const;

 private:
  absl::Status Arrange(const std::string& name, FileTensor& tensor);
  const char* FlagAdvice() const;

  bool head_major_ = false;
  bool unbatched_ = false;
  bool state_unbatched_ = false;
};

}  // namespace attnd::cli

#endif  // ATTND_CLIENT_CLI_LAYOUT_H_
