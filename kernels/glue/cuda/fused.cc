// Compiles and launches a fused kernel. prelude.cuh describes it.
#include "kernels/glue/cuda.h"
#include "kernels/glue/cuda/generator.h"
#include "kernels/glue/cuda/launches.h"
#include "kernels/runtime/cuda/jit.h"

namespace kernelwire {
namespace {

struct FusedPlan final : PlanOf<FusedProblem> {
  int64_t WorkspaceBytes(const FusedProblem& problem) const override {
    return glue::FusedWorkspaceBytes(problem, card_threads);
  }

  absl::Status Run(const FusedProblem& problem, const Launch& launch) const override {
    for (glue::FusedLaunch& each : glue::FusedLaunches(problem, launch, card_threads, held_steps)) {
      void* parameters[] = {each.arguments.data()};
      KW_RETURN_IF_ERROR(
          CudaStatus(cudaLaunchKernel(kernels[each.kernel], each.blocks, glue::kBlockThreads,
                                      parameters, 0, NativeStream(launch.stream)),
                     "launching a fused kernel"));
    }
    return absl::OkStatus();
  }

  KernelLibrary library;
  // By FusedLaunch::Kernel.
  std::vector<const void*> kernels;
  int64_t card_threads = 0;
  int held_steps = 0;
};

}  // namespace

PlanOr PlanFusedOnCuda(const FusedProblem& problem, const CudaContext& context) {
  auto plan = std::make_unique<FusedPlan>();
  KW_ASSIGN_OR_RETURN(plan->library, context.jit.Compile(glue::Generate(problem)));
  std::vector names = {"NarrowKernel", "WideKernel"};
  plan->held_steps = glue::HeldSteps(problem.expression);
  if (plan->held_steps > 0) names.push_back("HeldKernel");
  for (const char* name : names) {
    KW_ASSIGN_OR_RETURN(plan->kernels.emplace_back(), plan->library.Kernel(name));
  }
  plan->card_threads =
      context.properties.multiProcessorCount * context.properties.maxThreadsPerMultiProcessor;
  return plan;
}

}  // namespace kernelwire
