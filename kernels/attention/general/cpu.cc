// General attention on the CPU.
//
// A task is a block of rows of one sequence and one head of k, and walks the blocks of the other
// side that it meets, so a thread's memory is a few blocks whatever the sizes. The forward pass has
// an online softmax. The backward pass makes the scores twice, for dq and then for dk and dv, so
// that only one task writes each row. Eigen's products and the exponentials bound both.
#include "kernels/attention/general/cpu.h"

#include <atomic>
#include <cmath>
#include <cstring>

#include "kernels/attention/cpu_block.h"
#include "kernels/runtime/status.h"

namespace kernelwire {
namespace attention::general {
namespace {

void ReportFaults(const SequenceCheck& check) {
  for (int64_t item = 0; item < check.items(); ++item) check.Check(item);
}

// Widens the row that starts at element `first`.
void LoadRow(DType dtype, const void* data, int64_t first, Matrix::RowXpr row) {
  VisitFloat(dtype, [&]<typename T>() {
    const T* source = static_cast<const T*>(data) + first;
    for (float& element : row) element = static_cast<float>(*source++);
  });
}

void Store(DType dtype, void* data, int64_t position, float value) {
  VisitFloat(dtype, [&]<typename T>() { static_cast<T*>(data)[position] = T(value); });
}

// In float64, so that a product does not depend on the shape of its block: the backward pass must
// find the scores that the stats were made from. The sums for dk and dv need its digits too.
Matrix RowProducts(const Matrix& left, const Matrix& right) {
  return (left.cast<double>() * right.cast<double>().transpose()).cast<float>();
}

// One thread's buffers, and the tasks that use them.
class Worker {
 public:
  Worker(const Variant& variant, const Arguments& arguments, Overseer& overseer)
      : variant_(variant), arguments_(arguments), overseer_(overseer) {}

  // The three tasks take a block of this sequence's extent.
  void Select(int64_t key_head, const Sequence& sequence) {
    key_head_ = key_head;
    sequence_ = sequence;
  }

  void Attend(Range rows) {
    SetRows(rows);
    sums_.setZero(rows_.size(), arguments_.head_size);
    RunningSoftmax softmax[kBlock];
    ForEachBlock(SeenKeys(), [&](Range keys) {
      SetKeys(keys);
      Score();
      for (int i = 0; i < rows_.size(); ++i) sums_.row(i) *= softmax[i].Weigh(scores_.row(i));
      sums_.noalias() += scores_ * v_;
    });
    for (int i = 0; i < rows.size(); ++i) {
      const int64_t index = IndexOfRow(i);
      StoreRow(arguments_.forward.out, index, sums_, i,
               softmax[i].sum == 0 ? 0 : 1 / softmax[i].sum);
      arguments_.forward.lse[index] = std::log(softmax[i].sum);
      arguments_.forward.amax[index] = softmax[i].peak;
    }
  }

  void DifferentiateQueries(Range rows) {
    SetRows(rows);
    LoadQueries(dout_, arguments_.backward.dout);
    SaveTerms();
    if (variant_.RefinesDelta()) RefineDeltas();
    sums_.setZero(rows_.size(), arguments_.head_size);
    ForEachBlock(SeenKeys(), [&](Range keys) {
      SetKeys(keys);
      DifferentiateProducts(variant_.has_bias_gradient);
      sums_.noalias() += gradients_ * k_;
    });
    for (int i = 0; i < rows.size(); ++i) {
      StoreRow(arguments_.backward.dq, IndexOfRow(i), sums_, i, arguments_.scale);
    }
  }

  void DifferentiateKeys(Range keys) {
    SetKeys(keys.Within({0, sequence_.keys.length}));
    sums_.setZero(keys_.size(), arguments_.head_size);
    value_sums_.setZero(keys_.size(), arguments_.head_size);
    const Range queries = sequence_.QueriesOf(keys);
    if (queries.size() > 0) {
      ForEachBlock({queries.begin * arguments_.group, queries.end * arguments_.group},
                   [&](Range rows) {
                     SetRows(rows);
                     LoadQueries(dout_, arguments_.backward.dout);
                     DifferentiateProducts(false);
                     sums_ += RowProducts(gradients_.transpose(), q_.transpose());
                     value_sums_ += RowProducts(scores_.transpose(), dout_.transpose());
                   });
    }
    for (int j = 0; j < keys.size(); ++j) {
      const int64_t index = arguments_.KeyIndex(sequence_.keys, key_head_, keys.begin + j);
      StoreRow(arguments_.backward.dk, index, sums_, j, arguments_.scale);
      StoreRow(arguments_.backward.dv, index, value_sums_, j, 1);
    }
  }

