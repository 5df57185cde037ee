#include "kernels/tile/cuda/generator.h"

#include <algorithm>
#include <bit>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "kernels/glue/cuda/sources.h"
#include "kernels/glue/dtypes.h"
#include "kernels/runtime/status.h"
#include "kernels/tile/cuda/addressing.h"
#include "kernels/tile/cuda/distribution.h"
#include "kernels/tile/cuda/prelude_source.h"

namespace kernelwire::tile {
namespace {

using Kind = Instruction::Kind;

// Enough to hide the latency of L2 behind two iterations.
constexpr int kDefaultStages = 3;
// A thread has 255 registers, so more of one tile would only spill.
constexpr int kMaxRegisterBits = 8;
// The compiler's time grows faster than the code. These bound a thread's operations on elements,
// and the long functions among them that are inlined.
constexpr int64_t kMaxOperations = 32 * 1024;
constexpr int64_t kMaxInlined = 128;

// Whether it takes dozens of instructions.
bool IsLong(Opcode opcode, DType dtype) {
  return opcode >= (dtype == DType::kFloat64 ? Opcode::kSqrt : Opcode::kExpm1) ||
         (opcode >= Opcode::kRemainder && opcode <= Opcode::kPower);
}

// A thread takes 16 elements of the largest tile, or up to 128 accumulators of a dot.
int ChooseThreadBits(const Kernel& kernel) {
  const int bits = kernel.tile_bits;
  int chosen = std::max(std::min(bits - 4, 8), bits - 6);
  for (const Instruction& each : kernel.instructions) {
    if (each.kind != Kind::kDot || !UsesTensorCores(kernel, each)) continue;
    chosen = std::clamp(bits - 3, kLaneBits, std::max(bits - 7, 7));
  }
  const int for_registers = std::bit_width<uint64_t>(kernel.live_bytes / (2 * kKiB));
  return std::clamp(std::max(chosen, for_registers), kLaneBits, 10);
}

// The name in scalar.h.
std::string TypeName(DType dtype) {
  std::string name(Name(dtype));
  name[0] = absl::ascii_toupper(name[0]);
  return name;
}

std::string BitsType(const BitMap& map) {
  return absl::StrCat("Bits<", absl::StrJoin(map, ", "), ">");
}

// From a register's number to that of the same element in a tile whose positions `map` gives.
BitMap RegisterMap(const Distribution& from, const BitMap& map, const Distribution& to) {
  const BitMap targets = to.Registers();
  BitMap result = from.Registers();
  for (int& bit : result) {
    bit = map[bit] == kNone ? kNone : std::ranges::find(targets, map[bit]) - targets.begin();
  }
  return result;
}

class Printer {
 public:
  Printer(const Kernel& kernel, int thread_bits, int stages, bool hopper)
      : kernel_(kernel),
        code_(kernel.instructions),
        thread_bits_(thread_bits),
        stages_(stages),
        distributions_(kernel, thread_bits, hopper),
        addressing_(kernel),
        loop_of_(code_.size(), kNone) {}

  Generated Run(const std::string& entry) {
    for (int tensor = 0; tensor < kernel_.tensors.size(); ++tensor) {
      if (!kernel_.tensors[tensor].loaded && kernel_.tensors[tensor].stores == 0) continue;
      absl::StrAppend(&functions_, addressing_.Locate(tensor), addressing_.Interior(tensor));
    }
    FindProgram();
    for (int value = 0; value < code_.size(); ++value) Print(value);
    const int threads = 1 << thread_bits_;
    const std::string definitions = absl::Substitute(
        "\nusing namespace kernelwire::glue::scalar;\n\n"
        "constexpr int kThreads = $0;\n[[maybe_unused]] constexpr int kExchangeBytes = $1;\n"
        "[[maybe_unused]] constexpr bool kUsesWgmma = $6;\nusing Index = $2;\nusing Offset = "
        "$3;\n\n"
        "struct Arguments {\n  void* tensors[$4];\n  Signed numbers[$5];\n};\n\n",
        threads, kExchangeBytes, kernel_.narrow ? "Uint32" : "Uint64",
        kernel_.narrow ? "Int32" : "Int64", kernel_.tensors.size(),
        addressing_.arguments().size() + 1, distributions_.uses_wgmma);
    const std::string opening = absl::Substitute(
        "\nextern \"C\" __global__ void __launch_bounds__(kThreads)\n"
        "$0(const __grid_constant__ Arguments arguments) {\n"
        "  extern __shared__ __align__(1024) char stages[];\n"
        "  [[maybe_unused]] char* const shared = stages + $1;\n",
        entry, staged_bytes_);
    return {.source = absl::StrCat(glue::kScalarSource, definitions, kPreludeSource,
                                   distributions_.uses_wgmma ? kGroupProductsSource : "", "\n",
                                   functions_, layouts_, opening, body_, "}\n"),
            .numbers = addressing_.arguments(),
            .warps = threads >> kLaneBits,
            .stages = std::ranges::count(loop_of_, kNone) < loop_of_.size() ? stages_ : 1,
            .shared_bytes = staged_bytes_ + exchanged_bytes_,
            .uses_wgmma = distributions_.uses_wgmma};
  }

