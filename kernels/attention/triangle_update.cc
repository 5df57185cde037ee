// The triangle multiplicative update, whose formula is in attention.proto.
//
// The sum over k is a matrix product for each hidden channel, which wants the channels outermost.
// The projections on either side of it read or write that order by taking a factor transposed, so
// no kernel only moves data. Memory bounds all but that one product.
#include "kernels/attention/triangle_update.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/graph/arrays.h"
#include "kernels/graph/math.h"
#include "kernels/graph/matmul.h"

namespace kernelwire {
namespace {

using graph::Opcode;
using graph::Term;
using Options = v1::TriangleMultiplicativeUpdate;

constexpr double kDefaultEps = 1e-5;

enum Input {
  kX,
  kPInWeight,
  kGInWeight,
  kPOutWeight,
  kGOutWeight,
  kPairMask,
  kNormInWeight,
  kNormInBias,
  kPInBias,
  kGInBias,
  kNormOutWeight,
  kNormOutBias,
  kPOutBias,
  kGOutBias,
  kInputCount,
};

// The shape of x without its channels.
Dims PairShape(Dims shape) {
  shape.pop_back();
  return shape;
}

Dims WithFirst(int64_t size, Dims shape) {
  shape.insert(shape.begin(), size);
  return shape;
}

absl::Status CheckParameters(Operands& operands) {
  const Operand& p_in = *operands[kPInWeight];
  KW_RETURN_IF_ERROR(p_in.ExpectRank(2, "[2 H, C]"));
  KW_RETURN_IF_ERROR(operands[kPOutWeight]->ExpectRank(2, "[O, H]"));
  if (p_in.size(0) % 2 != 0) {
    return InvalidArgument("p_in_weight has ", p_in.size(0),
                           " rows, but must have an even number: half for each factor");
  }
  const int64_t channels = operands[kX]->size(-1);
  const int64_t hidden = p_in.size(0) / 2;
  const int64_t outputs = operands[kPOutWeight]->size(0);
  const struct {
    std::vector<Input> inputs;
    Dims shape;
    absl::string_view axes;
  } kinds[] = {{{kPInWeight, kGInWeight}, {2 * hidden, channels}, "for [2 H, C]"},
               {{kPOutWeight}, {outputs, hidden}, "for [O, H]"},
               {{kGOutWeight}, {outputs, channels}, "for [O, C]"},
               {{kNormInWeight, kNormInBias}, {channels}, "for [C]"},
               {{kPInBias, kGInBias}, {2 * hidden}, "for [2 H]"},
               {{kNormOutWeight, kNormOutBias}, {hidden}, "for [H]"},
               {{kPOutBias, kGOutBias}, {outputs}, "for [O]"}};
  for (const auto& [inputs, shape, axes] : kinds) {
    for (const Input input : inputs) {
      if (operands[input] == nullptr) continue;
      KW_RETURN_IF_ERROR(operands[input]->ExpectDType(kFloatDTypes));
      KW_RETURN_IF_ERROR(operands[input]->ExpectShape(shape, axes));
    }
  }
  const Dims widest = WithFirst(std::max(2 * hidden, outputs), PairShape(operands[kX]->shape()));
  return WithContext(CheckShape(widest), "a projection of x");
}

absl::Status CheckMask(const Operand& mask, const Dims& pairs) {
  if (IsComplex(mask.dtype)) {
    return InvalidArgument("mask is ", Name(mask.dtype), ", but must be bools or real numbers");
  }
  if (graph::Broadcast(mask.shape(), pairs) == pairs) return absl::OkStatus();
  return InvalidArgument("mask has shape ", ToString(mask.shape()),
                         ", which does not broadcast to the pairs of x, ", ToString(pairs));
}

absl::Status Check(const Options& options, Operands operands) {
  KW_RETURN_IF_ERROR(
      operands.Expect({"x", "p_in_weight", "g_in_weight", "p_out_weight", "g_out_weight"},
                      {"mask", "norm_in_weight", "norm_in_bias", "p_in_bias", "g_in_bias",
                       "norm_out_weight", "norm_out_bias", "p_out_bias", "g_out_bias"}));
  const Operand& x = *operands[kX];
  KW_RETURN_IF_ERROR(x.ExpectDType(kFloatDTypes));
  if (x.rank() < 3 || x.size(-2) != x.size(-3)) {
    return InvalidArgument("x has shape ", ToString(x.shape()), ", but must be [..., N, N, C]");
  }
  KW_RETURN_IF_ERROR(CheckParameters(operands));
  if (const Operand* mask = operands[kPairMask]) {
    KW_RETURN_IF_ERROR(CheckMask(*mask, PairShape(x.shape())));
  }
  if (!std::isfinite(options.eps()) || options.eps() < 0) {
    return InvalidArgument("eps is ", options.eps(), ", but must be finite and not negative");
  }
  if (!v1::AttentionCompute_IsValid(options.compute())) {
    return InvalidArgument("compute is ", options.compute(), ", which this server does not know");
  }
  if (Options::Direction_IsValid(options.direction())) return absl::OkStatus();
  return InvalidArgument("direction is ", options.direction(), ", which this server does not know");
}

Term Swapped(Term matrices) { return Transpose(matrices, {0, 2, 1}); }

// Makes the nodes. A tensor of pairs has its channels on the first axis or on the last.
class Update {
 public:
  Update(const Options& options, const graph::Terms& inputs)
      : inputs_(inputs.begin(), inputs.end()),
        pairs_(PairShape(inputs_[kX].shape())),
        last_(inputs_[kX].rank() - 1),
        dtype_(inputs_[kX].dtype()),
        eps_(options.has_eps() ? options.eps() : kDefaultEps),
        is_incoming_(options.direction() == Options::DIRECTION_INCOMING) {
    inputs_.resize(kInputCount);
    if (dtype_ == DType::kFloat32 && options.compute() == v1::ATTENTION_COMPUTE_TF32) {
      products_.compute = Compute::k32FFastTf32;
    }
  }

