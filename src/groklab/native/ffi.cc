// Exposes the kernel to XLA, and tells Python which builds of it this CPU can run.
#include <atomic>

#include "xla/ffi/api/ffi.h"

#include "kernel.h"

namespace groklab {
namespace {

namespace ffi = xla::ffi;

std::atomic<int> threads{1};

template <class Scalar>
Scalar* data(const ffi::AnyBuffer& buffer) {
  return buffer.element_count() ? static_cast<Scalar*>(buffer.untyped_data()) : nullptr;
}

int extent(const ffi::AnyBuffer& buffer, int axis) { return int(buffer.dimensions()[axis]); }

// The arguments are the fold's six arrays and the index. What follows them says what is asked:
//   nothing              the outputs
//   d_outputs            a gradient per array of the fold
//   labels and weights   [loss, correct], and then those gradients if there is room for them
template <class Real>
void run(ffi::RemainingArgs args, ffi::RemainingRets results, Activation activation, Loss loss) {
  const auto arg = [&](int i) { return *args.get<ffi::AnyBuffer>(i); };
  const auto real = [&](int i) { return data<Real>(arg(i)); };
  const auto result = [&](int i) { return data<Real>(**results.get<ffi::AnyBuffer>(i)); };
  const ffi::AnyBuffer table = arg(0), readout = arg(2), skip = arg(3), index = arg(6);
  Problem<Real> problem{extent(index, 0),   extent(index, 1),   extent(table, 0), extent(skip, 0),
                        extent(readout, 0), extent(readout, 1), activation,       loss,
                        {real(0), real(1), real(2), real(3), real(4), real(5)},   data<int32_t>(index)};
  const bool has_loss = args.size() == 9;
  if (args.size() == 7) problem.outputs = result(0);
  if (args.size() == 8) problem.d_outputs = real(7);
  if (has_loss) {
    problem.labels = data<int32_t>(arg(7));
    problem.weights = real(8);
  }
  Fold<Real> gradients;
  if (results.size() > 1) {
    const int at = has_loss;
    gradients = {result(at), result(at + 1), result(at + 2), result(at + 3), result(at + 4), result(at + 5)};
    problem.gradients = &gradients;
  }

  static thread_local Kernel<Real> kernel;
  const Score score = kernel.run(problem, threads);
  if (has_loss) {
    result(0)[0] = Real(score.loss);
    result(0)[1] = Real(score.correct);
  }
}

ffi::Error dispatch(ffi::RemainingArgs args, ffi::RemainingRets results, int32_t activation, int32_t loss) {
  const bool is_double = args.get<ffi::AnyBuffer>(0)->element_type() == ffi::DataType::F64;
  (is_double ? run<double> : run<float>)(args, results, Activation(activation), Loss(loss));
  return ffi::Error::Success();
}

}  // namespace
}  // namespace groklab

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(groklab_fold, groklab::dispatch,
                              xla::ffi::Ffi::Bind()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<int32_t>("activation")
                                  .Attr<int32_t>("loss"));

extern "C" void groklab_set_threads(int count) { groklab::threads = count; }

// 0 for the baseline, 1 for AVX2, 2 for AVX-512. Only the baseline build is safe to ask.
extern "C" int groklab_cpu_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  return avx512 ? 2 : 1;
#else
  return 0;
#endif
}

#pragma GCC visibility pop