 private:
  template <typename... Parts>
  void Line(absl::string_view format, const Parts&... parts) {
    absl::StrAppend(&body_, std::string(2 * depth_, ' '), absl::Substitute(format, parts...), "\n");
  }
  template <typename... Parts>
  void Open(absl::string_view format, const Parts&... parts) {
    Line(absl::StrCat(format, " {"), parts...);
    ++depth_;
  }
  void Close(absl::string_view ending = "") {
    --depth_;
    Line("}$0", ending);
  }

  const Distribution& Of(int value) const { return distributions_.of[value]; }
  const Access& AccessOf(int value) const { return kernel_.tensors[code_[value].source].access; }
  static std::string NameOf(int value) { return absl::StrCat("v", value); }
  std::string Number(Quantity quantity) { return addressing_.Number(quantity); }
  int HeldBytes(int value) const { return SizeOf(glue::RegisterOf(code_[value].dtype)); }

  // The name of its Layout.
  std::string LayoutOf(const Distribution& distribution) {
    const auto number = std::ranges::find(known_, distribution) - known_.begin();
    if (number == known_.size()) {
      known_.push_back(distribution);
      unsigned copies = 0;
      for (int bit = 0; bit < thread_bits_; ++bit)
        copies |= (distribution.threads[bit] == kNone) << bit;
      absl::SubstituteAndAppend(&layouts_, "using L$0 = Layout<$1, $2, $3>;\n", number,
                                BitsType(distribution.Registers()), BitsType(distribution.threads),
                                copies);
    }
    return absl::StrCat("L", number);
  }

  // Register r's index along an axis.
  std::string Coordinate(const Distribution& distribution, const Shape& shape, int axis) {
    return absl::Substitute("$0::At(r, $1, $2)", LayoutOf(distribution), ShiftOf(shape, axis),
                            shape[axis].bits);
  }
  // Whether register r is no padding along an axis.
  std::string Counts(const Distribution& distribution, const Shape& shape, int axis) {
    if (!shape[axis].padded) return "true";
    return absl::Substitute("$0 < unsigned($1)", Coordinate(distribution, shape, axis),
                            Number(shape[axis].size));
  }

  // Declares registers for `value` in any distribution, and returns their name.
  std::string Declare(int value, const Distribution& distribution, bool temporary) {
    std::string name = temporary ? absl::StrCat("t", temporaries_++) : NameOf(value);
    Line("[[maybe_unused]] $0 $1[$2];", TypeName(glue::RegisterOf(code_[value].dtype)), name,
         distribution.RegisterCount());
    return name;
  }
  void Fill(const std::string& name, const Distribution& distribution, absl::string_view formula) {
    Line("#pragma unroll");
    Line("for (int r = 0; r < $0; ++r) $1[r] = $2;", distribution.RegisterCount(), name, formula);
  }
  void Define(int value, absl::string_view formula) {
    Fill(Declare(value, Of(value), false), Of(value), formula);
  }

  void UseShared(int64_t bytes) { exchanged_bytes_ = std::max(exchanged_bytes_, bytes); }

