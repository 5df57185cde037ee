#include "kernels/tile/typing.h"

#include <cmath>

#include "kernels/graph/math.h"
#include "kernels/graph/promotion.h"
#include "kernels/graph/steps.h"

namespace kernelwire::tile {
namespace {

using graph::Term;
using graph::Terms;
using Given = v1::TileInstruction;
using Kind = Instruction::Kind;

constexpr int kMaxLoopDepth = 4;
constexpr int kMaxArguments = 64;
// A loop is tried again each time that a carried value's dtype grows, and each try counts.
constexpr size_t kMaxOperations = 8192;

// The least magnitude that rounds to infinity.
double OverflowOf(DType dtype) {
  if (dtype == DType::kFloat16) return 0x1.ffep15;
  if (dtype == DType::kBfloat16) return 0x1.ffp127;
  return dtype == DType::kFloat32 ? 0x1.ffffffp127 : INFINITY;
}

// The bits of an integer or a bool, less any sign.
int MagnitudeBits(DType dtype) {
  return dtype == DType::kBool ? 1 : 8 * SizeOf(dtype) - IsSigned(dtype);
}

// CastChecked, but a constant infinity is the extreme of a dtype that has none.
absl::StatusOr<Term> Convert(Term x, DType dtype) {
  const double value = graph::KnownNumber(x).value_or(0);
  if (!IsInteger(dtype) || !std::isinf(value)) return graph::CastChecked(x, dtype);
  const auto most = static_cast<int64_t>(~uint64_t{0} >> (64 - MagnitudeBits(dtype)));
  return graph::Integer(*x.graph, value > 0 ? most : (IsSigned(dtype) ? ~most : 0), dtype);
}

// A constant in a tensor's dtype. Only a float may be rounded, and not to infinity.
absl::StatusOr<Term> ConvertFill(Term fill, const Parameter& parameter) {
  const DType dtype = parameter.dtype;
  const double value = *graph::KnownNumber(fill);
  bool fits = std::isinf(value);
  if (IsFloat(dtype)) {
    fits |= std::isnan(value) || std::abs(value) < OverflowOf(dtype);
  } else if (dtype == DType::kInt64 && graph::KnownInteger(fill)) {
    fits = true;  // As a double, it may have been rounded up to 2^63.
  } else {
    const double end = std::ldexp(1, MagnitudeBits(dtype));
    fits |= value == std::floor(value) && value >= (IsSigned(dtype) ? -end : 0) && value < end;
  }
  if (!fits) {
    return InvalidArgument("the fill value of ", Quoted(parameter.name), " is ", value,
                           ", which does not fit in ", Name(dtype),
                           "; an infinity gives any dtype's extreme");
  }
  if (dtype == DType::kBool) return graph::Integer(*fill.graph, value > 0, dtype);
  return Convert(fill, dtype);
}

// Each value is a scalar term of a graph of the typer's own.
class Typer {
 public:
  Typer(const v1::TileKernel& options, const std::vector<bool>& weak, Definition& definition)
      : options_(options), weak_(weak), definition_(definition) {}

  absl::Status Run(size_t& work) {
    KW_RETURN_IF_ERROR(AddBlock(0));
    work += graph_.nodes.size();
    if (position_ == terms_.size()) return absl::OkStatus();
    return InvalidArgument("instruction ", position_, " ends a loop, but none is open");
  }

 private:
  const Given& given() const { return options_.instructions(position_); }
  absl::Status Here(const absl::Status& status) const { return At(given().origin(), status); }

  // Stops at the end of a loop or of the list.
  absl::Status AddBlock(int depth) {
    for (; position_ < terms_.size() && !given().has_end(); ++position_) {
      if (given().has_loop()) {
        KW_RETURN_IF_ERROR(AddLoop(depth + 1));
        continue;
      }
      const absl::StatusOr<Term> term = Add();
      KW_RETURN_IF_ERROR(Here(term.status()));
      terms_[position_] = *term;
      Translate();
    }
    return absl::OkStatus();
  }

