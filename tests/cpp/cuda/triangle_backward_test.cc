#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/attention/cuda/launch.h"
#include "kernels/attention/cuda/triangle_backward/generator.h"
#include "kernels/runtime/cuda/jit.h"

namespace kernelwire::attention::triangle_backward {
namespace {

TriangleAttentionBackwardProblem ProblemOf(DType dtype, DType bias_dtype, int head_size) {
  TriangleAttentionBackwardProblem problem;
  problem.dtype = dtype;
  problem.bias_dtype = bias_dtype;
  problem.sizes.head_size = head_size;
  return problem;
}

void ExpectCompiles(const TriangleProblem& problem, const std::string& architecture,
                    int shared_bytes) {
  const absl::StatusOr<std::string> cubin =
      CompileToCubin(Generate(problem, FormOf(problem, shared_bytes)), architecture);
  ASSERT_TRUE(cubin.ok()) << cubin.status();
  for (const char* name : {kQueryKernel, kKeyKernel, kBiasKernel}) {
    EXPECT_THAT(*cubin, testing::HasSubstr(name));
  }
}

TEST(TriangleBackwardGeneratorTest, CompilesForHopper) {
  ExpectCompiles(ProblemOf(DType::kBfloat16, DType::kBfloat16, 64), "sm_90a", 227 * kKiB);
}

TEST(TriangleBackwardGeneratorTest, CompilesForAmpere) {
  ExpectCompiles(ProblemOf(DType::kFloat32, DType::kFloat32, 24), "sm_80", kPortableSharedBytes);
}

TEST(TriangleBackwardGeneratorTest, EveryFormFitsInTheLeastSharedMemory) {
  for (const DType dtype : {DType::kFloat16, DType::kFloat32}) {
    for (int head_size = 1; head_size <= kMaxHeadSize; head_size *= 2) {
      const Form form = FormOf(ProblemOf(dtype, DType::kFloat32, head_size), kPortableSharedBytes);
      EXPECT_LE(SweepTiling(form, /*owns_keys=*/true).shared_bytes(), kPortableSharedBytes);
      EXPECT_GE(BiasTiling(form).stages, 2);
    }
  }
}

}  // namespace
}  // namespace kernelwire::attention::triangle_backward
