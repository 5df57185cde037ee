// Thin wrappers over what Hopper added: transaction barriers, the bulk copy engine and wgmma. Code
// that calls them must be compiled only where kIsHopperCode is true. NVRTC compiles this file too.
#pragma once

#include <cuda.h>

#include "kernels/attention/cuda/precision.cuh"
#include "kernels/runtime/arithmetic.h"

namespace kernelwire::attention {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kIsHopperCode = true;
#else
inline constexpr bool kIsHopperCode = false;
#endif

inline constexpr int kMaxHopperSharedBytes = 227 * kKiB;

// A warpgroup is four warps, which take 16 rows each of one wgmma.
inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpSize;
inline constexpr int kGroupRows = kGroupWarps * kTileRows;

// Between a thread's ordinary writes to shared memory and a barrier after which wgmma or the bulk
// copy engine uses them.
__device__ inline void PublishWrites() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Eight bytes of shared memory. A phase ends when all arrivals, and the bytes that they announced,
// have come.
class Barrier {
 public:
  static constexpr int kBytes = 8;

  __device__ explicit Barrier(SharedAddress address) : address_(address) {}

  __device__ void Initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_), "r"(arrivals)
                 : "memory");
  }

  __device__ void Arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_) : "memory");
  }

  __device__ void ArriveExpecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase with this parity. A new barrier has just ended one of parity 1.
  __device__ void Wait(int parity) const {
    asm volatile(
        "{\n"
        ".reg .pred ended;\n"
        "retry:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra retry;\n"
        "}" ::"r"(address_),
        "r"(parity)
        : "memory");
  }

  __device__ SharedAddress address() const { return address_; }

 private:
  SharedAddress address_;
};

// A place in a ring of as many stages as fit in `kRoom` bytes, which producers fill and consumers
// read. Each walks the ring with its own copy. A stage ends with its two barriers.
template <int kDataBytes, int kAlignment, int kRoom = kMaxHopperSharedBytes>
class Ring {
  static constexpr int kStageBytes = RoundUp(kDataBytes + 2 * Barrier::kBytes, kAlignment);

 public:
  static constexpr int kStages = kRoom / kStageBytes;
  static constexpr int kBytes = kStages * kStageBytes;

  __device__ explicit Ring(SharedAddress start) : start_(start), stage_(start) {}

  // By one thread, before a __syncthreads. The counts are of threads.
  __device__ void Initialize(int producers, int consumers) const {
    for (Ring ring = *this; ring.parity_ == 0; ring.Advance()) {
      ring.filled().Initialize(producers);
      ring.emptied().Initialize(consumers);
    }
    PublishWrites();
  }

  __device__ SharedAddress stage() const { return stage_; }
  // Each producer announces its copies here, and each consumer arrives there when it is done.
  __device__ Barrier filled() const { return Barrier(stage_ + kDataBytes); }
  __device__ Barrier emptied() const { return Barrier(stage_ + kDataBytes + Barrier::kBytes); }

  __device__ void WaitUntilFilled() const { filled().Wait(parity_); }
  __device__ void WaitUntilEmptied() const { emptied().Wait(parity_ ^ 1); }

  // By each consumer, once it is done with the stage. One lane could arrive for its warp, but
  // compute-sanitizer would then report the others' reads as races.
  __device__ void Release() const { emptied().Arrive(); }

  __device__ void Advance() {
    stage_ += kStageBytes;
    if (stage_ < start_ + kBytes) return;
    stage_ = start_;
    parity_ ^= 1;
  }

 private:
  SharedAddress start_;
  SharedAddress stage_;
  int parity_ = 0;
};

// Lets a circle of warpgroups take turns at some part of their work. All must take equally many.
class Turns {
 public:
  // The two numbers name hardware barriers, from 1 to 15. They rise round the circle, and the
  // lowest goes first.
  __device__ Turns(int own, int next) : own_(own), next_(next) {
    if (next < own) Pass();
  }

  __device__ void Take() const {
    asm volatile("bar.sync %0, %1;" ::"r"(own_), "n"(2 * kGroupThreads) : "memory");
  }
  __device__ void Pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(next_), "n"(2 * kGroupThreads) : "memory");
  }

 private:
  int own_;
  int next_;
};

// True for one lane of a whole warp. Under it, unlike under a test of the lane's number, the
// compiler keeps a copy's operands in the uniform registers where the instruction needs them.
__device__ inline bool IsElected() {
  uint32_t elected = 0;
  asm volatile(
      "{\n"
      ".reg .pred elected;\n"
      "elect.sync _|elected, 0xffffffff;\n"
      "selp.b32 %0, 1, 0, elected;\n"
      "}"
      : "=r"(elected));
  return elected != 0;
}

// Both addresses and `bytes` are multiples of a chunk.
__device__ inline void CopyBulk(SharedAddress target, const void* source, int bytes, Barrier done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(done.address())
      : "memory");
}

// Copies the box that begins at `index`, innermost axis first. What lies outside arrives as zeros.
__device__ inline void CopyBox(SharedAddress target, const CUtensorMap& map,
                               const unsigned (&index)[5], Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(target),
      "l"(&map), "r"(done.address()), "r"(index[0]), "r"(index[1]), "r"(index[2]), "r"(index[3]),
      "r"(index[4])
      : "memory");
}