  void Exchange(int value, const std::string& target, const Distribution& to,
                const std::string& source, const Distribution& from) {
    const int64_t bytes = std::min(int64_t{HeldBytes(value)} << to.bits, kExchangeBytes);
    UseShared(bytes + bytes / 32 + bytes / 1024);
    const std::string from_layout = LayoutOf(from);
    Line("Exchange<$0, $1, $2>($3, $4, shared);", from_layout, LayoutOf(to), 1 << to.bits, target,
         source);
  }

  // The name of registers that hold `value` as wanted.
  std::string Use(int value, const Distribution& wanted) {
    if (Of(value) == wanted) return NameOf(value);
    std::string name = Declare(value, wanted, true);
    Exchange(value, name, wanted, NameOf(value), Of(value));
    return name;
  }

  // Defines `value`, where `compute(name)` gives it in the distribution `natural`.
  template <typename Compute>
  void Produce(int value, const Distribution& natural, Compute compute) {
    const std::string name = Declare(value, natural, natural != Of(value));
    compute(name);
    if (natural == Of(value)) return;
    Exchange(value, Declare(value, Of(value), false), Of(value), name, natural);
  }

  // What is about to be narrowed to 16 bits need not be rounded first.
  int Unrounded(int value) const {
    const Instruction& each = code_[value];
    const bool rounds = each.kind == Kind::kMap && each.opcode == Opcode::kConvert &&
                        IsFloat(each.dtype) && SizeOf(each.dtype) == 2 &&
                        glue::RegisterOf(code_[each.arguments[0]].dtype) == DType::kFloat32;
    return rounds ? each.arguments[0] : value;
  }

  void FindProgram() {
    Line("[[maybe_unused]] unsigned program[$0], rest = blockIdx.x;", kernel_.grid.size() + 1);
    for (int axis = static_cast<int>(kernel_.grid.size()) - 1; axis > 0; --axis) {
      // With a size of 0 there is no launch.
      if (kernel_.quantities.IsConstant(kernel_.grid[axis], 0)) continue;
      Line("program[$0] = rest % unsigned($1);", axis, Number(kernel_.grid[axis]));
      Line("rest /= unsigned($0);", Number(kernel_.grid[axis]));
    }
    Line("program[0] = rest;");
  }

  void Print(int value) {
    const Instruction& each = code_[value];
    switch (each.kind) {
      case Kind::kConstant:
        return Define(value, Literal(each));
      case Kind::kSize:
        return Define(value, Number(each.source));
      case Kind::kLoad:
        return distributions_.staged[value] ? StagedLoad(value) : Load(value);
      case Kind::kStore:
        return Store(value);
      case Kind::kOffsets:
        return Offsets(value);
      case Kind::kView:
        return View(value);
      case Kind::kReduce:
        return Reduce(value);
      case Kind::kDot:
        return Dot(value);
      case Kind::kLoop:
        return BeginLoop(value);
      case Kind::kCarry:
        return;
      case Kind::kEnd:
        return EndLoop(value);
      default:
        return Map(value);
    }
  }

  static std::string Literal(const Instruction& constant) {
    const DType held = glue::RegisterOf(constant.dtype);
    const absl::string_view cast = held == DType::kFloat32   ? "FromBits"
                                   : held == DType::kFloat64 ? "__longlong_as_double"
                                                             : "Signed";
    return absl::StrCat(cast, "(0x", absl::Hex(constant.bits), "ULL)");
  }

  void Map(int value) {
    const Instruction& each = code_[value];
    std::vector<std::string> operands;
    for (const int argument : each.arguments) operands.push_back(Use(argument, Of(value)) + "[r]");
    const std::string list = absl::StrJoin(operands, ", ");
    if (each.opcode == Opcode::kConvert) {
      return Define(value, absl::Substitute("Widen(Narrow<$0>($1))", TypeName(each.dtype), list));
    }
    const bool outlined =
        IsLong(each.opcode, each.dtype) && (long_calls_ += Of(value).RegisterCount()) > kMaxInlined;
    Define(value, absl::Substitute(outlined ? "Outlined<$0<$2>>($1)" : "$0($1)", Name(each.opcode),
                                   list, TypeName(glue::RegisterOf(each.dtype))));
  }

