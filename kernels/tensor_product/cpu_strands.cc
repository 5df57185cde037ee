// A task is one row of the first output, and it takes its visits in order, so the result does not
// depend on the number of threads. Rows are copied into planes, with their components first and in
// the arithmetic's type, unless they are so already. A coupling is then one loop along the
// channels.
#include "kernels/tensor_product/cpu_strands.h"

#include <algorithm>
#include <type_traits>

#include "kernels/runtime/cpu/dispatch.h"
#include "kernels/runtime/status.h"
#include "kernels/tensor_product/rounding.h"

namespace kernelwire::tensor_product {
namespace {

// Some tens of microseconds of work. A thread also asks the overseer after this many.
constexpr int64_t kVisitsPerRange = 16;

template <typename Real>
using Vector = Eigen::Matrix<Real, Eigen::Dynamic, 1>;

// One AVX2 register. The loops are short, so the compiler's own would spend most of their time on
// getting in and out.
template <typename Real>
constexpr int kLanes = 32 / sizeof(Real);
template <typename Real>
using Lanes = Eigen::Array<Real, kLanes<Real>, 1>;

// Four registers: most models have a multiple of as many channels.
template <typename Real>
using Quad = Eigen::Array<Real, kLanes<Real>, 4>;

template <typename Real>
[[gnu::always_inline]] inline void AddScaled(int64_t count, Real scale, const Real* source,
                                             Real* target) {
  for (constexpr int kQuad = Quad<Real>::SizeAtCompileTime; count >= kQuad; count -= kQuad) {
    Quad<Real>::Map(target) += scale * Quad<Real>::Map(source);
    source += kQuad;
    target += kQuad;
  }
  for (; count >= kLanes<Real>; count -= kLanes<Real>) {
    Lanes<Real>::Map(target) += scale * Lanes<Real>::Map(source);
    source += kLanes<Real>;
    target += kLanes<Real>;
  }
  for (int64_t i = 0; i < count; ++i) target[i] += scale * source[i];
}

// Returns lanes whose sum is the inner product.
template <typename Real>
Lanes<Real> Products(int64_t count, const Real* first, const Real* second) {
  Lanes<Real> sums = Lanes<Real>::Zero();
  for (constexpr int kQuad = Quad<Real>::SizeAtCompileTime; count >= kQuad; count -= kQuad) {
    sums += (Quad<Real>::Map(first) * Quad<Real>::Map(second)).rowwise().sum();
    first += kQuad;
    second += kQuad;
  }
  if (count == 0) return sums;
  for (; count >= kLanes<Real>; count -= kLanes<Real>) {
    sums += Lanes<Real>::Map(first) * Lanes<Real>::Map(second);
    first += kLanes<Real>;
    second += kLanes<Real>;
  }
  Real rest = 0;
  for (int64_t i = 0; i < count; ++i) rest += first[i] * second[i];
  return sums + rest / kLanes<Real>;
}

bool IsPlanar(const Product& product, int operand) {
  return operand == Product::kWeights || product.components_first ||
         (operand == Product::kOut && product.stacks_output);
}

// Calls `copy(position in the row, position in the planes)` for each element of an operand.
template <typename Copy>
void ForEachElement(const Product& product, int operand, int64_t width, const Copy& copy) {
  if (IsPlanar(product, operand)) {
    for (int64_t i = 0; i < width; ++i) copy(i, i);
    return;
  }
  int64_t offset = 0;
  for (const IrrepBlock& block : product.irreps[operand]) {
    const int64_t copies = block.multiplicity;
    const int components = block.components();
    const auto copy_block = [&](auto count) {
      for (int64_t u = 0; u < copies; ++u) {
        for (int c = 0; c < count; ++c) copy(offset + u * count + c, offset + c * copies + u);
      }
    };
    // With a constant count, the compiler unrolls the inner loop.
    if (components == 1) {
      copy_block(std::integral_constant<int, 1>());
    } else if (components == 3) {
      copy_block(std::integral_constant<int, 3>());
    } else if (components == 5) {
      copy_block(std::integral_constant<int, 5>());
    } else {
      for (int c = 0; c < components; ++c) {
        for (int64_t u = 0; u < copies; ++u) {
          copy(offset + u * components + c, offset + c * copies + u);
        }
      }
    }
    offset += copies * components;
  }
}

// Runs tasks on one thread.
template <typename Real>
class Walker {
 public:
  Walker(const TensorProductProblem& problem, const std::vector<Strand>& strands,
         const Launch& launch)
      : problem_(problem),
        strands_(strands),
        launch_(launch),
        visits_(problem.VisitsOf(0, launch)) {}

