// Exposes the kernel to XLA, and tells Python which builds of it this CPU can run.
#include "xla/ffi/api/ffi.h"

#include "kernel.h"

namespace groklab {
namespace {

namespace ffi = xla::ffi;

// The arguments, in the order of groklab/engine/native.py.
struct Inputs {
  ffi::AnyBuffer table, bias, readout, skip, out_bias, coef, index, labels, weights;
};

template <class Scalar>
Scalar* data(const ffi::AnyBuffer& buffer) {
  return buffer.element_count() ? static_cast<Scalar*>(buffer.untyped_data()) : nullptr;
}

int extent(const ffi::AnyBuffer& buffer, int axis) { return int(buffer.dimensions()[axis]); }

// The results are [loss, correct] and then, when training, a gradient per array of the fold.
template <class Real>
void run(const Inputs& in, ffi::RemainingRets results, Activation activation, Loss loss) {
  const Problem<Real> problem{
      extent(in.index, 0), extent(in.index, 1),   extent(in.table, 0),
      extent(in.skip, 0),  extent(in.readout, 0), extent(in.readout, 1),
      {data<Real>(in.table), data<Real>(in.bias), data<Real>(in.readout), data<Real>(in.skip),
       data<Real>(in.out_bias), data<Real>(in.coef)},
      data<int32_t>(in.index), data<int32_t>(in.labels), data<Real>(in.weights), activation, loss};
  const auto result = [&](int i) { return data<Real>(**results.get<ffi::AnyBuffer>(i)); };

  static thread_local Kernel<Real> kernel;
  Score score;
  if (results.size() == 1) {
    score = kernel.run(problem, nullptr);
  } else {
    const Fold<Real> gradients{result(1), result(2), result(3), result(4), result(5), result(6)};
    score = kernel.run(problem, &gradients);
  }
  result(0)[0] = Real(score.loss);
  result(0)[1] = Real(score.correct);
}

ffi::Error dispatch(ffi::RemainingArgs args, ffi::RemainingRets results, int32_t activation, int32_t loss) {
  const auto arg = [&](int i) { return *args.get<ffi::AnyBuffer>(i); };
  const Inputs in{arg(0), arg(1), arg(2), arg(3), arg(4), arg(5), arg(6), arg(7), arg(8)};
  const auto typed = in.table.element_type() == ffi::DataType::F64 ? run<double> : run<float>;
  typed(in, results, Activation(activation), Loss(loss));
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
