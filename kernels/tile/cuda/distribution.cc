#include "kernels/tile/cuda/distribution.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace kernelwire::tile {
namespace {

using Kind = Instruction::Kind;

// A warp of tensor cores works on blocks of 16 by 16.
constexpr int kBlockBits = 4;

BitMap Identity(int bits) {
  BitMap map(bits);
  std::iota(map.begin(), map.end(), 0);
  return map;
}

// Threads take the bits of `order`, and those that are left over hold copies.
Distribution Deal(BitMap order, int bits, int thread_bits) {
  order.resize(thread_bits, kNone);
  return {order, bits};
}

Distribution ForTiles(const Shape& shape, int fast_axis, int width, int thread_bits, bool square) {
  const int bits = BitsOf(shape);
  BitMap order = Identity(bits);
  if (fast_axis != kNone) {
    const auto first = order.begin() + ShiftOf(shape, fast_axis);
    std::rotate(order.begin(), first, first + shape[fast_axis].bits);
  }
  const int vector_bits = std::countr_zero<unsigned>(width);
  order.erase(order.begin(), order.begin() + std::clamp(bits - kLaneBits, 0, vector_bits));
  if (square && fast_axis != kNone && shape[fast_axis].bits > kLaneBits + vector_bits) {
    std::rotate(order.begin() + kLaneBits, order.begin() + shape[fast_axis].bits - vector_bits,
                order.end());
  }
  return Deal(order, bits, thread_bits);
}

// The accumulators of mma.sync. Warps take the top bits, and with `by_rows` those of rows first, so
// that the result can be the next dot's first operand as it is.
Distribution ForTensorCores(const Shape& shape, int thread_bits, bool by_rows) {
  const int shift = shape[1].bits;
  BitMap order = {1, 2, shift, shift + 1, shift + 2};
  for (int rows = shape[0].bits, columns = shift; std::max(rows, columns) > kBlockBits;) {
    order.push_back(rows > (by_rows ? kBlockBits : columns) ? shift + --rows : --columns);
  }
  return Deal(order, BitsOf(shape), thread_bits);
}

// The accumulators of wgmma. Warpgroups take the top bits, of rows first.
Distribution ForWarpgroups(const Shape& shape, int thread_bits) {
  const int shift = shape[1].bits;
  BitMap order = {1, 2, shift, shift + 1, shift + 2, shift + 4, shift + 5};
  for (int rows = shape[0].bits; rows > kGroupBlockBits;) order.push_back(shift + --rows);
  for (int columns = shift; columns > kGroupBlockBits;) order.push_back(--columns);
  return Deal(order, BitsOf(shape), thread_bits);
}

// Whether every warpgroup would have a block of its own, of operands whose stages have whole slabs.
bool SuitsWarpgroups(const Kernel& kernel, const std::vector<bool>& staged, const Instruction& dot,
                     int thread_bits) {
  for (int side = 0; side < 2; ++side) {
    int value = dot.arguments[side];
    if (!staged[value] || dot.shape[side].bits < kGroupBlockBits) return false;
    while (kernel.instructions[value].kind == Kind::kView)
      value = kernel.instructions[value].arguments[0];
    const Instruction& load = kernel.instructions[value];
    if (load.shape[ColumnAxis(kernel.tensors[load.source].access)].bits < kGroupBlockBits)
      return false;
  }
  const int group_bits = thread_bits - kGroupThreadBits;
  // With more threads or more sums, the sums alone would not fit the registers.
  return group_bits >= 0 && group_bits <= BitsOf(dot.shape) - 2 * kGroupBlockBits &&
         BitsOf(dot.shape) <= std::min(thread_bits + 7, 15) && thread_bits <= 9;
}

// A thread's part is about square, so that it reads little for its products.
Distribution ForProducts(const Shape& shape, int thread_bits) {
  BitMap order;
  for (int row = 0, column = 0; row + column < BitsOf(shape);) {
    const bool across = shape[1].bits - column >= shape[0].bits - row;
    order.push_back(across ? column++ : shape[1].bits + row++);
  }
  return Deal(order, BitsOf(shape), thread_bits);
}

bool Transposes(const Instruction& each) {
  return each.kind == Kind::kView && each.numbers == Numbers{1, 0};
}

std::vector<bool> FindStaged(const Kernel& kernel) {
  const std::vector<Instruction>& code = kernel.instructions;
  std::vector<bool> staged(code.size(), true);
  for (size_t value = code.size(); value-- > 0;) {
    const Instruction& each = code[value];
    const bool loads = each.kind == Kind::kLoad && kernel.tensors[each.source].stores == 0 &&
                       kernel.tensors[each.source].fills_with_zero && each.shape.size() == 2;
    staged[value] = staged[value] && (loads || Transposes(each));
    const bool multiplies = each.kind == Kind::kDot && UsesTensorCores(kernel, each);
    for (size_t i = 0; i < each.arguments.size(); ++i) {
      if (multiplies ? i == 2 : !(Transposes(each) && staged[value])) {
        staged[each.arguments[i]] = false;
      }
    }
  }
  for (size_t value = 0; value < code.size(); ++value) {
    if (Transposes(code[value]) && !staged[code[value].arguments[0]]) staged[value] = false;
  }
  return staged;
}

// Spreads distributions to the values that can take them at no cost.
class Propagator {
 public:
  Propagator(const Kernel& kernel, Distributions& result)
      : code_(kernel.instructions), result_(result), links_(code_.size()) {
    for (int value = 0; value < code_.size(); ++value) {
      const Instruction& each = code_[value];
      const Numbers& arguments = each.arguments;
      if (each.kind == Kind::kView) Link(value, arguments[0], PositionMap(kernel, each));
      if (each.kind == Kind::kReduce) Link(arguments[0], value, PositionMap(kernel, each));
      for (int i = 0; i < arguments.size(); ++i) {
        const int argument = arguments[i];
        const bool alike = each.kind == Kind::kMap || each.kind >= Kind::kCarry ||
                           (each.kind == Kind::kDot && i == 2) ||
                           (each.kind == Kind::kStore && i + 1 == arguments.size());
        if (!alike) continue;
        Link(each.kind == Kind::kEnd ? each.source + 1 + i : value, argument,
             Identity(BitsOf(code_[argument].shape)));
      }
    }
  }

