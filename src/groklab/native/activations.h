// Each activation with its slope. The numbering matches groklab/engine/native.py.
#pragma once

#include "simd.h"

namespace groklab {

enum class Activation : int32_t { kRelu, kGelu, kSquare, kTanh };

template <class Real>
struct Activated {
  Vec<Real> value, slope;
};

// The normal distribution function, given bell = exp(-x^2 / 2).
// Abramowitz and Stegun 7.1.26: the error, below 1e-7, is that of float32 itself.
inline Vec<float> normal_cdf(Vec<float> x, Vec<float> bell) {
  const Vec<float> t = 1.0f / (1.0f + 0.231641888f * (x < 0 ? -x : x));
  Vec<float> series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = series * t + term;
  const Vec<float> tail = 0.5f * t * series * bell;
  return x < 0 ? tail : 1.0f - tail;
}

inline Vec<double> normal_cdf(Vec<double> x, Vec<double>) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = 0.5 * std::erfc(-x[lane] * M_SQRT1_2);
  return x;
}

template <Activation kActivation, class Real>
GROKLAB_INLINE inline Activated<Real> activate(Vec<Real> x) {
  if constexpr (kActivation == Activation::kRelu) {
    const auto off = x <= 0;  // false for NaN, which must reach the loss
    return {off ? Vec<Real>{} : x, off ? Vec<Real>{} : splat<Real>(1)};
  } else if constexpr (kActivation == Activation::kSquare) {
    return {x * x, x + x};
  } else if constexpr (kActivation == Activation::kTanh) {
    const Vec<Real> below_one = exp_negative(x < 0 ? x + x : -x - x).minus_one();
    const Vec<Real> value = (x < 0 ? below_one : -below_one) / (2 + below_one);
    return {value, 1 - value * value};
  } else {
    constexpr Real kNormalPeak = 0.3989422804014327;
    const Vec<Real> bell = exp_negative(Real(-0.5) * x * x).value();
    const Vec<Real> cdf = normal_cdf(x, bell);
    return {x * cdf, cdf + kNormalPeak * x * bell};
  }
}

}  // namespace groklab
