#include "trainer/client/checkpointer.h"

#include "common/base/outcome.h"
#include "common/base/report.h"
#include "common/checkpoint/chain.h"
#include "common/checkpoint/ownership.h"
#include "common/checkpoint/trainer_files.h"
#include "common/optimizer/hyperparameters.h"
#include "common/tensor/shape.h"

namespace gradwire {
namespace {

std::vector<Page> FrozenPages(const StoreContents& contents) {
  constexpr int64_t kPageSize = 1 << 20;
  std::vector<Page> pages;
  const v1::TrainerProgram& trainer = contents.plan.trainer();
  for (int i = 0; i < trainer.tensors_size(); ++i) {
    if (!BlocksOf(trainer.blocks(), i).empty()) continue;
    const int64_t size =
        ElementCount({trainer.tensors(i).shape().begin(), trainer.tensors(i).shape().end()});
    for (int64_t offset = 0; offset < size; offset += kPageSize) {
      v1::Block block;
      block.set_tensor(i);
      block.set_offset(offset);
      block.set_size(std::min(kPageSize, size - offset));
      pages.push_back(BorrowPlane(block, 0, contents.tensors[i]));
    }
  }
  return pages;
}

// The bytes of the dense weights and of their optimizer's state.
uint64_t BytesWithState(const v1::TrainerProgram& trainer,
                        const v1::Hyperparameters& hyperparameters) {
  uint64_t floats = 0;
  for (const v1::Block& block : trainer.blocks()) {
    const v1::TensorSpec& tensor = trainer.tensors(block.tensor());
    const bool has_state = tensor.rule() == v1::TensorSpec::RULE_OPTIMIZE;
    const uint64_t states = has_state ? StatesOf(hyperparameters.groups(tensor.group())) : 0;
    floats += block.size() * (1 + states);
  }
  return floats * sizeof(float);
}

}  // namespace

absl::StatusOr<std::optional<FolderLock>> ClaimFolder(const JobOptions& options, bool leads,
                                                      const std::vector<std::string>& endpoints) {
  if (options.checkpoint_dir.empty() || !leads) return std::nullopt;
  return ClaimCheckpointFolder(options.checkpoint_dir, endpoints);
}

absl::StatusOr<v1::Program> CheckpointedProgram(const JobOptions& options) {
  for (const std::string& folder : {options.checkpoint_dir, options.continue_from}) {
    if (folder.empty()) continue;
    const auto newest = CheckpointFinder({RealDisk(), folder}, [](const std::string&) {}).Newest();
    if (absl::IsFailedPrecondition(newest.status())) break;
    GW_RETURN_IF_ERROR(newest.status());
    if (const std::optional<v1::Manifest>& manifest = *newest) return manifest->program();
  }
  return v1::Program();
}

Checkpointer::Checkpointer(const Setup& setup)
    : setup_(setup),
      state_(setup.store, setup.contents.plan),
      folder_(setup.contents.checkpoints->folder()),
      writer_id_(setup.runtime.NewId()),
      taken_(setup.view.steps()),
      taken_at_(setup.runtime.Seconds()) {
  if (setup.view.origin() == wire::ClusterView::ORIGIN_CHECKPOINT) published_ = taken_;
}

absl::StatusOr<Descriptor> Checkpointer::ReserveRoom(const v1::Hyperparameters& hyperparameters,
                                                     uint64_t last_step) const {
  if (!enabled() || !leads() || last_step <= taken_) return Descriptor();
  // The clock may call for a checkpoint at any step.
  const uint64_t every = setup_.options.checkpoint_interval ? 1 : Every();
  const uint64_t coming = (last_step - 1) / every - taken_ / every + 1;
  GW_ASSIGN_OR_RETURN(const std::vector<CheckpointName> present, folder_->Published());
  // The oldest goes only when a new one is whole.
  const uint64_t kept = setup_.options.keep_checkpoints;
  const uint64_t count = std::min(coming, kept + 1 - std::min(present.size(), kept));
  uint64_t bytes = BytesWithState(setup_.store.plan().trainer(), hyperparameters);
  // Each trainer of a geo job saves about as much again.
  if (setup_.contents.plan.pservers(0).geo()) bytes *= 1 + setup_.cluster.roster.trainers_size();
  for (const Page& page : FrozenPages(setup_.contents)) bytes += page.payload.size();
  absl::StatusOr<Descriptor> room =
      gradwire::ReserveRoom(folder_->path() + "/checkpoint", count * bytes);
  if (room.ok()) return room;
  return Annotate(room.status(), "--checkpoint_dir needs room for " + Count(count, "checkpoint"));
}

uint64_t Checkpointer::Every() const {
  const JobOptions& options = setup_.options;
  if (!options.checkpoint_every && options.checkpoint_interval) return UINT64_MAX;
  return options.checkpoint_every.value_or(kDefaultCheckpointEvery);
}

std::optional<uint64_t> Checkpointer::DueAt(uint64_t steps) const {
  uint64_t last = steps - steps % Every();
  const uint64_t requested =
      setup_.options.checkpoint_interval ? setup_.store.requested_checkpoint() : 0;
  if (requested <= steps) last = std::max(last, requested);
  return enabled() && last > taken_ ? std::optional(last) : std::nullopt;
}

absl::StatusOr<bool> Checkpointer::IsTime() {
  const std::optional<absl::Duration>& interval = setup_.options.checkpoint_interval;
  if (!enabled() || !leads() || !interval ||
      setup_.runtime.Seconds() - taken_at_ < absl::ToDoubleSeconds(*interval)) {
    return false;
  }
  GW_RETURN_IF_ERROR(CollectResult(false));
  return !unpublished_ && !publishing_ && setup_.store.requested_checkpoint() <= taken_;
}

absl::Status Checkpointer::Take(uint64_t steps) {
  taken_ = steps;
  taken_at_ = setup_.runtime.Seconds();
  if (!enabled() || (!leads() && !setup_.contents.plan.pservers(0).relaxed()))
    return absl::OkStatus();
  GW_RETURN_IF_ERROR(CollectResult(true));
  GW_RETURN_IF_ERROR(Snapshot(steps, true));
  unpublished_ = leads();
  return absl::OkStatus();
}

absl::Status Checkpointer::Snapshot(uint64_t steps, bool writes) const {
  wire::Request request;
  request.mutable_snapshot()->set_steps(steps);
  if (writes) {
    // The store chooses the replica.
    request.mutable_snapshot()->set_writer(0);
    const auto parent = takes_increments_
                            ? ChooseParent(*folder_, setup_.contents.plan.trainer(), steps)
                            : std::nullopt;
    if (parent) *request.mutable_snapshot()->mutable_parent() = IdOf(*parent);
  }
  return state_.AskAll(request).status();
}

absl::StatusOr<std::vector<wire::Response>> Checkpointer::AwaitSnapshot(uint64_t steps) const {
  wire::Request request;
  request.set_await_written(steps);
  GW_ASSIGN_OR_RETURN(const std::vector<Response> responses, state_.AskAll(request));
  std::vector<wire::Response> shards;
  for (const Response& response : responses) {
    if (response.body.result() != wire::Response::RESULT_DONE)
      return Refused("shard ", shards.size(), ": ", Printable(response.body.error()));
    shards.push_back(response.body);
  }
  return shards;
}

absl::Status Checkpointer::HashLastState(uint64_t steps) {
  if (last_hashed_ == steps) return absl::OkStatus();
  GW_RETURN_IF_ERROR(Snapshot(steps, false));
  GW_ASSIGN_OR_RETURN(const std::vector<wire::Response> shards, AwaitSnapshot(steps));
  uint64_t hash = 0;
  for (const wire::Response& shard : shards) {
    if (!shard.has_state_hash()) return Refused("the pservers have no snapshot of step ", steps);
    hash += shard.state_hash();
  }
  hashes_.push_back({steps, hash});
  return absl::OkStatus();
}

absl::Status Checkpointer::Settle(uint64_t steps) {
  // The next view's trainers take no checkpoint of its first version, or of any before.
  if (setup_.contents.plan.pservers(0).relaxed()) {
    if (leads() && DueAt(steps)) GW_RETURN_IF_ERROR(Take(steps));
    taken_ = steps;
  }
  GW_RETURN_IF_ERROR(Publish());
  return CollectResult(true);
}

absl::Status Checkpointer::SaveScript(uint64_t steps, absl::string_view state) {
  // The state is never written twice, since a manifest may hold its checksum already.
  if (!enabled() || published_ == steps || std::exchange(script_saved_, steps) == steps)
    return absl::OkStatus();
  return WriteScriptState(*folder_, {steps, setup_.view.generation()}, setup_.cluster.trainer,
                          writer_id_, state);
}

absl::Status Checkpointer::SaveLocalState(uint64_t steps) {
  if (!enabled() || !setup_.store.has_local_state() || published_ == steps ||
      std::exchange(local_state_saved_, steps) == steps) {
    return absl::OkStatus();
  }
  GW_ASSIGN_OR_RETURN(const PageSource pages, setup_.store.LocalState());
  return WriteLocalState(*folder_, {steps, setup_.view.generation()}, setup_.cluster.trainer,
                         writer_id_, pages);
}

absl::StatusOr<const CheckpointFolder*> Checkpointer::FolderOfOrigin() const {
  const bool resumed = setup_.view.origin() == wire::ClusterView::ORIGIN_CHECKPOINT;
  const CheckpointFolder* folder =
      resumed ? folder_ : setup_.contents.checkpoints->earlier_folder();
  if (folder != nullptr) return folder;
  return Refused(resumed ? "--checkpoint_dir" : "--continue_from",
                 " is set on trainer 0 but not on trainer ", setup_.cluster.trainer);
}

absl::StatusOr<std::optional<Payload>> Checkpointer::LoadScript(uint32_t trainer) const {
  if (!setup_.view.has_checkpoint()) return std::nullopt;
  GW_ASSIGN_OR_RETURN(const CheckpointFolder* folder, FolderOfOrigin());
  GW_ASSIGN_OR_RETURN(const v1::Manifest manifest, folder->ReadManifest(setup_.view.checkpoint()));
  return ReadScriptState(*folder, manifest, trainer);
}

absl::Status Checkpointer::RestoreLocalState() {
  ParameterStore& store = setup_.store;
  if (!store.has_local_state()) return absl::OkStatus();
  if (!setup_.view.has_checkpoint()) return store.RestoreLocalState(nullptr);
  GW_ASSIGN_OR_RETURN(const CheckpointFolder* folder, FolderOfOrigin());
  GW_ASSIGN_OR_RETURN(const v1::Manifest manifest, folder->ReadManifest(setup_.view.checkpoint()));
  return store.RestoreLocalState(ReadLocalState(*folder, manifest, setup_.cluster.trainer));
}

absl::Status Checkpointer::AddFilesOfTrainers(v1::Manifest& manifest) const {
  const wire::ClusterView& view = setup_.view;
  const v1::CheckpointId* const origin =
      view.origin() == wire::ClusterView::ORIGIN_CHECKPOINT ? &view.checkpoint() : nullptr;
  for (const uint32_t trainer : setup_.cluster.roster.trainers()) {
    // A relaxed job's trainer that has finished early has saved its last state under fewer steps.
    if (setup_.contents.plan.pservers(0).relaxed())
      GW_RETURN_IF_ERROR(CarryScriptState(*folder_, NameOf(manifest), origin, trainer, writer_id_));
    GW_RETURN_IF_ERROR(AddTrainerFiles(*folder_, trainer, manifest));
    if (setup_.store.has_local_state() && !manifest.local_states().contains(trainer)) {
      return Refused("trainer ", trainer,
                     " has left no state in --checkpoint_dir=", folder_->path(),
                     "; all trainers must share that folder");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Checkpointer::Written> Checkpointer::Write(uint64_t steps) const {
  const CheckpointSource& checkpoints = *setup_.contents.checkpoints;
  v1::Manifest manifest =
      checkpoints.ManifestOf(setup_.contents.plan, {steps, setup_.view.generation()});
  const std::string path = folder_->PathOf(NameOf(manifest));
  GW_ASSIGN_OR_RETURN(const std::vector<wire::Response> shards, AwaitSnapshot(steps));
  uint64_t hash = 0;
  // A partition that cannot give its changes, or has too many, gives all its rows.
  std::optional<CheckpointName> parent;
  for (const wire::Response& shard : shards) {
    if (!shard.has_file()) return Written();
    *manifest.add_shards() = shard.file();
    hash += shard.state_hash();
    if (!shard.has_parent()) continue;
    if (parent && parent != NameOf(shard.parent())) return Written();
    if (shard.elapsed_size() != manifest.tables_size()) return Invalid("a shard lacks a table");
    parent = NameOf(shard.parent());
    *manifest.mutable_elapsed() = shard.elapsed();
  }
  const absl::StatusOr<bool> linked = parent ? BuildOn(*folder_, *parent, manifest) : true;
  if (absl::IsNotFound(linked.status()) || absl::IsDataLoss(linked.status())) return Written();
  GW_RETURN_IF_ERROR(linked.status());
  if (std::vector<Page> frozen = FrozenPages(setup_.contents); !frozen.empty()) {
    GW_ASSIGN_OR_RETURN(*manifest.mutable_frozen(),
                        PageWriter(folder_->disk(), path, "frozen", writer_id_)
                            .WriteAll(PagesOf(std::move(frozen))));
  }
  GW_RETURN_IF_ERROR(AddFilesOfTrainers(manifest));
  GW_RETURN_IF_ERROR(CheckMappedFiles());
  GW_RETURN_IF_ERROR(checkpoints.Publish(manifest, writer_id_, setup_.options.keep_checkpoints));
  return Written{true, parent ? std::nullopt : std::optional(hash), *linked};
}

absl::Status Checkpointer::Publish() {
  GW_RETURN_IF_ERROR(CollectResult(false));
  if (!std::exchange(unpublished_, false)) return absl::OkStatus();
  publishing_steps_ = taken_;
  publishing_ = setup_.runtime.InBackground([this] { written_ = Write(publishing_steps_); });
  return absl::OkStatus();
}

absl::Status Checkpointer::CollectResult(bool wait) {
  if (!publishing_ || !publishing_->HasEnded(wait)) return absl::OkStatus();
  publishing_.reset();
  const Written written = written_.value_or(Written());
  takes_increments_ &= written.has_hard_links;
  if (written.published) published_ = publishing_steps_;
  if (written.hash) {
    last_hashed_ = publishing_steps_;
    hashes_.push_back({publishing_steps_, *written.hash});
  }
  // The store's next call says so too, unless the store can join the next view by itself.
  if (OutcomeOf(written_.status()) == Outcome::kViewEnded) return absl::OkStatus();
  // What has ended the store is not the checkpoint's fault.
  if (!written_.ok()) GW_RETURN_IF_ERROR(setup_.store.AwaitTrouble(absl::ZeroDuration()));
  return Annotate(written_.status(), absl::StrCat("the checkpoint of step ", publishing_steps_));
}

void Checkpointer::Abandon() {
  unpublished_ = false;
  CollectResult(true).IgnoreError();
}

absl::Status Checkpointer::Conclude(uint64_t steps) {
  if (!enabled() || !leads()) return absl::OkStatus();
  GW_RETURN_IF_ERROR(Publish());
  GW_RETURN_IF_ERROR(CollectResult(true));
  // It takes another turn if the pserver that was writing has died.
  for (int turn = 0; published_ != steps; ++turn) {
    if (turn > setup_.options.replicas.value_or(1))
      return Refused("the pservers have no snapshot of step ", steps);
    GW_RETURN_IF_ERROR(Take(steps));
    GW_RETURN_IF_ERROR(Publish());
    GW_RETURN_IF_ERROR(CollectResult(true));
  }
  return absl::OkStatus();
}

}  // namespace gradwire
