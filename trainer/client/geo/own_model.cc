#include "trainer/client/geo/own_model.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "common/base/report.h"
#include "common/checkpoint/partition_pages.h"
#include "common/job/commit.h"
#include "pserver/storage/table_snapshot.h"

namespace gradwire {
namespace {

absl::Status CheckTables(const v1::TrainerProgram& program) {
  for (const v1::TableSpec& table : program.tables()) {
    const v1::TableLimits& limits = table.limits();
    if (limits.admit_after() <= 1 && limits.expire_after() == 0 && limits.max_rows() == 0) continue;
    return Invalid("table ", Printable(table.name()),
                   " has admit_after, expire_after or max_rows, which mode geo cannot apply, since "
                   "each trainer has a copy of the table");
  }
  return absl::OkStatus();
}

// The advice in a table's error is for a pserver.
absl::Status ExplainMemory(const absl::Status& status) {
  if (!absl::IsResourceExhausted(status)) return status;
  return Annotate(status, "in mode geo each trainer must have room for all tables, but");
}

// Cuts a snapshot's pages into those that can be stored.
PageSource ByBucket(PageSource snapshot) {
  return [snapshot = std::move(snapshot),
          parts = std::deque<Page>()]() mutable -> absl::StatusOr<std::optional<Page>> {
    while (parts.empty()) {
      GW_ASSIGN_OR_RETURN(std::optional<Page> page, snapshot());
      if (!page || !page->header.has_rows()) return page;
      GW_RETURN_IF_ERROR(ForEachBucket(*page, [&](const Page& part) {
        parts.push_back({part.header, part.payload.Copy()});
        return absl::OkStatus();
      }));
    }
    Page part = std::move(parts.front());
    parts.pop_front();
    return part;
  };
}

}  // namespace

OwnModel::OwnModel(const StoreContents& contents, const GeoSchedule& schedule,
                   std::unique_ptr<Updater> updater, uint32_t trainer)
    : plan_(InOnePartition(contents.plan)),
      schedule_(schedule),
      local_(plan_.pservers(0), contents.tensors, std::move(updater), trainer),
      samples_(schedule.fragments()) {}

absl::StatusOr<std::unique_ptr<OwnModel>> OwnModel::Create(const StoreContents& contents,
                                                           const GeoSchedule& schedule,
                                                           std::unique_ptr<Updater> updater,
                                                           uint32_t trainer) {
  GW_RETURN_IF_ERROR(CheckTables(contents.plan.trainer()));
  std::unique_ptr<OwnModel> model(new OwnModel(contents, schedule, std::move(updater), trainer));
  GW_RETURN_IF_ERROR(model->local_.Load(PagesOf({})));
  model->tensors_ = std::make_unique<TensorDrift>(model->local_.partition());
  model->rows_ = std::make_unique<RowDrift>(model->local_, model->schedule_);
  GW_RETURN_IF_ERROR(model->tensors_->ShareOwnWeights());
  return model;
}

absl::StatusOr<wire::StepTotals> OwnModel::Update(const wire::Commit& commit, uint64_t step) {
  for (const v1::Optimizer& optimizer : commit.hyperparameters().groups()) {
    if (!optimizer.has_ftrl()) continue;
    return Invalid(
        "mode geo cannot use ftrl, which computes each weight from its own state and so "
        "would undo every merge; use adagrad");
  }
  const double samples = commit.samples() > 0 ? commit.samples() : double{commit.weight()};
  for (double& unsent : samples_) unsent += Works(commit) ? samples : 0;
  GW_RETURN_IF_ERROR(rows_->Touch(local_.RowsOf(commit)));
  absl::StatusOr<wire::StepTotals> totals = local_.Update(commit, step);
  GW_RETURN_IF_ERROR(ExplainMemory(totals.status()));
  return totals;
}

bool OwnModel::IsMerged() const { return *std::ranges::max_element(samples_) == 0; }

absl::StatusOr<Exchanger::Offer> OwnModel::Take(uint32_t fragment) {
  Exchanger::Offer offer;
  offer.commit.set_weight(std::exchange(samples_[fragment], 0));
  if (offer.commit.weight() == 0) return offer;
  GW_ASSIGN_OR_RETURN(const std::vector<uint32_t> blocks, tensors_->Take(blocks_[fragment]));
  for (const uint32_t id : blocks) {
    offer.commit.mutable_exchange()->add_blocks(id);
    const uint32_t tensor = plan_.trainer().blocks(id).tensor();
    offer.tensors[tensor] = tensors_->difference(tensor);
  }
  GW_ASSIGN_OR_RETURN(offer.rows, rows_->Take(fragment));
  return offer;
}

void OwnModel::Receive(std::vector<OwnedRows> rows) {
  for (OwnedRows& some : rows) rows_->Receive(std::move(some));
}

absl::Status OwnModel::Merge() {
  GW_RETURN_IF_ERROR(tensors_->Merge());
  return ExplainMemory(rows_->Merge());
}

absl::StatusOr<PageSource> OwnModel::Save(std::optional<uint64_t> steps_until_merge) {
  GW_ASSIGN_OR_RETURN(PageSource model, local_.partition().Snapshot({}));
  std::vector<Page> drift(1);
  v1::GeoPage& divider = *drift[0].header.mutable_geo();
  divider.mutable_samples()->Add(samples_.begin(), samples_.end());
  if (steps_until_merge) divider.set_steps_until_merge(*steps_until_merge);
  std::ranges::move(tensors_->Bases(), std::back_inserter(drift));
  std::ranges::move(rows_->Bases(), std::back_inserter(drift));
  drift.emplace_back().header.mutable_geo()->set_answer(true);
  std::ranges::move(rows_->Answer(), std::back_inserter(drift));
  return Chain(ByBucket(std::move(model)), PagesOf(std::move(drift)));
}

absl::Status OwnModel::RestoreSamples(const v1::GeoPage& page) {
  double most = 0;
  for (const double samples : page.samples()) {
    if (!std::isfinite(samples) || samples < 0) return Invalid("it counts ", samples, " samples");
    most = std::max(most, samples);
  }
  // With other fragments, the figures only say whether anything is left to send.
  samples_.assign(samples_.size(), most);
  if (std::ssize(samples_) == page.samples_size())
    samples_.assign(page.samples().begin(), page.samples().end());
  return absl::OkStatus();
}

absl::StatusOr<OwnModel::Restored> OwnModel::Restore(const PageSource& pages) {
  Restored restored;
  enum { kModel, kBases, kAnswer } section = kModel;
  const auto restore = [&](Page page) {
    const v1::StatePage& header = page.header;
    if (header.has_geo()) {
      section = header.geo().answer() ? kAnswer : kBases;
      if (header.geo().has_steps_until_merge())
        restored.steps_until_merge = header.geo().steps_until_merge();
      return section == kBases ? RestoreSamples(header.geo()) : absl::OkStatus();
    }
    if (header.tensor().plane() == kErrorPlane) {
      restored.errors.push_back(std::move(page));
      return absl::OkStatus();
    }
    if (header.body_case() == v1::StatePage::BODY_NOT_SET) return absl::OkStatus();
    if (section == kModel) return ExplainMemory(local_.partition().Write(header, page.payload));
    if (header.has_tensor()) return SetBase(header.tensor(), page.payload);
    return section == kBases ? rows_->RestoreBases(page) : rows_->RestoreAnswer(page);
  };
  GW_RETURN_IF_ERROR(VisitPages(PagesWithin(plan_.pservers(0), pages), restore));
  return restored;
}

}  // namespace gradwire
