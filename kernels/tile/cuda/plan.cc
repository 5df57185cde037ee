// Compiles, tunes and launches a tile kernel. prelude.cuh describes it.
#include "kernels/runtime/status.h"
#include "kernels/tile/cuda.h"
#include "kernels/tile/cuda/tuner.h"

namespace kernelwire {
namespace {

using tile::Variant;

struct TilePlan final : PlanOf<TileProblem> {
  // The plan's key vouches for the first variant. The tuned one has other block sizes, and so
  // guards of its own, which a call may fail.
  std::pair<const Variant*, std::vector<int64_t>> Choose(const TileProblem& problem) const {
    const std::vector<int64_t> inputs = problem.call.Inputs();
    if (tuning.best.has_value()) {
      if (auto values = tuning.best->kernel.quantities.Evaluate(inputs)) {
        return {&*tuning.best, *std::move(values)};
      }
    }
    return {&first, first.kernel.quantities.Evaluate(inputs).value()};
  }

  Choices Chosen(const TileProblem& problem) const override {
    const Variant& variant = *Choose(problem).first;
    Choices choices = problem.BlockSizes(variant.settings.symbols);
    choices.emplace_back("warps", absl::StrCat(variant.generated.warps));
    choices.emplace_back("stages", absl::StrCat(variant.generated.stages));
    if (variant.generated.uses_wgmma) choices.emplace_back("products", "wgmma");
    if (problem.tune) choices.emplace_back("tuning", tuning.how);
    return choices;
  }

  absl::Status Run(const TileProblem& problem, const Launch& launch) const override {
    const auto [variant, values] = Choose(problem);
    KW_RETURN_IF_ERROR(problem.StartOutputs(variant->kernel, launch));
    return variant->Launch(values, problem.Addresses(launch), NativeStream(launch.stream));
  }

  Variant first;
  tile::Tuning tuning;
};

}  // namespace

PlanOr PlanTileOnCuda(const TileProblem& problem, const CudaContext& context) {
  auto plan = std::make_unique<TilePlan>();
  KW_ASSIGN_OR_RETURN(
      plan->first,
      Variant::Make(problem, {problem.call.symbols, problem.warps, problem.stages}, context));
  if (problem.tune) {
    KW_ASSIGN_OR_RETURN(plan->tuning, tile::Tune(problem, plan->first, context));
  }
  return plan;
}

}  // namespace kernelwire
