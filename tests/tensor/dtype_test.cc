#include "tensor/dtype.h"

#include <gtest/gtest.h>

#include <cmath>

namespace glm_offload {
namespace {

// The value of a positive code of a binary floating-point format, from its definition.
double ValueOf(int code, int mantissa_bits, int bias) {
  const int exponent = code >> mantissa_bits;
  const double fraction = std::ldexp(code & ((1 << mantissa_bits) - 1), -mantissa_bits);
  return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
}

// Checks every finite code, and both sides of the midpoint to the next one.
template <typename Narrow>
void ExpectRoundsToNearestEven(Narrow (*narrow)(float), int mantissa_bits, int bias, int infinity) {
  for (int code = 0; code < infinity; ++code) {
    const double value = ValueOf(code, mantissa_bits, bias);
    const auto midpoint = static_cast<float>((value + ValueOf(code + 1, mantissa_bits, bias)) / 2);
    ASSERT_EQ(ToFloat(Narrow{static_cast<uint16_t>(code)}), value);
    ASSERT_EQ(narrow(-value).bits, code | 0x8000);
    ASSERT_EQ(narrow(std::nextafter(midpoint, 0.0F)).bits, code);
    ASSERT_EQ(narrow(midpoint).bits, code + code % 2);
    ASSERT_EQ(narrow(std::nextafter(midpoint, INFINITY)).bits, code + 1);
  }
  EXPECT_EQ(ToFloat(narrow(-INFINITY)), -INFINITY);
  for (const uint32_t nan : {0x7f800001U, 0x7fc00000U, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(ToFloat(narrow(BitCast<float>(nan)))));
  }
}

TEST(DType, Bf16RoundsToNearestEven) { ExpectRoundsToNearestEven(ToBf16, 7, 127, 0x7f80); }

TEST(DType, F16RoundsToNearestEven) { ExpectRoundsToNearestEven(ToF16, 10, 15, 0x7c00); }

TEST(DType, OnlyFiniteValuesThatRoundToInfinityOverflowF16) {
  for (const float fits : {65519.0F, INFINITY, NAN}) EXPECT_FALSE(OverflowsF16(fits));
  for (const float too_large : {65520.0F, -65520.0F, 3e38F}) EXPECT_TRUE(OverflowsF16(too_large));
}

TEST(DType, DecodesEveryE4m3Code) {
  for (int code = 0; code < 0x7f; ++code) {
    EXPECT_EQ(E4m3ToFloat(code), ValueOf(code, 3, 7));
    EXPECT_EQ(E4m3ToFloat(code | 0x80), -ValueOf(code, 3, 7));
  }
  EXPECT_TRUE(std::isnan(E4m3ToFloat(0x7f)));
  EXPECT_TRUE(std::isnan(E4m3ToFloat(0xff)));
}

}  // namespace
}  // namespace glm_offload
