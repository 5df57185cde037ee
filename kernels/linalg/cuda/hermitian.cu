// to[k] = (from[k] + conj(from[-k])) / 2 where the half spectrum holds both, which is at frequency
// 0 and at the highest of an even length along the last axis. Elsewhere to[k] = from[k].
//
// A plain copy, which memory bounds, is followed by a kernel for those two columns.
#include "kernels/linalg/cuda/hermitian.h"
#include "kernels/linalg/cuda/numbers.cuh"
#include "kernels/runtime/cuda/context.h"

namespace kernelwire::linalg {
namespace {

// Of the real side.
struct Lengths {
  int64_t planes;
  int64_t rows;
  int64_t columns;
};

template <typename Real>
__global__ void __launch_bounds__(kThreads)
    HermitianKernel(const void* from, void* to, int64_t lines, Lengths lengths) {
  const auto* const source = static_cast<const Complex<Real>*>(from);
  const int64_t stored = lengths.columns / 2 + 1;
  ForEach(2 * lines, [&](int64_t i) {
    if (i % 2 == 1 && lengths.columns % 2 == 1) return;
    const int64_t line = i / 2;
    const int64_t column = i % 2 * (stored - 1);
    const int64_t row = line % lengths.rows;
    const int64_t plane = line / lengths.rows % lengths.planes;
    const int64_t other = line +
                          ((lengths.planes - plane) % lengths.planes - plane) * lengths.rows +
                          (lengths.rows - row) % lengths.rows - row;
    const Complex<Real> value = source[line * stored + column];
    const Complex<Real> mirror = source[other * stored + column];
    static_cast<Complex<Real>*>(to)[line * stored + column] = {
        value.real / 2 + mirror.real / 2,
        other == line ? 0 : value.imaginary / 2 - mirror.imaginary / 2};
  });
}

}  // namespace

absl::Status CopyHermitianPart(const FftProblem& problem, const void* from, void* to, int64_t count,
                               Stream& stream) {
  Dims lengths = problem.lengths;
  lengths.insert(lengths.begin(), FftProblem::kMaxAxes - lengths.size(), 1);
  const int64_t elements = count * ElementCount(problem.Spectrum());
  KW_RETURN_IF_CUDA_ERROR(cudaMemcpyAsync(to, from, elements * 2 * SizeOf(problem.real),
                                          cudaMemcpyDeviceToDevice, NativeStream(stream)));
  const int64_t lines = count * lengths[0] * lengths[1];
  const auto kernel =
      problem.real == DType::kFloat32 ? HermitianKernel<float> : HermitianKernel<double>;
  kernel<<<BlocksFor(CeilDiv(2 * lines, kThreads)), kThreads, 0, NativeStream(stream)>>>(
      from, to, lines, Lengths{lengths[0], lengths[1], lengths[2]});
  return LaunchStatus("HermitianKernel");
}

}  // namespace kernelwire::linalg
