#include "trainer/client/founder.h"

#include <algorithm>

#include "common/base/fingerprint.h"
#include "common/base/random.h"
#include "common/plan/limits.h"
#include "pserver/storage/table_set.h"

namespace gradwire {
namespace {

// What may be under way at once. A read counts as its answer's block, or as a good part of a page.
constexpr size_t kOpenBytes = 16 << 20, kOpenRequests = 64, kRowReadBytes = 2 << 20;

bool Serves(const v1::Roll& roll, uint64_t generation, uint64_t version) {
  return roll.members() != 0 && roll.generation() == generation && roll.oldest() <= version &&
         version <= roll.newest();
}

std::optional<Resumption> ResumptionAt(const std::vector<Link>& links, uint32_t shards,
                                       uint64_t generation, uint64_t version) {
  Resumption resumption{generation, version};
  const uint32_t copies = links.size() / shards;
  for (uint32_t first = 0; first < links.size(); first += copies) {
    const size_t before = resumption.links.size();
    std::optional<uint32_t> any;
    for (uint32_t i = first; i < first + copies; ++i) {
      const v1::Roll& roll = links[i].standing.roll;
      if (!Serves(roll, generation, version)) continue;
      any = any.value_or(i);
      if (roll.touched() <= version) resumption.links.push_back(i);
    }
    if (!any) return std::nullopt;
    // Copies that are into the next step could end up apart, if trainers do not repeat it exactly.
    if (resumption.links.size() == before) resumption.links.push_back(*any);
  }
  return resumption;
}

void AddRowPages(const v1::TableSpec& spec, const Rows& rows, std::vector<Page>& pages) {
  for (size_t begin = 0, end = 0; begin < rows.ids.size(); begin = end) {
    Page& page = pages.emplace_back();
    v1::RowPage& header = *page.header.mutable_rows();
    header.set_table(rows.table);
    header.set_bucket(BucketOf(rows.ids[begin]));
    header.set_weights(true);
    const size_t limit = std::min<size_t>(rows.ids.size(), begin + RowPage::Capacity(header, spec));
    while (end < limit && BucketOf(rows.ids[end]) == header.bucket()) ++end;
    header.set_first(rows.ids[begin]);
    header.set_last(rows.ids[end - 1]);
    header.set_count(end - begin);
    page.payload.Append({AsBytes(rows.ids.subspan(begin, end - begin))});
    page.payload.Append(
        {AsBytes(rows.values.subspan(begin * spec.width(), (end - begin) * spec.width()))});
  }
}

}  // namespace

std::optional<Resumption> FindResumption(const std::vector<Link>& links, uint32_t shards) {
  std::optional<Resumption> best;
  for (const Link& link : links) {
    const v1::Roll& roll = link.standing.roll;
    if (roll.generation() == 0 || (best && best->version >= roll.newest())) continue;
    if (auto found = ResumptionAt(links, shards, roll.generation(), roll.newest()))
      best = std::move(found);
  }
  return best;
}

std::vector<Page> InitialPages(const v1::Plan& plan, const std::vector<float*>& tensors,
                               const std::vector<Rows>& rows) {
  std::vector<Page> pages;
  for (const v1::Block& block : plan.trainer().blocks()) {
    pages.push_back({PageOf(block, 0)});
    pages.back().payload.Append(
        {AsBytes(absl::MakeSpan(tensors[block.tensor()] + block.offset(), block.size()))});
  }
  for (const Rows& table : rows) AddRowPages(plan.trainer().tables(table.table), table, pages);
  return pages;
}

Founder::Founder(Job job, v1::Begin begin, std::vector<Target> targets, PageSource pages)
    : job_(job), begin_(std::move(begin)), targets_(std::move(targets)), pages_(std::move(pages)) {
  if (job_.folder != nullptr) begin_.set_mark(RandomAt(targets_[0].members, job_.next_ticket) | 1);
}

bool Founder::Involves(uint32_t link) const {
  return std::any_of(targets_.begin(), targets_.end(),
                     [link](const Target& t) { return t.link == link || t.source == link; });
}

void Founder::RemoveMark() {
  if (std::exchange(marked_, false)) job_.folder->Remove(CheckpointFolder::MarkName(begin_.mark()));
}

v1::Question& Founder::Add(uint32_t link, Payload payload, std::optional<Read> read) {
  const size_t bytes = !read                   ? payload.size()
                       : read->page.has_rows() ? kRowReadBytes
                                               : read->page.tensor().size() * sizeof(float);
  open_[job_.next_ticket] = {bytes, std::move(read)};
  open_bytes_ += bytes;
  requests_.push_back({link, {}, std::move(payload)});
  requests_.back().body.set_ticket(job_.next_ticket++);
  return requests_.back().body;
}

void Founder::PlanReads(const Target& target) {
  const v1::PserverProgram& program = job_.plan.pservers(target.shard);
  for (const v1::Block& block : program.blocks()) {
    for (uint32_t plane = 0; plane < kPlanes; ++plane)
      reads_.push_back({&target, PageOf(block, plane)});
  }
  const Place place{target.shard, static_cast<uint32_t>(job_.plan.pservers_size())};
  for (int table = 0; table < program.tables_size(); ++table) {
    for (v1::RowPage& page : FirstPages(program.tables(table), table, place)) {
      *reads_.emplace_back(Read{&target}).page.mutable_rows() = std::move(page);
    }
  }
}

absl::Status Founder::Load() {
  while (open_bytes_ < kOpenBytes && open_.size() < kOpenRequests && (pages_ || !reads_.empty())) {
    if (!reads_.empty()) {
      const Read& read = reads_.front();
      *Add(read.target->source.value_or(0), {}, read).mutable_read_state() = read.page;
      reads_.pop_front();
      continue;
    }
    GW_ASSIGN_OR_RETURN(const std::optional<Page> page, pages_());
    if (!page) {
      pages_ = nullptr;
      break;
    }
    GW_ASSIGN_OR_RETURN(const uint32_t shard, ShardOf(job_.plan, page->header, &page->payload));
    // A new shard's buckets are empty already. Any one page brings a table's count of updates.
    if (const v1::RowPage& rows = page->header.rows();
        page->header.has_rows() && !tables_begun_.insert({shard, rows.table()}).second &&
        rows.count() == 0) {
      continue;
    }
    for (const Target& target : targets_) {
      if (target.shard == shard)
        *Add(target.link, page->payload).mutable_load_state() = page->header;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Founder::Request>> Founder::Advance() {
  if (phase_ == kNew) {
    phase_ = kBeginning;
    marked_ = job_.folder != nullptr;
    if (marked_)
      GW_RETURN_IF_ERROR(Annotate(job_.folder->Touch(CheckpointFolder::MarkName(begin_.mark())),
                                  "--checkpoint_dir"));
    for (const Target& target : targets_) {
      begin_.mutable_started()->set_round(target.members);
      *Add(target.link).mutable_begin() = begin_;
      if (target.source) PlanReads(target);
    }
  }
  if (phase_ == kBeginning && open_.empty()) {
    phase_ = kLoading;
    RemoveMark();
  }
  if (phase_ == kLoading) GW_RETURN_IF_ERROR(Load());
  if (phase_ == kLoading && open_.empty()) {
    phase_ = kLaunching;
    for (const Target& target : targets_) Add(target.link).mutable_launch();
  }
  return std::exchange(requests_, {});
}

void Founder::Answered(const v1::Answer& answer, const Payload& payload) {
  const auto entry = open_.extract(answer.ticket());
  if (!entry) return;
  open_bytes_ -= entry.mapped().bytes;
  std::optional<Read>& read = entry.mapped().read;
  if (!read) return;
  const Target& target = *read->target;
  const uint64_t last = answer.page().rows().last();
  if (read->page.has_rows() && last != UINT64_MAX && last >= read->page.rows().first()) {
    read->page.mutable_rows()->set_first(last + 1);
    reads_.push_back(*std::move(read));
  }
  *Add(target.link, payload).mutable_load_state() = answer.page();
}

}  // namespace gradwire
