#include "common/text.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace attnd {
namespace {

struct Unit {
  absl::string_view name;
  double bytes;
};

constexpr std::array<Unit, 4> kBinaryUnits = {
    {{"TiB", 0x1p40}, {"GiB", 0x1p30}, {"MiB", 0x1p20}, {"KiB", 0x1p10}}};
constexpr std::array<Unit, 6> kOtherUnits = {
    {{"TB", 1e12}, {"GB", 1e9}, {"MB", 1e6}, {"kB", 1e3}, {"B", 1}, {"", 1}}};

// Zero if there is no such unit.
double UnitBytes(absl::string_view name) {
  for (const Unit& unit : kBinaryUnits) {
    if (absl::EqualsIgnoreCase(name, unit.name)) return unit.bytes;
  }
  for (const Unit& unit : kOtherUnits) {
    if (absl::EqualsIgnoreCase(name, unit.name)) return unit.bytes;
  }
  return 0;
}

}  // namespace

std::string FormatBytes(int64_t bytes) {
  for (const Unit& unit : kBinaryUnits) {
    const double count = static_cast<double>(bytes) / unit.bytes;
    if (count >= 1) return absl::StrFormat("%.1f %s", count, unit.name);
  }
  return absl::StrCat(bytes, " B");
}

absl::StatusOr<int64_t> ParseBytes(absl::string_view text) {
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const double unit = UnitBytes(absl::StripAsciiWhitespace(text.substr(digits)));
  double count = 0;
  if (unit == 0 || !absl::SimpleAtod(text.substr(0, digits), &count) || count * unit >= 0x1p53) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quoted(text), " is not a size. Write it like 1048576, 512MiB or 8GiB."));
  }
  return std::llround(count * unit);
}

std::string Quoted(absl::string_view text) {
  constexpr size_t kLongest = 128;
  return absl::StrCat("\"", absl::CHexEscape(text.substr(0, kLongest)),
                      text.size() > kLongest ? "..." : "", "\"");
}

}  // namespace attnd