// Change the registers of each thread of a warpgroup.
template <int kRegisters>
__device__ void GiveUpRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ void TakeRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Must come between ordinary use of registers and a wgmma on them.
__device__ inline void BeginProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void CommitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ inline void WaitForProducts() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from moving the use of sums across a neighbouring wait or fence.
template <int kSums>
__device__ void Pin(float (&sums)[kSums][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kSums; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

__device__ inline void Pin(uint32_t& word) { asm volatile("" : "+r"(word)::"memory"); }

// Describes a SharedTile with rows of 64 or 128 bytes to wgmma. The tile is aligned to 8 rows.
template <int kRowBytes>
class TileDescriptor {
  static_assert(kRowBytes == 64 || kRowBytes == 128);

 public:
  static constexpr int kAlignment = 8 * kRowBytes;

  __device__ explicit TileDescriptor(SharedAddress tile) : start_(tile / kChunkBytes) {}

  // For the operand that begins `bytes` into the tile. One whose columns run on into another tile
  // finds that `next_bytes` further.
  __device__ uint64_t At(int bytes, int next_bytes = 0) const {
    constexpr uint64_t kSwizzle = uint64_t{kRowBytes == 64 ? 2 : 1} << 62;
    constexpr uint64_t kEightRows = uint64_t{kAlignment / kChunkBytes} << 32;
    return kSwizzle | kEightRows |
           (start_ + (bytes / kChunkBytes + (next_bytes / kChunkBytes << 16)));
  }

 private:
  uint32_t start_;
};

// How an operand in a tile runs: the summed axis lies along its rows, or down its columns.
enum class Summed { kAlongRows, kDownColumns };

#define KW_SUM(use, i) use(sums[i][0]), use(sums[i][1]), use(sums[i][2]), use(sums[i][3])
#define KW_4_SUMS(use, i) \
  KW_SUM(use, i), KW_SUM(use, (i) + 1), KW_SUM(use, (i) + 2), KW_SUM(use, (i) + 3)
#define KW_SUMS_32(use) KW_4_SUMS(use, 0)
#define KW_SUMS_64(use) KW_SUMS_32(use), KW_4_SUMS(use, 4)
#define KW_SUMS_128(use) KW_SUMS_64(use), KW_4_SUMS(use, 8), KW_4_SUMS(use, 12)
#define KW_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define KW_NAMES_64 \
  KW_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define KW_NAMES_128                                                                 \
  KW_NAMES_64                                                                        \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define KW_WGMMA_AS(format, use, columns, operands, ...)                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." format "." format \
               " {" KW_NAMES_##columns "}, " operands ";"                                \
               : KW_SUMS_##columns(use)                                                  \
               : __VA_ARGS__)
#define KW_WGMMA_USING(...)                     \
  if constexpr (std::is_same_v<Half, __half>) { \
    KW_WGMMA_AS("f16", __VA_ARGS__);            \
  } else {                                      \
    KW_WGMMA_AS("bf16", __VA_ARGS__);           \
  }
#define KW_WGMMA(columns, ...)                    \
  if constexpr (kColumns == (columns) && kAdds) { \
    KW_WGMMA_USING("+f", columns, __VA_ARGS__)    \
  } else if constexpr (kColumns == (columns)) {   \
    KW_WGMMA_USING("=f", columns, __VA_ARGS__)    \
  }

// Starts sums = left * right, or += if `kAdds`, for 64 rows, `kColumns` columns and 16 of the
// summed axis. Each warp holds `left` and the `sums` as it does for mma.sync.
template <typename Half, int kColumns, bool kAdds, Summed kRight>
__device__ void StartProduct(float (*sums)[4], const uint32_t (&left)[4], uint64_t right) {
  static_assert(kColumns == 32 || kColumns == 64 || kColumns == 128);
#define KW_INPUTS                                                                      \
  "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "n"(int{kAdds}), \
      "n"(static_cast<int>(kRight))
  KW_WGMMA(32, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22", KW_INPUTS)
  KW_WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", KW_INPUTS)
  KW_WGMMA(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", KW_INPUTS)
#undef KW_INPUTS
}

// The same, where `left` too is in a tile.
template <typename Half, int kColumns, bool kAdds, Summed kRight, Summed kLeft = Summed::kAlongRows>
__device__ void StartProduct(float (*sums)[4], uint64_t left, uint64_t right) {
  static_assert(kColumns == 32 || kColumns == 64 || kColumns == 128);
#define KW_INPUTS                                                       \
  "l"(left), "l"(right), "n"(int{kAdds}), "n"(static_cast<int>(kLeft)), \
      "n"(static_cast<int>(kRight))
  KW_WGMMA(32, "%16, %17, %18, 1, 1, %19, %20", KW_INPUTS)
  KW_WGMMA(64, "%32, %33, %34, 1, 1, %35, %36", KW_INPUTS)
  KW_WGMMA(128, "%64, %65, %66, 1, 1, %67, %68", KW_INPUTS)
#undef KW_INPUTS
}

#undef KW_WGMMA
#undef KW_WGMMA_USING
#undef KW_WGMMA_AS
#undef KW_NAMES_128
#undef KW_NAMES_64
#undef KW_NAMES_32
#undef KW_SUMS_128
#undef KW_SUMS_64
#undef KW_SUMS_32
#undef KW_4_SUMS
#undef KW_SUM

}  // namespace kernelwire::attention
