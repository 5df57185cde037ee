// Very dense points are sorted in segments of the caller's order. A transform then gathers
// strengths from, or scatters values to, one segment at a time, which stays in the L2 cache.
#pragma once

#include <algorithm>

#include "kernels/nufft/points.h"

namespace kernelwire::nufft {

// Segments and points are counted through all sets. No segment has points of two.
struct Segments {
  // One transform's strengths in a segment: well within the H100's L2 cache.
  static constexpr int64_t kBytes = 16 * kMiB;
  // Each segment sweeps the whole grid, which pays only with this many points for each cell.
  static constexpr double kMinDensity = 0.5;

  Segments(const NufftProblem& problem, const Binning& binning) : set_size(problem.points) {
    const auto least = std::max<int64_t>(kBytes / problem.value_bytes(),
                                         std::llround(kMinDensity * binning.cells()));
    in_set = std::max<int64_t>(problem.points / least, 1);
    size = CeilDiv(problem.points, in_set);
    count = problem.sets * in_set;
  }

  KW_HOST_DEVICE uint32_t Of(uint32_t point) const {
    return point / set_size * in_set + point % set_size / size;
  }
  // Where the segment begins within its set, and among all points.
  KW_HOST_DEVICE uint32_t Source(uint32_t segment) const { return segment % in_set * size; }
  KW_HOST_DEVICE uint32_t Begin(uint32_t segment) const {
    return segment / in_set * set_size + Source(segment);
  }
  KW_HOST_DEVICE uint32_t SizeOf(uint32_t segment) const {
    return std::min(size, set_size - Source(segment));
  }

  uint32_t set_size;
  uint32_t in_set;
  // Of all but the last of a set.
  uint32_t size;
  int64_t count;
};

}  // namespace kernelwire::nufft
