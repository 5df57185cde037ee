// Compiles and launches generated kernels: those of each output in turn, or those of one backward
// pass. prelude.cuh and backward.cuh describe them.
#include "kernels/tensor_product/cuda.h"

#include <algorithm>
#include <limits>

#include "kernels/runtime/cuda/jit.h"
#include "kernels/runtime/thread_pool.h"
#include "kernels/tensor_product/backward_generator.h"
#include "kernels/tensor_product/generator.h"
#include "kernels/tensor_product/lowering.h"
#include "kernels/tensor_product/sort_visits.h"

namespace kernelwire {
namespace tensor_product {
namespace {

// Where few rows have many visits each, as a shared output has, each row is split among teams until
// every multiprocessor has this many warps.
constexpr int kWarpsPerMultiprocessor = 16;
// Fewer visits would not pay for storing their sums.
constexpr int64_t kMinVisitsPerSplit = 32;
// One thread adds up an element's splits.
constexpr int64_t kMaxSplits = 256;
constexpr int64_t kMaxPartialSumBytes = 64 * kMiB;

// Each compile holds some hundreds of MiB.
constexpr int kMaxCompilesAtOnce = 8;

struct Compiled {
  KernelLibrary library;
  const void* evaluate = nullptr;
};

// The kernels of one output. It has none if it is all zeros.
struct OutputKernels {
  // Its sources have lost their text.
  Generated generated;
  int64_t units = 0;
  // One for each source.
  std::vector<Compiled> compiled;
  const void* add_partial_sums = nullptr;
};

absl::StatusOr<std::vector<OutputKernels>> Compile(std::vector<Generated> outputs, Jit& jit) {
  std::vector<Source*> sources;
  for (Generated& output : outputs) {
    for (Source& source : output.sources) sources.push_back(&source);
  }
  std::vector<absl::StatusOr<KernelLibrary>> libraries(sources.size());
  const int count = static_cast<int>(sources.size());
  ThreadPool helpers(std::clamp(std::min(count, UsableCores()), 1, kMaxCompilesAtOnce) - 1);
  helpers.ParallelFor(count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      libraries[i] = jit.Compile(std::exchange(sources[i]->text, {}));
  });

  std::vector<OutputKernels> all;
  auto library = libraries.begin();
  for (Generated& output : outputs) {
    OutputKernels& kernels = all.emplace_back(OutputKernels{.generated = std::move(output)});
    for (const Source& source : kernels.generated.sources) {
      kernels.units += source.units;
      Compiled& compiled = kernels.compiled.emplace_back();
      KW_ASSIGN_OR_RETURN(compiled.library, *library++);
      KW_ASSIGN_OR_RETURN(compiled.evaluate, compiled.library.Kernel("Evaluate"));
      KW_ASSIGN_OR_RETURN(kernels.add_partial_sums, compiled.library.Kernel("AddPartialSums"));
    }
  }
  return all;
}

absl::Status LaunchKernel(const void* kernel, int64_t threads, int splits, Arguments arguments,
                          Stream& stream) {
  const int64_t blocks = CeilDiv(threads, kBlockThreads);
  if (blocks == 0) return absl::OkStatus();
  if (blocks > std::numeric_limits<int32_t>::max()) {
    return ResourceExhausted("the output's ", arguments.rows, " rows are too many for one launch");
  }
  void* parameters[] = {&arguments};
  return CudaStatus(cudaLaunchKernel(kernel, dim3(blocks, splits), kBlockThreads, parameters, 0,
                                     NativeStream(stream)),
                    "launching a generated kernel");
}

// The bytes of an output's unrounded sums.
int64_t SumBytes(const BatchedProblem& problem, int number) {
  const Buffer& output = problem.output(number);
  return output.rows() * output.width * SizeOf(problem.math_dtype);
}

class GeneratedPlan final : public PlanOf<BatchedProblem> {
 public:
  // `outputs` has one entry if the problem is `one_pass`.
  static PlanOr Create(const BatchedProblem& problem, std::vector<Generated> outputs,
                       const CudaContext& context) {
    KW_RETURN_IF_ERROR(PreloadSortVisits());
    auto plan = std::make_unique<GeneratedPlan>();
    plan->full_warps_ = context.properties.multiProcessorCount * kWarpsPerMultiprocessor;
    KW_ASSIGN_OR_RETURN(plan->outputs_, Compile(std::move(outputs), context.jit));
    if (problem.one_pass) {
      KW_ASSIGN_OR_RETURN(plan->finish_,
                          plan->outputs_[0].compiled.back().library.Kernel("Finish"));
    }
    return plan;
  }

