// Splits a problem into shards and adds them up. The split and the order of the sum depend on the
// problem's size alone, so any number of threads gives the same bits.
#pragma once

#include <thread>

#include "shard.h"

namespace groklab {

template <class Real>
class Kernel {
 public:
  Score run(const Problem<Real>& problem, int threads) {
    const FlushDenormals flush;
    weights_.read(problem);
    const int count = shard_count(problem);
    threads = std::min(threads, count);
    if (int(shards_.size()) <= threads) shards_.resize(threads + 1);
    const int64_t tiles = (problem.examples + kTile - 1) / kTile;
    const auto start_of = [&](int shard) { return int(std::min<int64_t>(problem.examples, tiles * shard / count * kTile)); };

    Shard<Real>& total = shards_[0];
    for (int done = 0; done < count; done += threads) {
      const int wave = std::min(threads, count - done), slot = done > 0;
      const auto run_shard = [&](int i) { shards_[slot + i].run(problem, weights_, start_of(done + i), start_of(done + i + 1)); };
      std::vector<std::thread> helpers;
      for (int i = 1; i < wave; ++i) helpers.emplace_back(run_shard, i);
      run_shard(0);
      for (std::thread& helper : helpers) helper.join();
      for (int i = 1; i < slot + wave; ++i) {
        total.score.loss += shards_[i].score.loss;
        total.score.correct += shards_[i].score.correct;
        if (problem.gradients) total.gradient.add(shards_[i].gradient);
      }
    }
    if (problem.gradients) total.gradient.write(*problem.gradients);
    return total.score;
  }

 private:
  // A shard must outweigh starting a thread, and adding up its own copy of the table's gradient.
  static int shard_count(const Problem<Real>& problem) {
    const double per_unit = double(problem.examples) * problem.classes;
    const double worthwhile = std::min(per_unit * problem.hidden / 12e6, per_unit / (200.0 * (problem.table_rows + 1)));
    int count = 1;
    while (2 * count <= std::min(worthwhile, 16.0)) count *= 2;
    return count;
  }

  Packed<Real> weights_;
  std::vector<Shard<Real>> shards_;
};

}  // namespace groklab
