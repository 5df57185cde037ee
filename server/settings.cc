#include "server/settings.h"

#include <algorithm>
#include <cstdlib>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/reflection.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/match.h"
#include "kernels/runtime/version.h"
#include "server/flag_sources.h"
#include "server/logging.h"

ABSL_FLAG(std::string, listen, "127.0.0.1:50051",
          "Where to serve gRPC: HOST:PORT, where port 0 takes a free one, or unix:PATH.");
ABSL_FLAG(std::string, metrics_listen, "127.0.0.1:9464",
          "Where to serve /metrics, /livez and /readyz: HOST:PORT. Empty turns it off.");
ABSL_FLAG(bool, insecure, false,
          "Allow --listen beyond loopback without both TLS and authentication.");
ABSL_FLAG(std::string, tls_cert, "",
          "The server's certificate chain, in PEM. Changes are picked up.");
ABSL_FLAG(std::string, tls_key, "", "The unencrypted private key of --tls_cert, in PEM.");
ABSL_FLAG(std::string, tls_client_ca, "",
          "Mutual TLS: clients need a certificate signed by one of these, in PEM. Without "
          "--token_file, its common name is the tenant.");
ABSL_FLAG(std::string, token_file, "",
          "Calls need a bearer token from this file, whose lines are TENANT TOKEN. Changes are "
          "picked up.");
ABSL_FLAG(std::string, ready_file, "",
          "Once serving, write the addresses and the back end to this file as a line of JSON.");
ABSL_FLAG(bool, stop_with_stdin, false,
          "Stop when standard input closes, as it does when the parent process dies.");
ABSL_FLAG(double, drain_seconds, 30,
          "How long accepted jobs and reads may go on after SIGTERM or SIGINT.");
ABSL_FLAG(double, stall_seconds, 0,
          "Give the device up, and exit, if work on it gets no further for this long. 0 takes 120, "
          "or 3600 on the CPU back end.");
ABSL_FLAG(std::string, log_format, "text", "text or json.");
ABSL_FLAG(std::string, log_level, "info", "debug (a line for each job), info, warning or error.");

ABSL_FLAG(std::string, device, "auto",
          "The back end: cuda, cpu, or auto for cuda where there is a usable GPU.");
ABSL_FLAG(bool, portable_kernels, false,
          "Use only what compute capability 8.0 has, even on a later card.");
ABSL_FLAG(int, cpu_threads, 0, "Threads of the CPU back end. 0 takes one for each core.");
ABSL_FLAG(int, streams, 4, "How many jobs, or batches of small jobs, are on the device at once.");
ABSL_FLAG(int64_t, poll_microseconds, 2000,
          "How long the CUDA back end polls for the next job before it sleeps.");

ABSL_FLAG(int64_t, device_memory_mib, 0,
          "The device pool's budget. 0 takes the card's free memory less --headroom_mib, or half "
          "of the machine's or the container's memory on the CPU back end.");
ABSL_FLAG(int64_t, headroom_mib, 2048,
          "What the default budget leaves for CUDA's libraries and for loaded kernels.");
ABSL_FLAG(int64_t, host_memory_mib, 256, "The pinned host pool's budget.");
ABSL_FLAG(int64_t, shared_memory_mib, 0,
          "The budget for memory shared with clients on this host. 0 turns that off.");
ABSL_FLAG(bool, pool_memory, true,
          "Off, for a memory checker, every buffer is an exact allocation, so that it sees "
          "overruns, and CUDA's plans are made one at a time.");
ABSL_FLAG(bool, poison_memory, false, "Fill outputs and workspaces with NaN before each job.");

ABSL_FLAG(int64_t, max_queued_jobs, 4096, "The most jobs that may wait.");
ABSL_FLAG(int64_t, max_queued_mib, 1024, "The most inline input that waiting jobs may hold.");
ABSL_FLAG(int64_t, max_message_mib, 128, "The largest request, and the most data in one reply.");
ABSL_FLAG(int64_t, max_message_fields, 1'000'000, "The most fields in a request, at all depths.");
ABSL_FLAG(int, max_job_items, 4096, "The most inputs, steps or outputs of a job.");
ABSL_FLAG(int64_t, network_memory_mib, 0,
          "What gRPC may hold of messages on their way. 0 takes eight times --max_message_mib, or "
          "1024 if that is more.");
ABSL_FLAG(double, lease_seconds, 60, "How long a handle lives with no use and no renewal.");

ABSL_FLAG(int64_t, tenant_memory_mib, 0,
          "The most device memory that one tenant may hold. 0 sets no quota.");
ABSL_FLAG(int64_t, tenant_queued_jobs, 0,
          "The most jobs of one tenant that may wait. 0 sets no quota.");
