#include "kernels/types/tensor.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/status_macros.h"

namespace attnd {

std::string DTypeName(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return "float32";
    case DType::kFloat16:
      return "float16";
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kInt32:
      return "int32";
    case DType::kBool:
      return "bool";
  }
  return "unknown";
}

std::string ShapeString(absl::Span<const int64_t> shape) {
  constexpr size_t kMostShown = 8;  // An error has to fit in a gRPC trailer.
  return absl::StrCat("[", absl::StrJoin(shape.subspan(0, kMostShown), ", "),
                      shape.size() > kMostShown ? ", ...]" : "]");
}

absl::StatusOr<int64_t> TensorBytes(std::string_view name, DType dtype,
                                    absl::Span<const int64_t> shape) {
  const auto refuse = [&](const char* fault) {
    return absl::InvalidArgumentError(
        absl::StrCat(std::string(name), " has shape ", ShapeString(shape), ", ", fault));
  };
  int64_t bytes = SizeOf(dtype);
  bool empty = false;
  for (const int64_t extent : shape) {
    if (extent < 0) return refuse("but no dimension may be negative.");
    if (extent == 0) {
      empty = true;
    } else if (__builtin_mul_overflow(bytes, extent, &bytes)) {
      return refuse("whose size overflows 64 bits.");
    }
  }
  return empty ? 0 : bytes;
}

absl::Status CheckBytes(std::string_view name, const TensorView& tensor) {
  ATTND_ASSIGN_OR_RETURN(const int64_t bytes, TensorBytes(name, tensor.dtype, tensor.shape));
  const size_t came = tensor.bytes.size() + tensor.pieces.size();
  if (tensor.buffer || static_cast<size_t>(bytes) == came) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(std::string(name), " is ", DTypeName(tensor.dtype),
                                                 " ", ShapeString(tensor.shape), ", which takes ",
                                                 bytes, " bytes, but ", came, " came."));
}

}  // namespace attnd
