// What the host and the Hopper kernels agree on. NVRTC compiles this file too.
#pragma once

#include <cuda.h>

#include "kernels/runtime/arithmetic.h"

namespace kernelwire::attention::general {

// The rows and the columns of a box, which is the unit of both the bulk copies and wgmma.
inline constexpr int kBoxSide = 64;

inline constexpr int kHopperSharedBytes = 224 * kKiB;

// A block in which `warps` compute, and one more warpgroup copies.
struct HopperBlock {
  // Of a multiprocessor and of a thread, which gets them in eights.
  static constexpr int kRegisters = 64 * 1024;
  static constexpr int kLeastRegisters = 24;

  KW_HOST_DEVICE constexpr int threads() const { return 32 * (warps + 4); }
  // What each thread must start with, or else the warpgroups that ask for more would wait for ever.
  KW_HOST_DEVICE constexpr int start_registers() const { return kRegisters / threads() / 8 * 8; }
  KW_HOST_DEVICE constexpr int consumer_registers() const {
    return (start_registers() * (warps + 4) - kLeastRegisters * 4) / warps / 8 * 8;
  }
  KW_HOST_DEVICE constexpr int producer_registers() const {
    return (start_registers() * (warps + 4) - consumer_registers() * warps) / 4;
  }

  int warps;
};

// Of the two tensors that pass through a kernel's ring, with the axes [D, Q or K, H, B, 1]. An axis
// that is broadcast has size 1.
struct RingMaps {
  CUtensorMap of[2];
  // False for rows that no map can describe.
  bool exist;
};

}  // namespace kernelwire::attention::general