ABSL_FLAG(int64_t, tenant_queued_mib, 0,
          "The most inline input that one tenant's waiting jobs may hold. 0 sets no quota.");
ABSL_FLAG(double, tenant_compile_seconds, 0,
          "How much compile time one tenant may use in a minute. 0 sets no quota.");
ABSL_FLAG(int64_t, tenant_handles, 1'000'000, "The most handles that one tenant may hold.");
ABSL_FLAG(int64_t, tenant_program_mib, 256,
          "The most host memory that one tenant's programs may take.");
ABSL_FLAG(int64_t, tenant_unread_mib, 2048,
          "The most that one tenant's clients may leave unread of their replies.");

ABSL_FLAG(std::string, cache_dir, "auto",
          "Where compiled kernels outlive the process. auto is kernelwire in $XDG_CACHE_HOME or "
          "~/.cache, and empty turns it off.");
ABSL_FLAG(int64_t, cache_mib, 1024, "The most that --cache_dir may hold.");
ABSL_FLAG(int64_t, plan_cache_entries, 1024, "How many plans stay loaded.");
ABSL_FLAG(std::vector<std::string>, precompile, {},
          "Files from Python's Kernel.save, with commas between them. Each is compiled, tuned and "
          "run once on zeros before the server listens.");
ABSL_FLAG(std::string, export_kernel, "",
          "Do not serve, but write the tile kernel of this file from Kernel.save beside it, as a "
          ".cu file and a C header.");

