// The losses of jax_backend/losses.py, one row at a time. The numbering matches native.py.
#pragma once

#include <limits>

#include "exponential.h"
#include "matrix.h"

namespace groklab {

enum class Loss : int32_t { kCrossEntropy, kTextbookCrossEntropy, kMse, kHinge, kStableMax };

// One row's logits. Each loss returns its value, and replaces the logits with `weight` times its
// gradient.
template <class Real>
class LogitRow {
 public:
  LogitRow(Vec<Real>* logits, int classes, int label)
      : logits_(logits),
        vectors_((classes + kLanes<Real> - 1) / kLanes<Real>),
        classes_(classes),
        label_(label),
        right_(logits[label / kLanes<Real>][label % kLanes<Real>]) {
    Vec<Real> best = splat(-kInfinity);
    for (int v = 0; v < vectors_; ++v) {
      const Vec<Real> rival = wrong_only(v, logits_[v], -kInfinity);
      best = best > rival ? best : rival;
    }
    best_wrong_ = max_lanes<Real>(best);
  }

  bool correct() const { return right_ > best_wrong_; }

  Real differentiate(Loss loss, Real weight) {
    if (loss == Loss::kMse) return squared_error(weight);
    if (loss == Loss::kStableMax) return stablemax(weight);
    if (loss == Loss::kHinge) return hinge(weight);
    return loss == Loss::kCrossEntropy ? cross_entropy(weight) : textbook_cross_entropy(weight);
  }

 private:
  static constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

  Real cross_entropy(Real weight) {
    const Real peak = correct() ? right_ : best_wrong_;
    Vec<Real> sums{};
    for (int v = 0; v < vectors_; ++v) {
      logits_[v] = wrong_only(v, exp_negative(logits_[v] - peak).value(), 0);
      sums += logits_[v];
    }
    const Real wrong = sum_lanes<Real>(sums);
    const Real total = wrong + (correct() ? 1 : std::exp(right_ - peak));
    // Minus the wrong classes' share equals softmax - 1, without the cancellation.
    store_gradient(weight / total, -weight * wrong / total);
    return correct() ? std::log1p(wrong) : peak - right_ + std::log(total);
  }

  Real textbook_cross_entropy(Real weight) {
    const Real peak = correct() ? right_ : best_wrong_;
    for (int v = 0; v < vectors_; ++v) {
      logits_[v] = class_numbers(v) < Real(classes_) ? exp_negative(logits_[v] - peak).value() : Vec<Real>{};
    }
    const Real* terms = reinterpret_cast<const Real*>(logits_);
    const Real total = sum_as_numpy_does(terms);
    store_gradient(weight / total, weight * (terms[label_] / total - 1));
    return peak - right_ + std::log(total);
  }

  // Eight running sums, joined pairwise, and then the remainder. losses.py says why it matters.
  Real sum_as_numpy_does(const Real* terms) const {
    Real s[8] = {};
    int i = 0;
    for (; i + 8 <= classes_; i += 8) {
      for (int j = 0; j < 8; ++j) s[j] += terms[i + j];
    }
    Real total = ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]));
    for (; i < classes_; ++i) total += terms[i];
    return total;
  }

  Real stablemax(Real weight) {
    Vec<Real> sums{};
    for (int v = 0; v < vectors_; ++v) {
      const Vec<Real> x = logits_[v], terms = x < 0 ? 1 / (1 - x) : x + 1;
      sums += wrong_only(v, terms, 0);
      logits_[v] = wrong_only(v, x < 0 ? terms * terms : splat<Real>(1), 0);
    }
    const Real wrong = sum_lanes<Real>(sums), right = right_ < 0 ? 1 / (1 - right_) : right_ + 1;
    const Real scale = weight / (wrong + right);
    store_gradient(scale, -scale * wrong / (1 + std::abs(right_)));
    return std::log1p(wrong / right);
  }

  Real squared_error(Real weight) {
    Vec<Real> sums{};
    for (int v = 0; v < vectors_; ++v) {
      logits_[v] = wrong_only(v, logits_[v], 0);
      sums += logits_[v] * logits_[v];
    }
    const Real scale = 2 * weight / classes_, miss = right_ - 1;
    store_gradient(scale, scale * miss);
    return (sum_lanes<Real>(sums) + miss * miss) / classes_;
  }

  Real hinge(Real weight) {
    Vec<Real> sums{}, violations{};
    for (int v = 0; v < vectors_; ++v) {
      const Vec<Real> shortfall = wrong_only(v, logits_[v] - right_ + 1, 0);
      sums += shortfall <= 0 ? Vec<Real>{} : shortfall;
      logits_[v] = shortfall <= 0 ? Vec<Real>{} : splat<Real>(1);
      violations += logits_[v];
    }
    store_gradient(weight, -weight * sum_lanes<Real>(violations));
    return sum_lanes<Real>(sums);
  }

  Vec<Real> class_numbers(int v) const { return lane_numbers<Real>() + Real(v * kLanes<Real>); }

  // `values` in the wrong classes' lanes, and `other` in the label's and the padding's.
  Vec<Real> wrong_only(int v, Vec<Real> values, Real other) const {
    const Vec<Real> numbers = class_numbers(v);
    values = numbers < Real(classes_) ? values : splat(other);
    return numbers == Real(label_) ? splat(other) : values;
  }

  void store_gradient(Real wrong_scale, Real at_label) {
    for (int v = 0; v < vectors_; ++v) {
      logits_[v] = class_numbers(v) == Real(label_) ? splat(at_label) : logits_[v] * wrong_scale;
    }
  }

  Vec<Real>* logits_;
  int vectors_, classes_, label_;
  Real right_, best_wrong_;
};

template <class Real>
struct Targets {
  Loss loss;
  const int32_t* labels;  // [examples]
  const Real* weights;    // [examples]; zero marks padding

  Targets from(int first) const { return {loss, labels + first, weights + first}; }
};

struct Score {
  double loss = 0;  // the weighted sum
  int64_t correct = 0;

  void operator+=(Score other) {
    loss += other.loss;
    correct += other.correct;
  }
};

// Replaces the logits, which are a Matrix's rows, with their gradient.
template <class Real>
Score differentiate_loss(View<Real> logits, Targets<Real> targets) {
  Score score;
  for (int i = 0; i < logits.rows; ++i) {
    const Real weight = targets.weights[i];
    LogitRow<Real> row(reinterpret_cast<Vec<Real>*>(logits[i]), logits.columns, targets.labels[i]);
    const Real loss = row.differentiate(targets.loss, weight);
    score += {double(weight) * loss, weight > 0 && row.correct() && !std::isnan(loss)};
  }
  return score;
}

}  // namespace groklab
