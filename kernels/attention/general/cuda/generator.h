// The source of the kernels that a variant needs, and the shapes of their blocks.
#pragma once

#include <array>
#include <string>

#include "kernels/attention/general/cuda/hopper_launch.h"
#include "kernels/attention/general/cuda/tiling.h"
#include "kernels/attention/general/problem.h"

namespace kernelwire::attention::general {

// Each takes Arguments, and then RingMaps if it is for Hopper.
struct GeneratedKernel {
  int threads() const {
    return for_hopper ? HopperBlock{tiling.warps}.threads() : tiling.threads();
  }

  const char* name;
  // A kernel that takes one item a thread has only `warps`.
  Tiling tiling;
  int shared_bytes = 0;
  // How many blocks share a tile, on the grid's second axis.
  int parts = 1;
  bool for_hopper = false;
};

enum ForwardKernel { kAttendMany, kAttendFew, kJoinSplits };
enum BackwardKernel { kDifferentiateQueries, kDifferentiateKeys, kRoundBiasGradient };

struct Generated {
  std::string source;
  // By ForwardKernel or BackwardKernel.
  std::array<GeneratedKernel, 3> kernels;
};

// With `hopper`, the source may need sm_90a.
Generated GenerateForward(const Variant& variant, bool hopper);
Generated GenerateBackward(const Variant& variant, bool hopper);

}  // namespace kernelwire::attention::general
