// The checks of the options and the operands that every attention has.
#pragma once

#include <cmath>
#include <limits>

#include "kernels/runtime/operand.h"
#include "kernels/runtime/status.h"
#include "kernelwire/v1/attention.pb.h"

namespace kernelwire::attention {

inline constexpr DType kDTypes[] = {DType::kFloat16, DType::kBfloat16, DType::kFloat32};

template <typename Options>
absl::StatusOr<float> CheckScale(const Options& options, int head_size) {
  const double scale = options.has_scale() ? options.scale() : 1 / std::sqrt(head_size);
  if (std::abs(scale) <= std::numeric_limits<float>::max()) return static_cast<float>(scale);
  return InvalidArgument("scale is ", scale, ", but must be finite as a float32");
}

// Whether operands of `dtype` may be rounded to TF32.
inline absl::StatusOr<bool> CheckCompute(v1::AttentionCompute compute, DType dtype) {
  if (!v1::AttentionCompute_IsValid(compute)) {
    return InvalidArgument("compute is ", compute,
                           ", which is no precision that this server knows");
  }
  return dtype == DType::kFloat32 && compute == v1::ATTENTION_COMPUTE_TF32;
}

inline absl::Status CheckBiasDType(const Operand& bias, const Operand& q) {
  return q.dtype == DType::kFloat32 ? bias.ExpectDType({q.dtype})
                                    : bias.ExpectDType({q.dtype, DType::kFloat32});
}

inline absl::Status CheckCount(const Operand& operand, int64_t count, int64_t limit,
                               absl::string_view what) {
  if (count <= limit) return absl::OkStatus();
  return InvalidArgument(operand.name, " has ", count, " ", what, ", but may have at most ", limit);
}

// Broadcasts make work out of no memory, and a kernel on a GPU cannot be stopped. The limit is a
// million tokens with 32 heads of 128.
inline absl::Status CheckWork(double products) {
  if (products <= 0x1p52) return absl::OkStatus();
  return ResourceExhausted("q and k make up to ", products,
                           " multiplications, but the limit is 2^52");
}

inline absl::Status ExpectLike(const Operand& operand, const Operand& like) {
  KW_RETURN_IF_ERROR(operand.ExpectDType({like.dtype}));
  return operand.ExpectShape(like.shape(), absl::StrCat("like ", like.name));
}

// That of lse and of amax.
inline TensorType StatsType(const Operand& q) {
  return {DType::kFloat32, Dims(q.shape().begin(), q.shape().end() - 1)};
}

// For the lse or the amax that a backward step is given.
inline absl::Status TakeStats(Operand& stats, const Operand& q) {
  KW_RETURN_IF_ERROR(stats.ExpectDType({DType::kFloat32}));
  KW_RETURN_IF_ERROR(stats.ExpectShape(StatsType(q).shape, "for the queries of q"));
  stats.MakeContiguous();
  return absl::OkStatus();
}

// Has q or its like copied, unless each row is contiguous and starts on a multiple of `alignment`
// bytes.
inline void AlignRows(Operand& operand, int alignment) {
  const int last = operand.rank() - 1;
  bool usable = operand.layout.IsContiguousFrom(last) && operand.alignment >= alignment;
  for (int axis = 0; axis < last; ++axis) {
    usable &= operand.stride(axis) * SizeOf(operand.dtype) % alignment == 0;
  }
  if (!usable) operand.Pack();
}

}  // namespace kernelwire::attention
