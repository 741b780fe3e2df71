#include "gradwire/client.h"

#include "common/base/report.h"
#include "common/rows/pages.h"
#include "trainer/api/client_core.h"
#include "trainer/api/client_options.h"

namespace gradwire {
namespace {

// Ends the job if the trainers have agreed to stop after the step that has just ended.
absl::Status FinishIfStopped(ClientCore& core) {
  if (!core.worker().has_ended()) return absl::OkStatus();
  GW_RETURN_IF_ERROR(core.Finish());
  return absl::CancelledError(
      absl::StrCat("stopped on request, with a checkpoint of step ", core.steps()));
}

}  // namespace

Client::Client(std::unique_ptr<ClientCore> core) : core_(std::move(core)) {}
Client::~Client() = default;

absl::StatusOr<std::unique_ptr<Client>> Client::Connect(const ClientOptions& options,
                                                        ClientModel model) {
  GW_ASSIGN_OR_RETURN(const JobOptions job, JobOptionsOf(options));
  GW_ASSIGN_OR_RETURN(const SessionOptions cluster, ClusterOf(options));
  GW_ASSIGN_OR_RETURN(auto core, ClientCore::Connect(cluster, job, std::move(model), {}));
  return std::unique_ptr<Client>(new Client(std::move(core)));
}

absl::Status Client::Push(size_t tensor, absl::Span<const float> gradient) {
  return core_->Push(tensor, gradient);
}

absl::Status Client::PullRows(size_t table, absl::Span<const uint64_t> ids,
                              absl::Span<float> values, bool training) {
  return core_->PullRows({table, ids, training, values});
}

absl::Status Client::PushRows(size_t table, absl::Span<const uint64_t> ids,
                              absl::Span<const float> gradients) {
  return core_->PushRows(table, ids, gradients);
}

absl::Status Client::SetHyperparameters(const v1::Hyperparameters& hyperparameters) {
  if (const int groups = core_->groups(); hyperparameters.groups_size() > groups)
    return Invalid("the model has ", Count(groups, "optimizer"));
  return core_->SetHyperparameters(hyperparameters);
}

absl::Status Client::ForEachRow(size_t table, const VisitRows& visit) {
  GW_RETURN_IF_ERROR(core_->CheckTable(table));
  return core_->UseWorker([&](Worker& worker) {
    return ForEachPage(std::bind_front(&WholeState::ScanRows, worker.state()), table,
                       worker.plan().trainer().tables(table).width(), false,
                       [&](const OwnedRows& page) {
                         visit(page.ids, page.values);
                         return absl::OkStatus();
                       });
  });
}

absl::Status Client::Wait(float weight) {
  GW_RETURN_IF_ERROR(core_->Wait(weight));
  return FinishIfStopped(*core_);
}

uint64_t Client::steps() const { return core_->steps(); }
absl::Status Client::CatchUp() {
  GW_RETURN_IF_ERROR(core_->CatchUp());
  return FinishIfStopped(*core_);
}

absl::Status Client::Finish() { return core_->Finish(); }
void Client::Abort(const std::string& reason) { core_->Abort(absl::CancelledError(reason)); }
bool Client::failed() const { return core_->failed(); }

}  // namespace gradwire
