// A range of examples, in tiles: forward and straight back, so activations never leave the cache.
#pragma once

#include "problem.h"

namespace groklab {

constexpr int kTile = 48;

template <class Real>
class Shard {
 public:
  Score score;
  Packed<Real> gradient;

  void run(const Problem<Real>& problem, const Packed<Real>& weights, int begin, int end) {
    const FlushDenormals flush;
    problem_ = &problem;
    weights_ = &weights;
    score = {};
    if (problem.gradients) gradient.zero(problem);
    for (auto* tile : {&activations_, &slopes_, &d_activations_}) tile->resize(kTile, problem.hidden);
    for (int first = begin; first < end; first += kTile) {
      const int count = std::min(kTile, end - first);
      const size_t offset = size_t(first) * problem.classes;
      activate_tile(first, count);
      if (problem.d_outputs) {
        outputs_.read(problem.d_outputs + offset, count, problem.classes);
      } else {
        compute_outputs(first, count);
      }
      if (problem.outputs) outputs_.write(problem.outputs + offset);
      if (problem.labels) differentiate_loss(first, count);
      if (problem.gradients) backward(first, count);
    }
  }

 private:
  template <Activation kActivation>
  void gather_tile(int first, int count) {
    for (int i = 0; i < count; ++i) {
      Vec<Real>*values = activations_[i], *slopes = slopes_[i];
      weights_->hidden.gather(problem_->terms_of(first + i), [=](int v, Vec<Real> sum) GROKLAB_INLINE {
        const auto activated = activate<kActivation, Real>(sum);
        values[v] = activated.value;
        if constexpr (kActivation != Activation::kRelu) slopes[v] = activated.slope;
      });
    }
  }

  void activate_tile(int first, int count) {
    switch (problem_->activation) {
      case Activation::kRelu: return gather_tile<Activation::kRelu>(first, count);
      case Activation::kGelu: return gather_tile<Activation::kGelu>(first, count);
      case Activation::kSquare: return gather_tile<Activation::kSquare>(first, count);
      case Activation::kTanh: return gather_tile<Activation::kTanh>(first, count);
    }
  }

  void compute_outputs(int first, int count) {
    outputs_.resize(count, problem_->classes);
    for (int i = 0; i < count; ++i) {
      Vec<Real>* row = outputs_[i];
      weights_->skip.gather(problem_->terms_of(first + i), [=](int v, Vec<Real> sum) { row[v] = sum; });
    }
    multiply<Product::kAdd>(activations_.top(count), weights_->readout, outputs_);
  }

  // Leaves the gradient of the logits in their place.
  void differentiate_loss(int first, int count) {
    for (int i = 0; i < count; ++i) {
      const Real weight = problem_->weights[first + i];
      LogitRow<Real> row(outputs_[i], problem_->classes, problem_->labels[first + i]);
      const Real loss = row.differentiate(problem_->loss, weight);
      score.loss += double(weight) * loss;
      score.correct += weight > 0 && row.correct() && !std::isnan(loss);
    }
  }

  void backward(int first, int count) {
    const Strided<Real> d_outputs = outputs_.top(count);
    multiply<Product::kAdd>(d_outputs.transposed(), activations_, gradient.readout_t);
    multiply<Product::kOverwrite>(d_outputs, weights_->readout_t, d_activations_);
    for (int i = 0; i < count; ++i) scatter_example(first + i, i);
  }

  void scatter_example(int example, int i) {
    const Terms<Real> terms = problem_->terms_of(example);
    Real* d_coef = problem_->gradients->coef;
    d_coef_lanes_.zero(1, d_coef ? terms.count * kLanes<Real> : 0);
    Vec<Real>* lanes = d_coef_lanes_[0];
    const Vec<Real>*d_values = d_activations_[i], *values = activations_[i], *slopes = slopes_[i];
    const Vec<Real>* d_row = outputs_[i];
    if (problem_->activation == Activation::kRelu) {  // its value shows its slope
      const auto delta = [=](int v) { return values[v] == 0 ? Vec<Real>{} : d_values[v]; };
      weights_->hidden.scatter(terms, delta, gradient.hidden, lanes);
    } else {
      const auto delta = [=](int v) { return d_values[v] * slopes[v]; };
      weights_->hidden.scatter(terms, delta, gradient.hidden, lanes);
    }
    weights_->skip.scatter(terms, [=](int v) { return d_row[v]; }, gradient.skip, lanes);
    for (int k = 0; d_coef && k < terms.count; ++k) {
      d_coef[size_t(example) * terms.count + k] = sum_lanes<Real>(lanes[k]);
    }
  }

  const Problem<Real>* problem_;
  const Packed<Real>* weights_;
  Matrix<Real> activations_, slopes_, outputs_, d_activations_, d_coef_lanes_;  // one tile each
};

}  // namespace groklab
