#include "client/cli/input_files.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <system_error>
#include <utility>

#include "absl/strings/str_join.h"
#include "client/cli/tensor_file.h"
#include "common/file.h"
#include "common/text.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"

namespace attnd::cli {
namespace {

// What a session takes.
constexpr std::array<const char*, 8> kStepTensors = {
    "q", "k", "v", "g", "beta", "initial_state", "bias", "alibi_slopes"};

struct InputArgument {
  std::optional<std::string> name;
  std::string path;
};

InputArgument SplitArgument(const std::string& text) {
  const size_t sign = text.find_first_of("=/");
  std::error_code missing;
  // A path may have the sign too, as in lr=0.1/in.npz.
  if (sign == std::string::npos || text[sign] != '=' || std::filesystem::exists(text, missing)) {
    return {.path = text};
  }
  return {text.substr(0, sign), text.substr(sign + 1)};
}

absl::Status CheckInputName(const std::string& name, bool chunked) {
  if (std::ranges::count(kForwardFields, name, &TensorField<ForwardInputs>::name) == 0 &&
      std::ranges::count(kBackwardFields, name, &TensorField<BackwardInputs>::name) == 0) {
    const auto put_name = [](std::string* out, const auto& field) { *out += field.name; };
    return Refuse("it holds the unknown tensor ", Quoted(name), ". Name each, as in ",
                  "numpy.savez(path, q=q, k=k, v=v), or for a file of one, --input q=FILE. ",
                  "The inputs are ", absl::StrJoin(kForwardFields, ", ", put_name),
                  "; and for gradients ", absl::StrJoin(kBackwardFields, ", ", put_name), ".");
  }
  if (chunked && std::ranges::count(kStepTensors, name) == 0) {
    return Refuse("it holds ", name, ", and a session takes only ",
                  absl::StrJoin(kStepTensors, ", "),
                  ". Remove that tensor, or run without --chunks.");
  }
  return absl::OkStatus();
}

absl::Status AddTensors(const InputArgument& argument, std::string bytes, bool chunked,
                        FileTensors& all) {
  const auto file = std::make_shared<const std::string>(std::move(bytes));
  const uint64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  ATTND_ASSIGN_OR_RETURN(
      FileTensors tensors,
      ParseTensorFile(*file, std::filesystem::path(argument.path).stem(), memory / 2));
  if (tensors.empty()) return Refuse("it holds no tensors.");
  if (argument.name && tensors.size() > 1) {
    return Refuse("it holds ", tensors.size(), " tensors, and NAME=FILE is for a file of one. ",
                  "Give the file alone, and its tensors keep their names.");
  }
  for (auto& [saved_name, tensor] : tensors) {
    const std::string name = argument.name.value_or(saved_name);
    ATTND_RETURN_IF_ERROR(CheckInputName(name, chunked));
    if (tensor.storage == nullptr) tensor.storage = file;
    if (!all.emplace(name, std::move(tensor)).second) {
      return Refuse("it holds ", name, ", and so does an earlier --input.");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<FileTensors> ReadInputFiles(const std::vector<std::string>& arguments,
                                           bool chunked) {
  FileTensors tensors;
  for (const std::string& text : arguments) {
    const InputArgument argument = SplitArgument(text);
    ATTND_ASSIGN_OR_RETURN(std::string bytes, ReadFile(argument.path));
    const absl::Status status = AddTensors(argument, std::move(bytes), chunked, tensors);
    if (!status.ok()) return Refuse(text, ": ", status.message());
  }
  return tensors;
}

CallInputs InputsFrom(const FileTensors& tensors) {
  CallInputs inputs;
  for (const auto& [id, member, name] : kForwardFields) {
    if (tensors.contains(name)) inputs.forward.*member = tensors.at(name);
  }
  for (const auto& [id, member, name] : kBackwardFields) {
    if (!tensors.contains(name)) continue;
    if (!inputs.backward) inputs.backward.emplace();
    (*inputs.backward).*member = tensors.at(name);
  }
  return inputs;
}

}  // namespace attnd::cli