 private:
  template <typename Visitor>
  void ForEachBlock(Range range, Visitor visit) {
    for (int first = range.begin; first < range.end && overseer_.GoOn(); first += kBlock) {
      visit(range.Within({first, first + kBlock}));
    }
  }

  QueryRow Row(int i) const { return arguments_.RowOf(key_head_, rows_.begin + i); }
  int64_t IndexOfRow(int i) const { return arguments_.QueryIndex(sequence_.queries, Row(i)); }
  Range SeenKeys() const { return sequence_.KeysOf(arguments_.QueriesOfRows(rows_)); }

  // Of row i, and in the bias or the mask of column j.
  int64_t OffsetIn(const Strided& tensor, int i, int j = 0) const {
    const QueryRow row = Row(i);
    return tensor.Offset(sequence_.queries.batch, row.head, sequence_.queries.start + row.query, j);
  }
  int FirstColumn() const { return sequence_.keys.start + keys_.begin; }

  // The block's columns that row i may see.
  Range SeenColumns(int i) const {
    const int query = Row(i).query;
    const Range keys = sequence_.KeysOf({query, query + 1}).Within(keys_);
    return {keys.begin - keys_.begin, keys.end - keys_.begin};
  }

  void LoadQueries(Matrix& block, const Strided& tensor) const {
    block.resize(rows_.size(), arguments_.head_size);
    for (int i = 0; i < rows_.size(); ++i) {
      LoadRow(variant_.dtype, tensor.data, OffsetIn(tensor, i), block.row(i));
    }
  }

  // Leaves out the rows that do not exist.
  void SetRows(Range rows) {
    rows_ = rows.Within({0, sequence_.queries.length * arguments_.group});
    LoadQueries(q_, arguments_.q);
  }

  void SetKeys(Range keys) {
    keys_ = keys;
    for (const auto& [block, tensor] : {std::pair(&k_, arguments_.k), {&v_, arguments_.v}}) {
      block->setZero(keys.size(), arguments_.head_size);
      for (int j = 0; j < keys.size(); ++j) {
        const Slot slot =
            arguments_.sequences.FindKey(sequence_, keys.begin + j, variant_.page_size);
        if (!slot.exists) continue;
        LoadRow(variant_.dtype, tensor.data, tensor.Offset(slot.batch, key_head_, slot.row),
                block->row(j));
      }
    }
  }

  // Rows past the block's are zero.
  void StoreRow(void* tensor, int64_t index, const Matrix& block, int row, double factor) const {
    for (int column = 0; column < arguments_.head_size; ++column) {
      Store(variant_.dtype, tensor, index * arguments_.head_size + column,
            row < block.rows() ? static_cast<float>(block(row, column) * factor) : 0);
    }
  }

  // Sets `scores_`, and with a soft cap `slopes_`.
  void Score() {
    scores_ = RowProducts(q_, k_) * arguments_.scale;
    if (variant_.has_soft_cap) {
      slopes_.resizeLike(scores_);
      for (Eigen::Index i = 0; i < scores_.size(); ++i) {
        const double capped = std::tanh(static_cast<double>(scores_(i)) / arguments_.soft_cap);
        scores_(i) = static_cast<float>(arguments_.soft_cap * capped);
        slopes_(i) = static_cast<float>(1 - capped * capped);
      }
    }
    for (int i = 0; i < rows_.size(); ++i) {
      if (variant_.has_bias) AddBias(i);
      const Range seen = SeenColumns(i);
      const auto* const mask = static_cast<const uint8_t*>(arguments_.mask.data);
      const int64_t first = OffsetIn(arguments_.mask, i, FirstColumn());
      for (int j = 0; j < keys_.size(); ++j) {
        if (!seen.Contains(j) ||
            (variant_.has_mask && mask[first + j * arguments_.mask.column] == 0)) {
          scores_(i, j) = -kInfinity;
        }
      }
    }
  }

