#include "kernels/tile/cuda/variant.h"

#include "kernels/runtime/status.h"

namespace kernelwire::tile {
namespace {

// CUDA sets this much aside for every thread that the card can hold, outside the pool's budget.
constexpr size_t kMaxLocalBytes = 2 * kKiB;

}  // namespace

absl::StatusOr<Variant> Variant::Make(const TileProblem& problem, const Settings& settings,
                                      const CudaContext& context) {
  Variant variant{.settings = settings};
  KW_ASSIGN_OR_RETURN(variant.kernel,
                      Verify(problem.definition, {problem.call.tensors, settings.symbols}));
  const Target target{settings.warps, settings.stages,
                      static_cast<int64_t>(context.properties.sharedMemPerBlockOptin),
                      context.hopper};
  KW_ASSIGN_OR_RETURN(variant.generated, Generate(variant.kernel, target));
  const std::string source = std::move(variant.generated.source);
  KW_ASSIGN_OR_RETURN(variant.library, context.jit.Compile(source, problem.compile_seconds));
  KW_ASSIGN_OR_RETURN(variant.entry, variant.library.Kernel(target.entry.c_str()));
  cudaFuncAttributes attributes;
  KW_RETURN_IF_CUDA_ERROR(cudaFuncGetAttributes(&attributes, variant.entry));
  if (attributes.localSizeBytes > kMaxLocalBytes) {
    return ResourceExhausted("a thread spills ", attributes.localSizeBytes,
                             " bytes of registers, but the limit is ", kMaxLocalBytes,
                             "; use smaller tiles or more warps");
  }
  KW_RETURN_IF_CUDA_ERROR(cudaFuncSetAttribute(variant.entry,
                                               cudaFuncAttributeMaxDynamicSharedMemorySize,
                                               static_cast<int>(variant.generated.shared_bytes)));
  return variant;
}

absl::Status Variant::Launch(absl::Span<const int64_t> values, absl::Span<void* const> addresses,
                             cudaStream_t stream) const {
  if (values[kernel.programs] == 0) return absl::OkStatus();
  absl::InlinedVector<int64_t, 64> words;
  for (void* const address : addresses) words.push_back(reinterpret_cast<intptr_t>(address));
  for (const Quantity number : generated.numbers) words.push_back(values[number]);
  words.push_back(0);
  void* parameters[] = {words.data()};
  return CudaStatus(
      cudaLaunchKernel(entry, static_cast<unsigned>(values[kernel.programs]), 32 * generated.warps,
                       parameters, generated.shared_bytes, stream),
      "launching a tile kernel");
}

}  // namespace kernelwire::tile
