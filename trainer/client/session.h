#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/plan/limits.h"
#include "common/rpc/frame.h"
#include "trainer/client/exchange.h"

namespace gradwire {

struct SessionOptions {
  std::vector<std::string> endpoints;
  uint32_t trainer = 0;
  uint32_t trainers = 1;
  // Random for each process, and not 0.
  uint64_t instance = 0;
  absl::Duration timeout = kDefaultTimeout;
  std::vector<v1::Setting> settings;
  // For the other trainers to learn.
  std::string address;
};

struct Question {
  uint32_t pserver = 0;
  // With a ticket that is never used twice.
  v1::Question body;
  // It owns its memory.
  Payload payload;
};

struct Answer {
  v1::Answer body;
  Payload payload;
};

// A trainer's side of proto/pserver.proto. Each call takes an event and returns what to do about
// it; the class owns no thread, clock, file or socket. It has at most one stream to each pserver.
class Session {
 public:
  // To be done in the order of the fields.
  struct Effects {
    struct Send {
      uint32_t pserver;
      Frame frame;
    };

    // Open a stream to these pservers.
    std::vector<uint32_t> connects;
    // Drop what these streams have not sent yet.
    std::vector<uint32_t> discards;
    std::vector<Send> sends;
    // End these streams, after what has been sent. No event of theirs is expected.
    std::vector<uint32_t> closes;
    // Each question gets one.
    std::vector<Answer> answers;
  };

  Session(SessionOptions options, StoreContents contents, absl::Time now);

  // Call it at once, and then several times in each heartbeat interval.
  Effects Tick(absl::Time now);
  Effects Received(absl::Time now, uint32_t pserver, const Frame& frame);
  Effects Closed(absl::Time now, uint32_t pserver, const absl::Status& status);

  // As in ParameterStore. A step may begin, or the job finish, when `idle()`.
  Effects Push(absl::Time now, uint32_t tensor, const float* gradient);
  Effects PushRows(absl::Time now, std::vector<Rows> gradients);
  Effects Commit(absl::Time now, v1::Commit commit);
  Effects Ask(absl::Time now, Question question);
  Effects Finish(absl::Time now);
  Effects Abort(absl::Time now, const absl::Status& cause);

  // The job has started, and the tensors hold version `step()`.
  bool idle() const { return !outcome_ && !finishing_ && all_started_ && exchange_.complete(); }
  uint64_t step() const { return exchange_.step(); }
  const v1::Plan& plan() const { return exchange_.plan(); }
  std::vector<const v1::Block*> TakeArrivals() { return exchange_.TakeArrivals(); }
  const v1::StepTotals& totals() const { return exchange_.totals(); }
  // Each trainer's address, once the job has started.
  const std::vector<std::string>& addresses() const { return addresses_; }
  // Set once the session is over and its streams are closed. Later calls do nothing.
  const std::optional<absl::Status>& outcome() const { return outcome_; }

 private:
  struct Link {
    enum State { kWaiting, kJoining, kWelcomed, kStarted, kClosed };

    State state = kWaiting;
    // From the last Welcome, or 0.
    uint64_t boot_id = 0;
    uint64_t incarnation = 0;
    absl::Duration pserver_timeout = absl::InfiniteDuration();
    bool ever_started = false;
    // The initial values have gone out on the present stream.
    bool uploaded = false;
    bool done = false;

    absl::Time last_heard;
    absl::Time last_sent;
    absl::Time retry_at;
    absl::Duration back_off;
    std::string last_error;
    absl::Time opened;
    // The streams that have broken since the link last got anywhere, and when the first did.
    int breaks = 0;
    absl::Time first_break;

    bool connected() const { return state != kWaiting && state != kClosed; }
  };

  // An error means that the pserver broke the protocol.
  absl::Status Handle(uint32_t pserver, const v1::PserverMessage& message, const Payload& payload);
  absl::Status HandleWelcome(uint32_t pserver, const v1::Welcome& welcome);
  absl::Status HandleStarted(uint32_t pserver, uint64_t generation, const v1::Started& started);
  void ConnectWhereDue();
  void UploadInitialValues();
  // Its stream is gone, and another is to be opened.
  void Retry(uint32_t pserver);
  void Retire(uint32_t pserver);
  absl::Status CheckDeadlines() const;
  std::string Name(uint32_t pserver) const;
  void Send(uint32_t pserver, v1::TrainerMessage message, Payload payload = {});
  // Those for a stream that has not started are dropped; it will catch up.
  void SendOnStarted(Exchange::Messages messages);
  void SendFinish(uint32_t pserver);
  void SendQuestion(const Question& question);
  void Fail(const absl::Status& cause);
  Effects Flush() { return std::exchange(effects_, {}); }

  const SessionOptions options_;
  Exchange exchange_;
  absl::Time now_;
  std::vector<Link> links_;
  uint64_t generation_ = 0;
  std::vector<std::string> addresses_;
  // By ticket.
  std::map<uint64_t, Question> unanswered_;
  bool all_started_ = false;
  bool finishing_ = false;
  std::optional<absl::Status> outcome_;
  Effects effects_;
};

}  // namespace gradwire
