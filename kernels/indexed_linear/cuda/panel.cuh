// One stage of one factor in shared memory.
#pragma once

#include <cstdint>

#include "kernels/attention/cuda/hopper.cuh"

namespace kernelwire::indexed_linear {

using attention::kChunkBytes;
using attention::kWarpSize;

// A panel is kSide rows or columns of the product by kDepthChunks chunks of the summed axis.
inline constexpr int kSide = 128;
inline constexpr int kDepthChunks = 8;
inline constexpr int kPanelBytes = kSide * kDepthChunks * kChunkBytes;
inline constexpr int kPanelAlignment = 8 * kDepthChunks * kChunkBytes;

template <typename T>
struct alignas(kChunkBytes) Chunk {
  static constexpr int kSize = kChunkBytes / sizeof(T);

  T elements[kSize];
};

// The part of a factor that a block reads.
template <typename T>
struct Source {
  const T* first;
  int64_t line_stride;
  // Up to kSide.
  int side;
  // Whether each line starts and ends on a chunk.
  bool aligned;
};

// It keeps the order of the factor in global memory: its lines run along the summed axis if
// kAlongDepth, and otherwise along the side. A line's chunks are permuted by its number, so that
// no read of a multiplier's has a bank conflict.
template <typename T, bool kAlongDepth>
class Panel {
 public:
  static constexpr int kPerChunk = Chunk<T>::kSize;
  static constexpr int kDepth = kDepthChunks * kPerChunk;
  static constexpr attention::Summed kSummed =
      kAlongDepth ? attention::Summed::kAlongRows : attention::Summed::kDownColumns;

  __device__ explicit Panel(char* memory) : memory_(memory) {}

  // Starts to copy the summed axis from `start`, with zeros past the side and past `depth`.
  template <int kThreads>
  __device__ void Fill(const Source<T>& source, int64_t start, int64_t depth) const {
    const int left = static_cast<int>(std::min<int64_t>(depth - start, kDepth));
    const int lines = kAlongDepth ? source.side : left;
    const int length = kAlongDepth ? left : source.side;
    const T* const first = source.first + (kAlongDepth ? start : start * source.line_stride);
    if (!source.aligned) {
      FillByElements<kThreads>(first, source.line_stride, lines, length);
      return;
    }
    constexpr int kLineStep = kThreads / kLineChunks;
    static_assert(Permutation(kLineStep) == 0, "a thread keeps its place in each line");
    const int line = threadIdx.x / kLineChunks;
    const int chunk = threadIdx.x % kLineChunks;
    const attention::SharedAddress target = attention::ToSharedAddress(At(line, chunk));
    const T* address = first + line * source.line_stride + chunk * kPerChunk;
    const int present = chunk * kPerChunk < length ? lines - line : 0;
#pragma unroll
    for (int step = 0; step < kLines; step += kLineStep) {
      attention::CopyChunkAsync(target + step * kRunChunks * kChunkBytes, address, step < present);
      address += kLineStep * source.line_stride;
    }
  }

  __device__ T Get(int side, int depth) const {
    return kAlongDepth ? Element(side, depth) : Element(depth, side);
  }

  // A chunk's worth of the summed axis.
  __device__ Chunk<T> GetChunk(int side, int chunk) const {
    if constexpr (kAlongDepth) {
      return *At(side, chunk);
    } else {
      Chunk<T> values;
#pragma unroll
      for (int i = 0; i < kPerChunk; ++i) values.elements[i] = Get(side, chunk * kPerChunk + i);
      return values;
    }
  }

  // Reads four 8 x 8 matrices of 16-bit elements. Lanes 8 m to 8 m + 7 name the corner of matrix
  // m, and lane 4 s + d receives depths 2 d and 2 d + 1 of its side s in `words[m]`.
  __device__ void GetMatrices(uint32_t* words, int side, int depth) const {
    const int line = threadIdx.x % 8;
    if constexpr (kAlongDepth) {
      attention::LoadMatrices(words, attention::ToSharedAddress(At(side + line, depth / 8)));
    } else {
      attention::LoadTransposedMatrices(words,
                                        attention::ToSharedAddress(At(depth + line, side / 8)));
    }
  }

  // For wgmma: the 16-bit elements from a corner on, whose `side` is a multiple of 64.
  __device__ uint64_t Describe(int side, int depth) const {
    const attention::TileDescriptor<kLineBytes> tile(attention::ToSharedAddress(memory_));
    return tile.At(side * kLineBytes + depth * (kAlongDepth ? sizeof(T) : kLineBytes),
                   kPanelBytes / 2);
  }

 private:
  // wgmma takes no longer lines, so 16-bit panels along the side are two halves, one after the
  // other.
  static constexpr int kLineBytes = kDepthChunks * kChunkBytes;
  static constexpr int kRunChunks =
      kAlongDepth || sizeof(T) == 2 ? kDepthChunks : kSide / kPerChunk;
  static constexpr int kLines = kAlongDepth ? kSide : kDepth;
  static constexpr int kLineChunks = kAlongDepth ? kDepthChunks : kSide / kPerChunk;

  // Eight lines are read at once, a chunk of each; or, of wide elements along the side, four lines
  // and two chunks of each.
  __host__ __device__ static constexpr unsigned Permutation(unsigned line) {
    return kAlongDepth || sizeof(T) == 2 ? line % 8 : line % 4 * 2;
  }

  __device__ Chunk<T>* At(unsigned line, unsigned chunk) const {
    const unsigned run = chunk / kRunChunks * kLines + line;
    return reinterpret_cast<Chunk<T>*>(memory_) + run * kRunChunks +
           (chunk % kRunChunks ^ Permutation(line));
  }
  __device__ T& Element(unsigned line, unsigned position) const {
    return At(line, position / kPerChunk)->elements[position % kPerChunk];
  }

  template <int kThreads>
  __device__ void FillByElements(const T* first, int64_t line_stride, int lines, int length) const {
    constexpr int kLength = kLineChunks * kPerChunk;
#pragma unroll 4
    for (unsigned done = 0; done < kLines * kLength; done += kThreads) {
      const int line = (done + threadIdx.x) / kLength;
      const int position = (done + threadIdx.x) % kLength;
      Element(line, position) =
          line < lines && position < length ? __ldg(first + line * line_stride + position) : T{};
    }
  }

  char* memory_;
};

}  // namespace kernelwire::indexed_linear
