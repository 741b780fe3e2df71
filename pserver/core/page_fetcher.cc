#include "pserver/core/page_fetcher.h"

#include "common/base/report.h"
#include "common/checkpoint/page_batch.h"
#include "common/job/roster.h"
#include "pserver/core/step_aggregator.h"

namespace gradwire::pserver {
namespace {

// With this many requests under way, a source reads one page while another travels and a third is
// stored.
constexpr size_t kWindow = 4;
// A request asks for blocks up to this many weights.
constexpr size_t kRequestElements = 256 << 10;

}  // namespace

std::optional<std::vector<Page>> PagesToServe(Partition& partition, const wire::FetchPages& fetch) {
  std::vector<Page> pages;
  if (fetch.has_rows()) {
    absl::StatusOr<Page> page = partition.tables().ReadWholePage(fetch.rows());
    if (!page.ok()) return std::nullopt;
    pages.push_back(*std::move(page));
  }
  const absl::StatusOr<std::vector<size_t>> blocks =
      LocateBlocks(partition.program(), fetch.blocks());
  if (!blocks.ok()) return std::nullopt;
  for (const size_t block : *blocks) {
    if (!partition.ReadBlock(block, pages).ok()) return std::nullopt;
  }
  return pages;
}

PageFetcher::PageFetcher(const Setup& setup, const std::vector<Order>& orders, absl::Time now)
    : setup_(setup) {
  for (const Order& order : orders) {
    Source& source = sources_.emplace_back(
        Source{.holders = {order.holders.begin(), order.holders.end()}, .progress_at = now});
    size_t elements = kRequestElements;
    for (const v1::Block* block : order.blocks) {
      if (elements + block->size() > kRequestElements) {
        source.waiting.emplace_back();
        elements = 0;
      }
      source.waiting.back().add_blocks(block->id());
      // Even a tiny block takes a header for each plane.
      elements += block->size() + 64;
    }
    for (const auto& [table, bucket] : order.buckets) {
      for (int candidates = 0;
           candidates <= CountsSightings(setup.partition.program().tables(table)); ++candidates) {
        v1::RowPage& page = *source.waiting.emplace_back().mutable_rows();
        page.set_table(table);
        page.set_bucket(bucket);
        page.set_candidates(candidates);
      }
    }
  }
  for (uint32_t i = 0; i < sources_.size(); ++i) Ask(now, i);
  if (pieces_left() == 0) result_ = absl::OkStatus();
}

size_t PageFetcher::pieces_left() const {
  size_t count = 0;
  for (const Source& source : sources_) count += source.waiting.size() + source.asked.size();
  return count;
}

void PageFetcher::Ask(absl::Time now, uint32_t index) {
  Source& source = sources_[index];
  if (source.holders.empty() && !source.waiting.empty())
    result_ = absl::NotFoundError(source.last_error);
  while (!result_ && source.asked.size() < kWindow && !source.waiting.empty()) {
    wire::FetchPages& request = source.asked[++last_id_] = std::move(source.waiting.front());
    source.waiting.pop_front();
    request.set_id(last_id_);
    wire::TrainerMessage message;
    message.set_generation(setup_.generation);
    message.set_step(setup_.version);
    *message.mutable_fetch_pages() = request;
    Fetch& fetch = setup_.outbox.fetches.emplace_back(Fetch{.key = {index}});
    if (!std::exchange(source.connected, true)) {
      fetch.connect_to = source.holders.front().endpoint();
      *message.mutable_fetch_pages()->mutable_roster() = setup_.roster;
      source.heard_at = now;
    }
    fetch.frame = {message.SerializeAsString()};
  }
}

void PageFetcher::Fetched(absl::Time now, uint32_t index, const absl::StatusOr<Frame>& frame) {
  if (result_ || index >= sources_.size() || sources_[index].asked.empty()) return;
  Source& source = sources_[index];
  if (!frame.ok()) return Break(source, frame.status().message());
  wire::PserverMessage message;
  if (!message.ParseFromString(frame->header)) return Break(source, "a malformed message");
  const wire::Response& response = message.response();
  if (!source.asked.contains(response.id())) return;
  if (response.result() == wire::Response::RESULT_LOST) {
    const std::string holder = NameOf(source.holders.front());
    Break(source, "it does not have that version");
    source.last_error = holder + " has lost its state";
    source.holders.pop_back();
  } else if (const absl::Status stored = Store(source, source.asked.extract(response.id()).mapped(),
                                               response, frame->payload);
             !stored.ok()) {
    result_ = stored;
  }
  source.heard_at = source.progress_at = now;
  Ask(now, index);
  if (!result_ && pieces_left() == 0) result_ = absl::OkStatus();
}

absl::Status PageFetcher::Store(Source& source, const wire::FetchPages& request,
                                const wire::Response& response, const Payload& payload) {
  GW_ASSIGN_OR_RETURN(const PageBatch batch, PageBatch::Unpack(response.pages(), payload));
  if (batch.pages.size() != request.has_rows() + setup_.partition.planes() * request.blocks_size())
    return Invalid(NameOf(source.holders.front()), " has sent other pages than were asked for");
  for (const Page& page : batch.pages)
    GW_RETURN_IF_ERROR(setup_.partition.Write(page.header, page.payload));
  bytes_ += payload.size();
  const uint64_t last = batch.pages[0].header.rows().last();
  if (!request.has_rows() || last == UINT64_MAX) return absl::OkStatus();
  if (last < request.rows().first())
    return Invalid(NameOf(source.holders.front()), " has sent rows out of order");
  source.waiting.emplace_front(request).mutable_rows()->set_first(last + 1);
  return absl::OkStatus();
}

void PageFetcher::Break(Source& source, absl::string_view why) {
  source.last_error = std::string(why);
  if (!setup_.retries) GiveUp(source);
  source.connected = false;
  for (auto& [id, request] : std::exchange(source.asked, {}))
    source.waiting.push_front(std::move(request));
  std::rotate(source.holders.begin(), source.holders.begin() + 1, source.holders.end());
}

void PageFetcher::GiveUp(const Source& source) {
  result_ = absl::UnavailableError(
      absl::StrCat("cannot copy from ", NameOf(source.holders.front()), ": ", source.last_error));
}

void PageFetcher::Tick(absl::Time now, absl::Duration patience) {
  for (uint32_t i = 0; i < sources_.size() && !result_; ++i) {
    Source& source = sources_[i];
    if (source.waiting.empty() && source.asked.empty()) continue;
    if (now - source.progress_at > patience) return GiveUp(source);
    if (setup_.retries && source.connected && now - source.heard_at > patience / 2)
      Break(source, "it has fallen silent");
    Ask(now, i);
  }
}

}  // namespace gradwire::pserver
