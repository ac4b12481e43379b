#include "client/cli/layout.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/check/refuse.h"
#include "kernels/check/tensor.h"
#include "kernels/status_macros.h"
#include "kernels/types/inputs.h"

namespace attnd::cli {
namespace {

// Few models have more.
constexpr int64_t kUsualHeads = 64;

enum class Role : uint8_t { kPerToken, kState, kIndices, kBlockMap, kOfScores };

Role RoleOf(const std::string& name) {
  if (name == "block_map") return Role::kBlockMap;
  if (absl::EndsWith(name, "bias") || name == "alibi_slopes") return Role::kOfScores;
  const auto* const entry = std::ranges::find(kTensorTable, name, &TensorEntry::name);
  if (entry != kTensorTable.end() && IsIndices(entry->id)) return Role::kIndices;
  return absl::EndsWith(name, "state") ? Role::kState : Role::kPerToken;
}

absl::Status MakeBool(FileTensor& map) {
  std::string marks;
  for (const int32_t value : CopyElements<int32_t>(map)) {
    if (value != 0 && value != 1) {
      return Refuse("block_map holds ", value, ", but must mark each block with 0 or 1, and not ",
                    "list the blocks' numbers.");
    }
    marks += static_cast<char>(value);
  }
  map.dtype = DType::kBool;
  map.Keep(std::move(marks));
  return absl::OkStatus();
}

// The server would name the converted type, which is not the one that the user saved.
absl::Status AdoptType(const std::string& name, FileTensor& tensor) {
  const auto must = [&](const char* what) {
    return Refuse(name, " is ", tensor.saved_as, ", but must hold ", what, ".");
  };
  if (RoleOf(name) == Role::kIndices) {
    return tensor.dtype == DType::kInt32 ? absl::OkStatus() : must("integers");
  }
  if (RoleOf(name) == Role::kBlockMap) {
    if (IsFloat(tensor.dtype)) return must("bools, or the integers 0 and 1");
    return tensor.dtype == DType::kBool ? absl::OkStatus() : MakeBool(tensor);
  }
  if (IsFloat(tensor.dtype)) return absl::OkStatus();
  return must(absl::EndsWith(tensor.saved_as, "int16")
                  ? "floats. If these are the bits of bfloat16, save them as x.view(\"V2\")"
                  : "floats");
}

}  // namespace

absl::StatusOr<Layout> Layout::Adopt(FileTensors& inputs, bool head_major) {
  Layout layout;
  layout.head_major_ = head_major;
  if (const auto q = inputs.find("q"); q != inputs.end()) {
    const Shape& shape = q->second.shape;
    if (shape.size() != 3 && shape.size() != 4) {
      return Refuse("q has shape ", ShapeString(shape), ", but must be [batch, ",
                    head_major ? "heads, tokens" : "tokens, heads",
                    ", dim], with or without the batch.");
    }
    layout.unbatched_ = shape.size() == 3;
  }
  layout.state_unbatched_ = layout.unbatched_ && !inputs.contains("cu_seqlens");
  for (auto& [name, tensor] : inputs) {
    ATTND_RETURN_IF_ERROR(AdoptType(name, tensor));
    ATTND_RETURN_IF_ERROR(layout.Arrange(name, tensor));
  }
  return layout;
}

absl::Status Layout::Arrange(const std::string& name, FileTensor& tensor) {
  const Role role = RoleOf(name);
  Shape& shape = tensor.shape;
  if (role == Role::kState && shape.size() == 4) state_unbatched_ = false;
  if (role == Role::kPerToken && unbatched_ && shape.size() == 4) {
    return Refuse(name, " has shape ", ShapeString(shape), ", but q has no batch axis. Save both ",
                  "with one, or both without.");
  }
  const bool has_rows = role == Role::kState || name == "key_ranges";
  if (unbatched_ && (role == Role::kPerToken || (has_rows && shape.size() == 3))) {
    shape.insert(shape.begin(), 1);
  }
  if (head_major_ && role == Role::kPerToken && shape.size() > kHeadAxis) {
    SwapAxes(tensor, kTokenAxis);
  }
  return absl::OkStatus();
}

std::optional<std::string> Layout::Suspect(const FileTensors& inputs) const {
  const auto k = inputs.find("k");
  if (k == inputs.end() || k->second.shape.size() != 4) return std::nullopt;
  const int64_t tokens = k->second.shape[kTokenAxis];
  const int64_t heads = k->second.shape[kHeadAxis];
  if (heads <= std::max(tokens, kUsualHeads)) return std::nullopt;
  return absl::StrCat("k is read as ", tokens, " tokens of ", heads, " heads.", kLayoutHint,
                      FlagAdvice());
}

FileTensor Layout::Restore(const std::string& name, const TensorView& result) const {
  FileTensor tensor{result};
  if (RoleOf(name) == Role::kOfScores) return tensor;
  const bool is_state = RoleOf(name) == Role::kState;
  if (head_major_ && !is_state) SwapAxes(tensor, kTokenAxis);
  if (is_state ? state_unbatched_ : unbatched_) tensor.shape.erase(tensor.shape.begin());
  return tensor;
}

absl::Status Layout::Explain(const absl::Status& error) const {
  if (!absl::IsInvalidArgument(error)) return error;
  std::string message(error.message());
  if (absl::EndsWith(message, kLayoutHint)) {
    message += FlagAdvice();
  } else if ((head_major_ || unbatched_) && absl::StrContains(message, '[')) {
    message += " (These shapes are after attnctl has made yours [batch, tokens, heads, ...].)";
  }
  return Refuse(message);
}

const char* Layout::FlagAdvice() const {
  return head_major_ ? " If your files aren't, drop --head-major." : " Pass --head-major.";
}

}  // namespace attnd::cli
