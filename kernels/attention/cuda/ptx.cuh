// Thin wrappers over the PTX instructions that attention uses. All run on compute capability 8.0.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace kernelwire::attention {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xffffffff;
// The unit of asynchronous copies, and one row of a matrix that ldmatrix reads.
inline constexpr int kChunkBytes = 16;

// An offset into the block's shared memory.
using SharedAddress = uint32_t;

__device__ inline SharedAddress ToSharedAddress(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

// Returns a value that all lanes of a warp agree on, in a way that has the compiler keep it in a
// uniform register instead of working it out again at each use.
__device__ inline uint32_t Uniform(uint32_t value) { return __shfl_sync(kWholeWarp, value, 0); }

// Starts to copy a chunk. Unless `present`, it writes zeros and does not touch `source`.
__device__ inline void CopyChunkAsync(SharedAddress target, const void* source,
                                      bool present = true) {
  asm volatile(
      "{\n"
      ".reg .pred absent;\n"
      "setp.eq.u32 absent, %2, 0;\n"
      "cp.async.cg.shared.global [%0], [%1], 16, absent;\n"
      "}" ::"r"(target),
      "l"(source), "r"(uint32_t{present})
      : "memory");
}

// Closes a group of this thread's copies.
__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest `kPending` groups.
template <int kPending>
__device__ void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ inline uint32_t LoadWord(SharedAddress address) {
  uint32_t word = 0;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

__device__ inline void StoreWord(SharedAddress address, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

__device__ inline void LoadTwoWords(uint32_t* words, SharedAddress address) {
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "r"(address)
               : "memory");
}

__device__ inline void LoadChunk(uint32_t* words, SharedAddress address) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// Reads four matrices of 8 chunks. Lane 8 m + r gives the address of row r of matrix m, and lane
// 4 r + w receives word w of that row in `words[m]`.
__device__ inline void LoadMatrices(uint32_t* words, SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

// The same, with each 8 x 8 matrix of 16-bit elements transposed.
__device__ inline void LoadTransposedMatrices(uint32_t* words, SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

struct Tf32 {};

// sum += left * right, for a 16 x 8 sum. `left` is 4 words and `right` 2, which makes the inner
// size 16 for __half and __nv_bfloat16 and 8 for Tf32.
template <typename Format>
__device__ void Mma(float (&sum)[4], const uint32_t* left, const uint32_t* right) {
#define KW_MMA(shape, format)                                                \
  asm("mma.sync.aligned." shape ".row.col.f32." format "." format            \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
  if constexpr (std::is_same_v<Format, __half>) {
    KW_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<Format, __nv_bfloat16>) {
    KW_MMA("m16n8k16", "bf16");
  } else {
    static_assert(std::is_same_v<Format, Tf32>);
    KW_MMA("m16n8k8", "tf32");
  }
#undef KW_MMA
}

__device__ inline uint32_t RoundToTf32(float value) {
  uint32_t word = 0;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(value));
  return word;
}

// Rounds two floats into one word of 16-bit elements, `first` at the lower address.
template <typename Half>
__device__ uint32_t RoundPair(float first, float second) {
  uint32_t word = 0;
  if constexpr (std::is_same_v<Half, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  }
  return word;
}

// Element `index` of an array of T that is held as words.
template <typename T>
__device__ float Widen(const uint32_t* words, int index) {
  if constexpr (std::is_same_v<T, float>) {
    return __uint_as_float(words[index]);
  } else if constexpr (std::is_same_v<T, __half>) {
    return __half2float(__ushort_as_half(words[index / 2] >> (index % 2 * 16)));
  } else {
    return __uint_as_float(index % 2 == 0 ? words[index / 2] << 16 : words[index / 2] & 0xffff0000);
  }
}

// Each of the low four hexadecimal digits of `selector` picks a byte: 0 to 3 from `first`, and 4 to
// 7 from `second`. Unlike __byte_perm, this spends no instruction on clearing other bits.
__device__ inline uint32_t Permute(uint32_t first, uint32_t second, uint32_t selector) {
  uint32_t word = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(first), "r"(second), "r"(selector));
  return word;
}

// One instruction of the special function unit, good to 2 ulp.
__device__ inline float Exp2(float exponent) {
  float power = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

}  // namespace kernelwire::attention
