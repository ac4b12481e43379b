#include "common/printable.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace attnd {
namespace {

// The first and last of each run: controls, line separators, marks of direction, and surrogates.
constexpr std::array<std::pair<char32_t, char32_t>, 7> kUnprintable = {{{0, 0x1F},
                                                                        {0x7F, 0x9F},
                                                                        {0x61C, 0x61C},
                                                                        {0x200E, 0x200F},
                                                                        {0x2028, 0x202E},
                                                                        {0x2066, 0x2069},
                                                                        {0xD800, 0xDFFF}}};

// The bytes of the text's first character, or 0 if that is not valid UTF-8 or not printable.
size_t PrintableBytes(absl::string_view text) {
  constexpr std::array<char32_t, 5> kLeastOfLength = {0, 0, 0x80, 0x800, 0x10000};
  const auto first = static_cast<uint8_t>(text.front());
  const int ones = std::countl_one(first);
  const size_t bytes = std::max(ones, 1);
  if (ones == 1 || ones > 4 || bytes > text.size()) return 0;
  char32_t code = first & (0x7F >> ones);
  for (const char next : text.substr(1, bytes - 1)) {
    if ((next & 0xC0) != 0x80) return 0;
    code = code << 6 | (next & 0x3F);
  }
  const auto holds = [code](const auto& run) { return code >= run.first && code <= run.second; };
  const bool is_valid = code >= kLeastOfLength[bytes] && code <= 0x10FFFF;
  return is_valid && std::ranges::none_of(kUnprintable, holds) ? bytes : 0;
}

}  // namespace

std::string Printable(absl::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const size_t bytes = PrintableBytes(text);
    absl::StrAppend(&shown, text.substr(0, bytes));
    if (bytes == 0) absl::StrAppendFormat(&shown, "\\x%02x", static_cast<uint8_t>(text.front()));
    text.remove_prefix(std::max<size_t>(bytes, 1));
  }
  return shown;
}

std::string PrintableInQuotes(absl::string_view text) {
  return absl::StrCat("\"", absl::StrReplaceAll(Printable(text), {{"\\", "\\\\"}, {"\"", "\\\""}}),
                      "\"");
}

}  // namespace attnd
