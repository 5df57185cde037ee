// A search by steepest descent, in which a step changes one setting.
#include "kernels/tile/cuda/tuner.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <limits>

#include "absl/cleanup/cleanup.h"
#include "kernels/runtime/cuda/stream.h"
#include "kernels/runtime/mutex.h"
#include "kernels/runtime/status.h"
#include "kernels/runtime/version.h"

namespace kernelwire::tile {
namespace {

// It comes out of the headroom, for one candidate at a time.
constexpr int64_t kMaxScratchBytes = kGiB;
constexpr size_t kMaxCandidates = 24;
constexpr std::chrono::seconds kTuningTime(30);
// After one that warms the caches up. The fastest counts, since other jobs share the card.
constexpr int kRepeats = 3;
// Less is within the noise.
constexpr double kLeastGain = 1.02;

// Zeros with the call's strides and alignments.
struct Scratch {
  explicit Scratch(const TileProblem& problem) {
    for (size_t i = 0; i < problem.call.tensors.size(); ++i) {
      const auto& [layout, alignment] = problem.call.tensors[i];
      const int element = SizeOf(problem.definition.parameters[i].dtype);
      int64_t below = 0;
      int64_t above = element;
      for (int axis = 0; axis < layout.rank() && layout.elements() > 0; ++axis) {
        const int64_t reach = (layout.shape[axis] - 1) * layout.strides[axis] * element;
        (reach < 0 ? below : above) += std::abs(reach);
      }
      offsets.push_back(RoundUp(bytes + below, kAllocationAlignment) + alignment);
      bytes = offsets.back() + above;
    }
  }

  std::vector<int64_t> offsets;
  int64_t bytes = 0;
};

absl::StatusOr<double> Time(const TileProblem& problem, const Variant& variant) {
  static Mutex one_at_a_time;
  const MutexLock lock(one_at_a_time);
  KW_ASSIGN_OR_RETURN(const std::unique_ptr<CudaStream> stream, CudaStream::Create());
  std::array<std::unique_ptr<Event>, 1 + kRepeats> ends;
  for (std::unique_ptr<Event>& end : ends) {
    KW_ASSIGN_OR_RETURN(end, stream->CreateEvent());
  }
  const Scratch scratch(problem);
  void* memory = nullptr;
  KW_RETURN_IF_CUDA_ERROR(cudaMallocAsync(&memory, scratch.bytes, stream->native()));
  const absl::Cleanup release = [&] {
    cudaFreeAsync(memory, stream->native());
    stream->Wait().IgnoreError();
  };
  KW_RETURN_IF_ERROR(stream->Fill(memory, 0, scratch.bytes));
  std::vector<void*> addresses;
  addresses.reserve(scratch.offsets.size());
  for (const int64_t offset : scratch.offsets)
    addresses.push_back(static_cast<char*>(memory) + offset);
  const std::vector<int64_t> values = *variant.kernel.quantities.Evaluate(problem.call.Inputs());
  // Back to back, so that the time which the host takes to launch one is not counted.
  for (const std::unique_ptr<Event>& end : ends) {
    KW_RETURN_IF_ERROR(variant.Launch(values, addresses, stream->native()));
    KW_RETURN_IF_ERROR(stream->Record(*end));
  }
  KW_RETURN_IF_ERROR(stream->Wait());
  double fastest = std::numeric_limits<double>::infinity();
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    KW_ASSIGN_OR_RETURN(const double seconds, ends[repeat + 1]->SecondsSince(*ends[repeat]));
    fastest = std::min(fastest, seconds);
  }
  return fastest;
}

class Search {
 public:
  Search(const TileProblem& problem, const Variant& first, double seconds,
         const CudaContext& context)
      : problem_(problem),
        context_(context),
        best_(first),
        seconds_(seconds),
        tried_{first.settings} {}

  absl::StatusOr<Variant> Run() && {
    for (size_t group = 0; group < kGroups;) {
      const double before = seconds_;
      const std::array<std::vector<Settings>, kGroups> neighbours = Neighbours();
      for (const Settings& settings : neighbours[group]) KW_RETURN_IF_ERROR(Try(settings));
      group = seconds_ < before ? 0 : group + 1;
    }
    return std::move(best_);
  }

 private:
  static constexpr size_t kGroups = 3;

