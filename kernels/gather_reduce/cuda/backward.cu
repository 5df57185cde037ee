// table's gradient[r, :] = sum over k with indices[k] = r of weights[k] * cotangent[g(k), :]
// weights' gradient[k] = table[indices[k], :] . cotangent[g(k), :]
//
// The first is itself a gather-reduce, of the cotangent's rows, once a stable sort has made a group
// of each table row's positions. So it needs no atomics, writes each row once, and cuts a heavily
// repeated row into pieces. For the second, a team of lanes takes a few positions. Memory bounds
// both. Where most rows are unused, the gradient is zeroed, and only the used rows make groups.
//
// A maximum first has its results found again, and their ties counted. Its threads take one column.
#include <algorithm>
#include <bit>

#include "kernels/gather_reduce/cuda.h"
#include "kernels/gather_reduce/cuda/bags.cuh"
#include "kernels/runtime/cuda/pair_sort.h"
#include "kernels/runtime/workspace.h"

namespace kernelwire {
namespace gather_reduce {
namespace {

using Counter = unsigned long long;  // NOLINT(google-runtime-int): the type of CUDA's atomics.

constexpr int kThreads = 256;
constexpr int kLanes = 32;
// Positions that a team has in flight.
constexpr int kBatch = 4;

// The step's operands, and the workspace's arrays.
struct Arguments {
  template <typename Sum>
  __device__ Sum Weight(int64_t position) const {
    return weights == nullptr ? 1 : LoadFloat<Sum>(weights, weight_dtype, position);
  }
  // `value` over the size of the group, if the reduction is a mean.
  template <typename Sum>
  __device__ Sum Averaged(Sum value, int64_t group) const {
    if (padding == nullptr) return value;
    const Groups::Range positions = groups.Positions(group);
    return value / static_cast<Sum>(positions.end - positions.begin - padding[group]);
  }

  Groups groups;
  const void* cotangent;
  const void* table;
  const void* weights;
  int64_t count;
  int64_t group_count;
  int64_t rows;
  int64_t width;
  int64_t row_stride;
  int row_alignment;
  int cotangent_alignment;
  DType cotangent_dtype;
  DType table_dtype;
  DType weight_dtype;
  bool skip_zero_weights;

  // Each position's group, or kNoGroup if it passes no gradient.
  int64_t* owners;
  // For a mean, each group's positions that are padding.
  Counter* padding;
  // The indices, weights and offsets of the gather-reduce that gives the table's gradient.
  int64_t* sorted_groups;
  void* sorted_weights;
  int64_t* row_offsets;
  // Null unless there is a group for each sorted position: its row's if it is the first, or else
  // empty.
  int64_t* sorted_rows;
  // For a maximum, each result and how many of its group's values equal it.
  void* maxima;
  void* ties;
};

__device__ int64_t ThreadNumber() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// Checks the indices, and the offsets of `checked_groups`. Positions with no owner sort last.
__global__ void FindOwners(const __grid_constant__ Arguments arguments, int64_t checked_groups,
                           uint64_t* rows, uint64_t* positions) {
  const Groups& groups = arguments.groups;
  const int64_t position = ThreadNumber();
  if (position < checked_groups) groups.Positions(position);
  if (position >= arguments.count) return;
  int64_t owner = groups.GroupOf(position, arguments.group_count);
  const int64_t row = groups.Index(position);
  if (owner != Groups::kNoGroup && !groups.IsRow(row)) {
    groups.CheckIndex(position);
    if (arguments.padding != nullptr) atomicAdd(&arguments.padding[owner], Counter{1});
    owner = Groups::kNoGroup;
  }
  if (arguments.skip_zero_weights && arguments.Weight<double>(position) == 0) {
    owner = Groups::kNoGroup;
  }
  arguments.owners[position] = owner;
  if (rows == nullptr) return;
  rows[position] = owner == Groups::kNoGroup ? arguments.rows : row;
  positions[position] = position;
}

template <typename Sum>
__global__ void GroupByRow(const __grid_constant__ Arguments arguments, const uint64_t* rows,
                           const uint64_t* positions) {
  const int64_t number = ThreadNumber();
  if (number < arguments.count && rows[number] < arguments.rows) {
    const int64_t group = arguments.owners[positions[number]];
    arguments.sorted_groups[number] = group;
    static_cast<Sum*>(arguments.sorted_weights)[number] =
        arguments.Averaged(arguments.Weight<Sum>(positions[number]), group);
  }
  uint64_t row = number;
  if (arguments.sorted_rows == nullptr) {
    if (number > arguments.rows) return;
  } else {
    if (number > arguments.count) return;
    row = arguments.rows;
    if (number < arguments.count && rows[number] < row) {
      row = arguments.sorted_rows[number] = rows[number];
      if (number == 0 || rows[number - 1] != row) {
        arguments.row_offsets[number] = number;
        return;
      }
      ++row;
    }
  }
  arguments.row_offsets[number] =
      CountUntil(arguments.count, [&](int64_t i) { return rows[i] >= row; });
}

// Which values a maximum selected.
template <typename Sum>
struct Selection {
  __device__ Sum Element(int64_t row, int64_t column) const {
    return LoadFloat<Sum>(arguments.table, arguments.table_dtype,
                          row * arguments.row_stride + column);
  }
  __device__ bool Wins(Sum value, int64_t group, int64_t column) const {
    return value == static_cast<const Sum*>(arguments.maxima)[group * arguments.width + column] ||
           isnan(value);
  }
  // The gradient of a value that wins.
  __device__ Sum Share(int64_t group, int64_t column) const {
    const int64_t result = group * arguments.width + column;
    return LoadFloat<Sum>(arguments.cotangent, arguments.cotangent_dtype, result) /
           static_cast<const Sum*>(arguments.ties)[result];
  }

