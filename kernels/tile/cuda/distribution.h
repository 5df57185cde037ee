// Which thread of a block holds which elements of each tile.
//
// A tile's sizes are padded to powers of two, so an element's row-major position is a string of
// bits. Each bit of a thread's number stands for one of them, or for none, and then threads hold
// copies. The remaining bits, in order, number the thread's registers. Coalesced accesses and the
// fragments of mma.sync all have this form, and so have their broadcasts, transposes and
// reductions.
#pragma once

#include <vector>

#include "kernels/tile/verify.h"

namespace kernelwire::tile {

inline constexpr int kLaneBits = 5;
// A warpgroup of 128 threads works on blocks of 64 by 64.
inline constexpr int kGroupThreadBits = 7;
inline constexpr int kGroupBlockBits = 6;

// For each bit of one number, its place in another, or kNone.
using BitMap = absl::InlinedVector<int, 16>;

struct Distribution {
  bool operator==(const Distribution&) const = default;

  // From a register's number to the position.
  BitMap Registers() const;
  int RegisterCount() const { return 1 << Registers().size(); }
  // That of a tile of `bits`, whose positions `map` gives.
  Distribution Through(const BitMap& map, int bits) const;

  BitMap threads;
  int bits = 0;
};

// Where an axis starts in a position.
int ShiftOf(const Shape& shape, int axis);

// From a view's position to its argument's, and from a reduction's argument's to its own.
BitMap PositionMap(const Kernel& kernel, const Instruction& instruction);

// Each thread takes the access's width at a time, and a warp takes what is adjacent in memory. With
// `square`, the warps spread over another axis, so that a thread has few rows and few columns.
Distribution Coalesced(const Access& access, int thread_bits, bool square = false);

// The tile's axis that is a Stage's columns.
inline int ColumnAxis(const Access& access) { return access.fast_axis == 0 ? 0 : 1; }

// How many adjacent elements a thread can move at once, and how far apart their registers are.
std::pair<int, int> VectorOf(const Access& access, const Distribution& distribution);

struct Distributions {
  Distributions(const Kernel& kernel, int thread_bits, bool hopper);

  // What the tensor cores need of a dot's first or second argument.
  Distribution OfOperand(const Kernel& kernel, int dot, int side) const;

  // For each instruction. Where neighbours disagree, a tile passes through shared memory.
  std::vector<Distribution> of;
  // The loads that only tensor cores read, and their transposes. They stay in shared memory.
  std::vector<bool> staged;
  // Whether warpgroups, and not warps, take the dots that use the tensor cores.
  bool uses_wgmma = false;
};

}  // namespace kernelwire::tile
