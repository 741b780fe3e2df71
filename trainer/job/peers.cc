#include "trainer/job/peers.h"

#include "common/base/report.h"
#include "common/rpc/endpoint.h"

namespace gradwire {

absl::Status Peers::Connect(decltype(collective::Options::exchange) exchange) {
  const SessionOptions& cluster = request_.cluster;
  GW_ASSIGN_OR_RETURN(const Endpoint pserver, ParseEndpoint(cluster.endpoints[0]));
  GW_ASSIGN_OR_RETURN(communicator_,
                      collective::Communicator::Connect({.rank = int(cluster.trainer),
                                                         .world_size = int(cluster.trainers),
                                                         .master_addr = pserver.host,
                                                         .timeout = cluster.timeout,
                                                         .listen = request_.listen,
                                                         .advertise = request_.advertise,
                                                         .exchange = std::move(exchange),
                                                         .interruption = request_.interruption}));
  return absl::OkStatus();
}

absl::Status Peers::AllReduce(absl::Span<double> values, int64_t step) const {
  const collective::Array array{
      collective::DType::kFloat64, {int64_t(values.size())}, values.data()};
  const collective::Work work =
      communicator_->world().AllReduce(array, collective::ReduceOp::kSum, {.output = array});
  while (!work.WaitFor(absl::Milliseconds(50))) {
    if (!request_.interruption().ok()) work.Cancel();
  }
  const absl::Status status = work.Wait().status();
  if (status.ok()) return absl::OkStatus();
  GW_RETURN_IF_ERROR(request_.interruption());
  return Echo(absl::StrCat("batch normalization at step ", step, ": ", status.message()));
}

}  // namespace gradwire
