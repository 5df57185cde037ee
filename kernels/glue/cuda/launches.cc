#include "kernels/glue/cuda/launches.h"

#include <algorithm>
#include <bit>

#include "kernels/glue/cuda/generator.h"
#include "kernels/runtime/arithmetic.h"

namespace kernelwire::glue {
namespace {

// Enough steps of a sweep to pay for a lane's set-up, and few enough that a row stays in L1.
constexpr int64_t kStepsPerLane = 4;
// So that a team reads whole lines of a held row.
constexpr int64_t kLeastHeldTeam = 8;
// Fewer steps would not pay for another launch.
constexpr int64_t kMinStepsPerSplit = 8;
// Each team of the next phase reads all the splits' totals.
constexpr int64_t kMaxSplits = 1024;
// A grid's limit.
constexpr int64_t kMaxBlocks = (int64_t{1} << 31) - 1;

int64_t TeamFor(int64_t steps) {
  return std::bit_ceil<uint64_t>(std::clamp<int64_t>(steps, 1, kBlockThreads));
}

struct Geometry {
  int64_t team = 1;
  // Teams for each row.
  int64_t shares = 1;
};

// The same for both kernels, since the workspace is sized before the addresses are known.
Geometry GeometryOf(const FusedProblem& problem, int64_t card_threads) {
  const int64_t rows = std::max<int64_t>(problem.rows.count, 1);
  const int64_t steps =
      CeilDiv(problem.columns.count, problem.rows_adjacent ? 1 : WideColumns(problem.expression));
  if (problem.expression.reductions == 0) {
    return {kBlockThreads,
            std::clamp<int64_t>(CeilDiv(steps, kBlockThreads * kStepsPerLane), 1, kMaxBlocks)};
  }
  const int64_t team = problem.rows_adjacent ? 1 : TeamFor(CeilDiv(steps, kStepsPerLane));
  // Adjacent rows are added up by a team for each row in the end, which affords many more splits.
  const int64_t limit = kMaxSplits * (problem.rows_adjacent ? 16 : 1);
  return {team, std::clamp<int64_t>(
                    std::min(card_threads / (rows * team), steps / (team * kMinStepsPerSplit)), 1,
                    limit)};
}

const void* AddressOf(const Access& access, const Launch& launch) {
  if (access.kind == Access::Kind::kOffsets) return nullptr;
  return access.kind == Access::Kind::kRead ? launch.input(access.position)
                                            : launch.output(access.position);
}

bool MayRunWide(const FusedProblem& problem, const Launch& launch) {
  const int width = WideColumns(problem.expression);
  if (problem.rows_adjacent || problem.columns.sizes[0] % width != 0) return false;
  for (size_t number = 0; number < problem.expression.accesses.size(); ++number) {
    const Access& access = problem.expression.accesses[number];
    const Dims& strides = problem.columns.strides[number];
    if (!access.varies || access.kind == Access::Kind::kOffsets) continue;
    if (strides[0] == 0 && access.kind == Access::Kind::kRead) continue;
    if (strides[0] != 1) return false;
    auto bits = reinterpret_cast<int64_t>(AddressOf(access, launch));
    for (size_t axis = 1; axis < strides.size(); ++axis)
      bits |= strides[axis] * SizeOf(access.dtype);
    for (const int64_t stride : problem.rows.strides[number]) bits |= stride * SizeOf(access.dtype);
    if (bits % std::min(16, width * SizeOf(access.dtype)) != 0) return false;
  }
  return true;
}

// The lanes that hold a row, or 0 if the wide kernel must sweep it.
int64_t HeldTeam(const FusedProblem& problem, int64_t held) {
  const int64_t steps = problem.columns.count / WideColumns(problem.expression);
  if (steps == 0 || problem.columns.sizes.size() > 1 || steps > held * kBlockThreads) return 0;
  for (size_t number = 0; number < problem.expression.accesses.size(); ++number) {
    if (problem.expression.accesses[number].varies && problem.columns.strides[number][0] != 1)
      return 0;
  }
  return TeamFor(std::max(CeilDiv(steps, held), std::min(steps, kLeastHeldTeam)));
}

void Append(const Axes& axes, std::vector<int64_t>& words) {
  const auto padded = [&](const Dims& dims) {
    words.insert(words.end(), dims.begin(), dims.end());
    words.insert(words.end(), axes.rank - dims.size(), 0);
  };
  words.insert(words.end(), {axes.count, std::ssize(axes.sizes)});
  padded(axes.sizes);
  std::ranges::for_each(axes.strides, padded);
}

}  // namespace

int64_t FusedWorkspaceBytes(const FusedProblem& problem, int64_t card_threads) {
  const int64_t splits = GeometryOf(problem, card_threads).shares;
  return splits == 1 ? 0 : problem.expression.reductions * splits * problem.rows.count * 8;
}

std::vector<FusedLaunch> FusedLaunches(const FusedProblem& problem, const Launch& launch,
                                       int64_t card_threads, int held_steps) {
  const Expression& expression = problem.expression;
  if (problem.rows.count == 0) return {};
  Geometry sweeping = GeometryOf(problem, card_threads);
  const int64_t splits = expression.reductions == 0 ? 1 : sweeping.shares;
  const bool ends_with_sweep = std::ranges::any_of(expression.accesses, [&](const Access& access) {
    return expression.PhaseOf(access) == expression.last_phase;
  });
  const bool wide = MayRunWide(problem, launch);
  const int64_t held_team = wide && splits == 1 ? HeldTeam(problem, held_steps) : 0;
  if (held_team > 0) sweeping.team = held_team;
  std::vector<FusedLaunch> launches;
  for (int phase = splits == 1 ? expression.last_phase : 0; phase <= expression.last_phase;
       ++phase) {
    const bool only_adds_up = splits > 1 && phase == expression.last_phase && !ends_with_sweep;
    const Geometry geometry = only_adds_up ? Geometry{TeamFor(splits), 1} : sweeping;
    FusedLaunch& each = launches.emplace_back();
    each.kernel = held_team > 0 ? FusedLaunch::kHeld
                  : wide        ? FusedLaunch::kWide
                                : FusedLaunch::kNarrow;
    each.blocks = CeilDiv(problem.rows.count * geometry.shares * geometry.team, kBlockThreads);
    std::vector<int64_t>& words = each.arguments;
    words = {std::countr_zero<uint64_t>(geometry.team), geometry.shares, splits, phase,
             reinterpret_cast<int64_t>(launch.workspace)};
    Append(problem.rows, words);
    Append(problem.columns, words);
    for (const Access& access : expression.accesses) {
      words.push_back(reinterpret_cast<int64_t>(AddressOf(access, launch)));
    }
    words.insert(words.end(), problem.constants.begin(), problem.constants.end());
    // C++ has no empty arrays, so there is one constant more.
    words.push_back(0);
  }
  return launches;
}

}  // namespace kernelwire::glue
