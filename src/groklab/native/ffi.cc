// Exposes the kernel to XLA, and tells Python which builds of it this CPU can run.
#include <atomic>

#include "kernel.h"
#include "xla.h"

namespace groklab {
namespace {

std::atomic<int> threads{1};

template <class Real>
Fold<Real> fold_in(const xla::Buffers& buffers, int first) {
  const auto array = [&](int i) { return buffers[first + i].data<Real>(); };
  return {array(0), array(1), array(2), array(3), array(4), array(5)};
}

// The arguments are the fold's six arrays and the index. What follows them says what is asked:
//   nothing              the outputs
//   d_outputs            a gradient per array of the fold
//   labels and weights   [loss, correct], and then those gradients if there is room for them
template <class Real>
void fold(const xla::Call& call) {
  const xla::Buffers &in = call.arguments, &out = call.results;
  const xla::Buffer &table = in[0], &readout = in[2], &skip = in[3], &index = in[6];
  Problem<Real> problem{index.extent(0), index.extent(1), table.extent(0), skip.extent(0),
                        readout.extent(0), readout.extent(1),
                        Activation(call.attributes["activation"]), Loss(call.attributes["loss"]),
                        fold_in<const Real>(in, 0), index.data<int32_t>()};
  const bool has_loss = in.size == 9;
  if (in.size == 7) problem.outputs = out[0].data<Real>();
  if (in.size == 8) problem.d_outputs = in[7].data<Real>();
  if (has_loss) {
    problem.labels = in[7].data<int32_t>();
    problem.weights = in[8].data<Real>();
  }
  Fold<Real> gradients;
  if (out.size > 1) {
    gradients = fold_in<Real>(out, has_loss);
    problem.gradients = &gradients;
  }

  static thread_local Kernel<Real> kernel;
  const Score score = kernel.run(problem, threads);
  if (has_loss) {
    out[0].data<Real>()[0] = Real(score.loss);
    out[0].data<Real>()[1] = Real(score.correct);
  }
}

}  // namespace
}  // namespace groklab

#if defined(_WIN32)
#define GROKLAB_EXPORT extern "C" __declspec(dllexport)
#else
#define GROKLAB_EXPORT extern "C" __attribute__((visibility("default")))
#endif

using namespace groklab;

GROKLAB_EXPORT void* groklab_fold(const xla::Call* call) { return xla::handle(call, fold<float>, fold<double>); }

GROKLAB_EXPORT void groklab_set_threads(int count) { threads = count; }

// 0 for the baseline, 1 for AVX2, 2 for AVX-512. Only the baseline build is safe to ask.
GROKLAB_EXPORT int groklab_cpu_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  return avx512 ? 2 : 1;
#else
  return 0;
#endif
}
