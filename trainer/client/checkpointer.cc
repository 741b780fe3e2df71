#include "trainer/client/checkpointer.h"

#include "common/base/fingerprint.h"
#include "common/base/machine.h"
#include "common/base/report.h"
#include "common/checkpoint/ownership.h"
#include "common/optimizer/hyperparameters.h"
#include "common/tensor/shape.h"

namespace gradwire {
namespace {

std::string ScriptFile(uint32_t trainer) { return absl::StrCat("trainer-", trainer); }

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
      pages.push_back({PageOf(block, 0)});
      pages.back().payload.Append(
          {AsBytes(absl::MakeSpan(contents.tensors[i] + offset, block.size()))});
    }
  }
  return pages;
}

// The dense weights and their optimizer's state.
uint64_t DenseBytes(const v1::TrainerProgram& trainer, const v1::Hyperparameters& hyperparameters) {
  uint64_t floats = 0;
  for (const v1::Block& block : trainer.blocks()) {
    const v1::TensorSpec& tensor = trainer.tensors(block.tensor());
    const bool has_state = tensor.rule() == v1::TensorSpec::RULE_OPTIMIZE;
    const uint64_t states = has_state ? StatesOf(hyperparameters.groups(tensor.group())) : 0;
    floats += block.size() * (1 + states);
  }
  return floats * sizeof(float);
}

absl::StatusOr<v1::CheckpointFile> Summarize(Disk& disk, const std::string& folder,
                                             const std::string& name) {
  GW_ASSIGN_OR_RETURN(const MappedFile file, disk.Read(folder + "/" + name));
  PageReader reader(file, folder + "/" + name);
  if (const absl::Status read = reader.Next().status(); !read.ok()) return Invalid(read.message());
  v1::CheckpointFile summary;
  summary.set_name(name);
  summary.set_bytes(file.bytes.size());
  summary.set_checksum(reader.checksum());
  return summary;
}

}  // namespace

