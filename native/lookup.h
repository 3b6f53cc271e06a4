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

template <class Real>
class Lookup {
 public:
  // A table without rows leaves the bias alone.
  void read(const Real* table, int rows, const Real* bias, int width) {
    rows_ = rows;
    table_.read(table, rows, width);
    bias_.read(bias, 1, width);
  }

  void zero_gradients() {
    d_table_.zero(rows_, bias_.columns());
    d_bias_.zero(1, bias_.columns());
  }

  void write_gradients(Real* d_table, Real* d_bias) const {
    d_table_.write(d_table);
    d_bias_.write(d_bias);
  }

  // Calls store(v, sum) for each vector v of the example's sum.
  template <class Store>
  void gather(Terms<Real> terms, Store store) const {
    const int count = rows_ ? terms.count : 0;
    in_strips<4>(bias_.vectors(), [&](auto width, int first) GROKLAB_INLINE {
      constexpr int kWidth = decltype(width)::value;
      Vec<Real> sums[kWidth];
      GROKLAB_UNROLL for (int v = 0; v < kWidth; ++v) sums[v] = bias_[0][first + v];
      for (int k = 0; k < count; ++k) {
        const Vec<Real>* row = table_[terms.index[k]] + first;
        const Real coefficient = terms.coefficient(k);
        GROKLAB_UNROLL for (int v = 0; v < kWidth; ++v) sums[v] += coefficient * row[v];
      }
      GROKLAB_UNROLL for (int v = 0; v < kWidth; ++v) store(first + v, sums[v]);
    });
  }

  // Carries delta(v), the gradient of the example's sum, back. `d_coef` holds a vector per term,
  // whose lanes add up to that coefficient's gradient.
  template <class Delta>
  void scatter(Terms<Real> terms, Delta delta, Vec<Real>* d_coef) {
    const int count = rows_ ? terms.count : 0;
    in_strips<4>(bias_.vectors(), [&](auto width, int first) GROKLAB_INLINE {
      constexpr int kWidth = decltype(width)::value;
      Vec<Real> deltas[kWidth];
      Vec<Real>* d_bias = d_bias_[0] + first;
      GROKLAB_UNROLL for (int v = 0; v < kWidth; ++v) deltas[v] = delta(first + v);
      GROKLAB_UNROLL for (int v = 0; v < kWidth; ++v) d_bias[v] += deltas[v];
      for (int k = 0; k < count; ++k) {
        const Vec<Real>* row = table_[terms.index[k]] + first;
        Vec<Real>* d_row = d_table_[terms.index[k]] + first;
        const Real coefficient = terms.coefficient(k);
        GROKLAB_UNROLL for (int v = 0; v < kWidth; ++v) d_row[v] += coefficient * deltas[v];
        if (!terms.coef) continue;
        Vec<Real> products = d_coef[k];
        GROKLAB_UNROLL for (int v = 0; v < kWidth; ++v) products += row[v] * deltas[v];
        d_coef[k] = products;
      }
    });
  }

 private:
  int rows_ = 0;
  Matrix<Real> table_, bias_, d_table_, d_bias_;
};

}  // namespace groklab
