#include "kernels/glue/cuda/generator.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "kernels/glue/cuda/sources.h"
#include "kernels/glue/dtypes.h"

namespace kernelwire::glue {
namespace {

constexpr int kAccessBytes = 16;
// More would take too many registers.
constexpr int kMaxWideColumns = 8;
// A lane holds this many elements of up to so many values. Their code is unrolled, so it is bounded
// too.
constexpr int kHeldElements = 32;
constexpr int kMaxHeldValues = 3;
constexpr size_t kMaxHeldInstructions = 48;

// The name in scalar.h.
std::string TypeName(DType dtype) {
  std::string name(kernelwire::Name(RealOf(dtype)));
  name[0] = absl::ascii_toupper(name[0]);
  return name;
}

class Printer {
 public:
  // With `held_steps`, each value that varies is an array, and is computed in one phase only.
  Printer(const Expression& expression, int held_steps)
      : expression_(expression), held_steps_(held_steps) {}

  std::string Body() {
    Line("const Team<kWidth, $0> team(arguments);", held_steps_ > 0);
    for (int number = 0; number < expression_.accesses.size(); ++number) {
      if (!expression_.accesses[number].varies) Read(number, "team.start", "1");
    }
    for (int phase = 0; phase <= expression_.last_phase; ++phase) Phase(phase);
    Open("if (team.WritesRow())");
    for (int number = 0; number < expression_.accesses.size(); ++number) {
      const Access& access = expression_.accesses[number];
      if (access.kind != Access::Kind::kWrite || access.varies) continue;
      Declare(number, "1");
      Fill(number);
      Write(number, "team.start");
    }
    Close();
    return text_;
  }

 private:
  template <typename... Parts>
  void Line(absl::string_view format, const Parts&... parts) {
    absl::StrAppend(&text_, std::string(2 * depth_, ' '), absl::Substitute(format, parts...), "\n");
  }
  template <typename... Parts>
  void Open(absl::string_view format, const Parts&... parts) {
    Line(absl::StrCat(format, " {"), parts...);
    ++depth_;
  }
  void Close() {
    --depth_;
    Line("}");
  }

  void Phase(int phase) {
    for (int value = 0; value < expression_.instructions.size(); ++value) {
      const Instruction& each = expression_.instructions[value];
      if (!each.varies && each.phase == phase && !IsReduction(each.opcode)) Define(value);
    }
    const std::vector<int> sweep = expression_.Sweep(phase);
    std::vector<int> reductions;
    std::ranges::copy_if(sweep, std::back_inserter(reductions), [&](int value) {
      return IsReduction(expression_.instructions[value].opcode);
    });
    for (const int value : reductions) {
      const Instruction& each = expression_.instructions[value];
      Line("auto v$0 = $1::Start<$2>();", value, Name(each.opcode),
           TypeName(RegisterOf(each.dtype)));
    }
    if (!sweep.empty()) held_steps_ > 0 ? HeldSweep(phase, sweep) : Sweep(phase, sweep);
    for (const int value : reductions) {
      const Instruction& each = expression_.instructions[value];
      Line("v$0 = team.template Finish<$1>(v$0, $2, $3);", value, Name(each.opcode), each.source,
           phase);
    }
    if (!reductions.empty()) Line("if (team.Stops($0)) return;", phase);
  }

  void Sweep(int phase, const std::vector<int>& values) {
    Open("if (team.Sweeps($0))", phase);
    Open("for (Signed position = team.first; position < team.end; position += team.step)");
    Line("const Cursor cursor = team.At(position);");
    for (const int number : Loaded(values)) Read(number, "cursor", "kWidth");
    Step(phase, values);
    Close();
    Close();
  }