  absl::Status AddLoop(int depth) {
    KW_RETURN_IF_ERROR(Here(CheckCount(depth, "loops inside one another", kMaxLoopDepth)));
    KW_RETURN_IF_ERROR(Here(CheckPosition(given().loop(), "size", definition_.sizes.size())));
    const int loop = position_;
    Terms first;
    for (++position_; position_ < terms_.size() && given().has_carry(); ++position_) {
      KW_ASSIGN_OR_RETURN(const Terms arguments, Arguments(1));
      first.push_back(arguments[0]);
    }
    Terms next;
    for (bool changed = true; changed;) {
      Translate();
      const size_t emitted = code_.size();
      KW_ASSIGN_OR_RETURN(next, AddBody(loop, first, depth));
      std::fill(terms_.begin() + loop + 1 + first.size(), terms_.begin() + position_, Term());
      terms_[loop] = Term();
      changed = false;
      for (size_t i = 0; i < first.size(); ++i) {
        const DType dtype = graph::CommonDType({first[i], next[i]});
        const bool weak = first[i].weak && next[i].weak;
        if (dtype == first[i].dtype() && weak == first[i].weak) continue;
        if (!std::exchange(changed, true)) code_.resize(emitted);
        KW_ASSIGN_OR_RETURN(first[i], graph::CastChecked(first[i], dtype));
        first[i].weak = weak;
      }
      if (changed) std::fill_n(terms_.begin() + loop + 1, first.size(), Term());
    }
    Instruction end{.kind = Kind::kEnd};
    for (size_t i = 0; i < first.size(); ++i) {
      KW_ASSIGN_OR_RETURN(Term value, graph::CastChecked(next[i], first[i].dtype()));
      // The back ends update the carried values one after another.
      if (code_[ValueOf(value)].kind == Kind::kCarry) value = graph::Apply(Opcode::kCopy, {value});
      end.arguments.push_back(ValueOf(value));
    }
    Emit(std::move(end));
    return absl::OkStatus();
  }

  // Returns the next values, with `position_` at the loop's end.
  absl::StatusOr<Terms> AddBody(int loop, const Terms& first, int depth) {
    position_ = loop;
    terms_[position_] = Emit({.kind = Kind::kLoop, .source = given().loop()}, /*weak=*/true);
    for (const Term term : first) {
      ++position_;
      terms_[position_] = Emit(
          {.kind = Kind::kCarry, .dtype = term.dtype(), .arguments = {ValueOf(term)}}, term.weak);
    }
    ++position_;
    KW_RETURN_IF_ERROR(AddBlock(depth));
    if (position_ < terms_.size()) return Arguments(static_cast<int>(first.size()));
    return InvalidArgument("the loop of instruction ", loop, " has no end");
  }

  // With kNone, there may be any number.
  absl::StatusOr<Terms> Arguments(int count) const {
    KW_RETURN_IF_ERROR(CheckCount(given().arguments_size(), "arguments", kMaxArguments));
    if (graph_.nodes.size() > kMaxOperations) {
      return ResourceExhausted("the application comes to more than ", kMaxOperations,
                               " elementary operations, which is the limit");
    }
    if (count != kNone && given().arguments_size() != count) {
      return InvalidArgument("instruction ", position_, " has ", given().arguments_size(),
                             " arguments, but takes ", count);
    }
    Terms arguments;
    for (const int argument : given().arguments()) {
      if (argument < 0 || argument >= position_ || !terms_[argument]) {
        return InvalidArgument("instruction ", position_, " uses ", argument,
                               ", which is no earlier value, or one that ended with its loop");
      }
      arguments.push_back(terms_[argument]);
    }
    return arguments;
  }

  int Arity() const {
    if (given().has_constant() || given().has_size()) return 0;
    if (given().has_cast()) return given().cast().dtype() == v1::DTYPE_UNSPECIFIED ? 2 : 1;
    if (given().has_broadcast() || given().has_view() || given().has_reduce()) return 1;
    if (given().has_index()) return 1;
    return given().has_dot() ? 2 : kNone;
  }

  absl::StatusOr<Term> Add() {
    KW_ASSIGN_OR_RETURN(Terms arguments, Arguments(Arity()));
    switch (given().operation_case()) {
      case Given::kConstant:
        return Constant(given().constant());
      case Given::kSize:
        KW_RETURN_IF_ERROR(CheckPosition(given().size(), "size", definition_.sizes.size()));
        return Emit({.kind = Kind::kSize, .source = given().size()}, /*weak=*/true);
      case Given::kLoad:
        return AddAccess(Kind::kLoad, given().load(), arguments);
      case Given::kStore:
        return AddAccess(Kind::kStore, given().store(), arguments);
      case Given::kOffsets:
        KW_RETURN_IF_ERROR(CheckAxis(given().offsets(), definition_));
        return AddAccess(Kind::kOffsets, given().offsets().tensor(), arguments);
      case Given::kIndex:
        return AddIndex(arguments[0]);
      case Given::kFunction:
        return AddFunction(arguments);
      case Given::kCast: {
        DType dtype = arguments.back().dtype();
        if (arguments.size() == 1) {
          KW_ASSIGN_OR_RETURN(dtype, ParseDType(given().cast().dtype(), "the cast's dtype"));
        }
        KW_RETURN_IF_ERROR(CheckReal(dtype));
        KW_ASSIGN_OR_RETURN(const Term cast, Convert(arguments[0], dtype));
        return Rounded(cast);
      }
      case Given::kBroadcast:
        for (const int size : given().broadcast().sizes()) {
          KW_RETURN_IF_ERROR(CheckPosition(size, "size", definition_.sizes.size()));
        }
        return AddView(Kind::kBroadcast, arguments[0], given().broadcast().sizes());
      case Given::kView:
        return AddView(Kind::kView, arguments[0], given().view().axes());
      case Given::kReduce:
        return AddReduction(arguments[0]);
      case Given::kDot:
        return AddDot(arguments);
      default:
        return InvalidArgument("instruction ", position_,
                               " has no operation, or is a carry that does not follow its loop");
    }
  }

