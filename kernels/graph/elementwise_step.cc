// The table of the Elementwise step's functions.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/numeric/int128.h"
#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "kernels/graph/math.h"
#include "kernels/graph/promotion.h"
#include "kernels/graph/steps.h"

namespace kernelwire::graph {
namespace {

using enum Opcode;

// Powers up to this are products, which are faster than pow and about as accurate.
constexpr double kMaxMultipliedPower = 16;

// What a function takes, and what it does with the rest.
enum Takes : uint8_t {
  kBools = 1,
  kIntegers = 2,
  kFloats = 4,
  kComplexes = 8,
  // Bools count as int8.
  kBoolsAsIntegers = 16,
  // Bools and integers count as the smallest float that holds them, or as float64.
  kAsFloats = 32,
  kAsDoubles = 64,
  // A weak integer need not fit the other operand's dtype.
  kCompares = 128,

  kBits = kBools | kIntegers,
  kReals = kBits | kFloats,
  kAll = kReals | kComplexes,
  kRealNumbers = kBoolsAsIntegers | kIntegers | kFloats,
  kRealMath = kAsFloats | kFloats,
  kComplexMath = kRealMath | kComplexes,
};

struct Function {
  v1::Function name;
  int arity;
  uint8_t takes;
  // Of operands in one dtype.
  Term (*apply)(const Terms&);
};

template <Opcode kOpcode>
Term Of(const Terms& x) {
  return Apply(kOpcode, x);
}
template <Opcode kOpcode>
Term Swapped(const Terms& x) {
  return Apply(kOpcode, {x[1], x[0]});
}
template <Opcode kOpcode>
Term Rounded(const Terms& x) {
  return IsFloat(x[0].dtype()) ? Apply(kOpcode, x) : x[0];
}
template <Term (*kFunction)(Term)>
Term Unary(const Terms& x) {
  return kFunction(x[0]);
}
template <Term (*kFunction)(Term, Term)>
Term Binary(const Terms& x) {
  return kFunction(x[0], x[1]);
}

Term Square(Term x) { return x * x; }
Term NotEqual(Term x, Term y) { return Not(Equal(x, y)); }
Term IsNan(Term x) { return NotEqual(x, x); }
Term IsFinite(Term x) { return Not(IsNan(x - x)); }  // NOLINT(misc-redundant-expression)
Term Invert(Term x) {
  return x.dtype() == DType::kBool ? Not(x) : Apply(kXor, {x, Integer(*x.graph, -1, x.dtype())});
}
Term Relu(Term x) { return Where(Apply(kLessEqual, {x, Like(x, 0)}), Like(x, 0), x); }
Term Silu(Term x) { return x * Apply(kSigmoid, {x}); }
// erfc keeps its accuracy where 1 + erf would cancel.
Term Gelu(Term x) { return x * 0.5 * Apply(kErfc, {x * -(std::numbers::sqrt2 / 2)}); }
Term MakeComplex(Term x, Term y) {
  return Complex(Cast(x, Widened(x.dtype())), Cast(y, Widened(y.dtype())));
}
Term Select(const Terms& x) { return Where(x[0], x[1], x[2]); }

constexpr Function kFunctions[] = {
    {v1::FUNCTION_ADD, 2, kAll, Binary<operator+ >},
    {v1::FUNCTION_SUBTRACT, 2, kAll & ~kBools, Binary<operator- >},
    {v1::FUNCTION_MULTIPLY, 2, kAll, Binary<operator*>},
    {v1::FUNCTION_DIVIDE, 2, kAsDoubles | kFloats | kComplexes, Binary<operator/ >},
    {v1::FUNCTION_FLOOR_DIVIDE, 2, kRealNumbers, Of<kFloorDivide>},
    {v1::FUNCTION_REMAINDER, 2, kRealNumbers, Of<kRemainder>},
    {v1::FUNCTION_POWER, 2, kRealNumbers | kComplexes, Binary<Power>},
    {v1::FUNCTION_NEGATIVE, 1, kAll & ~kBools, Unary<operator- >},
    {v1::FUNCTION_ABS, 1, kAll, Unary<Abs>},
    {v1::FUNCTION_SIGN, 1, kIntegers | kFloats, Of<kSign>},
    {v1::FUNCTION_MAXIMUM, 2, kReals, Of<kMaximum>},
    {v1::FUNCTION_MINIMUM, 2, kReals, Of<kMinimum>},
    {v1::FUNCTION_SQUARE, 1, kRealNumbers | kComplexes, Unary<Square>},
    {v1::FUNCTION_EQUAL, 2, kAll | kCompares, Binary<Equal>},
    {v1::FUNCTION_NOT_EQUAL, 2, kAll | kCompares, Binary<NotEqual>},
    {v1::FUNCTION_LESS, 2, kReals | kCompares, Of<kLess>},
    {v1::FUNCTION_LESS_EQUAL, 2, kReals | kCompares, Of<kLessEqual>},
    {v1::FUNCTION_GREATER, 2, kReals | kCompares, Swapped<kLess>},
    {v1::FUNCTION_GREATER_EQUAL, 2, kReals | kCompares, Swapped<kLessEqual>},
    {v1::FUNCTION_ISNAN, 1, kAll, Unary<IsNan>},
    {v1::FUNCTION_ISFINITE, 1, kAll, Unary<IsFinite>},
    {v1::FUNCTION_WHERE, 3, kAll, Select},
    {v1::FUNCTION_BITWISE_AND, 2, kBits, Of<kAnd>},
    {v1::FUNCTION_BITWISE_OR, 2, kBits, Of<kOr>},
    {v1::FUNCTION_BITWISE_XOR, 2, kBits, Of<kXor>},
    {v1::FUNCTION_INVERT, 1, kBits, Unary<Invert>},
    {v1::FUNCTION_FLOOR, 1, kReals, Rounded<kFloor>},
    {v1::FUNCTION_CEIL, 1, kReals, Rounded<kCeil>},
    {v1::FUNCTION_RINT, 1, kRealMath, Of<kRint>},
    {v1::FUNCTION_SQRT, 1, kComplexMath, Unary<Sqrt>},
    {v1::FUNCTION_RSQRT, 1, kRealMath, Of<kRsqrt>},
    {v1::FUNCTION_EXP, 1, kComplexMath, Unary<Exp>},
    {v1::FUNCTION_EXPM1, 1, kRealMath, Of<kExpm1>},
    {v1::FUNCTION_LOG, 1, kComplexMath, Unary<Log>},
    {v1::FUNCTION_LOG1P, 1, kRealMath, Of<kLog1p>},
    {v1::FUNCTION_SIN, 1, kComplexMath, Unary<Sin>},
    {v1::FUNCTION_COS, 1, kComplexMath, Unary<Cos>},
    {v1::FUNCTION_TAN, 1, kRealMath, Of<kTan>},
    {v1::FUNCTION_ARCSIN, 1, kRealMath, Of<kAsin>},
    {v1::FUNCTION_ARCCOS, 1, kRealMath, Of<kAcos>},
    {v1::FUNCTION_ARCTAN, 1, kRealMath, Of<kAtan>},
    {v1::FUNCTION_ARCTAN2, 2, kRealMath, Of<kAtan2>},
    {v1::FUNCTION_HYPOT, 2, kRealMath, Of<kHypot>},
    {v1::FUNCTION_SINH, 1, kRealMath, Of<kSinh>},
    {v1::FUNCTION_COSH, 1, kRealMath, Of<kCosh>},
    {v1::FUNCTION_TANH, 1, kRealMath, Of<kTanh>},
    {v1::FUNCTION_ERF, 1, kRealMath, Of<kErf>},
    {v1::FUNCTION_EXP2, 1, kRealMath, Of<kExp2>},
    {v1::FUNCTION_LOG2, 1, kRealMath, Of<kLog2>},
    {v1::FUNCTION_RELU, 1, kReals, Unary<Relu>},
    {v1::FUNCTION_SIGMOID, 1, kRealMath, Of<kSigmoid>},
    {v1::FUNCTION_SILU, 1, kRealMath, Unary<Silu>},
    {v1::FUNCTION_GELU, 1, kRealMath, Unary<Gelu>},
    {v1::FUNCTION_SOFTPLUS, 1, kRealMath, Of<kSoftplus>},
    {v1::FUNCTION_REAL, 1, kAll, Unary<Real>},
    {v1::FUNCTION_IMAG, 1, kAll, Unary<Imag>},
    {v1::FUNCTION_CONJ, 1, kAll, Unary<Conj>},
    {v1::FUNCTION_ANGLE, 1, kComplexMath, Unary<Angle>},
    {v1::FUNCTION_COMPLEX, 2, kRealMath, Binary<MakeComplex>},
};

std::string NameOf(const Function& function) {
  return absl::AsciiStrToLower(absl::StripPrefix(v1::Function_Name(function.name), "FUNCTION_"));
}

// The dtype that the function works in.
absl::StatusOr<DType> WorkingDType(const Function& function, const Terms& operands) {
  const auto takes = [&](int flags) { return (function.takes & flags) != 0; };
  DType dtype = CommonDType(operands);
  if (!IsInexact(dtype)) {
    if (takes(kAsDoubles)) return DType::kFloat64;
    if (takes(kAsFloats)) {
      // Two integers need only a float that holds each.
      const bool any_weak = std::ranges::any_of(operands, &Term::weak);
      DType holds = DType::kFloat16;
      for (const Term operand : operands)
        holds = Promote(holds, any_weak ? dtype : operand.dtype());
      return holds;
    }
    if (takes(kBoolsAsIntegers))
      dtype = Promote(dtype, dtype == DType::kBool ? DType::kInt8 : dtype);
    for (const Term operand : operands) {
      if (takes(kCompares) && operand.weak && !CastChecked(operand, dtype).ok()) {
        dtype = Promote(dtype, DType::kInt64);
      }
    }
  }
  const int kind = IsComplex(dtype)   ? kComplexes
                   : IsFloat(dtype)   ? kFloats
                   : IsInteger(dtype) ? kIntegers
                                      : kBools;
  if (takes(kind)) return dtype;
  return InvalidArgument(NameOf(function), " does not take ", Name(dtype));
}

// Arithmetic on sizes is done here and now, so that its results can be sizes too.
std::optional<absl::int128> Fold(v1::Function function, const Terms& operands) {
  for (const Term operand : operands) {
    if (!operand.weak || operand.dtype() != DType::kInt64 || !KnownInteger(operand)) return {};
  }
  const absl::int128 x = *KnownInteger(operands.front());
  const absl::int128 y = *KnownInteger(operands.back());
  const absl::int128 quotient = y == 0 ? 0 : x / y - (x % y != 0 && (x < 0) != (y < 0) ? 1 : 0);
  switch (function) {
    case v1::FUNCTION_ADD:
      return x + y;
    case v1::FUNCTION_SUBTRACT:
      return x - y;
    case v1::FUNCTION_MULTIPLY:
      return x * y;
    case v1::FUNCTION_NEGATIVE:
      return -x;
    case v1::FUNCTION_FLOOR_DIVIDE:
      return quotient;
    case v1::FUNCTION_REMAINDER:
      return y == 0 ? 0 : x - quotient * y;
    case v1::FUNCTION_EQUAL:
    case v1::FUNCTION_NOT_EQUAL:
      return (x == y) == (function == v1::FUNCTION_EQUAL) ? 1 : 0;
    case v1::FUNCTION_LESS:
    case v1::FUNCTION_GREATER_EQUAL:
      return (x < y) == (function == v1::FUNCTION_LESS) ? 1 : 0;
    case v1::FUNCTION_GREATER:
    case v1::FUNCTION_LESS_EQUAL:
      return (x > y) == (function == v1::FUNCTION_GREATER) ? 1 : 0;
    default:
      return {};
  }
}

// A power whose exponent is a weak constant, where there is a better way than pow.
absl::StatusOr<Term> SimplePower(Term base, Term exponent) {
  const std::optional<double> known = exponent.weak ? KnownNumber(exponent) : std::nullopt;
  if (!known.has_value()) return Term();
  if (*known < 0 && !IsInexact(base.dtype())) {
    return InvalidArgument("an integer cannot be raised to the negative power ", *known);
  }
  if (*known == 0.5) return Sqrt(base);
  if (*known != std::floor(*known) || std::abs(*known) > kMaxMultipliedPower) return Term();
  return IntegerPower(base, static_cast<int64_t>(*known));
}

absl::Status FillInScalars(Graph& graph, const v1::Elementwise& options, Terms& inputs) {
  const auto gaps = std::ranges::count(inputs, kNone, &Term::id);
  if (gaps != options.scalars_size()) {
    return InvalidArgument(gaps, " inputs have no name, but there are ", options.scalars_size(),
                           " scalars");
  }
  auto scalar = options.scalars().begin();
  for (Term& input : inputs) {
    if (input) continue;
    KW_ASSIGN_OR_RETURN(input, AddScalar(graph, *scalar++));
  }
  return absl::OkStatus();
}

absl::StatusOr<Term> Evaluate(const Function& function, Terms operands) {
  if (const std::optional<absl::int128> folded = Fold(function.name, operands)) {
    if (*folded != static_cast<int64_t>(*folded)) return InvalidArgument("an integer overflows");
    return Integer(*operands[0].graph, static_cast<int64_t>(*folded),
                   (function.takes & kCompares) != 0 ? DType::kBool : DType::kInt64);
  }
  const int first_value = function.name == v1::FUNCTION_WHERE ? 1 : 0;
  const Term last = operands.back();
  KW_ASSIGN_OR_RETURN(const DType dtype,
                      WorkingDType(function, {operands.begin() + first_value, operands.end()}));
  for (int i = 0; i < function.arity; ++i) {
    KW_ASSIGN_OR_RETURN(operands[i],
                        CastChecked(operands[i], i < first_value ? DType::kBool : dtype));
  }
  if (function.name == v1::FUNCTION_POWER) {
    KW_ASSIGN_OR_RETURN(const Term power, SimplePower(operands[0], last));
    if (power) return power;
  }
  return function.apply(operands);
}

}  // namespace

absl::StatusOr<Term> AddElementwise(Graph& graph, const v1::Elementwise& options, Terms inputs) {
  const Function* const function =
      std::ranges::find(kFunctions, options.function(), &Function::name);
  if (function == std::end(kFunctions)) {
    return InvalidArgument("function is ", options.function(),
                           ", which is no function that this server knows");
  }
  if (inputs.size() != function->arity) {
    return InvalidArgument("there are ", inputs.size(), " inputs, but ", NameOf(*function),
                           " takes ", function->arity);
  }
  KW_RETURN_IF_ERROR(FillInScalars(graph, options, inputs));
  Dims shape;
  for (const Term input : inputs) {
    KW_ASSIGN_OR_RETURN(shape, CheckBroadcast(shape, input.shape()));
  }
  KW_ASSIGN_OR_RETURN(Term result, Evaluate(*function, inputs));
  result.weak = std::ranges::all_of(inputs, &Term::weak);
  return result;
}

absl::StatusOr<Term> AddScalar(Graph& graph, const v1::Scalar& scalar) {
  Term term;
  if (scalar.has_real()) {
    term = Number(graph, scalar.real(), DType::kFloat64);
  } else if (scalar.has_integer()) {
    term = Integer(graph, scalar.integer());
  } else if (scalar.has_boolean()) {
    term = Integer(graph, scalar.boolean(), DType::kBool);
  } else {
    return InvalidArgument("a scalar has no value");
  }
  if (scalar.has_imaginary()) {
    term = Complex(Cast(term, DType::kFloat64), Number(graph, scalar.imaginary(), DType::kFloat64));
  }
  term.weak = true;
  return term;
}

absl::StatusOr<Dims> CheckBroadcast(const Dims& first, const Dims& second) {
  std::optional<Dims> shape = Broadcast(first, second);
  if (!shape.has_value()) {
    return InvalidArgument("shapes ", ToString(first), " and ", ToString(second),
                           " do not broadcast");
  }
  KW_RETURN_IF_ERROR(CheckShape(*shape));
  return *std::move(shape);
}

}  // namespace kernelwire::graph
