#include "common/checkpoint/folder.h"

#include <algorithm>
#include <charconv>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/base/fingerprint.h"
#include "common/plan/limits.h"
#include "common/rows/row_page.h"
#include "common/rows/table_spec.h"
#include "common/tensor/shape.h"

namespace gradwire {
namespace {

constexpr char kManifest[] = "manifest", kMagic[] = "gradwire checkpoint ";
constexpr char kMark[] = ".mark-", kFinished[] = "finished-";
constexpr uint64_t kFormat = 2;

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

bool Fits(const v1::Manifest& manifest, const Page& page) {
  if (page.header.has_table())
    return page.header.table().table() < uint32_t(manifest.tables_size());
  if (page.header.has_rows()) {
    const v1::RowPage& rows = page.header.rows();
    return rows.table() < uint32_t(manifest.tables_size()) && rows.weights() &&
           CheckRowPage(rows, manifest.tables(rows.table())).ok();
  }
  const v1::TensorPage& tensor = page.header.tensor();
  return tensor.tensor() < uint32_t(manifest.tensors_size()) && tensor.plane() < kPlanes &&
         tensor.size() > 0 && tensor.offset() >> 48 == 0 &&
         page.payload.size() == (tensor.zeros() ? 0 : tensor.size() * sizeof(float));
}

}  // namespace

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

absl::StatusOr<v1::Manifest> CheckpointFolder::ReadManifest(CheckpointName name) const {
  const std::string path = PathOf(name) + "/" + kManifest;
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
  PageReader reader(file, path, end + 1);
  GW_ASSIGN_OR_RETURN(const std::optional<Page> page, reader.Next());
  const absl::string_view bytes =
      page && page->payload.size() ? page->payload.chunks()[0].bytes : "";
  v1::Manifest manifest;
  if (!page || !manifest.ParseFromArray(bytes.data(), bytes.size()) || NameOf(manifest) != name ||
      manifest.shards().empty() || !CheckSpecs(manifest).ok()) {
    return absl::DataLossError(path + " does not describe its folder");
  }
  if (manifest.has_parent()) {
    return Refused(path, " holds only the changes since step ", manifest.parent().step(),
                   ", and this version of Gradwire reads only whole checkpoints");
  }
  return manifest;
}

PageSource CheckpointFolder::Pages(const v1::Manifest& manifest,
                                   std::vector<v1::CheckpointFile> files,
                                   ExtentFilter wanted) const {
  std::ranges::reverse(files);
  return [manifest, files = std::move(files), wanted = std::move(wanted), disk = disk_,
          folder = PathOf(NameOf(manifest)),
          file = PageSource()]() mutable -> absl::StatusOr<std::optional<Page>> {
    for (; !files.empty(); files.pop_back(), file = nullptr) {
      if (!file) file = ReadPages(*disk, folder, files.back(), wanted);
      GW_ASSIGN_OR_RETURN(std::optional<Page> page, file());
      if (page && Fits(manifest, *page)) return page;
      if (page) return absl::DataLossError(folder + " has a page that does not fit its manifest");
    }
    return std::nullopt;
  };
}

std::unique_ptr<PageWriter> CheckpointFolder::NewShardFile(CheckpointName name, uint32_t partition,
                                                           uint64_t writer) const {
  return std::make_unique<PageWriter>(*disk_, PathOf(name), absl::StrCat("shard-", partition),
                                      writer);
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
  for (const v1::CheckpointFile& listed : files) {
    const std::string path = PathOf(NameOf(manifest)) + "/" + listed.name();
    GW_ASSIGN_OR_RETURN(const bool exists, disk_->Exists(path));
    if (!exists) return Refused(path, " has been removed");
  }
  GW_RETURN_IF_ERROR(file.Close().status());
  disk_->SyncFolder(path_);

  GW_ASSIGN_OR_RETURN(const std::vector<CheckpointName> names, All());
  size_t whole = 1;
  for (const CheckpointName name : names) {
    const std::string folder = PathOf(name), own = folder + "/" + kManifest;
    if (name.step >= manifest.step()) continue;
    // One that cannot be looked at now is left for the next time.
    const absl::StatusOr<bool> published = disk_->Exists(own);
    if (!published.ok() || (*published && !damaged.contains(name) && ++whole <= kept)) continue;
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