  void HeldSweep(int phase, std::vector<int> values) {
    std::erase_if(values, [&](int value) { return !held_.insert(value).second; });
    for (const int value : values) {
      const Instruction& each = expression_.instructions[value];
      if (IsReduction(each.opcode)) continue;
      Line("$0 v$1[$2][kWidth];", TypeName(RegisterOf(each.dtype)), value, held_steps_);
    }
    const auto for_steps = [&](absl::string_view guard, auto body) {
      Line("#pragma unroll");
      Open("for (int step = 0; step < $0; ++step)$1", held_steps_, guard);
      Line("const HeldCursor cursor = team.AtStep(step);");
      body();
      Close();
    };
    const std::set<int> loaded = Loaded(values);
    // The first phase's loads all come first, so that they are in flight together. A later one's
    // are mostly weights that every row shares, and need not take the registers.
    for (const int number : phase == 0 ? loaded : std::set<int>()) {
      const DType dtype = expression_.accesses[number].dtype;
      Line("Pack<$1, $2 * kWidth> packs$0[$3];", number, TypeName(dtype), PartsOf(dtype),
           held_steps_);
      for_steps("", [&] {
        Read(number, "cursor", "kWidth");
        Line("packs$0[step] = a$0;", number);
      });
    }
    // Given a branch in the first phase, the compiler would move the step's loads into it.
    for_steps(phase == 0 ? "" : " if (team.Has(step))", [&] {
      for (const int number : loaded) {
        phase == 0 ? Line("const auto& a$0 = packs$0[step];", number)
                   : Read(number, "cursor", "kWidth");
      }
      Step(phase, values);
    });
  }

  std::set<int> Loaded(const std::vector<int>& values) const {
    std::set<int> accesses;
    for (const int value : values) {
      const Instruction& each = expression_.instructions[value];
      if (each.opcode == Opcode::kLoad) accesses.insert(each.source);
    }
    return accesses;
  }

  void Step(int phase, const std::vector<int>& values) {
    std::vector<int> written;
    for (int number = 0; number < expression_.accesses.size(); ++number) {
      if (expression_.PhaseOf(expression_.accesses[number]) == phase) written.push_back(number);
    }
    for (const int number : written) Declare(number, "kWidth");
    Line("#pragma unroll");
    Open("for (int i = 0; i < kWidth; ++i)");
    for (const int value : values) Define(value);
    for (const int number : written) Fill(number);
    Close();
    for (const int number : written) Write(number, "cursor", StepGuard());
  }

  // Goes before whatever a step that the lane does not have must not do.
  absl::string_view StepGuard() const { return held_steps_ > 0 ? "if (team.Has(step)) " : ""; }
  bool IsHeld(int value) const { return held_steps_ > 0 && expression_.instructions[value].varies; }
  std::string NameOf(int value) const {
    return absl::StrCat("v", value, IsHeld(value) ? "[step][i]" : "");
  }

  void Read(int number, absl::string_view cursor, absl::string_view width) {
    const Access& access = expression_.accesses[number];
    if (access.kind != Access::Kind::kRead) return;
    Line("const auto a$0 = $1.template Read<$2, $3, $4>($0);", number, cursor,
         TypeName(access.dtype), PartsOf(access.dtype), width);
  }
  void Declare(int number, absl::string_view width) {
    const DType dtype = expression_.accesses[number].dtype;
    Line("Pack<$1, $2 * $3> a$0;", number, TypeName(dtype), PartsOf(dtype), width);
  }
  void Fill(int number) {
    const Access& access = expression_.accesses[number];
    for (int part = 0; part < PartsOf(access.dtype); ++part) {
      // What is about to be narrowed need not be rounded to the same dtype first.
      const Instruction& each = expression_.instructions[access.values[part]];
      const bool rounds = each.opcode == Opcode::kConvert && each.dtype == RealOf(access.dtype);
      Line("a$0.Set($1, $2);", number, PlaceInPack(number, part),
           NameOf(rounds ? each.arguments[0] : access.values[part]));
    }
  }
  void Write(int number, absl::string_view cursor, absl::string_view guard = "") {
    Line("$1$2.template Write<$3>($0, a$0);", number, guard, cursor,
         PartsOf(expression_.accesses[number].dtype));
  }

  std::string PlaceInPack(int number, int part) const {
    const Access& access = expression_.accesses[number];
    if (!access.varies) return absl::StrCat(part);
    return IsComplex(access.dtype) ? absl::StrCat("2 * i + ", part) : "i";
  }

  void Define(int value) {
    const Instruction& each = expression_.instructions[value];
    if (IsReduction(each.opcode)) {
      Line("$1v$0 = $2::Combine(v$0, $3);", value, StepGuard(), Name(each.opcode),
           NameOf(each.arguments[0]));
    } else if (IsHeld(value)) {
      Line("$0 = $1;", NameOf(value), Formula(each));
    } else {
      Line("const $0 v$1 = $2;", TypeName(RegisterOf(each.dtype)), value, Formula(each));
    }
  }

