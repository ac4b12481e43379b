// Arrays as files hold them, and their conversion to the types and the order that attnd takes.

#ifndef ATTND_CLIENT_CLI_SAVED_ARRAY_H_
#define ATTND_CLIENT_CLI_SAVED_ARRAY_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/types/tensor.h"

namespace attnd::cli {

struct SavedType {
  const char* name;
  const char* safetensors;  // Its spelling in that format.
  const char* numpy;        // And in a .npy header, after the byte order.
  int size;
  DType dtype;  // What it becomes.
  bool is_signed = true;
};

// NumPy has no bfloat16, so that of ml_dtypes is saved as two raw bytes.
inline constexpr SavedType kSavedTypes[] = {
    {"float32", "F32", "f4", 4, DType::kFloat32},
    {"float16", "F16", "f2", 2, DType::kFloat16},
    {"bfloat16", "BF16", "V2", 2, DType::kBFloat16},
    {"int32", "I32", "i4", 4, DType::kInt32},
    {"bool", "BOOL", "b1", 1, DType::kBool},
    {"float64", "F64", "f8", 8, DType::kFloat32},
    {"int8", "I8", "i1", 1, DType::kInt32},
    {"int16", "I16", "i2", 2, DType::kInt32},
    {"int64", "I64", "i8", 8, DType::kInt32},
    {"uint8", "U8", "u1", 1, DType::kInt32, false},
    {"uint16", "U16", "u2", 2, DType::kInt32, false},
    {"uint32", "U32", "u4", 4, DType::kInt32, false},
    {"uint64", "U64", "u8", 8, DType::kInt32, false},
};

// The type that `format`, one of the two spellings, calls `spelling`.
absl::StatusOr<const SavedType*> FindType(const std::string& name, const char* SavedType::*format,
                                          absl::string_view spelling);
// The type that holds `dtype` unchanged.
const SavedType& TypeFor(DType dtype);

struct SavedArray {
  const SavedType* type = nullptr;
  Shape shape;  // With nothing negative.
  absl::string_view bytes;
  bool big_endian = false;
  bool fortran_order = false;
};

// Its bytes are those of the file, or else in `storage`.
struct FileTensor : TensorView {
  std::shared_ptr<const std::string> storage;
  const char* saved_as = "";  // The name of its type in the file.

  void Keep(std::string new_bytes);
};

using FileTensors = std::map<std::string, FileTensor>;
using NamedTensors = std::map<std::string, TensorView>;

// Copies only what must change. InvalidArgument, about `name`, if the bytes don't match the shape
// or a value is too large for its new type.
absl::StatusOr<FileTensor> Decode(const std::string& name, const SavedArray& array);

// Exchanges an axis with the next, and reorders the bytes to match.
void SwapAxes(FileTensor& tensor, size_t axis);

}  // namespace attnd::cli

#endif  // ATTND_CLIENT_CLI_SAVED_ARRAY_H_
