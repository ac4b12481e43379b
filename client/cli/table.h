#ifndef ATTND_CLIENT_CLI_TABLE_H_
#define ATTND_CLIENT_CLI_TABLE_H_

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"

namespace attnd::cli {

using Rows = std::vector<std::vector<std::string>>;

// Lines up the columns of rows that all have as many.
inline std::string Table(const Rows& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) {
      absl::StrAppend(&text, row[i], std::string(widths[i] + 2 - row[i].size(), ' '));
    }
    absl::StrAppend(&text, row.back(), "\n");
  }
  return text;
}

}  // namespace attnd::cli

#endif  // ATTND_CLIENT_CLI_TABLE_H_
