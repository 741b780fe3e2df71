#include "trainer/client/session.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/base/fingerprint.h"
#include "common/base/report.h"

namespace gradwire {
namespace {

using v1::PserverMessage;
using v1::TrainerMessage;

constexpr int kBreaksOfAFlappingLink = 3;

// Whether a stream that ended this way may simply have broken.
bool WorthRetrying(const absl::Status& status) {
  return status.ok() || absl::IsUnavailable(status) || absl::IsCancelled(status) ||
         absl::IsInternal(status) || absl::IsUnknown(status);
}

}  // namespace

Session::Session(SessionOptions options, StoreContents contents, absl::Time now)
    : options_(std::move(options)),
      exchange_(std::move(contents), options_.trainer == 0),
      now_(now),
      links_(options_.endpoints.size(), Link{.last_heard = now, .retry_at = now}) {}

Session::Effects Session::Tick(absl::Time now) {
  now_ = now;
  if (outcome_) return {};
  if (const absl::Status status = CheckDeadlines(); !status.ok()) return Abort(now, status);
  ConnectWhereDue();
  for (size_t i = 0; i < links_.size(); ++i) {
    const Link& link = links_[i];
    const absl::Duration timeout = std::min(options_.timeout, link.pserver_timeout);
    // Half the interval, since a tick may come late.
    const absl::Duration interval = timeout / (2 * kHeartbeatsPerTimeout);
    if (link.done && link.connected() && now - link.last_heard > options_.timeout) {
      effects_.closes.push_back(i);
      Retire(i);
    } else if (!link.done && link.connected() &&
               now - std::max(link.last_heard, link.opened) > timeout / 2) {
      // A firewall may have dropped the connection and told neither side.
      effects_.discards.push_back(i);
      effects_.closes.push_back(i);
      Retry(i);
    } else if (link.connected() && link.state != Link::kJoining &&
               now - link.last_sent >= interval) {
      TrainerMessage message;
      message.mutable_heartbeat();
      Send(i, message);
    }
  }
  return Flush();
}

absl::Status Session::CheckDeadlines() const {
  const std::string time = absl::FormatDuration(options_.timeout);
  std::vector<std::string> overdue;
  for (size_t i = 0; i < links_.size() && overdue.size() < 8; ++i) {
    const Link& link = links_[i];
    const bool tried = i == 0 || links_[0].boot_id != 0;
    const bool flapping = link.breaks >= kBreaksOfAFlappingLink &&
                          now_ - link.first_break > options_.timeout && !link.connected();
    if (!tried || link.done || (!flapping && now_ - link.last_heard <= options_.timeout)) continue;
    if (flapping) {
      overdue.push_back(absl::StrCat("the stream to ", Name(i), " broke ", link.breaks,
                                     " times with no progress"));
    } else if (link.boot_id == 0) {
      overdue.push_back(absl::StrCat(Name(i), " did not answer within ", time));
    } else if (link.last_error.empty()) {
      overdue.push_back(absl::StrCat(Name(i), " has been silent for ", time));
    } else {
      overdue.push_back(absl::StrCat(Name(i), " disconnected and did not return within ", time));
    }
    if (!link.last_error.empty()) absl::StrAppend(&overdue.back(), " (", link.last_error, ")");
  }
  if (overdue.empty()) return absl::OkStatus();
  return TimedOut(absl::StrJoin(overdue, "; "),
                  step() == 0 ? ", before step 1" : absl::StrCat(", at step ", step()));
}

void Session::ConnectWhereDue() {
  // Pserver 0 settles rival claims to this id before any other hears of them.
  const size_t reachable = links_[0].boot_id != 0 ? links_.size() : 1;
  for (size_t i = 0; i < reachable; ++i) {
    Link& link = links_[i];
    if (link.state != Link::kWaiting || now_ < link.retry_at) continue;
    link.state = Link::kJoining;
    link.uploaded = false;
    link.opened = now_;
    effects_.connects.push_back(i);

    TrainerMessage message;
    v1::Join& join = *message.mutable_join();
    join.set_protocol(v1::PROTOCOL_VERSION_1);
    join.set_trainer(options_.trainer);
    join.set_trainers(options_.trainers);
    join.mutable_endpoints()->Add(options_.endpoints.begin(), options_.endpoints.end());
    join.set_pserver(i);
    join.set_instance(options_.instance);
    join.set_address(options_.address);
    join.set_incarnation(link.incarnation);
    join.set_boot_id(link.boot_id);
    join.set_timeout_ms(absl::ToInt64Milliseconds(options_.timeout));
    *join.mutable_program() = exchange_.plan().pservers(i);
    join.mutable_settings()->Add(options_.settings.begin(), options_.settings.end());
    Send(i, std::move(message));
  }
}

Session::Effects Session::Received(absl::Time now, uint32_t pserver, const Frame& frame) {
  now_ = now;
  if (outcome_) return {};
  Link& link = links_[pserver];
  link.last_heard = now;
  link.last_error.clear();
  const size_t missing = exchange_.missing() + unanswered_.size();
  PserverMessage message;
  const absl::Status status = message.ParseFromString(frame.header)
                                  ? Handle(pserver, message, frame.payload)
                                  : Invalid("it is not a PserverMessage");
  if (!status.ok()) Fail(Annotate(status, Name(pserver) + " sent a malformed message"));
  if (exchange_.missing() + unanswered_.size() < missing || now - link.opened > options_.timeout)
    link.breaks = 0;
  return Flush();
}

absl::Status Session::Handle(uint32_t pserver, const PserverMessage& message,
                             const Payload& payload) {
  Link& link = links_[pserver];
  if (message.has_welcome()) return HandleWelcome(pserver, message.welcome());
  if (link.state == Link::kJoining) return Invalid("a stream must begin with Welcome");
  if (message.has_started()) return HandleStarted(pserver, message.generation(), message.started());
  if (message.has_heartbeat()) {
    link.pserver_timeout =
        absl::Milliseconds(static_cast<double>(message.heartbeat().timeout_ms()));
    return absl::OkStatus();
  }
  // It overtook Started, which will make this trainer ask again.
  if (link.state != Link::kStarted) return absl::OkStatus();
  if (message.generation() != generation_) return Invalid("it is of another generation");

  if (message.has_values()) {
    return exchange_.ReceiveValues(pserver, message.step(), message.values(), payload);
  }
  if (message.has_block_norms()) {
    GW_ASSIGN_OR_RETURN(auto relays,
                        exchange_.ReceiveNorms(pserver, message.step(), message.block_norms()));
    SendOnStarted(std::move(relays));
    return absl::OkStatus();
  }
  if (message.has_answer()) {
    const auto asked = unanswered_.find(message.answer().ticket());
    if (asked == unanswered_.end()) return absl::OkStatus();
    if (asked->second.pserver != pserver) return Invalid("it answers another's question");
    unanswered_.erase(asked);
    effects_.answers.push_back({message.answer(), payload});
    return absl::OkStatus();
  }
  if (!message.has_done()) return Invalid("it has no body that this version knows");
  if (!finishing_) return Invalid("Done came before Finish");
  link.done = true;
  TrainerMessage goodbye;
  goodbye.mutable_goodbye();
  Send(pserver, goodbye);
  return absl::OkStatus();
}

absl::Status Session::HandleWelcome(uint32_t pserver, const v1::Welcome& welcome) {
  Link& link = links_[pserver];
  if (link.state != Link::kJoining) return absl::OkStatus();
  if (welcome.protocol() != v1::PROTOCOL_VERSION_1 || welcome.boot_id() == 0) {
    return Invalid("its Welcome is not of protocol version ", v1::PROTOCOL_VERSION_1);
  }
  if (pserver == 0 && link.boot_id == 0) {
    for (Link& other : links_) other.last_heard = now_;
  }
  link.state = Link::kWelcomed;
  link.boot_id = welcome.boot_id();
  link.incarnation = welcome.incarnation();
  link.pserver_timeout = absl::Milliseconds(static_cast<double>(welcome.timeout_ms()));
  ConnectWhereDue();
  if (options_.trainer == 0) UploadInitialValues();
  return absl::OkStatus();
}

void Session::UploadInitialValues() {
  std::vector<uint64_t> boot_ids;
  for (const Link& link : links_) {
    if (link.boot_id == 0) return;
    boot_ids.push_back(link.boot_id);
  }
  generation_ = Fingerprint(AsBytes(absl::MakeSpan(boot_ids))) | 1;
  for (size_t i = 0; i < links_.size(); ++i) {
    Link& link = links_[i];
    if (link.state != Link::kWelcomed || link.ever_started || std::exchange(link.uploaded, true)) {
      continue;
    }
    for (Exchange::Message& message : exchange_.InitialValues(i)) {
      Send(i, std::move(message.header), std::move(message.payload));
    }
  }
}

absl::Status Session::HandleStarted(uint32_t pserver, uint64_t generation,
                                    const v1::Started& started) {
  Link& link = links_[pserver];
  if (generation_ == 0) generation_ = generation;
  if (generation != generation_) return Invalid("it is of another generation");
  if (std::exchange(link.state, Link::kStarted) == Link::kStarted) return absl::OkStatus();
  if (pserver == 0) addresses_.assign(started.addresses().begin(), started.addresses().end());
  if (!std::exchange(link.ever_started, true)) link.breaks = 0;
  all_started_ = std::all_of(links_.begin(), links_.end(), [](auto& l) { return l.ever_started; });
  SendOnStarted(exchange_.CatchUp(pserver));
  for (const auto& [ticket, question] : unanswered_) {
    if (question.pserver == pserver) SendQuestion(question);
  }
  if (finishing_) SendFinish(pserver);
  return absl::OkStatus();
}

Session::Effects Session::Closed(absl::Time now, uint32_t pserver, const absl::Status& status) {
  now_ = now;
  if (outcome_) return {};
  Link& link = links_[pserver];
  if (link.done) {
    Retire(pserver);
  } else if (WorthRetrying(status)) {
    link.last_error = status.ok() ? "the stream ended" : std::string(status.message());
    Retry(pserver);
  } else {
    link.state = Link::kClosed;
    Fail(absl::IsAborted(status) ? Echo(status.message())
                                 : Annotate(status, Name(pserver) + " refused this trainer"));
  }
  return Flush();
}

void Session::Retry(uint32_t pserver) {
  Link& link = links_[pserver];
  if (link.state != Link::kJoining && link.breaks++ == 0) {
    link.first_break = now_;
    link.back_off = absl::ZeroDuration();
  }
  link.state = Link::kWaiting;
  link.retry_at = now_ + link.back_off;
  link.back_off = std::min({2 * link.back_off + absl::Milliseconds(5), absl::Milliseconds(250),
                            options_.timeout / (2 * kHeartbeatsPerTimeout)});
}

void Session::Retire(uint32_t pserver) {
  links_[pserver].state = Link::kClosed;
  if (std::all_of(links_.begin(), links_.end(), [](auto& l) { return l.state == Link::kClosed; })) {
    outcome_ = absl::OkStatus();
  }
}

Session::Effects Session::Push(absl::Time now, uint32_t tensor, const float* gradient) {
  now_ = now;
  if (!outcome_) SendOnStarted(exchange_.Push(tensor, gradient));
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
  if (links_[question.pserver].state == Link::kStarted) SendQuestion(question);
  const uint64_t ticket = question.body.ticket();
  unanswered_.emplace(ticket, std::move(question));
  return Flush();
}

Session::Effects Session::Commit(absl::Time now, v1::Commit commit) {
  now_ = now;
  if (!outcome_) SendOnStarted(exchange_.Commit(std::move(commit)));
  return Flush();
}

Session::Effects Session::Finish(absl::Time now) {
  now_ = now;
  if (outcome_) return {};
  GW_CHECK(idle());
  finishing_ = true;
  for (size_t i = 0; i < links_.size(); ++i) {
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
  TrainerMessage message;
  message.mutable_abort()->set_reason(Printable(cause.message()));
  message.mutable_abort()->set_started(all_started_);
  for (size_t i = 0; i < links_.size(); ++i) {
    if (!links_[i].connected()) continue;
    // A Join that is still queued has to go first.
    if (links_[i].state != Link::kJoining) effects_.discards.push_back(i);
    Send(i, message);
    effects_.closes.push_back(i);
  }
}

std::string Session::Name(uint32_t pserver) const {
  return absl::StrCat("pserver ", pserver, " (", options_.endpoints[pserver], ")");
}

void Session::Send(uint32_t pserver, TrainerMessage message, Payload payload) {
  message.set_generation(generation_);
  links_[pserver].last_sent = now_;
  effects_.sends.push_back({pserver, {message.SerializeAsString(), std::move(payload)}});
}

void Session::SendOnStarted(Exchange::Messages messages) {
  for (Exchange::Message& message : messages) {
    if (links_[message.pserver].state != Link::kStarted) continue;
    Send(message.pserver, std::move(message.header), std::move(message.payload));
  }
}

void Session::SendQuestion(const Question& question) {
  TrainerMessage message;
  *message.mutable_question() = question.body;
  Send(question.pserver, std::move(message), question.payload);
}

void Session::SendFinish(uint32_t pserver) {
  TrainerMessage message;
  message.set_step(step());
  message.mutable_finish();
  Send(pserver, message);
}

}  // namespace gradwire