  void AddBias(int i) {
    const Strided& bias = arguments_.bias;
    VisitFloat(variant_.bias_dtype, [&]<typename T>() {
      const T* const source = static_cast<const T*>(bias.data) + OffsetIn(bias, i, FirstColumn());
      for (int j = 0; j < keys_.size(); ++j) {
        scores_(i, j) += static_cast<float>(source[j * bias.column]);
      }
    });
  }

  void SaveTerms() {
    const auto& backward = arguments_.backward;
    LoadQueries(sums_, backward.out);
    for (int i = 0; i < rows_.size(); ++i) {
      const int64_t index = IndexOfRow(i);
      const double delta = sums_.row(i).cast<double>().dot(dout_.row(i).cast<double>());
      backward.terms[index] = backward.amax[index] == -kInfinity
                                  ? QueryTerms{}
                                  : QueryTerms{backward.amax[index], std::exp(-backward.lse[index]),
                                               static_cast<float>(delta)};
    }
  }

  // A query's ds should add up to 0. What they do add up to is the error in its delta.
  void RefineDeltas() {
    double errors[kBlock] = {};
    ForEachBlock(SeenKeys(), [&](Range keys) {
      SetKeys(keys);
      DifferentiateScores();
      for (int i = 0; i < rows_.size(); ++i) errors[i] += gradients_.row(i).cast<double>().sum();
    });
    for (int i = 0; i < rows_.size(); ++i) {
      arguments_.backward.terms[IndexOfRow(i)].delta += static_cast<float>(errors[i]);
    }
  }

  // Sets `scores_` to the weights, and `gradients_` to ds.
  void DifferentiateScores() {
    Score();
    gradients_ = RowProducts(dout_, v_);
    for (int i = 0; i < rows_.size(); ++i) {
      const QueryTerms terms = arguments_.backward.terms[IndexOfRow(i)];
      for (int j = 0; j < keys_.size(); ++j) {
        scores_(i, j) = std::exp(scores_(i, j) - terms.amax) * terms.inverse_sum;
        gradients_(i, j) = scores_(i, j) * (gradients_(i, j) - terms.delta);
      }
    }
  }

  // Likewise, but `gradients_` is that of scale * q.k.
  void DifferentiateProducts(bool adds_to_bias) {
    DifferentiateScores();
    for (int i = 0; adds_to_bias && i < rows_.size(); ++i) AddToBiasGradient(i);
    if (variant_.has_soft_cap) gradients_.array() *= slopes_.array();
  }

  void AddToBiasGradient(int i) const {
    const auto& backward = arguments_.backward;
    const int64_t first = OffsetIn(backward.dbias_strides, i, FirstColumn());
    const Range seen = SeenColumns(i);
    for (int j = seen.begin; j < seen.end; ++j) {
      const int64_t position = first + j * backward.dbias_strides.column;
      if (backward.dbias_sums == nullptr) {
        Store(variant_.bias_dtype, backward.dbias, position, gradients_(i, j));
      } else {
        std::atomic_ref(backward.dbias_sums[position])
            .fetch_add(gradients_(i, j), std::memory_order_relaxed);
      }
    }
  }

  const Variant& variant_;
  const Arguments& arguments_;
  Overseer& overseer_;
  int64_t key_head_ = 0;
  Sequence sequence_ = {};
  Range rows_ = {};
  Range keys_ = {};
  Matrix q_, k_, v_, dout_, scores_, slopes_, gradients_, sums_, value_sums_;
};

template <typename P>
class BlocksPlan : public PlanOf<P> {
 public:
  explicit BlocksPlan(ThreadPool& threads) : threads_(threads) {}