  absl::StatusOr<Term> Constant(const v1::Scalar& scalar) {
    KW_ASSIGN_OR_RETURN(const Term term, graph::AddScalar(graph_, scalar));
    KW_RETURN_IF_ERROR(CheckReal(term.dtype()));
    return term;
  }

  absl::StatusOr<Term> AddIndex(Term x) {
    KW_RETURN_IF_ERROR(CheckPosition(given().index(), "size", definition_.sizes.size()));
    const int value = ValueOf(x);
    if (!IsSigned(x.dtype()) || code_[value].kind == Kind::kLoop) return x;
    const Term index = graph::Cast(x, DType::kInt64);
    const Term size = Emit({.kind = Kind::kSize, .source = given().index()});
    const Term negative = graph::Apply(Opcode::kLess, {index, graph::Integer(graph_, 0)});
    return graph::Where(negative, index + size, index);
  }

  absl::StatusOr<Term> AddAccess(Kind kind, int tensor, Terms arguments) {
    KW_RETURN_IF_ERROR(CheckPosition(tensor, "tensor", definition_.parameters.size()));
    Parameter& parameter = definition_.parameters[tensor];
    if (kind == Kind::kLoad) {
      Term fill = graph::Integer(graph_, 0);
      if (options_.tensors(tensor).has_fill()) {
        KW_ASSIGN_OR_RETURN(fill, Constant(options_.tensors(tensor).fill()));
      }
      parameter.fills_with_zero = fill.node().detail == 0;
      KW_ASSIGN_OR_RETURN(fill, ConvertFill(fill, parameter));
      arguments.push_back(fill);
    }
    Instruction access{.kind = kind, .source = tensor};
    Term last;
    if (kind == Kind::kOffsets) {
      access.numbers = {given().offsets().axis()};
    } else if (arguments.empty()) {
      return InvalidArgument("a store has no value");
    } else {
      access.dtype = parameter.dtype;
      KW_ASSIGN_OR_RETURN(last, Convert(arguments.back(), parameter.dtype));
      arguments.pop_back();
    }
    for (const Term index : arguments) {
      if (!IsInteger(index.dtype())) {
        return InvalidArgument("an index of ", Quoted(parameter.name), " is ", Name(index.dtype()),
                               ", but must be an integer");
      }
      access.arguments.push_back(ValueOf(graph::Cast(index, DType::kInt64)));
    }
    if (last) access.arguments.push_back(ValueOf(last));
    const Term result = Emit(std::move(access), kind == Kind::kLoad && weak_[tensor]);
    return kind == Kind::kStore ? Term() : result;
  }

  absl::StatusOr<Term> AddFunction(const Terms& arguments) {
    v1::Elementwise function;
    function.set_function(given().function());
    KW_ASSIGN_OR_RETURN(Term result, graph::AddElementwise(graph_, function, arguments));
    KW_RETURN_IF_ERROR(CheckReal(result.dtype()));
    // Otherwise a mask of 0 and minus infinity would make all that it meets float64.
    if (given().function() == v1::FUNCTION_WHERE)
      result.weak = arguments[1].weak && arguments[2].weak;
    return result;
  }

  template <typename List>
  absl::StatusOr<Term> AddView(Kind kind, Term x, const List& numbers) {
    KW_RETURN_IF_ERROR(CheckCount(numbers.size(), "axes", kMaxRank));
    return Emit({.kind = kind,
                 .dtype = x.dtype(),
                 .arguments = {ValueOf(x)},
                 .numbers = {numbers.begin(), numbers.end()}},
                x.weak);
  }

  absl::StatusOr<Term> AddReduction(Term x) {
    const v1::Reduce::Kind kind = given().reduce().kind();
    const bool sums = kind == v1::Reduce::KIND_UNSPECIFIED || kind == v1::Reduce::KIND_SUM;
    if (!sums && kind != v1::Reduce::KIND_MAX && kind != v1::Reduce::KIND_MIN) {
      return InvalidArgument("a reduction's kind is ", kind, ", but must be sum, max or min");
    }
    const Opcode extreme = kind == v1::Reduce::KIND_MAX ? Opcode::kMax : Opcode::kMin;
    return Emit({.kind = Kind::kReduce,
                 .opcode = sums ? Opcode::kSum : extreme,
                 .dtype = sums ? glue::RegisterOf(x.dtype()) : x.dtype(),
                 .arguments = {ValueOf(x)},
                 .numbers = {given().reduce().axis()}});
  }