  bool IsOpen(int value) const { return result_.of[value].threads.empty(); }

  void Spread(int first) {
    for (std::vector<int> reached = {first}; !reached.empty();) {
      const int value = reached.back();
      reached.pop_back();
      for (const auto& [other, map] : links_[value]) {
        if (!IsOpen(other)) continue;
        result_.of[other] = result_.of[value].Through(map, BitsOf(code_[other].shape));
        reached.push_back(other);
      }
    }
  }

 private:
  // It goes both ways unless `to` has fewer elements.
  void Link(int from, int to, const BitMap& map) {
    links_[from].emplace_back(to, map);
    if (std::ranges::count(map, kNone) > 0) return;
    BitMap inverse(map.size());
    for (int bit = 0; bit < map.size(); ++bit) inverse[map[bit]] = bit;
    links_[to].emplace_back(from, inverse);
  }

  const std::vector<Instruction>& code_;
  Distributions& result_;
  std::vector<std::vector<std::pair<int, BitMap>>> links_;
};

}  // namespace

BitMap Distribution::Registers() const {
  BitMap registers;
  for (int bit = 0; bit < bits; ++bit) {
    if (std::ranges::count(threads, bit) == 0) registers.push_back(bit);
  }
  return registers;
}

Distribution Distribution::Through(const BitMap& map, int other_bits) const {
  Distribution other{threads, other_bits};
  for (int& bit : other.threads) bit = bit == kNone ? kNone : map[bit];
  return other;
}

int ShiftOf(const Shape& shape, int axis) {
  return BitsOf(Shape(shape.begin() + axis + 1, shape.end()));
}

BitMap PositionMap(const Kernel& kernel, const Instruction& instruction) {
  const Shape& argument = kernel.instructions[instruction.arguments[0]].shape;
  const bool reduces = instruction.kind == Kind::kReduce;
  const Shape& from = reduces ? argument : instruction.shape;
  const Shape& to = reduces ? instruction.shape : argument;
  BitMap map;
  for (int axis = static_cast<int>(from.size()) - 1; axis >= 0; --axis) {
    const int other =
        reduces ? (axis == instruction.numbers[0] ? kNone : axis) : instruction.numbers[axis];
    for (int bit = 0; bit < from[axis].bits; ++bit) {
      map.push_back(other == kNone ? kNone : ShiftOf(to, other) + bit);
    }
  }
  return map;
}

