// The C++ client's retries and replicas, against servers in this process.
#include <filesystem>
#include <numeric>
#include <set>
#include <thread>

#include "kernels/registry/backends.h"
#include "kernelwire/client.h"
#include "server/rpc/server.h"
#include "tests/cpp/test_support.h"

namespace kernelwire {
namespace {

using absl::StatusCode;
using client::ArrayView;
using client::Connection;
using client::Seconds;
using testing::SizeIs;

constexpr client::Seconds kPatience(60);

// A server that can be stopped, and started again at its address. No outgoing connection takes
// the port meanwhile, since those come from 127.0.0.1.
struct Node {
  explicit Node(std::string listen = "127.0.0.2:0") : address(std::move(listen)) { Start(); }

  void Start(Engine::Options options = {.streams = 1,
                                        .transfers = {.shared_memory_bytes = 64 * kMiB}}) {
    engine = *Engine::Create(*device, std::move(options));
    Listen();
  }
  void Listen() {
    server = *Server::Start(*engine, {.listen = address});
    address = server->address();
  }
  void Stop() {
    server.reset();
    engine.reset();
  }
  int64_t Moved() const {
    return engine->stats().uploaded_bytes + engine->stats().downloaded_bytes;
  }

  std::string address;
  std::unique_ptr<Device> device = OpenCpuDevice({.device_memory_bytes = 256 * kMiB});
  std::unique_ptr<Engine> engine;
  std::unique_ptr<Server> server;
};

client::Job Sleep(double seconds, bool keep = false) {
  v1::Sleep sleep;
  sleep.set_seconds(seconds);
  client::Job job;
  const client::Value slept = job.Add(sleep, {});
  keep ? job.Keep(slept) : job.Return(slept);
  return job;
}

// The first row of `table`.
client::Job Lookup(const client::Argument& table) {
  static const std::vector<int32_t> first = {0};
  client::Job job;
  job.Return(job.Add(v1::GatherReduce(), {table, ArrayView::Of(first, {1, 1})}));
  return job;
}

std::vector<float> Counting(int64_t size) {
  std::vector<float> values(size);
  std::iota(values.begin(), values.end(), 1);
  return values;
}

ArrayView Row(const std::vector<float>& values) {
  return ArrayView::Of(values, {1, std::ssize(values)});
}

Connection Connect(const std::string& address) {
  return *Connection::Connect(address, {.retry_time = kPatience});
}

TEST(ClientBulkTest, ConnectionsThatReachAnotherReplicaAreNotUsed) {
  std::string folder = testing::TempDir() + "kernelwire-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  const Node home("unix:" + folder + "/home");
  const Node other("unix:" + folder + "/other");
  // The link stands for a load balancer, which sends all later connections elsewhere.
  const std::string balancer = folder + "/balancer";
  std::filesystem::create_symlink("home", balancer);
  const Connection gpu = *Connection::Connect("unix:" + balancer, {.retry_time = Seconds(0)});
  std::filesystem::remove(balancer);
  std::filesystem::create_symlink("other", balancer);
  ASSERT_EQ(Connect("unix:" + balancer).Info()->instance(), other.engine->handles().instance());

  const std::vector<float> values = Counting(6 * kMiB);
  const absl::StatusOr<client::RemoteTensor> tensor = gpu.Put(Row(values));
  ASSERT_THAT(tensor, IsOk());
  const absl::StatusOr<client::Array> fetched = gpu.Get(*tensor);
  ASSERT_THAT(fetched, IsOk());
  EXPECT_TRUE(std::ranges::equal(fetched->values<float>(), values));
  EXPECT_EQ(home.Moved(), 48 * kMiB);
  EXPECT_EQ(other.Moved(), 0);
  std::filesystem::remove_all(folder);
}

TEST(ClientRetryTest, AfterARestartOldHandlesAreNotFoundAndTheRestWorks) {
  Node node;
  const Connection gpu = Connect(node.address);
  const std::vector<float> values = Counting(2 * kMiB);
  const client::RemoteTensor stale = *gpu.Put(Row(values));
  const client::Array shared = *gpu.AllocateShared(v1::DTYPE_FLOAT32, {1, 2 * kMiB});
  std::ranges::copy(values, shared.values<float>().begin());
  ASSERT_THAT(gpu.Run(Sleep(0)), IsOk());
  node.Stop();
  node.Start({.lease = std::chrono::seconds(2)});

  const absl::StatusOr<client::Results> kept = gpu.Run(Sleep(0, /*keep=*/true));
  ASSERT_THAT(kept, IsOk());
  EXPECT_THAT(gpu.Run(Lookup(stale)), Fails(StatusCode::kNotFound, "restarted"));
  EXPECT_THAT(gpu.Submit(Lookup(stale)).Get(), Fails(StatusCode::kNotFound, "restarted"));
  EXPECT_THAT(gpu.Get(stale), Fails(StatusCode::kNotFound, "restarted"));
  const absl::StatusOr<client::Results> row = gpu.Run(Lookup(shared.view()));
  ASSERT_THAT(row, IsOk());
  EXPECT_TRUE(std::ranges::equal(row->array().values<float>(), values));
  ASSERT_THAT(gpu.Run(Sleep(2.5)), IsOk());
  EXPECT_THAT(gpu.Get(kept->kept()), IsOk()) << "the new, shorter lease was not renewed";
}

TEST(ClientRetryTest, CallsThatWereNeverSentWaitForTheServer) {
  Node node;
  const Connection gpu = Connect(node.address);
  node.Stop();
  std::jthread later([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
    node.Start();
  });
  client::Future future = gpu.Submit(Sleep(0));
  EXPECT_THAT(gpu.Run(Sleep(0, /*keep=*/true)), IsOk());
  EXPECT_THAT(future.Get(), IsOk());
}

TEST(ClientRetryTest, OfJobsThatWereCutOffOnlyThoseThatKeepNothingRunAgain) {
  Node node;
  const Connection gpu = Connect(node.address);
  client::Future keeping = gpu.Submit(Sleep(2, /*keep=*/true), {.request_id = "first"});
  std::vector<float> values = Counting(kMiB);
  client::Future stateless = gpu.Submit(Lookup(Row(values)));
  std::ranges::fill(values, 0);
  ASSERT_TRUE(Eventually([&] { return node.engine->stats().load.queued_jobs == 1; }));
  node.Stop();
  node.Start();

  const absl::Status lost = keeping.Get().status();
  EXPECT_THAT(lost, Fails(StatusCode::kUnavailable, ""));
  EXPECT_FALSE(client::WasNotRun(lost));
  EXPECT_EQ(client::RequestIdOf(lost), "first");
  const absl::StatusOr<client::Results> row = stateless.Get();
  ASSERT_THAT(row, IsOk());
  EXPECT_TRUE(std::ranges::equal(row->array().values<float>(), Counting(kMiB)));
}

TEST(ClientRetryTest, AFutureWhoseLargeResultWasLostRunsAgain) {
  Node node;
  const Connection gpu = Connect(node.address);
  const std::vector<float> values = Counting(kMiB);
  client::Future future = gpu.Submit(Lookup(Row(values)));
  ASSERT_TRUE(Eventually([&] { return future.Ready(); }));
  node.Stop();
  node.Start();
  const absl::StatusOr<client::Results> row = future.Get();
  ASSERT_THAT(row, IsOk());
  EXPECT_TRUE(std::ranges::equal(row->array().values<float>(), values));
}

TEST(ClientRetryTest, AFullQueueIsWaitedOutUnlessRetriesAreOffOrTheJobIsCancelled) {
  Node node;
  node.Stop();
  node.Start({.streams = 1, .scheduler = {.max_queued_jobs = 1}});
  const Connection gpu = Connect(node.address);
  const Connection impatient = *Connection::Connect(node.address, {.retry_time = Seconds(0)});
  const client::Future running = gpu.Submit(Sleep(2));
  ASSERT_TRUE(Eventually([&] { return node.engine->stats().load.running_jobs == 1; }));
  const client::Future waiting = gpu.Submit(Sleep(0));
  ASSERT_TRUE(Eventually([&] { return node.engine->stats().load.queued_jobs == 1; }));

  client::Future retried = gpu.Submit(Sleep(0, /*keep=*/true));
  client::Future cancelled = gpu.Submit(Sleep(0));
  const absl::Status refusal = impatient.Run(Sleep(0)).status();
  EXPECT_THAT(refusal, Fails(StatusCode::kResourceExhausted, "--max_queued_jobs"));
  EXPECT_TRUE(client::WasNotRun(refusal));
  cancelled.Cancel();
  ASSERT_THAT(gpu.Synchronize(), IsOk());
  EXPECT_TRUE(retried.Ready());
  EXPECT_THAT(retried.Get(), IsOk());
  EXPECT_THAT(cancelled.Get(), Fails(StatusCode::kCancelled, ""));
}

TEST(ClientRetryTest, RetriesEndWithTheTimeoutAndWithTheConnection) {
  Node node;
  const Connection gpu = *Connection::Connect(node.address, {.retry_time = Seconds(1e9)});
  node.Stop();
  const client::CallOptions brief{.timeout = Seconds(0.2)};
  for (const absl::Status& status :
       {gpu.Run(Sleep(0), brief).status(), gpu.Submit(Sleep(0), brief).Get().status(),
        gpu.Put(Row(Counting(1)), brief).status()}) {
    EXPECT_TRUE(absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status)) << status;
  }
  EXPECT_FALSE(gpu.Submit(Sleep(0)).Ready());
}

class ClientReplicasTest : public testing::Test {
 protected:
  std::string Addresses() const {
    return absl::StrCat(nodes_[0].address, ", ", nodes_[1].address, ",", nodes_[2].address);
  }

