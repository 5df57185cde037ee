// The source of the backward pass's mma.sync kernels. Their 24 forms would take minutes to build,
// so each is compiled when it is first needed.
#pragma once

#include <string>

#include "kernels/attention/cuda/triangle_backward/arguments.h"
#include "kernels/attention/triangle_problem.h"

namespace kernelwire::attention::triangle_backward {

// The first two take SweepArguments, and the last BiasArguments.
inline constexpr char kQueryKernel[] = "TriangleQueryGradientKernel";
inline constexpr char kKeyKernel[] = "TriangleKeyGradientKernel";
inline constexpr char kBiasKernel[] = "TriangleBiasGradientKernel";

Form FormOf(const TriangleProblem& problem, int shared_bytes);

std::string Generate(const TriangleProblem& problem, const Form& form);

}  // namespace kernelwire::attention::triangle_backward
