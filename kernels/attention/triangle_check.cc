#include "kernels/attention/triangle_check.h"

#include "kernels/attention/common_checks.h"
#include "kernels/attention/triangle_problem.h"
#include "kernels/runtime/status.h"

namespace kernelwire {
namespace {

using attention::kHeadSizeMultiple;
using attention::kMaxHeadSize;
using attention::TriangleSizes;

// Kernels count queries and keys in 32 bits, with room for rounding up.
constexpr int64_t kMaxLength = int64_t{1} << 30;

absl::Status CheckHeadSize(const Operand& q) {
  const int64_t size = q.size(-1);
  if (size > 0 && size <= kMaxHeadSize &&
      (size < kHeadSizeMultiple || size % kHeadSizeMultiple == 0)) {
    return absl::OkStatus();
  }
  return InvalidArgument("q has head size ", size, ", but it must be 1 to ", kHeadSizeMultiple - 1,
                         " or a multiple of ", kHeadSizeMultiple, " up to ", kMaxHeadSize);
}

absl::Status CheckDTypes(Operands& operands) {
  const Operand& q = *operands[attention::kQ];
  KW_RETURN_IF_ERROR(q.ExpectDType(attention::kDTypes));
  KW_RETURN_IF_ERROR(operands[attention::kK]->ExpectDType({q.dtype}));
  KW_RETURN_IF_ERROR(operands[attention::kV]->ExpectDType({q.dtype}));
  KW_RETURN_IF_ERROR(attention::CheckBiasDType(*operands[attention::kBias], q));
  const Operand* mask = operands[attention::kMask];
  return mask == nullptr ? absl::OkStatus() : mask->ExpectDType({DType::kBool});
}

absl::StatusOr<TriangleSizes> CheckShapes(Operands& operands) {
  const Operand& q = *operands[attention::kQ];
  const Operand& k = *operands[attention::kK];
  KW_RETURN_IF_ERROR(q.ExpectRank(5, "[B, N, H, Q, D]"));
  KW_RETURN_IF_ERROR(k.ExpectRank(5, "[B, N, H, K, D]"));
  KW_RETURN_IF_ERROR(CheckHeadSize(q));
  KW_RETURN_IF_ERROR(attention::CheckCount(q, q.size(3), kMaxLength, "queries"));
  KW_RETURN_IF_ERROR(attention::CheckCount(k, k.size(3), kMaxLength, "keys"));
  const TriangleSizes sizes = {.batch = q.size(0),
                               .rows = q.size(1),
                               .heads = q.size(2),
                               .queries = static_cast<int>(q.size(3)),
                               .keys = static_cast<int>(k.size(3)),
                               .head_size = static_cast<int>(q.size(4))};
  KW_RETURN_IF_ERROR(
      k.ExpectShape({sizes.batch, sizes.rows, sizes.heads, sizes.keys, sizes.head_size},
                    "with the B, N, H and D of q"));
  KW_RETURN_IF_ERROR(operands[attention::kV]->ExpectShape(k.shape(), "like k"));
  KW_RETURN_IF_ERROR(operands[attention::kBias]->ExpectShape(
      {sizes.batch, 1, sizes.heads, sizes.queries, sizes.keys}, "for [B, 1, H, Q, K]"));
  if (const Operand* mask = operands[attention::kMask]) {
    KW_RETURN_IF_ERROR(
        mask->ExpectShape({sizes.batch, sizes.rows, 1, 1, sizes.keys}, "for [B, N, 1, 1, K]"));
  }
  return sizes;
}

// Notes where an input of rank 5 lies, which may be in a copy.
void Locate(int input, Operands& operands, TriangleProblem& problem) {
  Operand* operand = operands[input];
  if (operand == nullptr) return;
  if (input != attention::kBias && input != attention::kMask) {
    const bool is_padded = operand->size(4) < kHeadSizeMultiple;
    attention::AlignRows(*operand, is_padded ? 1 : TriangleProblem::kRowAlignment);
  }
  const Dims& strides = operand->layout.strides;
  problem.strides[input] = {strides[0], strides[1], strides[2], strides[3], strides[4]};
}

// The options and the inputs that both steps have.
template <typename Options>
absl::Status CheckShared(const Options& options, Operands& operands, TriangleProblem& problem) {
  KW_RETURN_IF_ERROR(CheckDTypes(operands));
  KW_ASSIGN_OR_RETURN(problem.sizes, CheckShapes(operands));
  KW_RETURN_IF_ERROR(attention::CheckWork(
      static_cast<double>(operands[attention::kQ]->layout.elements()) * problem.sizes.keys));
  KW_ASSIGN_OR_RETURN(problem.scale, attention::CheckScale(options, problem.sizes.head_size));
  problem.dtype = operands[attention::kQ]->dtype;
  problem.bias_dtype = operands[attention::kBias]->dtype;
  KW_ASSIGN_OR_RETURN(problem.allows_tf32,
                      attention::CheckCompute(options.compute(), problem.dtype));
  for (int input = attention::kQ; input <= attention::kMask; ++input) {
    Locate(input, operands, problem);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Checked> CheckTriangleAttention(const v1::TriangleAttention& options,
                                               Operands& operands) {
  KW_RETURN_IF_ERROR(operands.Expect({"q", "k", "v", "bias"}, {"mask"}));
  auto problem = std::make_shared<TriangleAttentionProblem>();
  KW_RETURN_IF_ERROR(CheckShared(options, operands, *problem));
  problem->returns_stats = options.return_stats();
  const Operand& q = *operands[attention::kQ];
  Checked checked = {.problem = problem, .outputs = {{q.dtype, q.shape()}}};
  if (options.return_stats()) {
    const TensorType stats = attention::StatsType(q);
    checked.outputs.insert(checked.outputs.end(), {stats, stats});
  }
  return checked;
}

absl::StatusOr<Checked> CheckTriangleAttentionBackward(const v1::TriangleAttentionBackward& options,
                                                       Operands& operands) {
  const std::initializer_list<absl::string_view> later = {"mask", "out", "lse", "amax", "dout"};
  KW_RETURN_IF_ERROR(operands.Expect({"q", "k", "v", "bias"}, later));
  auto problem = std::make_shared<TriangleAttentionBackwardProblem>();
  KW_RETURN_IF_ERROR(CheckShared(options, operands, *problem));
  const Operand& q = *operands[attention::kQ];
  for (int input = attention::kSavedOut; input <= attention::kDout; ++input) {
    Operand* operand = operands[input];
    if (operand == nullptr) {
      return InvalidArgument("input ", input, " (", later.begin()[input - attention::kMask],
                             ") is missing");
    }
    if (input == attention::kSavedLse || input == attention::kSavedAmax) {
      KW_RETURN_IF_ERROR(attention::TakeStats(*operand, q));
    } else {
      KW_RETURN_IF_ERROR(attention::ExpectLike(*operand, q));
      Locate(input, operands, *problem);
    }
  }
  const bool omitted[] = {options.omit_dq(), options.omit_dk(), options.omit_dv(),
                          options.omit_dbias()};
  Checked checked = {.problem = problem};
  for (int input = attention::kQ; input <= attention::kBias; ++input) {
    if (omitted[input]) continue;
    problem->wanted[input] = true;
    checked.outputs.push_back({operands[input]->dtype, operands[input]->shape()});
  }
  if (checked.outputs.empty()) return InvalidArgument("all four gradients are omitted");
  return checked;
}

}  // namespace kernelwire
