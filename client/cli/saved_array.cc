#include "client/cli/saved_array.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <iterator>
#include <numeric>
#include <utility>

#include "common/bytes.h"
#include "common/text.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"

namespace attnd::cli {
namespace {

static_assert(std::endian::native == std::endian::little, "Lengths and tensors are little-endian.");

// Steps through a Fortran array's elements in row-major order.
class FortranCursor {
 public:
  explicit FortranCursor(const Shape& shape)
      : shape_(shape), strides_(shape.size()), index_(shape.size()) {
    std::exclusive_scan(shape.begin(), shape.end(), strides_.begin(), int64_t{1},
                        std::multiplies());
  }

  int64_t Next() {
    const int64_t place = place_;
    for (size_t axis = shape_.size(); axis-- > 0;) {
      if (++index_[axis] < shape_[axis]) {
        place_ += strides_[axis];
        break;
      }
      place_ -= strides_[axis] * (std::exchange(index_[axis], 0) - 1);
    }
    return place;
  }

 private:
  Shape shape_;
  Shape strides_;
  Shape index_;
  int64_t place_ = 0;
};

uint64_t BitsAt(const SavedArray& array, int64_t place) {
  const int size = array.type->size;
  uint64_t bits = 0;
  std::memcpy(&bits, array.bytes.data() + place * size, size);
  return array.big_endian ? __builtin_bswap64(bits) >> (64 - 8 * size) : bits;
}

// An element's bits in its new type.
absl::StatusOr<uint32_t> Narrow(const std::string& name, const SavedType& type, uint64_t bits) {
  const auto too_large = [&](auto value) {
    return Refuse(name, " holds ", value, ", which doesn't fit ", DTypeName(type.dtype),
                  ", the type that attnd takes for ", type.name, ".");
  };
  if (type.dtype == DType::kInt32 && type.is_signed) {
    const int spare = 64 - 8 * type.size;
    const int64_t value = static_cast<int64_t>(bits << spare) >> spare;
    if (!std::in_range<int32_t>(value)) return too_large(value);
    return static_cast<uint32_t>(value);
  }
  if (type.dtype == DType::kInt32 && !std::in_range<int32_t>(bits)) return too_large(bits);
  if (type.dtype == DType::kFloat32 && type.size == sizeof(double)) {
    const auto value = std::bit_cast<double>(bits);
    const auto rounded = static_cast<float>(value);
    if (std::isinf(rounded) && !std::isinf(value)) return too_large(value);
    return std::bit_cast<uint32_t>(rounded);
  }
  return static_cast<uint32_t>(bits);
}

}  // namespace

absl::StatusOr<const SavedType*> FindType(const std::string& name, const char* SavedType::*format,
                                          absl::string_view spelling) {
  const SavedType* type = std::ranges::find(kSavedTypes, spelling, format);
  if (type != std::end(kSavedTypes)) return type;
  return Refuse(name, " has the dtype ", Quoted(spelling),
                ". Convert it to floats of 16, 32 or 64 bits, to integers or to bool.");
}

const SavedType& TypeFor(DType dtype) {
  return *std::ranges::find(kSavedTypes, dtype, &SavedType::dtype);
}

void FileTensor::Keep(std::string new_bytes) {
  storage = std::make_shared<const std::string>(std::move(new_bytes));
  bytes = AsBytes(*storage);
}

absl::StatusOr<FileTensor> Decode(const std::string& name, const SavedArray& array) {
  const SavedType& type = *array.type;
  const int size = SizeOf(type.dtype);
  ATTND_ASSIGN_OR_RETURN(const int64_t bytes, TensorBytes(name, type.dtype, array.shape));
  const int64_t count = bytes / size;
  const int64_t present = std::ssize(array.bytes) / type.size;
  if (present != count || array.bytes.size() % type.size != 0) {
    return Refuse(name, " is ", type.name, " ", ShapeString(array.shape), ", which is ", count,
                  " elements, but has ", array.bytes.size(), " bytes. ",
                  present < count ? "Is the file cut short?" : "Was more saved after it?");
  }

  FileTensor tensor{{type.dtype, array.shape, AsBytes(array.bytes)}, nullptr, type.name};
  if (&type == &TypeFor(type.dtype) && !array.big_endian && !array.fortran_order) return tensor;
  std::string converted(bytes, '\0');
  FortranCursor cursor(array.fortran_order ? array.shape : Shape());
  for (int64_t i = 0; i < count; ++i) {
    const int64_t place = array.fortran_order ? cursor.Next() : i;
    ATTND_ASSIGN_OR_RETURN(const uint32_t bits, Narrow(name, type, BitsAt(array, place)));
    std::memcpy(&converted[i * size], &bits, size);
  }
  tensor.Keep(std::move(converted));
  return tensor;
}

void SwapAxes(FileTensor& tensor, size_t axis) {
  const int64_t rows = tensor.shape[axis];
  const int64_t columns = tensor.shape[axis + 1];
  std::swap(tensor.shape[axis], tensor.shape[axis + 1]);
  if (tensor.bytes.empty()) return;

  const int64_t cell = std::accumulate(tensor.shape.begin() + axis + 2, tensor.shape.end(),
                                       int64_t{SizeOf(tensor.dtype)}, std::multiplies());
  std::string swapped;
  swapped.reserve(tensor.bytes.size());
  const auto* from = reinterpret_cast<const char*>(tensor.bytes.data());
  for (; swapped.size() < tensor.bytes.size(); from += rows * columns * cell) {
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = 0; row < rows; ++row) {
        swapped.append(from + (row * columns + column) * cell, cell);
      }
    }
  }
  tensor.Keep(std::move(swapped));
}

}  // namespace attnd::cli
