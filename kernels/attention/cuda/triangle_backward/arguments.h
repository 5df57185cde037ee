// What the backward pass's plan and its main kernels agree on.
//
// The gradients are sums along three different axes of the scores: keys for dq, queries for dk and
// dv, and the N rows for dbias. Each has a kernel that makes the scores again and keeps its sums in
// registers. That is nine products where five would do, but nothing is added up in memory, so the
// bits are the same on every run and the workspace stays small.
#pragma once

#include "kernels/attention/triangle.h"

namespace kernelwire::attention::triangle_backward {

inline constexpr int kThreads = 256;
// The queries, or in the sweep for dk and dv the keys, that a block sums for.
inline constexpr int kOwnedLines = 128;
// The width of a tile of the arranged bias, and the keys in a word of the mask.
inline constexpr int kStepLines = 32;

// All that a generated kernel depends on, but for the dtypes' names.
struct Form {
  KW_HOST_DEVICE constexpr int row_bytes() const { return head_size * element_bytes; }
  // Whether the sweep for dq corrects delta for the rounding in `out`. Where a few keys have most
  // of the weight, that rounding is the largest error unless the bias is as coarse.
  KW_HOST_DEVICE constexpr bool refines_delta() const {
    return bias_bytes == 4 && operand_bytes <= 4;
  }

  int element_bytes;
  // What an element takes in registers, as an operand of the tensor cores.
  int operand_bytes;
  int bias_bytes;
  // 16, 32, 64 or 128. Smaller heads are padded on chip.
  int head_size;
  // The most that a block may have.
  int shared_bytes;
};

// With s a score, dp = dout.v and delta = dout.out:
//
//   p  = exp2((s - amax) * log2(e) + log2_peak)
//   ds = p * (dp * gate + minus_delta)
//
// For 16-bit dtypes a small amax is moved into log2_peak. With that and a gate of 1 a query is
// plain: its first two words say all.
struct alignas(16) QueryStats {
  // Of the weight of a score of amax.
  float log2_peak;
  float minus_delta;
  float amax;
  // Where one key has all the weight, dp - delta is only rounding, and both this and minus_delta
  // are 0. Elsewhere it is 1.
  float gate;
};

// Of the kernels for dq, and for dk and dv.
struct SweepTiling {
  KW_HOST_DEVICE constexpr SweepTiling(const Form& form, bool owns_keys) {
    // Of a warp's tile of 16 lines. The scores and the other operands need about 100 more.
    const int operand_registers = form.head_size * form.operand_bytes / 4;
    const int sum_registers =
        owns_keys || form.refines_delta() ? form.head_size : form.head_size / 2;
    warp_tiles = operand_registers + sum_registers <= 64 ? 2 : 1;
    holds_operands = operand_registers + sum_registers <= (form.element_bytes == 2 ? 192 : 128);
    const int line_bytes = rows() * (2 * form.row_bytes() + (owns_keys ? sizeof(QueryStats) : 0)) +
                           kOwnedLines * form.bias_bytes;
    // A barrier every 64 lines, unless the products are so long that it would not show.
    const bool is_long = form.head_size * form.operand_bytes > 128;
    stage_lines =
        is_long || 4 * kStepLines * line_bytes > form.shared_bytes ? kStepLines : 2 * kStepLines;
    stage_bytes = stage_lines * line_bytes;
  }

  // How many of the N rows a block takes, which share its tiles of the bias.
  KW_HOST_DEVICE constexpr int rows() const { return warp_tiles; }
  KW_HOST_DEVICE constexpr int shared_bytes() const { return 2 * stage_bytes; }

  // Tiles of 16 owned lines for each warp. Two halve its reads of shared memory.
  int warp_tiles = 0;
  // Otherwise a warp reads its own lines from the L1 cache at each use.
  bool holds_operands = false;
  int stage_lines = 0;
  int stage_bytes = 0;
};

// Of the kernel for dbias.
struct BiasTiling {
  // Longer rows come a slice at a time, so that a block's tile need not shrink with them.
  static constexpr int kSliceBytes = 64;
  static constexpr int kMaxStages = 4;

  KW_HOST_DEVICE constexpr explicit BiasTiling(const Form& form) {
    slices = CeilDiv(form.row_bytes(), kSliceBytes);
    keys = slices == 1 && form.element_bytes == 2 ? 4 * kStepLines : 2 * kStepLines;
    stage_bytes =
        2 * (kOwnedLines + keys) * form.row_bytes() / slices + kOwnedLines * sizeof(QueryStats);
    stages = form.shared_bytes / stage_bytes;
    if (stages > kMaxStages) stages = kMaxStages;
  }

  KW_HOST_DEVICE constexpr int shared_bytes() const { return stages * stage_bytes; }

  int slices = 0;
  // A block's. With several slices all its products are live at once, so it takes fewer.
  int keys = 0;
  int stage_bytes = 0;
  int stages = 0;
};

// No size is 0.
struct Arguments {
  TriangleSizes sizes;
  int stored_head_size;
  float scale;
  TriangleOperand q;
  TriangleOperand k;
  TriangleOperand v;
  TriangleOperand dout;
  // [B, N, H, Q]
  QueryStats* stats;
  // [B, N][kept_words]: a bit for each key that exists and is kept, up to a multiple of
  // kOwnedLines.
  const uint32_t* kept;
  int kept_words;
};

struct SweepArguments {
  Arguments common;
  // As triangle_arrange.cuh has it, with the owned lines for its queries.
  const void* arranged_bias;
  int bias_steps;
  // Blocks of owned lines in as many rows as share the bias.
  unsigned tasks;
  // dq alone, or dk and dv. A null one is not stored.
  void* gradients[2];
};

struct BiasArguments {
  Arguments common;
  const void* bias;
  TriangleStrides bias_strides;
  // How many of the N rows each block sums, which is under 2^31.
  int64_t split_rows;
  // [splits][B, H, Q][K rounded up to 2]
  float* partial_sums;
};

}  // namespace kernelwire::attention::triangle_backward
