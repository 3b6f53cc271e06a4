// bias + sum_k coef[k] * table[index[k]], and its gradient.
#pragma once

#include "matrix.h"

namespace groklab {

// The table rows that one example adds up. A null `coef` means that every coefficient is 1.
template <class Real>
struct Terms {
  int count;
  const int32_t* index;
  const Real* coef;

  Real coefficient(int k) const { return coef ? coef[k] : 1; }
};

// A table without rows leaves the bias alone. The gradient of a Lookup is another Lookup.
template <class Real>
struct Lookup {
  Matrix<Real> table, bias;

  // Calls store(v, sum) for each vector v of the example's sum.
  template <class Store>
  void gather(Terms<Real> terms, Store store) const {
    const int count = table.rows() ? terms.count : 0;
    in_strips<kStrip>(bias.vectors(), [&](auto width, int first) GROKLAB_INLINE {
      constexpr int kWidth = decltype(width)::value;
      Vec<Real> sums[kWidth];
      GROKLAB_UNROLL for (int v = 0; v < kWidth; ++v) sums[v] = bias[0][first + v];
      for (int k = 0; k < count; ++k) {
        const Vec<Real>* row = table[terms.index[k]] + first;
        const Real coefficient = terms.coefficient(k);
        GROKLAB_UNROLL for (int v = 0; v < kWidth; ++v) sums[v] += coefficient * row[v];
      }
      GROKLAB_UNROLL for (int v = 0; v < kWidth; ++v) store(first + v, sums[v]);
    });
  }

  // Carries delta(v), the gradient of the example's sum, back. `d_coef` holds a vector per term,
  // whose lanes add up to that coefficient's gradient.
  template <class Delta>
  void scatter(Terms<Real> terms, Delta delta, Lookup& gradient, Vec<Real>* d_coef) const {
    const int count = table.rows() ? terms.count : 0;
    in_strips<kStrip>(bias.vectors(), [&](auto width, int first) GROKLAB_INLINE {
      constexpr int kWidth = decltype(width)::value;
      Vec<Real> deltas[kWidth];
      Vec<Real>* d_bias = gradient.bias[0] + first;
      GROKLAB_UNROLL for (int v = 0; v < kWidth; ++v) deltas[v] = delta(first + v);
      GROKLAB_UNROLL for (int v = 0; v < kWidth; ++v) d_bias[v] += deltas[v];
      for (int k = 0; k < count; ++k) {
        const Vec<Real>* row = table[terms.index[k]] + first;
        Vec<Real>* d_row = gradient.table[terms.index[k]] + first;
        const Real coefficient = terms.coefficient(k);
        GROKLAB_UNROLL for (int v = 0; v < kWidth; ++v) d_row[v] += coefficient * deltas[v];
        if (!terms.coef) continue;
        Vec<Real> products[2] = {d_coef[k]};  // two chains hide each other's latency
        GROKLAB_UNROLL for (int v = 0; v < kWidth; ++v) products[v % 2] += row[v] * deltas[v];
        d_coef[k] = products[0] + products[1];
      }
    });
  }

 private:
  static constexpr int kStrip = kVectorRegisters / 2;
};

}  // namespace groklab