namespace kernelwire {
namespace {

// A pebibyte, in MiB.
constexpr int64_t kMaxMib = int64_t{1} << 30;
constexpr double kYearSeconds = 365 * 24 * 3600;

// Reads numeric flags, and keeps the first that is out of its range.
class RangeChecker {
 public:
  template <typename T>
  T Get(const absl::Flag<T>& flag, std::type_identity_t<T> lowest,
        std::type_identity_t<T> highest) {
    const T value = absl::GetFlag(flag);
    if (value >= lowest && value <= highest) return value;
    status_.Update(InvalidArgument("--", absl::GetFlagReflectionHandle(flag).Name(), " is ", value,
                                   ", but must be from ", lowest, " to ", highest));
    return lowest;
  }
  int64_t Bytes(const absl::Flag<int64_t>& flag, int64_t lowest = 0, int64_t highest = kMaxMib) {
    return Get(flag, lowest, highest) * kMiB;
  }

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

Quotas ReadQuotas(RangeChecker& numbers) {
  const auto or_unlimited = [](int64_t quota) { return quota == 0 ? kUnlimited : quota; };
  return {.memory_bytes = or_unlimited(numbers.Bytes(FLAGS_tenant_memory_mib)),
          .queued_jobs = or_unlimited(numbers.Get(FLAGS_tenant_queued_jobs, 0, 10'000'000)),
          .queued_bytes = or_unlimited(numbers.Bytes(FLAGS_tenant_queued_mib)),
          .handles = numbers.Get(FLAGS_tenant_handles, 1, 1'000'000'000),
          .program_bytes = numbers.Bytes(FLAGS_tenant_program_mib),
          .unread_bytes = numbers.Bytes(FLAGS_tenant_unread_mib, 1),
          .compile_time = FromSeconds(numbers.Get(FLAGS_tenant_compile_seconds, 0, 3600))};
}

std::string CacheDirectory() {
  std::string chosen = absl::GetFlag(FLAGS_cache_dir);
  if (chosen != "auto") return chosen;
  const char* const cache_home = std::getenv("XDG_CACHE_HOME");
  if (cache_home != nullptr && *cache_home != '\0') return absl::StrCat(cache_home, "/kernelwire");
  const char* const home = std::getenv("HOME");
  return home == nullptr ? "" : absl::StrCat(home, "/.cache/kernelwire");
}

void DescribeProgram() {
  absl::SetProgramUsageMessage(
      "runs tensor-product, attention, NUFFT and gather-reduce jobs on one GPU, over gRPC.\n"
      "A flag may also be a line of --flagfile=FILE, or the variable KERNELWIRE_<FLAG IN "
      "CAPITALS>.");
  absl::FlagsUsageConfig usage;
  usage.contains_help_flags = [](absl::string_view file) {
    return absl::EndsWith(file, "settings.cc");
  };
  usage.normalize_filename = [](absl::string_view path) {
    return std::string(path.substr(path.rfind('/') + 1));
  };
  usage.version_string = [] { return absl::StrCat("kernelwire-server ", kVersion, "\n"); };
  absl::SetFlagsUsageConfig(usage);
}

}  // namespace

absl::StatusOr<Settings> ParseSettings(int argc, char** argv) {
  DescribeProgram();
  KW_RETURN_IF_ERROR(SetFlagsFromEnvironment("settings.cc"));
  KW_ASSIGN_OR_RETURN(std::vector<std::string> expanded, ExpandFlagFiles(argc, argv));
  std::vector<char*> words(expanded.size());
  std::ranges::transform(expanded, words.begin(), [](std::string& word) { return word.data(); });
  words = absl::ParseCommandLine(static_cast<int>(words.size()), words.data());
  KW_RETURN_IF_ERROR(SetUpLogging(absl::GetFlag(FLAGS_log_format), absl::GetFlag(FLAGS_log_level)));
  if (words.size() > 1) return InvalidArgument(Quoted(words[1]), " is not a flag; see --help");

  RangeChecker numbers;
  Settings settings{
      .backend = absl::GetFlag(FLAGS_device),
      .device = {.device_memory_bytes = numbers.Bytes(FLAGS_device_memory_mib),
                 .headroom_bytes = numbers.Bytes(FLAGS_headroom_mib),
                 .host_memory_bytes = numbers.Bytes(FLAGS_host_memory_mib),
                 .pool_memory = absl::GetFlag(FLAGS_pool_memory),
                 .cpu_threads = numbers.Get(FLAGS_cpu_threads, 0, 1024),
                 .portable_kernels = absl::GetFlag(FLAGS_portable_kernels),
                 .cache_directory = CacheDirectory(),
                 .cache_bytes = numbers.Bytes(FLAGS_cache_mib)},
      .engine = {.streams = numbers.Get(FLAGS_streams, 1, 64),
                 .plan_cache_entries =
                     static_cast<size_t>(numbers.Get(FLAGS_plan_cache_entries, 1, 1'000'000)),
                 // Protocol Buffers stop at 2 GiB.
                 .max_message_bytes = numbers.Bytes(FLAGS_max_message_mib, 4, 2000),
                 .max_message_fields = numbers.Get(FLAGS_max_message_fields, 100, 1'000'000'000),
                 .max_job_items = numbers.Get(FLAGS_max_job_items, 1, 16384),
                 .lease = FromSeconds(numbers.Get(FLAGS_lease_seconds, 0.1, kYearSeconds)),
                 .stall_time = FromSeconds(numbers.Get(FLAGS_stall_seconds, 0, kYearSeconds)),
                 .quotas = ReadQuotas(numbers),
                 .scheduler = {.max_queued_jobs = numbers.Get(FLAGS_max_queued_jobs, 1, 10'000'000),
                               .max_queued_bytes = numbers.Bytes(FLAGS_max_queued_mib, 1),
                               .poll_time = std::chrono::microseconds(
                                   numbers.Get(FLAGS_poll_microseconds, 0, 1'000'000))},
                 .memory = {.share_buffers = absl::GetFlag(FLAGS_pool_memory),
                            .poison = absl::GetFlag(FLAGS_poison_memory)},
                 .transfers = {.shared_memory_bytes = numbers.Bytes(FLAGS_shared_memory_mib)}},
      .server = {.listen = absl::GetFlag(FLAGS_listen),
                 .metrics_listen = absl::GetFlag(FLAGS_metrics_listen),
                 .insecure = absl::GetFlag(FLAGS_insecure),
                 .access = {.tls_cert = absl::GetFlag(FLAGS_tls_cert),
                            .tls_key = absl::GetFlag(FLAGS_tls_key),
                            .tls_client_ca = absl::GetFlag(FLAGS_tls_client_ca),
                            .token_file = absl::GetFlag(FLAGS_token_file)},
                 .network_memory_bytes = numbers.Bytes(FLAGS_network_memory_mib)},
      .drain_time = FromSeconds(numbers.Get(FLAGS_drain_seconds, 0, kYearSeconds)),
      .ready_file = absl::GetFlag(FLAGS_ready_file),
      .stop_with_stdin = absl::GetFlag(FLAGS_stop_with_stdin),
      .precompile = absl::GetFlag(FLAGS_precompile),
      .export_kernel = absl::GetFlag(FLAGS_export_kernel)};
  KW_RETURN_IF_ERROR(numbers.status());
  if (settings.server.network_memory_bytes == 0) {
    settings.server.network_memory_bytes = std::max(8 * settings.engine.max_message_bytes, kGiB);
  }
  if (settings.backend != "auto" && settings.backend != "cuda" && settings.backend != "cpu") {
    return InvalidArgument("--device is ", Quoted(settings.backend),
                           ", but must be auto, cuda or cpu");
  }
  return settings;
}

}  // namespace kernelwire
