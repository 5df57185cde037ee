// The C++ client, against a server in this process.
#include "kernelwire/client.h"

#include <cmath>
#include <numeric>
#include <thread>

#include "kernels/registry/backends.h"
#include "server/rpc/server.h"
#include "tests/cpp/test_support.h"

namespace kernelwire {
namespace {

using absl::StatusCode;
using client::ArrayView;
using client::Seconds;
using testing::ElementsAre;

client::Job Sleep(double seconds) {
  v1::Sleep sleep;
  sleep.set_seconds(seconds);
  client::Job job;
  job.Return(job.Add(sleep, {}));
  return job;
}

class ClientTest : public testing::Test {
 protected:
  int64_t UsedBytes() const { return gpu_.Info()->device_memory_used_bytes(); }

  const std::unique_ptr<Device> device_ = OpenCpuDevice({.device_memory_bytes = 64 * kMiB});
  const std::unique_ptr<Engine> engine_ =
      *Engine::Create(*device_, {.streams = 2,
                                 .lease = std::chrono::seconds(2),
                                 .transfers = {.threads = 2, .shared_memory_bytes = 64 * kMiB}});
  std::unique_ptr<Server> server_ = *Server::Start(*engine_, {});
  client::Connection gpu_ =
      *client::Connection::Connect(server_->address(), {.retry_time = Seconds(0)});

