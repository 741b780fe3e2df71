#include "trainer/client/links.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/base/report.h"
#include "common/process/wait_notice.h"

namespace gradwire {

Links::Links(const SessionOptions& options, const v1::Plan& plan, absl::Time now)
    : options_(options), plan_(plan), now_(now), by_partition_(plan.pservers_size()) {
  for (uint32_t i = 0; i < ReplicaCount(options.roster.layout()); ++i) {
    const uint32_t partition = PartitionOf(options.roster.layout(), i);
    by_partition_[partition].push_back(i);
    links_.push_back({.partition = partition, .last_heard = now, .retry_at = now});
  }
}

// Replica 0 settles rival claims to this trainer's id before any other hears of them. A job with
// replicas cannot rely on that, since it must start with any one pserver missing. One that a
// pserver has redirected has been heard by that pserver already.
bool Links::MayConnect(uint32_t index) const {
  return index == 0 || links_[0].ever_welcomed ||
         ((replicated() || options_.redirected) && options_.trainer != kNoTrainerId);
}

void Links::ConnectWhereDue(bool ends_view) {
  for (uint32_t i = 0; i < size() && MayConnect(i); ++i) {
    Link& link = links_[i];
    if (link.state != Link::kDisconnected || now_ < link.retry_at) continue;
    link.state = Link::kJoining;
    link.opened = now_;
    link.farewell = absl::OkStatus();
    effects_.connects.push_back(i);

    wire::TrainerMessage message;
    wire::Join& join = *message.mutable_join();
    join.set_trainer(options_.trainer);
    *join.mutable_roster() = options_.roster;
    join.set_redirected(options_.redirected);
    join.set_slices(options_.slices);
    join.set_continues(options_.paused || (options_.is_newcomer && options_.roster.has_handover()));
    join.set_replica(i);
    *join.mutable_program() = plan_.pservers(link.partition);
    join.mutable_settings()->Add(options_.settings.begin(), options_.settings.end());
    join.set_instance(options_.instance);
    join.set_attachment(link.attachment.number);
    join.set_incarnation(link.attachment.incarnation);
    join.set_boot_id(link.attachment.boot_id);
    join.set_timeout_ms(absl::ToInt64Milliseconds(options_.timeout));
    join.set_address(options_.address);
    join.set_replayable(options_.replayable);
    join.set_rejoins(options_.rejoins);
    join.set_ends_view(ends_view);
    join.set_traces(options_.tracer != nullptr);
    Send(i, std::move(message));
  }
}

void Links::Welcomed(uint32_t index, const wire::Welcome& welcome) {
  Link& link = links_[index];
  if (!std::exchange(link.ever_welcomed, true) && index == 0) {
    // The others may only now connect, so their time starts here.
    for (Link& other : links_) other.last_heard = now_;
  }
  link.state = Link::kJoined;
  link.unreachable = false;
  link.attachment.boot_id = welcome.boot_id();
  link.attachment.incarnation = welcome.incarnation();
  link.pserver_timeout = absl::Milliseconds(static_cast<double>(welcome.timeout_ms()));
}

void Links::Retry(uint32_t index) {
  Link& link = links_[index];
  link.unreachable = link.state == Link::kJoining;
  if (!link.unreachable && link.breaks++ == 0) {
    link.first_break = now_;
    link.back_off = absl::ZeroDuration();
  }
  link.state = Link::kDisconnected;
  link.retry_at = now_ + link.back_off;
  link.back_off = std::min({2 * link.back_off + absl::Milliseconds(5), absl::Milliseconds(250),
                            options_.timeout / (2 * kHeartbeatsPerTimeout)});
}

void Links::Cut(uint32_t index) {
  if (!links_[index].connected()) return;
  std::erase_if(effects_.sends, [index](const auto& send) { return send.link == index; });
  if (std::erase(effects_.connects, index) == 0) effects_.cuts.push_back(index);
}

void Links::Park(uint32_t index) {
  if (std::ranges::count(effects_.connects, index) > 0) return Cut(index);
  std::erase_if(effects_.sends, [index](const auto& send) { return send.link == index; });
  effects_.parks.push_back(index);
}

void Links::Reattach(uint32_t index, uint64_t number) {
  Cut(index);
  links_[index].state = Link::kDisconnected;
  links_[index].attachment = {number};
}

void Links::Send(uint32_t index, wire::TrainerMessage message, Payload payload, uint32_t turn) {
  links_[index].last_sent = now_;
  message.set_roster_author(options_.roster.author());
  effects_.sends.push_back({index, {message.SerializeAsString(), std::move(payload), turn}});
}

void Links::SendAndClose(uint32_t index, const wire::TrainerMessage& message) {
  // A Join that is still queued has to go first.
  if (links_[index].state != Link::kJoining) effects_.discards.push_back(index);
  Send(index, message);
  effects_.closes.push_back(index);
}

std::string Links::WhyOverdue(uint32_t index) const {
  const Link& link = links_[index];
  const bool flaps = link.flapping(now_, options_.timeout);
  if (!flaps && now_ - link.last_heard <= options_.timeout) return "";
  const std::string name = Name(index), time = absl::FormatDuration(options_.timeout);
  const std::string cause = link.last_error.empty() ? "" : absl::StrCat(" (", link.last_error, ")");
  if (flaps) {
    return absl::StrCat("the stream to ", name, " broke ", link.breaks, " times with no progress",
                        cause);
  }
  if (!link.ever_welcomed) return absl::StrCat(name, " did not answer within ", time, cause);
  if (cause.empty()) return absl::StrCat(name, " has been silent for ", time);
  return absl::StrCat(name, " disconnected and did not return within ", time, cause);
}

absl::Status Links::CheckDeadlines() const {
  std::vector<std::string> overdue;
  for (uint32_t i = 0; i < size() && overdue.size() < 8; ++i) {
    const std::string why = MayConnect(i) && links_[i].in_sync ? WhyOverdue(i) : "";
    if (!why.empty() && std::ranges::count(overdue, why) == 0) overdue.push_back(why);
  }
  return overdue.empty() ? absl::OkStatus() : TimedOut(absl::StrJoin(overdue, "; "));
}

std::string Links::AwaitedPservers() const {
  std::vector<std::string> names;
  for (uint32_t i = 0; i < size(); ++i) {
    const Link& link = links_[i];
    const bool there = link.state > Link::kJoining && now_ - link.last_heard < kNoticeableSilence;
    if (!MayConnect(i) || there || !link.in_sync || link.state == Link::kClosed) continue;
    if (std::ranges::count(names, Name(i)) == 0) names.push_back(Name(i));
  }
  return ListSome(names);
}

std::string Links::Name(uint32_t index) const {
  return NameOf(PserverOf(options_.roster.layout(), index));
}

std::optional<uint32_t> Links::SiblingOf(uint32_t index) const {
  for (const uint32_t other : ReplicasOf(links_[index].partition)) {
    if (other != index && links_[other].in_sync && links_[other].attachment.has_sent_view)
      return other;
  }
  return std::nullopt;
}

}  // namespace gradwire