  absl::StatusOr<Term> AddDot(const Terms& operands) {
    const DType dtype = graph::CommonDType(operands);
    if (!IsFloat(dtype)) return InvalidArgument("dot takes floats, but has ", Name(dtype));
    Instruction dot{.kind = Kind::kDot, .dtype = glue::RegisterOf(dtype)};
    for (const Term each : operands)
      dot.arguments.push_back(ValueOf(Rounded(graph::Cast(each, dtype))));
    return Emit(std::move(dot));
  }

  // A term that is not weak, and that has no more precision than its dtype.
  Term Rounded(Term x) {
    x.weak = false;
    if (x.dtype() != DType::kFloat16 && x.dtype() != DType::kBfloat16) return x;
    int source = ValueOf(x);
    while (code_[source].kind == Kind::kView) source = code_[source].arguments[0];
    if (code_[source].kind == Kind::kLoad || code_[source].opcode == Opcode::kConvert) return x;
    return Emit({.opcode = Opcode::kConvert, .dtype = x.dtype(), .arguments = {ValueOf(x)}});
  }

  int ValueOf(Term term) {
    Translate();
    return values_[term.id];
  }

  Term Emit(Instruction instruction, bool weak = false) {
    Translate();
    Term term = graph_.Add({.kind = graph::Node::Kind::kInput, .dtype = instruction.dtype});
    term.weak = weak;
    values_.push_back(Append(std::move(instruction)));
    return term;
  }

  int Append(Instruction instruction) {
    instruction.origin = position_;
    code_.push_back(std::move(instruction));
    return static_cast<int>(code_.size()) - 1;
  }

  // Makes instructions of the nodes that the glue has added.
  void Translate() {
    while (values_.size() < graph_.nodes.size()) {
      const graph::Node& node = graph_.nodes[values_.size()];
      Instruction instruction{
          .kind = node.opcode == Opcode::kConstant ? Kind::kConstant : Kind::kMap,
          .opcode = node.opcode,
          .dtype = node.dtype,
          .bits = node.detail};
      for (const int input : node.inputs) instruction.arguments.push_back(values_[input]);
      int value = Append(std::move(instruction));
      const bool compares = node.opcode >= Opcode::kEqual && node.opcode <= Opcode::kLessEqual;
      if (node.opcode > Opcode::kSelect && !compares && !IsFloat(node.dtype) &&
          glue::RegisterOf(node.dtype) != node.dtype) {
        value = Append({.opcode = Opcode::kConvert, .dtype = node.dtype, .arguments = {value}});
      }
      values_.push_back(value);
    }
  }

  const v1::TileKernel& options_;
  const std::vector<bool>& weak_;
  Definition& definition_;
  std::vector<Instruction>& code_ = definition_.instructions;
  graph::Graph graph_{{}, /*taped=*/false};
  // For each of the message's instructions, its term while that is in scope.
  std::vector<Term> terms_ = std::vector<Term>(options_.instructions_size());
  // For each node, its place in `code_`.
  std::vector<int> values_;
  int position_ = 0;
};

}  // namespace

absl::Status AddInstructions(const v1::TileKernel& options, const std::vector<bool>& weak,
                             Definition& definition, size_t& work) {
  return Typer(options, weak, definition).Run(work);
}

absl::Status CheckCount(int64_t count, absl::string_view items, int limit) {
  if (count <= limit) return absl::OkStatus();
  return ResourceExhausted("there are ", count, " ", items, ", but the limit is ", limit);
}

absl::Status CheckPosition(int position, absl::string_view item, size_t count) {
  if (position >= 0 && position < count) return absl::OkStatus();
  return InvalidArgument("there is no ", item, " ", position, " among ", count);
}

absl::Status CheckAxis(const v1::TileAxis& axis, const Definition& definition) {
  KW_RETURN_IF_ERROR(CheckPosition(axis.tensor(), "tensor", definition.parameters.size()));
  return CheckPosition(axis.axis(), "axis", definition.parameters[axis.tensor()].rank);
}

absl::Status CheckReal(DType dtype) {
  if (!IsComplex(dtype)) return absl::OkStatus();
  return InvalidArgument("a tile cannot be ", Name(dtype), "; use its real and imaginary parts");
}

}  // namespace kernelwire::tile
