#include "kernels/attention/cuda/triangle_backward/hopper.h"
#include "kernels/attention/cuda/triangle_backward/hopper_bias_sum.cuh"
#include "kernels/attention/cuda/triangle_backward/hopper_sweep.cuh"

namespace kernelwire::attention::triangle_backward {
namespace {

template <typename Kernel, typename KernelArguments>
LoadedKernel Describe() {
  return {reinterpret_cast<const void*>(SpecializedKernel<Kernel, KernelArguments>), kHopperThreads,
          Kernel::StageRing::kBytes};
}

template <typename Half, typename Bias>
MainKernels KernelsFor() {
  return {{Describe<HopperSweep<Half, Bias, false>, SweepArguments>(),
           Describe<HopperSweep<Half, Bias, true>, SweepArguments>()},
          Describe<HopperBiasSum<Half, Bias>, BiasArguments>()};
}

template <typename Half>
MainKernels KernelsFor(DType bias_dtype) {
  return bias_dtype == DType::kFloat32 ? KernelsFor<Half, float>() : KernelsFor<Half, Half>();
}

}  // namespace

absl::StatusOr<std::optional<MainKernels>> LoadHopperKernels(const TriangleProblem& problem,
                                                             const CudaContext& context) {
  if (!context.hopper || problem.dtype == DType::kFloat32 ||
      problem.sizes.head_size > kHopperHeadSize) {
    return std::nullopt;
  }
  const MainKernels kernels = problem.dtype == DType::kFloat16
                                  ? KernelsFor<__half>(problem.bias_dtype)
                                  : KernelsFor<__nv_bfloat16>(problem.bias_dtype);
  for (const LoadedKernel& kernel : {kernels.sweeps[0], kernels.sweeps[1], kernels.bias_sum}) {
    cudaFuncAttributes attributes;
    KW_RETURN_IF_CUDA_ERROR(cudaFuncGetAttributes(&attributes, kernel.function));
    if (attributes.maxThreadsPerBlock < kHopperThreads) return std::nullopt;
    KW_RETURN_IF_CUDA_ERROR(cudaFuncSetAttribute(
        kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes));
  }
  return kernels;
}

}  // namespace kernelwire::attention::triangle_backward
