#include "client/cli/safetensors.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "common/safetensors_header.h"
#include "common/text.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "nlohmann/json.hpp"

namespace attnd::cli {
namespace {

using Json = nlohmann::json;

constexpr size_t kLengthBytes = 8;
constexpr uint64_t kLongestHeader = 100'000'000;  // The format's own limit.

// Cuts the header off the front of the file.
absl::StatusOr<Json> TakeHeader(absl::string_view& file) {
  if (!IsSafetensors(file)) {
    return Refuse("it is not a safetensors file. Save it with safetensors.torch.save_file.");
  }
  uint64_t length = 0;
  std::memcpy(&length, file.data(), kLengthBytes);
  file.remove_prefix(kLengthBytes);
  if (length > std::min<uint64_t>(file.size(), kLongestHeader)) {
    return Refuse("its header claims ", length, " bytes, and ", file.size(),
                  " follow. Is the file cut short?");
  }

  std::set<std::string> names;
  std::optional<std::string> repeated;
  const auto note_name = [&](int depth, Json::parse_event_t event, const Json& key) {
    if (depth == 1 && event == Json::parse_event_t::key &&
        !names.insert(key.get<std::string>()).second) {
      repeated = key.get<std::string>();
    }
    return true;
  };
  Json header = Json::parse(file.begin(), file.begin() + length, note_name,
                            /*allow_exceptions=*/false);
  if (!header.is_object()) return Refuse("its header is not valid JSON.");
  if (repeated) return Refuse("its header names ", Quoted(*repeated), " twice.");
  file.remove_prefix(length);
  return header;
}

// Nothing, unless the field is a list of whole numbers that are not negative.
std::optional<Shape> ReadCounts(const Json& entry, const char* field) {
  const auto list = entry.find(field);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  Shape counts;
  for (const Json& count : *list) {
    if (!count.is_number_unsigned() ||
        count.get<uint64_t>() > uint64_t{std::numeric_limits<int64_t>::max()}) {
      return std::nullopt;
    }
    counts.push_back(count.get<int64_t>());
  }
  return counts;
}

absl::StatusOr<const SavedType*> ReadType(const std::string& name, const Json& entry) {
  const auto field = entry.find("dtype");
  if (field == entry.end() || !field->is_string()) return Refuse(name, " has no dtype.");
  return FindType(name, &SavedType::safetensors, field->get<std::string>());
}

absl::StatusOr<SavedArray> ReadEntry(const std::string& name, const Json& entry,
                                     absl::string_view data) {
  ATTND_ASSIGN_OR_RETURN(const SavedType* type, ReadType(name, entry));
  const std::optional<Shape> shape = ReadCounts(entry, "shape");
  const std::optional<Shape> range = ReadCounts(entry, "data_offsets");
  if (!shape) return Refuse(name, " has no valid shape.");
  if (!range || range->size() != 2 || range->front() > range->back()) {
    return Refuse(name, " has no valid data_offsets.");
  }
  if (range->back() > std::ssize(data)) {
    return Refuse(name, " ends at byte ", range->back(), " of the data, which has ", data.size(),
                  ". Is the file cut short?");
  }
  return SavedArray{type, *shape, data.substr(range->front(), range->back() - range->front())};
}

// The format has the tensors fill the data, with no gap or overlap.
absl::Status CheckFilled(const std::map<std::string, SavedArray>& arrays, absl::string_view data) {
  std::vector<std::pair<const char*, const char*>> ranges;
  ranges.reserve(arrays.size());
  for (const auto& [name, array] : arrays)
    ranges.emplace_back(array.bytes.begin(), array.bytes.end());
  std::ranges::sort(ranges);
  const char* next = data.begin();
  const char* const last = data.end();
  for (const auto& [begin, end] : ranges) {
    if (begin != next) return Refuse("its tensors overlap or leave a gap, so it is damaged.");
    next = end;
  }
  if (next != last) return Refuse("it has ", last - next, " bytes after its last tensor.");
  return absl::OkStatus();
}

}  // namespace

bool IsSafetensors(absl::string_view file) {
  return file.size() > kLengthBytes && file[kLengthBytes] == '{';
}

absl::StatusOr<FileTensors> ParseSafetensors(absl::string_view file) {
  ATTND_ASSIGN_OR_RETURN(const Json header, TakeHeader(file));
  const auto called = [](const std::string& key) { return "tensor " + Quoted(key); };
  std::map<std::string, SavedArray> arrays;
  for (const auto& entry : header.items()) {
    if (entry.key() == kSafetensorsMetadata) continue;
    ATTND_ASSIGN_OR_RETURN(arrays[entry.key()],
                           ReadEntry(called(entry.key()), entry.value(), file));
  }
  // First, so that no byte is converted twice.
  ATTND_RETURN_IF_ERROR(CheckFilled(arrays, file));
  FileTensors tensors;
  for (const auto& [key, array] : arrays) {
    ATTND_ASSIGN_OR_RETURN(tensors[key], Decode(called(key), array));
  }
  return tensors;
}

std::string SafetensorsHeader(const NamedTensors& tensors) {
  SafetensorsWriter writer;
  for (const auto& [name, tensor] : tensors) {
    writer.AddTensor(name, SafetensorsName(tensor.dtype), tensor.shape, std::ssize(tensor.bytes));
  }
  return writer.Header();
}

}  // namespace attnd::cli