  const std::vector<float> table_ = {1, 2, 10, 20, 100, 200};
  const std::vector<int32_t> indices_ = {0, 2, 1, 1};
};

TEST_F(ClientTest, StepsTakeArraysResidentTensorsAndEarlierResults) {
  const client::RemoteTensor table = *gpu_.Put(ArrayView::Of(table_, {3, 2}));
  const std::vector<int64_t> both = {0, 1};
  const std::vector<int64_t> offsets = {0, 2};
  client::Job job;
  const client::Value sums = job.Add(v1::GatherReduce(), {table, ArrayView::Of(indices_, {2, 2})});
  job.Return(job.Add(v1::GatherReduce(),
                     {sums, ArrayView::Of(both, {2}), {}, ArrayView::Of(offsets, {2})}));
  job.Keep(sums);
  const absl::StatusOr<client::Results> results = gpu_.Run(job);
  ASSERT_THAT(results, IsOk());
  const std::span<float> total = results->array(0).values<float>();
  EXPECT_THAT(std::vector(total.begin(), total.end()), ElementsAre(121, 242));
  EXPECT_EQ(gpu_.Get(results->kept(1))->values<float>()[3], 40);
  EXPECT_EQ(results->timing.steps_size(), 2);
  EXPECT_GE(results->round_trip.count(), results->timing.total_seconds());
}

TEST_F(ClientTest, LargeArgumentsAndResultsTakeTheBulkPathAndLeaveNothing) {
  constexpr int64_t kWidth = 2'500'001;
  std::vector<float> table(2 * kWidth);
  std::iota(table.begin(), table.end(), 0);
  const std::vector<int32_t> second = {1};
  client::Job job;
  job.Return(job.Add(v1::GatherReduce(),
                     {ArrayView::Of(table, {2, kWidth}), ArrayView::Of(second, {1, 1})}));
  std::vector<int64_t> finished;
  const absl::StatusOr<client::Results> results =
      gpu_.Run(job, {.progress = [&](int64_t done, int64_t total) {
                 if (done == total) finished.push_back(total);
               }});
  ASSERT_THAT(results, IsOk());
  EXPECT_TRUE(std::ranges::equal(results->array().values<float>(), std::span(table).last(kWidth)));
  EXPECT_THAT(finished, ElementsAre(8 * kWidth, 4 * kWidth));
  EXPECT_EQ(UsedBytes(), 0);
}

TEST_F(ClientTest, ASharedArrayGoesThereAndBack) {
  const client::Array sent = *gpu_.AllocateShared(v1::DTYPE_INT32, {1 << 20});
  const client::Array received = *gpu_.AllocateShared(v1::DTYPE_INT32, {1 << 20});
  EXPECT_GT(engine_->transfers().shared_bytes(), 0);
  std::iota(sent.values<int32_t>().begin(), sent.values<int32_t>().end(), 1);
  ASSERT_THAT(gpu_.GetInto(*gpu_.Put(sent.view()), received.bytes), IsOk());
  EXPECT_TRUE(std::ranges::equal(sent.bytes, received.bytes));
}

TEST_F(ClientTest, FuturesAreAnsweredAsTheyFinishAndCanBeCancelled) {
  client::Future slow = gpu_.Submit(Sleep(2));
  EXPECT_THAT(gpu_.Submit(Sleep(0)).Get(), IsOk());
  EXPECT_FALSE(slow.Ready());
  slow.Cancel();
  EXPECT_THAT(slow.Get(), Fails(StatusCode::kCancelled, ""));
}

TEST_F(ClientTest, EachThreadGetsItsOwnAnswerWhetherItPollsOrSleeps) {
  for (const double poll_seconds : {0.0, 20e-6, 1.0}) {
    const client::Connection gpu =
        *client::Connection::Connect(server_->address(), {.poll_time = Seconds(poll_seconds)});
    const auto look_up = [&](int32_t row) {
      const std::vector<int32_t> indices = {row};
      client::Job job;
      job.Return(job.Add(v1::GatherReduce(),
                         {ArrayView::Of(table_, {3, 2}), ArrayView::Of(indices, {1, 1})}));
      for (int i = 0; i < 100; ++i) {
        const absl::StatusOr<client::Results> results = gpu.Run(job);
        ASSERT_THAT(results, IsOk());
        ASSERT_EQ(results->array().values<float>()[0], table_[2 * row]);
      }
    };
    const std::jthread first(look_up, 0);
    const std::jthread second(look_up, 1);
    look_up(2);
  }
}

TEST_F(ClientTest, APollTimeOutOfRangeIsRefused) {
  for (const double poll_seconds : {-1.0, 2.0, std::nan("")}) {
    EXPECT_THAT(
        client::Connection::Connect(server_->address(), {.poll_time = Seconds(poll_seconds)}),
        Fails(StatusCode::kInvalidArgument, "poll_time"));
  }
}

TEST_F(ClientTest, SynchronizeWaitsForFutures) {
  const client::Future sleep = gpu_.Submit(Sleep(0.1));
  ASSERT_THAT(gpu_.Synchronize(), IsOk());
  EXPECT_TRUE(sleep.Ready());
}

TEST_F(ClientTest, ATimeoutEndsBlockingCallsAndFutures) {
  const client::CallOptions brief{.timeout = Seconds(0.01)};
  EXPECT_THAT(gpu_.Run(Sleep(0.5), brief), Fails(StatusCode::kDeadlineExceeded, ""));
  EXPECT_THAT(gpu_.Submit(Sleep(0.5), brief).Get(), Fails(StatusCode::kDeadlineExceeded, ""));
}

TEST_F(ClientTest, ATensorOutlivesItsLeaseAndIsReleasedWithItsLastCopy) {
  client::RemoteTensor table = *gpu_.Put(ArrayView::Of(table_, {3, 2}));
  ASSERT_THAT(gpu_.Run(Sleep(2.5)), IsOk());
  EXPECT_THAT(gpu_.Get(table), IsOk());
  table = {};
  EXPECT_EQ(UsedBytes(), 0);
}

TEST_F(ClientTest, ErrorsKeepTheirCodeMessageAndWhetherToRetry) {
  EXPECT_THAT(gpu_.Put(ArrayView::Of(table_, {7})),
              Fails(StatusCode::kInvalidArgument, "24 bytes"));
  EXPECT_THAT(gpu_.Run(Sleep(-1)), Fails(StatusCode::kInvalidArgument, "step 0 (sleep): seconds"));
  const std::vector<uint8_t> large(40 * kMiB);
  const ArrayView view = ArrayView::Of(large, {40 * kMiB});
  const client::RemoteTensor first = *gpu_.Put(view);
  const absl::Status refusal = gpu_.Put(view).status();
  EXPECT_THAT(refusal, Fails(StatusCode::kResourceExhausted, "--device_memory_mib"));
  EXPECT_TRUE(client::IsRetryable(refusal));
}

TEST_F(ClientTest, ACallThatOvertakesAReleaseGetsThatMemory) {
  const std::vector<float> zeros(62 * kMiB / sizeof(float));
  const client::RemoteTensor blocker = *gpu_.Put(ArrayView::Of(zeros, {std::ssize(zeros)}));
  // One of these fits beside the blocker, and two do not.
  constexpr int64_t kRows = 640;
  constexpr int64_t kWidth = 512;
  const std::vector<float> array(kRows * kWidth);
  const std::vector<float> row(kWidth);
  const std::vector<int32_t> indices(kRows);
  client::Job job;
  job.Keep(job.Add(v1::GatherReduce(),
                   {ArrayView::Of(row, {1, kWidth}), ArrayView::Of(indices, {kRows, 1})}));
  for (int i = 0; i < 50; ++i) {
    ASSERT_THAT(gpu_.Run(job), IsOk());
    ASSERT_THAT(gpu_.Put(ArrayView::Of(array, {kRows, kWidth})), IsOk());
  }
}

TEST_F(ClientTest, AStoppedServerIsUnavailable) {
  ASSERT_THAT(gpu_.Run(Sleep(0)), IsOk());
  ASSERT_THAT(gpu_.Submit(Sleep(0)).Get(), IsOk());
  server_.reset();
  EXPECT_THAT(gpu_.Run(Sleep(0)), Fails(StatusCode::kUnavailable, ""));
  EXPECT_THAT(gpu_.Submit(Sleep(0)).Get(), Fails(StatusCode::kUnavailable, ""));
}

}  // namespace
}  // namespace kernelwire
