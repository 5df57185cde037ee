#include "server/serve.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>

#include "absl/synchronization/mutex.h"
#include "kernels/registry/backends.h"
#include "kernels/registry/load_cuda.h"
#include "kernels/runtime/version.h"
#include "server/json.h"
#include "server/kernel_files.h"
#include "server/logging.h"
#include "server/settings.h"

namespace kernelwire {
namespace {

// For the last answers to leave, and for whoever watches health to see it turn.
constexpr std::chrono::seconds kLastWordsTime(1);

// A CUDA job shows no progress until all of its steps are done. A CPU job does after each, but one
// step can take it many minutes.
constexpr std::chrono::seconds kCudaStallTime(120);
constexpr std::chrono::seconds kCpuStallTime(3600);

DeviceOr OpenDevice(const Settings& settings) {
  if (settings.backend != "cpu") {
    DeviceOr cuda = LoadCudaDevice(settings.device);
    if (cuda.ok()) return cuda;
    if (settings.backend == "cuda" || !absl::IsNotFound(cuda.status())) {
      return WithContext(cuda.status(), "--device=" + settings.backend);
    }
    spdlog::info("using the CPU, since {}", std::string(cuda.status().message()));
  }
  return OpenCpuDevice(settings.device);
}

// Must come before any thread starts, since threads inherit the mask.
int CaptureStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  // A limit on the size of files then fails a write to the cache, as a full disk does.
  std::signal(SIGXFSZ, SIG_IGN);
  return signalfd(-1, &signals, SFD_CLOEXEC);
}

void WaitForStop(int signals, bool or_stdin_closes) {
  // A hang-up is reported without being asked for, and a negative descriptor is ignored.
  pollfd sources[] = {{.fd = signals, .events = POLLIN},
                      {.fd = or_stdin_closes ? STDIN_FILENO : -1}};
  while (poll(sources, std::size(sources), -1) <= 0) {
  }
}

absl::Status Announce(const Settings& settings, const Server& server, Device& device) {
  const DeviceInfo& info = device.info();
  spdlog::info("kernelwire {} is listening on {} with the {} back end: {}, {} MiB", kVersion,
               server.address(), info.backend, info.name,
               device.device_pool().budget_bytes() / kMiB);
  if (!server.metrics_address().empty()) {
    spdlog::info("metrics are at http://{}/metrics", server.metrics_address());
  }
  if (settings.ready_file.empty()) return absl::OkStatus();
  std::ofstream file(settings.ready_file);
  file << JsonLine({{"address", server.address()},
                    {"metrics_address", server.metrics_address()},
                    {"backend", info.backend}});
  file.close();
  if (file.good()) return absl::OkStatus();
  return InvalidArgument("--ready_file: cannot write ", Quoted(settings.ready_file));
}

absl::Status Run(int argc, char** argv, const DeviceWrapper& wrap) {
  const int signals = CaptureStopSignals();
  // Debian's Abseil has it on, and each of gRPC's locks then takes a global one too.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // For an error in the settings, which may choose otherwise.
  KW_RETURN_IF_ERROR(SetUpLogging("text", "info"));
  KW_ASSIGN_OR_RETURN(Settings settings, ParseSettings(argc, argv));
  if (const std::string& path = settings.export_kernel; !path.empty()) {
    return WithContext(ExportKernel(path), "--export_kernel: " + Quoted(path));
  }
  KW_ASSIGN_OR_RETURN(std::unique_ptr<Device> device, OpenDevice(settings));
  if (wrap) device = wrap(std::move(device));
  const bool on_cpu = device->info().backend == "cpu";
  // On the CPU back end, polling would take a core from the kernels.
  if (on_cpu) settings.engine.scheduler.poll_time = {};
  if (settings.engine.stall_time == Duration::zero()) {
    settings.engine.stall_time = on_cpu ? kCpuStallTime : kCudaStallTime;
  }
  settings.engine.on_device_lost = [](const absl::Status& cause) {
    spdlog::critical("the device is lost: {}", std::string(cause.message()));
    kill(getpid(), SIGTERM);
  };
  KW_ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine,
                      Engine::Create(*device, settings.engine));
  for (const std::string& path : settings.precompile) {
    KW_RETURN_IF_ERROR(WithContext(Precompile(path, *engine), "--precompile: " + Quoted(path)));
  }
  KW_ASSIGN_OR_RETURN(const std::unique_ptr<Server> server,
                      Server::Start(*engine, settings.server));
  KW_RETURN_IF_ERROR(Announce(settings, *server, *device));

  WaitForStop(signals, settings.stop_with_stdin);
  spdlog::info("draining");
  engine->Close();
  server->UpdateHealth();
  const bool drained = engine->Drain(settings.drain_time);
  if (engine->state() == Engine::State::kDeviceLost) {
    server->UpdateHealth();
    std::this_thread::sleep_for(kLastWordsTime);
  } else if (drained) {
    return absl::OkStatus();
  } else {
    spdlog::error("jobs were still unfinished after --drain_seconds");
  }
  // A kernel cannot be stopped, and an orderly end would wait for it.
  std::_Exit(EXIT_FAILURE);
}

}  // namespace

int Serve(int argc, char** argv, const DeviceWrapper& wrap) {
  const absl::Status status = Run(argc, argv, wrap);
  if (status.ok()) return EXIT_SUCCESS;
  spdlog::critical("{}", std::string(status.message()));
  return EXIT_FAILURE;
}

}  // namespace kernelwire