  static PlanOr Create(const BatchedProblem& problem, const std::vector<Formula>& formulas,
                       const CudaContext& context) {
    std::vector<Generated> outputs(formulas.size());
    for (int number = 0; number < problem.output_count(); ++number) {
      outputs[number] = Generate(problem, number, formulas[number]);
    }
    return Create(problem, std::move(outputs), context);
  }

  // The partial sums, and then the slots.
  int64_t WorkspaceBytes(const BatchedProblem& problem) const override {
    const double slots = static_cast<double>(problem.points()) * outputs_[0].generated.y_slots;
    return PartialSumBytes(problem) +
           static_cast<int64_t>(std::min<double>(slots, kMaxElements)) * SizeOf(problem.math_dtype);
  }

  std::optional<Preparation> Derives(const BatchedProblem& problem) const override {
    std::optional<Preparation> preparation = problem.VisitsPreparation();
    if (preparation) preparation->workspace_bytes = SortVisitsWorkspaceBytes(problem);
    return preparation;
  }

  Choices Chosen(const BatchedProblem& problem) const override {
    Choices choices;
    for (int number = 0; number < outputs_.size(); ++number) {
      const OutputKernels& kernels = outputs_[number];
      choices.emplace_back(
          problem.one_pass ? "one pass" : absl::StrCat("output ", number),
          absl::StrCat("teams=", kernels.units, " lanes=", kernels.generated.team_size,
                       " splits=", Splits(problem, number)));
    }
    return choices;
  }

  absl::Status Prepare(const BatchedProblem& problem, const Launch& launch) const override {
    for (int number = 0; number < problem.output_count(); ++number) {
      if (problem.IsListed(number)) KW_RETURN_IF_ERROR(SortVisits(problem, number, launch));
    }
    return absl::OkStatus();
  }

  absl::Status Run(const BatchedProblem& problem, const Launch& launch) const override {
    if (problem.one_pass)
      return RunOnePass(static_cast<const TensorProductProblem&>(problem), launch);
    for (int number = 0; number < problem.output_count(); ++number) {
      KW_RETURN_IF_ERROR(
          Evaluate(problem, number, ArgumentsOf(problem, number, launch), launch.stream));
    }
    return absl::OkStatus();
  }

 private:
  int Splits(const BatchedProblem& problem, int number) const {
    const int64_t rows = problem.output(number).rows();
    const int64_t warps = outputs_[number].generated.Warps(rows, outputs_[number].units);
    if (warps == 0 || !problem.IsListed(number)) return 1;
    const int64_t useful =
        std::min({full_warps_ / warps, problem.points() / rows / kMinVisitsPerSplit,
                  kMaxPartialSumBytes / SumBytes(problem, number)});
    return std::clamp<int64_t>(useful, 1, kMaxSplits);
  }

  int64_t PartialSumBytes(const BatchedProblem& problem) const {
    int64_t bytes = 0;
    for (int number = 0; number < outputs_.size(); ++number) {
      const int splits = Splits(problem, number);
      if (splits > 1) bytes = std::max(bytes, splits * SumBytes(problem, number));
    }
    return bytes;
  }