 protected:
  // Runs `task` on each block of the queries' rows, or of the keys.
  void RunTasks(const P& problem, const Arguments& arguments, Overseer& overseer, bool of_queries,
                void (Worker::*task)(Range)) const {
    const Sequences& sequences = arguments.sequences;
    const Side& side = of_queries ? sequences.queries : sequences.keys;
    const int unit = of_queries ? arguments.group : 1;
    if (side.size * unit == 0) return;
    const int64_t blocks = side.TileCount(unit, kBlock);
    const int64_t task_scores =
        std::min(side.size * unit, kBlock) *
        ((of_queries ? sequences.keys : sequences.queries).size + int64_t{1});
    const auto run = [&](int64_t begin, int64_t end) {
      Worker worker(problem.variant, arguments, overseer);
      for (int64_t number = begin; number < end && overseer.GoOn(); ++number) {
        const TilePlace place = side.FindTile(number % blocks, unit, kBlock);
        const Range rows = {0, side.SpanOf(place.sequence).extent * unit};
        if (place.first_row >= rows.end) continue;
        worker.Select(number / blocks, sequences[place.sequence]);
        (worker.*task)(rows.Within({place.first_row, place.first_row + kBlock}));
      }
    };
    threads_.ParallelFor(arguments.key_heads * blocks, CeilDiv(kGrainScores, task_scores), run);
  }

 private:
  ThreadPool& threads_;
};

struct ForwardPlan final : BlocksPlan<AttentionProblem> {
  using BlocksPlan::BlocksPlan;

  absl::Status Run(const AttentionProblem& problem, const Launch& launch) const override {
    ReportFaults(problem.CheckOf(launch));
    RunTasks(problem, problem.Bind(launch), launch.overseer, true, &Worker::Attend);
    return absl::OkStatus();
  }
};

struct BackwardPlan final : BlocksPlan<AttentionBackwardProblem> {
  using BlocksPlan::BlocksPlan;

  int64_t WorkspaceBytes(const AttentionBackwardProblem& problem) const override {
    return problem.WorkspaceBytes();
  }

  absl::Status Run(const AttentionBackwardProblem& problem, const Launch& launch) const override {
    ReportFaults(problem.CheckOf(launch));
    const Arguments arguments = problem.Bind(launch);
    KW_RETURN_IF_ERROR(problem.ClearBiasGradient(arguments, launch.stream));
    RunTasks(problem, arguments, launch.overseer, true, &Worker::DifferentiateQueries);
    RunTasks(problem, arguments, launch.overseer, false, &Worker::DifferentiateKeys);
    const auto& backward = arguments.backward;
    for (int64_t i = 0; problem.bias_broadcasts && i < backward.dbias_elements; ++i) {
      Store(problem.variant.bias_dtype, backward.dbias, i,
            static_cast<float>(backward.dbias_sums[i]));
    }
    return absl::OkStatus();
  }
};

struct AppendPlan final : PlanOf<AppendToCacheProblem> {
  absl::Status Run(const AppendToCacheProblem& problem, const Launch& launch) const override {
    const SequenceCheck check = problem.CheckOf(launch);
    ReportFaults(check);
    const Sequences& sequences = check.sequences;
    for (int64_t number = 0; number < sequences.count() && problem.heads > 0; ++number) {
      const Sequence sequence = sequences[number];
      for (int token = 0; token < sequence.queries.length && launch.overseer.GoOn(); ++token) {
        const Slot slot = sequences.FindNewKey(sequence, token);
        for (int64_t head = 0; slot.exists && head < problem.heads; ++head) {
          std::memcpy(
              launch.output<std::byte>(0) + problem.cache.Offset(slot.batch, head, slot.row),
              launch.input<std::byte>(kNewInput) +
                  problem.tokens.Offset(sequence.queries.batch, head,
                                        sequence.queries.start + token),
              problem.row_bytes);
        }
      }
    }
    return absl::OkStatus();
  }
};

}  // namespace
}  // namespace attention::general

PlanOr PlanAttentionOnCpu(const AttentionProblem& /*problem*/, const CpuContext& context) {
  return std::make_unique<attention::general::ForwardPlan>(context.threads);
}

PlanOr PlanAttentionBackwardOnCpu(const AttentionBackwardProblem& /*problem*/,
                                  const CpuContext& context) {
  return std::make_unique<attention::general::BackwardPlan>(context.threads);
}

PlanOr PlanAppendToCacheOnCpu(const AppendToCacheProblem& /*problem*/,
                              const CpuContext& /*context*/) {
  return std::make_unique<attention::general::AppendPlan>();
}

}  // namespace kernelwire
