#include "kernels/attention/general/check.h"

#include "kernels/attention/common_checks.h"
#include "kernels/attention/general/problem.h"
#include "kernels/runtime/status.h"

namespace kernelwire {
namespace attention::general {
namespace {

constexpr int kMaxHeadSize = 256;
// Far on either side of those in use, and neither they nor their inverses overflow.
constexpr double kMinSoftCap = 0x1p-20;
constexpr double kMaxSoftCap = 0x1p20;
// Times the heads, this stays within 64 bits.
constexpr int64_t kMaxPackedSequences = 1 << 22;
constexpr int kAbsent = -1;

// The strides of a tensor that broadcasts to rank 4, times `unit`.
Strided StridesOf(const Layout& layout, int unit = 1) {
  const auto stride = [&](int from_end) {
    const int axis = layout.rank() - from_end;
    return axis < 0 || layout.shape[axis] == 1 ? 0 : layout.strides[axis] * unit;
  };
  return {.batch = stride(4), .head = stride(3), .row = stride(2), .column = stride(1)};
}

// Has the operand copied unless kernels can read its rows where they lie.
Strided TakeRows(Operand& operand, int unit = 1) {
  const bool has_whole_chunks = operand.size(3) * SizeOf(operand.dtype) % kRowAlignment == 0;
  AlignRows(operand, has_whole_chunks ? kRowAlignment : 1);
  return StridesOf(operand.layout, unit);
}

absl::Status CheckLength(const Operand& operand, int64_t count, absl::string_view what) {
  return CheckCount(operand, count, kMaxLength, what);
}

// For the operand that sets the dtype and the head size.
absl::Status CheckLeader(const Operand& operand, absl::string_view axes) {
  KW_RETURN_IF_ERROR(operand.ExpectDType(kDTypes));
  KW_RETURN_IF_ERROR(operand.ExpectRank(4, axes));
  if (operand.size(3) >= 1 && operand.size(3) <= kMaxHeadSize) return absl::OkStatus();
  return InvalidArgument(operand.name, " has head size ", operand.size(3),
                         ", but it must be from 1 to ", kMaxHeadSize);
}

absl::Status ExpectBatch(const Operand& operand, int64_t batch, absl::string_view reason) {
  Dims shape = operand.shape();
  shape[0] = batch;
  return operand.ExpectShape(shape, reason);
}

// Reads how the sequences lie in `queries` and `keys`, both of rank 4.
class SequenceReader {
 public:
  // `positions` is indexed by SequenceInput.
  SequenceReader(Operands& operands, const std::array<int, kSequenceInputs>& positions,
                 SequencesProblem& problem)
      : problem_(problem), sequences_(problem.sequences) {
    for (int input = 0; input < kSequenceInputs; ++input) {
      inputs_[input] = positions[input] == kAbsent ? nullptr : operands[positions[input]];
      if (inputs_[input]) problem.sequence_inputs[input] = {positions[input], inputs_[input]->name};
    }
  }

  absl::Status Read(const Operand& queries, const Operand& keys) {
    problem_.dtype = queries.dtype;
    count_ = queries.size(0);
    if (const Operand* offsets = inputs_[kQueryOffsets]) {
      KW_RETURN_IF_ERROR(offsets->ExpectRank(1, "[S + 1]"));
      count_ = std::max<int64_t>(offsets->size(0) - 1, 0);
    }
    if ((inputs_[kQueryOffsets] || inputs_[kKeyOffsets]) && count_ > kMaxPackedSequences) {
      return InvalidArgument("there are ", count_, " packed sequences, but may be at most ",
                             kMaxPackedSequences);
    }
    reason_ = absl::StrCat("for ", count_, " sequences");
    KW_RETURN_IF_ERROR(ReadSide(queries, kQueryOffsets, kQueryLengths, sequences_.queries));
    return ReadSide(keys, kKeyOffsets, kKeyLengths, sequences_.keys);
  }

