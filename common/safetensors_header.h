// Writes the start of a safetensors file: the length of a header as 8 little-endian bytes, and the
// header, which is JSON that gives each tensor's dtype, shape and range of the bytes that follow.

#ifndef ATTND_COMMON_SAFETENSORS_HEADER_H_
#define ATTND_COMMON_SAFETENSORS_HEADER_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "kernels/types/dtype.h"
#include "kernels/types/tensor.h"

namespace attnd {

inline constexpr char kSafetensorsMetadata[] = "__metadata__";

// How a header spells the type.
const char* SafetensorsName(DType dtype);

// Every text that it is given must be UTF-8.
class SafetensorsWriter {
 public:
  void AddMetadata(absl::string_view key, absl::string_view value);
  // The tensors' bytes must follow the header in the order of these calls.
  void AddTensor(absl::string_view name, absl::string_view dtype, const Shape& shape,
                 int64_t bytes);

  std::string Json() const;
  // The JSON after its length, and padded so that the tensors' bytes are aligned.
  std::string Header() const;

 private:
  std::vector<std::string> metadata_;
  std::vector<std::string> tensors_;
  uint64_t end_ = 0;  // Unsigned, since a damaged file can describe more bytes than it can count.
};

}  // namespace attnd

#endif  // ATTND_COMMON_SAFETENSORS_HEADER_H_
