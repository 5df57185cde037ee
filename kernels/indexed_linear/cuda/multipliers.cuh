// The ways for a warp to add the product of two panels to its sums.
//
// All hold the sums as the tensor cores do, in tiles of 16 x 8. With lane = 4 * quad + member, a
// lane has rows quad and quad + 8 of columns 2 * member and the next, row by row.
#pragma once

#include <cstdint>

#include "kernels/indexed_linear/cuda/panel.cuh"

namespace kernelwire::indexed_linear {

// Where a warp has 64 adjacent rows.
struct WarpsApart {
  static constexpr bool kUsesWgmma = false;
  static constexpr int kRowTiles = 4;
  // The rows from one of a warp's tiles to its next, and from one warp to the next.
  static constexpr int kTileStep = 16;
  static constexpr int kWarpStep = 64;
  // Two blocks' stages fit a Hopper multiprocessor, and one's fit every card.
  static constexpr int kStages = 3;
};

__device__ inline int Lane() { return threadIdx.x % kWarpSize; }
__device__ inline int Quad() { return Lane() / 4; }
__device__ inline int QuadMember() { return threadIdx.x % 4; }

// A multiplier has WarpsApart's constants, the types Element and Sum, kColumns, kResidentBlocks and
// Add, whose `row` and `column` are the warp's first. This one gives float16 or bfloat16 to the
// tensor cores.
template <typename Half>
struct HalfMultiplier : WarpsApart {
  using Element = Half;
  using Sum = float;
  // With fewer, reading shared memory would take as long as multiplying.
  static constexpr int kColumns = 64;
  static constexpr int kResidentBlocks = 2;

  template <typename Left, typename Right>
  __device__ static void Add(const Left& left, const Right& right, int row, int column,
                             float (&sums)[kRowTiles][kColumns / 8][4]) {
    const int odd = Lane() / 8 % 2 * 8;
    const int upper = Lane() / 16 * 8;
#pragma unroll
    for (int depth = 0; depth < Left::kDepth; depth += 16) {
      uint32_t rows[kRowTiles][4];
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        left.GetMatrices(rows[i], row + 16 * i + odd, depth + upper);
      }
#pragma unroll
      for (int j = 0; j < kColumns / 8; j += 2) {
        uint32_t columns[4];
        right.GetMatrices(columns, column + 8 * j + upper, depth + odd);
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) {
          attention::Mma<Half>(sums[i][j], rows[i], columns);
          attention::Mma<Half>(sums[i][j + 1], rows[i], columns + 2);
        }
      }
    }
  }
};

// The same on Hopper, where a block is one warpgroup. Three blocks hide each other's waits.
template <typename Half>
struct HopperMultiplier {
  using Element = Half;
  using Sum = float;
  static constexpr bool kUsesWgmma = true;
  static constexpr int kRowTiles = kSide / attention::kGroupRows;
  static constexpr int kTileStep = attention::kGroupRows;
  static constexpr int kWarpStep = 16;
  static constexpr int kStages = 2;
  static constexpr int kColumns = kSide;
  static constexpr int kResidentBlocks = 3;

  template <typename Left, typename Right>
  __device__ static void Add(const Left& left, const Right& right, int /*row*/, int /*column*/,
                             float (&sums)[kRowTiles][kColumns / 8][4]) {
    if constexpr (attention::kIsHopperCode) {
      attention::BeginProducts();
#pragma unroll
      for (int depth = 0; depth < Left::kDepth; depth += 16) {
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) {
          attention::StartProduct<Half, kColumns, true, Right::kSummed, Left::kSummed>(
              sums[i], left.Describe(i * kTileStep, depth), right.Describe(0, depth));
        }
      }
      attention::CommitProducts();
      attention::WaitForProducts();
      for (auto& tile : sums) attention::Pin(tile);
    }
  }
};

// Rounds float32 factors to TF32 for the tensor cores.
struct Tf32Multiplier : WarpsApart {
  using Element = float;
  using Sum = float;
  static constexpr int kColumns = 64;
  static constexpr int kResidentBlocks = 2;

  template <typename Left, typename Right>
  __device__ static void Add(const Left& left, const Right& right, int row, int column,
                             float (&sums)[kRowTiles][kColumns / 8][4]) {
#pragma unroll 1
    for (int first = 0; first < Left::kDepth; first += 8) {
      const int depth = first + QuadMember();
      uint32_t rows[kRowTiles][4];
#pragma unroll
      for (int i = 0; i < 4 * kRowTiles; ++i) {
        rows[i / 4][i % 4] = attention::RoundToTf32(
            left.Get(row + i / 4 * 16 + i % 2 * 8 + Quad(), depth + i % 4 / 2 * 4));
      }
#pragma unroll
      for (int j = 0; j < kColumns / 8; ++j) {
        const int side = column + 8 * j + Quad();
        const uint32_t columns[] = {attention::RoundToTf32(right.Get(side, depth)),
                                    attention::RoundToTf32(right.Get(side, depth + 4))};
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) {
          attention::Mma<attention::Tf32>(sums[i][j], rows[i], columns);
        }
      }
    }
  }
};

// Full float32 or float64, by fused multiply-adds: 8 x 8 sums to a lane.
template <typename T>
struct FullMultiplier : WarpsApart {
  using Element = T;
  using Sum = T;
  static constexpr int kColumns = 32;
  static constexpr int kResidentBlocks = 1;

  template <typename Left, typename Right>
  __device__ static void Add(const Left& left, const Right& right, int row, int column,
                             T (&sums)[kRowTiles][kColumns / 8][4]) {
#pragma unroll 1
    for (int chunk = 0; chunk < kDepthChunks; ++chunk) {
      Chunk<T> rows[2 * kRowTiles];
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) rows[i] = left.GetChunk(row + 8 * i + Quad(), chunk);
#pragma unroll
      for (int j = 0; j < kColumns / 4; ++j) {
        const Chunk<T> factors =
            right.GetChunk(column + j / 2 * 8 + 2 * QuadMember() + j % 2, chunk);
#pragma unroll
        for (int depth = 0; depth < Chunk<T>::kSize; ++depth) {
#pragma unroll
          for (int i = 0; i < 2 * kRowTiles; ++i) {
            sums[i / 2][j / 2][i % 2 * 2 + j % 2] +=
                rows[i].elements[depth] * factors.elements[depth];
          }
        }
      }
    }
  }
};

}  // namespace kernelwire::indexed_linear
