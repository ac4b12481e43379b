#include "client/cli/npy.h"

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/text.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "kernels/types/host_device.h"

namespace attnd::cli {
namespace {

constexpr size_t kMostAxes = 64;      // NumPy's own limit.
constexpr size_t kNpyAlignment = 64;  // Of the data, as NumPy writes it.
constexpr size_t kVersionBytes = 2;

// Takes the few Python literals that a header has off the front of its text.
class Literals {
 public:
  explicit Literals(absl::string_view text) : text_(absl::StripAsciiWhitespace(text)) {}

  bool done() const { return text_.empty(); }

  bool Take(absl::string_view token) {
    if (!absl::ConsumePrefix(&text_, token)) return false;
    text_ = absl::StripLeadingAsciiWhitespace(text_);
    return true;
  }

  std::optional<absl::string_view> String() {
    if (done() || (text_[0] != '\'' && text_[0] != '"')) return std::nullopt;
    const size_t end = text_.find(text_[0], 1);
    if (end == absl::string_view::npos) return std::nullopt;
    const absl::string_view quoted = text_.substr(0, end + 1);
    Take(quoted);
    return quoted.substr(1, end - 1);
  }

  std::optional<bool> Bool() {
    if (Take("True")) return true;
    return Take("False") ? std::optional(false) : std::nullopt;
  }

  std::optional<Shape> Tuple() {
    if (!Take("(")) return std::nullopt;
    Shape shape;
    for (bool more = true; !Take(")"); more = Take(",")) {
      const absl::string_view digits = text_.substr(0, text_.find_first_not_of("0123456789"));
      if (!more || shape.size() == kMostAxes || !absl::SimpleAtoi(digits, &shape.emplace_back())) {
        return std::nullopt;
      }
      Take(digits);
      Take("L");  // Python 2's long.
    }
    return shape;
  }

 private:
  absl::string_view text_;
};

// Cuts the header's text off the front of the file.
absl::StatusOr<absl::string_view> TakeNpyHeader(const std::string& name, absl::string_view& file) {
  if (!absl::ConsumePrefix(&file, kNpyMagic)) {
    return Refuse(name, " is not in NumPy's .npy format.");
  }
  const int version = file.empty() ? 1 : static_cast<uint8_t>(file[0]);
  if (version < 1 || version > 3) {
    return Refuse(name, " is in version ", version, " of the .npy format, and not 1, 2 or 3.");
  }
  const size_t start = kVersionBytes + (version == 1 ? sizeof(uint16_t) : sizeof(uint32_t));
  uint32_t length = 0;
  if (file.size() >= start) std::memcpy(&length, &file[kVersionBytes], start - kVersionBytes);
  if (file.size() < start + length) {
    return Refuse(name, " ends within its header. Is the file cut short?");
  }
  const absl::string_view header = file.substr(start, length);
  file.remove_prefix(start + length);
  return header;
}

absl::StatusOr<SavedArray> ReadNpyHeader(const std::string& name, absl::string_view header) {
  const auto damaged = [&] { return Refuse(name, " has a damaged header: ", Quoted(header), "."); };
  std::optional<absl::string_view> descr;
  std::optional<bool> fortran_order;
  std::optional<Shape> shape;
  Literals text(header);
  if (!text.Take("{")) return damaged();
  for (bool more = true; !text.Take("}"); more = text.Take(",")) {
    const absl::string_view key = text.String().value_or("");
    if (!more || !text.Take(":")) return damaged();
    if (key == "descr" && text.Take("[")) {
      return Refuse(name, " has named fields. Save each as an array of its own.");
    }
    const bool is_read = (key == "descr" && (descr = text.String())) ||
                         (key == "fortran_order" && (fortran_order = text.Bool())) ||
                         (key == "shape" && (shape = text.Tuple()));
    if (!is_read) return damaged();
  }
  if (!text.done() || !descr || descr->empty() || !fortran_order || !shape) return damaged();

  const bool big_endian = descr->front() == '>';
  if (absl::StrContains("<>|=", descr->front())) descr->remove_prefix(1);
  if (absl::StartsWith(*descr, "O")) {
    return Refuse(name, " holds pickled Python objects, such as a dict, None or a ragged list. ",
                  "Save plain arrays, as in numpy.savez(path, q=q, k=k, v=v).");
  }
  ATTND_ASSIGN_OR_RETURN(const SavedType* type, FindType(name, &SavedType::numpy, *descr));
  return SavedArray{
      .type = type, .shape = *shape, .big_endian = big_endian, .fortran_order = *fortran_order};
}

}  // namespace

absl::StatusOr<FileTensor> ParseNpy(absl::string_view file, const std::string& name) {
  ATTND_ASSIGN_OR_RETURN(const absl::string_view header, TakeNpyHeader(name, file));
  ATTND_ASSIGN_OR_RETURN(SavedArray array, ReadNpyHeader(name, header));
  array.bytes = file;
  return Decode(name, array);
}

std::string NpyHeader(const TensorView& tensor) {
  std::string text = absl::StrCat("{'descr': '<", TypeFor(tensor.dtype).numpy,
                                  "', 'fortran_order': False, 'shape': (");
  for (const int64_t extent : tensor.shape) absl::StrAppend(&text, extent, ",");
  text += ")}";
  const size_t start = kNpyMagic.size() + kVersionBytes + sizeof(uint16_t);
  const size_t length = RoundUp(start + text.size() + 1, kNpyAlignment) - start;
  text.resize(length - 1, ' ');
  const std::string version_and_length = {1, 0, static_cast<char>(length),
                                          static_cast<char>(length >> 8)};
  return absl::StrCat(kNpyMagic, version_and_length, text, "\n");
}

}  // namespace attnd::cli
