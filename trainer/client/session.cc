#include "trainer/client/session.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/base/report.h"

namespace gradwire {
namespace {

using v1::PserverMessage;
using v1::TrainerMessage;

// Whether a stream that ended this way may simply have broken.
bool WorthRetrying(const absl::Status& status) {
  return status.ok() || absl::IsUnavailable(status) || absl::IsCancelled(status) ||
         absl::IsInternal(status) || absl::IsUnknown(status);
}

// Otherwise it changes a copy, or what the copy keeps for a step that is done again.
bool OneCopySuffices(const v1::Question& question) {
  return !question.has_write_state() && !question.read_rows().training();
}

}  // namespace

Session::Session(SessionOptions options, StoreContents contents, absl::Time now)
    : options_(std::move(options)),
      contents_(std::move(contents)),
      exchange_(contents_.plan, contents_.tensors),
      now_(now) {
  const uint32_t shards = options_.endpoints.size();
  for (uint32_t shard = 0; shard < shards; ++shard) {
    primaries_.push_back(links_.size());
    for (uint32_t copy = 0; copy < options_.replicas; ++copy) {
      links_.push_back({.shard = shard,
                        .copy = copy,
                        .pserver = (shard + copy) % shards,
                        .last_heard = now,
                        .retry_at = now});
    }
  }
}

bool Session::idle() const {
  const auto awaited = [](const Link& link) { return link.standing.awaited != 0; };
  return !outcome_ && !finishing_ && StepIsComplete() && !done_at_ && !founder_ &&
         std::none_of(links_.begin(), links_.end(), awaited);
}

Session::Effects Session::Tick(absl::Time now) {
  now_ = now;
  if (outcome_) return {};
  if (const absl::Status status = CheckDeadlines(); !status.ok()) return Abort(now, status);
  ConnectWhereDue();
  for (size_t i = 0; i < links_.size() && !outcome_; ++i) {
    const Link& link = links_[i];
    const absl::Duration timeout = std::min(options_.timeout, link.pserver_timeout);
    // Half the interval, since a tick may come late.
    const absl::Duration interval = timeout / (2 * kHeartbeatsPerTimeout);
    // The job is over, and a Goodbye only spares a pserver its timeout.
    const absl::Duration patience =
        link.spare || link.unreachable ? std::min(timeout, absl::Seconds(1)) : timeout;
    if (done_at_ && now - *done_at_ > patience) {
      Cut(i);
      Retire(i);
    } else if (link.connected() && now - std::max(link.last_heard, link.opened) > timeout / 2) {
      // A firewall may have dropped the connection and told neither side.
      Cut(i);
      Broke(i, true);
    } else if (link.connected() && link.state != Link::kJoining &&
               now - link.last_sent >= interval) {
      SendHeartbeat(i);
    }
  }
  return Flush();
}

Session::Effects Session::Report(absl::Time now, uint64_t resident_bytes) {
  now_ = now;
  resident_bytes_ = resident_bytes;
  for (size_t i = 0; i < links_.size() && !outcome_; ++i) {
    if (links_[i].connected()) SendHeartbeat(i);
  }
  if (!outcome_) effects_.waiting = wait_notice_.Update(now, AwaitedPservers());
  return Flush();
}

std::string Session::AwaitedPservers() const {
  std::vector<std::string> names;
  for (size_t i = 0; i < links_.size(); ++i) {
    const Link& link = links_[i];
    const bool there = link.state > Link::kJoining && now_ - link.last_heard < kNoticeableSilence;
    if (!MayConnect(i) || there || link.spare || link.state == Link::kClosed) continue;
    if (std::count(names.begin(), names.end(), Name(i)) == 0) names.push_back(Name(i));
  }
  return ListSome(names);
}

absl::Status Session::CheckDeadlines() const {
  std::vector<std::string> overdue;
  for (size_t i = 0; i < links_.size() && overdue.size() < 8 && !done_at_; ++i) {
    if (!MayConnect(i) || links_[i].spare) continue;
    const std::string why = links_[i].Overdue(now_, options_.timeout, Name(i));
    if (!why.empty() && std::count(overdue.begin(), overdue.end(), why) == 0)
      overdue.push_back(why);
  }
  if (overdue.empty()) return absl::OkStatus();
  return TimedOut(absl::StrJoin(overdue, "; "),
                  step() == 0 ? ", before step 1" : absl::StrCat(", at step ", step()));
}

// Pserver 0 settles rival claims to this id before any other hears of them.
bool Session::MayConnect(uint32_t index) const {
  return index == 0 || links_[0].ever_welcomed || options_.replicas > 1;
}

void Session::ConnectWhereDue() {
  for (size_t i = 0; i < links_.size() && MayConnect(i); ++i) {
    Link& link = links_[i];
    if (link.state != Link::kWaiting || now_ < link.retry_at) continue;
    link.state = Link::kJoining;
    link.opened = now_;
    effects_.connects.push_back(i);

    TrainerMessage message;
    v1::Join& join = *message.mutable_join();
    join.set_protocol(v1::PROTOCOL_VERSION_1);
    join.set_trainer(options_.trainer);
    join.set_trainers(options_.trainers);
    join.mutable_endpoints()->Add(options_.endpoints.begin(), options_.endpoints.end());
    join.set_pserver(link.pserver);
    join.set_copy(link.copy);
    join.set_replicas(options_.replicas);
    join.set_instance(options_.instance);
    join.set_attachment(link.attachment);
    join.set_rejoins(options_.rejoins);
    join.set_ends_round(regrouped_);
    join.set_traces(options_.tracer != nullptr);
    join.set_address(options_.address);
    join.set_incarnation(link.standing.incarnation);
    join.set_boot_id(link.standing.boot_id);
    join.set_timeout_ms(absl::ToInt64Milliseconds(options_.timeout));
    *join.mutable_program() = plan().pservers(link.shard);
    join.mutable_settings()->Add(options_.settings.begin(), options_.settings.end());
    Send(i, std::move(message));
  }
}

Session::Effects Session::Received(absl::Time now, uint32_t index, const Frame& frame) {
  now_ = now;
  if (outcome_) return {};
  Link& link = links_[index];
  link.last_heard = now;
  link.last_error.clear();
  const size_t missing = exchange_.missing() + unanswered_.size();
  const uint64_t completed = link.standing.completed;
  PserverMessage message;
  const absl::Status status = message.ParseFromString(frame.header)
                                  ? Handle(index, message, frame.payload)
                                  : Invalid("it is not a PserverMessage");
  if (!status.ok()) Fail(Annotate(status, Name(index) + " sent a malformed message"));
  const bool progress = exchange_.missing() + unanswered_.size() < missing;
  if (progress || link.standing.completed > completed ||
      now - link.opened > options_.timeout / kHeartbeatsPerTimeout)
    link.breaks = 0;
  return Flush();
}

absl::Status Session::Handle(uint32_t index, const PserverMessage& message,
                             const Payload& payload) {
  Link& link = links_[index];
  if (message.has_welcome()) return HandleWelcome(index, message.welcome());
  if (link.state == Link::kJoining) return Invalid("a stream must begin with Welcome");
  if (message.has_done() && options_.tracer) options_.tracer->Import(payload);
  if (message.has_done()) HandleDone(index);
  if (done_at_) return absl::OkStatus();
  if (message.has_started()) return HandleStarted(index, message.generation(), message.started());
  if (message.has_answer()) return HandleAnswer(index, message.answer(), payload);
  if (message.has_heartbeat()) {
    link.pserver_timeout =
        absl::Milliseconds(static_cast<double>(message.heartbeat().timeout_ms()));
    if (const std::string& line = message.heartbeat().waiting(); !line.empty())
      effects_.waiting = Printable(line);
    return absl::OkStatus();
  }
  if (message.has_roll()) {
    if (message.roll().turn() >= link.standing.roll.turn()) link.standing.roll = message.roll();
    return absl::OkStatus();
  }
  // It overtook Started, which will make this trainer ask again.
  if (link.state != Link::kStarted || !all_started_) return absl::OkStatus();
  if (message.generation() != round_.generation) return Invalid("it is of another generation");

  if (message.has_values()) {
    GW_RETURN_IF_ERROR(
        exchange_.ReceiveValues(link.shard, message.step(), message.values(), payload));
    if (!message.values().has_totals()) return absl::OkStatus();
    link.standing.completed = std::max(link.standing.completed, message.step());
    stopping_ |= message.values().totals().leaving();
    return absl::OkStatus();
  }
  if (!message.has_block_norms()) return Invalid("it has no body that this version knows");
  GW_ASSIGN_OR_RETURN(auto relays,
                      exchange_.ReceiveNorms(link.shard, message.step(), message.block_norms()));
  SendOnStarted(std::move(relays));
  return absl::OkStatus();
}

absl::Status Session::HandleWelcome(uint32_t index, const v1::Welcome& welcome) {
  Link& link = links_[index];
  if (link.state != Link::kJoining) return absl::OkStatus();
  if (welcome.protocol() != v1::PROTOCOL_VERSION_1 || welcome.boot_id() == 0) {
    return Invalid("its Welcome is not of protocol version ", v1::PROTOCOL_VERSION_1);
  }
  if (!std::exchange(link.ever_welcomed, true) && index == 0) {
    for (Link& other : links_) other.last_heard = now_;
  }
  link.state = Link::kWelcomed;
  link.unreachable = false;
  link.standing.boot_id = welcome.boot_id();
  link.standing.incarnation = welcome.incarnation();
  link.pserver_timeout = absl::Milliseconds(static_cast<double>(welcome.timeout_ms()));
  ConnectWhereDue();
  if (done_at_) SendGoodbye(index);
  for (const auto& [ticket, asked] : unanswered_) {
    if (asked.links.contains(index)) SendQuestion(index, asked.question);
  }
  return absl::OkStatus();
}

absl::Status Session::HandleAnswer(uint32_t index, const v1::Answer& answer,
                                   const Payload& payload) {
  const auto asked = unanswered_.find(answer.ticket());
  if (asked == unanswered_.end()) return absl::OkStatus();
  if (asked->second.question.pserver != links_[index].shard)
    return Invalid("it answers another's question");
  if (asked->second.links.erase(index) == 0) return absl::OkStatus();
  stopping_ |= answer.has_stop_after();
  asked->second.answer = {answer, payload};
  if (asked->second.links.empty()) Deliver(answer.ticket());
  return absl::OkStatus();
}

void Session::Deliver(uint64_t ticket) {
  Answer answer = unanswered_.extract(ticket).mapped().answer.value_or(Answer());
  if (ticket < Founder::kFirstTicket) {
    effects_.answers.push_back(std::move(answer));
  } else {
    founder_->Answered(answer.body, answer.payload);
  }
}

// Only if every trainer has finished does any pserver say so.
void Session::HandleDone(uint32_t index) {
  links_[index].standing.done = true;
  if (std::exchange(done_at_, done_at_.value_or(now_))) return;
  DropFounder();
  for (size_t i = 0; i < links_.size(); ++i) {
    if (links_[i].connected() && links_[i].state != Link::kJoining) SendGoodbye(i);
  }
}

void Session::CatchUp(uint32_t index) {
  const Link& link = links_[index];
  if (!exchange_.complete() || link.standing.completed < step()) {
    for (Exchange::Message& message : exchange_.CatchUp(link.shard, options_.replicas > 1)) {
      Send(index, std::move(message.header), std::move(message.payload));
    }
  }
  for (const auto& [ticket, asked] : unanswered_) {
    if (asked.links.contains(index)) SendQuestion(index, asked.question);
  }
  if (finishing_) SendFinish(index);
}

Session::Effects Session::Closed(absl::Time now, uint32_t index, const absl::Status& status) {
  now_ = now;
  if (outcome_) return {};
  Link& link = links_[index];
  const bool gone = absl::IsDeadlineExceeded(status);
  link.last_error = status.ok() ? "the stream ended" : std::string(status.message());
  if (done_at_ && (link.standing.done || !(absl::IsUnavailable(status) || IsRoundOver(status)))) {
    Retire(index);
  } else if (WorthRetrying(status) || (link.spare && (gone || absl::IsAborted(status)))) {
    Broke(index, false);
  } else if (IsRoundOver(status) || (gone && SiblingOf(index))) {
    link.state = Link::kWaiting;
    Lose(index, link.last_error);
  } else {
    link.state = Link::kClosed;
    Fail(absl::IsAborted(status) || gone ? Echo(status.message())
                                         : Annotate(status, Name(index) + " refused this trainer"));
  }
  return Flush();
}

void Session::Broke(uint32_t index, bool silently) {
  Link& link = links_[index];
  if (silently && link.state != Link::kJoining) link.last_error.clear();
  link.Retry(now_, options_.timeout);
  link.unreachable |= silently;
  const bool founding = founder_ && founder_->Involves(index) && !all_started_;
  if (link.spare && all_started_) {
    Reattach(index, link.attachment + 1);
  } else if ((link.unreachable || link.flapping(now_, options_.timeout / 2)) && !link.spare &&
             (SiblingOf(index) || (founding && options_.replicas > 1))) {
    Lose(index, silently ? "it has fallen silent" : link.last_error);
  }
}

void Session::Retire(uint32_t index) {
  links_[index].state = Link::kClosed;
  if (std::all_of(links_.begin(), links_.end(), [](auto& l) { return l.state == Link::kClosed; })) {
    outcome_ =
        finishing_ ? absl::OkStatus() : absl::OutOfRangeError("the job has finished already");
  }
}

Session::Effects Session::Push(absl::Time now, uint32_t tensor, const float* gradient,
                               size_t ready) {
  now_ = now;
  if (!outcome_) SendOnStarted(exchange_.Push(tensor, gradient, ready));
  return Flush();
}

Session::Effects Session::PushRows(absl::Time now, std::vector<Rows> gradients) {
  now_ = now;
  if (!outcome_) SendOnStarted(exchange_.PushRows(std::move(gradients)));
  return Flush();
}

Session::Effects Session::Ask(absl::Time now, Question question) {
  now_ = now;
  if (outcome_) return {};
  if (stopping_ && question.body.has_claim()) question.body.mutable_claim()->set_stop(true);
  Asked& asked = unanswered_[question.body.ticket()];
  asked.question = std::move(question);
  const uint32_t shard = asked.question.pserver;
  for (uint32_t i = shard * options_.replicas; i < (shard + 1) * options_.replicas; ++i) {
    if (links_[i].spare || (OneCopySuffices(asked.question.body) && i != primaries_[shard]))
      continue;
    asked.links.insert(i);
    SendQuestion(i, asked.question);
  }
  return Flush();
}

Session::Effects Session::Commit(absl::Time now, v1::Commit commit) {
  now_ = now;
  if (outcome_) return {};
  commit.set_stop(commit.stop() || stopping_);
  for (size_t i = 0; options_.trainer == 0 && i < links_.size(); ++i) {
    if (!links_[i].spare || links_[i].standing.roll.members() == 0) continue;
    v1::Revival& revival = *commit.add_revivals();
    revival.set_spare(i);
    revival.set_members(links_[i].standing.roll.members());
  }
  SendOnStarted(exchange_.Commit(std::move(commit)));
  return Flush();
}

Session::Effects Session::Finish(absl::Time now) {
  now_ = now;
  if (outcome_) return {};
  // A trainer that was restarted at the very end may hear of it from one copy before the others.
  GW_CHECK(idle() || done_at_);
  finishing_ = true;
  for (size_t i = 0; i < links_.size() && !done_at_; ++i) {
    if (links_[i].state == Link::kStarted) SendFinish(i);
  }
  return Flush();
}

Session::Effects Session::Abort(absl::Time now, const absl::Status& cause) {
  now_ = now;
  if (!outcome_) Fail(cause);
  return Flush();
}

void Session::Fail(const absl::Status& cause) {
  outcome_ = cause;
  DropFounder();
  TrainerMessage message;
  message.mutable_abort()->set_reason(Printable(cause.message()));
  message.mutable_abort()->set_started(all_started_);
  for (size_t i = 0; i < links_.size(); ++i) {
    if (!links_[i].connected()) continue;
    // A trainer that has been replaced must not take the job with it.
    if (IsRoundOver(cause) || absl::IsPermissionDenied(cause)) {
      Cut(i);
      continue;
    }
    // A Join that is still queued has to go first.
    if (links_[i].state != Link::kJoining) effects_.discards.push_back(i);
    Send(i, message);
    effects_.closes.push_back(i);
  }
}

void Session::Cut(uint32_t index) {
  if (!links_[index].connected()) return;
  std::erase_if(effects_.sends, [index](const Effects::Send& send) { return send.link == index; });
  if (std::erase(effects_.connects, index) == 0) effects_.cuts.push_back(index);
}

Session::Effects Session::Flush() {
  if (!outcome_ && !done_at_) Review();
  return std::exchange(effects_, {});
}

std::string Session::Name(uint32_t index) const {
  const uint32_t pserver = links_[index].pserver;
  return absl::StrCat("pserver ", pserver, " (", options_.endpoints[pserver], ")");
}

void Session::Send(uint32_t index, TrainerMessage message, Payload payload, uint32_t turn) {
  message.set_generation(round_.generation);
  links_[index].last_sent = now_;
  effects_.sends.push_back({index, {message.SerializeAsString(), std::move(payload), turn}});
}

void Session::SendOnStarted(Exchange::Messages messages) {
  for (Exchange::Message& message : messages) {
    // The step may end while the stream of a copy that has been dropped is still reading this.
    if (options_.replicas > 1) message.payload = message.payload.Copy();
    for (uint32_t copy = 0; copy < options_.replicas; ++copy) {
      const uint32_t index = message.pserver * options_.replicas + copy;
      if (links_[index].state == Link::kStarted)
        Send(index, message.header, message.payload, message.turn);
    }
  }
}

void Session::SendQuestion(uint32_t index, const Question& question) {
  const v1::Question& body = question.body;
  const bool founds = body.has_begin() || body.has_load_state() || body.has_launch();
  if (links_[index].state != Link::kStarted && !(founds && links_[index].state == Link::kWelcomed))
    return;
  TrainerMessage message;
  *message.mutable_question() = body;
  Send(index, std::move(message), question.payload);
}

void Session::SendHeartbeat(uint32_t index) {
  TrainerMessage message;
  message.mutable_heartbeat()->set_resident_bytes(resident_bytes_);
  Send(index, message);
}

void Session::SendFinish(uint32_t index) {
  TrainerMessage message;
  message.set_step(step());
  message.mutable_finish();
  const bool reports = options_.tracer && options_.trainer != 0 && links_[index].shard == 0;
  Send(index, message, reports ? options_.tracer->Export() : Payload());
}

void Session::SendGoodbye(uint32_t index) {
  TrainerMessage message;
  message.mutable_goodbye();
  Send(index, message);
}

}  // namespace gradwire
