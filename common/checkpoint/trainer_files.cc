#include "common/checkpoint/trainer_files.h"

namespace gradwire {
namespace {

// A record cannot hold 4 GiB, so a large state takes several.
constexpr size_t kPageBytes = 64 << 20;

std::string FileOf(uint32_t trainer) { return absl::StrCat("trainer-", trainer); }

std::string LocalFileOf(uint32_t trainer) { return absl::StrCat("local-", trainer); }

// Damage in a file that this job has just written is no reason to go back to a checkpoint.
absl::StatusOr<std::optional<Page>> NextFreshPage(PageReader& reader) {
  absl::StatusOr<std::optional<Page>> page = reader.Next();
  if (!page.ok()) return Invalid(page.status().message());
  return page;
}

using FilesByTrainer = google::protobuf::Map<uint32_t, v1::CheckpointFile>;

absl::Status AddIfWritten(const CheckpointFolder& folder, CheckpointName checkpoint,
                          const std::string& name, uint32_t trainer, FilesByTrainer& files) {
  const std::string path = folder.PathOf(checkpoint) + "/" + name;
  GW_ASSIGN_OR_RETURN(const bool exists, folder.disk().Exists(path));
  if (!exists) return absl::OkStatus();
  GW_ASSIGN_OR_RETURN(const MappedFile file, folder.disk().Read(path));
  PageReader reader(file, path);
  for (std::optional<Page> page = Page(); page;) {
    GW_ASSIGN_OR_RETURN(page, NextFreshPage(reader));
  }
  v1::CheckpointFile& entry = files[trainer];
  entry.set_name(name);
  entry.set_bytes(file.bytes.size());
  entry.set_checksum(reader.checksum());
  return absl::OkStatus();
}

}  // namespace

absl::Status WriteScriptState(const CheckpointFolder& folder, CheckpointName name, uint32_t trainer,
                              uint64_t writer, absl::string_view state) {
  std::vector<Page> pages;
  for (size_t offset = 0; offset == 0 || offset < state.size(); offset += kPageBytes)
    pages.emplace_back().payload.Append({state.substr(offset, kPageBytes)});
  return PageWriter(folder.disk(), folder.PathOf(name), FileOf(trainer), writer)
      .WriteAll(PagesOf(std::move(pages)))
      .status();
}

absl::Status CarryScriptState(const CheckpointFolder& folder, CheckpointName name,
                              const v1::CheckpointId* origin, uint32_t trainer, uint64_t writer) {
  GW_ASSIGN_OR_RETURN(const std::vector<CheckpointName> newest_first, folder.All());
  std::vector<v1::CheckpointId> sources;
  for (const CheckpointName source : newest_first) {
    if (source.step <= name.step && source.generation == name.generation)
      sources.push_back(IdOf(source));
  }
  if (origin != nullptr) sources.push_back(*origin);
  for (const v1::CheckpointId& source : sources) {
    const std::string path = folder.PrefixOf(source) + FileOf(trainer);
    GW_ASSIGN_OR_RETURN(const bool exists, folder.disk().Exists(path));
    if (!exists) continue;
    if (NameOf(source) == name) break;
    GW_ASSIGN_OR_RETURN(const MappedFile file, folder.disk().Read(path));
    PageReader reader(file, path);
    return PageWriter(folder.disk(), folder.PathOf(name), FileOf(trainer), writer)
        .WriteAll([&reader] { return NextFreshPage(reader); })
        .status();
  }
  return absl::OkStatus();
}

absl::Status WriteLocalState(const CheckpointFolder& folder, CheckpointName name, uint32_t trainer,
                             uint64_t writer, const PageSource& pages) {
  return PageWriter(folder.disk(), folder.PathOf(name), LocalFileOf(trainer), writer)
      .WriteAll(pages)
      .status();
}

absl::Status AddTrainerFiles(const CheckpointFolder& folder, uint32_t trainer,
                             v1::Manifest& manifest) {
  const CheckpointName name = NameOf(manifest);
  GW_RETURN_IF_ERROR(
      AddIfWritten(folder, name, FileOf(trainer), trainer, *manifest.mutable_scripts()));
  return AddIfWritten(folder, name, LocalFileOf(trainer), trainer,
                      *manifest.mutable_local_states());
}

absl::StatusOr<std::optional<Payload>> ReadScriptState(const CheckpointFolder& folder,
                                                       const v1::Manifest& manifest,
                                                       uint32_t trainer) {
  const auto file = manifest.scripts().find(trainer);
  if (file == manifest.scripts().end()) return std::nullopt;
  const PageSource pages = ReadPages(folder.disk(), folder.PrefixOf(manifest), file->second);
  Payload state;
  while (true) {
    GW_ASSIGN_OR_RETURN(const std::optional<Page> page, pages());
    if (!page) return state;
    for (const Payload::Chunk& chunk : page->payload.chunks()) state.Append(chunk);
  }
}

PageSource ReadLocalState(const CheckpointFolder& folder, const v1::Manifest& manifest,
                          uint32_t trainer) {
  const auto file = manifest.local_states().find(trainer);
  if (file == manifest.local_states().end()) return nullptr;
  const std::string prefix = folder.PrefixOf(manifest);
  return [pages = ReadPages(folder.disk(), prefix, file->second),
          path = prefix + LocalFileOf(trainer)]() -> absl::StatusOr<std::optional<Page>> {
    GW_ASSIGN_OR_RETURN(std::optional<Page> page, pages());
    if (page && page->header.has_tensor() && !IsValidTensorPage(*page))
      return absl::DataLossError(path + " has a malformed page");
    return page;
  };
}

absl::Status CheckTrainerFiles(const CheckpointFolder& folder, const v1::Manifest& manifest) {
  for (const auto& [trainer, file] : manifest.scripts())
    GW_RETURN_IF_ERROR(ReadScriptState(folder, manifest, trainer).status());
  for (const auto& [trainer, file] : manifest.local_states()) {
    GW_RETURN_IF_ERROR(VisitPages(ReadLocalState(folder, manifest, trainer),
                                  [](const Page&) { return absl::OkStatus(); }));
  }
  return absl::OkStatus();
}

}  // namespace gradwire