  const Arguments& arguments;
};

// The Reader that counts a group's ties, or that gives a table row the shares that it won.
template <typename S>
struct MaximumReader {
  using Sum = S;
  static constexpr int kSize = 1;
  static constexpr int kRuns = 1;
  static constexpr int kResidentBlocks = 8;

  __device__ int64_t Read(const Bags& /*bags*/, const Bag& bag, int64_t task,
                          const Groups::Range& positions, int64_t column, int64_t /*step*/,
                          Sum (&sums)[1][1]) const {
    const Selection<Sum> selection{arguments};
#pragma unroll 1
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      const int64_t index = bag.groups.Index(position);
      if (!bag.groups.IsRow(index)) continue;
      const int64_t row = counts_ties ? index : task;
      const int64_t group = counts_ties ? task : index;
      const Sum weight =
          bag.weights == nullptr ? 1 : LoadFloat<Sum>(bag.weights, bag.weight_dtype, position);
      const bool skipped = arguments.skip_zero_weights && weight == 0;
      if (selection.Wins(skipped ? 0 : weight * selection.Element(row, column), group, column)) {
        sums[0][0] += counts_ties ? 1 : weight * selection.Share(group, column);
      }
    }
    return 1;
  }

  Arguments arguments;
  bool counts_ties;
};

// A Product has the type Sum, kSize, and Add, which adds kSize columns' terms to the sums of the
// positions from `first` on that have owners.
template <typename Table>
struct RowProduct {
  using Sum = SumOf<Table>;
  static constexpr int kSize = RowPart<Table>::kSize;

  __device__ static void Add(const Arguments& arguments, const int64_t (&rows)[kBatch],
                             const int64_t (&groups)[kBatch], int64_t /*first*/, int64_t column,
                             Sum (&sums)[kBatch]) {
    const int columns = static_cast<int>(std::min<int64_t>(arguments.width - column, kSize));
    RowPart<Table> values[kBatch];
    LoadRows(static_cast<const Table*>(arguments.table) + column, arguments.row_stride,
             arguments.row_alignment, columns, rows, values);
    if (arguments.cotangent_dtype == arguments.table_dtype) {
      RowPart<Table> gradients[kBatch];
      LoadRows(static_cast<const Table*>(arguments.cotangent) + column, arguments.width,
               arguments.cotangent_alignment, columns, groups, gradients);
#pragma unroll
      for (int i = 0; i < kSize * kBatch; ++i) {
        sums[i / kSize] += values[i / kSize][i % kSize] * gradients[i / kSize][i % kSize];
      }
      return;
    }
    Sum gradients[kChunk] = {};
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (groups[k] == Groups::kNoGroup) continue;
      if (k == 0 || groups[k] != groups[std::max(k - 1, 0)]) {
        VisitCudaFloat(arguments.cotangent_dtype, [&](auto type) {
          LoadChunk<typename decltype(type)::type>(
              arguments.cotangent, groups[k] * arguments.width + column, columns, gradients);
        });
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) sums[k] += values[k][i] * gradients[i];
    }
  }
};

template <typename S>
struct SelectedProduct {
  using Sum = S;
  static constexpr int kSize = 1;

