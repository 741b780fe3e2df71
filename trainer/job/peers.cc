#include "trainer/job/peers.h"

#include "common/base/outcome.h"
#include "common/transport/endpoint.h"

namespace gradwire {

absl::Status Peers::Connect(const StartWorker& start) {
  const SessionOptions& cluster = request_.cluster;
  GW_ASSIGN_OR_RETURN(const Endpoint pserver, ParseEndpoint(cluster.endpoints[0]));
  absl::Status started;
  const auto exchange =
      [&](const std::string& address) -> absl::StatusOr<std::vector<std::string>> {
    const absl::StatusOr<Worker*> worker = start(address);
    GW_RETURN_IF_ERROR(started = worker.status());
    store_ = &(*worker)->store();
    const auto& addresses = (*worker)->view().addresses();
    return std::vector<std::string>(addresses.begin(), addresses.end());
  };
  const auto interruption = [this] {
    return store_ ? store_->AwaitTrouble(absl::ZeroDuration()) : request_.interruption();
  };
  auto communicator = collective::Communicator::Connect({.rank = int(cluster.trainer),
                                                         .world_size = int(cluster.trainers),
                                                         .master_addr = pserver.host,
                                                         .timeout = cluster.timeout,
                                                         .listen = request_.listen,
                                                         .advertise = request_.advertise,
                                                         .exchange = exchange,
                                                         .interruption = interruption,
                                                         .transport = request_.options.transport,
                                                         .access = cluster.access.options});
  GW_RETURN_IF_ERROR(started);
  if (!communicator.ok()) return store_ ? Verdict(communicator.status()) : communicator.status();
  communicator_ = *std::move(communicator);
  return absl::OkStatus();
}

absl::Status Peers::AllReduce(absl::Span<double> values, int64_t step) const {
  const collective::Array array{
      collective::DType::kFloat64, {int64_t(values.size())}, values.data()};
  const collective::Work work =
      communicator_->world().AllReduce(array, collective::ReduceOp::kSum, {.output = array});
  while (!work.WaitFor(absl::Milliseconds(20))) {
    if (!store_->AwaitTrouble(absl::ZeroDuration()).ok()) work.Cancel();
  }
  const absl::Status status = work.Wait().status();
  if (status.ok()) return absl::OkStatus();
  return Verdict(StatusWith(Outcome::kViewEnded, absl::StrCat("batch normalization at step ", step,
                                                              ": ", status.message())));
}

absl::Status Peers::Verdict(const absl::Status& otherwise) const {
  GW_RETURN_IF_ERROR(store_->AwaitTrouble(request_.cluster.timeout + absl::Seconds(1)));
  return otherwise;
}

}  // namespace gradwire