  void View(int value) {
    if (distributions_.staged[value]) return;
    const int source = code_[value].arguments[0];
    const BitMap map = PositionMap(kernel_, code_[value]);
    const Distribution wanted = Of(value).Through(map, Of(source).bits);
    Define(value, absl::Substitute("$0[$1::Of(r)]", Use(source, wanted),
                                   BitsType(RegisterMap(Of(value), map, wanted))));
  }

  void Reduce(int value) {
    const Instruction& each = code_[value];
    const int source = each.arguments[0];
    const BitMap map = PositionMap(kernel_, each);
    const Distribution natural = Of(source).Through(map, Of(value).bits);
    unsigned lanes = 0;
    BitMap warps;
    for (int bit = 0; bit < thread_bits_; ++bit) {
      if (Of(source).threads[bit] == kNone || natural.threads[bit] != kNone) continue;
      if (bit < kLaneBits) lanes |= 1U << bit;
      if (bit >= kLaneBits) warps.push_back(bit);
    }
    const int64_t bytes = int64_t{HeldBytes(value)} * natural.RegisterCount() << thread_bits_;
    if (!warps.empty()) UseShared(std::min(bytes, kExchangeBytes));
    Produce(value, natural, [&](const std::string& name) {
      Line("Reduce<$0, $1, $2, $3>($4, v$5, shared, [&](int r) { return $6; });", Name(each.opcode),
           BitsType(RegisterMap(Of(source), map, natural)), lanes, BitsType(warps), name, source,
           Counts(Of(source), code_[source].shape, each.numbers[0]));
    });
  }

  // The leading arguments of an access's functions. A load that runs ahead has its own counter.
  std::string Indices(int value) const {
    std::string text = "arguments, program";
    for (size_t i = 0; i < AccessOf(value).middle.size(); ++i) {
      const int index = code_[value].arguments[i];
      absl::StrAppend(&text, ", ", index == loop_of_[value] ? "ahead" : NameOf(index) + "[0]");
    }
    return text;
  }

  // The last three arguments of Load, Store and Fetch.
  std::string Places(int value, const Distribution& distribution) {
    const Shape& shape = code_[value].shape;
    std::string inner;
    for (int axis = 0; axis < shape.size(); ++axis) {
      absl::StrAppend(&inner, ", ", Coordinate(distribution, shape, axis));
    }
    return absl::Substitute(
        "arguments.tensors[$0], Interior$0($1), [&](int r) { return Locate$0($1$2); }",
        code_[value].source, Indices(value), inner);
  }

  // The value's own, unless a warp would then touch memory in scattered or short pieces.
  Distribution ForAccess(int value) const {
    const Access& access = AccessOf(value);
    const Distribution best = Coalesced(access, thread_bits_);
    if (access.fast_axis == kNone || access.shape[access.fast_axis].bits < 4) return Of(value);
    const int first_lane = Of(value).threads[0];
    const int along = first_lane - ShiftOf(access.shape, access.fast_axis);
    const bool adjacent = first_lane == kNone ||
                          (along >= 0 && along < 5 && along < access.shape[access.fast_axis].bits);
    const bool wide = code_[value].kind == Kind::kLoad ||
                      VectorOf(access, Of(value)).first >= VectorOf(access, best).first;
    return adjacent && wide ? Of(value) : best;
  }

  void Load(int value) {
    const Distribution distribution = ForAccess(value);
    const std::pair<int, int> vector = VectorOf(AccessOf(value), distribution);
    Produce(value, distribution, [&](const std::string& name) {
      Line("Load<$0, $1, $2>($3, v$4[0], $5);", TypeName(code_[value].dtype), vector.first,
           vector.second, name, code_[value].arguments.back(), Places(value, distribution));
    });
  }

  void Store(int value) {
    const Instruction& each = code_[value];
    const Distribution distribution = ForAccess(value);
    const auto [width, step] = VectorOf(AccessOf(value), distribution);
    const std::string tile = Use(Unrounded(each.arguments.back()), distribution);
    // Other threads of the program may load or store the same elements, earlier or later.
    const Kernel::Tensor& tensor = kernel_.tensors[each.source];
    const bool shares = tensor.loaded || tensor.stores > 1;
    if (shares) Line("__syncthreads();");
    Open("if ($0::Writes())", LayoutOf(distribution));
    Line("Store<$0, $1, $2>($3, $4);", TypeName(each.dtype), width, step, tile,
         Places(value, distribution));
    Close();
    if (shares) Line("__syncthreads();");
  }