  Node& HomeOf(const Connection& gpu) {
    const std::string instance = gpu.Info()->instance();
    return *std::ranges::find_if(
        nodes_, [&](const Node& node) { return node.engine->handles().instance() == instance; });
  }

  const std::vector<float> row_ = {7};
  std::array<Node, 3> nodes_;
};

TEST_F(ClientReplicasTest, StatelessJobsAreSharedEvenlyAndTensorsStayAtHome) {
  const Connection gpu = Connect(Addresses());
  ASSERT_THAT(*gpu.Replicas(), SizeIs(3));
  for (int i = 0; i < 90; ++i) ASSERT_THAT(gpu.Run(Lookup(Row(row_))), IsOk());
  // A job has 8 bytes of arguments and 4 of result.
  for (const Node& node : nodes_) EXPECT_EQ(node.Moved(), 30 * 12);

  const client::RemoteTensor table = *gpu.Put(Row(row_));
  const client::RemoteTensor kept = gpu.Run(Sleep(0, /*keep=*/true))->kept();
  EXPECT_EQ(HomeOf(gpu).engine->stats().handles, 2);
  for (int i = 0; i < 6; ++i) EXPECT_THAT(gpu.Run(Lookup(table)), IsOk());
}

TEST_F(ClientReplicasTest, ABusyReplicaIsPassedOver) {
  const Connection gpu = Connect(Addresses());
  ASSERT_THAT(*gpu.Replicas(), SizeIs(3));
  const Node& home = HomeOf(gpu);
  const client::Future busy = gpu.Submit(Sleep(1, /*keep=*/true));
  int sent = 0;
  for (; sent < 6 && !busy.Ready(); ++sent) ASSERT_THAT(gpu.Run(Lookup(Row(row_))), IsOk());
  // The last may have been placed after the sleep.
  EXPECT_LE(home.engine->stats().uploaded_bytes, busy.Ready() ? 8 : 0);
}

TEST_F(ClientReplicasTest, AStatelessJobThatOneReplicaHasNoMemoryForGoesToAnother) {
  for (Node& node : nodes_) {
    node.Stop();
    node.Start({.quotas = {.memory_bytes = 10 * kMiB}});
  }
  const Connection gpu = *Connection::Connect(Addresses(), {.retry_time = Seconds(1e9)});
  const std::vector<float> values = Counting(kMiB);
  const std::vector<Connection> replicas = *gpu.Replicas();
  std::vector<client::RemoteTensor> blockers;
  blockers.reserve(replicas.size());
  for (const Connection& replica : replicas) blockers.push_back(*replica.Put(Row(values)));
  EXPECT_THAT(gpu.Run(Lookup(Row(values))), Fails(StatusCode::kResourceExhausted, "memory"));
  blockers.pop_back();
  ASSERT_THAT(replicas.back().Info(), IsOk());
  for (int i = 0; i < 3; ++i) {
    ASSERT_THAT(gpu.Info(), IsOk()) << "which releases the last job's tensors";
    EXPECT_THAT(gpu.Run(Lookup(Row(values))), IsOk());
  }
}

TEST_F(ClientReplicasTest, ADrainingHomeIsLeftAndItsTensorsCanStillBeRead) {
  const Connection gpu = Connect(Addresses());
  ASSERT_THAT(*gpu.Replicas(), SizeIs(3));
  const client::RemoteTensor old = *gpu.Put(Row(row_));
  Node& first = HomeOf(gpu);
  first.engine->Close();
  ASSERT_THAT(gpu.Run(Sleep(0, /*keep=*/true)), IsOk());
  EXPECT_NE(&HomeOf(gpu), &first);
  EXPECT_THAT(*gpu.Replicas(), SizeIs(2));
  EXPECT_EQ(gpu.Get(old)->values<float>()[0], 7);

  first.Stop();
  first.Start();
  EXPECT_THAT(gpu.Get(old), Fails(StatusCode::kNotFound, ""));
  EXPECT_TRUE(Eventually([&] { return gpu.Replicas()->size() == 3; }));
}

TEST_F(ClientReplicasTest, ANameIsFollowedAsItsAddressesChange) {
  Mutex mutex;
  std::vector<std::string> listed = {nodes_[0].address};
  const client::Resolver resolver = [&](const std::string& name) {
    EXPECT_EQ(name, "replicas.test:1");
    const MutexLock lock(mutex);
    return listed;
  };
  const Connection gpu = *Connection::Connect("replicas.test:1", {.resolver = resolver});
  const client::RemoteTensor old = *gpu.Put(Row(row_));
  {
    const MutexLock lock(mutex);
    listed = {nodes_[1].address, nodes_[2].address};
  }
  nodes_[0].Stop();

  ASSERT_THAT(gpu.Run(Lookup(Row(row_))), IsOk());
  EXPECT_THAT(gpu.Run(Lookup(old)), Fails(StatusCode::kNotFound, "another server"));
  std::set<std::string> instances;
  const std::vector<Connection> replicas = *gpu.Replicas();
  for (const Connection& replica : replicas) instances.insert(replica.Info()->instance());
  EXPECT_EQ(instances, std::set({nodes_[1].engine->handles().instance(),
                                 nodes_[2].engine->handles().instance()}));
}

}  // namespace
}  // namespace kernelwire