  // Returns false once nobody wants the result.
  bool Run(int64_t row) {
    const bool listed = visits_.offsets != nullptr;
    const int64_t end = listed ? visits_.offsets[row + 1] : row + 1;
    Begin(0, row);
    for (int64_t visit = listed ? visits_.offsets[row] : row; visit < end; ++visit) {
      if (++visit_count_ % kVisitsPerRange == 0 && !launch_.overseer.GoOn()) return false;
      const auto row_of = [&](int operand) -> int64_t {
        return listed ? visits_.input_rows[visit * problem_.input_count + problem_.inputs[operand]]
                      : visit;
      };
      for (int operand = 0; operand < planes_.size(); ++operand) {
        if (IsRead(operand)) Read(operand, row_of(operand));
      }
      for (int number = 1; number < problem_.output_count(); ++number) {
        Begin(number, row_of(problem_.targets[number]));
      }
      for (const Strand& strand : strands_) problem_.one_pass ? Backward(strand) : Forward(strand);
      for (int number = 1; number < problem_.output_count(); ++number) {
        Write(number, row_of(problem_.targets[number]));
      }
    }
    Write(0, row);
    return true;
  }

 private:
  bool IsRead(int operand) const { return problem_.inputs[operand] != kAbsent; }
  bool Wants(int operand) const { return problem_.OutputOf(operand) != kAbsent; }

  bool IsInPlace(int operand, const Buffer& buffer) const {
    return buffer.dtype == problem_.math_dtype && IsPlanar(problem_.product, operand);
  }

  void Read(int operand, int64_t row) {
    const int input = problem_.inputs[operand];
    const Buffer& buffer = problem_.buffers[input];
    const int64_t start = row * buffer.row_stride;
    if (std::exchange(starts_[operand], start) == start || buffer.width == 0) return;
    if (IsInPlace(operand, buffer)) {
      planes_[operand] = launch_.input<Real>(input) + start;
      return;
    }
    own_planes_[operand].resize(buffer.width);
    Real* const planes = own_planes_[operand].data();
    planes_[operand] = planes;
    VisitFloat(buffer.dtype, [&]<typename T>() {
      const T* const source = launch_.input<T>(input) + start;
      ForEachElement(problem_.product, operand, buffer.width, [=](int64_t from, int64_t to) {
        planes[to] = static_cast<Real>(source[from]);
      });
    });
  }

  // Starts the sums of an output's row at 0.
  void Begin(int number, int64_t row) {
    const int operand = problem_.targets[number];
    const Buffer& buffer = problem_.output(number);
    if (IsInPlace(operand, buffer)) {
      sums_[operand] = launch_.output<Real>(number) + row * buffer.width;
    } else {
      own_sums_[operand].resize(buffer.width);
      sums_[operand] = own_sums_[operand].data();
    }
    std::fill_n(sums_[operand], buffer.width, Real{0});
  }

  void Write(int number, int64_t row) {
    const int operand = problem_.targets[number];
    const Buffer& buffer = problem_.output(number);
    if (IsInPlace(operand, buffer)) return;
    VisitFloat(buffer.dtype, [&]<typename T>() {
      T* const target = launch_.output<T>(number) + row * buffer.width;
      const Real* const sums = sums_[operand];
      ForEachElement(problem_.product, operand, buffer.width,
                     [=](int64_t to, int64_t from) { target[to] = Round<T>(sums[from]); });
    });
  }