Distribution Coalesced(const Access& access, int thread_bits, bool square) {
  return ForTiles(access.shape, access.fast_axis, access.width, thread_bits, square);
}

std::pair<int, int> VectorOf(const Access& access, const Distribution& distribution) {
  if (access.fast_axis == kNone) return {1, 1};
  const int shift = ShiftOf(access.shape, access.fast_axis);
  const BitMap registers = distribution.Registers();
  int bits = 0;
  while ((1 << bits) < access.width && std::ranges::count(registers, shift + bits) > 0) ++bits;
  return {1 << bits,
          bits == 0 ? 1 : 1 << (std::ranges::find(registers, shift) - registers.begin())};
}

Distributions::Distributions(const Kernel& kernel, int thread_bits, bool hopper)
    : of(kernel.instructions.size()), staged(FindStaged(kernel)) {
  const std::vector<Instruction>& code = kernel.instructions;
  std::vector<int> dots;
  bool by_rows = false;
  for (int value = 0; value < code.size(); ++value) {
    if (code[value].kind != Kind::kDot) continue;
    by_rows |= !dots.empty() && !staged[code[value].arguments[0]];
    dots.push_back(value);
  }
  uses_wgmma = hopper && !dots.empty() && std::ranges::all_of(dots, [&](int dot) {
                 return SuitsWarpgroups(kernel, staged, code[dot], thread_bits);
               });
  for (const int dot : dots) {
    const Shape& shape = code[dot].shape;
    of[dot] = uses_wgmma                           ? ForWarpgroups(shape, thread_bits)
              : UsesTensorCores(kernel, code[dot]) ? ForTensorCores(shape, thread_bits, by_rows)
                                                   : ForProducts(shape, thread_bits);
  }
  Propagator propagator(kernel, *this);
  const auto seed = [&](int value, const Distribution& distribution) {
    of[value] = distribution;
    propagator.Spread(value);
  };
  for (const int dot : dots) propagator.Spread(dot);
  for (const int dot : dots) {
    for (int side = 0; side < 2 && !uses_wgmma && UsesTensorCores(kernel, code[dot]); ++side) {
      const int operand = code[dot].arguments[side];
      if (propagator.IsOpen(operand)) seed(operand, OfOperand(kernel, dot, side));
    }
  }

  // The rest follow their largest tile, and among equals the widest access.
  const auto access_of = [&](int value) {
    const bool moves = code[value].kind == Kind::kLoad || code[value].kind == Kind::kStore;
    return moves ? &kernel.tensors[code[value].source].access : nullptr;
  };
  std::vector<std::tuple<int, int, int>> ranked;
  for (int value = 0; value < code.size(); ++value) {
    const Access* const access = access_of(value);
    ranked.emplace_back(-BitsOf(code[value].shape), access == nullptr ? 0 : -access->width, value);
  }
  std::ranges::sort(ranked);
  for (const auto& [bits, width, value] : ranked) {
    if (!propagator.IsOpen(value)) continue;
    const Access* const access = access_of(value);
    seed(value, access != nullptr ? Coalesced(*access, thread_bits)
                                  : ForTiles(code[value].shape, kNone, 1, thread_bits, false));
  }
}

Distribution Distributions::OfOperand(const Kernel& kernel, int dot, int side) const {
  const Instruction& each = kernel.instructions[dot];
  const Shape& shape = kernel.instructions[each.arguments[side]].shape;
  const int outer = ShiftOf(shape, side);
  const int inner = ShiftOf(shape, 1 - side);
  Distribution operand{{inner + 1, inner + 2, outer, outer + 1, outer + 2}, BitsOf(shape)};
  for (size_t warp = kLaneBits; warp < of[dot].threads.size(); ++warp) {
    const int bit = of[dot].threads[warp] - ShiftOf(each.shape, side);
    operand.threads.push_back(bit >= 0 && bit < each.shape[side].bits ? outer + bit : kNone);
  }
  return operand;
}

}  // namespace kernelwire::tile