  __device__ static void Add(const Arguments& arguments, const int64_t (&rows)[kBatch],
                             const int64_t (&groups)[kBatch], int64_t first, int64_t column,
                             Sum (&sums)[kBatch]) {
    const Selection<Sum> selection{arguments};
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (groups[k] == Groups::kNoGroup) continue;
      const Sum value = selection.Element(rows[k], column);
      if (selection.Wins(arguments.Weight<Sum>(first + k) * value, groups[k], column)) {
        sums[k] += value * selection.Share(groups[k], column);
      }
    }
  }
};

// A team has 2^team_bits lanes.
template <typename Product>
__global__ void __launch_bounds__(kThreads)
    WeightsGradient(const __grid_constant__ Arguments arguments, int team_bits, void* out) {
  using Sum = typename Product::Sum;
  const int64_t first = (ThreadNumber() >> team_bits) * kBatch;
  const int team = 1 << team_bits;
  const int member = threadIdx.x % team;
  int64_t groups[kBatch];
  int64_t rows[kBatch];
#pragma unroll
  for (int k = 0; k < kBatch; ++k) {
    const int64_t position = std::min(first + k, arguments.count - 1);
    groups[k] = arguments.owners[position];
    rows[k] = arguments.groups.Index(position);
  }
#pragma unroll
  for (int k = 0; k < kBatch; ++k) {
    if (first + k >= arguments.count) groups[k] = Groups::kNoGroup;
    if (groups[k] == Groups::kNoGroup) rows[k] = Groups::kPadding;
  }
  Sum sums[kBatch] = {};
#pragma unroll 1
  for (int64_t column = member * Product::kSize; column < arguments.width;
       column += team * Product::kSize) {
    Product::Add(arguments, rows, groups, first, column, sums);
  }
  for (int distance = team / 2; distance > 0; distance /= 2) {
    for (Sum& sum : sums) sum += __shfl_xor_sync(~0U, sum, distance);
  }
#pragma unroll 1
  for (int k = member; k < kBatch && first + k < arguments.count; k += team) {
    Sum sum = 0;
#pragma unroll
    for (int each = 0; each < kBatch; ++each) sum = each == k ? sums[each] : sum;
    const int64_t group = arguments.owners[first + k];
    if (group != Groups::kNoGroup) sum = arguments.Averaged(sum, group);
    StoreSums({sum}, out, arguments.weight_dtype, 1, first + k, 0);
  }
}

// The kernels of one run, in order.
template <typename Table>
class Stages {
 public:
  using Sum = SumOf<Table>;

  Stages(const GatherReduceBackwardProblem& problem, void* workspace)
      : problem_(problem), forward_(problem.forward), cutter_(workspace) {
    const int64_t count = forward_.index_count();
    arguments_.owners = cutter_.Take<int64_t>(count);
    if (Averages()) arguments_.padding = cutter_.Take<Counter>(forward_.groups);
    if (Sorts()) {
      arguments_.sorted_groups = cutter_.Take<int64_t>(count);
      arguments_.sorted_weights = cutter_.Take<Sum>(count);
      arguments_.row_offsets = cutter_.Take<int64_t>(RowGroups() + 1);
      if (IsSparse()) arguments_.sorted_rows = cutter_.Take<int64_t>(count);
    }
    if (Selects()) {
      arguments_.maxima = cutter_.Take<Sum>(forward_.groups * forward_.width);
      arguments_.ties = cutter_.Take<Sum>(forward_.groups * forward_.width);
    }
    scratch_ = cutter_.Take<char>(std::max({Sorts() ? PairSort::WorkspaceBytes(count) : 0,
                                            Sorts() ? Cuts(Transposed()).workspace_bytes : 0,
                                            Selects() ? Cuts(forward_).workspace_bytes : 0}));
  }

