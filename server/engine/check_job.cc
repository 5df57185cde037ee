#include "server/engine/check_job.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_set.h"
#include "server/engine/donations.h"
#include "server/program/lower.h"

namespace kernelwire {
namespace {

using Role = Slot::Role;

constexpr int kMaxRepeats = 10'000;
// What has been enqueued on a stream cannot be cancelled.
constexpr double kMaxSleepSeconds = 60;
constexpr size_t kMaxCachedStepBytes = kKiB;

absl::Status CheckOptions(const v1::RunRequest& request, int max_items) {
  if (std::isnan(request.timeout_seconds()) || request.timeout_seconds() < 0) {
    return InvalidArgument("timeout_seconds is ", request.timeout_seconds(),
                           ", but must not be negative");
  }
  if (request.max_inline_bytes() < 0) {
    return InvalidArgument("max_inline_bytes is ", request.max_inline_bytes(),
                           ", but must not be negative");
  }
  const int repeats = request.benchmark().repeats();
  if (request.has_benchmark() && (repeats < 1 || repeats > kMaxRepeats)) {
    return InvalidArgument("repeats is ", repeats, ", but must be from 1 to ", kMaxRepeats);
  }
  const v1::Job& job = request.job();
  if (!job.program().empty() && !job.steps().empty()) {
    return InvalidArgument("the job has both steps and a program");
  }
  KW_RETURN_IF_ERROR(CheckCount(job.inputs_size(), "inputs", max_items));
  return CheckCount(job.outputs_size(), "outputs", max_items);
}

// Narrows `value`, a whole tensor, to a view of it.
absl::Status ApplyView(const v1::View& view, Value& value) {
  KW_RETURN_IF_ERROR(CheckShape(view.shape()));
  Layout layout{Dims(view.shape().begin(), view.shape().end()),
                Dims(view.strides().begin(), view.strides().end())};
  KW_RETURN_IF_ERROR(layout.CheckWithin(view.offset(), value.layout.elements()));
  // Strides that address nothing passed unchecked, so operations must not see them.
  const bool empty = layout.elements() == 0;
  const Layout row_major = Layout::RowMajor(layout.shape);
  for (int axis = 0; axis < layout.rank(); ++axis) {
    if (empty || layout.shape[axis] == 1) layout.strides[axis] = row_major.strides[axis];
  }
  value.offset_bytes = empty ? 0 : view.offset() * SizeOf(value.dtype);
  value.layout = std::move(layout);
  return absl::OkStatus();
}

// Adds the name of an input or an output to its error.
absl::Status About(const absl::Status& status, absl::string_view kind, const std::string& name) {
  return status.ok() ? status : WithContext(status, absl::StrCat(kind, " ", Quoted(name)));
}

class JobChecker {
 public:
  JobChecker(Job& job, HandleStore& handles, const JobRules& rules)
      : job_(job), request_(job.request.job()), handles_(handles), rules_(rules) {}

  absl::Status Check(ScheduleCache& schedules) {
    KW_RETURN_IF_ERROR(CheckOptions(job_.request, rules_.max_items));
    job_.slots.reserve(request_.inputs_size() + request_.outputs_size() + 2);
    if (std::ranges::any_of(request_.inputs(), &v1::Input::donate)) {
      const MutexLock lock(handles_.donors_mutex());
      KW_RETURN_IF_ERROR(AddInputs());
    } else {
      KW_RETURN_IF_ERROR(AddInputs());
    }
    KW_RETURN_IF_ERROR(CheckDonations());
    KW_ASSIGN_OR_RETURN(job_.schedule, request_.program().empty() ? OwnSchedule(schedules)
                                                                  : ProgramSchedule(schedules));
    const double sleep = job_.schedule->sleep_seconds * (job_.request.benchmark().repeats() + 1);
    if (sleep > kMaxSleepSeconds) {
      return InvalidArgument("the job sleeps for ", sleep, " seconds in all, but the limit is ",
                             kMaxSleepSeconds);
    }
    AddMemory();
    for (int i = 0; i < request_.outputs_size(); ++i) {
      const v1::Output& output = request_.outputs(i);
      KW_RETURN_IF_ERROR(
          About(AddOutput(output, job_.schedule->outputs[i].slot), "output", output.name()));
    }
    job_.steps.resize(job_.schedule->steps.size());
    return absl::OkStatus();
  }

