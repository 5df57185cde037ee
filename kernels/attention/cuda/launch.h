// The limits of the family's launches, and a kernel that is ready for one.
#pragma once

#include <algorithm>
#include <climits>

#include "kernels/runtime/arithmetic.h"
#include "kernels/runtime/cuda/context.h"
#include "kernels/runtime/cuda/jit.h"
#include "kernels/runtime/status.h"

namespace kernelwire::attention {

// What a block may have on compute capability 8.6 and 8.9, which have the least. Two such blocks
// fit in a multiprocessor of Hopper.
inline constexpr int kPortableSharedBytes = 99 * kKiB;

// For the kernels that take one item a thread. They loop if there are more items than threads.
inline constexpr int kItemThreads = 256;
inline constexpr int64_t kMaxItemBlocks = 1 << 20;

inline int ItemBlocks(int64_t items) {
  return static_cast<int>(std::min(CeilDiv(items, kItemThreads), kMaxItemBlocks));
}

inline absl::Status CheckTileCount(int64_t tiles) {
  if (tiles <= INT_MAX) return absl::OkStatus();
  return ResourceExhausted("q and k make ", tiles, " tiles, but a GPU takes at most ", INT_MAX);
}

// One from NVRTC is valid while its library lives.
struct LoadedKernel {
  static absl::StatusOr<LoadedKernel> Load(const KernelLibrary& library, const char* name,
                                           int threads, int shared_bytes) {
    KW_ASSIGN_OR_RETURN(const void* function, library.Kernel(name));
    KW_RETURN_IF_CUDA_ERROR(
        cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    return LoadedKernel{function, threads, shared_bytes};
  }

  // `parts` blocks share each tile, on the grid's second axis.
  template <typename... Arguments>
  absl::Status Launch(int64_t tiles, int parts, cudaStream_t stream, Arguments... arguments) const {
    if (tiles == 0) return absl::OkStatus();
    KW_RETURN_IF_ERROR(CheckTileCount(tiles));
    void* parameters[] = {&arguments...};
    return CudaStatus(
        cudaLaunchKernel(function, dim3(tiles, parts), threads, parameters, shared_bytes, stream),
        "launching attention");
  }

  const void* function = nullptr;
  int threads = 0;
  int shared_bytes = 0;
};

}  // namespace kernelwire::attention
