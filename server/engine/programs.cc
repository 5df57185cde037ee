#include "server/engine/programs.h"

#include "server/engine/tensor.h"

namespace kernelwire {
namespace {

// About what a step of a schedule takes with its problem, apart from a large descriptor.
constexpr int64_t kStepBytes = 4 * kKiB;
// A few bytes of options may stand for such a descriptor, but all of it is in the plan's key,
// packed up to this much tighter.
constexpr int64_t kBytesPerKeyByte = 4;

absl::Status Build(const v1::Program& program, int max_items, GraphBuilder& builder) {
  KW_RETURN_IF_ERROR(CheckCount(program.parameters_size(), "parameters", max_items));
  for (const v1::Parameter& parameter : program.parameters()) {
    const auto add = [&]() -> absl::Status {
      KW_ASSIGN_OR_RETURN(const TensorType type, ParseTensorType(parameter.type()));
      return builder.AddInput(parameter.name(),
                              {.dtype = type.dtype, .layout = Layout::RowMajor(type.shape)},
                              parameter.weak());
    };
    if (const absl::Status status = add(); !status.ok()) {
      return WithContext(status, absl::StrCat("parameter ", Quoted(parameter.name())));
    }
  }
  return builder.AddSteps();
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Program>> Program::Create(Tenant& tenant, v1::Program message,
                                                               int max_items) {
  KW_RETURN_IF_ERROR(tenant.CheckHandleRoom());
  std::shared_ptr<const Program> program(new Program(tenant, std::move(message)));
  const int64_t limit = tenant.quotas.program_bytes;
  if (const int64_t held = tenant.program_bytes; held > limit) {
    const absl::Status status =
        ResourceExhausted("the program takes ", program->bytes_, " bytes, which makes ", held,
                          " for the tenant, but the limit is ", limit, " (--tenant_program_mib)");
    return program->bytes_ <= limit ? MarkRetryable(status) : status;
  }
  GraphBuilder builder(program->steps(), max_items, /*keep_unused=*/false);
  KW_RETURN_IF_ERROR(Build(program->message_, max_items, builder));
  return program;
}

Program::Program(Tenant& tenant, v1::Program message)
    : tenant_(tenant), message_(std::move(message)), bytes_(message_.SpaceUsedLong()) {
  tenant_.program_bytes += bytes_;
}

absl::StatusOr<v1::DescribeProgramResponse> DescribeProgram(const v1::Program& program,
                                                            int max_items) {
  GraphBuilder builder(program.steps(), max_items, /*keep_unused=*/false);
  KW_RETURN_IF_ERROR(Build(program, max_items, builder));
  v1::DescribeProgramResponse response;
  for (const v1::Step& step : program.steps()) {
    for (const std::string& name : step.outputs()) {
      KW_ASSIGN_OR_RETURN(const graph::Term term, builder.Find(name));
      v1::Parameter& value = *response.add_values();
      value.set_name(name);
      value.set_weak(term.weak);
      SetTensorType({term.dtype(), term.shape()}, *value.mutable_type());
    }
  }
  return response;
}

std::shared_ptr<const Schedule> ScheduleCache::Find(const std::string& key) {
  const MutexLock lock(mutex_);
  const Entry* const entry = entries_.Find(key);
  return entry == nullptr ? nullptr : entry->schedule;
}

void ScheduleCache::Insert(std::string key, int64_t option_bytes,
                           std::shared_ptr<const Schedule> schedule) {
  int64_t bytes = std::ssize(key) + option_bytes + kStepBytes;
  for (const Step& step : schedule->steps) {
    bytes += kStepBytes + kBytesPerKeyByte * std::ssize(step.problem->PlanKey());
  }
  // Destroyed after the lock.
  std::vector<Entry> evicted;
  const MutexLock lock(mutex_);
  if (entries_.Insert(std::move(key), {std::move(schedule), bytes})) bytes_ += bytes;
  while (bytes_ > kCapacityBytes) bytes_ -= evicted.emplace_back(entries_.PopOldest()).bytes;
}

}  // namespace kernelwire