  const Real* Weights(const Strand& strand) const {
    return planes_[Product::kWeights] + strand.weights.offset;
  }

  // Whether the output is the coupled x and y as they are, so that those need no copy.
  static bool IsPlain(const Strand& strand) { return !strand.has_weight && strand.out.stride == 1; }

  void AddCoupled(const Strand& strand, Real* sums, int64_t component_stride) const {
    const int64_t channels = strand.channels;
    const Strand::Operand x = strand.x;
    const Strand::Operand y = strand.y;
    const Real* const xs = planes_[Product::kX];
    const Real* const ys = planes_[Product::kY];
    for (const auto& [components, value] : strand.couplings) {
      const auto [a, b, c] = components;
      AddScaled(channels, static_cast<Real>(value) * ys[y.OffsetOf(b)], xs + x.OffsetOf(a),
                sums + c * component_stride);
    }
  }

  // Returns [components of the output, channels].
  Real* Couple(const Strand& strand) {
    coupled_.assign(strand.out.components * strand.channels, 0);
    AddCoupled(strand, coupled_.data(), strand.channels);
    return coupled_.data();
  }

  void Weigh(const Strand& strand, Real* __restrict values) const {
    if (!strand.has_weight) return;
    const Real* const weights = Weights(strand);
    const int64_t stride = strand.weights.stride;
    for (int64_t u = 0; u < strand.channels; ++u) values[u] *= weights[u * stride];
  }

  void Forward(const Strand& strand) {
    if (IsPlain(strand)) {
      return AddCoupled(strand, &sums_[Product::kOut][strand.out.offset],
                        strand.out.component_stride);
    }
    const int64_t channels = strand.channels;
    Real* z = Couple(strand);
    for (int c = 0; c < strand.out.components; ++c, z += channels) {
      Real* const out = &sums_[Product::kOut][strand.out.OffsetOf(c)];
      if (strand.mixes()) {
        const auto weights = Eigen::Matrix<Real, Eigen::Dynamic, Eigen::Dynamic>::Map(
            Weights(strand), strand.columns, channels, Eigen::OuterStride<>(strand.weights.stride));
        Vector<Real>::Map(out, strand.columns).noalias() +=
            weights * Vector<Real>::Map(z, channels);
      } else {
        Weigh(strand, z);
        const int64_t stride = strand.out.stride;
        for (int64_t u = 0; u < channels; ++u) out[u * stride] += z[u];
      }
    }
  }

  void AddSlopes(const Strand& strand) {
    const int64_t channels = strand.channels;
    const int64_t stride = strand.weights.stride;
    const int64_t out_stride = strand.out.stride;
    Real* const slopes = &sums_[Product::kWeights][strand.weights.offset];
    const Real* z = Couple(strand);
    for (int c = 0; c < strand.out.components; ++c, z += channels) {
      const Real* const g = &planes_[Product::kOut][strand.out.OffsetOf(c)];
      if (strand.mixes()) {
        for (int64_t u = 0; u < channels; ++u)
          AddScaled(strand.columns, z[u], g, slopes + u * stride);
      } else {
        for (int64_t u = 0; u < channels; ++u) slopes[u * stride] += z[u] * g[u * out_stride];
      }
    }
  }

  // The cotangent of what Couple gives, in its place.
  const Real* PullBack(const Strand& strand) {
    const int64_t channels = strand.channels;
    const int64_t out_stride = strand.out.stride;
    coupled_.resize(strand.out.components * channels);
    Real* s = coupled_.data();
    for (int c = 0; c < strand.out.components; ++c, s += channels) {
      const Real* const g = &planes_[Product::kOut][strand.out.OffsetOf(c)];
      if (strand.mixes()) {
        for (int64_t u = 0; u < channels; ++u) {
          s[u] = Products(strand.columns, Weights(strand) + u * strand.weights.stride, g).sum();
        }
      } else {
        for (int64_t u = 0; u < channels; ++u) s[u] = g[u * out_stride];
        Weigh(strand, s);
      }
    }
    return coupled_.data();
  }

