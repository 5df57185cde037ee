#include "kernels/tile/cuda/addressing.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"

namespace kernelwire::tile {
namespace {

using Rule = Index::Rule;

int PositionOf(const Numbers& numbers, int number) {
  const auto found = std::ranges::find(numbers, number);
  return found == numbers.end() ? kNone : static_cast<int>(found - numbers.begin());
}

// The indices that `is_root` picks, with all that they depend on.
template <typename Predicate>
std::vector<bool> Closure(const Access& access, Predicate is_root) {
  std::vector<bool> wanted(access.indices.size());
  for (int number = 0; number < wanted.size(); ++number) {
    if (is_root(number)) wanted[number] = true;
    for (const int operand : {access.indices[number].left, access.indices[number].right}) {
      if (operand != kNone && wanted[number]) wanted[operand] = true;
    }
  }
  return wanted;
}

}  // namespace

std::string Addressing::Number(Quantity quantity) {
  const Quantities& quantities = kernel_.quantities;
  if (quantities.IsConstant(quantity)) return absl::StrCat(quantities.value(quantity), "LL");
  const auto position = std::ranges::find(arguments_, quantity) - arguments_.begin();
  if (position == arguments_.size()) arguments_.push_back(quantity);
  return absl::StrCat("arguments.numbers[", position, "]");
}

std::string Addressing::Locate(int tensor) {
  const Access& access = kernel_.tensors[tensor].access;
  // Terms that vary along the same axes stand together, so that a thread's elements share sums.
  std::map<unsigned, std::vector<std::string>> groups = {{0, {"0"}}};
  for (int number = 0; number < access.indices.size(); ++number) {
    const Index& index = access.indices[number];
    if (index.coefficient == kNone) continue;
    groups[index.varies].push_back(
        absl::Substitute("i$0 * Index($1)", number, Number(index.coefficient)));
  }
  // Elsewhere a thread's elements lie a constant apart, which the compiler should see.
  const bool divides = std::ranges::any_of(access.indices, [](const Index& index) {
    return index.rule == Rule::kQuotient && index.needed && index.varies != 0;
  });
  const std::string offset =
      absl::StrJoin(groups, " + ", [&](std::string* text, const auto& group) {
        absl::StrAppend(text, divides ? "Sealed<Index>(" : "(", absl::StrJoin(group.second, " + "),
                        ")");
      });
  const auto wanted = Closure(access, [&](int number) { return access.indices[number].needed; });
  return absl::Substitute("KW_DEVICE Place Locate$0$1  return {Offset($2), inside};\n}\n\n", tensor,
                          Indices(access, wanted, Mode::kLocate), offset);
}

std::string Addressing::Offsets(int value) {
  const Instruction& each = kernel_.instructions[value];
  const Access& access = kernel_.tensors[each.source].access;
  const auto wanted = Closure(access, [&](int number) { return number == each.numbers[0]; });
  return absl::Substitute("KW_DEVICE Signed Offsets$0$1  return i$2;\n}\n\n", value,
                          Indices(access, wanted, Mode::kOffsets), each.numbers[0]);
}

std::string Addressing::Interior(int tensor) {
  const Access& access = kernel_.tensors[tensor].access;
  const auto wanted = Closure(access, [&](int number) { return access.indices[number].masked; });
  return absl::Substitute("KW_DEVICE bool Interior$0$1  return inside;\n}\n\n", tensor,
                          Indices(access, wanted, Mode::kInterior));
}

std::string Addressing::Indices(const Access& access, const std::vector<bool>& wanted, Mode mode) {
  std::string text = "(const Arguments& arguments, const unsigned* program";
  for (size_t i = 0; i < access.middle.size(); ++i) absl::StrAppend(&text, ", Unsigned middle", i);
  for (size_t i = 0; i < access.inner.size() && mode != Mode::kInterior; ++i) {
    absl::StrAppend(&text, ", unsigned inner", i);
  }
  text +=
      mode == Mode::kOffsets ? ") {\n  using Index = Unsigned;\n" : ") {\n  bool inside = true;\n";
  for (int number = static_cast<int>(wanted.size()) - 1; number >= 0; --number) {
    if (!wanted[number]) continue;
    const std::string formula = Formula(access, number, mode);
    absl::SubstituteAndAppend(&text, "  [[maybe_unused]] const Index i$0 = $1;\n", number, formula);
    if (!access.indices[number].masked || mode == Mode::kOffsets) continue;
    // An index that the application computed is checked before it is cut short.
    const bool whole = PositionOf(access.middle, number) != kNone;
    absl::SubstituteAndAppend(&text, "  inside &= $0 < Index($1);\n",
                              whole ? formula : absl::StrCat("i", number),
                              Number(access.indices[number].size));
  }
  return text;
}

// For kInterior, a bound on the index over the tile.
std::string Addressing::Formula(const Access& access, int number, Mode mode) {
  const Index& index = access.indices[number];
  if (index.rule == Rule::kZero) return "0";
  if (index.rule == Rule::kGiven) {
    if (const int axis = PositionOf(access.inner, number); axis != kNone) {
      return mode == Mode::kInterior ? absl::StrCat((1 << access.shape[axis].bits) - 1)
                                     : absl::StrCat("inner", axis);
    }
    const int axis = PositionOf(access.outer, number);
    return axis != kNone ? absl::StrCat("program[", axis, "]")
                         : absl::StrCat("middle", PositionOf(access.middle, number));
  }
  const std::string factor = absl::StrCat("Index(", Number(index.factor), ")");
  if (index.rule == Rule::kSum) {
    return absl::Substitute("i$0 * $1 + i$2 * Index($3)", index.left, factor, index.right,
                            Number(index.right_factor));
  }
  const bool multiplies =
      kernel_.narrow && mode != Mode::kOffsets && !kernel_.quantities.IsConstant(index.factor);
  std::string quotient =
      multiplies ? absl::Substitute("Quotient(i$0, $1)", index.left, Number(index.reciprocal))
                 : absl::Substitute("i$0 / $1", index.left, factor);
  if (index.rule == Rule::kQuotient) return quotient;
  if (mode == Mode::kInterior && index.varies != 0) return factor + " - 1";
  return absl::Substitute("i$0 - $1 * $2", index.left, quotient, factor);
}

}  // namespace kernelwire::tile
