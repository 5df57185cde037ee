#include "client/cpp/servers.h"

#include "absl/strings/str_join.h"
#include "client/cpp/addresses.h"
#include "kernels/runtime/status.h"

namespace kernelwire::client {
namespace {

class OneServer final : public Servers {
 public:
  OneServer(const Endpoint& endpoint, const ConnectOptions& options)
      : only_(std::make_shared<Replica>(endpoint, options)) {}

  std::shared_ptr<Replica> Only() const override { return only_; }
  std::shared_ptr<Replica> Holder(const std::string& /*handle*/) override { return only_; }
  std::shared_ptr<Replica> LeastBusy(const std::set<const Replica*>& /*avoid*/) override {
    return only_;
  }
  std::vector<std::shared_ptr<Replica>> Serving() const override { return {only_}; }
  std::vector<std::shared_ptr<Replica>> Answering() const override { return {only_}; }

  absl::Status Survey(Deadline deadline) override {
    const Endpoint& endpoint = only_->endpoint();
    return endpoint.credentials->Explain(only_->Describe(deadline).status(), endpoint.address);
  }

  void Failed(const Replica& /*replica*/, const absl::Status& /*failure*/) override {}
  void Close() override { only_->Close(); }

 private:
  const std::shared_ptr<Replica> only_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Servers>> Servers::Open(const std::vector<Endpoint>& entries,
                                                       const ConnectOptions& options) {
  std::unique_ptr<Servers> servers = entries.size() == 1 && !IsName(entries.front().address)
                                         ? std::make_unique<OneServer>(entries.front(), options)
                                         : CreateFleet(entries, options);
  const absl::Status status = servers->Survey(DeadlineAfter(options.timeout));
  if (status.ok()) return servers;
  const auto address = [](std::string* text, const Endpoint& entry) { *text += entry.address; };
  return WithContext(status, "cannot connect to " + absl::StrJoin(entries, ", ", address));
}

}  // namespace kernelwire::client