  int64_t workspace_bytes() const { return cutter_.bytes(); }

  absl::Status Run(const Launch& launch) {
    SetOperands(launch);
    cudaStream_t stream = NativeStream(launch.stream);
    KW_RETURN_IF_ERROR(ListPositions(stream));
    if (Selects()) KW_RETURN_IF_ERROR(FindMaxima(launch));
    if (Sorts()) {
      const void* const inputs[] = {arguments_.cotangent, arguments_.sorted_groups,
                                    arguments_.sorted_weights, arguments_.row_offsets};
      const GatherReduceProblem transposed = Transposed();
      Launch own = launch;
      own.inputs = inputs;
      own.workspace = scratch_;
      if (IsSparse()) {
        KW_RETURN_IF_ERROR(launch.stream.Fill(launch.output(0), 0,
                                              forward_.rows * forward_.width * sizeof(Table)));
      }
      KW_RETURN_IF_ERROR(Selects() ? ReadMaxima(transposed, own, false)
                                   : ReduceIntoRows(transposed, arguments_.sorted_rows, own));
    }
    if (problem_.weights_gradient && arguments_.count > 0) {
      const int size = Selects() ? 1 : RowProduct<Table>::kSize;
      const int team_bits = std::bit_width<uint64_t>(
          std::clamp<int64_t>(CeilDiv(forward_.width, size), 1, kLanes) - 1);
      const auto kernel =
          Selects() ? WeightsGradient<SelectedProduct<Sum>> : WeightsGradient<RowProduct<Table>>;
      kernel<<<CeilDiv(CeilDiv(arguments_.count, kBatch) << team_bits, kThreads), kThreads, 0,
               stream>>>(arguments_, team_bits, launch.outputs.back());
    }
    return LaunchStatus("gather-reduce's backward kernels");
  }

 private:
  static constexpr DType kSumDType = sizeof(Sum) == 8 ? DType::kFloat64 : DType::kFloat32;

  bool Averages() const {
    return forward_.reduction == Reduction::kMean && forward_.index_count() > 0;
  }
  bool Selects() const { return forward_.reduction == Reduction::kMax && forward_.width > 0; }
  bool Sorts() const { return problem_.table_gradient && forward_.width > 0; }
  bool IsSparse() const { return !Selects() && forward_.rows > 2 * forward_.index_count(); }
  int64_t RowGroups() const { return IsSparse() ? forward_.index_count() : forward_.rows; }
  int CotangentAlignment() const {
    return RowAlignment(forward_.width * SizeOf(forward_.out_dtype), 0, kVectorBytes);
  }

  // The gather-reduce that gives the table's gradient.
  GatherReduceProblem Transposed() const {
    GatherReduceProblem transposed;
    transposed.table_dtype = forward_.out_dtype;
    transposed.index_dtype = DType::kInt64;
    transposed.weight_dtype = kSumDType;
    transposed.offset_dtype = DType::kInt64;
    transposed.out_dtype = forward_.table_dtype;
    transposed.rows = forward_.groups;
    transposed.width = forward_.width;
    transposed.row_stride = forward_.width;
    transposed.row_alignment = CotangentAlignment();
    transposed.groups = RowGroups();
    transposed.index_shape = {forward_.index_count()};
    return transposed;
  }

  void SetOperands(const Launch& launch) {
    arguments_.groups = Groups(forward_, problem_.ForwardLaunch(launch));
    arguments_.cotangent = launch.input(0);
    arguments_.table = launch.input(1);
    arguments_.weights = launch.input(3);
    arguments_.count = forward_.index_count();
    arguments_.group_count = forward_.groups;
    arguments_.rows = forward_.rows;
    arguments_.width = forward_.width;
    arguments_.row_stride = forward_.row_stride;
    arguments_.row_alignment = forward_.row_alignment;
    arguments_.cotangent_alignment = CotangentAlignment();
    arguments_.cotangent_dtype = forward_.out_dtype;
    arguments_.table_dtype = forward_.table_dtype;
    arguments_.weight_dtype = forward_.weight_dtype.value_or(kSumDType);
    arguments_.skip_zero_weights = forward_.skip_zero_weights;
  }

