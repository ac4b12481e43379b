// Short names for what the kernel tests build again and again.

#ifndef ATTND_TESTS_KERNELS_SHAPES_H_
#define ATTND_TESTS_KERNELS_SHAPES_H_

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/backend.h"
#include "kernels/operator.h"
#include "kernels/types/tensor.h"

namespace attnd::kernel_test {

inline Operator Causal(Window window = {}) { return {Dense{.causal = true, .window = window}}; }

inline Geometry Heads(int32_t query_heads, int32_t kv_heads, int32_t dim = 128,
                      DType dtype = DType::kBFloat16) {
  return {dtype, query_heads, kv_heads, dim, dim};
}

// One geometry for each kernel, some of which pad their dims. The CPU has but one, and takes the
// first few for their types and odd dims.
inline std::vector<Geometry> EveryKernel(const Backend& backend, int32_t query_heads,
                                         int32_t kv_heads) {
  std::vector<Geometry> all;
  const auto add = [&](DType dtype, int32_t key_dim, int32_t value_dim) {
    all.push_back({dtype, query_heads, kv_heads, key_dim, value_dim});
  };
  add(DType::kFloat32, 40, 24);
  add(DType::kBFloat16, 7, 133);
  add(DType::kFloat16, 128, 128);
  add(DType::kBFloat16, 256, 256);
  if (!backend.info().is_gpu) return all;
  add(DType::kFloat32, 128, 71);
  add(DType::kFloat32, 136, 8);
  add(DType::kFloat32, 250, 256);
  add(DType::kFloat16, 100, 34);
  add(DType::kBFloat16, 128, 128);
  add(DType::kFloat16, 160, 200);
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (const auto& [key_dim, value_dim] : {std::pair{64, 64}, {24, 40}, {72, 96}, {192, 128}})
      add(dtype, key_dim, value_dim);
  }
  return all;
}

inline std::string Describe(const Geometry& g) {
  return absl::StrCat(DTypeName(g.dtype), " ", g.query_heads, "/", g.kv_heads, " x ", g.key_dim,
                      "/", g.value_dim);
}

}  // namespace attnd::kernel_test

#endif  // ATTND_TESTS_KERNELS_SHAPES_H_
