#include "common/checkpoint/script_state.h"

namespace gradwire {
namespace {

std::string FileOf(uint32_t trainer) { return absl::StrCat("trainer-", trainer); }

}  // namespace

absl::Status WriteScriptState(const CheckpointFolder& folder, CheckpointName name, uint32_t trainer,
                              uint64_t writer, absl::string_view state) {
  Page page;
  page.payload.Append({state});
  return PageWriter(folder.disk(), folder.PathOf(name), FileOf(trainer), writer)
      .WriteAll(PagesOf({page}))
      .status();
}

absl::Status AddScriptState(const CheckpointFolder& folder, uint32_t trainer,
                            v1::Manifest& manifest) {
  const std::string path = folder.PathOf(NameOf(manifest)) + "/" + FileOf(trainer);
  GW_ASSIGN_OR_RETURN(const bool exists, folder.disk().Exists(path));
  if (!exists) return absl::OkStatus();
  GW_ASSIGN_OR_RETURN(const MappedFile file, folder.disk().Read(path));
  PageReader reader(file, path);
  if (const absl::Status read = reader.Next().status(); !read.ok()) return Invalid(read.message());
  v1::CheckpointFile& entry = (*manifest.mutable_scripts())[trainer];
  entry.set_name(FileOf(trainer));
  entry.set_bytes(file.bytes.size());
  entry.set_checksum(reader.checksum());
  return absl::OkStatus();
}

absl::StatusOr<std::optional<std::string>> ReadScriptState(const CheckpointFolder& folder,
                                                           CheckpointName name, uint32_t trainer) {
  GW_ASSIGN_OR_RETURN(const v1::Manifest manifest, folder.ReadManifest(name));
  const auto file = manifest.scripts().find(trainer);
  if (file == manifest.scripts().end()) return std::nullopt;
  GW_ASSIGN_OR_RETURN(const std::optional<Page> page,
                      ReadPages(folder.disk(), folder.PathOf(name), file->second)());
  std::string state(page ? page->payload.size() : 0, 0);
  if (page) PayloadReader(page->payload).CopyTo(state.data(), state.size());
  return state;
}

}  // namespace gradwire
