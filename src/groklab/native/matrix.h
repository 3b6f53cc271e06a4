// Matrices whose rows are padded with zeros to whole vectors, and their product.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "simd.h"

namespace groklab {

// A read-only view with any strides, so a transpose costs nothing.
template <class Real>
struct Strided {
  const Real* data;
  int rows, columns;
  ptrdiff_t row_stride, column_stride;

  Real operator()(int row, int column) const { return data[row * row_stride + column * column_stride]; }
  Strided transposed() const { return {data, columns, rows, column_stride, row_stride}; }
};

template <class Real>
class Matrix {
 public:
  // Keeps its memory, because the kernel is called thousands of times a second.
  void resize(int rows, int columns) {
    rows_ = rows;
    columns_ = columns;
    vectors_ = (columns + kLanes<Real> - 1) / kLanes<Real>;
    stride_ = vectors_ | 1;  // an odd stride spreads a column over all cache sets
    storage_.resize(size_t(rows) * stride_);
  }

  void zero(int rows, int columns) {
    resize(rows, columns);
    std::fill(storage_.begin(), storage_.end(), Slot{});
  }

  void read(const Real* source, int rows, int columns) {
    resize(rows, columns);
    for (int i = 0; i < rows && columns > 0; ++i) {
      (*this)[i][vectors_ - 1] = Vec<Real>{};
      std::copy_n(source + size_t(i) * columns, columns, scalars(i));
    }
  }

  void read_transposed(const Real* source, int source_rows, int source_columns) {
    zero(source_columns, source_rows);
    for (int i = 0; i < rows_; ++i) {
      for (int j = 0; j < columns_; ++j) scalars(i)[j] = source[size_t(j) * rows_ + i];
    }
  }

  void add(const Matrix& other) {
    for (size_t i = 0; i < storage_.size(); ++i) storage_[i].vector += other.storage_[i].vector;
  }

  void write(Real* target) const {
    for (int i = 0; i < rows_; ++i) std::copy_n(scalars(i), columns_, target + size_t(i) * columns_);
  }

  void write_transposed(Real* target) const {
    for (int j = 0; j < columns_; ++j) {
      for (int i = 0; i < rows_; ++i) target[size_t(j) * rows_ + i] = scalars(i)[j];
    }
  }

  Vec<Real>* operator[](int row) { return &storage_[size_t(row) * stride_].vector; }
  const Vec<Real>* operator[](int row) const { return &storage_[size_t(row) * stride_].vector; }
  Real* scalars(int row) { return reinterpret_cast<Real*>((*this)[row]); }
  const Real* scalars(int row) const { return reinterpret_cast<const Real*>((*this)[row]); }
  Strided<Real> top(int rows) const { return {scalars(0), rows, columns_, stride_ * kLanes<Real>, 1}; }

  int rows() const { return rows_; }
  int columns() const { return columns_; }
  int vectors() const { return vectors_; }

 private:
  struct Slot {
    Vec<Real> vector;
  };
  std::vector<Slot> storage_;
  int rows_ = 0, columns_ = 0, vectors_ = 0;
  ptrdiff_t stride_ = 0;
};

enum class Product { kOverwrite, kAdd };

// One register block of the product: kRows rows by kVectors vectors.
template <Product kMode, int kRows, int kVectors, class Real>
inline void multiply_block(Strided<Real> a, const Matrix<Real>& b, Matrix<Real>& out, int row, int vector) {
  Vec<Real> sums[kRows][kVectors] = {};
#pragma GCC unroll 4
  for (int k = 0; k < a.columns; ++k) {
    const Vec<Real>* right = b[k] + vector;
    GROKLAB_UNROLL for (int i = 0; i < kRows; ++i) {
      const Real left = a(row + i, k);
      GROKLAB_UNROLL for (int v = 0; v < kVectors; ++v) sums[i][v] += left * right[v];
    }
  }
  GROKLAB_UNROLL for (int i = 0; i < kRows; ++i) {
    Vec<Real>* target = out[row + i] + vector;
    GROKLAB_UNROLL for (int v = 0; v < kVectors; ++v) {
      target[v] = kMode == Product::kAdd ? target[v] + sums[i][v] : sums[i][v];
    }
  }
}

// out = a * b, or out += a * b.
template <Product kMode, class Real>
__attribute__((noinline)) void multiply(Strided<Real> a, const Matrix<Real>& b, Matrix<Real>& out) {
  // Six rows of sums take three quarters of the registers; the operands take the rest.
  in_strips<kVectorRegisters / 8>(b.vectors(), [&](auto width, int vector) {
    constexpr int kRows = decltype(width)::value == 1 ? 12 : 6;  // enough sums to hide their latency
    in_strips<kRows>(a.rows, [&](auto height, int row) {
      multiply_block<kMode, decltype(height)::value, decltype(width)::value>(a, b, out, row, vector);
    });
  });
}

}  // namespace groklab