  void Offsets(int value) {
    const Access& access = AccessOf(value);
    functions_ += addressing_.Offsets(value);
    std::string inner;
    int own = 0;
    for (int axis = 0; axis < access.shape.size(); ++axis) {
      const bool varies = (access.indices[code_[value].numbers[0]].varies >> axis & 1) != 0;
      absl::StrAppend(&inner, ", ",
                      varies ? Coordinate(Of(value), code_[value].shape, own++) : "0");
    }
    Define(value, absl::Substitute("Offsets$0($1$2)", value, Indices(value), inner));
  }

  Distribution ForStage(int load) const {
    return Coalesced(AccessOf(load), thread_bits_, /*square=*/AccessOf(load).width == 1);
  }

  void DeclareStage(int load, int slots) {
    const Shape& shape = code_[load].shape;
    const int columns = ColumnAxis(AccessOf(load));
    const auto [width, step] = VectorOf(AccessOf(load), ForStage(load));
    Line("Stage<$0, $1, $2, $3, $4, $5> v$6{stages + $7};", LayoutOf(ForStage(load)), width, step,
         shape[1 - columns].bits, shape[columns].bits, columns == 0, load, staged_bytes_);
    staged_bytes_ += int64_t{slots} * SizeOf(code_[load].dtype) << BitsOf(shape);
  }

  void StagedLoad(int load) {
    if (loop_of_[load] != kNone) return;
    DeclareStage(load, 1);
    Line("__syncthreads();");
    Line("v$0.Fetch(0, $1);", load, Places(load, ForStage(load)));
    Line("v$0.Put(0);", load);
    Line("CommitCopies();");
    Line("AwaitCopies<0>();");
  }

  // The load that a staged operand comes from, and whether its stage's rows are the dot's m or n.
  std::pair<int, bool> StageOf(int dot, int side) const {
    int value = code_[dot].arguments[side];
    int outer = side;
    for (; code_[value].kind == Kind::kView; outer = 1 - outer) value = code_[value].arguments[0];
    return {value, outer != ColumnAxis(AccessOf(value))};
  }
  const char* SlotOf(int load) const { return loop_of_[load] == kNone ? "0" : "slot"; }

  // The argument of MultiplyBlocks for one side of a dot.
  std::string Fragments(int dot, int side) {
    const int value = code_[dot].arguments[side];
    const Instruction& operand = code_[value];
    const Distribution wanted = distributions_.OfOperand(kernel_, dot, side);
    if (distributions_.staged[value]) {
      const auto [load, rows_are_outer] = StageOf(dot, side);
      return absl::Substitute("v$0.Fragments<$1, $2>($3, $4::At(0, $5, $6) & ~7U)", load, side,
                              rows_are_outer, SlotOf(load), LayoutOf(wanted),
                              ShiftOf(operand.shape, side), operand.shape[side].bits);
    }
    std::string name = Use(Unrounded(value), wanted);
    if (operand.shape[1 - side].padded) {
      const std::string formula =
          absl::Substitute("$0 ? $1[r] : 0", Counts(wanted, operand.shape, 1 - side), name);
      Fill(name = Declare(value, wanted, true), wanted, formula);
    }
    const int inner_registers = 1 << (operand.shape[1 - side].bits - 2);
    return absl::Substitute("Fragments<$0, $1, $2, $3>($4)", TypeName(operand.dtype), side,
                            side == 0 ? inner_registers : 1,
                            side == 0 ? 1 : wanted.RegisterCount() / inner_registers, name);
  }

