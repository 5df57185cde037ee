// A task computes one block of the output with Eigen, from its factors' panels. Those of float32
// and float64 are read in place. Others are copied, which widens 16-bit floats and parts complex
// numbers. Products of int8 are summed in float64, where they are exact.
#include "kernels/linalg/cpu/matmul.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/linalg/cpu.h"
#include "kernels/runtime/arithmetic.h"
#include "kernels/runtime/cpu/dispatch.h"

namespace kernelwire {
namespace {

// A block's side and a panel's depth: three such matrices fit in L2.
constexpr int64_t kBlock = 192;
// The least work, in multiplications, that is worth waking another thread for.
constexpr int64_t kGrain = 1 << 20;

template <typename Real>
using Matrix = Eigen::Matrix<Real, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

template <typename Real>
using Lines = Eigen::Map<const Matrix<Real>, Eigen::Unaligned, Eigen::OuterStride<>>;

// Each pair of orders takes seconds to compile, so at most one factor is transposed.
enum class Transposed { kNeither, kA, kB };

template <typename Real>
[[gnu::noinline]] void AddProduct(const Lines<Real>& a, const Lines<Real>& b, Transposed transposed,
                                  Real sign, Matrix<Real>& sum) {
  if (transposed == Transposed::kA) {
    sum.noalias() += sign * a.transpose() * b;
  } else if (transposed == Transposed::kB) {
    sum.noalias() += sign * a * b.transpose();
  } else {
    sum.noalias() += sign * a * b;
  }
}

template <typename Real>
Lines<Real> LinesOf(const Matrix<Real>& matrix) {
  return {matrix.data(), matrix.rows(), matrix.cols(), Eigen::OuterStride<>(matrix.cols())};
}

// T is an element's type, or that of its kParts parts.
template <typename T, int kParts>
class Multiplier {
 public:
  Multiplier(const MatmulProblem& problem, const Launch& launch)
      : problem_(problem), launch_(launch) {}

  void Block(int64_t batch, int64_t row, int64_t column) {
    const int64_t rows = std::min(kBlock, problem_.m - row);
    const int64_t columns = std::min(kBlock, problem_.n - column);
    for (Matrix<Real>& sum : sums_) sum.setZero(rows, columns);
    for (int64_t start = 0; start < problem_.k && launch_.overseer.GoOn(); start += kBlock) {
      AddPanels(batch, row, column, start);
    }
    if (problem_.options.alpha != 1.0) Scale(problem_.options.alpha, sums_);
    if (problem_.c.has_value()) {
      CopyPanel(2, *problem_.c, batch, row, column, rows, columns, a_);
      Scale(problem_.options.beta, a_);
      for (int part = 0; part < kParts; ++part) sums_[part] += a_[part];
    }
    if (problem_.has_bias) {
      CopyPanel(3, {.leading = 0}, 0, 0, column, rows, columns, a_);
      sums_[0] += a_[0];
    }
    if (problem_.options.auxiliary) Store<T>(1, batch, row, column);
    if (problem_.options.activation != Activation::kNone) {
      for (Real& x : absl::MakeSpan(sums_[0].data(), rows * columns)) {
        x = Activate(problem_.options.activation, x);
      }
    }
    if (problem_.out_dtype == problem_.dtype) {
      Store<T>(0, batch, row, column);
    } else {
      Store<Wide>(0, batch, row, column);
    }
  }

 private:
  static constexpr bool kInteger = std::is_integral_v<T>;
  using Real = std::conditional_t<kInteger, double, Accumulator<T>>;
  using Wide = std::conditional_t<kInteger, int32_t, Real>;
  using Parts = std::array<Matrix<Real>, kParts>;

  // The product of the panels that begin at `start` on the summed axis.
  void AddPanels(int64_t batch, int64_t row, int64_t column, int64_t start) {
    const int64_t rows = sums_[0].rows();
    const int64_t columns = sums_[0].cols();
    const int64_t depth = std::min(kBlock, problem_.k - start);
    if constexpr (std::is_same_v<T, Real> && kParts == 1) {
      const Transposed transposed = problem_.a.transposed   ? Transposed::kA
                                    : problem_.b.transposed ? Transposed::kB
                                                            : Transposed::kNeither;
      const bool copies_b = problem_.a.transposed && problem_.b.transposed;
      if (copies_b) CopyPanel(1, problem_.b, batch, start, column, depth, columns, b_);
      AddProduct<Real>(
          InPlace(0, problem_.a, batch, row, start, rows, depth),
          copies_b ? LinesOf(b_[0]) : InPlace(1, problem_.b, batch, start, column, depth, columns),
          transposed, 1, sums_[0]);
    } else {
      CopyPanel(0, problem_.a, batch, row, start, rows, depth, a_);
      CopyPanel(1, problem_.b, batch, start, column, depth, columns, b_);
      for (int i = 0; i < kParts; ++i) {
        for (int j = 0; j < kParts; ++j) {
          AddProduct<Real>(LinesOf(a_[i]), LinesOf(b_[j]), Transposed::kNeither, 1 - 2 * i * j,
                           sums_[i ^ j]);
        }
      }
    }
  }

