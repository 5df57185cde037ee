// How a fused problem is spread over a card. It needs no GPU.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/glue/problem.h"

namespace kernelwire::glue {

struct FusedLaunch {
  enum Kernel { kNarrow, kWide, kHeld };

  Kernel kernel = kNarrow;
  int64_t blocks = 0;
  // The Arguments of prelude.cuh.
  std::vector<int64_t> arguments;
};

// `card_threads` is how many threads the card holds at once, and `held_steps` is the expression's
// HeldSteps.
int64_t FusedWorkspaceBytes(const FusedProblem& problem, int64_t card_threads);
std::vector<FusedLaunch> FusedLaunches(const FusedProblem& problem, const Launch& launch,
                                       int64_t card_threads, int held_steps);

}  // namespace kernelwire::glue
