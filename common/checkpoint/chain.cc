#include "common/checkpoint/chain.h"

#include <algorithm>

#include "common/rows/row_page.h"

namespace gradwire {
namespace {

// Each checkpoint links all its ancestors' files, so a longer chain would slow it down.
constexpr int kMostAncestors = 255;
// In bytes. So bases are a third of what a job writes, and resuming reads about three bases' worth
// at most.
constexpr int kIncrementsPerBase = 2;

template <typename Specs>
bool AreSame(const Specs& a, const Specs& b) {
  return std::ranges::equal(a, b, [](const auto& left, const auto& right) {
    return left.SerializeAsString() == right.SerializeAsString();
  });
}

// The size of a checkpoint's own files, all of which stay on disk for as long as its chain does.
uint64_t OwnBytes(const v1::Manifest& manifest) {
  uint64_t bytes = manifest.frozen().bytes();
  for (const auto& [trainer, file] : manifest.scripts()) bytes += file.bytes();
  for (const auto& [trainer, file] : manifest.local_states()) bytes += file.bytes();
  for (const v1::CheckpointFile& file : manifest.shards()) bytes += file.bytes();
  return bytes;
}

// Makes a page's rows older by `steps`, and takes out those that have expired by then.
absl::Status Age(Page& page, const v1::TableSpec& spec, uint64_t steps) {
  const uint64_t expire_after = spec.limits().expire_after();
  if (steps == 0 || (expire_after == 0 && spec.limits().max_rows() == 0)) return absl::OkStatus();
  GW_ASSIGN_OR_RETURN(RowPage rows, RowPage::Parse(page.header.rows(), page.payload, spec));
  if (!rows.header.training()) return Invalid("its rows have no ages");
  const size_t size = RowPage::RecordSize(rows.header, spec);
  size_t kept = 0;
  for (size_t i = 0; i < rows.ids.size(); ++i) {
    if (expire_after != 0 && rows.ages[i] + steps >= expire_after) {
      if (rows.header.changes()) rows.removed.push_back(rows.ids[i]);
      continue;
    }
    rows.ids[kept] = rows.ids[i];
    rows.ages[kept] = rows.ages[i] + steps;
    if (kept < i) std::copy_n(&rows.records[i * size], size, &rows.records[kept * size]);
    ++kept;
  }
  rows.ids.resize(kept);
  rows.ages.resize(kept);
  rows.records.resize(kept * size);
  std::ranges::sort(rows.removed);
  page.header.mutable_rows()->set_count(kept);
  page.header.mutable_rows()->set_removed(rows.removed.size());
  page.payload = rows.TakePayload();
  return absl::OkStatus();
}

// The pages of an ancestor's tables, which by table are `elapsed` steps older now.
PageSource AncestorPages(const CheckpointFolder& folder, const v1::Manifest& ancestor,
                         std::vector<uint64_t> elapsed, const ExtentFilter& wanted) {
  const ExtentFilter wanted_tables = [wanted](const v1::Extent& extent) {
    return extent.first().kind() != v1::StatePage::kTensor && (!wanted || wanted(extent));
  };
  return [pages = folder.Pages(ancestor, {ancestor.shards().begin(), ancestor.shards().end()},
                               wanted_tables),
          tables = ancestor.tables(), elapsed = std::move(elapsed),
          prefix = folder.PrefixOf(ancestor)]() -> absl::StatusOr<std::optional<Page>> {
    while (true) {
      GW_ASSIGN_OR_RETURN(std::optional<Page> page, pages());
      if (page && page->header.has_tensor()) continue;
      if (!page || !page->header.has_rows()) return page;
      const uint32_t table = page->header.rows().table();
      const absl::Status aged = Age(*page, tables[table], elapsed[table]);
      if (aged.ok()) return page;
      return absl::DataLossError(absl::StrCat(prefix, "*: ", aged.message()));
    }
  };
}

}  // namespace

absl::StatusOr<std::vector<v1::Manifest>> ReadChain(const CheckpointFolder& folder,
                                                    const v1::Manifest& manifest, int first) {
  std::vector<v1::Manifest> chain;
  for (int i = first; i < manifest.ancestors_size(); ++i) {
    const v1::CheckpointId id = IdOf(NameOf(manifest.ancestors(i)), HomeOf(manifest));
    GW_ASSIGN_OR_RETURN(v1::Manifest ancestor, folder.ReadManifest(id));
    if (ancestor.ancestors_size() != i || !AreSame(ancestor.tables(), manifest.tables()))
      return absl::DataLossError(folder.PrefixOf(id) + "manifest belongs to another chain");
    // A program may be large, and only the last checkpoint's counts.
    ancestor.clear_program();
    chain.push_back(std::move(ancestor));
  }
  chain.push_back(manifest);
  return chain;
}

PageSource ChainPages(const CheckpointFolder& folder, const std::vector<v1::Manifest>& chain,
                      const ExtentFilter& wanted) {
  const v1::Manifest& last = chain.back();
  // The last of these is read first.
  std::vector<PageSource> sources = {
      folder.Pages(last, {last.shards().begin(), last.shards().end()}, wanted)};
  std::vector<uint64_t> elapsed(last.tables_size());
  for (size_t child = chain.size() - 1; child > 0; --child) {
    for (size_t table = 0; table < elapsed.size(); ++table)
      elapsed[table] += chain[child].elapsed(table);
    sources.push_back(AncestorPages(folder, chain[child - 1], elapsed, wanted));
  }
  return [sources = std::move(sources)]() mutable -> absl::StatusOr<std::optional<Page>> {
    for (; !sources.empty(); sources.pop_back()) {
      GW_ASSIGN_OR_RETURN(std::optional<Page> page, sources.back()());
      if (page) return page;
    }
    return std::nullopt;
  };
}

PageSource ChainPages(const CheckpointFolder& folder, const v1::Manifest& manifest,
                      const ExtentFilter& wanted) {
  const absl::StatusOr<std::vector<v1::Manifest>> chain = ReadChain(folder, manifest);
  if (!chain.ok()) return [error = chain.status()] { return error; };
  return ChainPages(folder, *chain, wanted);
}

std::optional<CheckpointName> ChooseParent(const CheckpointFolder& folder,
                                           const v1::TrainerProgram& trainer, uint64_t steps) {
  if (trainer.tables().empty()) return std::nullopt;
  // A folder that cannot be read is no reason to fail here, since a base needs nothing of it.
  const std::vector<CheckpointName> names =
      folder.Published().value_or(std::vector<CheckpointName>());
  const auto last =
      std::ranges::find_if(names, [&](CheckpointName name) { return name.step < steps; });
  if (last == names.end()) return std::nullopt;
  const absl::StatusOr<v1::Manifest> parent = folder.ReadManifest(IdOf(*last));
  if (!parent.ok() || !AreSame(parent->tables(), trainer.tables())) return std::nullopt;
  if (parent->ancestors().empty()) return *last;
  uint64_t increments = OwnBytes(*parent);
  for (int i = 1; i < parent->ancestors_size(); ++i) increments += parent->ancestors(i).bytes();
  const bool needs_base = increments >= kIncrementsPerBase * parent->ancestors(0).bytes() ||
                          parent->ancestors_size() >= kMostAncestors;
  return needs_base ? std::nullopt : std::optional(*last);
}

absl::StatusOr<bool> BuildOn(const CheckpointFolder& folder, CheckpointName parent,
                             v1::Manifest& manifest) {
  GW_ASSIGN_OR_RETURN(const v1::Manifest saved, folder.ReadManifest(IdOf(parent)));
  *manifest.mutable_ancestors() = saved.ancestors();
  v1::Ancestor& ancestor = *manifest.add_ancestors();
  ancestor.set_step(parent.step);
  ancestor.set_generation(parent.generation);
  ancestor.set_bytes(OwnBytes(saved));
  GW_ASSIGN_OR_RETURN(CheckpointFolder::Links links, folder.LinkParent(parent, NameOf(manifest)));
  for (const v1::Ancestor& each : manifest.ancestors()) {
    if (links.bytes[NameOf(each)] < each.bytes())
      return absl::DataLossError(absl::StrCat("a part of step ", each.step(), " is missing"));
  }
  return links.are_hard;
}

}  // namespace gradwire