absl::StatusOr<std::optional<FolderLock>> ClaimFolder(const JobOptions& options, uint32_t trainer,
                                                      const std::vector<std::string>& endpoints) {
  if (options.checkpoint_dir.empty() || trainer != 0) return std::nullopt;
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

std::shared_ptr<Origins> NewOrigins(const JobOptions& options, v1::Manifest job,
                                    uint64_t last_step) {
  Origins::Options origins{.job = std::move(job),
                           .last_step = last_step,
                           .say = [](const std::string& text) { Log(text); }};
  if (!options.checkpoint_dir.empty()) origins.own.emplace(RealDisk(), options.checkpoint_dir);
  if (!options.continue_from.empty()) origins.earlier.emplace(RealDisk(), options.continue_from);
  return origins.own || origins.earlier ? std::make_shared<Origins>(std::move(origins)) : nullptr;
}

Checkpointer::Checkpointer(const Parts& parts)
    : parts_(parts),
      round_(parts.store.round()),
      folder_(parts.contents.origins ? parts.contents.origins->folder() : nullptr),
      writer_id_(RandomId()),
      taken_(round_.started.steps()) {
  if (round_.started.checkpoint() != 0) published_ = taken_;
}

absl::StatusOr<Descriptor> Checkpointer::ReserveRoom(const v1::Hyperparameters& hyperparameters,
                                                     uint64_t last_step) const {
  if (!enabled() || parts_.trainer != 0 || last_step <= taken_) return Descriptor();
  const uint64_t every = parts_.options.checkpoint_every.value_or(kDefaultCheckpointEvery);
  const uint64_t coming = (last_step - 1) / every - taken_ / every + 1;
  GW_ASSIGN_OR_RETURN(const std::vector<CheckpointName> present, folder_->Published());
  // The oldest goes only when a new one is whole.
  const uint64_t count = std::min(
      coming, CheckpointFolder::kKept + 1 - std::min(present.size(), CheckpointFolder::kKept));
  uint64_t bytes = DenseBytes(parts_.contents.plan.trainer(), hyperparameters);
  for (const Page& page : FrozenPages(parts_.contents)) bytes += page.payload.size();
  absl::StatusOr<Descriptor> room =
      gradwire::ReserveRoom(folder_->path() + "/checkpoint", count * bytes);
  if (room.ok()) return room;
  return Annotate(room.status(), "--checkpoint_dir needs room for " + Count(count, "checkpoint"));
}

std::optional<uint64_t> Checkpointer::DueAt(uint64_t steps) const {
  const uint64_t last =
      steps - steps % parts_.options.checkpoint_every.value_or(kDefaultCheckpointEvery);
  return enabled() && last > taken_ ? std::optional(last) : std::nullopt;
}

absl::Status Checkpointer::Take(uint64_t steps) {
  taken_ = steps;
  if (!enabled() || (parts_.trainer != 0 && !parts_.contents.plan.pservers(0).relaxed()))
    return absl::OkStatus();
  GW_RETURN_IF_ERROR(Check(true));
  unpublished_ = parts_.trainer == 0;
  return parts_.store.Snapshot(steps);
}

absl::Status Checkpointer::SaveScript(uint64_t steps, absl::string_view state) {
  // A manifest may have its checksum already.
  if (!enabled() || published_ == steps || std::exchange(script_saved_, steps) == steps)
    return absl::OkStatus();
  Page page;
  page.payload.Append({state});
  return PageWriter(folder_->disk(), folder_->PathOf({steps, round_.generation}),
                    ScriptFile(parts_.trainer), writer_id_)
      .WriteAll(PagesOf({page}))
      .status();
}

absl::StatusOr<std::optional<std::string>> Checkpointer::LoadScript(uint32_t trainer) const {
  const CheckpointName name{round_.started.steps(), round_.started.checkpoint()};
  if (!enabled() || name.generation == 0) return std::nullopt;
  GW_ASSIGN_OR_RETURN(const v1::Manifest manifest, folder_->ReadManifest(name));
  const auto file = manifest.scripts().find(trainer);
  if (file == manifest.scripts().end()) return std::nullopt;
  GW_ASSIGN_OR_RETURN(const std::optional<Page> page,
                      ReadPages(folder_->disk(), folder_->PathOf(name), file->second)());
  std::string state(page ? page->payload.size() : 0, 0);
  if (page) PayloadReader(page->payload).CopyTo(state.data(), state.size());
  return state;
}

absl::StatusOr<bool> Checkpointer::Write(uint64_t steps) const {
  const Origins& origins = *parts_.contents.origins;
  v1::Manifest manifest = origins.ManifestOf(parts_.contents.plan, {steps, round_.generation});
  const std::string path = folder_->PathOf(NameOf(manifest));
  GW_ASSIGN_OR_RETURN(const std::vector<v1::CheckpointFile> shards,
                      parts_.store.AwaitWritten(steps));
  if (shards.empty()) return false;
  manifest.mutable_shards()->Add(shards.begin(), shards.end());
  if (std::vector<Page> frozen = FrozenPages(parts_.contents); !frozen.empty()) {
    GW_ASSIGN_OR_RETURN(*manifest.mutable_frozen(),
                        PageWriter(folder_->disk(), path, "frozen", writer_id_)
                            .WriteAll(PagesOf(std::move(frozen))));
  }
  for (uint32_t trainer = 0; trainer < parts_.trainers; ++trainer) {
    GW_ASSIGN_OR_RETURN(const bool saved, folder_->disk().Exists(path + "/" + ScriptFile(trainer)));
    if (!saved) continue;
    GW_ASSIGN_OR_RETURN((*manifest.mutable_scripts())[trainer],
                        Summarize(folder_->disk(), path, ScriptFile(trainer)));
  }
  GW_RETURN_IF_ERROR(CheckMappedFiles());
  GW_RETURN_IF_ERROR(origins.Publish(manifest, writer_id_));
  return true;
}

absl::Status Checkpointer::Publish() {
  GW_RETURN_IF_ERROR(Check());
  if (!std::exchange(unpublished_, false)) return absl::OkStatus();
  publishing_steps_ = taken_;
  publishing_ = std::async(std::launch::async, &Checkpointer::Write, this, taken_);
  return absl::OkStatus();
}

absl::Status Checkpointer::Check(bool wait) {
  if (!publishing_.valid() ||
      (!wait && publishing_.wait_for(std::chrono::seconds(0)) != std::future_status::ready)) {
    return absl::OkStatus();
  }
  const absl::StatusOr<bool> written = publishing_.get();
  if (written.value_or(false)) published_ = publishing_steps_;
  // What has ended the store is not the checkpoint's fault.
  if (!written.ok()) GW_RETURN_IF_ERROR(parts_.store.AwaitTrouble(absl::ZeroDuration()));
  return Annotate(written.status(), absl::StrCat("the checkpoint of step ", publishing_steps_));
}

absl::Status Checkpointer::Conclude(uint64_t steps) {
  if (!enabled() || parts_.trainer != 0) return absl::OkStatus();
  GW_RETURN_IF_ERROR(Publish());
  GW_RETURN_IF_ERROR(Check(true));
  // It takes another turn if the pserver that was writing has died.
  for (int turn = 0; published_ != steps; ++turn) {
    if (turn > parts_.options.replicas.value_or(1))
      return Refused("the pservers have no snapshot of step ", steps);
    GW_RETURN_IF_ERROR(Take(steps));
    GW_RETURN_IF_ERROR(Publish());
    GW_RETURN_IF_ERROR(Check(true));
  }
  return absl::OkStatus();
}

}  // namespace gradwire
