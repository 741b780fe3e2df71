// What a pserver's logic asks of whoever gives it threads and sockets.

#pragma once

#include <functional>
#include <optional>

#include "common/base/outcome.h"
#include "common/transport/frame.h"
#include "proto/internal/pserver.pb.h"

namespace gradwire::pserver {

// Arithmetic or disk work, which another thread may do while the logic goes on.
struct Task {
  // Each kind has threads of its own, so that none waits for another.
  enum Kind { kArithmetic, kCheckpointFile, kRowFile };
  // The slot of a task that is the Host's own.
  static constexpr uint32_t kHostSlot = UINT32_MAX;

  // Its name in a trace.
  const char* name = "";
  Kind kind = kArithmetic;
  // The work, which holds all that it touches. Tasks may run on any thread and in any order.
  std::function<absl::Status()> run;
  // The Server calls this with the result, when the task is handed back to it.
  std::function<void(const absl::Status&)> done;
  absl::Status result;
  // The Server fills these in: its slot, and which of its Replicas over time the task is for.
  uint32_t slot = 0;
  uint64_t replica_number = 0;
};

// Names a stream that this pserver has opened to another.
struct FetchKey {
  auto operator<=>(const FetchKey&) const = default;

  uint32_t source = 0;
  uint32_t slot = 0;
};

// A request for pages to another pserver. Each slot has one stream for each of its sources.
struct Fetch {
  // If set, the source's old stream is dropped, and a new one is opened to this address.
  std::optional<std::string> connect_to;
  Frame frame;
  FetchKey key;
};

// The result of one event, to be done in the order of the fields.
struct Effects {
  struct Send {
    StreamId stream;
    Frame frame;
  };
  // Ends a stream, with the FarewellOf its status as the last frame.
  struct Close {
    StreamId stream;
    absl::Status status;
  };

  // The pserver's roster, if that has changed.
  std::optional<wire::Roster> roster;
  // The most that a stream's peer may leave unread, from now on. It never shrinks, and 0 is no
  // news.
  size_t queue_limit = 0;
  // If set, the trainers' pushes are to be read at one pace from now on, since they step together.
  // No stream may wait for longer than this.
  std::optional<absl::Duration> longest_pause;
  std::vector<Send> sends;
  std::vector<Close> closes;
  std::vector<Fetch> fetches;
  std::vector<Task> tasks;
  // Lines for the log.
  std::vector<std::string> notes;
  // If set, the pserver's work is over, with this status.
  std::optional<absl::Status> exit;
};

inline absl::Status JobHasFinished() {
  return StatusWith(Outcome::kJobAlreadyFinished, "the job has finished already");
}

// gRPC carries only a status's code and message, so an outcome needs a message of its own.
inline std::optional<Frame> FarewellOf(const absl::Status& status) {
  if (OutcomeOf(status) == Outcome::kNone) return std::nullopt;
  wire::PserverMessage message;
  message.mutable_farewell()->set_outcome(static_cast<uint32_t>(OutcomeOf(status)));
  message.mutable_farewell()->set_message(std::string(status.message()));
  return Frame{message.SerializeAsString()};
}

// What the parts of a Server leave for it to send or to do. They know trainers by rank, and nothing
// of streams.
struct Outbox {
  struct Message {
    // The trainer that gets it. With none, every trainer of the view does.
    std::optional<uint32_t> to;
    wire::PserverMessage header;
    Payload payload;
    // Its Frame::turn.
    uint32_t turn = 0;
  };

  void Respond(uint32_t trainer, uint64_t id, wire::Response response = {}, Payload payload = {}) {
    response.set_id(id);
    messages.push_back({trainer, {}, std::move(payload)});
    *messages.back().header.mutable_response() = std::move(response);
  }

  std::vector<Message> messages;
  std::vector<Fetch> fetches;
  std::vector<Task> tasks;
  // If not OK, the job cannot go on.
  absl::Status failure;
};

}  // namespace gradwire::pserver
