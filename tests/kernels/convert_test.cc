#include "kernels/convert.h"

#include <cmath>

#include "gtest/gtest.h"

namespace attnd {
namespace {

float Widen(DType dtype, uint16_t bits) {
  float x = 0;
  ToFloats(dtype, reinterpret_cast<const std::byte*>(&bits), 1, &x);
  return x;
}

uint16_t Narrow(DType dtype, float x) {
  uint16_t bits = 0;
  FromFloats(&x, 1, dtype, reinterpret_cast<std::byte*>(&bits));
  return bits;
}

TEST(ConvertTest, KnownValues) {
  EXPECT_EQ(Widen(DType::kFloat16, 0x0001), 0x1p-24F);
  EXPECT_EQ(Widen(DType::kFloat16, 0xc100), -2.5F);
  EXPECT_EQ(Widen(DType::kFloat16, 0x7bff), 65504.F);
  EXPECT_EQ(Widen(DType::kFloat16, 0xfc00), -INFINITY);
  EXPECT_EQ(Widen(DType::kBFloat16, 0xc020), -2.5F);
  EXPECT_EQ(Narrow(DType::kFloat16, 65520.F), 0x7c00);
  EXPECT_EQ(Narrow(DType::kFloat16, 1e30F), 0x7c00);
}

TEST(ConvertTest, EveryValueComesBackAndTiesGoToEven) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    for (int bits = 0; bits < 0xffff; ++bits) {
      const float x = Widen(dtype, bits);
      const float next = Widen(dtype, bits + 1);
      if (std::isnan(x)) {
        ASSERT_TRUE(std::isnan(Widen(dtype, Narrow(dtype, x))));
        continue;
      }
      ASSERT_EQ(Narrow(dtype, x), bits);
      if (std::isfinite(next)) {
        ASSERT_EQ(Narrow(dtype, x / 2 + next / 2), bits + bits % 2);
      }
    }
  }
}

}  // namespace
}  // namespace attnd
