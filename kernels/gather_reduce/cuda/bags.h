// Gather-reduce of several tables at once, at any alignment, with long groups cut into pieces.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kernels/gather_reduce/problem.h"

namespace kernelwire::gather_reduce {

// The positions fall into windows of 2^window_bits. A group that is longer than that is cut where
// the windows meet, so a window has at most two pieces: one of a group that began before it, and
// one of a group that begins in it.
struct Cuts {
  explicit Cuts(const GatherReduceProblem& problem);

  int window_bits = 0;
  // None if no group can be long.
  int64_t windows = 0;
  int64_t workspace_bytes = 0;
};

absl::Status PreloadReduceTables();

// Stores each group that is not empty in its own row of `out_rows`, which is on the device. With
// none, it stores every group in turn.
absl::Status ReduceIntoRows(const GatherReduceProblem& table, const int64_t* out_rows,
                            const Launch& launch);

// The launch is that of a GatherReduceTablesProblem, with the workspace of each table's Cuts. The
// tables have one reduction.
absl::Status ReduceTables(absl::Span<const GatherReduceProblem> tables, const Launch& launch);

}  // namespace kernelwire::gather_reduce