  void Backward(const Strand& strand) {
    if (strand.has_weight && Wants(Product::kWeights)) AddSlopes(strand);
    const bool wants_x = Wants(Product::kX);
    const bool wants_y = Wants(Product::kY);
    if (!wants_x && !wants_y) return;
    const bool plain = IsPlain(strand);
    const Real* const pulled =
        plain ? &planes_[Product::kOut][strand.out.offset] : PullBack(strand);
    const int64_t component_stride = plain ? strand.out.component_stride : strand.channels;
    const int64_t channels = strand.channels;
    const Strand::Operand x = strand.x;
    const Strand::Operand y = strand.y;
    if (wants_x) {
      Real* const dx = sums_[Product::kX];
      const Real* const ys = planes_[Product::kY];
      for (const auto& [components, value] : strand.couplings) {
        const auto [a, b, c] = components;
        AddScaled(channels, static_cast<Real>(value) * ys[y.OffsetOf(b)],
                  pulled + c * component_stride, dx + x.OffsetOf(a));
      }
    }
    if (!wants_y) return;
    const Real* const xs = planes_[Product::kX];
    y_lanes_.assign(y.components, Lanes<Real>::Zero());
    for (const auto& [components, value] : strand.couplings) {
      const auto [a, b, c] = components;
      y_lanes_[b] += static_cast<Real>(value) *
                     Products(channels, xs + x.OffsetOf(a), pulled + c * component_stride);
    }
    for (int b = 0; b < y.components; ++b) sums_[Product::kY][y.OffsetOf(b)] += y_lanes_[b].sum();
  }

  const TensorProductProblem& problem_;
  const std::vector<Strand>& strands_;
  const Launch& launch_;
  const Visits visits_;

  int64_t visit_count_ = 0;
  // For each operand: its row, where that starts in the input, and its sums if it is a target.
  std::array<const Real*, 4> planes_ = {};
  std::array<std::optional<int64_t>, 4> starts_;
  std::array<Real*, 4> sums_ = {};
  // Where those are, if they cannot be in place.
  std::array<std::vector<Real>, 4> own_planes_;
  std::array<std::vector<Real>, 4> own_sums_;
  std::vector<Real> coupled_;
  std::vector<Lanes<Real>> y_lanes_;
};

template <typename Real>
void Walk(const TensorProductProblem& problem, const std::vector<Strand>& strands,
          const Launch& launch, ThreadPool& threads) {
  const int64_t rows = problem.output(0).rows();
  const int64_t visits_per_row =
      std::max<int64_t>(problem.points() / std::max<int64_t>(rows, 1), 1);
  threads.ParallelFor(rows, CeilDiv(kVisitsPerRange, visits_per_row),
                      [&](int64_t row, int64_t end) {
                        Walker<Real> walker(problem, strands, launch);
                        while (row < end && walker.Run(row)) ++row;
                      });
}

}  // namespace

absl::Status RunStrands(const TensorProductProblem& problem, const std::vector<Strand>& strands,
                        const Launch& launch, ThreadPool& threads) {
  // Memory does not bound the number of empty rows.
  if (std::all_of(problem.buffers.begin() + problem.input_count, problem.buffers.end(),
                  [](const Buffer& output) { return output.width == 0; })) {
    return absl::OkStatus();
  }
  const Index* const offsets = problem.VisitsOf(0, launch).offsets;
  // Padding is not visited.
  if (offsets != nullptr && offsets[problem.output(0).rows()] < problem.points()) {
    for (int number = 1; number < problem.output_count(); ++number) {
      KW_RETURN_IF_ERROR(
          ZeroUnlessWritten(problem.output(number), 0, launch.output(number), launch.stream));
    }
  }
  if (problem.math_dtype == DType::kFloat64) {
    Walk<double>(problem, strands, launch, threads);
  } else {
    Walk<float>(problem, strands, launch, threads);
  }
  return absl::OkStatus();
}

}  // namespace kernelwire::tensor_product
