// The backward pass's main kernels in their forms for Hopper.
#pragma once

#include <optional>

#include "kernels/attention/cuda/launch.h"
#include "kernels/attention/triangle_problem.h"

namespace kernelwire::attention::triangle_backward {

// Those for dq, for dk and dv, and for dbias. The first two take SweepArguments, and the last
// BiasArguments.
struct MainKernels {
  // Indexed by whether it owns keys.
  LoadedKernel sweeps[2];
  LoadedKernel bias_sum;
};

// Empty unless the card, the build, and the problem's dtype and head size suit them. These sweeps
// loop over their tasks, and want one block for each multiprocessor.
absl::StatusOr<std::optional<MainKernels>> LoadHopperKernels(const TriangleProblem& problem,
                                                             const CudaContext& context);

}  // namespace kernelwire::attention::triangle_backward
