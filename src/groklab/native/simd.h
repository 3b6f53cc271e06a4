// Portable vectors. The compiler flags choose their width, so one source serves every CPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

namespace groklab {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

#define GROKLAB_INLINE __attribute__((always_inline))
#define GROKLAB_UNROLL _Pragma("GCC unroll 16")

template <class Scalar, int kBytes>
struct VectorOf {
  typedef Scalar type __attribute__((vector_size(kBytes), may_alias));
};

template <class Scalar, int kBytes = kVectorBytes>
using Vec = typename VectorOf<Scalar, kBytes>::type;

template <class Real>
constexpr int kLanes = kVectorBytes / sizeof(Real);

template <class Real>
inline Vec<Real> splat(Real value) {
  return value - Vec<Real>{};
}

template <class Real>
inline Vec<Real> lane_numbers() {
  Vec<Real> numbers{};
  for (int lane = 0; lane < kLanes<Real>; ++lane) numbers[lane] = lane;
  return numbers;
}

// Folds the lanes into one number by repeated halving.
template <class Real, int kBytes = kVectorBytes, class Combine>
inline Real reduce_lanes(Vec<Real, kBytes> vector, Combine combine) {
  if constexpr (kBytes == 2 * sizeof(Real)) {
    return combine(Real(vector[0]), Real(vector[1]));
  } else {
    Vec<Real, kBytes / 2> halves[2];
    std::memcpy(halves, &vector, kBytes);
    return reduce_lanes<Real, kBytes / 2>(combine(halves[0], halves[1]), combine);
  }
}

template <class Real>
inline Real sum_lanes(Vec<Real> vector) {
  return reduce_lanes<Real>(vector, [](auto a, auto b) { return a + b; });
}

template <class Real>
inline Real max_lanes(Vec<Real> vector) {
  return reduce_lanes<Real>(vector, [](auto a, auto b) { return a > b ? a : b; });
}

// exp(x) = power * (1 + excess), where `power` is a power of two.
template <class Real>
struct Exponential {
  Vec<Real> power, excess;

  Vec<Real> value() const { return power * excess + power; }
  Vec<Real> minus_one() const { return power * excess + (power - 1); }
};

// For x <= 0, within two units in the last place. NaN stays NaN.
inline Exponential<float> exp_negative(Vec<float> x) {
  x = x < -88.0f ? splat(-88.0f) : x;  // where the power becomes zero
  // Adding 1.5 * 2^23 rounds to an integer and leaves that integer in the low mantissa bits.
  constexpr float kRounder = 12582912.0f;
  const Vec<float> shifted = x * 1.44269504f + kRounder;
  const Vec<float> n = shifted - kRounder;
  const Vec<float> r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
  Vec<float> series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f}) series = series * r + term;
  return {(Vec<float>)(((Vec<uint32_t>)shifted + 127u) << 23), series * r};
}

inline Exponential<double> exp_negative(Vec<double> x) {
  x = x < -709.0 ? splat(-709.0) : x;
  constexpr double kRounder = 6755399441055744.0;  // 1.5 * 2^52
  const Vec<double> shifted = x * 1.4426950408889634 + kRounder;
  const Vec<double> n = shifted - kRounder;
  const Vec<double> r = x - n * 0.6931471803691238 - n * 1.9082149292705877e-10;
  Vec<double> series = splat(1.0);
  GROKLAB_UNROLL for (int k = 13; k > 1; --k) series = series * (r * (1.0 / k)) + 1.0;
  return {(Vec<double>)(((Vec<uint64_t>)shifted + 1023u) << 52), series * r};
}

// Covers [first, end) with strips of kWidth and one narrower strip. `visit` gets the width as a
// compile-time constant, so that its accumulators stay in registers.
template <int kWidth, class Visit>
GROKLAB_INLINE inline void in_strips(int end, Visit visit, int first = 0) {
  for (; first + kWidth <= end; first += kWidth) visit(std::integral_constant<int, kWidth>{}, first);
  if constexpr (kWidth > 1) {
    if (first < end) in_strips<kWidth - 1>(end, visit, first);
  }
}

// A memorised network's gradients underflow, and denormal arithmetic is many times slower.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(read()) { write(saved_ | kFlushBits); }
  ~FlushDenormals() { write(saved_); }

 private:
#if defined(__SSE2__)
  static constexpr uint64_t kFlushBits = 0x8040;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushBits = 1 << 24;
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kFlushBits = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif
  uint64_t saved_;
};

}  // namespace groklab