  bool IsLoadOf(int value, DType dtype) const {
    const Instruction& each = expression_.instructions[value];
    return each.opcode == Opcode::kLoad && RealOf(expression_.accesses[each.source].dtype) == dtype;
  }

  std::string Formula(const Instruction& each) const {
    std::string arguments;
    for (const int argument : each.arguments) {
      if (argument != kNone)
        absl::StrAppend(&arguments, arguments.empty() ? "" : ", ", NameOf(argument));
    }
    switch (each.opcode) {
      case Opcode::kLoad:
        return absl::Substitute("a$0.Get($1)", each.source, PlaceInPack(each.source, each.part));
      case Opcode::kOffset:
        return absl::Substitute(each.varies ? "cursor.Offset($0, i)" : "team.start.offsets[$0]",
                                each.source);
      case Opcode::kConstant:
        return absl::Substitute("Constant<$0>(arguments.constants[$1])",
                                TypeName(RegisterOf(each.dtype)), each.source);
      case Opcode::kConvert:
        if (IsLoadOf(each.arguments[0], each.dtype)) return arguments;
        return absl::Substitute("Widen(Narrow<$0>($1))", TypeName(each.dtype), arguments);
      case Opcode::kSpread:
        return arguments;
      default:
        return absl::Substitute("$0($1)", Name(each.opcode), arguments);
    }
  }

  const Expression& expression_;
  const int held_steps_;
  // The values that an earlier sweep has computed.
  std::set<int> held_;
  std::string text_;
  int depth_ = 1;
};

}  // namespace

int WideColumns(const Expression& expression) {
  int smallest = kAccessBytes;
  for (const Access& access : expression.accesses) {
    if (access.varies && access.kind != Access::Kind::kOffsets) {
      // A mask should not make its floats' accesses longer than one instruction's.
      smallest = std::min(smallest, access.dtype == DType::kBool ? 4 : SizeOf(access.dtype));
    }
  }
  return std::min(kAccessBytes / smallest, kMaxWideColumns);
}

int HeldSteps(const Expression& expression) {
  if (expression.instructions.size() > kMaxHeldInstructions) return 0;
  std::set<int> earlier;
  std::set<int> held;
  for (int phase = 0; phase <= expression.last_phase; ++phase) {
    const std::vector<int> sweep = expression.Sweep(phase);
    for (const int value : sweep) {
      const Instruction& each = expression.instructions[value];
      if (each.opcode == Opcode::kOffset || SizeOf(RegisterOf(each.dtype)) > 4) return 0;
      if (earlier.contains(value)) continue;
      for (const int argument : each.arguments) {
        if (earlier.contains(argument) && expression.instructions[argument].varies)
          held.insert(argument);
      }
    }
    earlier.insert(sweep.begin(), sweep.end());
  }
  if (held.empty() || held.size() > kMaxHeldValues) return 0;
  return kHeldElements / std::max(WideColumns(expression), 4);
}

std::string Generate(const FusedProblem& problem) {
  const Expression& expression = problem.expression;
  const std::string sizes = absl::Substitute(
      "constexpr int kBlockThreads = $0, kAccesses = $1, kConstants = $2;\n"
      "constexpr int kRowRank = $3, kColumnRank = $4;\n\n",
      kBlockThreads, expression.accesses.size(), problem.constants.size() + 1, problem.rows.rank,
      problem.columns.rank);
  std::string source = absl::StrCat(kScalarSource, sizes, kPreludeSource);
  const auto add = [&](const char* name, int width, int held_steps) {
    absl::SubstituteAndAppend(&source,
                              "\nextern \"C\" __global__ void __launch_bounds__(kBlockThreads)\n"
                              "$0(const __grid_constant__ Arguments arguments) {\n"
                              "  constexpr int kWidth = $1;\n$2}\n",
                              name, width, Printer(expression, held_steps).Body());
  };
  add("WideKernel", WideColumns(expression), 0);
  add("NarrowKernel", 1, 0);
  if (const int steps = HeldSteps(expression)) add("HeldKernel", WideColumns(expression), steps);
  return source;
}

}  // namespace kernelwire::glue
