#include "common/checkpoint/folder.h"

#include <algorithm>
#include <charconv>
#include <deque>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "common/plan/limits.h"
#include "common/rows/row_page.h"
#include "common/rows/table_spec.h"
#include "common/tensor/shape.h"

namespace gradwire {
namespace {

constexpr char kManifest[] = "manifest", kMagic[] = "gradwire checkpoint ";
constexpr char kMark[] = ".mark-", kFinished[] = "finished-";
constexpr uint64_t kFormat = 3;

std::string FolderName(CheckpointName name) {
  return absl::StrFormat("step-%09d-%s", name.step, ToHex(name.generation));
}

std::optional<CheckpointName> ParseName(absl::string_view text) {
  CheckpointName name;
  if (text.size() < 23) return std::nullopt;
  std::from_chars(text.data() + 5, text.end(), name.step);
  std::from_chars(text.end() - 16, text.end(), name.generation, 16);
  return FolderName(name) == text ? std::optional(name) : std::nullopt;
}

absl::Status CheckSpecs(const v1::Manifest& manifest) {
  for (const v1::TensorSpec& spec : manifest.tensors()) {
    GW_RETURN_IF_ERROR(ValidateShape({spec.shape().begin(), spec.shape().end()}));
  }
  for (const v1::TableSpec& spec : manifest.tables()) GW_RETURN_IF_ERROR(ValidateTableSpec(spec));
  return absl::OkStatus();
}

// The ancestors are in order, and each table has its entry in `elapsed`.
bool HasValidAncestors(const v1::Manifest& manifest) {
  uint64_t next = manifest.step();
  for (int i = manifest.ancestors_size(); i-- > 0;) {
    if (manifest.ancestors(i).step() >= std::exchange(next, manifest.ancestors(i).step()))
      return false;
  }
  return std::ranges::all_of(manifest.elapsed(), [](uint64_t steps) { return steps >> 48 == 0; }) &&
         manifest.elapsed_size() == (manifest.ancestors().empty() ? 0 : manifest.tables_size());
}

CheckpointName BaseIn(const v1::Manifest& manifest) {
  return manifest.ancestors().empty() ? NameOf(manifest) : NameOf(manifest.ancestors(0));
}

bool Fits(const v1::Manifest& manifest, const Page& page) {
  if (page.header.has_table())
    return page.header.table().table() < uint32_t(manifest.tables_size());
  if (page.header.has_rows()) {
    const v1::RowPage& rows = page.header.rows();
    return rows.table() < uint32_t(manifest.tables_size()) && rows.weights() &&
           CheckRowPage(rows, manifest.tables(rows.table())).ok();
  }
  return page.header.tensor().tensor() < uint32_t(manifest.tensors_size()) &&
         IsValidTensorPage(page);
}

}  // namespace

v1::CheckpointId IdOf(CheckpointName name, CheckpointName home) {
  v1::CheckpointId id;
  id.set_step(name.step);
  id.set_generation(name.generation);
  if (home != name) *id.mutable_within() = IdOf(home);
  return id;
}

std::string CheckpointFolder::PrefixOf(const v1::CheckpointId& id) const {
  if (!id.has_within()) return PathOf(NameOf(id)) + "/";
  return absl::StrCat(PathOf(NameOf(id.within())), "/", FolderName(NameOf(id)), ".");
}

std::string CheckpointFolder::PathOf(CheckpointName name) const {
  return path_ + "/" + FolderName(name);
}

absl::StatusOr<std::vector<CheckpointName>> CheckpointFolder::All() const {
  GW_ASSIGN_OR_RETURN(const std::vector<std::string> entries, disk_->List(path_));
  std::vector<CheckpointName> names;
  for (const std::string& entry : entries) {
    if (const std::optional<CheckpointName> name = ParseName(entry)) names.push_back(*name);
  }
  std::sort(names.rbegin(), names.rend());
  return names;
}

absl::StatusOr<std::vector<CheckpointName>> CheckpointFolder::Published() const {
  GW_ASSIGN_OR_RETURN(const bool is_checkpoint, Has(kManifest));
  if (is_checkpoint) {
    return Refused(path_,
                   " is one checkpoint; give the folder above it, and to go back to this one, move "
                   "the later ones away");
  }
  GW_ASSIGN_OR_RETURN(const std::vector<CheckpointName> all, All());
  std::vector<CheckpointName> names;
  for (const CheckpointName name : all) {
    GW_ASSIGN_OR_RETURN(const bool published, IsPublished(name));
    if (published) names.push_back(name);
  }
  return names;
}

absl::StatusOr<bool> CheckpointFolder::IsPublished(CheckpointName name) const {
  return disk_->Exists(PathOf(name) + "/" + kManifest);
}

absl::StatusOr<std::vector<CheckpointName>> CheckpointFolder::Within(CheckpointName home) const {
  GW_ASSIGN_OR_RETURN(const std::vector<std::string> entries, disk_->List(PathOf(home)));
  std::vector<CheckpointName> names;
  for (absl::string_view entry : entries) {
    if (!absl::ConsumeSuffix(&entry, absl::StrCat(".", kManifest))) continue;
    if (const std::optional<CheckpointName> name = ParseName(entry)) names.push_back(*name);
  }
  std::sort(names.rbegin(), names.rend());
  return names;
}

absl::StatusOr<v1::Manifest> CheckpointFolder::ReadManifest(const v1::CheckpointId& id) const {
  const std::string path = PrefixOf(id) + kManifest;
  GW_ASSIGN_OR_RETURN(const bool exists, disk_->Exists(path));
  if (!exists) return absl::DataLossError(path + " is missing");
  GW_ASSIGN_OR_RETURN(const MappedFile file, disk_->Read(path));
  const size_t end = file.bytes.substr(0, 64).find('\n');
  absl::string_view line = file.bytes.substr(0, end == file.bytes.npos ? 0 : end);
  uint64_t format = 0;
  if (!absl::ConsumePrefix(&line, kMagic) || !absl::SimpleAtoi(line, &format) || format == 0) {
    return absl::DataLossError(path + " is no manifest");
  }
  if (format > kFormat) {
    return Refused(path, " is of format ", format,
                   ", and this version of Gradwire reads up to format ", kFormat);
  }
  // Before format 3 the checksum did not cover the first line.
  PageReader reader({file.bytes.substr(end + 1), file.owner}, path, end + 1,
                    format < 3 ? 0 : Fingerprint(file.bytes.substr(0, end)));
  GW_ASSIGN_OR_RETURN(const std::optional<Page> page, reader.Next());
  const absl::string_view bytes =
      page && page->payload.size() ? page->payload.chunks()[0].bytes : "";
  v1::Manifest manifest;
  if (!page || !manifest.ParseFromArray(bytes.data(), bytes.size()) ||
      NameOf(manifest) != NameOf(id) || manifest.shards().empty() || !HasValidAncestors(manifest) ||
      !CheckSpecs(manifest).ok()) {
    return absl::DataLossError(path + " does not describe its folder");
  }
  manifest.clear_within();
  if (id.has_within()) *manifest.mutable_within() = id.within();
  return manifest;
}

PageSource CheckpointFolder::Pages(const v1::Manifest& manifest,
                                   const std::vector<v1::CheckpointFile>& files,
                                   const ExtentFilter& wanted) const {
  const std::string prefix = PrefixOf(manifest);
  std::deque<std::pair<std::string, PageSource>> sources;
  for (const v1::CheckpointFile& file : files)
    sources.emplace_back(prefix + Printable(file.name()), ReadPages(*disk_, prefix, file, wanted));
  v1::Manifest specs;
  *specs.mutable_tensors() = manifest.tensors();
  *specs.mutable_tables() = manifest.tables();
  return [specs = std::move(specs),
          sources = std::move(sources)]() mutable -> absl::StatusOr<std::optional<Page>> {
    for (; !sources.empty(); sources.pop_front()) {
      const auto& [path, source] = sources.front();
      GW_ASSIGN_OR_RETURN(std::optional<Page> page, source());
      if (page && Fits(specs, *page)) return page;
      if (page) return absl::DataLossError(path + " has a page that does not fit its manifest");
    }
    return std::nullopt;
  };
}

absl::StatusOr<CheckpointFolder::Links> CheckpointFolder::LinkParent(CheckpointName parent,
                                                                     CheckpointName child) const {
  const std::string from = PrefixOf(IdOf(parent)), to = PrefixOf(IdOf(child));
  const std::string renamed = PrefixOf(IdOf(parent, child));
  GW_ASSIGN_OR_RETURN(const std::vector<std::string> entries, disk_->List(PathOf(parent)));
  Links links;
  for (const std::string& entry : entries) {
    const std::optional<CheckpointName> ancestor = ParseName(entry.substr(0, entry.find('.')));
    // Drafts have a dot in their names too.
    if (!ancestor && absl::StrContains(entry, '.')) continue;
    const std::string path = (ancestor ? to : renamed) + entry;
    GW_ASSIGN_OR_RETURN(const bool is_hard, disk_->Link(from + entry, path));
    links.are_hard &= is_hard;
    GW_ASSIGN_OR_RETURN(const Disk::Reader file, disk_->Open(path));
    if (!absl::EndsWith(entry, kManifest)) links.bytes[ancestor.value_or(parent)] += file.size;
  }
  disk_->SyncFolder(PathOf(child));
  // A folder that is being removed loses its manifest first, so the listing has lacked nothing.
  GW_ASSIGN_OR_RETURN(const bool was_whole, IsPublished(parent));
  if (!was_whole) return absl::NotFoundError(from + " has been removed");
  return links;
}

absl::Status CheckpointFolder::Publish(const v1::Manifest& manifest, uint64_t writer, size_t kept,
                                       const std::set<CheckpointName>& damaged) const {
  PageWriter file(*disk_, PathOf(NameOf(manifest)), kManifest, writer);
  Page page;
  page.payload.AppendCopy(manifest.SerializeAsString());
  GW_RETURN_IF_ERROR(file.AppendLine(absl::StrCat(kMagic, kFormat)));
  GW_RETURN_IF_ERROR(file.Append(page));
  // While this process was frozen, its successor may have removed the unfinished checkpoint. If it
  // does so after this check, it removes the manifest's draft too, and Close fails.
  std::vector<v1::CheckpointFile> files(manifest.shards().begin(), manifest.shards().end());
  if (manifest.has_frozen()) files.push_back(manifest.frozen());
  for (const auto& [trainer, script] : manifest.scripts()) files.push_back(script);
  for (const auto& [trainer, state] : manifest.local_states()) files.push_back(state);
  for (const v1::CheckpointFile& listed : files) {
    const std::string path = PathOf(NameOf(manifest)) + "/" + listed.name();
    GW_ASSIGN_OR_RETURN(const bool exists, disk_->Exists(path));
    if (!exists) return Refused(path, " has been removed");
  }
  GW_RETURN_IF_ERROR(file.Close().status());
  disk_->SyncFolder(path_);
  return RemoveOld(manifest, kept, damaged);
}

std::optional<CheckpointName> CheckpointFolder::BaseOf(CheckpointName name) const {
  const absl::StatusOr<v1::Manifest> manifest = ReadManifest(IdOf(name));
  return manifest.ok() ? std::optional(BaseIn(*manifest)) : std::nullopt;
}

absl::Status CheckpointFolder::RemoveOld(const v1::Manifest& newest, size_t kept,
                                         const std::set<CheckpointName>& damaged) const {
  GW_ASSIGN_OR_RETURN(const std::vector<CheckpointName> names, All());
  std::vector<CheckpointName> whole, unwanted;
  for (const CheckpointName name : names) {
    if (name.step >= newest.step()) continue;
    // One that cannot be looked at now is left for the next time.
    if (const absl::StatusOr<bool> published = IsPublished(name); published.ok())
      (*published && !damaged.contains(name) ? whole : unwanted).push_back(name);
  }
  if (const size_t others = kept - 1; whole.size() > others) {
    const auto surplus = whole.begin() + others;
    if (others > 0 && !newest.ancestors().empty()) {
      const auto independent = std::find_if(surplus - 1, whole.end(), [&](CheckpointName name) {
        return BaseOf(name).value_or(BaseIn(newest)) != BaseIn(newest);
      });
      if (independent != whole.end()) std::iter_swap(surplus - 1, independent);
    }
    unwanted.insert(unwanted.end(), surplus, whole.end());
  }
  for (const CheckpointName name : unwanted) {
    const std::string folder = PathOf(name), own = folder + "/" + kManifest;
    // First, so that a crash leaves an unfinished checkpoint and not a damaged one.
    disk_->Remove(own);
    disk_->SyncFolder(folder);
    disk_->Remove(folder);
  }
  return absl::OkStatus();
}

void CheckpointFolder::RemoveUnfinished() const {
  for (const CheckpointName name : All().value_or(std::vector<CheckpointName>())) {
    if (!IsPublished(name).value_or(true)) disk_->Remove(PathOf(name));
  }
}

absl::Status CheckpointFolder::CheckWritable(uint64_t writer) const {
  const std::string mark = MarkName(writer);
  GW_RETURN_IF_ERROR(PageWriter(*disk_, path_, mark, writer).Close().status());
  Remove(mark);
  return absl::OkStatus();
}

std::string CheckpointFolder::MarkName(uint64_t mark) { return kMark + ToHex(mark); }
std::string CheckpointFolder::FinishedName(uint64_t job) { return kFinished + ToHex(job); }

absl::Status CheckpointFolder::Touch(const std::string& name) const {
  return disk_->Create(path_ + "/" + name).status();
}

bool CheckpointFolder::AnyJobHasFinished() const {
  const auto entries = disk_->List(path_).value_or(std::vector<std::string>());
  return std::any_of(entries.begin(), entries.end(),
                     [](const std::string& entry) { return absl::StartsWith(entry, kFinished); });
}

void CheckpointFolder::RemoveMarks() const {
  for (const std::string& entry : disk_->List(path_).value_or(std::vector<std::string>())) {
    const std::string hex = entry.substr(entry.size() - std::min<size_t>(16, entry.size()));
    if (entry == kMark + hex || entry == kFinished + hex) Remove(entry);
  }
}

}  // namespace gradwire
