#include "common/checkpoint/source.h"

#include "absl/strings/str_join.h"
#include "common/base/report.h"
#include "common/checkpoint/partition_pages.h"
#include "common/checkpoint/trainer_files.h"
#include "common/plan/settings.h"

namespace gradwire {
namespace {

// The names of the tables whose saved rows the plan would round. The plan has all saved tables.
std::vector<std::string> NarrowedTables(const v1::Manifest& saved, const v1::Plan& plan) {
  std::vector<std::string> names;
  for (int i = 0; i < saved.tables_size(); ++i) {
    if (saved.tables(i).type() == v1::ROW_TYPE_FLOAT32 &&
        plan.trainer().tables(i).type() == v1::ROW_TYPE_BF16) {
      names.push_back(saved.tables(i).name());
    }
  }
  return names;
}

// A manifest's tensors and tables, without what a job may change about them.
v1::Manifest Essentials(const v1::Manifest& manifest) {
  v1::Manifest essentials;
  for (const v1::TensorSpec& tensor : manifest.tensors()) {
    v1::TensorSpec& kept = *essentials.add_tensors() = tensor;
    kept.clear_group();
  }
  for (const v1::TableSpec& table : manifest.tables()) {
    v1::TableSpec& kept = *essentials.add_tables();
    kept.set_name(table.name());
    kept.set_width(table.width());
    kept.set_states(table.states());
    kept.set_row_states(table.row_states());
  }
  return essentials;
}

// Whether a program is the saved one with one more extension of its fields. Its tensors and tables
// then begin with the saved ones.
bool Extends(const v1::Program& program, const v1::Program& saved) {
  const int count = saved.inputs_size();
  if (count == 0 || program.inputs_size() <= count || program.name() != saved.name()) return false;
  for (int i = 0; i < count; ++i) {
    if (program.inputs(i).SerializeAsString() != saved.inputs(i).SerializeAsString()) return false;
  }
  return program.inputs(count).extension() > saved.inputs(count - 1).extension();
}

// Leaves of `job` what a checkpoint from before its extension can have.
void DropExtension(const v1::Manifest& saved, v1::Manifest& job) {
  while (job.tensors_size() > saved.tensors_size()) job.mutable_tensors()->RemoveLast();
  while (job.tables_size() > saved.tables_size()) job.mutable_tables()->RemoveLast();
  for (v1::Setting& setting : *job.mutable_model()) {
    for (const v1::Setting& old : saved.model()) {
      if (setting.name() == "--model" && old.name() == setting.name()) setting = old;
    }
  }
}

}  // namespace

CheckpointSource::CheckpointSource(Options options) : options_(std::move(options)) {
  if (options_.own) own_.emplace(*options_.own, options_.say);
  // An earlier job's damage is an error, and is not passed over.
  if (options_.earlier) earlier_.emplace(*options_.earlier, [](const std::string&) {});
}

v1::Manifest CheckpointSource::ManifestOf(const v1::Plan& plan, CheckpointName name) const {
  v1::Manifest manifest = options_.job;
  manifest.set_step(name.step);
  manifest.set_generation(name.generation);
  *manifest.mutable_tensors() = plan.trainer().tensors();
  *manifest.mutable_tables() = plan.trainer().tables();
  manifest.set_geo(plan.pservers(0).geo());
  return manifest;
}

absl::Status CheckpointSource::Publish(const v1::Manifest& manifest, uint64_t writer,
                                       size_t kept) const {
  return own_ ? own_->folder().Publish(manifest, writer, kept, own_->damaged()) : absl::OkStatus();
}

absl::Status CheckpointSource::CheckFits(const v1::Plan& plan, const v1::Manifest& saved,
                                         bool resumes) const {
  constexpr char kThere[] = "the checkpoint", kHere[] = "this job";
  v1::Manifest job = ManifestOf(plan, {});
  if (saved.geo() != job.geo()) {
    return Refused(saved.geo()
                       ? "its checkpoint is of mode geo, which needs --mode=geo and pservers"
                       : "its checkpoint is of another mode than geo",
                   ", since the optimizer's state lies elsewhere. To take only the model, use "
                   "`gradwire export`, and start a new job from that file");
  }
  if (!resumes && Extends(job.program(), saved.program())) DropExtension(saved, job);
  const v1::Manifest a = Essentials(saved), b = Essentials(job);
  std::vector<std::string> differences = Differences(saved.model(), "there", job.model(), "here");
  for (const auto& spec : {FirstDifference("tensor", a.tensors(), kThere, b.tensors(), kHere),
                           FirstDifference("table", a.tables(), kThere, b.tables(), kHere)}) {
    if (spec) differences.push_back(*spec);
  }
  if (!differences.empty())
    return Refused("its checkpoint is of another model or optimizer: ",
                   absl::StrJoin(differences, "; "));
  if (const std::vector<std::string> narrowed = NarrowedTables(saved, plan); !narrowed.empty()) {
    const std::string rows = "the checkpoint's float32 rows of " + ListSome(narrowed);
    if (resumes) {
      return Refused("this job would round ", rows,
                     " to bf16. To do that, give the folder as --continue_from, with a new "
                     "--checkpoint_dir");
    }
    options_.say("rounding " + rows + " to bf16");
  }
  if (!resumes) return absl::OkStatus();
  differences = Differences(saved.data(), "there", options_.job.data(), "here");
  if (!differences.empty()) {
    return Refused("its checkpoint is of a job on other data: ", absl::StrJoin(differences, "; "),
                   ". To go on from it with this data, give it as --continue_from, with a new "
                   "--checkpoint_dir");
  }
  if (saved.step() == options_.last_step && saved.step() > 0 && !saved.recipe().empty()) {
    differences = Differences(saved.recipe(), "there", options_.job.recipe(), "here");
    if (differences.empty()) return absl::OkStatus();
    return Refused("its checkpoint is of another job that has finished these ",
                   Count(saved.step(), "step"), ": ", absl::StrJoin(differences, "; "),
                   ". Give this job a new --checkpoint_dir, or more steps to go on from there");
  }
  if (saved.step() <= options_.last_step) return absl::OkStatus();
  return Refused("its checkpoint is of step ", saved.step(), ", and this job ends at step ",
                 options_.last_step);
}

PageSource CheckpointSource::Pages(const v1::PserverProgram& partition) const {
  return PartitionPages(finder_->folder(), chosen_, partition);
}

absl::Status CheckpointSource::Choose(const v1::Plan& plan, wire::ClusterView& view) {
  finder_ = nullptr;
  for (const bool resumes : {true, false}) {
    std::optional<CheckpointFinder>& finder = resumes ? own_ : earlier_;
    if (!finder || finder_ != nullptr) continue;
    const std::string flag =
        (resumes ? "--checkpoint_dir=" : "--continue_from=") + finder->folder().path();
    GW_ASSIGN_OR_RETURN(const std::optional<v1::Manifest> saved, finder->Newest());
    if (!saved && !resumes) return Refused(flag, " has no checkpoint");
    // A job that resumes replays the lost steps, but a new job would silently lack them.
    if (!resumes && !finder->damaged().empty()) {
      return Refused(flag, ": its last checkpoint is damaged: ", finder->first_damage(),
                     ". Resume that job to make it again, or move the damaged one away to begin "
                     "from the one before");
    }
    if (!saved) continue;
    GW_RETURN_IF_ERROR(Annotate(CheckFits(plan, *saved, resumes), flag));
    // No pserver reads the trainers' own files, so their damage must show here.
    if (absl::Status read =
            resumes ? CheckTrainerFiles(finder->folder(), *saved) : absl::OkStatus();
        !read.ok()) {
      if (!absl::IsDataLoss(read)) return read;
      finder->Reject(*saved, read);
      return Choose(plan, view);
    }
    if (const CheckpointFolder& folder = finder->folder(); resumes) {
      // Its writer may have died before it had made the manifest's name durable.
      folder.disk().SyncFolder(folder.PathOf(HomeOf(*saved)));
      folder.disk().SyncFolder(folder.path());
    } else {
      options_.say(absl::StrCat("continuing from step ", saved->step(), " of ", folder.path()));
    }
    finder_ = &*finder;
    chosen_ = *saved;
    view.set_origin(resumes ? wire::ClusterView::ORIGIN_CHECKPOINT
                            : wire::ClusterView::ORIGIN_EARLIER_JOB);
    *view.mutable_checkpoint() = IdOf(NameOf(*saved), HomeOf(*saved));
    view.set_version(resumes ? saved->step() : 0);
    view.set_steps(view.version());
  }
  if (own_) {
    // By a later call, a pserver may be looking for this job's own mark.
    if (!std::exchange(has_chosen_, true)) own_->folder().RemoveMarks();
    // A new generation begins, so the earlier ones' checkpoints will never be finished.
    own_->folder().RemoveUnfinished();
  }
  return absl::OkStatus();
}

}  // namespace gradwire
