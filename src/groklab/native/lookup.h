// bias + sum_k coef[k] * table[index[k]], and its gradient, on a strip of the table's columns.
#pragma once

#include <vector>

#include "matrix.h"

namespace groklab {

#ifndef STRIP
#define STRIP 8
#endif
constexpr int kStripVectors = STRIP;

// Which table rows each example adds up. Without `coef`, every coefficient is 1.
template <class Real>
struct Terms {
  View<int32_t> index;  // [examples, terms]
  View<Real> coef;

  Real coefficient(int example, int k) const { return coef.data ? coef[example][k] : 1; }

  Terms rows_from(int first, int count) const {
    return {index.rows_from(first, count), coef.data ? coef.rows_from(first, count) : coef};
  }
};

// The terms, sorted by table row. A row's gradient is then a running sum that stays in registers.
template <class Real>
class Uses {
 public:
  struct Use {
    int32_t example, term;  // `term` counts through all examples
    Real coefficient;
  };

  void sort(Terms<Real> terms, int table_rows) {
    const View<int32_t> index = terms.index;
    uses_.resize(std::max(uses_.size(), size_t(index.rows) * index.columns));
    starts_.assign(table_rows + 2, 0);
    for (int term = 0; term < index.rows * index.columns; ++term) ++starts_[index.data[term] + 2];
    for (int row = 2; row < table_rows + 2; ++row) starts_[row] += starts_[row - 1];
    for (int i = 0; i < index.rows; ++i) {
      for (int k = 0; k < index.columns; ++k) {
        uses_[starts_[index[i][k] + 1]++] = {i, i * index.columns + k, terms.coefficient(i, k)};
      }
    }
  }

  // A row's uses end where the next row's start.
  const Use* start(int row) const { return uses_.data() + starts_[row]; }

 private:
  std::vector<Use> uses_;
  std::vector<int> starts_;
};

// Part of a row, in registers.
template <class Real, int kVectors>
struct Piece {
  Vec<Real> vectors[kVectors];

  GROKLAB_INLINE Piece() {
    GROKLAB_UNROLL for (int v = 0; v < kVectors; ++v) vectors[v] = Vec<Real>{};
  }

  GROKLAB_INLINE explicit Piece(const Real* row) {
    GROKLAB_UNROLL for (int v = 0; v < kVectors; ++v) vectors[v] = load(row + v * kLanes<Real>);
  }

  GROKLAB_INLINE void add(Real coefficient, const Real* row) {
    GROKLAB_UNROLL for (int v = 0; v < kVectors; ++v) vectors[v] += coefficient * load(row + v * kLanes<Real>);
  }

  // Its lanes add up to the dot product.
  GROKLAB_INLINE Vec<Real> times(const Real* row) const {
    Vec<Real> sum = vectors[0] * load(row);
    GROKLAB_UNROLL for (int v = 1; v < kVectors; ++v) sum += vectors[v] * load(row + v * kLanes<Real>);
    return sum;
  }

  // The row may end within the last vector.
  GROKLAB_INLINE void write_to(Real* row, Write mode, int columns = kVectors * kLanes<Real>) const {
    constexpr int kLast = (kVectors - 1) * kLanes<Real>;
    GROKLAB_UNROLL for (int v = 0; v < kVectors - 1; ++v) write(mode, row + v * kLanes<Real>, vectors[v]);
    write(mode, row + kLast, vectors[kVectors - 1], columns - kLast);
  }
};

// Takes a vector at a time, and adds the sum of its lanes to the next number of `totals`.
template <class Real>
class LaneSums {
 public:
  explicit LaneSums(Real* totals) : totals_(totals) {}

  GROKLAB_INLINE void push(Vec<Real> vector) {
    waiting_[count_] = vector;
    if (++count_ == kBatch) flush();
  }

  GROKLAB_INLINE void flush() {
    for (int i = 0; i < count_; i += kLanes<Real>) write(Write::kAdd, totals_ + i, sum_each<Real>(waiting_ + i), count_ - i);
    totals_ += std::exchange(count_, 0);
  }

 private:
  static constexpr int kBatch = 64;
  Vec<Real> waiting_[kBatch] = {};
  int count_ = 0;
  Real* totals_;
};

// At most kStripVectors vectors of columns, so that all of its rows fit in cache.
template <class Real>
class LookupStrip {
 public:
  // A table without rows leaves the bias alone.
  void read(View<Real> table, View<Real> bias) {
    table_.read(table);
    bias_.read(bias);
  }

  __attribute__((noinline)) void gather(Terms<Real> terms, View<Real> sums) const {
    const int count = table_.rows ? terms.index.columns : 0;
    in_pieces<kStripVectors, 4, 2, 1>(bias_.vectors(), [&](auto vectors, int first) GROKLAB_INLINE {
      const int column = first * kLanes<Real>;
      const View<Real> table = table_.columns_from(column, table_.columns);
      for (int i = 0; i < sums.rows; ++i) {
        Piece<Real, vectors()> sum(bias_[0] + column);
        for (int k = 0; k < count; ++k) sum.add(terms.coefficient(i, k), table[terms.index[i][k]]);
        sum.write_to(sums[i] + column, Write::kReplace);
      }
    });
  }

  // Carries back `d_sums`, which is padded with zeros. This strip's share of the coefficients'
  // gradient is added to `d_coef`, in the order of the uses, unless that is null.
  __attribute__((noinline)) void scatter(const Uses<Real>& uses, View<Real> d_sums, View<Real> d_table,
                                         View<Real> d_bias, Write mode, Real* d_coef) const {
    in_pieces<kStripVectors, 4, 2, 1>(bias_.vectors(), [&](auto vectors, int first) GROKLAB_INLINE {
      using Row = Piece<Real, vectors()>;
      const int column = first * kLanes<Real>, columns = d_sums.columns - column;
      const View<Real> deltas = d_sums.columns_from(column, columns);
      Row total;
      for (int i = 0; i < deltas.rows; ++i) total.add(1, deltas[i]);
      total.write_to(d_bias[0] + column, mode, columns);

      LaneSums<Real> dots(d_coef);
      for (int row = 0; row < table_.rows; ++row) {
        const auto *use = uses.start(row), *end = uses.start(row + 1);
        if (use == end && mode == Write::kAdd) continue;
        Row sum;
        if (d_coef) {
          for (const Row values(table_[row] + column); use < end; ++use) {
            sum.add(use->coefficient, deltas[use->example]);
            dots.push(values.times(deltas[use->example]));
          }
        } else {
          for (; use < end; ++use) sum.add(1, deltas[use->example]);
        }
        sum.write_to(d_table[row] + column, mode, columns);
      }
      dots.flush();
    });
  }

 private:
  Matrix<Real> table_, bias_;
};

}  // namespace groklab
