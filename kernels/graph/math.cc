#include "kernels/graph/math.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "kernels/graph/arrays.h"

namespace kernelwire::graph {
namespace {

using enum Opcode;

Term Constant(Graph& graph, uint64_t bits, DType dtype) {
  return graph.Add({.opcode = kConstant, .dtype = dtype, .detail = bits, .free = true});
}

bool IsConstant(const Node& node) {
  return node.kind == Node::Kind::kOpcode && node.opcode == kConstant;
}

Term Is(Term x, double value) { return Equal(x, Like(x, value)); }

// `x`, or 0 where the condition holds.
Term Unless(Term condition, Term x) { return Where(condition, Like(x, 0), x); }

// `x`, or 1 where it is 0, so that a branch that is not taken stays finite.
Term Nonzero(Term x) { return Where(Is(x, 0), Like(x, 1), x); }

// The gradient of operand `i` of `result`, whose cotangent is `g`.
Term Derivative(Opcode opcode, const Terms& operands, Term result, Term g, size_t i) {
  const Term x = operands[0];
  const Term y = operands.back();
  const Term own = operands[i];
  const Term other = i == 0 ? y : x;
  switch (opcode) {
    case kSelect:
      return i == 1 ? Where(x, g, Like(g, 0)) : Unless(x, g);
    case kAdd:
      return g;
    case kSubtract:
      return i == 0 ? g : -g;
    case kMultiply:
      return g * other;
    case kDivide:
      return i == 0 ? g / y : -(g * result) / y;
    case kNegative:
      return -g;
    case kAbs:
      return g * Apply(kSign, {x});
    case kCopySign:
      return i == 0 ? g * Apply(kSign, {x}) * Apply(kCopySign, {Like(y, 1), y}) : Term();
    case kMaximum:
    case kMinimum: {
      const Term loses =
          opcode == kMaximum ? Apply(kLess, {own, other}) : Apply(kLess, {other, own});
      return Unless(loses, Where(Equal(x, y), g * 0.5, g));
    }
    case kRemainder:
      return i == 0 ? g : -g * Apply(kFloorDivide, {x, y});
    case kPower:
      return i == 0 ? g * y * Power(x, Nonzero(y) - 1) : g * result * Log(Nonzero(x));
    case kSqrt:
      return g / (result * 2);
    case kRsqrt:
      return g * result * result * result * -0.5;
    case kExp:
      return g * result;
    case kExp2:
      return g * result * std::numbers::ln2;
    case kExpm1:
      return g * (result + 1);
    case kLog:
      return g / x;
    case kLog1p:
      return g / (x + 1);
    case kLog2:
      return g / (x * std::numbers::ln2);
    case kSin:
      return g * Cos(x);
    case kCos:
      return -g * Sin(x);
    case kTan:
      return g * (result * result + 1);
    case kAsin:
    case kAcos:
      return (opcode == kAsin ? g : -g) * Apply(kRsqrt, {(1 - x) * (x + 1)});
    case kAtan:
      return g / (x * x + 1);
    case kAtan2:
      return (i == 0 ? g : -g) * other / Nonzero(x * x + y * y);
    case kHypot:
      return g * own / Nonzero(result);
    case kSinh:
      return g * Apply(kCosh, {x});
    case kCosh:
      return g * Apply(kSinh, {x});
    case kTanh:
      return g * (1 - result * result);
    case kErf:
    case kErfc:
      return g * Exp(-(x * x)) * ((opcode == kErf ? 2 : -2) * std::numbers::inv_sqrtpi);
    case kSigmoid:
      return g * result * (1 - result);
    case kSoftplus:
      return g * Apply(kSigmoid, {x});
    default:
      // The rest are constant wherever they have a derivative.
      return {};
  }
}

Term Part(Term x, int part) {
  const Term result = x.graph->Add({.kind = Node::Kind::kPart,
                                    .dtype = RealOf(x.dtype()),
                                    .layout = Layout::RowMajor(x.shape()),
                                    .inputs = {x.id},
                                    .detail = static_cast<uint64_t>(part),
                                    .free = true});
  return x.graph->Record(result, {x}, [part](Term g, size_t /*i*/) {
    return part == 0 ? Complex(g, Like(g, 0)) : Complex(Like(g, 0), g);
  });
}

struct Parts {
  explicit Parts(Term z) : real(Real(z)), imaginary(Imag(z)) {}

