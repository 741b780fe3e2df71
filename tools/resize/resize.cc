#include "tools/resize/resize.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/base/clock.h"
#include "common/base/outcome.h"
#include "common/base/report.h"
#include "common/process/wait_notice.h"
#include "proto/internal/pserver.pb.h"

namespace gradwire {
namespace {

constexpr absl::Duration kPollInterval = absl::Milliseconds(20);
constexpr double kAnswerSeconds = 2;
// A job is taken to be gone once none of its pservers has answered for this long.
constexpr absl::Duration kLongestSilence = absl::Seconds(10);
// No roster has this epoch, so a pserver only checks the request.
constexpr uint64_t kNoEpoch = UINT64_MAX;

absl::Status WaitingFor(const std::string& what) { return absl::UnavailableError(what); }

}  // namespace

Resizer::Resizer(std::vector<std::string> endpoints, Access access, absl::Duration timeout,
                 std::function<absl::Status()> obstacle)
    : timeout_(timeout),
      obstacle_(std::move(obstacle)),
      transport_(kTrainMethod, Route::kTcp, std::move(access)) {
  for (std::string& endpoint : endpoints) pservers_.push_back({std::move(endpoint)});
}

absl::Status Resizer::Poll(const wire::Resize& request, const Pserver* addressee) {
  for (Pserver& pserver : pservers_) {
    if (pserver.stream == 0) pserver.stream = transport_.Connect(pserver.endpoint);
    wire::TrainerMessage message;
    *message.mutable_resize() = !addressee || addressee == &pserver ? request : wire::Resize();
    transport_.Send(pserver.stream, {message.SerializeAsString()});
    pserver.answer = TimedOut("it does not answer");
  }
  const auto is_awaited = [](const Pserver& each) {
    return absl::IsDeadlineExceeded(each.answer.status());
  };
  const double deadline = MonotonicSeconds() + kAnswerSeconds;
  while (std::ranges::any_of(pservers_, is_awaited) && MonotonicSeconds() < deadline) {
    const std::optional<Transport::Event> event = transport_.Next(AwakeClock::kTick);
    if (!event) continue;
    Pserver& pserver = *std::ranges::find(pservers_, event->stream, &Pserver::stream);
    wire::PserverMessage message;
    if (event->kind == Transport::Event::kClosed) {
      pserver.stream = 0;
      const absl::Status& status = event->status;
      if (absl::IsUnauthenticated(status) || absl::IsFailedPrecondition(status) ||
          absl::IsInvalidArgument(status))
        return Refused("the pserver at ", pserver.endpoint, ": ", status.message());
      pserver.answer = absl::UnavailableError(status.ok() ? "the stream ended" : status.message());
    } else if (message.ParseFromString(event->frame.header) && message.has_resize_answer()) {
      pserver.answer = message.resize_answer();
      pserver.id = pserver.answer->pserver();
    }
  }
  for (Pserver& pserver : pservers_) {
    // A late answer must not pass for that of the next poll.
    if (is_awaited(pserver)) transport_.Close(std::exchange(pserver.stream, 0));
    if (!pserver.answer.ok() || pserver.answer->refusal().empty()) continue;
    const std::string refusal = Printable(pserver.answer->refusal());
    return pserver.answer->needs_restart() ? StatusWith(Outcome::kViewEnded, refusal)
                                           : Refused(refusal);
  }
  return absl::OkStatus();
}

const Resizer::Pserver* Resizer::Speaker() const {
  const Pserver* speaker = nullptr;
  const auto standing = [](const wire::ResizeAnswer& answer) {
    return std::tuple(answer.roster().epoch(), answer.roster().author(),
                      answer.training() || answer.finished());
  };
  for (const Pserver& pserver : pservers_) {
    if (!pserver.answer.ok() ||
        !PositionOf(pserver.answer->roster().layout(), pserver.answer->pserver()))
      continue;
    if (!speaker || standing(*pserver.answer) > standing(*speaker->answer)) speaker = &pserver;
  }
  return speaker;
}

absl::Status Resizer::Repeat(absl::FunctionRef<absl::Status(const Pserver&)> step) {
  const absl::Time start = absl::Now();
  absl::Time heard = start;
  for (WaitNotice notice;; absl::SleepFor(kPollInterval)) {
    GW_RETURN_IF_ERROR(Poll(std::exchange(request_, {}), std::exchange(addressee_, nullptr)));
    const absl::Time now = absl::Now();
    const Pserver* speaker = Speaker();
    if (speaker != nullptr) heard = now;
    absl::Status status =
        speaker != nullptr ? step(*speaker)
                           : WaitingFor(absl::StrCat(
                                 "the job's pservers (", pservers_[0].endpoint, ": ",
                                 pservers_[0].answer.ok() ? "it is not in the job"
                                                          : pservers_[0].answer.status().message(),
                                 ")"));
    if (!absl::IsUnavailable(status)) return status;
    GW_RETURN_IF_ERROR(obstacle_());
    std::string awaited(status.message());
    for (const Pserver& pserver : pservers_) {
      if (speaker != nullptr && absl::IsDeadlineExceeded(pserver.answer.status()))
        absl::StrAppend(&awaited, "; the pserver at ", pserver.endpoint, " does not answer");
    }
    if (now - start > timeout_ || now - heard > kLongestSilence)
      return TimedOut("gave up waiting for ", awaited);
    if (const auto line = notice.Update(now, awaited)) Log(*line);
  }
}

absl::Status Resizer::Check(const JobSize& size) {
  wire::Resize request;
  request.set_epoch(kNoEpoch);
  if (size.trainers) request.set_trainers(*size.trainers);
  bool asked = false;
  return Repeat([&](const Pserver& speaker) {
    if (speaker.answer->finished()) return Refused("the job has finished");
    if (asked) return absl::OkStatus();
    request.clear_pservers();
    if (const int count = size.pservers.value_or(0);
        count != speaker.answer->roster().layout().pservers_size()) {
      for (int id = 0; id < count; ++id) request.add_pservers()->set_id(id);
    }
    request_ = request;
    // A pserver knows the job only from its trainers.
    asked = speaker.answer->training();
    return WaitingFor("the job to train");
  });
}

absl::StatusOr<Pservers> Resizer::Wanted(int count, const wire::Layout& present,
                                         bool prefer_live) const {
  std::vector<const Pserver*> order;
  order.reserve(pservers_.size());
  for (const Pserver& pserver : pservers_) order.push_back(&pserver);
  if (prefer_live)
    std::stable_partition(order.begin(), order.end(),
                          [](const Pserver* each) { return each->id.has_value(); });
  std::map<uint32_t, std::string> chosen;
  for (const Pserver* pserver : absl::MakeSpan(order).first(count)) {
    // One that is down may stay, if its replicas do.
    const auto known =
        std::ranges::find(present.pservers(), pserver->endpoint, &wire::Layout::Pserver::endpoint);
    if (!pserver->answer.ok() && (prefer_live || known == present.pservers().end())) {
      return WaitingFor(absl::StrCat("the pserver at ", pserver->endpoint, " (",
                                     pserver->answer.status().message(), ")"));
    }
    const uint32_t id = pserver->answer.ok() ? pserver->answer->pserver() : known->id();
    // A pserver that is not the job's must not pass for the one that has its id.
    const auto rival = std::ranges::find_if(pservers_, [&](const Pserver& other) {
      return &other != pserver && other.answer.ok() && other.id == id;
    });
    if (rival != pservers_.end()) {
      return Refused("the pservers at ", pserver->endpoint, " and ", rival->endpoint,
                     " both have the id ", id, "; give the new one a --pserver_id of its own");
    }
    chosen[id] = pserver->endpoint;
  }
  // Those that stay keep their order, so that few replicas move.
  Pservers wanted;
  for (const wire::Layout::Pserver& pserver : present.pservers()) {
    if (chosen.erase(pserver.id()) > 0) *wanted.Add() = pserver;
  }
  for (const auto& [id, endpoint] : chosen) {
    wire::Layout::Pserver& added = *wanted.Add();
    added.set_id(id);
    added.set_endpoint(endpoint);
  }
  return wanted;
}

absl::Status Resizer::GiveUp(const std::vector<uint32_t>& lost, const wire::Roster& roster) {
  for (const uint32_t id : lost) {
    if (RankOf(roster, id) == 0)
      return Refused("trainer ", id, " leads the job, and must be started again");
    if (RankOf(roster, id)) request_.add_lost(id);
  }
  for (const Pserver& pserver : pservers_) {
    if (!pserver.answer.ok() || pserver.answer->alive().empty()) continue;
    if (!alive_since_) alive_since_ = absl::Now();
    if (absl::Now() - *alive_since_ > 2 * kNoticeableSilence)
      return Refused("trainer ", pserver.answer->alive(0), " is alive, and so not lost");
  }
  return request_.lost().empty() ? absl::OkStatus()
                                 : WaitingFor("the job to give up its lost trainers");
}

absl::StatusOr<wire::Roster> Resizer::Change(const JobSize& size, bool prefer_live) {
  wire::Roster roster;
  std::optional<uint64_t> asked_to_move_in;
  bool is_first = true;
  GW_RETURN_IF_ERROR(Repeat([&](const Pserver& speaker) -> absl::Status {
    roster = speaker.answer->roster();
    if (speaker.answer->finished())
      return size.trainers || size.pservers ? Refused("the job has finished") : absl::OkStatus();
    if (!roster.setback().empty() && asked_to_move_in.value_or(kNoEpoch) < roster.epoch())
      return Refused("the job keeps its pservers; ", Printable(roster.setback()));
    request_.set_epoch(roster.epoch());
    for (const uint32_t id : size.lost) {
      if (is_first && !RankOf(roster, id)) return Refused("the job has no trainer ", id);
    }
    is_first = false;
    GW_RETURN_IF_ERROR(GiveUp(size.lost, roster));

    addressee_ = &speaker;
    const int missing = size.trainers.value_or(roster.trainers_size()) - roster.trainers_size();
    if (missing != 0) request_.set_trainers(roster.trainers_size() + missing);
    if (size.pservers) {
      GW_ASSIGN_OR_RETURN(const Pservers wanted,
                          Wanted(*size.pservers, roster.layout(), prefer_live));
      if (!SamePservers(wanted, roster.layout().pservers())) {
        *request_.mutable_pservers() = wanted;
        asked_to_move_in = roster.epoch();
      }
    }
    if (missing > 0)
      return WaitingFor(Count(missing, "more trainer") + " to be started and to join");
    if (missing < 0 || !request_.pservers().empty()) return WaitingFor("the trainers to pause");
    if (speaker.answer->training()) return absl::OkStatus();
    return WaitingFor(roster.has_handover() ? "the shards to move" : "the trainers to join again");
  }));
  return roster;
}

}  // namespace gradwire
