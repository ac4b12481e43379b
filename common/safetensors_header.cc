#include "common/safetensors_header.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/types/host_device.h"

namespace attnd {
namespace {

constexpr std::array<std::pair<DType, const char*>, 5> kSafetensorsNames = {{
    {DType::kFloat32, "F32"},
    {DType::kFloat16, "F16"},
    {DType::kBFloat16, "BF16"},
    {DType::kInt32, "I32"},
    {DType::kBool, "BOOL"},
}};

std::string JsonString(absl::string_view text) {
  std::string json = "\"";
  for (const char c : text) {
    if (static_cast<unsigned char>(c) < ' ') {
      absl::StrAppendFormat(&json, "\\u%04x", c);
      continue;
    }
    if (c == '"' || c == '\\') json += '\\';
    json += c;
  }
  return json + '"';
}

std::string JsonObject(const std::vector<std::string>& members) {
  return absl::StrCat("{", absl::StrJoin(members, ","), "}");
}

}  // namespace

const char* SafetensorsName(DType dtype) {
  return std::ranges::find(kSafetensorsNames, dtype, &std::pair<DType, const char*>::first)->second;
}

void SafetensorsWriter::AddMetadata(absl::string_view key, absl::string_view value) {
  metadata_.push_back(absl::StrCat(JsonString(key), ":", JsonString(value)));
}

void SafetensorsWriter::AddTensor(absl::string_view name, absl::string_view dtype,
                                  const Shape& shape, int64_t bytes) {
  tensors_.push_back(absl::StrFormat(R"(%s:{"dtype":"%s","shape":[%s],"data_offsets":[%d,%d]})",
                                     JsonString(name), dtype, absl::StrJoin(shape, ","), end_,
                                     end_ + bytes));
  end_ += bytes;
}

std::string SafetensorsWriter::Json() const {
  std::vector<std::string> members = tensors_;
  if (!metadata_.empty()) {
    members.insert(members.begin(),
                   absl::StrCat(JsonString(kSafetensorsMetadata), ":", JsonObject(metadata_)));
  }
  return JsonObject(members);
}

std::string SafetensorsWriter::Header() const {
  std::string json = Json();
  const uint64_t length = RoundUp(json.size(), sizeof(length));
  json.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + json;
}

}  // namespace attnd