  absl::StatusOr<Term> Add() const {
    const Term normed = AsRows(Norm(inputs_[kX], last_, kNormInWeight, kNormInBias), last_);
    KW_ASSIGN_OR_RETURN(const Term edges, Project(normed, kPInWeight, kPInBias, 0));
    KW_ASSIGN_OR_RETURN(const Term edge_gates, Project(normed, kGInWeight, kGInBias, 0));
    KW_ASSIGN_OR_RETURN(const Term sums, SumOverTriangles(Masked(Gated(edges, edge_gates))));
    const Term hidden = AsRows(Norm(sums, 0, kNormOutWeight, kNormOutBias), 0);
    KW_ASSIGN_OR_RETURN(const Term update, Project(hidden, kPOutWeight, kPOutBias, last_));
    KW_ASSIGN_OR_RETURN(const Term gates, Project(normed, kGOutWeight, kGOutBias, last_));
    return Gated(update, gates);
  }

 private:
  static Term Wide(Term x) { return Cast(x, graph::Widened(x.dtype())); }

  absl::StatusOr<Term> Product(Term a, Term b) const { return BatchedMatmul(a, b, products_); }

  // A vector of parameters, which broadcasts along `axis` of `like`.
  Term Along(Input input, int axis, Term like) const {
    Dims shape(like.rank() - axis, 1);
    shape[0] = inputs_[input].size(0);
    return Cast(Reshape(inputs_[input], shape), like.dtype());
  }

  Term Norm(Term x, int axis, Input weight, Input bias) const {
    const Term mean = Mean(Wide(x), 1U << axis);
    // Along the first axis the variance is a kernel of its own, and a shared difference would be
    // stored for the next one.
    const Term deviation = Wide(x) - mean;
    const Term variance = Mean(deviation * deviation, 1U << axis);
    Term result = (Wide(x) - mean) * graph::Apply(Opcode::kRsqrt, {variance + eps_});
    if (inputs_[weight]) result = result * Along(weight, axis, result);
    if (inputs_[bias]) result = result + Along(bias, axis, result);
    return Cast(result, dtype_);
  }

  // A view of shape [1, pairs, channels].
  Term AsRows(Term x, int axis) const {
    const int64_t pairs = ElementCount(pairs_);
    return axis == 0 ? Swapped(Reshape(x, {1, x.size(0), pairs}))
                     : Reshape(x, {1, pairs, x.size(axis)});
  }

  // A linear layer whose channels come out along `axis`, widened.
  absl::StatusOr<Term> Project(Term rows, Input weight, Input bias, int axis) const {
    const Term matrix =
        Reshape(Cast(inputs_[weight], dtype_), WithFirst(1, inputs_[weight].shape()));
    KW_ASSIGN_OR_RETURN(const Term product, axis == 0 ? Product(matrix, Swapped(rows))
                                                      : Product(rows, Swapped(matrix)));
    Dims shape = pairs_;
    shape.insert(shape.begin() + axis, matrix.size(1));
    const Term result = Wide(Reshape(product, shape));
    return inputs_[bias] ? result + Along(bias, axis, result) : result;
  }

  Term Gated(Term values, Term gates) const {
    return Cast(values * graph::Apply(Opcode::kSigmoid, {gates}), dtype_);
  }

  Term Masked(Term edges) const {
    const Term mask = inputs_[kPairMask];
    if (!mask) return edges;
    return mask.dtype() == DType::kBool ? Where(mask, edges, Like(edges, 0))
                                        : edges * Cast(mask, dtype_);
  }

  // From [2 H, ..., N, N] to [H, ..., N, N].
  absl::StatusOr<Term> SumOverTriangles(Term edges) const {
    const int64_t length = pairs_.back();
    const Dims shape = WithFirst(edges.size(0) / 2, pairs_);
    const int64_t matrices = ElementCount(absl::MakeConstSpan(shape).first(shape.size() - 2));
    const Term both = Reshape(edges, {2 * matrices, length, length});
    const Term a = Slice(both, {{0, matrices}, {0, length}, {0, length}});
    const Term b = Slice(both, {{matrices, matrices}, {0, length}, {0, length}});
    KW_ASSIGN_OR_RETURN(const Term sums,
                        is_incoming_ ? Product(Swapped(a), b) : Product(a, Swapped(b)));
    return Reshape(sums, shape);
  }

  std::vector<Term> inputs_;
  const Dims pairs_;
  const int last_;
  const DType dtype_;
  const double eps_;
  const bool is_incoming_;
  MatmulOptions products_;
};

}  // namespace

absl::StatusOr<graph::Terms> AddTriangleMultiplicativeUpdate(const Options& options,
                                                             const graph::Terms& inputs) {
  KW_RETURN_IF_ERROR(Check(options, graph::OperandsOf(inputs)));
  KW_ASSIGN_OR_RETURN(const Term result, Update(options, inputs).Add());
  return graph::Terms{result};
}

}  // namespace kernelwire