  Term real;
  Term imaginary;
};

}  // namespace

std::optional<Dims> Broadcast(const Dims& first, const Dims& second) {
  if (first.size() < second.size()) return Broadcast(second, first);
  Dims shape = first;
  for (size_t axis = 0; axis < second.size(); ++axis) {
    int64_t& size = shape[shape.size() - second.size() + axis];
    if (size == 1) size = second[axis];
    if (second[axis] != 1 && second[axis] != size) return std::nullopt;
  }
  return shape;
}

Term Integer(Graph& graph, int64_t value, DType dtype) { return Constant(graph, value, dtype); }

Term Number(Graph& graph, double value, DType dtype) {
  if (IsComplex(dtype)) return Cast(Number(graph, value, RealOf(dtype)), dtype);
  if (!IsFloat(dtype)) return Integer(graph, static_cast<int64_t>(value), dtype);
  return Constant(graph,
                  dtype == DType::kFloat64 ? std::bit_cast<uint64_t>(value)
                                           : std::bit_cast<uint32_t>(static_cast<float>(value)),
                  dtype);
}

std::optional<int64_t> KnownInteger(Term x) {
  if (!IsConstant(x.node()) || IsFloat(x.dtype())) return std::nullopt;
  return static_cast<int64_t>(x.node().detail);
}

std::optional<double> KnownNumber(Term x) {
  const Node& node = x.node();
  if (!IsConstant(node)) return std::nullopt;
  if (node.dtype == DType::kFloat64) return std::bit_cast<double>(node.detail);
  if (IsFloat(node.dtype)) return std::bit_cast<float>(static_cast<uint32_t>(node.detail));
  return node.dtype == DType::kUint64 ? static_cast<double>(node.detail) : *KnownInteger(x);
}

Term Iota(Graph& graph, int64_t count) {
  return graph.Add({.opcode = kOffset,
                    .dtype = DType::kInt64,
                    .layout = Layout::RowMajor({count}),
                    .free = true});
}

Term Expand(Term x, const Dims& shape) {
  const Term result = x.graph->Add(
      {.dtype = x.dtype(), .layout = Layout::RowMajor(shape), .inputs = {x.id}, .free = true});
  return x.graph->Record(result, {x}, [](Term g, size_t /*i*/) { return g; });
}

Term Identity(Term x) {
  return x.node().fusible() ? Expand(x, x.shape()) : BroadcastTo(x, x.shape());
}

Term StopGradient(Term x) {
  const Graph::Untaped untaped(*x.graph);
  return Identity(x);
}

Term Cast(Term x, DType dtype) {
  const DType from = x.dtype();
  if (from == dtype) return x;
  if (IsComplex(dtype)) {
    const Term real = Cast(Real(x), RealOf(dtype));
    return Complex(real, IsComplex(from) ? Cast(Imag(x), RealOf(dtype)) : Like(real, 0));
  }
  if (IsComplex(from)) return dtype == DType::kBool ? Not(Is(x, 0)) : Cast(Real(x), dtype);
  const std::optional<double> number = KnownNumber(x);
  Term result;
  if (number.has_value() && (dtype == DType::kFloat32 || dtype == DType::kFloat64)) {
    result = Number(*x.graph, *number, dtype);
  } else {
    result = x.graph->Add({.opcode = kConvert,
                           .dtype = dtype,
                           .layout = Layout::RowMajor(x.shape()),
                           .inputs = {x.id},
                           .free = SizeOf(dtype) >= SizeOf(from) || x.rank() == 0});
  }
  return x.graph->Record(result, {x}, [from](Term g, size_t /*i*/) { return Cast(g, from); });
}

Term Apply(Opcode opcode, const Terms& operands) {
  const bool compares = opcode >= kEqual && opcode <= kLessEqual;
  Node node{.opcode = opcode, .dtype = compares ? DType::kBool : operands.back().dtype()};
  Dims shape;
  for (const Term operand : operands) {
    shape = *Broadcast(shape, operand.node().shape());
    node.inputs.push_back(operand.id);
  }
  node.layout = Layout::RowMajor(std::move(shape));
  Graph& graph = *operands[0].graph;
  const Term result = graph.Add(std::move(node));
  return graph.Record(result, operands,
                      [=](Term g, size_t i) { return Derivative(opcode, operands, result, g, i); });
}

Term Real(Term x) { return IsComplex(x.dtype()) ? Part(x, 0) : x; }
Term Imag(Term x) { return IsComplex(x.dtype()) ? Part(x, 1) : ZerosLike(x); }

Term Complex(Term real, Term imaginary) {
  Graph& graph = *real.graph;
  const Dims shape = *Broadcast(real.shape(), imaginary.shape());
  const Term result =
      graph.Add({.kind = Node::Kind::kComplex,
                 .dtype = real.dtype() == DType::kFloat32 ? DType::kComplex64 : DType::kComplex128,
                 .layout = Layout::RowMajor(shape),
                 .inputs = {real.id, imaginary.id},
                 .free = IsConstant(real.node()) || IsConstant(imaginary.node())});
  return graph.Record(result, {real, imaginary},
                      [](Term g, size_t i) { return Part(g, static_cast<int>(i)); });
}

Term Conj(Term x) { return IsComplex(x.dtype()) ? Complex(Real(x), -Imag(x)) : x; }

Term operator-(Term x) {
  if (!IsComplex(x.dtype())) return Apply(kNegative, {x});
  return Complex(-Real(x), -Imag(x));
}

Term operator+(Term x, Term y) {
  if (!IsComplex(x.dtype())) return Apply(kAdd, {x, y});
  return Complex(Real(x) + Real(y), Imag(x) + Imag(y));
}

Term operator-(Term x, Term y) {
  if (!IsComplex(x.dtype())) return Apply(kSubtract, {x, y});
  return Complex(Real(x) - Real(y), Imag(x) - Imag(y));
}

Term operator*(Term x, Term y) {
  if (!IsComplex(x.dtype())) return Apply(kMultiply, {x, y});
  const auto [a, b] = Parts(x);
  const auto [c, d] = Parts(y);
  return Complex(a * c - b * d, a * d + b * c);
}

Term operator/(Term x, Term y) {
  if (!IsComplex(x.dtype())) return Apply(kDivide, {x, y});
  const auto [a, b] = Parts(x);
  // Scaled, so that the squares neither overflow nor vanish.
  const Term scale = StopGradient(Apply(kMaximum, {Abs(Real(y)), Abs(Imag(y))}));
  const Term c = Real(y) / scale;
  const Term d = Imag(y) / scale;
  const Term divisor = (c * c + d * d) * scale;
  return Complex((a * c + b * d) / divisor, (b * c - a * d) / divisor);
}

Term Equal(Term x, Term y) {
  if (!IsComplex(x.dtype())) return Apply(kEqual, {x, y});
  return Apply(kAnd, {Equal(Real(x), Real(y)), Equal(Imag(x), Imag(y))});
}

Term Not(Term condition) { return Is(condition, 0); }

Term Where(Term condition, Term x, Term y) {
  if (!IsComplex(x.dtype())) return Apply(kSelect, {condition, x, y});
  return Complex(Where(condition, Real(x), Real(y)), Where(condition, Imag(x), Imag(y)));
}

Term Abs(Term x) {
  return IsComplex(x.dtype()) ? Apply(kHypot, {Real(x), Imag(x)}) : Apply(kAbs, {x});
}

Term Angle(Term x) { return Apply(kAtan2, {Imag(x), Real(x)}); }

Term Sqrt(Term x) {
  if (!IsComplex(x.dtype())) return Apply(kSqrt, {x});
  const auto [a, b] = Parts(x);
  // The larger part of the root has no cancellation, and the smaller follows from it.
  const Term left = Apply(kLess, {a, Like(a, 0)});
  const Term larger = Sqrt(Where(left, -a, a) * 0.5 + Abs(x) * 0.5);
  const Term smaller = b / (Nonzero(larger) * 2);
  return Complex(Where(left, Abs(smaller), larger),
                 Where(left, Apply(kCopySign, {larger, b}), smaller));
}

Term Exp(Term x) {
  if (!IsComplex(x.dtype())) return Apply(kExp, {x});
  const auto [a, b] = Parts(x);
  const Term length = Exp(a);
  return Complex(length * Cos(b), length * Sin(b));
}

Term Log(Term x) {
  return IsComplex(x.dtype()) ? Complex(Log(Abs(x)), Angle(x)) : Apply(kLog, {x});
}

Term Sin(Term x) {
  if (!IsComplex(x.dtype())) return Apply(kSin, {x});
  const auto [a, b] = Parts(x);
  return Complex(Sin(a) * Apply(kCosh, {b}), Cos(a) * Apply(kSinh, {b}));
}

Term Cos(Term x) {
  if (!IsComplex(x.dtype())) return Apply(kCos, {x});
  const auto [a, b] = Parts(x);
  return Complex(Cos(a) * Apply(kCosh, {b}), -(Sin(a) * Apply(kSinh, {b})));
}

Term Power(Term x, Term y) {
  if (!IsComplex(x.dtype())) return Apply(kPower, {x, y});
  const Term power = Exp(y * Log(Nonzero(x)));
  return Unless(Apply(kAnd, {Is(x, 0), Not(Is(y, 0))}), power);
}

Term IntegerPower(Term x, int64_t exponent) {
  if (exponent == 0) return Expand(Like(x, 1), x.shape());
  if (exponent == 1) return x;
  Term result;
  {
    const Graph::Untaped untaped(*x.graph);
    const Term half = IntegerPower(x, exponent < 0 ? -exponent : exponent / 2);
    result = exponent < 0 ? 1 / half : (exponent % 2 == 0 ? half * half : half * half * x);
  }
  // The rules of those products would pass through twice the exponent, which overflows far sooner.
  return x.graph->Record(result, {x}, [=](Term g, size_t /*i*/) {
    return g * Conj(IntegerPower(x, exponent - 1) * static_cast<double>(exponent));
  });
}

Term Reduce(Opcode reduction, Term x, uint32_t axes) {
  if (axes == 0) return x;
  if (IsComplex(x.dtype()))
    return Complex(Reduce(kSum, Real(x), axes), Reduce(kSum, Imag(x), axes));
  Dims shape = x.shape();
  for (int axis = 0; axis < x.rank(); ++axis) {
    if ((axes >> axis & 1) != 0) shape[axis] = 1;
  }
  const Term result = x.graph->Add({.opcode = reduction,
                                    .dtype = x.dtype(),
                                    .layout = Layout::RowMajor(shape),
                                    .inputs = {x.id},
                                    .detail = axes});
  return x.graph->Record(result, {x}, [=](Term g, size_t /*i*/) {
    if (reduction == kSum) return Expand(g, x.shape());
    // Equal extremes share the gradient.
    const Term extreme = Cast(Equal(x, result), Widened(x.dtype()));
    return Cast(extreme * (Cast(g, extreme.dtype()) / Reduce(kSum, extreme, axes)), x.dtype());
  });
}

Term SumTo(Term x, const Dims& shape) {
  const int added = x.rank() - static_cast<int>(shape.size());
  uint32_t axes = 0;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis < added || shape[axis - added] != x.size(axis)) axes |= 1U << axis;
  }
  return Reshape(Reduce(kSum, x, axes), shape);
}

Term Mean(Term x, uint32_t axes) {
  double count = 1;
  for (int axis = 0; axis < x.rank(); ++axis) count *= (axes >> axis & 1) != 0 ? x.size(axis) : 1;
  if (IsComplex(x.dtype())) return Complex(Mean(Real(x), axes), Mean(Imag(x), axes));
  return Cast(Reduce(kSum, Cast(x, Widened(x.dtype())), axes) / count, x.dtype());
}

Term Softmax(Term x, int axis) {
  const uint32_t axes = 1U << axis;
  Term result;
  {
    const Graph::Untaped untaped(*x.graph);
    const Term wide = Cast(x, Widened(x.dtype()));
    const Term weights = Exp(wide - Reduce(kMax, wide, axes));
    result = Cast(weights * (1 / Reduce(kSum, weights, axes)), x.dtype());
  }
  return x.graph->Record(result, {x}, [=](Term g, size_t /*i*/) {
    return result * (g - Reduce(kSum, g * result, axes));
  });
}

DType Widened(DType dtype) { return IsFloat(dtype) ? glue::RegisterOf(dtype) : dtype; }

}  // namespace kernelwire::graph