  absl::Status ListPositions(cudaStream_t stream) const {
    if (Averages()) {
      KW_RETURN_IF_CUDA_ERROR(
          cudaMemsetAsync(arguments_.padding, 0, forward_.groups * sizeof(Counter), stream));
    }
    PairSort sort(Sorts() ? arguments_.count : 0, Sorts() ? scratch_ : nullptr);
    const int64_t checked_groups = forward_.offset_dtype ? forward_.groups : 0;
    if (const int64_t threads = std::max(arguments_.count, checked_groups); threads > 0) {
      FindOwners<<<CeilDiv(threads, kThreads), kThreads, 0, stream>>>(arguments_, checked_groups,
                                                                      sort.keys(), sort.values());
    }
    if (!Sorts()) return absl::OkStatus();
    KW_RETURN_IF_ERROR(sort.Sort(std::bit_width<uint64_t>(forward_.rows), stream));
    GroupByRow<Sum>
        <<<CeilDiv(std::max(arguments_.count, RowGroups() + 1), kThreads), kThreads, 0, stream>>>(
            arguments_, sort.keys(), sort.values());
    return absl::OkStatus();
  }

  absl::Status FindMaxima(const Launch& launch) const {
    GatherReduceProblem again = forward_;
    again.out_dtype = kSumDType;
    Launch own = problem_.ForwardLaunch(launch);
    own.outputs = {&arguments_.maxima, 1};
    own.workspace = scratch_;
    KW_RETURN_IF_ERROR(ReduceTables({&again, 1}, own));
    again.reduction = Reduction::kSum;
    own.outputs = {&arguments_.ties, 1};
    return ReadMaxima(again, own, true);
  }

  absl::Status ReadMaxima(const GatherReduceProblem& problem, const Launch& launch,
                          bool counts_ties) const {
    Bags bags;
    bags.Add(problem, launch, 0);
    return Enqueue(bags, MaximumReader<Sum>{arguments_, counts_ties}, NativeStream(launch.stream));
  }

  const GatherReduceBackwardProblem& problem_;
  const GatherReduceProblem& forward_;
  WorkspaceCutter cutter_;
  Arguments arguments_{};
  // For the sort, and then for each gather-reduce in turn.
  void* scratch_ = nullptr;
};

template <typename Table>
struct BackwardPlan final : PlanOf<GatherReduceBackwardProblem> {
  static PlanOr Create() {
    using Sum = SumOf<Table>;
    KW_RETURN_IF_ERROR(Preload(FindOwners));
    KW_RETURN_IF_ERROR(Preload(GroupByRow<Sum>));
    KW_RETURN_IF_ERROR(Preload(ReduceBags<MaximumReader<Sum>>));
    KW_RETURN_IF_ERROR(Preload(WeightsGradient<RowProduct<Table>>));
    KW_RETURN_IF_ERROR(Preload(WeightsGradient<SelectedProduct<Sum>>));
    KW_RETURN_IF_ERROR(PreloadReduceTables());
    return std::make_unique<BackwardPlan>();
  }

  int64_t WorkspaceBytes(const GatherReduceBackwardProblem& problem) const override {
    return Stages<Table>(problem, nullptr).workspace_bytes();
  }

  absl::Status Run(const GatherReduceBackwardProblem& problem,
                   const Launch& launch) const override {
    return Stages<Table>(problem, launch.workspace).Run(launch);
  }
};

}  // namespace
}  // namespace gather_reduce

PlanOr PlanGatherReduceBackwardOnCuda(const GatherReduceBackwardProblem& problem,
                                      const CudaContext& /*context*/) {
  return VisitCudaFloat(problem.forward.table_dtype, [](auto type) {
    return gather_reduce::BackwardPlan<typename decltype(type)::type>::Create();
  });
}

}  // namespace kernelwire
