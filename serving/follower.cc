#include "serving/follower.h"

#include <algorithm>

#include "common/base/clock.h"
#include "common/checkpoint/chain.h"

namespace gradwire {
namespace {

using Change = std::variant<v1::TablePage, RowPage>;

absl::Status Apply(const Change& change, ServedTables& tables) {
  if (const auto* rows = std::get_if<RowPage>(&change)) return tables.Write(*rows);
  const auto& page = std::get<v1::TablePage>(change);
  for (const uint8_t bucket : page.replaced_buckets()) tables.EraseBucket(page.table(), bucket);
  return absl::OkStatus();
}

absl::Status AddPage(const Page& page, Follower::Update& update) {
  if (page.header.has_tensor()) return update.tensors.Add(page);
  const v1::RowPage& header = page.header.rows();
  if (header.candidates()) return absl::OkStatus();
  Change change = page.header.table();
  if (page.header.has_rows()) {
    absl::StatusOr<RowPage> rows =
        RowPage::Parse(header, page.payload, update.manifest.tables(header.table()));
    if (!rows.ok()) return absl::DataLossError(rows.status().message());
    change = *std::move(rows);
  }
  if (update.all_rows) return Apply(change, *update.all_rows);
  update.changes.push_back(std::move(change));
  return absl::OkStatus();
}

}  // namespace

absl::Status Follower::Update::ApplyTo(ServedTables& tables) {
  if (all_rows) std::swap(*all_rows, tables);
  for (size_t table = 0; table < elapsed.size(); ++table) tables.Advance(table, elapsed[table]);
  for (const Change& change : changes) GW_RETURN_IF_ERROR(Apply(change, tables));
  return absl::OkStatus();
}

bool Follower::IsProgress(CheckpointName name, const CheckpointFinder& finder) const {
  if (!current_ || name.step > current_->step) return true;
  // An earlier step is another job's only if it is new here, and is not just the last whole one.
  return name != current_ && finder.damaged().empty() &&
         std::ranges::count(listed_at_update_, name) == 0;
}

absl::StatusOr<Follower::Update> Follower::Read(const v1::Manifest& manifest) const {
  const auto own = std::ranges::find_if(manifest.ancestors(), [&](const v1::Ancestor& ancestor) {
    return has_rows_ && NameOf(ancestor) == current_;
  });
  const bool builds_on_copy = own != manifest.ancestors().end();
  const int first = builds_on_copy ? own - manifest.ancestors().begin() + 1 : 0;
  GW_ASSIGN_OR_RETURN(const std::vector<v1::Manifest> chain, ReadChain(folder_, manifest, first));
  const PageSource pages = ChainPages(folder_, chain);
  Update update{manifest};
  GW_ASSIGN_OR_RETURN(update.tensors, CheckpointTensors::Begin(folder_, manifest));
  if (builds_on_copy) {
    update.elapsed.resize(manifest.tables_size());
    for (const v1::Manifest& link : chain) {
      for (int i = 0; i < link.elapsed_size(); ++i) update.elapsed[i] += link.elapsed(i);
    }
  } else {
    ServedTables& tables = update.all_rows.emplace();
    for (const v1::TableSpec& spec : manifest.tables())
      tables.AddTable(spec.width(), spec.limits().expire_after());
  }
  while (true) {
    GW_ASSIGN_OR_RETURN(const std::optional<Page> page, pages());
    if (!page) return update;
    GW_RETURN_IF_ERROR(AddPage(*page, update));
  }
}

absl::StatusOr<std::optional<Follower::Update>> Follower::Search(CheckpointFinder& finder) const {
  while (true) {
    GW_ASSIGN_OR_RETURN(const std::optional<v1::Manifest> manifest, finder.Newest());
    if (!manifest || !IsProgress(NameOf(*manifest), finder)) return std::nullopt;
    absl::StatusOr<Update> update = Read(*manifest);
    if (update.ok()) return *std::move(update);
    // The job may have removed the checkpoint while it was being opened.
    if (!folder_.IsPublished(HomeOf(*manifest)).value_or(true)) continue;
    if (!absl::IsDataLoss(update.status())) return update.status();
    finder.Reject(*manifest, update.status());
  }
}

absl::StatusOr<std::optional<Follower::Update>> Follower::Next() {
  GW_ASSIGN_OR_RETURN(std::vector<CheckpointName> listed, folder_.Published());
  const double start = MonotonicSeconds();
  if (listed == listed_ && (!retry_at_ || start < retry_at_)) return std::nullopt;
  listed_ = std::move(listed);
  const std::set<std::string> known = std::exchange(warnings_, {});
  CheckpointFinder finder(folder_, [&](const std::string& text) {
    if (warnings_.insert(text).second && !known.contains(text)) warn_(text);
  });
  absl::StatusOr<std::optional<Update>> update = Search(finder);
  retry_at_.reset();
  if (!update.ok() || !warnings_.empty()) {
    // So lasting damage takes a tenth of a core at most.
    const double end = MonotonicSeconds();
    retry_at_ = end + std::max(0.25, 9 * (end - start));
  }
  if (update.ok() && update->has_value()) {
    current_ = NameOf((*update)->manifest);
    listed_at_update_ = listed_;
    has_rows_ = true;
  }
  return update;
}

}  // namespace gradwire
