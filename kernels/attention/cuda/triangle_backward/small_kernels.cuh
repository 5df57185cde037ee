// The passes before and after the backward pass's main kernels. Memory bounds each, and any grid of
// whole warps will do.
#pragma once

#include "kernels/attention/cuda/online_softmax.cuh"
#include "kernels/attention/cuda/triangle_arrange.cuh"
#include "kernels/attention/cuda/triangle_backward/arguments.h"

namespace kernelwire::attention::triangle_backward {

// Moving an amax of this size into log2_peak costs the weights under 2^-16 of their value.
inline constexpr float kMaxMovedScore = 64;

struct StatsArguments {
  KW_HOST_DEVICE int64_t queries() const { return sizes.attentions() * sizes.queries; }
  KW_HOST_DEVICE int64_t items() const { return RoundUp(queries() << log2_lanes, kWarpSize); }

  TriangleSizes sizes;
  // Each of a query's lanes takes one chunk of its rows, or none if it is past these.
  int row_chunks;
  int log2_lanes;
  TriangleOperand out;
  TriangleOperand dout;
  const float* lse;
  const float* amax;
  QueryStats* stats;
};

template <typename T>
__global__ void StatsKernel(const __grid_constant__ StatsArguments arguments) {
  const TriangleSizes& sizes = arguments.sizes;
  const int lanes = 1 << arguments.log2_lanes;
  for (int64_t item = FirstItem(); item < arguments.items(); item += ItemStride()) {
    const int64_t query = item >> arguments.log2_lanes;
    const int chunk = item & (lanes - 1);
    const bool exists = query < arguments.queries();
    float delta = 0;
    if (exists && chunk < arguments.row_chunks) {
      const int64_t matrix = query / sizes.queries;
      const int64_t row = matrix / sizes.heads;
      uint32_t words[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const TriangleOperand& operand = i == 0 ? arguments.out : arguments.dout;
        const T* line =
            static_cast<const T*>(operand.data) + query % sizes.queries * operand.strides.outer +
            operand.strides.MatrixOffset(row / sizes.rows, row % sizes.rows, matrix % sizes.heads);
        const uint4 loaded = reinterpret_cast<const uint4*>(line)[chunk];
        memcpy(words[i], &loaded, kChunkBytes);
      }
#pragma unroll
      for (int i = 0; i < kChunkBytes / sizeof(T); ++i) {
        delta = fmaf(Widen<T>(words[0], i), Widen<T>(words[1], i), delta);
      }
    }
    for (int distance = 1; distance < lanes; distance *= 2) {
      delta += __shfl_xor_sync(kWholeWarp, delta, distance);
    }
    if (!exists || chunk != 0) continue;
    const float lse = arguments.lse[query];
    const float amax = arguments.amax[query];
    const bool moves = sizeof(T) == 2 && lse != 0 && fabsf(amax) <= kMaxMovedScore;
    arguments.stats[query] = {.log2_peak = -(moves ? lse + amax : lse) * kLog2E,
                              .minus_delta = lse == 0 ? 0 : -delta,
                              .amax = moves ? 0 : amax,
                              .gate = lse == 0 ? 0.0F : 1.0F};
  }
}

// Makes Arguments::kept, with one item for each bit. A null `mask` keeps every key.
static __global__ void KeptKernel(const uint8_t* mask, TriangleStrides strides, TriangleSizes sizes,
                                  int row_words, uint32_t* kept) {
  static_assert(kStepLines == kWarpSize);
  const int64_t items = sizes.batch * sizes.rows * row_words * kWarpSize;
  for (int64_t item = FirstItem(); item < items; item += ItemStride()) {
    const int64_t word = item / kWarpSize;
    const int64_t row = word / row_words;
    const int key = word % row_words * kWarpSize + Lane();
    const int64_t offset =
        strides.MatrixOffset(row / sizes.rows, row % sizes.rows, 0) + key * strides.inner;
    const uint32_t bits =
        __ballot_sync(kWholeWarp, key < sizes.keys && (mask == nullptr || mask[offset] != 0));
    if (Lane() == 0) kept[word] = bits;
  }
}

// Adds up BiasArguments::partial_sums in order. dbias has `lines` rows of `keys`.
template <typename Bias>
__global__ void AddSplitsKernel(const float* partial_sums, int splits, int64_t lines, int keys,
                                void* dbias) {
  const int columns = RoundUp(keys, 2);
  for (int64_t item = FirstItem(); item < lines * keys; item += ItemStride()) {
    const float* first = partial_sums + item / keys * columns + item % keys;
    double sum = 0;
    for (int split = 0; split < splits; ++split) sum += first[split * lines * columns];
    static_cast<Bias*>(dbias)[item] = static_cast<Bias>(static_cast<float>(sum));
  }
}

}  // namespace kernelwire::attention::triangle_backward
