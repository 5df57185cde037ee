// The scalar half of the glue: how elements are stored, and what each opcode computes. The CPU back
// end includes this file and NVRTC compiles it, so that the two share one definition.
//
// A value is held in one of four register types: float for the 16-bit floats too, double, Unsigned
// for uint64, and Signed for every other integer and for bool.
#pragma once

#ifdef __CUDACC_RTC__
#define KW_SCALAR __device__ inline
#else
#include <Eigen/Core>
#include <bit>
#include <cmath>
#define KW_SCALAR inline
#endif

// NOLINTBEGIN(google-runtime-int): NVRTC has no <cstdint>.
namespace kernelwire::glue::scalar {

using Signed = long long;
using Unsigned = unsigned long long;

template <typename A, typename B>
inline constexpr bool kSame = false;
template <typename A>
inline constexpr bool kSame<A, A> = true;
template <typename T>
inline constexpr bool kIsFloat = kSame<T, float> || kSame<T, double>;

// Stored types.
enum class Bool : unsigned char {};
enum class Float16 : unsigned short {};
enum class Bfloat16 : unsigned short {};
using Int8 = signed char;
using Int16 = short;
using Int32 = int;
using Int64 = Signed;
using Uint8 = unsigned char;
using Uint16 = unsigned short;
using Uint32 = unsigned;
using Uint64 = Unsigned;
using Float32 = float;
using Float64 = double;

#ifdef __CUDACC_RTC__
KW_SCALAR float FromBits(unsigned bits) { return __uint_as_float(bits); }
KW_SCALAR unsigned ToBits(float value) { return __float_as_uint(value); }
KW_SCALAR float Widen(Float16 stored) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(stored)));
  return value;
}
template <typename Stored>
KW_SCALAR unsigned ToPair(float low, float high) {
  unsigned pair;
  if constexpr (kSame<Stored, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}
// The conversion of a pair has four times the throughput of that of one number.
KW_SCALAR Float16 ToFloat16(float value) {
  return static_cast<Float16>(ToPair<Float16>(value, value));
}
KW_SCALAR Bfloat16 ToBfloat16(float value) {
  return static_cast<Bfloat16>(ToPair<Bfloat16>(value, value));
}
// This product never joins a sum as one fused operation. If it did, x * y - max(x * y) would not be
// 0 at the maximum, and a softmax of large numbers would overflow.
KW_SCALAR float RoundedProduct(float x, float y) { return __fmul_rn(x, y); }
KW_SCALAR double RoundedProduct(double x, double y) { return __dmul_rn(x, y); }
KW_SCALAR float Rsqrt(float x) { return rsqrtf(x); }
KW_SCALAR double Rsqrt(double x) { return rsqrt(x); }
#else
using std::acos, std::asin, std::atan, std::atan2, std::ceil, std::copysign, std::cos, std::cosh,
    std::erf, std::erfc, std::exp, std::exp2, std::expm1, std::fabs, std::floor, std::fmod,
    std::frexp, std::hypot, std::log, std::log1p, std::log2, std::pow, std::rint, std::sin,
    std::sinh, std::sqrt, std::tan, std::tanh;

inline float FromBits(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned ToBits(float value) { return std::bit_cast<unsigned>(value); }
inline float Widen(Float16 stored) { return std::bit_cast<Eigen::half>(stored); }
inline Float16 ToFloat16(float value) { return std::bit_cast<Float16>(Eigen::half(value)); }
inline Bfloat16 ToBfloat16(float value) { return std::bit_cast<Bfloat16>(Eigen::bfloat16(value)); }
// The interpreter stores every result, so there is nothing to fuse it with.
template <typename T>
T RoundedProduct(T x, T y) {
  return x * y;
}
template <typename T>
T Rsqrt(T x) {
  return 1 / sqrt(x);
}
#endif

// From a stored type to its register type.
KW_SCALAR float Widen(Bfloat16 stored) { return FromBits(static_cast<unsigned>(stored) << 16); }
KW_SCALAR Signed Widen(Bool stored) { return stored != Bool{0}; }
template <typename Stored>
KW_SCALAR auto Widen(Stored stored) {
  if constexpr (kIsFloat<Stored> || kSame<Stored, Unsigned>) {
    return stored;
  } else {
    return static_cast<Signed>(stored);
  }
}

KW_SCALAR float ToSingle(float value) { return value; }
// A float that rounds to the same 16 bits as `number`: of its two neighbours, the odd one.
template <typename T>
KW_SCALAR float ToSingle(T number) {
  const auto value = static_cast<double>(number);
  const auto nearest = static_cast<float>(value);
  if (nearest == value || value != value) return nearest;
  return FromBits((ToBits(nearest) - (fabs(nearest) > fabs(value))) | 1);
}

// From any register type to a stored type.
template <typename Stored, typename T>
KW_SCALAR Stored Narrow(T value) {
  if constexpr (kSame<Stored, Bool>) {
    return static_cast<Bool>(value != 0);
  } else if constexpr (kSame<Stored, Float16>) {
    return ToFloat16(ToSingle(value));
  } else if constexpr (kSame<Stored, Bfloat16>) {
    return ToBfloat16(ToSingle(value));
  } else if constexpr (kIsFloat<T> && !kIsFloat<Stored>) {
    constexpr T kTwoTo63 = 0x1p63F;
    if (value >= -kTwoTo63 && value < kTwoTo63) return Narrow<Stored>(static_cast<Signed>(value));
    return Narrow<Stored>(value > 0 && value < 2 * kTwoTo63 ? static_cast<Unsigned>(value) : 0);
  } else {
    return static_cast<Stored>(value);
  }
}

// Integers wrap round.
template <typename T>
KW_SCALAR auto Wrapping(T value) {
  if constexpr (kIsFloat<T>) {
    return value;
  } else {
    return static_cast<Unsigned>(value);
  }
}

template <typename T>
KW_SCALAR T Add(T x, T y) {
  return Wrapping(x) + Wrapping(y);
}
template <typename T>
KW_SCALAR T Subtract(T x, T y) {
  return Wrapping(x) - Wrapping(y);
}
template <typename T>
KW_SCALAR T Multiply(T x, T y) {
  if constexpr (kIsFloat<T>) {
    return RoundedProduct(x, y);
  } else {
    return Wrapping(x) * Wrapping(y);
  }
}
template <typename T>
KW_SCALAR T Negative(T x) {
  return -Wrapping(x);
}
template <typename T>
KW_SCALAR bool IsNegative(T x) {
  if constexpr (kSame<T, Unsigned>) {
    return false;
  } else {
    return x < 0;
  }
}
template <typename T>
KW_SCALAR T Abs(T x) {
  if constexpr (kIsFloat<T>) {
    return fabs(x);
  } else {
    return IsNegative(x) ? Negative(x) : x;
  }
}
template <typename T>
KW_SCALAR T Sign(T x) {
  return x > 0 ? 1 : (IsNegative(x) ? Negative(T{1}) : Abs(x));
}
// NOLINTBEGIN(misc-redundant-expression): NaN differs from itself.
template <typename T>
KW_SCALAR T Maximum(T x, T y) {
  return x > y || x != x ? x : y;
}
template <typename T>
KW_SCALAR T Minimum(T x, T y) {
  return x < y || x != x ? x : y;
}
// NOLINTEND(misc-redundant-expression)

template <typename T>
KW_SCALAR T Remainder(T x, T y) {
  T rest = 0;
  if constexpr (kIsFloat<T>) {
    rest = fmod(x, y);
    if (rest == 0) return copysign(rest, y);
  } else if (y != 0 && Abs(y) != 1) {
    rest = x % y;
  }
  return rest != 0 && IsNegative(rest) != IsNegative(y) ? rest + y : rest;
}
template <typename T>
KW_SCALAR T FloorDivide(T x, T y) {
  if constexpr (kIsFloat<T>) {
    if (y == 0) return x / y;
    // The quotient that goes with the exact remainder, which floor(x / y) need not be.
    const T rest = fmod(x, y);
    return rint((x - rest) / y) - (rest != 0 && (rest < 0) != (y < 0));
  } else {
    if (y == 0 || Abs(y) == 1) return Multiply(x, y);
    return x / y - (x % y != 0 && IsNegative(x) != IsNegative(y));
  }
}
template <typename T>
KW_SCALAR T Power(T x, T y) {
  if constexpr (kIsFloat<T>) {
    return pow(x, y);
  } else {
    if (IsNegative(y)) return Abs(x) != 1 ? 0 : (y % 2 == 0 ? 1 : x);
    T result = 1;
    for (; y > 0; y /= 2, x = Multiply(x, x)) {
      if (y % 2 == 1) result = Multiply(result, x);
    }
    return result;
  }
}

// Exact at powers of two, which CUDA's log2 does not promise.
template <typename T>
KW_SCALAR T Log2(T x) {
  int exponent = 0;
  return frexp(x, &exponent) == T{0.5} ? static_cast<T>(exponent - 1) : log2(x);
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define KW_DEFINE(Result, name, parameters, ...) \
  template <typename T>                          \
  KW_SCALAR Result name parameters {             \
    return __VA_ARGS__;                          \
  }
// NOLINTEND(bugprone-macro-parentheses)
KW_DEFINE(T, Copy, (T x), x)
KW_DEFINE(T, Select, (Signed condition, T x, T y), condition != 0 ? x : y)
KW_DEFINE(Signed, Equal, (T x, T y), x == y)
KW_DEFINE(Signed, NotEqual, (T x, T y), x != y)
KW_DEFINE(Signed, Less, (T x, T y), x < y)
KW_DEFINE(Signed, LessEqual, (T x, T y), x <= y)
KW_DEFINE(T, And, (T x, T y), (x & y))
KW_DEFINE(T, Or, (T x, T y), x | y)
KW_DEFINE(T, Xor, (T x, T y), x ^ y)
KW_DEFINE(T, Divide, (T x, T y), x / y)
KW_DEFINE(T, Floor, (T x), floor(x))
KW_DEFINE(T, Ceil, (T x), ceil(x))
KW_DEFINE(T, Rint, (T x), rint(x))
KW_DEFINE(T, CopySign, (T x, T y), copysign(x, y))
KW_DEFINE(T, Sqrt, (T x), sqrt(x))
KW_DEFINE(T, Exp, (T x), exp(x))
KW_DEFINE(T, Exp2, (T x), exp2(x))
KW_DEFINE(T, Expm1, (T x), expm1(x))
KW_DEFINE(T, Log, (T x), log(x))
KW_DEFINE(T, Log1p, (T x), log1p(x))
KW_DEFINE(T, Sin, (T x), sin(x))
KW_DEFINE(T, Cos, (T x), cos(x))
KW_DEFINE(T, Tan, (T x), tan(x))
KW_DEFINE(T, Asin, (T x), asin(x))
KW_DEFINE(T, Acos, (T x), acos(x))
KW_DEFINE(T, Atan, (T x), atan(x))
KW_DEFINE(T, Atan2, (T y, T x), atan2(y, x))
KW_DEFINE(T, Hypot, (T x, T y), hypot(x, y))
KW_DEFINE(T, Sinh, (T x), sinh(x))
KW_DEFINE(T, Cosh, (T x), cosh(x))
KW_DEFINE(T, Tanh, (T x), tanh(x))
KW_DEFINE(T, Erf, (T x), erf(x))
KW_DEFINE(T, Erfc, (T x), erfc(x))
KW_DEFINE(T, Sigmoid, (T x), 1 / (1 + exp(-x)))
KW_DEFINE(T, Softplus, (T x), (x > 0 ? x : 0) + log1p(exp(-fabs(x))))
#undef KW_DEFINE

// The reductions: where each starts, and how it takes in a value.
struct Sum {
  template <typename T>
  static KW_SCALAR T Start() {
    return 0;
  }
  template <typename T>
  static KW_SCALAR T Combine(T x, T y) {
    return Add(x, y);
  }
};
struct Min {
  template <typename T>
  static KW_SCALAR T Start() {
    if constexpr (kIsFloat<T>) {
      return FromBits(0x7f800000);
    } else {
      return ~0ULL >> kSame<T, Signed>;
    }
  }
  template <typename T>
  static KW_SCALAR T Combine(T x, T y) {
    return Minimum(x, y);
  }
};
struct Max {
  template <typename T>
  static KW_SCALAR T Start() {
    if constexpr (kIsFloat<T>) {
      return -Min::Start<T>();
    } else {
      return ~Min::Start<T>();
    }
  }
  template <typename T>
  static KW_SCALAR T Combine(T x, T y) {
#ifdef __CUDACC_RTC__
    if constexpr (kSame<T, float>) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
      return x;
    }
#endif
    return Maximum(x, y);
  }
};

}  // namespace kernelwire::glue::scalar
// NOLINTEND(google-runtime-int)