 private:
  using ScheduleOr = absl::StatusOr<std::shared_ptr<const Schedule>>;

  absl::Status AddInputs() {
    for (const v1::Input& input : request_.inputs()) {
      KW_RETURN_IF_ERROR(About(AddInput(input), "input", input.name()));
    }
    return absl::OkStatus();
  }

  absl::Status AddInput(const v1::Input& input) {
    Slot& slot = job_.slots.emplace_back(Slot{.role = Role::kResident});
    TensorType type;
    if (input.has_tensor() && !input.donate()) {
      KW_ASSIGN_OR_RETURN(type, ParseTensorType(input.tensor()));
      KW_RETURN_IF_ERROR(CheckDataSize(type, input.tensor().data().size()));
      slot.role = Role::kInline;
      slot.inline_data = input.tensor().data().data();
      job_.inline_bytes += type.bytes();
    } else if (!input.has_handle()) {
      return InvalidArgument(input.donate() ? "only a handle can be donated"
                                            : "it has neither a tensor nor a handle");
    } else if (input.donate()) {
      if (job_.donations == nullptr)
        job_.donations = std::make_shared<Donations>(handles_, *job_.tenant);
      KW_ASSIGN_OR_RETURN(type, job_.donations->Add(input.handle()));
      slot.donated = true;
    } else {
      KW_ASSIGN_OR_RETURN(slot.resident, handles_.FindTensor(*job_.tenant, input.handle()));
      type = slot.resident->type;
    }
    slot.bytes = type.bytes();
    Value& value =
        inputs_.emplace_back(Value{.dtype = type.dtype, .layout = Layout::RowMajor(type.shape)});
    if (input.has_view()) KW_RETURN_IF_ERROR(ApplyView(input.view(), value));
    overwritable_.push_back(slot.donated && !input.has_view());
    return absl::OkStatus();
  }

  absl::Status CheckDonations() const {
    if (job_.donations == nullptr) return absl::OkStatus();
    if (job_.request.has_benchmark())
      return InvalidArgument("a benchmark cannot repeat a donation");
    for (int i = 0; i < request_.inputs_size(); ++i) {
      if (job_.slots[i].resident == nullptr || !job_.donations->Has(*job_.slots[i].resident))
        continue;
      return About(InvalidArgument("another input donates the tensor"), "input",
                   request_.inputs(i).name());
    }
    return absl::OkStatus();
  }

  ScheduleOr ProgramSchedule(ScheduleCache& schedules) const {
    KW_ASSIGN_OR_RETURN(const std::shared_ptr<const Program> program,
                        handles_.FindProgram(*job_.tenant, request_.program()));
    return CachedSchedule(schedules, "program " + request_.program(), program->steps(),
                          program->bytes(), /*keep_unused=*/false);
  }

  // A single short step is likely to come again. Tenants share no entries, whose speed would tell.
  ScheduleOr OwnSchedule(ScheduleCache& schedules) const {
    const Steps& steps = request_.steps();
    if (steps.size() != 1 || steps[0].ByteSizeLong() > kMaxCachedStepBytes) {
      return MakeSchedule(steps, /*keep_unused=*/true);
    }
    std::string key =
        absl::StrCat(reinterpret_cast<uintptr_t>(job_.tenant), " ", steps[0].GetCachedSize(), ":");
    steps[0].AppendToString(&key);
    return CachedSchedule(schedules, std::move(key), steps, 0, /*keep_unused=*/true);
  }

