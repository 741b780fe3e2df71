#include "trainer/client/origins.h"

#include <deque>

#include "absl/strings/str_join.h"
#include "common/base/report.h"
#include "common/plan/settings.h"

namespace gradwire {
namespace {

// Without what a job may change.
v1::Manifest Essentials(const v1::Manifest& manifest) {
  v1::Manifest essentials;
  for (const v1::TensorSpec& tensor : manifest.tensors()) {
    (*essentials.add_tensors() = tensor).clear_group();
  }
  for (const v1::TableSpec& table : manifest.tables()) {
    v1::TableSpec& kept = *essentials.add_tables();
    kept.set_name(table.name());
    kept.set_width(table.width());
    kept.set_states(table.states());
  }
  return essentials;
}

// The checkpoint may have had another block size.
absl::Status Cut(const v1::Plan& plan, const Page& page, std::deque<Page>& pieces) {
  const v1::TensorPage& whole = page.header.tensor();
  const auto blocks = BlocksOf(plan.trainer().blocks(), whole.tensor());
  const uint64_t end = whole.offset() + whole.size();
  if (blocks.empty() || end > blocks.back()->offset() + blocks.back()->size()) {
    return absl::DataLossError("it has a page beyond its tensor");
  }
  PayloadReader reader(page.payload);
  for (uint64_t offset = whole.offset(); offset < end;) {
    const v1::Block& block = *blocks[offset / blocks[0]->size()];
    const uint64_t size = std::min(end, block.offset() + block.size()) - offset;
    Page& piece = pieces.emplace_back(
        Page{page.header, reader.Take(whole.zeros() ? 0 : size * sizeof(float))});
    piece.header.mutable_tensor()->set_offset(offset);
    piece.header.mutable_tensor()->set_size(size);
    offset += size;
  }
  return absl::OkStatus();
}

PageSource PagesFor(const v1::Plan& plan, CheckpointFinder& finder, const v1::Manifest& saved) {
  return [&plan, &finder, name = NameOf(saved), pages = finder.folder().Pages(saved),
          pieces = std::deque<Page>()]() mutable -> absl::StatusOr<std::optional<Page>> {
    if (pieces.empty()) {
      absl::StatusOr<std::optional<Page>> next = pages();
      const std::optional<Page> page = next.value_or(std::nullopt);
      if (page && page->header.has_tensor()) {
        if (absl::Status cut = Cut(plan, *page, pieces); !cut.ok()) next = cut;
      }
      if (absl::IsDataLoss(next.status())) finder.Reject(name, next.status());
      if (pieces.empty()) return next;
    }
    Page piece = std::move(pieces.front());
    pieces.pop_front();
    return piece;
  };
}

}  // namespace

Origins::Origins(Options options) : options_(std::move(options)) {
  if (options_.own) own_.emplace(*options_.own, options_.say);
  if (options_.earlier) earlier_.emplace(*options_.earlier, options_.say);
}

v1::Manifest Origins::ManifestOf(const v1::Plan& plan, CheckpointName name) const {
  v1::Manifest manifest = options_.job;
  manifest.set_step(name.step);
  manifest.set_generation(name.generation);
  *manifest.mutable_tensors() = plan.trainer().tensors();
  *manifest.mutable_tables() = plan.trainer().tables();
  return manifest;
}

absl::Status Origins::Publish(const v1::Manifest& manifest, uint64_t writer) const {
  return own_ ? own_->folder().Publish(manifest, writer, own_->damaged()) : absl::OkStatus();
}

absl::Status Origins::CheckFits(const v1::Plan& plan, const v1::Manifest& saved,
                                bool resumes) const {
  constexpr char kThere[] = "the checkpoint", kHere[] = "this job";
  const v1::Manifest a = Essentials(saved), b = Essentials(ManifestOf(plan, {}));
  std::vector<std::string> differences =
      Differences(saved.model(), "there", options_.job.model(), "here");
  for (const auto& spec : {FirstDifference("tensor", a.tensors(), kThere, b.tensors(), kHere),
                           FirstDifference("table", a.tables(), kThere, b.tables(), kHere)}) {
    if (spec) differences.push_back(*spec);
  }
  if (!differences.empty())
    return Refused("its checkpoint is of another model or optimizer: ",
                   absl::StrJoin(differences, "; "));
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

absl::StatusOr<std::optional<Origins::Origin>> Origins::Find(const v1::Plan& plan) {
  std::optional<Origin> origin;
  for (const bool resumes : {true, false}) {
    std::optional<CheckpointFinder>& finder = resumes ? own_ : earlier_;
    if (!finder || origin) continue;
    const std::string flag =
        (resumes ? "--checkpoint_dir=" : "--continue_from=") + finder->folder().path();
    GW_ASSIGN_OR_RETURN(const std::optional<v1::Manifest> saved, finder->Newest());
    if (!saved && !resumes) return Refused(flag, " has no checkpoint");
    // A job that resumes replays the lost steps, but a new job would silently lack them.
    if (!resumes && !finder->damaged().empty()) {
      return Refused(flag, ": its last checkpoint is damaged; resume that job to make it again, ",
                     "or move the damaged one away to begin from the one before");
    }
    if (!saved) continue;
    GW_RETURN_IF_ERROR(Annotate(CheckFits(plan, *saved, resumes), flag));
    if (!resumes)
      options_.say(
          absl::StrCat("continuing from step ", saved->step(), " of ", finder->folder().path()));
    v1::Started start;
    start.set_version(resumes ? saved->step() : 0);
    start.set_steps(start.version());
    start.set_checkpoint(resumes ? saved->generation() : 0);
    origin = {start, PagesFor(plan, *finder, *saved)};
  }
  if (own_) {
    own_->folder().RemoveMarks();
    // A new generation begins, so the earlier ones' checkpoints will never be finished.
    own_->folder().RemoveUnfinished();
  }
  return origin;
}

}  // namespace gradwire