 private:
  absl::Status ReadIntegers(SequenceInput input, const Dims& shape, Integers& integers) const {
    Operand* const operand = inputs_[input];
    if (operand == nullptr) return absl::OkStatus();
    KW_RETURN_IF_ERROR(operand->ExpectDType(kIndexDTypes));
    KW_RETURN_IF_ERROR(operand->ExpectShape(shape, reason_));
    operand->MakeContiguous();
    integers.element_bytes = SizeOf(operand->dtype);
    return absl::OkStatus();
  }

  absl::Status ReadSide(const Operand& tensor, SequenceInput offsets, SequenceInput lengths,
                        Side& side) {
    KW_RETURN_IF_ERROR(CheckLength(tensor, tensor.size(2), "tokens"));
    side.sequences = count_;
    side.size = static_cast<int>(tensor.size(2));
    KW_RETURN_IF_ERROR(ReadIntegers(lengths, {count_}, side.lengths));
    KW_RETURN_IF_ERROR(ReadIntegers(offsets, {count_ + 1}, side.offsets));
    if (offsets == kKeyOffsets && inputs_[kPageTable]) return ReadPages(tensor);
    if (!side.offsets) return ExpectBatch(tensor, count_, reason_);
    if (count_ == 0 && side.size > 0) {
      return InvalidArgument(inputs_[offsets]->name, " gives no sequence, but ", tensor.name,
                             " has ", side.size, " tokens");
    }
    return ExpectBatch(tensor, 1, absl::StrCat("to go with ", inputs_[offsets]->name));
  }

  absl::Status ReadPages(const Operand& cache) {
    if (sequences_.keys.offsets) {
      return InvalidArgument("there are both key_offsets and a page_table, but only one may be");
    }
    const Operand& table = *inputs_[kPageTable];
    KW_RETURN_IF_ERROR(table.ExpectRank(2, "[S, P]"));
    Pages& pages = sequences_.pages;
    pages = {.per_sequence = table.size(1), .count = cache.size(0), .size = sequences_.keys.size};
    KW_RETURN_IF_ERROR(CheckLength(table, pages.per_sequence, "pages for each sequence"));
    KW_RETURN_IF_ERROR(
        CheckLength(table, pages.per_sequence * pages.size, "keys in a row's pages"));
    sequences_.keys.size = static_cast<int>(pages.per_sequence * pages.size);
    return ReadIntegers(kPageTable, {count_, pages.per_sequence}, pages.table);
  }

