// Tests the services through an in-process gRPC server on a socket pair.
#include "server/rpc/grpc_server.h"

#include <grpcpp/create_channel_posix.h>
#include <sys/socket.h>

#include <array>
#include <thread>

#include "absl/time/clock.h"
#include "kvkeep/v1/admin.grpc.pb.h"
#include "kvkeep/v1/scheduler.grpc.pb.h"
#include "proto/cpp/conversions.h"
#include "proto/cpp/grpc_message.h"
#include "server/rpc/metrics_page.h"
#include "tests/simulation/memory_store.h"
#include "tests/support/pool_requests.h"
#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

struct InProcessServer {
  InProcessServer() {
    EXPECT_OK(server.StartServing(/*tcp_files=*/nullptr));
    std::array<int, 2> sockets = {};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets.data()), 0);
    server.AddUnixConnection(Fd(sockets[0]));
    channel = grpc::CreateInsecureChannelFromFd("in-process", sockets[1]);
  }

  std::unique_ptr<DeviceExecutor> executor = DeviceExecutor::Create({}).value();
  MemoryStore store{StoreImage()};
  PoolRegistry pools{{.store = &store, .executors = {executor.get()}}};
  ClientRegistry clients{pools};
  Metrics metrics;
  absl::Mutex launch_mutex;
  ServiceBackend backend{
      .pools = pools, .clients = clients, .metrics = metrics, .launch_mutex = launch_mutex};
  GrpcServer server{backend};
  std::shared_ptr<grpc::Channel> channel;
};

// A GrpcServer cannot be destroyed, so all tests share one.
InProcessServer& GetInProcessServer() {
  static auto& server = *new InProcessServer;
  return server;
}

class GrpcServerTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK_AND_ASSIGN(pool_, server_.pools.CreatePool(MakeSmallPoolRequest("p")));
    ASSERT_OK_AND_ASSIGN(client_, server_.clients.OpenClient(absl::Hours(1)));
  }

  void TearDown() override {
    server_.clients.CloseClient(*client_);
    EXPECT_OK(server_.pools.DeletePool("p", /*force=*/true));
  }

  grpc::ClientContext* CreateClientContext() {
    grpc::ClientContext& context = contexts_.emplace_back();
    context.set_deadline(absl::ToChronoTime(absl::Now() + absl::Seconds(30)));
    return &context;
  }

  v1::ScheduleRequest CreateAdmitRequest() const {
    v1::ScheduleRequest request;
    request.set_client(static_cast<uint64_t>(client_->id));
    request.set_pool(pool_->info().id());
    request.add_orders()->mutable_admit()->mutable_prompt()->set_scope("s");
    return request;
  }

  // Sends `requests` on one Schedule stream, and returns the responses.
  std::vector<v1::ScheduleResponse> SendScheduleRequests(
      const std::vector<v1::ScheduleRequest>& requests) {
    const auto stream = scheduler_.Schedule(CreateClientContext());
    std::vector<v1::ScheduleResponse> responses;
    for (const v1::ScheduleRequest& request : requests) {
      EXPECT_TRUE(stream->Write(request));
      EXPECT_TRUE(stream->Read(&responses.emplace_back()));
    }
    stream->WritesDone();
    EXPECT_TRUE(stream->Finish().ok());
    return responses;
  }

  InProcessServer& server_ = GetInProcessServer();
  v1::AdminService::Stub admin_{server_.channel};
  v1::SchedulerService::Stub scheduler_{server_.channel};
  std::list<grpc::ClientContext> contexts_;
  std::shared_ptr<Pool> pool_;
  std::shared_ptr<RegisteredClient> client_;
};

TEST_F(GrpcServerTest, ScheduleStreamContinuesAfterRejectedRequest) {
  v1::ScheduleRequest unknown_client = CreateAdmitRequest();
  unknown_client.set_client(1);
  unknown_client.set_number(7);
  const auto responses = SendScheduleRequests({unknown_client, CreateAdmitRequest()});
  EXPECT_EQ(responses[0].refusal().code(), grpc::NOT_FOUND);
  EXPECT_TRUE(responses[0].refusal().whole_message());
  EXPECT_EQ(responses[0].number(), 7);
  EXPECT_FALSE(responses[1].has_refusal());
  EXPECT_EQ(pool_->GetStatus().stats().sequences(), 1);
}

TEST_F(GrpcServerTest, ScheduleStreamRejectsTooManyOrdersOrFields) {
  v1::ScheduleRequest many_orders = CreateAdmitRequest();
  while (many_orders.orders_size() <= kMaxMessageOrders) many_orders.add_orders();
  v1::ScheduleRequest many_fields = many_orders;
  while (many_fields.orders_size() <= kMaxMessageFields) many_fields.add_orders();
  const auto responses = SendScheduleRequests({many_orders, many_fields});
  EXPECT_EQ(responses[0].refusal().code(), grpc::INVALID_ARGUMENT);
  EXPECT_EQ(responses[1].refusal().code(), grpc::RESOURCE_EXHAUSTED);
  EXPECT_EQ(pool_->GetStatus().stats().sequences(), 0);
}

TEST_F(GrpcServerTest, HandlerErrorBecomesRpcStatusAndMetric) {
  v1::GetPoolRequest request;
  request.set_name("missing");
  v1::GetPoolResponse response;
  EXPECT_EQ(admin_.GetPool(CreateClientContext(), request, &response).error_code(),
            grpc::NOT_FOUND);
  EXPECT_THAT(
      RenderMetricsPage(server_.backend),
      testing::HasSubstr(R"(kvkeep_call_seconds_count{code="NOT_FOUND",method="GetPool"})"));
}

// The test makes the same calls as `kvkeep pool list`, `kvkeep top` and a Prometheus scrape.
TEST_F(GrpcServerTest, ListingsReturnCachedStatusWhilePoolIsLocked) {
  SendScheduleRequests({CreateAdmitRequest()});
  ASSERT_EQ(pool_->GetStatus().stats().sequences(), 1);
  v1::GetStatusResponse status;
  v1::ListPoolsResponse pools;
  v1::GetActivityResponse activity;
  v1::ListClientsResponse clients;
  std::string metrics_page;
  pool_->state().InspectState([&](const PoolState& /*state*/) {
    const std::jthread caller([&] {
      ASSERT_TRUE(admin_.GetStatus(CreateClientContext(), {}, &status).ok());
      ASSERT_TRUE(admin_.ListPools(CreateClientContext(), {}, &pools).ok());
      ASSERT_TRUE(admin_.GetActivity(CreateClientContext(), {}, &activity).ok());
      ASSERT_TRUE(admin_.ListClients(CreateClientContext(), {}, &clients).ok());
      metrics_page = RenderMetricsPage(server_.backend);
    });
  });
  ASSERT_EQ(pools.pools_size(), 1);
  EXPECT_EQ(pools.pools(0).stats().sequences(), 1);
  ASSERT_EQ(activity.pools_size(), 1);
  EXPECT_EQ(activity.pools(0).pool().stats().sequences(), 1);
  EXPECT_EQ(clients.total(), 1);
  EXPECT_THAT(metrics_page, testing::HasSubstr(R"(kvkeep_sequences{pool="p"} 1)"));
}

}  // namespace
}  // namespace kvkeep
