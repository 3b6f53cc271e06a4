// What the kernel is asked; groklab/engine/fold.py is its plain reference.
//
//   outputs = act(lookup(table, bias)) * readout + lookup(skip, out_bias)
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
  Real* skip;      // [skip_rows, classes], or empty
  Real* out_bias;  // [classes]
  Real* coef;      // [examples, terms], or null for all ones
};

// With labels, the outputs are logits and go to the loss. Without, the fold is one layer of a larger
// model: a first call writes `outputs`, and a second reads their gradient.
template <class Real>
struct Problem {
  int examples, terms, table_rows, skip_rows, hidden, classes;
  Activation activation;
  Loss loss;
  Fold<const Real> fold;
  const int32_t* index;                  // [examples, terms]
  const int32_t* labels = nullptr;       // [examples]
  const Real* weights = nullptr;         // [examples]; zero marks padding
  Real* outputs = nullptr;               // [examples, classes]
  const Real* d_outputs = nullptr;       // [examples, classes]
  const Fold<Real>* gradients = nullptr;  // null to go forward only

  Terms<Real> terms_of(int example) const {
    const size_t offset = size_t(example) * terms;
    return {terms, index + offset, fold.coef ? fold.coef + offset : nullptr};
  }
};

struct Score {
  double loss = 0;  // the weighted sum
  int64_t correct = 0;
};

// The fold in whole vectors. The backward products use the transposed readout, in which the classes
// are rows and need no padding.
template <class Real>
struct Packed {
  Lookup<Real> hidden, skip;
  Matrix<Real> readout, readout_t;

  void read(const Problem<Real>& p) {
    hidden.table.read(p.fold.table, p.table_rows, p.hidden);
    hidden.bias.read(p.fold.bias, 1, p.hidden);
    skip.table.read(p.fold.skip, p.skip_rows, p.classes);
    skip.bias.read(p.fold.out_bias, 1, p.classes);
    if (!p.d_outputs) readout.read(p.fold.readout, p.hidden, p.classes);
    if (p.gradients) readout_t.read_transposed(p.fold.readout, p.hidden, p.classes);
  }

  // The rest is for a Packed that holds gradients.
  void zero(const Problem<Real>& p) {
    hidden.table.zero(p.table_rows, p.hidden);
    hidden.bias.zero(1, p.hidden);
    skip.table.zero(p.skip_rows, p.classes);
    skip.bias.zero(1, p.classes);
    readout_t.zero(p.classes, p.hidden);
  }

  void add(const Packed& other) {
    hidden.table.add(other.hidden.table);
    hidden.bias.add(other.hidden.bias);
    skip.table.add(other.skip.table);
    skip.bias.add(other.skip.bias);
    readout_t.add(other.readout_t);
  }

  void write(const Fold<Real>& fold) const {
    hidden.table.write(fold.table);
    hidden.bias.write(fold.bias);
    skip.table.write(fold.skip);
    skip.bias.write(fold.out_bias);
    readout_t.write_transposed(fold.readout);
  }
};

}  // namespace groklab