  Arguments ArgumentsOf(const BatchedProblem& problem, int number, const Launch& launch) const {
    const Visits visits = problem.VisitsOf(number, launch);
    Arguments arguments = {.output = launch.output(number),
                           .rows = problem.output(number).rows(),
                           .offsets = visits.offsets,
                           .input_rows = visits.input_rows,
                           .partial_sums = launch.workspace,
                           .splits = Splits(problem, number)};
    for (int input = 0; input < problem.input_count; ++input) {
      arguments.inputs[input] = launch.input(input);
      arguments.row_strides[input] = problem.buffers[input].row_stride;
    }
    return arguments;
  }

  absl::Status Evaluate(const BatchedProblem& problem, int number, const Arguments& arguments,
                        Stream& stream) const {
    const OutputKernels& kernels = outputs_[number];
    const Generated& generated = kernels.generated;
    const Buffer& output = problem.output(number);
    if (arguments.splits == 1) {
      KW_RETURN_IF_ERROR(ZeroUnlessWritten(output, generated.written, arguments.output, stream));
    } else {
      const Buffer sums = {.dtype = problem.math_dtype,
                           .batch_shape = {arguments.splits, output.rows()},
                           .width = output.width};
      KW_RETURN_IF_ERROR(
          ZeroUnlessWritten(sums, generated.written, arguments.partial_sums, stream));
    }
    for (size_t source = 0; source < kernels.compiled.size(); ++source) {
      const int64_t warps = generated.Warps(output.rows(), generated.sources[source].units);
      KW_RETURN_IF_ERROR(LaunchKernel(kernels.compiled[source].evaluate, warps * kWarpSize,
                                      arguments.splits, arguments, stream));
    }
    if (arguments.splits == 1) return absl::OkStatus();
    return LaunchKernel(kernels.add_partial_sums, output.rows() * output.width, 1, arguments,
                        stream);
  }

  absl::Status RunOnePass(const TensorProductProblem& problem, const Launch& launch) const {
    const auto gradient = [&](int operand) {
      const int number = problem.OutputOf(operand);
      const bool is_wanted = number != kAbsent && problem.output(number).width > 0;
      return is_wanted ? launch.output(number) : nullptr;
    };
    Arguments arguments = ArgumentsOf(problem, 0, launch);
    arguments.points = problem.points();
    arguments.y_gradient = gradient(Product::kY);
    arguments.weights_gradient = gradient(Product::kWeights);
    arguments.y_slots = static_cast<std::byte*>(launch.workspace) + PartialSumBytes(problem);
    KW_RETURN_IF_ERROR(Evaluate(problem, 0, arguments, launch.stream));
    const bool zeroes_padding = problem.padded && arguments.weights_gradient != nullptr;
    if (arguments.y_gradient == nullptr && !zeroes_padding) return absl::OkStatus();
    return LaunchKernel(finish_, arguments.points * kFinishLanes, 1, arguments, launch.stream);
  }

  int64_t full_warps_ = 0;
  std::vector<OutputKernels> outputs_;
  const void* finish_ = nullptr;
};

}  // namespace
}  // namespace tensor_product

PlanOr PlanSegmentedPolynomialOnCuda(const SegmentedPolynomialProblem& problem,
                                     const CudaContext& context) {
  return tensor_product::GeneratedPlan::Create(problem, tensor_product::Lower(problem), context);
}

PlanOr PlanTensorProductOnCuda(const TensorProductProblem& problem, const CudaContext& context) {
  if (problem.one_pass) {
    KW_ASSIGN_OR_RETURN(const auto strands, StrandsOf(problem.product));
    return tensor_product::GeneratedPlan::Create(
        problem, std::vector{tensor_product::GenerateBackward(problem, strands)}, context);
  }
  KW_ASSIGN_OR_RETURN(const auto formulas, tensor_product::Lower(problem));
  return tensor_product::GeneratedPlan::Create(problem, formulas, context);
}

}  // namespace kernelwire