  SequencesProblem& problem_;
  Sequences& sequences_;
  std::array<Operand*, kSequenceInputs> inputs_;
  int64_t count_ = 0;
  std::string reason_;
};

absl::StatusOr<int> CheckWindowSide(bool is_set, int64_t keys, absl::string_view field) {
  if (keys < 0) return InvalidArgument(field, " is ", keys, ", but must not be negative");
  return is_set && keys < kMaxLength ? static_cast<int>(keys) : kMaxLength;
}

absl::Status CheckOptions(const v1::Attention& options, ScoresProblem& problem) {
  KW_ASSIGN_OR_RETURN(problem.variant.allows_tf32, CheckCompute(options.compute(), problem.dtype));
  KW_ASSIGN_OR_RETURN(problem.unbound.scale, CheckScale(options, problem.unbound.head_size));
  if (options.has_soft_cap()) {
    if (!(options.soft_cap() >= kMinSoftCap && options.soft_cap() <= kMaxSoftCap)) {
      return InvalidArgument("soft_cap is ", options.soft_cap(),
                             ", but must be from 2^-20 to 2^20");
    }
    problem.unbound.soft_cap = static_cast<float>(options.soft_cap());
    problem.variant.has_soft_cap = true;
  }

  if (!v1::Causal_IsValid(options.causal())) {
    return InvalidArgument("causal is ", options.causal(),
                           ", which is no alignment that this server knows");
  }
  Sequences& sequences = problem.sequences;
  KW_ASSIGN_OR_RETURN(sequences.window_left, CheckWindowSide(options.has_window_left(),
                                                             options.window_left(), "window_left"));
  KW_ASSIGN_OR_RETURN(
      sequences.window_right,
      CheckWindowSide(options.has_window_right(), options.window_right(), "window_right"));
  if (options.causal() != v1::CAUSAL_UNSPECIFIED) sequences.window_right = 0;
  sequences.aligns_ends = options.causal() != v1::CAUSAL_TOP_LEFT;
  return absl::OkStatus();
}

Dims ScoresShape(const Operand& q, const ScoresProblem& problem) {
  return {q.size(0), q.size(1), q.size(2), problem.sequences.keys.size};
}

// For the bias or the mask.
absl::StatusOr<Strided> CheckBroadcast(const Operand& operand, const Dims& scores,
                                       Variant& variant) {
  for (int axis = -operand.rank(); axis < 0; ++axis) {
    if (axis >= -4 && (operand.size(axis) == 1 || operand.size(axis) == scores[axis + 4])) continue;
    return InvalidArgument(operand.name, " has shape ", ToString(operand.shape()),
                           ", but must broadcast to ", ToString(scores), ", which is [B, H, Q, K]");
  }
  const Strided strides = StridesOf(operand.layout);
  variant.adjacent_keys &= strides.column == 1 || scores[3] <= 1;
  return strides;
}

// Checks an attention whose q is input `first`.
absl::Status CheckScores(const v1::Attention& options, Operands& operands, int first,
                         ScoresProblem& problem) {
  Operand& q = *operands[first + kQInput];
  Operand& k = *operands[first + kKInput];
  Operand& v = *operands[first + kVInput];
  KW_RETURN_IF_ERROR(CheckLeader(q, "[B, H, Q, D]"));
  KW_RETURN_IF_ERROR(k.ExpectDType({q.dtype}));
  KW_RETURN_IF_ERROR(k.ExpectRank(4, "[B, Hkv, K, D]"));
  KW_RETURN_IF_ERROR(
      k.ExpectShape({k.size(0), k.size(1), k.size(2), q.size(3)}, "with the D of q"));
  KW_RETURN_IF_ERROR(ExpectLike(v, k));
  const int64_t group = k.size(1) == 0 ? 0 : q.size(1) / k.size(1);
  if (group * k.size(1) != q.size(1)) {
    return InvalidArgument("k has ", k.size(1), " heads, but their number must divide the ",
                           q.size(1), " of q");
  }
  KW_RETURN_IF_ERROR(CheckLength(q, group * std::max<int64_t>(q.size(2), 1),
                                 "queries in the heads that share one of k"));
  const int rest = first + kMaskInput + 1;
  KW_RETURN_IF_ERROR(
      SequenceReader(operands, {rest + 2, rest + 3, rest, rest + 1, rest + 4}, problem).Read(q, k));

  Arguments& arguments = problem.unbound;
  arguments = {.key_heads = k.size(1),
               .group = static_cast<int>(group),
               .head_size = static_cast<int>(q.size(3)),
               .query_rows = q.size(0) * q.size(1) * q.size(2),
               .q = TakeRows(q),
               .k = TakeRows(k),
               .v = TakeRows(v)};
  Variant& variant = problem.variant;
  variant = {.dtype = q.dtype,
             .head_size = arguments.head_size,
             .page_size = problem.sequences.pages.size};
  const Dims scores = ScoresShape(q, problem);
  if (const Operand* bias = operands[first + kBiasInput]) {
    KW_RETURN_IF_ERROR(CheckBiasDType(*bias, q));
    KW_ASSIGN_OR_RETURN(arguments.bias, CheckBroadcast(*bias, scores, variant));
    variant.has_bias = true;
    variant.bias_dtype = bias->dtype;
  }
  if (const Operand* mask = operands[first + kMaskInput]) {
    KW_RETURN_IF_ERROR(mask->ExpectDType({DType::kBool}));
    KW_ASSIGN_OR_RETURN(arguments.mask, CheckBroadcast(*mask, scores, variant));
    variant.has_mask = true;
  }
  KW_RETURN_IF_ERROR(CheckOptions(options, problem));
  return CheckWork(problem.Products());
}

}  // namespace
}  // namespace attention::general

namespace general = attention::general;

absl::StatusOr<Checked> CheckAttention(const v1::Attention& options, Operands& operands) {
  KW_RETURN_IF_ERROR(
      operands.Expect({"q", "k", "v"}, {"bias", "mask", "query_lengths", "key_lengths",
                                        "query_offsets", "key_offsets", "page_table"}));
  auto problem = std::make_shared<AttentionProblem>();
  KW_RETURN_IF_ERROR(general::CheckScores(options, operands, 0, *problem));
  const Operand& q = *operands[general::kQInput];
  const TensorType stats = attention::StatsType(q);
  return Checked{.problem = problem, .outputs = {{q.dtype, q.shape()}, stats, stats}};
}

absl::StatusOr<Checked> CheckAttentionBackward(const v1::AttentionBackward& options,
                                               Operands& operands) {
  constexpr int kFirst = general::kBackwardInputs;
  KW_RETURN_IF_ERROR(operands.Expect({"dout", "out", "lse", "amax", "q", "k", "v"},
                                     {"bias", "mask", "query_lengths", "key_lengths",
                                      "query_offsets", "key_offsets", "page_table"}));
  auto problem = std::make_shared<AttentionBackwardProblem>();
  KW_RETURN_IF_ERROR(general::CheckScores(options.forward(), operands, kFirst, *problem));
  if (problem->sequences.pages.table) {
    return Unimplemented("an attention with a page_table has no gradients");
  }
  const Operand& q = *operands[kFirst + general::kQInput];
  const Operand& k = *operands[kFirst + general::kKInput];
  for (const int input : {general::kDoutInput, general::kOutInput}) {
    KW_RETURN_IF_ERROR(attention::ExpectLike(*operands[input], q));
  }
  for (const int input : {general::kLseInput, general::kAmaxInput}) {
    KW_RETURN_IF_ERROR(attention::TakeStats(*operands[input], q));
  }
  auto& backward = problem->unbound.backward;
  backward.dout = general::TakeRows(*operands[general::kDoutInput]);
  backward.out = general::TakeRows(*operands[general::kOutInput]);

  Checked checked = {.problem = problem,
                     .outputs = {{q.dtype, q.shape()}, {k.dtype, k.shape()}, {k.dtype, k.shape()}}};
  const Operand* bias = operands[kFirst + general::kBiasInput];
  if (bias != nullptr && !options.omit_dbias()) {
    checked.outputs.push_back({bias->dtype, bias->shape()});
    problem->variant.has_bias_gradient = true;
    backward.dbias_strides = general::StridesOf(Layout::RowMajor(bias->shape()));
    backward.dbias_elements = bias->layout.elements();
    problem->bias_broadcasts = static_cast<double>(backward.dbias_elements) <
                               static_cast<double>(problem->unbound.query_rows) * k.size(2);
  }
  return checked;
}

absl::StatusOr<Checked> CheckAppendToCache(Operands& operands) {
  KW_RETURN_IF_ERROR(
      operands.Expect({"cache", "new", "lengths"}, {"page_table", "new_lengths", "new_offsets"}));
  Operand& cache = *operands[general::kCacheInput];
  Operand& tokens = *operands[general::kNewInput];
  KW_RETURN_IF_ERROR(general::CheckLeader(cache, "[pages, Hkv, size, D]"));
  KW_RETURN_IF_ERROR(tokens.ExpectDType({cache.dtype}));
  KW_RETURN_IF_ERROR(tokens.ExpectRank(4, "[B, Hkv, T, D]"));
  KW_RETURN_IF_ERROR(
      tokens.ExpectShape({tokens.size(0), cache.size(1), tokens.size(2), cache.size(3)},
                         "with the Hkv and D of cache"));
  auto problem = std::make_shared<AppendToCacheProblem>();
  problem->appends = true;
  KW_RETURN_IF_ERROR(general::SequenceReader(operands, {5, general::kAbsent, 4, 2, 3}, *problem)
                         .Read(tokens, cache));
  cache.MakeContiguous();
  const int element_bytes = SizeOf(cache.dtype);
  problem->heads = cache.size(1);
  problem->row_bytes = static_cast<int>(cache.size(3)) * element_bytes;
  problem->cache = general::StridesOf(cache.layout, element_bytes);
  problem->tokens = general::TakeRows(tokens, element_bytes);
  return Checked{.problem = problem, .outputs = {{cache.dtype, cache.shape()}}};
}

}  // namespace kernelwire
