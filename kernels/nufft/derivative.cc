// Each transform is linear in its data, and its adjoint is a transform of the opposite sign: types
// 1 and 2 are each other's, and type 3's has the points and the targets exchanged. A coordinate's
// derivative brings down the frequency k that it is paired with. So let t be whichever of the two
// ends at the coordinates in question and s its sign, f what t takes, and c the values where it
// ends; one of f and c is the cotangent. Then
//
//   gradient of points[j, a] = s * sum over transforms of Im(conj(t(k[a] * f)[j]) * c[j])
#include "kernels/nufft/derivative.h"

#include "kernels/graph/arrays.h"
#include "kernels/graph/math.h"
#include "kernels/linalg/steps.h"

namespace kernelwire {
namespace {

using graph::Term;
using TermOr = absl::StatusOr<Term>;

TermOr Add(const v1::Step& step, const graph::Terms& inputs) {
  KW_ASSIGN_OR_RETURN(const graph::Terms outputs, inputs[0].graph->AddStep(step, inputs));
  return outputs[0];
}

// A type 2 transform and its adjoint, of which a step is one.
class Pair {
 public:
  Pair(const v1::Step& step, Term points, Term modes) : points_(points) {
    v1::Nufft1& type1 = *to_modes_.mutable_nufft1();
    v1::Nufft2& type2 = *to_points_.mutable_nufft2();
    if (step.has_nufft1()) {
      type1 = step.nufft1();
      Mirror(type1, 1, type2);
      type2.set_interpolate_only(type1.spread_only());
      return;
    }
    type2 = step.nufft2();
    Mirror(type2, -1, type1);
    type1.set_spread_only(type2.interpolate_only());
    for (int axis = -static_cast<int>(points.size(-1)); axis < 0; ++axis) {
      type1.add_n_modes(modes.size(axis));
    }
  }

  const v1::Nufft2& type2() const { return to_points_.nufft2(); }

  TermOr ToModes(Term strengths, Term maps, Term weights) const {
    return Add(to_modes_, {points_, strengths, maps, weights});
  }
  TermOr ToPoints(Term modes, Term maps, Term weights) const {
    return Add(to_points_, {points_, modes, maps, weights});
  }

 private:
  template <typename From, typename To>
  static void Mirror(From& from, int default_sign, To& to) {
    if (!from.has_isign()) from.set_isign(default_sign);
    to.set_isign(-from.isign());
    if (from.has_eps()) to.set_eps(from.eps());
    to.set_mode_order(from.mode_order());
    *to.mutable_tuning() = from.tuning();
  }

  Term points_;
  v1::Step to_modes_;
  v1::Step to_points_;
};

Term Scaled(Term complex, Term real) { return Complex(Real(complex) * real, Imag(complex) * real); }

// `modes` times k along an axis, which counts from the end.
Term TimesFrequency(Term modes, int axis, v1::ModeOrder order) {
  graph::Graph& graph = *modes.graph;
  const int64_t count = modes.size(axis);
  const Term half = graph::Integer(graph, count / 2);
  Term position = graph::Iota(graph, count);
  if (order == v1::MODE_ORDER_FFT) {
    position =
        graph::Apply(graph::Opcode::kRemainder, {position + half, graph::Integer(graph, count)});
  }
  Dims shape(-axis, 1);
  shape[0] = count;
  return Scaled(modes, Reshape(Cast(position - half, RealOf(modes.dtype())), shape));
}

graph::Window ColumnOf(Term points, int coordinate) {
  graph::Window window = graph::WholeOf(points.shape());
  window.back() = {coordinate, 1};
  return window;
}

// `strengths` times a coordinate of their points.
Term TimesCoordinate(Term strengths, Term points, int coordinate) {
  Dims shape = {points.size(-2)};
  if (points.rank() == 3) shape = {points.size(0), 1, points.size(1)};
  return Scaled(strengths, Reshape(Slice(points, ColumnOf(points, coordinate)), shape));
}

// Sums over transforms and coils, and leaves [M] or [S, M].
Term SumForEachPoint(Term values, Term points) {
  const uint32_t axes = ((1U << (values.rank() - 1)) - 1) & ~(points.rank() == 3 ? 1U : 0U);
  Dims shape = points.shape();
  shape.pop_back();
  return Reshape(axes == 0 ? values : Reduce(graph::Opcode::kSum, values, axes), shape);
}

// `slope(a)` is t(k[a] * f).
TermOr GradientOfPoints(Term points, int sign, Term values, absl::FunctionRef<TermOr(int)> slope) {
  Dims column = points.shape();
  column.back() = 1;
  std::vector<graph::Piece> columns;
  for (int coordinate = 0; coordinate < points.size(-1); ++coordinate) {
    KW_ASSIGN_OR_RETURN(const Term each, slope(coordinate));
    const Term sum = SumForEachPoint(Imag(Conj(each) * values) * sign, points);
    columns.push_back({Reshape(sum, column), ColumnOf(points, coordinate)});
  }
  return Assemble(points.shape(), columns);
}

// How images and their coils' maps broadcast to [S, T, C, N...].
class CoilAxes {
 public:
  CoilAxes(Term images, Term maps, int dimensions)
      : maps_(maps), has_sets_(images.rank() == dimensions + 2), maps_shape_(maps.shape()) {
    const Dims shape = images.shape();
    images_shape_.assign(shape.end() - dimensions, shape.end());
    const int64_t transforms = images.rank() > dimensions ? images.size(-dimensions - 1) : 1;
    images_shape_.insert(images_shape_.begin(), {has_sets_ ? shape[0] : 1, transforms, 1});
    if (maps.rank() == dimensions + 1) maps_shape_.insert(maps_shape_.begin(), 1);
    maps_shape_.insert(maps_shape_.begin() + 1, 1);
    all_ = images_shape_;
    all_[2] = maps_shape_[2];
  }

