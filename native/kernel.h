// The loss and gradients of a folded model; groklab/engine/fold.py is its plain reference.
//
//   logits = act(lookup(table, bias)) * readout + lookup(skip, out_bias)
//
// Examples go through in tiles, forward and straight back, so activations never leave the cache.
#pragma once

#include "activations.h"
#include "lookup.h"
#include "losses.h"

namespace groklab {

// The differentiable arrays, row-major: `const Real` for their values, `Real` for their gradients.
template <class Real>
struct Fold {
  Real* table;     // [table_rows, hidden]
  Real* bias;      // [hidden]
  Real* readout;   // [hidden, classes]
  Real* skip;      // [skip_rows, classes], where skip_rows is table_rows or 0
  Real* out_bias;  // [classes]
  Real* coef;      // [examples, terms], or null for all ones
};

template <class Real>
struct Problem {
  int examples, terms, table_rows, skip_rows, hidden, classes;
  Fold<const Real> fold;
  const int32_t* index;   // [examples, terms]
  const int32_t* labels;  // [examples]
  const Real* weights;    // [examples]; zero marks padding
  Activation activation;
  Loss loss;
};

struct Score {
  double loss = 0;  // the weighted sum
  int64_t correct = 0;
};

template <class Real>
class Kernel {
 public:
  // Evaluates only, if `gradients` is null.
  Score run(const Problem<Real>& problem, const Fold<Real>* gradients) {
    const FlushDenormals flush;
    problem_ = problem;
    read_weights();
    if (gradients) zero_gradients();
    Score score;
    for (int first = 0; first < problem.examples; first += kTile) {
      const int count = std::min(kTile, problem.examples - first);
      forward(first, count);
      differentiate_loss(first, count, score);
      if (gradients) backward(first, count, gradients->coef);
    }
    if (gradients) write_gradients(*gradients);
    return score;
  }

 private:
  static constexpr int kTile = 48;

  void read_weights() {
    const auto& [table, bias, readout, skip, out_bias, coef] = problem_.fold;
    hidden_.read(table, problem_.table_rows, bias, problem_.hidden);
    skip_.read(skip, problem_.skip_rows, out_bias, problem_.classes);
    readout_.read(readout, problem_.hidden, problem_.classes);
    for (auto* tile : {&activations_, &slopes_, &d_activations_}) tile->resize(kTile, problem_.hidden);
    logits_.resize(kTile, problem_.classes);
  }

  // The backward products use the transposed readout: the classes are then rows, and need no padding.
  void zero_gradients() {
    hidden_.zero_gradients();
    skip_.zero_gradients();
    readout_t_.read_transposed(problem_.fold.readout, problem_.hidden, problem_.classes);
    d_readout_t_.zero(problem_.classes, problem_.hidden);
  }

  void write_gradients(const Fold<Real>& gradients) const {
    hidden_.write_gradients(gradients.table, gradients.bias);
    skip_.write_gradients(gradients.skip, gradients.out_bias);
    d_readout_t_.write_transposed(gradients.readout);
  }

  Terms<Real> terms_of(int example) const {
    const size_t offset = size_t(example) * problem_.terms;
    const Real* coef = problem_.fold.coef;
    return {problem_.terms, problem_.index + offset, coef ? coef + offset : nullptr};
  }

  template <Activation kActivation>
  void gather_tile(int first, int count) {
    for (int i = 0; i < count; ++i) {
      Vec<Real>*values = activations_[i], *slopes = slopes_[i], *logits = logits_[i];
      hidden_.gather(terms_of(first + i), [=](int v, Vec<Real> sum) GROKLAB_INLINE {
        const auto activated = activate<kActivation, Real>(sum);
        values[v] = activated.value;
        slopes[v] = activated.slope;
      });
      skip_.gather(terms_of(first + i), [=](int v, Vec<Real> sum) { logits[v] = sum; });
    }
  }

  void forward(int first, int count) {
    switch (problem_.activation) {
      case Activation::kRelu: gather_tile<Activation::kRelu>(first, count); break;
      case Activation::kGelu: gather_tile<Activation::kGelu>(first, count); break;
      case Activation::kSquare: gather_tile<Activation::kSquare>(first, count); break;
    }
    multiply<Product::kAdd>(activations_.top(count), readout_, logits_);
  }

  // Leaves the gradient of the logits in their place.
  void differentiate_loss(int first, int count, Score& score) {
    for (int i = 0; i < count; ++i) {
      const Real weight = problem_.weights[first + i];
      LogitRow<Real> row(logits_[i], problem_.classes, problem_.labels[first + i]);
      const Real loss = row.differentiate(problem_.loss, weight);
      score.loss += double(weight) * loss;
      score.correct += weight > 0 && row.correct() && !std::isnan(loss);
    }
  }

  void backward(int first, int count, Real* d_coef) {
    const Strided<Real> d_logits = logits_.top(count);
    multiply<Product::kAdd>(d_logits.transposed(), activations_, d_readout_t_);
    multiply<Product::kOverwrite>(d_logits, readout_t_, d_activations_);
    if (d_coef) d_coef_lanes_.zero(count, problem_.terms * kLanes<Real>);
    for (int i = 0; i < count; ++i) {
      const Vec<Real>*d_values = d_activations_[i], *slopes = slopes_[i], *d_row = logits_[i];
      Vec<Real>* lanes = d_coef ? d_coef_lanes_[i] : nullptr;
      hidden_.scatter(terms_of(first + i), [=](int v) { return d_values[v] * slopes[v]; }, lanes);
      skip_.scatter(terms_of(first + i), [=](int v) { return d_row[v]; }, lanes);
      for (int k = 0; d_coef && k < problem_.terms; ++k) {
        d_coef[size_t(first + i) * problem_.terms + k] = sum_lanes<Real>(lanes[k]);
      }
    }
  }

  Problem<Real> problem_;
  Lookup<Real> hidden_, skip_;
  Matrix<Real> readout_, readout_t_, d_readout_t_;
  Matrix<Real> activations_, slopes_, logits_, d_activations_, d_coef_lanes_;  // one tile each
};

}  // namespace groklab