  // While the tensor cores work, the threads start the loop's next copies.
  void GroupDot(int dot) {
    const Shape& shape = code_[dot].shape;
    std::string operands[2];
    int sizes[2];
    for (int side = 0; side < 2; ++side) {
      const auto [load, rows_are_outer] = StageOf(dot, side);
      const int shift = ShiftOf(shape, side);
      operands[side] = absl::Substitute(
          "GroupOperand<decltype(v$0), $1>(v$0, $2, $3::At(0, $4, $5) & ~63U)", load,
          rows_are_outer, SlotOf(load), LayoutOf(Of(dot)), shift, shape[side].bits);
      const auto splits =
          std::count_if(Of(dot).threads.begin() + kGroupThreadBits, Of(dot).threads.end(),
                        [&](int bit) { return bit >= shift && bit < shift + shape[side].bits; });
      sizes[side] = 1 << (shape[side].bits - splits);
    }
    const Instruction& a = code_[code_[dot].arguments[0]];
    Line("StartGroupProduct<$0, $1, $2, $3>(v$4, $5, $6);", TypeName(a.dtype), sizes[0], sizes[1],
         1 << a.shape[1].bits, dot, operands[0], operands[1]);
    FetchAhead();
    Line("FinishGroupProduct(v$0);", dot);
  }

  void Dot(int value) {
    const Instruction& each = code_[value];
    const int a = each.arguments[0];
    const int b = each.arguments[1];
    const Extent& depth = code_[a].shape[1];
    Define(value, each.arguments.size() == 3 ? Use(each.arguments[2], Of(value)) + "[r]" : "0");
    if (distributions_.uses_wgmma) return GroupDot(value);
    if (!UsesTensorCores(kernel_, each)) {
      UseShared((int64_t{HeldBytes(value)} << Of(a).bits) + (HeldBytes(value) << Of(b).bits));
      const std::string layouts[] = {LayoutOf(Of(value)), LayoutOf(Of(a)), LayoutOf(Of(b))};
      Line("AddProduct<$0, $1, $2, $3>(v$4, v$5, v$6, shared, $7);", absl::StrJoin(layouts, ", "),
           each.shape[0].bits, each.shape[1].bits, depth.bits, value, a, b, Number(depth.size));
      return;
    }
    const std::string fragments[] = {Fragments(value, 0), Fragments(value, 1)};
    // A thread has 8 elements of each block of an operand.
    const int steps = 1 << (depth.bits - 4);
    const auto blocks = [&](int side) {
      return distributions_.OfOperand(kernel_, value, side).RegisterCount() / 8 / steps;
    };
    Line("MultiplyBlocks<$0, $1, $2, $3>(v$4, $5, $6);", TypeName(code_[a].dtype), blocks(0),
         blocks(1), steps, value, fragments[0], fragments[1]);
  }

  // The staged loads that can run ahead of a loop: it has no loop inside, and their indices are its
  // counter or come before it.
  std::vector<int> Pipelined(int loop) const {
    std::vector<int> loads;
    for (int value = loop + 1; stages_ > 1 && code_[value].kind != Kind::kEnd; ++value) {
      const Instruction& each = code_[value];
      if (each.kind == Kind::kLoop) return {};
      if (each.kind != Kind::kLoad || !distributions_.staged[value]) continue;
      const auto early = [&](int index) { return index <= loop; };
      if (std::all_of(each.arguments.begin(), each.arguments.end() - 1, early))
        loads.push_back(value);
    }
    return loads;
  }

  // With a pipeline, an iteration reads `slot` while the one before it, `spare`, is filled again.
  void BeginLoop(int loop) {
    for (int value = loop + 1; code_[value].kind == Kind::kCarry; ++value) {
      Define(value, Use(code_[value].arguments[0], Of(value)) + "[r]");
    }
    const std::string count = Number(code_[loop].source);
    const std::vector<int> loads = Pipelined(loop);
    for (const int load : loads) {
      loop_of_[load] = loop;
      DeclareStage(load, stages_);
    }
    if (!loads.empty()) {
      Open("const auto fetch$0 = [&](Signed ahead, int slot)", loop);
      for (const int load : loads) Line("v$0.Fetch(slot, $1);", load, Places(load, ForStage(load)));
      Close(";");
      Line("__syncthreads();");
      Line("#pragma unroll 1");
      Open("for (int ahead = 0; ahead < $0; ++ahead)", stages_ - 1);
      Open("if (ahead < $0)", count);
      Line("fetch$0(ahead, ahead);", loop);
      for (const int load : loads) Line("v$0.Put(ahead);", load);
      Close();
      Line("CommitCopies();");
      Close();
    }
    // The verifier's limit on work keeps the count far below 2^31.
    Line("#pragma unroll 1");
    Open("for (int i$0 = 0$1; i$0 < $2; ++i$0)", loop,
         loads.empty() ? "" : absl::StrCat(", slot = 0, spare = ", stages_ - 1), count);
    Define(loop, absl::StrCat("i", loop));
    if (loads.empty()) return;
    Line("AwaitCopies<$0>();", stages_ - 2);
    Line("const bool fetches = i$0 + $1 < $2;", loop, stages_ - 1, count);
    unfetched_loop_ = loop;
    if (!distributions_.uses_wgmma) FetchAhead();
  }

