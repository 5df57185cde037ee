#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/runtime/arithmetic.h"
#include "kernels/runtime/lru_cache.h"
#include "kernels/runtime/mutex.h"
#include "kernelwire/v1/service.pb.h"
#include "server/engine/tenant.h"
#include "server/program/build.h"

namespace kernelwire {

// Steps that jobs call by handle. They count in their tenant's quota while they live.
class Program {
 public:
  // Checks the steps with the program's parameters.
  static absl::StatusOr<std::shared_ptr<const Program>> Create(Tenant& tenant, v1::Program message,
                                                               int max_items);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() { tenant_.program_bytes -= bytes_; }

  const Steps& steps() const { return message_.steps(); }
  int64_t bytes() const { return bytes_; }

 private:
  Program(Tenant& tenant, v1::Program message);

  Tenant& tenant_;
  const v1::Program message_;
  const int64_t bytes_;
};

absl::StatusOr<v1::DescribeProgramResponse> DescribeProgram(const v1::Program& program,
                                                            int max_items);

// The schedules of the latest calls of programs and of single steps. Thread-safe.
class ScheduleCache {
 public:
  // Null on a miss.
  std::shared_ptr<const Schedule> Find(const std::string& key);
  void Insert(std::string key, int64_t option_bytes, std::shared_ptr<const Schedule> schedule);

 private:
  struct Entry {
    std::shared_ptr<const Schedule> schedule;
    int64_t bytes = 0;
  };

  static constexpr int64_t kCapacityBytes = 64 * kMiB;

  Mutex mutex_;
  LruCache<Entry> entries_ ABSL_GUARDED_BY(mutex_);
  int64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kernelwire
