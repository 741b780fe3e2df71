// The part of Session that decides which copies are in the round.

#include <algorithm>

#include "common/base/random.h"
#include "trainer/client/session.h"

namespace gradwire {

absl::Status Session::HandleStarted(uint32_t index, uint64_t generation,
                                    const v1::Started& started) {
  Link& link = links_[index];
  if (link.state == Link::kStarted) return absl::OkStatus();
  if (link.spare) {
    link.standing.offer = started;
    return absl::OkStatus();
  }
  if (!all_started_ && round_.generation != 0 && started.round() != round_.started.round()) {
    Regroup();
    return absl::OkStatus();
  }
  if (round_.generation == 0) {
    round_ = {generation, started};
    for (const uint32_t spare : started.spares()) {
      if (spare >= links_.size() || spare == index)
        return Invalid("copy ", spare, " cannot be a spare");
      links_[spare].spare = true;
    }
  }
  if (generation != round_.generation) return Invalid("it is of another generation");
  link.state = Link::kStarted;
  if (!std::exchange(link.standing.started, true)) link.breaks = 0;
  if (all_started_) CatchUp(index);
  return absl::OkStatus();
}

bool Session::StepIsComplete() const {
  return all_started_ && exchange_.complete() &&
         std::all_of(links_.begin(), links_.end(), [this](const Link& link) {
           return link.spare || link.standing.completed >= step();
         });
}

std::optional<uint32_t> Session::SiblingOf(uint32_t index) const {
  const uint32_t first = links_[index].shard * options_.replicas;
  for (uint32_t i = first; i < first + options_.replicas; ++i) {
    if (i != index && !links_[i].spare && links_[i].standing.started) return i;
  }
  return std::nullopt;
}

void Session::Review() {
  if (founder_) AdvanceFounder();
  if (!all_started_ && !outcome_) ReviewStart();
  if (all_started_ && !outcome_ && options_.replicas > 1) ReviewSpares();
}

void Session::ReviewStart() {
  if (round_.generation == 0) {
    if (options_.trainer != 0 || decided_) return;
    if (const absl::Status status = Decide(); !status.ok()) Fail(status);
    return;
  }
  for (size_t i = 0; i < links_.size(); ++i) {
    const uint64_t members = links_[i].standing.roll.members();
    // It was restarted after the others had begun the round, or they have taken this trainer into
    // an old one.
    if (!links_[i].spare && !links_[i].standing.started && members != 0 &&
        members != round_.started.round()) {
      return Lose(i, "it is not in the round");
    }
  }
  const auto ready = [](const Link& link) { return link.spare || link.standing.started; };
  if (!std::all_of(links_.begin(), links_.end(), ready)) return;
  all_started_ = true;
  DropFounder();
  reviewed_ = round_.started.version();
  exchange_.Begin(reviewed_, decided_ && round_.started.initial());
  for (size_t i = 0; i < links_.size(); ++i) {
    Link& link = links_[i];
    link.standing.completed = reviewed_;
    if (!link.spare && links_[primaries_[link.shard]].spare) primaries_[link.shard] = i;
    if (link.state == Link::kStarted) CatchUp(i);
  }
}

absl::Status Session::Decide() {
  uint64_t members = 0;
  bool whole = true;
  for (Link& link : links_) {
    if (link.unreachable) link.standing.roll.set_members(0);
    const uint64_t own = link.standing.roll.members();
    if (own == 0 && link.unreachable && options_.replicas > 1) {
      whole = false;
    } else if (own == 0 || (members != 0 && own != members)) {
      return absl::OkStatus();
    }
    members = std::max(members, own);
  }
  const std::optional<Resumption> resumption =
      options_.rejoins ? FindResumption(links_, primaries_.size()) : std::nullopt;
  if (!resumption && !whole) return absl::OkStatus();

  v1::Begin begin;
  PageSource pages;
  std::optional<Origins::Origin> origin;
  if (!resumption && contents_.origins) {
    GW_ASSIGN_OR_RETURN(origin, contents_.origins->Find(plan()));
  }
  begin.set_generation(resumption ? resumption->generation : RandomAt(members, 0) | 1);
  v1::Started& start = *begin.mutable_started();
  if (resumption) {
    begin.set_resumes(true);
    start.set_version(resumption->version);
    start.set_steps(resumption->version);
  } else if (origin) {
    start = origin->start;
    pages = std::move(origin->pages);
  } else {
    start.set_initial(true);
    pages = PagesOf(InitialPages(plan(), contents_.tensors, contents_.rows));
  }
  std::vector<Founder::Target> targets;
  for (uint32_t i = 0; i < links_.size(); ++i) {
    links_[i].spare =
        resumption && std::count(resumption->links.begin(), resumption->links.end(), i) == 0;
    if (links_[i].spare) {
      start.add_spares(i);
    } else {
      targets.push_back({i, links_[i].shard, members});
    }
  }
  decided_ = true;
  Found(std::move(begin), std::move(targets), std::move(pages));
  return absl::OkStatus();
}

void Session::Found(v1::Begin begin, std::vector<Founder::Target> targets, PageSource pages) {
  const Founder::Job job{plan(), contents_.origins ? contents_.origins->folder() : nullptr,
                         founder_ticket_};
  founder_ = std::make_unique<Founder>(job, std::move(begin), std::move(targets), std::move(pages));
  AdvanceFounder();
}

void Session::AdvanceFounder() {
  absl::StatusOr<std::vector<Founder::Request>> requests = founder_->Advance();
  if (absl::IsDataLoss(requests.status())) return Regroup();
  if (!requests.ok()) return Fail(requests.status());
  for (Founder::Request& request : *requests) {
    Asked& asked = unanswered_[request.body.ticket()];
    asked = {{links_[request.link].shard, std::move(request.body), std::move(request.payload)},
             {request.link}};
    SendQuestion(request.link, asked.question);
  }
  if (founder_->done()) DropFounder();
}

void Session::DropFounder() {
  founder_.reset();
  unanswered_.erase(unanswered_.lower_bound(Founder::kFirstTicket), unanswered_.end());
}

void Session::ReviewSpares() {
  const bool complete = StepIsComplete();
  if (complete && std::exchange(reviewed_, step()) != step()) {
    std::vector<Founder::Target> targets;
    for (const v1::Revival& revival : totals().revivals()) {
      if (revival.spare() >= links_.size()) continue;
      Link& link = links_[revival.spare()];
      if (!link.spare || link.standing.roll.members() != revival.members()) continue;
      link.standing.awaited = revival.members();
      targets.push_back({revival.spare(), link.shard, revival.members(), primaries_[link.shard]});
    }
    if (options_.trainer == 0 && !targets.empty()) {
      v1::Begin begin;
      begin.set_generation(round_.generation);
      begin.mutable_started()->set_version(step());
      begin.mutable_started()->set_steps(totals().complete_steps());
      Found(std::move(begin), std::move(targets), nullptr);
    }
  }
  for (size_t i = 0; i < links_.size() && !outcome_; ++i) {
    Link& link = links_[i];
    Link::Standing& standing = link.standing;
    if (!link.spare) continue;
    if (const std::optional<v1::Started>& offer = standing.offer;
        offer && offer->round() == standing.awaited && offer->version() == step()) {
      link.spare = false;
      link.state = Link::kStarted;
      link.breaks = 0;
      standing = {standing.boot_id, standing.incarnation, {}, true, step()};
      effects_.notes.push_back(absl::StrCat(Name(i), " has caught up on shard ", link.shard,
                                            " at step ", totals().complete_steps()));
    } else if (offer ? complete || offer->version() != step()
                     : standing.awaited != 0 && standing.awaited != standing.roll.members()) {
      Reattach(i, link.attachment + 1);
    }
  }
}

void Session::Lose(uint32_t index, const std::string& why) {
  Link& link = links_[index];
  const std::optional<uint32_t> sibling = SiblingOf(index);
  if (done_at_ || (link.spare && all_started_)) return Reattach(index, link.attachment + 1);
  if (!all_started_ && (founder_ || !sibling)) return Regroup();
  if (!sibling) return Fail(absl::DataLossError(absl::StrCat(Name(index), ": ", why)));

  effects_.notes.push_back(
      absl::StrCat("going on without ", Name(index), " for shard ", link.shard, ": ", why));
  link.spare = true;
  Reattach(index, link.attachment + 1);
  if (primaries_[link.shard] == index) primaries_[link.shard] = *sibling;
  std::vector<uint64_t> answered;
  for (auto& [ticket, asked] : unanswered_) {
    if (asked.links.erase(index) == 0 || !asked.links.empty()) continue;
    if (asked.answer) {
      answered.push_back(ticket);
    } else {
      asked.links.insert(primaries_[link.shard]);
      SendQuestion(primaries_[link.shard], asked.question);
    }
  }
  for (const uint64_t ticket : answered) Deliver(ticket);
}

void Session::Reattach(uint32_t index, uint64_t attachment) {
  if (founder_ && all_started_ && founder_->Involves(index)) {
    const std::vector<Founder::Target> targets = founder_->targets();
    DropFounder();
    // That tells the other trainers to wait for them no longer.
    for (const Founder::Target& target : targets) {
      if (target.link != index && links_[target.link].spare)
        Reattach(target.link, links_[target.link].attachment + 1);
    }
  }
  Link& link = links_[index];
  Cut(index);
  link.state = Link::kWaiting;
  link.attachment = attachment;
  link.standing = {};
}

void Session::Regroup() {
  DropFounder();
  uint64_t latest = 0;
  for (const Link& link : links_) latest = std::max(latest, link.attachment);
  for (size_t i = 0; i < links_.size(); ++i) {
    Reattach(i, latest + 1);
    if (std::exchange(links_[i].spare, false)) links_[i].last_heard = now_;
  }
  round_ = {};
  decided_ = false;
  regrouped_ = true;
}

}  // namespace gradwire