  // Whether elements that pass through registers have a whole iteration to arrive there.
  bool PutsLate() const { return stages_ > 2; }

  // Once in each iteration of a pipelined loop.
  void FetchAhead() {
    if (unfetched_loop_ == kNone) return;
    if (PutsLate()) {
      Open("if (i$0 > 0 && i$0 + $1 < $2)", unfetched_loop_, stages_ - 2,
           Number(code_[unfetched_loop_].source));
      for (const int load : Pipelined(unfetched_loop_))
        Line("v$0.Put(spare == 0 ? $1 : spare - 1);", load, stages_ - 1);
      Close();
    }
    Line("if (fetches) fetch$0(i$0 + $1, spare);", std::exchange(unfetched_loop_, kNone),
         stages_ - 1);
    Line("CommitCopies();");
  }

  void EndLoop(int end) {
    const int loop = code_[end].source;
    FetchAhead();
    for (int i = 0; i < code_[end].arguments.size(); ++i) {
      const int carry = loop + 1 + i;
      Fill(NameOf(carry), Of(carry), Use(code_[end].arguments[i], Of(carry)) + "[r]");
    }
    const std::vector<int> loads = Pipelined(loop);
    for (const int load : loads) {
      if (!PutsLate()) Line("if (fetches) v$0.Put(spare);", load);
    }
    if (!loads.empty()) Line("spare = slot, slot = slot == $0 ? 0 : slot + 1;", stages_ - 1);
    Close();
  }

  const Kernel& kernel_;
  const std::vector<Instruction>& code_;
  const int thread_bits_;
  const int stages_;
  const Distributions distributions_;
  Addressing addressing_;
  // For each load, the loop that it runs ahead of.
  std::vector<int> loop_of_;
  std::vector<Distribution> known_;
  std::string functions_;
  std::string layouts_;
  std::string body_;
  int unfetched_loop_ = kNone;
  int depth_ = 1;
  int temporaries_ = 0;
  int64_t long_calls_ = 0;
  int64_t staged_bytes_ = 0;
  int64_t exchanged_bytes_ = 0;
};

}  // namespace

absl::StatusOr<Generated> Generate(const Kernel& kernel, const Target& target) {
  const int thread_bits = target.warps == 0 ? ChooseThreadBits(kernel)
                                            : kLaneBits + std::countr_zero<unsigned>(target.warps);
  if (kernel.tile_bits - thread_bits > kMaxRegisterBits) {
    return ResourceExhausted("with ", target.warps, " warps a thread has ",
                             1 << (kernel.tile_bits - thread_bits),
                             " elements of a tile, but the limit is ", 1 << kMaxRegisterBits);
  }
  int64_t operations = 0;
  for (const Instruction& each : kernel.instructions) {
    if (each.kind != Kind::kView) operations += 1 << std::max(BitsOf(each.shape) - thread_bits, 0);
  }
  if (operations > kMaxOperations) {
    return ResourceExhausted("a thread's code has ", operations, " operations, but the limit is ",
                             kMaxOperations, "; use smaller tiles or more warps");
  }
  for (int stages = target.stages == 0 ? kDefaultStages : target.stages;; --stages) {
    Generated generated = Printer(kernel, thread_bits, stages, target.hopper).Run(target.entry);
    if (generated.shared_bytes <= target.shared_bytes) return generated;
    if (target.stages == 0 && stages > 1) continue;
    return ResourceExhausted("with ", stages, " stages the kernel needs ", generated.shared_bytes,
                             " bytes of shared memory, but a block has ", target.shared_bytes);
  }
}

}  // namespace kernelwire::tile
