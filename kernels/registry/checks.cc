#include "kernels/registry/checks.h"

#include "kernels/attention/general/check.h"
#include "kernels/attention/general/steps.h"
#include "kernels/attention/triangle_check.h"
#include "kernels/attention/triangle_derivative.h"
#include "kernels/attention/triangle_update.h"
#include "kernels/diagnostics/check.h"
#include "kernels/gather_reduce/check.h"
#include "kernels/gather_reduce/derivative.h"
#include "kernels/graph/steps.h"
#include "kernels/indexed_linear/check.h"
#include "kernels/indexed_linear/derivative.h"
#include "kernels/linalg/steps.h"
#include "kernels/nufft/check.h"
#include "kernels/nufft/compositions.h"
#include "kernels/nufft/derivative.h"
#include "kernels/routing/steps.h"
#include "kernels/runtime/status.h"
#include "kernels/tensor_product/check.h"
#include "kernels/tensor_product/derivative.h"
#include "kernels/tensor_product/matrix_product.h"
#include "kernels/tensor_product/spherical_harmonics.h"
#include "kernels/tile/check.h"

namespace kernelwire {

absl::StatusOr<Checked> CheckStep(const v1::Step& step, Operands& operands) {
  switch (step.operation_case()) {
    case v1::Step::kNoop:
      return CheckNoop();
    case v1::Step::kSleep:
      return CheckSleep(step.sleep(), operands);
    case v1::Step::kMark:
      return CheckMark(operands);
    case v1::Step::kGatherReduce:
      return CheckGatherReduce(step.gather_reduce(), operands);
    case v1::Step::kGatherReduceBackward:
      return CheckGatherReduceBackward(step.gather_reduce_backward(), operands);
    case v1::Step::kGatherReduceTables:
      return CheckGatherReduceTables(step.gather_reduce_tables(), operands);
    case v1::Step::kIndexedLinear:
      return CheckIndexedLinear(step.indexed_linear(), operands);
    case v1::Step::kSegmentedPolynomial:
      return CheckSegmentedPolynomial(step.segmented_polynomial(), operands);
    case v1::Step::kTensorProduct:
      return CheckTensorProduct(step.tensor_product(), operands);
    case v1::Step::kTriangleAttention:
      return CheckTriangleAttention(step.triangle_attention(), operands);
    case v1::Step::kAttention:
      return CheckAttention(step.attention(), operands);
    case v1::Step::kAttentionBackward:
      return CheckAttentionBackward(step.attention_backward(), operands);
    case v1::Step::kTriangleAttentionBackward:
      return CheckTriangleAttentionBackward(step.triangle_attention_backward(), operands);
    case v1::Step::kNufft1:
      return CheckNufft1(step.nufft1(), operands);
    case v1::Step::kNufft2:
      return CheckNufft2(step.nufft2(), operands);
    case v1::Step::kNufft3:
      return CheckNufft3(step.nufft3(), operands);
    case v1::Step::kToeplitzNormal:
      return CheckToeplitzNormal(step.toeplitz_normal(), operands);
    default:
      break;
  }
  if (step.GetReflection()->GetUnknownFields(step).empty()) {
    return InvalidArgument("no operation is set");
  }
  return Unimplemented("the operation is newer than this server");
}

absl::StatusOr<graph::Terms> AddOperation(const v1::Step& step, graph::Graph& graph,
                                          const graph::Terms& inputs) {
  if (step.has_attention()) return AddAttention(step, graph, inputs);
  if (step.has_append_to_cache()) return AddAppendToCache(graph, inputs);
  if (step.has_triangle_attention()) return AddTriangleAttention(step, graph, inputs);
  if (step.has_triangle_multiplicative_update()) {
    return AddTriangleMultiplicativeUpdate(step.triangle_multiplicative_update(), inputs);
  }
  if (IsRouting(step)) return AddRouting(step, inputs);
  if (step.has_spherical_harmonics())
    return AddSphericalHarmonics(step.spherical_harmonics(), inputs);
  if (step.has_tensor_product()) return AddTensorProduct(step, graph, inputs);
  if (step.has_tile_kernel()) return AddTileKernel(graph, step.tile_kernel(), inputs);
  if (step.has_einsum()) return AddEinsum(step.einsum(), inputs);
  if (step.has_fft()) return AddFft(step.fft(), inputs);
  if (step.has_spmm()) return AddSpmm(step.spmm(), inputs);
  if (step.has_toeplitz_kernel()) return AddToeplitzKernel(step.toeplitz_kernel(), inputs);
  if (step.has_density_compensation())
    return AddDensityCompensation(step.density_compensation(), inputs);
  return graph::AddClientStep(graph, step, inputs);
}

absl::Status DifferentiateStep(const v1::Step& step, graph::Derivation& derivation) {
  switch (step.operation_case()) {
    case v1::Step::kAttention:
      return DifferentiateAttention(step, derivation);
    case v1::Step::kGatherReduce:
    case v1::Step::kGatherReduceBackward:
    case v1::Step::kGatherReduceTables:
      return DifferentiateGatherReduce(step, derivation);
    case v1::Step::kIndexedLinear:
      return DifferentiateIndexedLinear(step.indexed_linear(), derivation);
    case v1::Step::kSegmentedPolynomial:
      return DifferentiateSegmentedPolynomial(step.segmented_polynomial(), derivation);
    case v1::Step::kTensorProduct:
      return DifferentiateTensorProduct(step.tensor_product(), derivation);
    case v1::Step::kTriangleAttention:
      return DifferentiateTriangleAttention(step.triangle_attention(), derivation);
    case v1::Step::kNufft1:
    case v1::Step::kNufft2:
      return DifferentiateNufft(step, derivation);
    case v1::Step::kNufft3:
      return DifferentiateNufft3(step, derivation);
    case v1::Step::kToeplitzNormal:
      return DifferentiateToeplitzNormal(step, derivation);
    default:
      // A step that a gradient added has no name in the user's program.
      return Unimplemented(OperationName(step), " has no derivative rule");
  }
}

absl::string_view OperationName(const v1::Step& step) {
  const auto* field = v1::Step::descriptor()->FindFieldByNumber(step.operation_case());
  return field == nullptr ? absl::string_view("none") : absl::string_view(field->name());
}

std::vector<absl::string_view> OperationNames() {
  const auto* operation = v1::Step::descriptor()->FindOneofByName("operation");
  std::vector<absl::string_view> names(operation->field_count());
  for (int i = 0; i < operation->field_count(); ++i) names[i] = operation->field(i)->name();
  return names;
}

}  // namespace kernelwire