  // `key` names the steps, whose options take `option_bytes`.
  ScheduleOr CachedSchedule(ScheduleCache& schedules, std::string key, const Steps& steps,
                            int64_t option_bytes, bool keep_unused) const {
    const auto append = [&](absl::Span<const int64_t> numbers) {
      key.append(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int64_t));
    };
    append({request_.inputs_size()});
    for (int i = 0; i < request_.inputs_size(); ++i) {
      const v1::Input& input = request_.inputs(i);
      const Value& value = inputs_[i];
      append({std::ssize(input.name()), static_cast<int64_t>(value.dtype), input.weak(),
              overwritable_[i], value.offset_bytes, value.layout.rank()});
      append(value.layout.shape);
      append(value.layout.strides);
      key += input.name();
    }
    for (const v1::Output& output : request_.outputs()) {
      append({std::ssize(output.name())});
      key += output.name();
    }
    if (std::shared_ptr<const Schedule> schedule = schedules.Find(key)) return schedule;
    ScheduleOr schedule = MakeSchedule(steps, keep_unused);
    if (schedule.ok()) schedules.Insert(std::move(key), option_bytes, *schedule);
    return schedule;
  }

  ScheduleOr MakeSchedule(const Steps& steps, bool keep_unused) const {
    GraphBuilder builder(steps, rules_.max_items, keep_unused);
    for (int i = 0; i < request_.inputs_size(); ++i) {
      const v1::Input& input = request_.inputs(i);
      KW_RETURN_IF_ERROR(
          About(builder.AddInput(input.name(), inputs_[i], input.weak()), "input", input.name()));
    }
    KW_RETURN_IF_ERROR(builder.AddSteps());
    absl::InlinedVector<int, 4> outputs;
    absl::flat_hash_set<absl::string_view> listed;
    for (const v1::Output& output : request_.outputs()) {
      const absl::StatusOr<graph::Term> term = builder.Find(output.name());
      KW_RETURN_IF_ERROR(About(term.status(), "output", output.name()));
      if (request_.outputs_size() > 1 && !listed.insert(output.name()).second) {
        return About(InvalidArgument("it is listed twice"), "output", output.name());
      }
      outputs.push_back(term->id);
    }
    KW_ASSIGN_OR_RETURN(Schedule schedule, Lower(builder.graph(), outputs, overwritable_));
    schedule.sleep_seconds = builder.sleep_seconds();
    return std::make_shared<Schedule>(std::move(schedule));
  }

  void AddMemory() {
    for (const Schedule::Memory& memory : job_.schedule->memory) {
      const bool shared = rules_.share_memory && memory.arena_offset != Schedule::Memory::kOwn;
      job_.AddSlot(shared ? Role::kIntermediate : Role::kScratch, memory.bytes);
      job_.slots.back().offset = memory.arena_offset;
    }
    job_.arena = job_.AddSlot(Role::kScratch, rules_.share_memory ? job_.schedule->arena_bytes : 0);
  }

  absl::Status AddOutput(const v1::Output& output, int number) {
    Slot& slot = job_.slots[number];
    const int64_t returned = job_.returned_bytes + slot.bytes;
    const int64_t wanted = job_.request.max_inline_bytes();
    if (output.keep() || (wanted > 0 && returned > std::min(wanted, rules_.max_returned_bytes))) {
      slot.role = Role::kKept;
    } else if (returned > rules_.max_returned_bytes) {
      return ResourceExhausted("the reply would have ", returned, " bytes, but the limit is ",
                               rules_.max_returned_bytes,
                               " (--max_message_mib); keep the output and use ReadTensor");
    } else {
      slot.role = Role::kReturned;
      job_.returned_bytes = returned;
    }
    return absl::OkStatus();
  }

  Job& job_;
  const v1::Job& request_;
  HandleStore& handles_;
  const JobRules rules_;
  absl::InlinedVector<Value, 4> inputs_;
  absl::InlinedVector<bool, 16> overwritable_;
};

}  // namespace

absl::Status CheckJob(Job& job, HandleStore& handles, ScheduleCache& schedules,
                      const JobRules& rules) {
  return JobChecker(job, handles, rules).Check(schedules);
}

}  // namespace kernelwire
