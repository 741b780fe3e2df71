#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/plan/limits.h"
#include "common/process/wait_notice.h"
#include "common/trace/tracer.h"
#include "common/transport/access.h"
#include "common/transport/frame.h"
#include "trainer/client/exchange.h"
#include "trainer/client/founder.h"

namespace gradwire {

struct SessionOptions {
  std::vector<std::string> endpoints;
  uint32_t trainer = 0;
  uint32_t trainers = 1;
  // Random for each session, and not 0.
  uint64_t instance = 0;
  absl::Duration timeout = kDefaultTimeout;
  std::vector<v1::Setting> settings;
  // For the other trainers to learn.
  std::string address;
  // As in v1::Join.
  uint32_t replicas = 1;
  bool rejoins = false;
  Route route = Route::kAuto;
  // If set, it has started, and trainer 0's gets the other processes' timelines at the job's end.
  std::shared_ptr<Tracer> tracer;
  Access access;
};

struct Question {
  // The shard.
  uint32_t pserver = 0;
  // With a ticket that is higher than any before, and below 2^63.
  v1::Question body;
  // It owns its memory.
  Payload payload;
};

struct Answer {
  v1::Answer body;
  Payload payload;
};

// A trainer's side of proto/internal/pserver.proto, for one round. Each call takes an event and
// returns what to do about it; the class owns no thread, clock or socket, and reaches files only
// through its origins. It has a link to each copy of each shard, numbered as in v1::Started, and
// one stream for each at most.
class Session {
 public:
  // To be done in the order of the fields.
  struct Effects {
    struct Send {
      uint32_t link;
      Frame frame;
    };

    // Drop what these streams have not sent yet, and end them. No event of theirs is expected.
    std::vector<uint32_t> cuts;
    // Open a stream for these links.
    std::vector<uint32_t> connects;
    // Drop what these streams have not sent yet.
    std::vector<uint32_t> discards;
    std::vector<Send> sends;
    // End these streams, after what has been sent. No event of theirs is expected.
    std::vector<uint32_t> closes;
    // Each question gets one.
    std::vector<Answer> answers;
    // For the log.
    std::vector<std::string> notes;
    // A line for the log that says whom this trainer waits for.
    std::optional<std::string> waiting;
  };

  Session(SessionOptions options, StoreContents contents, absl::Time now);

  // Call it at once, and then several times in each heartbeat interval.
  Effects Tick(absl::Time now);
  // Tells the pservers, for their status, that the trainer is alive and what memory it holds.
  Effects Report(absl::Time now, uint64_t resident_bytes);
  Effects Received(absl::Time now, uint32_t link, const Frame& frame);
  Effects Closed(absl::Time now, uint32_t link, const absl::Status& status);

  // As in ParameterStore. A step may begin, or the job finish, when `idle()`.
  Effects Push(absl::Time now, uint32_t tensor, const float* gradient, size_t ready = SIZE_MAX);
  Effects PushRows(absl::Time now, std::vector<Rows> gradients);
  Effects Commit(absl::Time now, v1::Commit commit);
  Effects Ask(absl::Time now, Question question);
  Effects Finish(absl::Time now);
  Effects Abort(absl::Time now, const absl::Status& cause);

  // The round has started, and the tensors hold version `step()`.
  bool idle() const;
  uint64_t step() const { return exchange_.step(); }
  const v1::Plan& plan() const { return exchange_.plan(); }
  std::vector<const v1::Block*> TakeArrivals() { return exchange_.TakeArrivals(); }
  const v1::StepTotals& totals() const { return exchange_.totals(); }
  // Once it has started.
  const ParameterStore::Round& round() const { return round_; }
  size_t links() const { return links_.size(); }
  uint32_t PserverOf(uint32_t link) const { return links_[link].pserver; }
  // Set once the session is over and its streams are closed. Later calls do nothing.
  const std::optional<absl::Status>& outcome() const { return outcome_; }

 private:
  // It is answered once all its links have answered or been dropped.
  struct Asked {
    Question question;
    std::set<uint32_t> links;
    std::optional<Answer> answer;
  };

  // An error means that the pserver broke the protocol.
  absl::Status Handle(uint32_t index, const v1::PserverMessage& message, const Payload& payload);
  absl::Status HandleWelcome(uint32_t index, const v1::Welcome& welcome);
  absl::Status HandleAnswer(uint32_t index, const v1::Answer& answer, const Payload& payload);
  void HandleDone(uint32_t index);
  bool MayConnect(uint32_t index) const;
  void ConnectWhereDue();
  // Its stream is gone.
  void Broke(uint32_t index, bool silently);
  void Retire(uint32_t index);
  absl::Status CheckDeadlines() const;
  // The pservers that are not there or have fallen silent. Empty if there are none.
  std::string AwaitedPservers() const;
  // All that a stream which has started must carry.
  void CatchUp(uint32_t index);
  void Deliver(uint64_t ticket);

  // These are in session_rounds.cc.
  absl::Status HandleStarted(uint32_t index, uint64_t generation, const v1::Started& started);
  // Does what the links' standings now call for.
  void Review();
  void ReviewStart();
  void ReviewSpares();
  absl::Status Decide();
  void Found(v1::Begin begin, std::vector<Founder::Target> targets, PageSource pages);
  void AdvanceFounder();
  void DropFounder();
  // The copy is no longer in the round.
  void Lose(uint32_t index, const std::string& why);
  void Reattach(uint32_t index, uint64_t attachment);
  // Before the start: attaches anew everywhere.
  void Regroup();
  // Another copy of its shard that is in the round.
  std::optional<uint32_t> SiblingOf(uint32_t index) const;
  bool StepIsComplete() const;

  std::string Name(uint32_t index) const;
  void Send(uint32_t index, v1::TrainerMessage message, Payload payload = {}, uint32_t turn = 0);
  // Those for a stream that has not started are dropped; it will catch up.
  void SendOnStarted(Exchange::Messages messages);
  void SendHeartbeat(uint32_t index);
  void SendFinish(uint32_t index);
  void SendGoodbye(uint32_t index);
  // If the link is ready for it.
  void SendQuestion(uint32_t index, const Question& question);
  void Cut(uint32_t index);
  void Fail(const absl::Status& cause);
  Effects Flush();

  const SessionOptions options_;
  const StoreContents contents_;
  Exchange exchange_;
  absl::Time now_;
  std::vector<Link> links_;
  // By shard: the link for what one copy does alone.
  std::vector<uint32_t> primaries_;
  ParameterStore::Round round_;
  // By ticket.
  std::map<uint64_t, Asked> unanswered_;
  uint64_t founder_ticket_ = Founder::kFirstTicket;
  std::unique_ptr<Founder> founder_;
  uint64_t resident_bytes_ = 0;
  bool decided_ = false;
  bool regrouped_ = false;
  bool all_started_ = false;
  // The last step whose revivals have been taken up.
  uint64_t reviewed_ = 0;
  // A pserver has asked for it.
  bool stopping_ = false;
  bool finishing_ = false;
  std::optional<absl::Time> done_at_;
  std::optional<absl::Status> outcome_;
  WaitNotice wait_notice_;
  Effects effects_;
};

}  // namespace gradwire
