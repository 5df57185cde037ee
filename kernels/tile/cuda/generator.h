// Prints a verified kernel as CUDA C++. prelude.cuh describes it. This needs no CUDA toolkit.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/tile/verify.h"

namespace kernelwire::tile {

struct Target {
  // With 0, the generator chooses.
  int warps = 0;
  int stages = 0;
  // The most that a block may have. Every card from compute capability 8.0 on has this much.
  int64_t shared_bytes = 99 * kKiB;
  // Whether the code is for sm_90a alone.
  bool hopper = false;
  std::string entry = "TileKernel";
};

// The entry takes one block for each program, and one struct of 64-bit words: each tensor's
// address, the values of `numbers`, and a word that is not used.
struct Generated {
  std::string source;
  std::vector<Quantity> numbers;
  int warps = 0;
  // 1 if no load runs ahead of its loop.
  int stages = 1;
  int64_t shared_bytes = 0;
  bool uses_wgmma = false;
};

// The source holds none of the call's sizes, and serves all calls that pass the kernel's guards.
absl::StatusOr<Generated> Generate(const Kernel& kernel, const Target& target);

}  // namespace kernelwire::tile
