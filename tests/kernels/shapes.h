// Short names for what the kernel tests build again and again.

#ifndef ATTND_TESTS_KERNELS_SHAPES_H_
#define ATTND_TESTS_KERNELS_SHAPES_H_

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/geometry.h"
#include "kernels/operator.h"
#include "kernels/tensor.h"

namespace attnd::kernel_test {

inline Operator Causal(Window window = {}) { return {Dense{.causal = true, .window = window}}; }

inline Geometry Heads(int32_t query_heads, int32_t kv_heads, int32_t dim = 128,
                      DType dtype = DType::kBFloat16) {
  return {dtype, query_heads, kv_heads, dim, dim};
}

// One geometry for each tuned kernel, and two for the plain ones.
inline std::vector<Geometry> EveryKernel(int32_t query_heads, int32_t kv_heads) {
  std::vector<Geometry> all = {{DType::kFloat32, query_heads, kv_heads, 40, 24},
                               {DType::kBFloat16, query_heads, kv_heads, 7, 133}};
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (const int32_t dim : {64, 128, 256})
      all.push_back(Heads(query_heads, kv_heads, dim, dtype));
  }
  return all;
}

inline std::string Describe(const Geometry& g) {
  return absl::StrCat(DTypeName(g.dtype), " ", g.query_heads, "/", g.kv_heads, " x ", g.key_dim);
}

}  // namespace attnd::kernel_test

#endif  // ATTND_TESTS_KERNELS_SHAPES_H_