  // The best's, with the likeliest group first, because the time may end before the search does.
  // A whole group is timed before a step is taken: to double one side for as long as that helps
  // leads to narrow tiles that spill, and one of those can take all of the time to compile.
  std::array<std::vector<Settings>, kGroups> Neighbours() const {
    const size_t warps = best_.settings.symbols.size();
    const size_t stages = warps + 1;
    std::vector<Settings> larger;
    std::vector<Settings> smaller;
    for (size_t symbol = 0; symbol < warps; ++symbol) {
      larger.push_back(Turned(symbol, true));
      smaller.push_back(Turned(symbol, false));
    }
    smaller.push_back(Turned(warps, false));
    return {larger, {Turned(warps, true), Turned(stages, true), Turned(stages, false)}, smaller};
  }

  // The knobs are the symbols, the warps and the stages. One that cannot turn gives the best again.
  Settings Turned(size_t knob, bool up) const {
    Settings settings = best_.settings;
    const auto turned = [&](int64_t value, int64_t least, int64_t most) {
      return std::clamp(up ? 2 * value : value / 2, least, most);
    };
    if (knob < settings.symbols.size()) {
      const Symbol& symbol = problem_.definition.symbols[knob];
      if (!symbol.open) return settings;
      settings.symbols[knob] =
          turned(settings.symbols[knob], symbol.lower_bound, symbol.upper_bound);
    } else if (knob == settings.symbols.size()) {
      const auto warps = static_cast<int>(turned(best_.generated.warps, 1, kMaxWarps));
      if (problem_.warps == 0 && warps != best_.generated.warps) settings.warps = warps;
    } else if (problem_.stages == 0 && best_.generated.stages > 1) {
      settings.stages = std::clamp(best_.generated.stages + (up ? 1 : -1), 2, kMaxStages);
    }
    return settings;
  }

  absl::Status Try(const Settings& settings) {
    if (std::ranges::count(tried_, settings) > 0 || tried_.size() == kMaxCandidates ||
        std::chrono::steady_clock::now() > deadline_) {
      return absl::OkStatus();
    }
    tried_.push_back(settings);
    absl::StatusOr<Variant> candidate = Variant::Make(problem_, settings, context_);
    const absl::StatusOr<double> seconds =
        candidate.ok() ? Time(problem_, *candidate) : candidate.status();
    if (absl::IsUnavailable(seconds.status())) return seconds.status();
    if (seconds.ok() && *seconds * kLeastGain < seconds_) {
      best_ = *std::move(candidate);
      seconds_ = *seconds;
    }
    return absl::OkStatus();
  }

  const TileProblem& problem_;
  const CudaContext& context_;
  Variant best_;
  double seconds_;
  std::vector<Settings> tried_;
  const std::chrono::steady_clock::time_point deadline_ =
      std::chrono::steady_clock::now() + kTuningTime;
};

// The disk cache holds the symbols, the warps and the stages as 64-bit words.
std::string Encode(const Settings& settings) {
  std::vector<int64_t> words = settings.symbols;
  words.insert(words.end(), {settings.warps, settings.stages});
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
}

Settings Decode(const std::string& bytes, const TileProblem& problem) {
  Settings settings{problem.call.symbols};
  std::vector<int64_t> words(settings.symbols.size() + 2);
  std::memcpy(words.data(), bytes.data(), std::min(bytes.size(), words.size() * sizeof(int64_t)));
  for (size_t i = 0; i < settings.symbols.size(); ++i) {
    if (problem.definition.symbols[i].open) settings.symbols[i] = words[i];
  }
  settings.warps = static_cast<int>(words.end()[-2]);
  settings.stages = static_cast<int>(words.back());
  return settings;
}

}  // namespace

absl::StatusOr<Tuning> Tune(const TileProblem& problem, const Variant& first,
                            const CudaContext& context) {
  const std::string key =
      absl::StrCat(kVersion, " tuning on ", context.properties.name, "\n", problem.key);
  Tuning tuning{.how = "skipped"};
  absl::StatusOr<Variant> best = first;
  if (const std::optional<std::string> cached = context.jit.cache().Find(key)) {
    const Settings settings = Decode(*cached, problem);
    if (settings != first.settings) best = Variant::Make(problem, settings, context);
    if (best.ok()) tuning.how = "cached";
  } else if (first.kernel.quantities.value(first.kernel.programs) > 0 &&
             Scratch(problem).bytes <= kMaxScratchBytes) {
    const absl::StatusOr<double> seconds = Time(problem, first);
    best = seconds.ok() ? Search(problem, first, *seconds, context).Run() : seconds.status();
    if (best.ok()) {
      context.jit.cache().Store(key, Encode(best->settings));
      tuning.how = "timed";
    }
  }
  if (absl::IsUnavailable(best.status())) return best.status();
  if (best.ok() && best->settings != first.settings) tuning.best = *std::move(best);
  return tuning;
}

}  // namespace kernelwire::tile
