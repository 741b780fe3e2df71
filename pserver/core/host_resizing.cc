// The part of a Host that serves resizes: a new roster, the handover, and `gradwire resize`.

#include "common/base/report.h"
#include "common/job/roster.h"
#include "pserver/core/host.h"

namespace gradwire::pserver {
namespace {

bool SameState(const wire::Handover& a, const wire::Handover& b) {
  return a.generation() == b.generation() && a.version() == b.version();
}

}  // namespace

absl::Status Host::HearOf(const wire::Roster& roster) {
  GW_RETURN_IF_ERROR(ValidateRoster(roster));
  if (IsNewer(roster, context_.roster) && !IsEnding()) Adopt(roster);
  if (roster.epoch() == 0 || IsNewer(context_.roster, roster) || roster.has_handover())
    return absl::OkStatus();
  if (servers_.empty()) EndHandover();
  return absl::OkStatus();
}

void Host::Adopt(const wire::Roster& roster) {
  const wire::Roster old = std::exchange(context_.roster, roster);
  context_.effects.roster = roster;
  context_.resizing = true;
  needed_at_ = context_.now;
  const wire::Handover& handover = roster.handover();
  if (!roster.has_handover() || !SameState(handover, old.handover())) context_.handed_over.clear();

  for (auto& [id, stream] : streams_) {
    if (!std::exchange(stream.trainer, std::nullopt)) continue;
    stream.rank.reset();
    stream.idle_since = context_.now;
    Redirect(id, roster);
  }
  const bool new_layout = roster.layout().id() != old.layout().id() || !InRoster();
  // After a change that is undone, the state is still with the replicas that had it first.
  const bool hands_over = new_layout && roster.has_handover() && context_.handed_over.empty();
  for (const auto& [slot, server] : servers_) {
    if (!server) continue;
    const auto partition = server->PartitionAt(handover.generation(), handover.version());
    if (hands_over && partition) context_.handed_over[slot] = partition;
    server->Reform();
  }
  if (new_layout) servers_.clear();
  if (servers_.empty() && InRoster()) servers_[0] = std::make_unique<Server>(context_, 0);
  context_.effects.notes.push_back(absl::StrCat(
      "the job now has ", Count(roster.layout().pservers_size(), "pserver"), " and ",
      Count(roster.trainers_size(), "trainer"), InRoster() ? "" : ", without this pserver"));
}

void Host::EndHandover() {
  if (servers_.empty()) exit_ = absl::OkStatus();
  if (!context_.roster.has_handover()) return;
  const wire::Layout source = context_.roster.handover().source();
  context_.roster.clear_handover();
  context_.handed_over.clear();
  context_.effects.roster = context_.roster;

  // The first pserver tells those that have been drained, since no trainer does.
  const wire::Layout& layout = context_.roster.layout();
  if (layout.pservers(0).id() != context_.options.index) return;
  wire::TrainerMessage message;
  *message.mutable_roster() = context_.roster;
  for (uint32_t key = kMaxPservers; const wire::Layout::Pserver& pserver : source.pservers()) {
    if (!PositionOf(layout, pserver.id()))
      context_.effects.fetches.push_back(
          {pserver.endpoint(), {message.SerializeAsString()}, {key++}});
  }
}

absl::Status Host::HandleFetch(StreamId id, const wire::TrainerMessage& message) {
  const wire::FetchPages& fetch = message.fetch_pages();
  if (fetch.has_roster()) GW_RETURN_IF_ERROR(HearOf(fetch.roster()));
  needed_at_ = context_.now;
  std::vector<std::shared_ptr<Partition>> partitions;
  if (const wire::Handover& handover = context_.roster.handover();
      handover.generation() == message.generation() && handover.version() == message.step()) {
    for (const auto& [slot, partition] : context_.handed_over) partitions.push_back(partition);
  }
  for (const auto& [slot, server] : servers_) {
    if (server) partitions.push_back(server->PartitionAt(message.generation(), message.step()));
  }

  for (const std::shared_ptr<Partition>& partition : partitions) {
    std::optional<std::vector<Page>> pages =
        partition ? PagesToServe(*partition, fetch) : std::nullopt;
    if (pages) return ServePages(id, fetch.id(), *std::move(pages)), absl::OkStatus();
  }
  wire::PserverMessage answer;
  answer.mutable_response()->set_id(fetch.id());
  answer.mutable_response()->set_result(wire::Response::RESULT_LOST);
  return Send(id, answer), absl::OkStatus();
}

void Host::ServePages(StreamId id, uint64_t request_id, std::vector<Page> pages) {
  const auto batch = std::make_shared<PageBatch>(PageBatch{std::move(pages)});
  const auto answer = [this, id, request_id, batch](const absl::Status& read) {
    if (!streams_.contains(id)) return;
    wire::PserverMessage message;
    wire::Response& response = *message.mutable_response();
    response.set_id(request_id);
    if (!read.ok()) {
      response.set_result(wire::Response::RESULT_LOST);
      context_.effects.notes.emplace_back(read.message());
    }
    Payload payload = read.ok() ? batch->Pack(*response.mutable_pages()) : Payload();
    Send(id, message, std::move(payload));
  };
  // Only the first page may have rows.
  if (batch->pages.empty() || !batch->pages[0].fill) return answer(absl::OkStatus());
  const auto read = [batch] { return batch->pages[0].Complete(); };
  context_.effects.tasks.push_back({"rows", Task::kRowFile, read, answer, {}, Task::kHostSlot});
}

absl::Status Host::HandleResize(StreamId id, const wire::Resize& request) {
  if (!request.pservers().empty()) GW_RETURN_IF_ERROR(ValidatePservers(request.pservers()));
  if (request.has_trainers() && request.trainers() == 0) return Invalid("a job needs a trainer");
  wire::PserverMessage message;
  wire::ResizeAnswer& answer = *message.mutable_resize_answer();
  answer.set_pserver(context_.options.index);
  answer.set_training(first() && first()->is_training() && !context_.roster.has_handover());
  answer.set_finished(IsEnding());
  wire::Roster& roster = *answer.mutable_roster() = context_.roster;
  roster.mutable_layout()->clear_block_owners();
  roster.mutable_layout()->clear_bucket_owners();
  if (roster.has_handover()) roster.mutable_handover()->clear_source();
  for (const auto& [slot, server] : servers_) {
    // Every replica must know of a lost trainer, and one is enough for the rest.
    if (server && (slot == 0 || !request.lost().empty())) server->HandleResize(request, answer);
  }
  Send(id, message);
  return absl::OkStatus();
}

void Host::Redirect(StreamId id, wire::Roster roster, std::optional<uint32_t> trainer) {
  wire::PserverMessage message;
  *message.mutable_redirect()->mutable_roster() = std::move(roster);
  if (trainer) message.mutable_redirect()->set_trainer(*trainer);
  Send(id, message);
}

void Host::Send(StreamId id, const wire::PserverMessage& message, Payload payload) {
  context_.effects.sends.push_back({id, {message.SerializeAsString(), std::move(payload)}});
}

}  // namespace gradwire::pserver
