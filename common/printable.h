#ifndef ATTND_COMMON_PRINTABLE_H_
#define ATTND_COMMON_PRINTABLE_H_

#include <string>

#include "absl/strings/string_view.h"

namespace attnd {

// The text as one line of valid UTF-8 that a terminal only shows. Each byte of anything else, such
// as a line break, an escape or a mark that reverses the text after it, becomes \xNN.
std::string Printable(absl::string_view text);

// Printable, in double quotes, with its quotes and backslashes escaped. It is also a JSON string.
std::string PrintableInQuotes(absl::string_view text);

}  // namespace attnd

#endif  // ATTND_COMMON_PRINTABLE_H_
