// Between the three forms that bytes take: a string, a span, and a Cord of pieces.

#ifndef ATTND_COMMON_BYTES_H_
#define ATTND_COMMON_BYTES_H_

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace attnd {

inline absl::Span<const std::byte> AsBytes(absl::string_view bytes) {
  return {reinterpret_cast<const std::byte*>(bytes.data()), bytes.size()};
}

inline absl::Span<std::byte> AsWritableBytes(std::string& bytes) {
  return {reinterpret_cast<std::byte*>(bytes.data()), bytes.size()};
}

// Copies nothing. `owner`, if there is one, is kept for as long as any part of the Cord is.
inline absl::Cord Borrow(absl::Span<const std::byte> bytes, std::shared_ptr<void> owner = nullptr) {
  return absl::MakeCordFromExternal({reinterpret_cast<const char*>(bytes.data()), bytes.size()},
                                    [kept = std::move(owner)] {});
}

inline void CopyBytes(const absl::Cord& from, std::byte* to) {
  for (const absl::string_view piece : from.Chunks())
    to = std::ranges::copy(AsBytes(piece), to).out;
}

// A new Cord, and its bytes, which are for the caller to fill before it shares the Cord.
inline std::pair<absl::Cord, std::byte*> UninitializedCord(size_t size) {
  const std::shared_ptr<std::byte[]> bytes(new std::byte[size]);
  return {Borrow({bytes.get(), size}, bytes), bytes.get()};
}

}  // namespace attnd

#endif  // ATTND_COMMON_BYTES_H_
