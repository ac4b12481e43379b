#include "client/cli/tensor_file.h"

#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "client/cli/npy.h"
#include "client/cli/npz.h"
#include "client/cli/safetensors.h"
#include "common/file.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"

namespace attnd::cli {
namespace {

absl::string_view CharsOf(const TensorView& tensor) {
  return {reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size()};
}

}  // namespace

absl::StatusOr<FileTensors> ParseTensorFile(absl::string_view file, const std::string& npy_name,
                                            uint64_t most_bytes) {
  if (absl::StartsWith(file, kNpyMagic)) {
    ATTND_ASSIGN_OR_RETURN(FileTensor tensor, ParseNpy(file));
    return FileTensors{{npy_name, std::move(tensor)}};
  }
  // This format starts with a length, which may look like either of the next two.
  if (IsSafetensors(file)) return ParseSafetensors(file);
  if (absl::StartsWith(file, "PK")) return ParseNpz(file, most_bytes);
  return Refuse(file.empty()        ? "it is empty"
                : file[0] == '\x80' ? "it is a pickle, which only Python can read"
                                    : "it is not a .safetensors, .npz or .npy file",
                ". Save the tensors with safetensors.torch.save_file, numpy.savez or numpy.save.");
}

absl::Status CheckOutputName(const std::string& path, bool with_gradients) {
  if (absl::EndsWithIgnoreCase(path, ".pt") || absl::EndsWithIgnoreCase(path, ".pth")) {
    return Refuse("--output can't be in the format of torch.save. Name a .safetensors file, and ",
                  "read it with safetensors.torch.load_file.");
  }
  if (with_gradients && absl::EndsWithIgnoreCase(path, ".npy")) {
    return Refuse("--output is a .npy file, which has room for out alone, but the inputs ask for ",
                  "gradients. Name a .npz or .safetensors file.");
  }
  return absl::OkStatus();
}

absl::Status WriteTensorFile(const std::string& path, const NamedTensors& tensors) {
  if (absl::EndsWithIgnoreCase(path, ".npz")) {
    return WriteFile(path, [&](ByteSink sink) { return WriteNpz(tensors, sink); });
  }
  if (absl::EndsWithIgnoreCase(path, ".npy")) {
    const auto out = tensors.find("out");
    if (out == tensors.end()) return absl::InternalError("The server sent no out.");
    return WriteFile(path, {NpyHeader(out->second), CharsOf(out->second)});
  }
  const std::string header = SafetensorsHeader(tensors);
  std::vector<absl::string_view> pieces = {header};
  for (const auto& [name, tensor] : tensors) pieces.push_back(CharsOf(tensor));
  return WriteFile(path, pieces);
}

}  // namespace attnd::cli
