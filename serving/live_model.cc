#include "serving/live_model.h"

#include "common/base/clock.h"
#include "trainer/ops/initializer.h"

namespace gradwire {

absl::Status LiveModel::Load(const std::string& path) {
  Notes ignored;
  GW_ASSIGN_OR_RETURN(Model model, LoadModel(path, {}, ignored, Use::kInference));
  Follower::Update update;
  for (v1::Parameter& parameter : *model.program.mutable_parameters()) {
    const size_t size = ElementCount({parameter.shape().begin(), parameter.shape().end()});
    Initialize(parameter, 0, absl::MakeSpan(update.tensors.values().emplace_back(size)));
    parameter.set_constant(0);
  }
  ServedTables& tables = update.all_rows.emplace();
  for (uint32_t index = 0; const v1::Table& table : model.program.tables()) {
    const SavedTable& saved = model.tables[table.name()];
    tables.AddTable(table.width(), 0);
    GW_RETURN_IF_ERROR(tables.Write(Rows{index++, saved.ids, saved.values}));
  }
  GW_RETURN_IF_ERROR(CheckMappedFiles());
  return Annotate(Install(std::move(model.program), update), path);
}

absl::StatusOr<bool> LiveModel::CatchUp(Follower& follower) {
  GW_ASSIGN_OR_RETURN(std::optional<Follower::Update> update, follower.Next());
  if (!update) return false;
  const v1::Manifest& manifest = update->manifest;
  absl::Status status =
      manifest.has_program()
          ? CheckProgramFits(manifest)
          : Refused("it is a script's, which only that script can run; see gw.follow");
  if (status.ok()) status = Install(manifest.program(), *update);
  if (status.ok()) return true;
  follower.Forget();
  return Annotate(
      status, absl::StrCat("the checkpoint of step ", manifest.step(), " in ", follower.path()));
}

absl::StatusOr<std::shared_ptr<const LiveModel::Structure>> LiveModel::StructureOf(
    v1::Program program) const {
  std::shared_ptr<const Structure> present = status().structure;
  if (present && present->program.SerializeAsString() == program.SerializeAsString())
    return present;
  GW_ASSIGN_OR_RETURN(const auto predictor, Predictor::ForScoring(program, 1, nullptr));
  GW_ASSIGN_OR_RETURN(ModelSignature signature, ModelSignature::Of(predictor->workload()));
  return std::make_shared<const Structure>(Structure{std::move(program), std::move(signature)});
}

absl::Status LiveModel::Install(v1::Program program, Follower::Update& update) {
  GW_ASSIGN_OR_RETURN(const auto structure, StructureOf(std::move(program)));
  MutexLock turn(turnstile_);
  const std::unique_lock alone(weights_mutex_);
  tensors_.swap(update.tensors.values());
  absl::Status applied = update.ApplyTo(tables_);
  MutexLock lock(status_mutex_);
  status_ = {.structure = applied.ok() ? structure : nullptr,
             .step = update.manifest.step(),
             .updates = status_.updates + 1,
             .updated_at = MonotonicSeconds(),
             .table_rows = tables_.CountRows(),
             .table_bytes = tables_.CountBytes()};
  return applied;
}

absl::StatusOr<LiveModel::Scores> LiveModel::Score(const InferRequest& request,
                                                   Scorer& scorer) const {
  const std::shared_lock shared = [this] {
    MutexLock turn(turnstile_);
    return std::shared_lock(weights_mutex_);
  }();
  const Status now = status();
  if (!now.structure) return absl::UnavailableError("the model has no checkpoint yet");
  GW_ASSIGN_OR_RETURN(const Source rows, now.structure->signature.Bind(request));
  if (scorer.structure_ != now.structure) {
    scorer = {};
    const auto read_rows = [this](absl::Span<const RowQuery> queries, bool) {
      for (const RowQuery& query : queries) tables_.Read(query);
      return absl::OkStatus();
    };
    GW_ASSIGN_OR_RETURN(scorer.predictor_,
                        Predictor::ForScoring(now.structure->program, threads_, read_rows));
    scorer.structure_ = now.structure;
  }
  if (std::exchange(scorer.update_, now.updates) != now.updates)
    scorer.predictor_->SetParameters(tensors_);
  GW_ASSIGN_OR_RETURN(std::vector<float> outputs, scorer.predictor_->Score(*rows));
  return Scores{now.structure, now.step, std::move(outputs)};
}

LiveModel::Status LiveModel::status() const {
  MutexLock lock(status_mutex_);
  return status_;
}

}  // namespace gradwire
