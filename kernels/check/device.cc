#include "kernels/check/device.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/convert.h"
#include "kernels/status_macros.h"

namespace attnd {

absl::Status CheckThatItComputes(Backend& backend) {
  // The rows are a query, two equal keys, their values and the result, which is the values' mean.
  constexpr int32_t kDim = 64;
  constexpr Geometry kGeometry{DType::kBFloat16, 1, 1, kDim, kDim};
  constexpr float kMean = 2;
  std::vector<float> rows;
  for (const float x : {1.F, 1.F, 1.F, kMean - 1, kMean + 1, 0.F}) rows.insert(rows.end(), kDim, x);
  std::vector<std::byte> bytes(rows.size() * SizeOf(kGeometry.dtype));
  FromFloats(rows.data(), std::ssize(rows), kGeometry.dtype, bytes.data());

  ATTND_ASSIGN_OR_RETURN(const Memory memory,
                         backend.Allocate(MemoryKind::kDevice, std::ssize(bytes)));
  ATTND_ASSIGN_OR_RETURN(const std::unique_ptr<Event> done, backend.NewEvent());
  const auto row = [&](int index) { return memory.get() + index * kGeometry.q_bytes(); };
  ATTND_RETURN_IF_ERROR(backend.Copy(Lane::kCompute, row(0), bytes.data(), std::ssize(bytes)));
  ATTND_RETURN_IF_ERROR(
      backend.Forward({.op = {Dense{}},
                       .geometry = kGeometry,
                       .sequences = {{.queries = 1, .keys = 2}},
                       .tensors = {.q = row(0), .k = row(1), .v = row(3), .out = row(5)}}));
  ATTND_RETURN_IF_ERROR(backend.Copy(Lane::kCompute, bytes.data(), row(5), kGeometry.out_bytes()));
  ATTND_RETURN_IF_ERROR(backend.Record(Lane::kCompute, *done));
  ATTND_RETURN_IF_ERROR(done->Wait());

  rows.resize(kDim);
  ToFloats(kGeometry.dtype, bytes.data(), kDim, rows.data());
  const auto wrong = std::find_if(rows.begin(), rows.end(), [](float x) { return x != kMean; });
  if (wrong == rows.end()) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("A test of attention gave ", *wrong, " and not ", kMean, "."));
}

}  // namespace attnd
