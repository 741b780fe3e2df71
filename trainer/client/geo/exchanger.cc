#include "trainer/client/geo/exchanger.h"

#include "common/base/outcome.h"
#include "common/rows/encoding.h"
#include "common/rows/pages.h"
#include "trainer/client/whole_state.h"

namespace gradwire {

void Exchanger::BeginView(const wire::ClusterView& view) {
  shares_ = OwnSharesOf(view, cluster_.rank().value_or(0), false).slices.size();
  rejoined_view_.reset();
}

std::vector<Rows> Exchanger::Offer::RowViews() const {
  std::vector<Rows> views(rows.size());
  std::ranges::transform(rows, views.begin(), &OwnedRows::view);
  return views;
}

absl::Status Exchanger::Begin(Offer offer) {
  GW_CHECK(!is_open());
  if (!CheckRowsFit(remote_.plan(), offer.RowViews()).ok()) return TooManyRowsForAnExchange();
  offer.commit.set_rows(!offer.rows.empty());
  offer_ = std::move(offer);
  Send();
  return absl::OkStatus();
}

void Exchanger::Send() {
  const Offer& offer = offer_.value();
  wire::Commit empty;
  empty.set_agenda(offer.commit.agenda());
  *empty.mutable_hyperparameters() = offer.commit.hyperparameters();
  empty.mutable_exchange()->set_activity(wire::ACTIVITY_FINISHED);
  std::vector<wire::Commit> commits(shares_, empty);
  commits[0] = offer.commit;
  remote_.Commit(std::move(commits));
  for (const auto& [tensor, gradient] : offer.tensors) remote_.Push(0, tensor, gradient, SIZE_MAX);
  if (!offer.rows.empty()) remote_.PushRows(0, offer.RowViews());
  // A commit with no push leaves only with a wait.
  remote_.StepEndsWithin(absl::ZeroDuration());
}

absl::StatusOr<Exchanger::Answer> Exchanger::Await() {
  Answer answer;
  while (!std::exchange(has_missed_totals_, false)) {
    absl::StatusOr<wire::StepTotals> totals = remote_.AwaitStep(nullptr);
    if (totals.ok()) {
      answer = {*std::move(totals), remote_.TakeUpdatedRows()};
      break;
    }
    GW_RETURN_IF_ERROR(Rejoin(totals.status()));
  }
  offer_.reset();
  // Only some may have heard of a stop or a checkpoint in the view that has ended.
  if (answer.totals.postponed())
    return StatusWith(Outcome::kViewEnded, "trainers that disagree on their next exchange");
  if (std::exchange(has_missed_rows_, false)) {
    GW_ASSIGN_OR_RETURN(answer.rows, ReadTables());
  }
  return answer;
}

absl::Status Exchanger::CheckForTrouble() {
  const absl::Status trouble = remote_.AwaitTrouble(absl::ZeroDuration());
  return trouble.ok() ? trouble : Rejoin(trouble);
}

absl::Status Exchanger::Rejoin(const absl::Status& cause) {
  before_rejoin_();
  GW_ASSIGN_OR_RETURN(const RemoteStore::Rejoined rejoined, remote_.Rejoin(cause));
  BeginView(rejoined.view);
  rejoined_view_ = rejoined.view;
  ++rejoins_;
  has_missed_totals_ |= rejoined.step_has_ended;
  has_missed_rows_ = true;
  if (is_open() && !has_missed_totals_) Send();
  return absl::OkStatus();
}

absl::Status Exchanger::Retry(absl::FunctionRef<absl::Status()> call) {
  for (absl::Status status = call(); !status.ok(); status = call())
    GW_RETURN_IF_ERROR(Rejoin(status));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<OwnedRows>> Exchanger::ReadTables() {
  const ScanRows scan = std::bind_front(&WholeState::ScanRows, WholeState(remote_, remote_.plan()));
  std::vector<OwnedRows> all;
  const auto keep = [&](const OwnedRows& rows) {
    all.push_back(rows);
    return absl::OkStatus();
  };
  for (uint32_t table = 0; const v1::TableSpec& spec : remote_.plan().trainer().tables()) {
    GW_RETURN_IF_ERROR(Retry([&] { return ForEachPage(scan, table, spec.width(), false, keep); }));
    ++table;
  }
  return all;
}

}  // namespace gradwire