  // Makes each coil a transform of its own. `rank` axes follow the coils' in `x`.
  Term Merged(Term x, int rank) const {
    const Dims given = x.shape();
    Dims shape(given.end() - rank, given.end());
    shape.insert(shape.begin(), all_[1] * all_[2]);
    if (has_sets_) shape.insert(shape.begin(), all_[0]);
    return Reshape(x, shape);
  }

  Term TimesMaps(Term images) const {
    return Merged(Reshape(images, images_shape_) * Reshape(maps_, maps_shape_),
                  static_cast<int>(all_.size()) - 3);
  }

  // The adjoint of TimesMaps(images) as a function of the maps.
  Term ToMaps(Term images, Term merged) const {
    const Term product = Conj(Reshape(images, images_shape_)) * Reshape(merged, all_);
    return Reshape(SumTo(product, maps_shape_), maps_.shape());
  }

 private:
  Term maps_;
  bool has_sets_;
  Dims maps_shape_;
  Dims images_shape_;
  Dims all_;
};

// The FFT of `modes` on a Toeplitz kernel's grid, as [S, transforms, L...]. Centred modes are left
// shifted, which changes every spectrum by the same phase.
TermOr SpectrumOf(Term modes, Term kernel, v1::ModeOrder order) {
  const Dims given = modes.shape();
  Dims shape(given.end() - (kernel.rank() - 1), given.end());
  const Dims leading(given.begin(), given.end() - shape.size());
  const bool has_sets = leading.size() == 2;
  shape.insert(shape.begin(), {kernel.size(0), has_sets ? leading[1] : ElementCount(leading)});
  Term padded = Reshape(modes, shape);
  v1::Fft fft;
  for (int axis = 2; axis < shape.size(); ++axis) {
    const int64_t negative = order == v1::MODE_ORDER_FFT ? shape[axis] / 2 : 0;
    graph::Window head = graph::WholeOf(shape);
    graph::Window tail = head;
    head[axis].count -= negative;
    tail[axis] = {head[axis].count, negative};
    const Term last = Slice(padded, tail);
    shape[axis] = kernel.size(axis - 1);
    tail[axis].start = shape[axis] - negative;
    padded = graph::Assemble(
        shape,
        {{Like(modes, 0), graph::WholeOf(shape)}, {Slice(padded, head), head}, {last, tail}});
    fft.mutable_over()->add_axes(axis);
  }
  KW_ASSIGN_OR_RETURN(const graph::Terms spectrum, AddFft(fft, {padded}));
  return spectrum[0];
}

}  // namespace

absl::Status DifferentiateNufft(const v1::Step& step, graph::Derivation& derivation) {
  const bool type1 = step.has_nufft1();
  const Term points = derivation.inputs[0];
  const Term maps = derivation.input(2);
  const Term weights = derivation.input(3);
  const Term modes = type1 ? derivation.cotangents[0] : derivation.inputs[1];
  const Term values = type1 ? derivation.inputs[1] : derivation.cotangents[0];
  const int dimensions = static_cast<int>(points.size(-1));
  const Pair pair(step, points, modes);
  graph::Terms& gradients = derivation.gradients;
  if (derivation.wants(0)) {
    if (pair.type2().interpolate_only()) return graph::NoRule("points when there is no FFT");
    const auto slope = [&](int coordinate) {
      return pair.ToPoints(
          TimesFrequency(modes, coordinate - dimensions, pair.type2().mode_order()), maps, weights);
    };
    KW_ASSIGN_OR_RETURN(gradients[0],
                        GradientOfPoints(points, pair.type2().isign(), values, slope));
  }
  if (derivation.wants(1)) {
    KW_ASSIGN_OR_RETURN(gradients[1], type1 ? pair.ToPoints(modes, maps, weights)
                                            : pair.ToModes(values, maps, weights));
  }
  if (derivation.wants(2)) {
    const CoilAxes axes(modes, maps, dimensions);
    KW_ASSIGN_OR_RETURN(const Term each, pair.ToModes(axes.Merged(values, 1), {}, weights));
    gradients[2] = axes.ToMaps(modes, each);
  }
  if (derivation.wants(3)) {
    KW_ASSIGN_OR_RETURN(const Term unweighted, pair.ToPoints(modes, maps, {}));
    gradients[3] = SumForEachPoint(Real(Conj(unweighted) * values), points);
  }
  return absl::OkStatus();
}

absl::Status DifferentiateNufft3(const v1::Step& step, graph::Derivation& derivation) {
  const Term points = derivation.inputs[0];
  const Term strengths = derivation.inputs[1];
  const Term targets = derivation.inputs[2];
  const Term g = derivation.cotangents[0];
  const int sign = step.nufft3().has_isign() ? step.nufft3().isign() : 1;
  v1::Step adjoint = step;
  adjoint.mutable_nufft3()->set_isign(-sign);
  graph::Terms& gradients = derivation.gradients;
  if (derivation.wants(0)) {
    const auto slope = [&](int coordinate) {
      return Add(adjoint, {targets, TimesCoordinate(g, targets, coordinate), points});
    };
    KW_ASSIGN_OR_RETURN(gradients[0], GradientOfPoints(points, -sign, strengths, slope));
  }
  if (derivation.wants(1)) {
    KW_ASSIGN_OR_RETURN(gradients[1], Add(adjoint, {targets, g, points}));
  }
  if (derivation.wants(2)) {
    const auto slope = [&](int coordinate) {
      return Add(step, {points, TimesCoordinate(strengths, points, coordinate), targets});
    };
    KW_ASSIGN_OR_RETURN(gradients[2], GradientOfPoints(targets, sign, g, slope));
  }
  return absl::OkStatus();
}

// The operator is its own adjoint, and has the maps on either side of the convolution.
absl::Status DifferentiateToeplitzNormal(const v1::Step& step, graph::Derivation& derivation) {
  const Term kernel = derivation.inputs[0];
  const Term modes = derivation.inputs[1];
  const Term maps = derivation.input(2);
  const Term g = derivation.cotangents[0];
  if (derivation.wants(0)) {
    const auto spectrum = [&](Term images) {
      if (maps) images = CoilAxes(modes, maps, kernel.rank() - 1).TimesMaps(images);
      return SpectrumOf(images, kernel, step.toeplitz_normal().mode_order());
    };
    KW_ASSIGN_OR_RETURN(const Term of_modes, spectrum(modes));
    KW_ASSIGN_OR_RETURN(const Term of_g, spectrum(g));
    const Term sum = Reduce(graph::Opcode::kSum, Real(Conj(of_g) * of_modes), 1U << 1);
    derivation.gradients[0] = Reshape(sum, kernel.shape());
  }
  if (derivation.wants(1)) {
    KW_ASSIGN_OR_RETURN(derivation.gradients[1], Add(step, {kernel, g, maps}));
  }
  if (derivation.wants(2)) {
    const CoilAxes axes(modes, maps, kernel.rank() - 1);
    KW_ASSIGN_OR_RETURN(const Term of_modes, Add(step, {kernel, axes.TimesMaps(modes)}));
    KW_ASSIGN_OR_RETURN(const Term of_g, Add(step, {kernel, axes.TimesMaps(g)}));
    derivation.gradients[2] = axes.ToMaps(modes, of_g) + axes.ToMaps(g, of_modes);
  }
  return absl::OkStatus();
}

}  // namespace kernelwire
