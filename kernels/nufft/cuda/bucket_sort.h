#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/nufft/points.h"

namespace kernelwire::nufft {

// Whether a BucketSort can take the problem, as it can all but the largest.
bool SuitsBuckets(const NufftProblem& problem, const Binning& binning);

// The usual way of DeviceSort.
template <typename Real>
struct BucketSort {
  static absl::Status Load();
  static int64_t WorkspaceBytes(const NufftProblem& problem, const Binning& binning);
  static absl::Status Run(const NufftProblem& problem, const Binning& binning,
                          const Launch& launch);
};

}  // namespace kernelwire::nufft