  Lines<Real> InPlace(int input, const MatmulProblem::Matrix& matrix, int64_t batch, int64_t row,
                      int64_t column, int64_t rows, int64_t columns) const {
    if (matrix.transposed) std::swap(rows, columns);
    return {launch_.input<Real>(input) + matrix.Offset(batch, row, column), rows, columns,
            Eigen::OuterStride<>(matrix.leading)};
  }

  static void Scale(std::complex<double> factor, Parts& parts) {
    const std::complex<Real> z(factor);
    for (int64_t i = 0; i < parts[0].size(); ++i) {
      Real& real = parts.front().data()[i];
      if constexpr (kParts == 1) {
        real *= z.real();
      } else {
        Real& imaginary = parts.back().data()[i];
        const Real was = std::exchange(real, real * z.real() - imaginary * z.imag());
        imaginary = was * z.imag() + imaginary * z.real();
      }
    }
  }

  template <typename Out>
  void Store(int output, int64_t batch, int64_t row, int64_t column) const {
    // An integer that is too large wraps.
    using Exact = std::conditional_t<kInteger, int64_t, Real>;
    for (int64_t i = 0; i < sums_[0].rows(); ++i) {
      Out* const target =
          launch_.output<Out>(output) + problem_.out.Offset(batch, row + i, column) * kParts;
      if constexpr (std::is_same_v<Out, Real> && kParts == 1) {
        std::copy_n(&sums_[0](i, 0), sums_[0].cols(), target);
        continue;
      }
      for (int64_t j = 0; j < sums_[0].cols() * kParts; ++j) {
        target[j] = static_cast<Out>(static_cast<Exact>(sums_[j % kParts](i, j / kParts)));
      }
    }
  }

  void CopyPanel(int input, const MatmulProblem::Matrix& matrix, int64_t batch, int64_t row,
                 int64_t column, int64_t rows, int64_t columns, Parts& panel) const {
    const int64_t row_stride = matrix.Offset(0, 1, 0);
    const int64_t column_stride = matrix.Offset(0, 0, 1);
    const int64_t first = matrix.Offset(batch, row, column);
    for (int part = 0; part < kParts; ++part) {
      panel[part].resize(rows, columns);
      for (int64_t i = 0; i < rows; ++i) {
        const T* const source = launch_.input<T>(input) + (first + i * row_stride) * kParts + part;
        for (int64_t j = 0; j < columns; ++j) {
          panel[part](i, j) = static_cast<Real>(source[j * column_stride * kParts]);
        }
      }
    }
  }

  const MatmulProblem& problem_;
  const Launch& launch_;
  Parts a_;
  Parts b_;
  Parts sums_;
};

template <typename T, int kParts>
void Multiply(const MatmulProblem& problem, const Launch& launch, ThreadPool& threads) {
  const int64_t down = CeilDiv(problem.m, kBlock);
  const int64_t across = CeilDiv(problem.n, kBlock);
  const int64_t work = std::min(problem.m, kBlock) * std::min(problem.n, kBlock) * problem.k;
  threads.ParallelFor(problem.batch * down * across, CeilDiv(kGrain, work + 1),
                      [&](int64_t begin, int64_t end) {
                        Multiplier<T, kParts> multiplier(problem, launch);
                        for (int64_t task = begin; task < end; ++task) {
                          multiplier.Block(task / across / down, task / across % down * kBlock,
                                           task % across * kBlock);
                        }
                      });
}

class MatmulPlan final : public PlanOf<MatmulProblem> {
 public:
  explicit MatmulPlan(ThreadPool& threads) : threads_(threads) {}

  Choices Chosen(const MatmulProblem& problem) const override {
    const std::string only = absl::StrCat("tile=", kBlock, "x", kBlock);
    if (problem.options.selection != MatmulOptions::Selection::kListed)
      return {{"algorithm", only}};
    return {{"algorithm", only}, {"candidates", only}};
  }

  absl::Status Run(const MatmulProblem& problem, const Launch& launch) const override {
    MultiplyOnCpu(problem, launch, threads_);
    return absl::OkStatus();
  }

 private:
  ThreadPool& threads_;
};

}  // namespace

void MultiplyOnCpu(const MatmulProblem& problem, const Launch& launch, ThreadPool& threads) {
  if (problem.dtype == DType::kInt8) {
    Multiply<int8_t, 1>(problem, launch, threads);
  } else if (problem.dtype == DType::kComplex64) {
    Multiply<float, 2>(problem, launch, threads);
  } else if (problem.dtype == DType::kComplex128) {
    Multiply<double, 2>(problem, launch, threads);
  } else {
    VisitFloat(problem.dtype, [&]<typename T>() { Multiply<T, 1>(problem, launch, threads); });
  }
}

PlanOr PlanMatmulOnCpu(const MatmulProblem& /*problem*/, const CpuContext& context) {
  return std::make_unique<MatmulPlan>(context.threads);
}

}  // namespace kernelwire
