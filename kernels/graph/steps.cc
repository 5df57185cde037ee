#include "kernels/graph/steps.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "absl/numeric/int128.h"
#include "absl/strings/str_join.h"
#include "kernels/graph/arrays.h"
#include "kernels/graph/math.h"
#include "kernels/graph/matmul_step.h"
#include "kernels/graph/promotion.h"

namespace kernelwire::graph {
namespace {

using TermOr = absl::StatusOr<Term>;

constexpr double kDefaultNormEps = 1e-5;

// Refuses too many inputs, and an absent one unless it is among the last `optional`.
absl::Status Expect(const Terms& inputs, std::initializer_list<absl::string_view> names,
                    size_t optional = 0) {
  if (inputs.size() > names.size()) {
    return InvalidArgument("there are ", inputs.size(), " inputs, but the operation takes ",
                           names.size() == 0 ? "none" : absl::StrJoin(names, ", "));
  }
  for (size_t i = 0; i + optional < names.size(); ++i) {
    if (i >= inputs.size() || !inputs[i]) {
      return InvalidArgument("input ", i, " (", names.begin()[i], ") is missing");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<int> AxisOf(Term x, int axis) {
  if (axis >= -x.rank() && axis < x.rank()) return axis < 0 ? axis + x.rank() : axis;
  return InvalidArgument("axis is ", axis, ", but the input has shape ", ToString(x.shape()));
}

absl::StatusOr<Dims> ShapeOf(absl::Span<const int64_t> sizes) {
  KW_RETURN_IF_ERROR(CheckShape(sizes));
  return Dims(sizes.begin(), sizes.end());
}

absl::Status ExpectFloat(Term x, absl::string_view name) {
  return Operand{.name = std::string(name), .dtype = x.dtype()}.ExpectDType(kFloatDTypes);
}

absl::Status ExpectBroadcastsTo(Term x, absl::string_view name, const Dims& shape) {
  if (Broadcast(x.shape(), shape) == shape) return absl::OkStatus();
  return InvalidArgument(name, " has shape ", ToString(x.shape()), ", which does not broadcast to ",
                         ToString(shape));
}

Term Flattened(Term x) { return Reshape(x, {ElementCount(x.shape())}); }

Term Weak(Term x, bool weak = true) { return {x.graph, x.id, weak}; }

TermOr CastTo(Term x, v1::Dtype number) {
  KW_ASSIGN_OR_RETURN(const DType dtype, ParseDType(number, "dtype"));
  return CastChecked(x, dtype);
}

TermOr AddFull(Graph& graph, const v1::Full& options) {
  KW_ASSIGN_OR_RETURN(Term value, AddScalar(graph, options.value()));
  KW_ASSIGN_OR_RETURN(const Dims shape, ShapeOf(options.shape()));
  if (options.dtype() != v1::DTYPE_UNSPECIFIED) {
    KW_ASSIGN_OR_RETURN(value, CastTo(value, options.dtype()));
    value.weak = false;
  }
  return shape.empty() ? value : Expand(value, shape);
}

// Python's len(range(start, stop, step)).
absl::int128 CountOf(int64_t start, int64_t stop, int64_t step) {
  const absl::int128 span = absl::int128(stop) - start + step + (step > 0 ? -1 : 1);
  return std::max<absl::int128>(span / step, 0);
}

TermOr AddArange(Graph& graph, const v1::Arange& options) {
  const int64_t step = options.has_step() ? options.step() : 1;
  if (step == 0) return InvalidArgument("step is 0");
  const auto count = static_cast<int64_t>(
      std::min<absl::int128>(CountOf(options.start(), options.stop(), step), kMaxElements + 1));
  KW_RETURN_IF_ERROR(CheckShape({count}));
  const Term values = Iota(graph, count) * Integer(graph, step) + Integer(graph, options.start());
  return options.dtype() == v1::DTYPE_UNSPECIFIED ? values : CastTo(values, options.dtype());
}

absl::Status CheckSize(Term x, const v1::ExpectSize& options) {
  const std::optional<int64_t> size = KnownInteger(x);
  if (!size.has_value()) return InvalidArgument("the input is not a size");
  if (*size == options.size()) return absl::OkStatus();
  return InvalidArgument(
      "a choice was made by a size when the steps were traced, and these sizes choose otherwise: "
      "they give ",
      *size, " here, not ", options.size());
}

TermOr AddReduce(Term x, const v1::Reduce& options) {
  uint32_t axes = (1U << x.rank()) - 1;
  if (options.has_over()) {
    KW_ASSIGN_OR_RETURN(const Dims listed, AxesOf(x, options.over()));
    axes = 0;
    for (const int64_t axis : listed) axes |= 1U << axis;
  }
  Dims kept;
  bool empty = false;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if ((axes >> axis & 1) == 0) kept.push_back(x.size(axis));
    empty |= (axes >> axis & 1) != 0 && x.size(axis) == 0;
  }
  const DType dtype = x.dtype();
  Term result;
  switch (options.kind()) {
    case v1::Reduce::KIND_UNSPECIFIED:
    case v1::Reduce::KIND_SUM: {
      const DType total = IsUnsigned(dtype) ? DType::kUint64 : DType::kInt64;
      result = Reduce(Opcode::kSum, IsInexact(dtype) ? x : Cast(x, total), axes);
      break;
    }
    case v1::Reduce::KIND_MEAN:
      result = Mean(IsInexact(dtype) ? x : Cast(x, DType::kFloat64), axes);
      break;
    case v1::Reduce::KIND_MAX:
    case v1::Reduce::KIND_MIN:
      if (IsComplex(dtype)) return InvalidArgument("complex numbers have no maximum or minimum");
      if (empty) {
        return InvalidArgument("the input has shape ", ToString(x.shape()),
                               ", and an empty axis has no maximum or minimum");
      }
      result =
          Reduce(options.kind() == v1::Reduce::KIND_MAX ? Opcode::kMax : Opcode::kMin, x, axes);
      break;
    default:
      return InvalidArgument("kind is ", options.kind(), ", which this server does not know");
  }
  return options.keepdims() ? result : Reshape(result, kept);
}

TermOr AddVdot(Term x, Term y) {
  if (ElementCount(x.shape()) != ElementCount(y.shape())) {
    return InvalidArgument("shapes ", ToString(x.shape()), " and ", ToString(y.shape()),
                           " do not have equally many elements");
  }
  const DType dtype = CommonDType({x, y});
  const Term products = Conj(Cast(x, Widened(dtype))) * Cast(Reshape(y, x.shape()), Widened(dtype));
  return Reshape(Cast(Reduce(Opcode::kSum, products, (1U << x.rank()) - 1), dtype), {});
}

TermOr AddSoftmax(Term x, const v1::Softmax& options) {
  KW_RETURN_IF_ERROR(ExpectFloat(x, "x"));
  KW_ASSIGN_OR_RETURN(const int axis, AxisOf(x, options.has_axis() ? options.axis() : -1));
  return Softmax(x, axis);
}

TermOr AddLayerNorm(const Terms& inputs, const v1::LayerNorm& options) {
  const Term x = inputs[0];
  KW_RETURN_IF_ERROR(ExpectFloat(x, "x"));
  KW_ASSIGN_OR_RETURN(const int axis, AxisOf(x, -1));
  const double eps = options.has_eps() ? options.eps() : kDefaultNormEps;
  if (!std::isfinite(eps) || eps < 0) {
    return InvalidArgument("eps is ", eps, ", but must be finite and not negative");
  }
  const Term wide = Cast(x, Widened(x.dtype()));
  const Term centred = wide - Mean(wide, 1U << axis);
  Term result = centred * Apply(Opcode::kRsqrt, {Mean(centred * centred, 1U << axis) + eps});
  for (size_t i = 1; i < inputs.size(); ++i) {
    if (!inputs[i]) continue;
    const Operand operand{.name = i == 1 ? "weight" : "bias", .layout = inputs[i].node().layout};
    KW_RETURN_IF_ERROR(ExpectFloat(inputs[i], operand.name));
    KW_RETURN_IF_ERROR(operand.ExpectShape({x.size(axis)}, "like the last axis of x"));
    const Term term = Cast(inputs[i], wide.dtype());
    result = i == 1 ? result * term : result + term;
  }
  return Cast(result, x.dtype());
}

TermOr AddTranspose(Term x, const v1::Transpose& options) {
  Dims order(x.rank());
  std::iota(order.rbegin(), order.rend(), 0);
  if (options.has_order()) {
    KW_ASSIGN_OR_RETURN(order, AxesOf(x, options.order()));
  }
  if (order.size() == x.rank()) return Transpose(x, order);
  return InvalidArgument("the order has ", order.size(), " axes, but the input has shape ",
                         ToString(x.shape()));
}

TermOr AddReshape(Term x, const v1::Reshape& options) {
  Dims shape(options.shape().begin(), options.shape().end());
  auto* const open = std::ranges::find(shape, -1);
  if (open != shape.end()) *open = 1;
  KW_RETURN_IF_ERROR(CheckShape(shape));
  const int64_t count = ElementCount(x.shape());
  const int64_t known = ElementCount(shape);
  if (open != shape.end() ? known == 0 || count % known != 0 : known != count) {
    return InvalidArgument("shape ", ToString(x.shape()), " cannot be reshaped to ",
                           ToString(options.shape()));
  }
  if (open != shape.end()) *open = count / known;
  return Reshape(x, shape);
}

TermOr AddBroadcastTo(Term x, const v1::BroadcastTo& options) {
  KW_ASSIGN_OR_RETURN(const Dims shape, ShapeOf(options.shape()));
  KW_RETURN_IF_ERROR(ExpectBroadcastsTo(x, "the input", shape));
  return BroadcastTo(x, shape);
}

absl::StatusOr<Range> RangeOf(const v1::Index::Slice& slice, int64_t size) {
  const int64_t step = slice.has_step() ? slice.step() : 1;
  if (step == 0) return InvalidArgument("a slice's step is 0");
  const int64_t lowest = step > 0 ? 0 : -1;
  const int64_t highest = lowest + size;
  const auto bound = [&](int64_t given) {
    return std::clamp(given < 0 ? given + size : given, lowest, highest);
  };
  const int64_t start = slice.has_start() ? bound(slice.start()) : (step > 0 ? lowest : highest);
  const int64_t stop = slice.has_stop() ? bound(slice.stop()) : (step > 0 ? highest : lowest);
  return Range{start, static_cast<int64_t>(CountOf(start, stop, step)), step};
}

TermOr AddIndex(Term x, const v1::Index& options) {
  using Item = v1::Index::Item;
  const auto count = [&](Item::ItemCase kind) {
    return std::ranges::count(options.items(), kind, &Item::item_case);
  };
  const int64_t unnamed = x.rank() - count(Item::kPosition) - count(Item::kSlice);
  if (unnamed < 0 || count(Item::kEllipsis) > 1) {
    return InvalidArgument("there are too many indices for shape ", ToString(x.shape()));
  }
  Window window = WholeOf(x.shape());
  Dims shape;
  int axis = 0;
  for (const Item& item : options.items()) {
    if (item.has_new_axis()) {
      shape.push_back(1);
    } else if (item.has_ellipsis()) {
      for (int i = 0; i < unnamed; ++i) shape.push_back(x.size(axis++));
    } else if (item.has_slice()) {
      KW_ASSIGN_OR_RETURN(window[axis], RangeOf(item.slice(), x.size(axis)));
      shape.push_back(window[axis++].count);
    } else if (item.has_position()) {
      const int64_t size = x.size(axis);
      if (item.position() < -size || item.position() >= size) {
        return InvalidArgument("index ", item.position(), " is out of range for an axis of size ",
                               size);
      }
      window[axis++] = {(item.position() + size) % size, 1};
    } else {
      return InvalidArgument("an item of the index is not set");
    }
  }
  while (axis < x.rank()) shape.push_back(x.size(axis++));
  KW_RETURN_IF_ERROR(CheckShape(shape));
  // Only adding axes, as in x[:, None], has a gradient that needs no zeros round it.
  const bool whole =
      count(Item::kPosition) == 0 && std::ranges::all_of(options.items(), [](const Item& item) {
        return item.slice().ByteSizeLong() == 0;
      });
  return Reshape(whole ? x : Slice(x, window), shape);
}

TermOr AddConcatenate(const Terms& inputs, const v1::Concatenate& options) {
  if (inputs.empty() || !std::ranges::all_of(inputs, &Term::operator bool)) {
    return InvalidArgument("an input is missing");
  }
  KW_ASSIGN_OR_RETURN(const int axis, AxisOf(inputs[0], options.axis()));
  const DType dtype = CommonDType(inputs);
  Dims shape = inputs[0].shape();
  shape[axis] = 0;
  std::vector<Piece> pieces;
  for (const Term input : inputs) {
    Dims others = input.shape();
    if (others.size() == shape.size()) others[axis] = shape[axis];
    if (others != shape) {
      return InvalidArgument("input ", pieces.size(), " has shape ", ToString(input.shape()),
                             ", but must match input 0's ", ToString(inputs[0].shape()),
                             " apart from axis ", axis);
    }
    pieces.push_back({Cast(input, dtype), WholeOf(input.shape())});
    pieces.back().window[axis].start = shape[axis];
    shape[axis] += input.size(axis);
    KW_RETURN_IF_ERROR(CheckShape(shape));
  }
  return Assemble(shape, pieces);
}

TermOr AddPad(Term x, const v1::Pad& options) {
  Dims shape = x.shape();
  Window window = WholeOf(shape);
  for (const auto* widths : {&options.before(), &options.after()}) {
    if (widths->size() != 1 && widths->size() != x.rank()) {
      return InvalidArgument("there are ", widths->size(), " widths, but the input has shape ",
                             ToString(x.shape()));
    }
    for (int axis = 0; axis < x.rank(); ++axis) {
      const int64_t width = widths->Get(widths->size() == 1 ? 0 : axis);
      if (width < 0 || width > kMaxElements) {
        return InvalidArgument("a width is ", width, ", but must be from 0 to 2^40");
      }
      shape[axis] += width;
      if (widths == &options.before()) window[axis].start = width;
    }
  }
  KW_RETURN_IF_ERROR(CheckShape(shape));
  Term border = Like(x, 0);
  if (options.has_value()) {
    KW_ASSIGN_OR_RETURN(border, AddScalar(*x.graph, options.value()));
    KW_ASSIGN_OR_RETURN(border, CastChecked(border, x.dtype()));
  }
  return Assemble(shape, {{border, WholeOf(shape)}, {x, window}});
}

TermOr IndicesOf(Term given) {
  const DType dtype = given.dtype();
  if (!IsInteger(dtype))
    return InvalidArgument("indices is ", Name(dtype), ", but must be integers");
  if (dtype == DType::kUint64) {
    // One that would wrap round to a valid index must stay out of range.
    const Term highest = Integer(*given.graph, std::numeric_limits<int64_t>::max(), dtype);
    given = Apply(Opcode::kMinimum, {given, highest});
  }
  return dtype == DType::kInt32 ? given : Cast(given, DType::kInt64);
}

TermOr AddTake(Term x, Term given, const v1::Take& options) {
  KW_ASSIGN_OR_RETURN(const Term indices, IndicesOf(given));
  if (!options.has_axis()) return Take(Flattened(x), indices, 0);
  KW_ASSIGN_OR_RETURN(const int axis, AxisOf(x, options.axis()));
  return Take(x, indices, axis);
}

TermOr AddWriteRows(Term table, Term given, Term rows) {
  if (table.rank() == 0) return InvalidArgument("table is a scalar, which has no rows");
  KW_ASSIGN_OR_RETURN(const Term indices, IndicesOf(given));
  Dims shape = indices.shape();
  for (int axis = 1; axis < table.rank(); ++axis) shape.push_back(table.size(axis));
  KW_RETURN_IF_ERROR(CheckShape(shape));
  KW_RETURN_IF_ERROR(ExpectBroadcastsTo(rows, "rows", shape));
  KW_ASSIGN_OR_RETURN(rows, CastChecked(rows, table.dtype()));
  return WriteRows(table, indices, rows.shape() == shape ? rows : Expand(rows, shape));
}

// A step of the glue with one output. The result is absent for any other step.
TermOr AddGlue(Graph& graph, const v1::Step& step, const Terms& inputs) {
  using Step = v1::Step;
  // Checks the inputs, and gives a result with a dtype of its own.
  const auto with = [&](std::initializer_list<absl::string_view> names, auto add,
                        size_t optional = 0) -> TermOr {
    KW_RETURN_IF_ERROR(Expect(inputs, names, optional));
    KW_ASSIGN_OR_RETURN(const Term result, add());
    return Weak(result, false);
  };
  const Term x = inputs.empty() ? Term() : inputs[0];
  switch (step.operation_case()) {
    case Step::kFull:
      KW_RETURN_IF_ERROR(Expect(inputs, {}));
      return AddFull(graph, step.full());
    case Step::kAxisSize: {
      KW_RETURN_IF_ERROR(Expect(inputs, {"x"}));
      KW_ASSIGN_OR_RETURN(const int axis, AxisOf(x, step.axis_size().axis()));
      return Weak(Integer(graph, x.size(axis)));
    }
    case Step::kIdentity:
      KW_RETURN_IF_ERROR(Expect(inputs, {"x"}));
      return Weak(step.identity().stop_gradient() ? StopGradient(x) : Identity(x), x.weak);
    case Step::kElementwise:
      return AddElementwise(graph, step.elementwise(), inputs);
    case Step::kArange:
      return with({}, [&] { return AddArange(graph, step.arange()); });
    case Step::kCast:
      return with({"x"}, [&] { return CastTo(x, step.cast().dtype()); });
    case Step::kReduce:
      return with({"x"}, [&] { return AddReduce(x, step.reduce()); });
    case Step::kVdot:
      return with({"x", "y"}, [&] { return AddVdot(x, inputs[1]); });
    case Step::kSoftmax:
      return with({"x"}, [&] { return AddSoftmax(x, step.softmax()); });
    case Step::kLayerNorm:
      return with(
          {"x", "weight", "bias"}, [&] { return AddLayerNorm(inputs, step.layer_norm()); }, 2);
    case Step::kTranspose:
      return with({"x"}, [&] { return AddTranspose(x, step.transpose()); });
    case Step::kReshape:
      return with({"x"}, [&] { return AddReshape(x, step.reshape()); });
    case Step::kBroadcastTo:
      return with({"x"}, [&] { return AddBroadcastTo(x, step.broadcast_to()); });
    case Step::kIndex:
      return with({"x"}, [&] { return AddIndex(x, step.index()); });
    case Step::kConcatenate:
      return AddConcatenate(inputs, step.concatenate());
    case Step::kPad:
      return with({"x"}, [&] { return AddPad(x, step.pad()); });
    case Step::kTake:
      return with({"x", "indices"}, [&] { return AddTake(x, inputs[1], step.take()); });
    case Step::kWriteRows:
      return with({"table", "indices", "rows"},
                  [&] { return AddWriteRows(x, inputs[1], inputs[2]); });
    default:
      return Term();
  }
}

}  // namespace

absl::StatusOr<Dims> AxesOf(Term x, const v1::Axes& given) {
  Dims axes;
  for (const int each : given.axes()) {
    KW_ASSIGN_OR_RETURN(const int axis, AxisOf(x, each));
    if (std::ranges::count(axes, axis) > 0)
      return InvalidArgument("axis ", axis, " is named twice");
    axes.push_back(axis);
  }
  return axes;
}

absl::StatusOr<Terms> AddClientStep(Graph& graph, const v1::Step& step, const Terms& inputs) {
  if (step.has_expect_size()) {
    KW_RETURN_IF_ERROR(Expect(inputs, {"size"}));
    KW_RETURN_IF_ERROR(CheckSize(inputs[0], step.expect_size()));
    return Terms();
  }
  if (step.has_matmul()) return AddMatmul(step.matmul(), inputs);
  KW_ASSIGN_OR_RETURN(const Term result, AddGlue(graph, step, inputs));
  if (result) return Terms{result};
  return graph.AddStep(step, inputs);
}

}  // namespace kernelwire::graph
