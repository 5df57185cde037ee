// What one fused kernel computes, as plain values with no sizes, addresses or numbers in them.
//
// The kernel's domain is split into rows and columns, where the columns are the axes that are
// reduced, or all axes if none is. A value either varies along the columns or is one for each row.
// A reduction makes the second kind from the first, and what uses its result needs another sweep
// over the columns: the next *phase*. So a softmax is one expression of three phases.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "kernels/runtime/dtype.h"

// X(name, arguments, register types), for each function of scalar.h that is an opcode.
#define KW_GLUE_FUNCTIONS(X) \
  X(Copy, 1, Any)            \
  X(Select, 3, Any)          \
  X(Add, 2, Any)             \
  X(Subtract, 2, Any)        \
  X(Multiply, 2, Any)        \
  X(Negative, 1, Any)        \
  X(Abs, 1, Any)             \
  X(Sign, 1, Any)            \
  X(Maximum, 2, Any)         \
  X(Minimum, 2, Any)         \
  X(Remainder, 2, Any)       \
  X(FloorDivide, 2, Any)     \
  X(Power, 2, Any)           \
  X(Equal, 2, Any)           \
  X(NotEqual, 2, Any)        \
  X(Less, 2, Any)            \
  X(LessEqual, 2, Any)       \
  X(And, 2, Integer)         \
  X(Or, 2, Integer)          \
  X(Xor, 2, Integer)         \
  X(Divide, 2, Float)        \
  X(Floor, 1, Float)         \
  X(Ceil, 1, Float)          \
  X(Rint, 1, Float)          \
  X(CopySign, 2, Float)      \
  X(Sqrt, 1, Float)          \
  X(Rsqrt, 1, Float)         \
  X(Exp, 1, Float)           \
  X(Expm1, 1, Float)         \
  X(Log, 1, Float)           \
  X(Log1p, 1, Float)         \
  X(Sin, 1, Float)           \
  X(Cos, 1, Float)           \
  X(Tan, 1, Float)           \
  X(Asin, 1, Float)          \
  X(Acos, 1, Float)          \
  X(Atan, 1, Float)          \
  X(Atan2, 2, Float)         \
  X(Hypot, 2, Float)         \
  X(Sinh, 1, Float)          \
  X(Cosh, 1, Float)          \
  X(Tanh, 1, Float)          \
  X(Erf, 1, Float)           \
  X(Erfc, 1, Float)          \
  X(Sigmoid, 1, Float)       \
  X(Softplus, 1, Float)      \
  X(Exp2, 1, Float)          \
  X(Log2, 1, Float)

namespace kernelwire::glue {

enum class Opcode : uint8_t {
  // An element of an access, and its offset from the access's start.
  kLoad,
  kOffset,
  // One of the problem's constants.
  kConstant,
  // Rounds or wraps a value of any dtype to the instruction's.
  kConvert,
  // A row's value in each of its columns.
  kSpread,
  // Over the columns.
  kSum,
  kMax,
  kMin,
#define KW_ENUMERATOR(name, arguments, types) k##name,
  KW_GLUE_FUNCTIONS(KW_ENUMERATOR)
#undef KW_ENUMERATOR
};

// The name in scalar.h of a reduction or a function.
absl::string_view Name(Opcode opcode);

inline bool IsReduction(Opcode opcode) { return opcode >= Opcode::kSum && opcode <= Opcode::kMin; }

// The dtype of the register that holds a real `dtype`: float32, float64, int64 or uint64.
DType RegisterOf(DType dtype);

inline constexpr int kNone = -1;

// Defines one value, which later instructions name by its position. Complex numbers are pairs of
// values, so every dtype here is real.
struct Instruction {
  Opcode opcode = Opcode::kCopy;
  DType dtype = DType::kFloat32;
  std::array<int, 3> arguments = {kNone, kNone, kNone};
  // The number of the access or the constant, or of the reduction among the expression's.
  int source = kNone;
  // What a load takes of a complex element: 0 is real and 1 imaginary.
  int part = 0;
  bool varies = false;
  // The first phase that can know the value.
  int phase = 0;
};

// A strided walk over the domain.
struct Access {
  enum class Kind : uint8_t { kRead, kWrite, kOffsets };

  Kind kind = Kind::kRead;
  DType dtype = DType::kFloat32;
  // Among the launch's inputs or outputs.
  int position = kNone;
  bool varies = false;
  // What a write stores, and its imaginary part. They vary if and only if the access does.
  std::array<int, 2> values = {kNone, kNone};
};

struct Expression {
  // Adds an instruction, with spreads for those arguments that need them, and returns its value.
  // It works out `phase`, and `varies` where there are arguments.
  int Add(Instruction instruction);
  // A value that varies and equals `value`.
  int Spread(int value);

  // The phase in which an access that varies is written.
  int PhaseOf(const Access& write) const;
  // The values that vary and that a phase's sweep needs, and the reductions that it feeds.
  std::vector<int> Sweep(int phase) const;
  // Equal for equal expressions, and only for those.
  std::string Key() const;

  std::vector<Instruction> instructions;
  std::vector<Access> accesses;
  int reductions = 0;
  // The last phase has no reduction, and stores the rows' values.
  int last_phase = 0;
};

}  // namespace kernelwire::glue
