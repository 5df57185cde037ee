// Prints an expression as CUDA C++. prelude.cuh describes the kernel.
#pragma once

#include <string>

#include "kernels/glue/problem.h"

namespace kernelwire::glue {

inline constexpr int kBlockThreads = 256;

// How many columns a lane of the wide kernel takes at a time.
int WideColumns(const Expression& expression);

// How many such steps of a row a lane can hold in registers from phase to phase, or 0.
int HeldSteps(const Expression& expression);

// Defines WideKernel, NarrowKernel for one column at a time, and HeldKernel if there are held
// steps. It depends only on what is in the problem's key.
std::string Generate(const FusedProblem& problem);

}  // namespace kernelwire::glue
