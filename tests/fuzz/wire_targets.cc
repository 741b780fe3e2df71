#include "tests/fuzz/wire_targets.h"

#include <deque>
#include <numeric>

#include "collective/engine.h"
#include "common/job/roster.h"
#include "common/plan/transpiler.h"
#include "pserver/core/host.h"
#include "trainer/client/error_feedback.h"
#include "trainer/client/session.h"

namespace gradwire {
namespace {

// The first byte is one of these, times kVariants, plus the variant of the job.
enum Receiver { kPserver, kTrainer, kFirstRank, kSecondRank, kReceivers };
constexpr int kVariants = 8;
constexpr absl::Time kNow;

// One end of a stream, with no socket.
class Side {
 public:
  virtual ~Side() = default;
  virtual void Receive(const Frame& frame) = 0;

  // Encodes at once, since a payload may be borrowed.
  void Send(const Frame& frame) { sent.push_back(EncodeFrame(frame).Copy()); }

  std::deque<Payload> sent;
  absl::Status outcome = absl::UnknownError("it has not ended");
};

class Pserver : public Side {
 public:
  Pserver() { Apply(host_.Accepted(kNow, stream_, "peer")); }

  void Receive(const Frame& frame) override {
    if (!ended_) Apply(host_.Received(kNow, stream_, frame));
    if (!ended_ && std::exchange(closed_, false)) Apply(host_.Accepted(kNow, ++stream_, "peer"));
    if (!ended_) host_.Status(kNow);
  }

 private:
  void Apply(pserver::Effects effects) {
    for (const auto& send : effects.sends) Send(send.frame);
    closed_ |= !effects.closes.empty();
    ended_ = effects.exit.has_value();
    outcome = effects.exit.value_or(outcome);
    for (pserver::Task& task : effects.tasks) {
      task.result = task.run();
      if (!ended_) Apply(host_.TaskDone(kNow, task));
    }
  }

  pserver::Host host_{{.endpoints = {"a:1"}, .boot_id = 7, .memory_bytes = 64 << 20}, kNow};
  StreamId stream_ = 1;
  bool closed_ = false, ended_ = false;
};

// It takes two steps, with blocks and a table.
class Trainer : public Side {
 public:
  explicit Trainer(int variant)
      : variant_(variant),
        session_({.endpoints = {"a:1"}, .roster = FirstRoster({"a:1"}, 1, 1), .instance = 5},
                 {.plan = plan_,
                  .tensors = {weights_},
                  .checkpoints = std::make_shared<CheckpointSource>(CheckpointSource::Options()),
                  .feedback = std::make_shared<ErrorFeedback>(plan_)},
                 kNow) {
    Handle([](Session& session) { session.Tick(); });
  }

  void Receive(const Frame& frame) override {
    Handle([&](Session& session) { session.Received(0, frame); });
    if (!session_.idle()) return;
    const uint64_t step = session_.exchange().step();
    Handle([&](Session& session) { step >= 2 ? session.Finish() : TakeStep(step); });
  }

 private:
  static constexpr float kGradient[4] = {1, 2, 3, 4};
  static constexpr uint64_t kIds[1] = {9};
  static constexpr int kGeoVariant = 6;

  static v1::Plan PlanOf(int variant) {
    v1::Program program;
    program.add_parameters()->set_name("w");
    program.mutable_parameters(0)->add_shape(4);
    program.add_tables()->set_name("t");
    program.mutable_tables(0)->set_width(2);
    constexpr v1::Compression kCompressions[kVariants] = {{},
                                                          {},
                                                          {},
                                                          {},
                                                          v1::COMPRESSION_INT8,
                                                          v1::COMPRESSION_FP16,
                                                          v1::COMPRESSION_TOPK,
                                                          v1::COMPRESSION_BF16};
    return *Transpile(program, {.block_bytes = 8,
                                .relaxed = (variant & 1) != 0,
                                .geo = variant == kGeoVariant,
                                .compression = {kCompressions[variant], 0.5}});
  }

  void TakeStep(uint64_t before) {
    Request request;
    request.body.mutable_read_state()->mutable_rows()->set_count(2);
    if (variant_ == 0) request.body.mutable_read_state()->mutable_tensor()->set_size(2);
    if (variant_ == 1) request.body.mutable_claim()->set_number(before + 1);
    session_.Send(request);
    wire::Commit commit;
    commit.set_weight(1);
    commit.set_rows(true);
    commit.mutable_hyperparameters()->add_groups()->mutable_sgd()->set_lr(0.5f);
    commit.mutable_hyperparameters()->set_clip_norm(variant_ & 2);
    if (variant_ == kGeoVariant) {
      commit.mutable_exchange()->add_blocks(before);
      commit.mutable_exchange()->set_steps(before + 1);
      commit.mutable_exchange()->add_reports()->set_step(before + 1);
    }
    session_.Commit({commit});
    session_.Push(0, 0, kGradient, SIZE_MAX);
    session_.PushRows(0, {{0, kIds, {kGradient, 2}}});
  }

  void Handle(absl::FunctionRef<void(Session&)> event) {
    const Session::Effects effects = session_.Handle(kNow, event);
    for (const auto& send : effects.sends) Send(send.frame);
    outcome = session_.result().value_or(outcome);
    // The pserver ends the stream after Goodbye.
    wire::TrainerMessage last;
    if (!effects.sends.empty() && last.ParseFromString(effects.sends.back().frame.header) &&
        last.has_goodbye())
      outcome = absl::OkStatus();
  }

  const int variant_;
  const v1::Plan plan_ = PlanOf(variant_);
  float weights_[4] = {};
  Session session_;
};

// One side of a call of the variant's kind, in a group of two or of five. The first rank hears each
// message from all the others, and only what it sends to the second counts.
class Rank : public Side {
 public:
  Rank(int rank, int variant)
      : rank_(rank), engine_(rank, std::vector(variant % 3 == 0 ? 2 : 5, absl::Seconds(9)), kNow) {
    operation_->members.resize(variant % 3 == 0 ? 2 : 5);
    std::iota(operation_->members.begin(), operation_->members.end(), 0);
    operation_->announce.set_kind(collective::Announce::Kind(1 + variant));
    operation_->input = collective::Array{collective::DType::kInt32, {10}, values_};
    operation_->waiters = 1;
    engine_.Submit(operation_);
    Flush();
  }

  void Receive(const Frame& frame) override {
    for (const int peer : operation_->members) {
      if ((peer == 0) != (rank_ == 0)) engine_.Received(kNow, peer, frame);
    }
    Flush();
  }

 private:
  void Flush() {
    for (const auto& [rank, frame] : engine_.TakeEffects().sends) {
      if (rank == 1 - rank_) Send(frame);
    }
    engine_.Settle();
    if (const auto* result = operation_->result()) outcome = result->status();
  }

  const int rank_;
  int32_t values_[10] = {1, 2, 3, 4};
  const std::shared_ptr<collective::Operation> operation_ =
      std::make_shared<collective::Operation>();
  collective::Engine engine_;
};

std::unique_ptr<Side> NewSide(int receiver, int variant) {
  if (receiver == kPserver) return std::make_unique<Pserver>();
  if (receiver == kTrainer) return std::make_unique<Trainer>(variant);
  return std::make_unique<Rank>(receiver - kFirstRank, variant);
}

// Returns whether there was any.
bool Deliver(Side& from, Side& to, std::string& record) {
  const std::deque<Payload> messages = std::exchange(from.sent, {});
  for (const Payload& message : messages) {
    record += {char(message.size()), char(message.size() >> 8)};
    for (const Payload::Chunk& chunk : message.chunks())
      record.append(chunk.bytes.data(), chunk.bytes.size());
    to.Receive(*DecodeFrame(message));
  }
  return !messages.empty();
}

}  // namespace

absl::Status RunWire(absl::string_view bytes, const std::string&) {
  if (bytes.empty()) return Invalid("it names no receiver");
  const uint8_t first = bytes[0];
  const std::unique_ptr<Side> side = NewSide(first / kVariants % kReceivers, first % kVariants);
  for (bytes.remove_prefix(1); bytes.size() >= 2;) {
    const absl::string_view text = bytes.substr(2, uint8_t(bytes[0]) | uint8_t(bytes[1]) << 8);
    bytes.remove_prefix(2 + text.size());
    // In two pieces, as gRPC may hand it over.
    Payload message;
    message.AppendCopy(text.substr(0, text.size() / 2));
    message.AppendCopy(text.substr(text.size() / 2));
    GW_ASSIGN_OR_RETURN(const Frame frame, DecodeFrame(message));
    side->Receive(frame);
    side->sent.clear();
  }
  return side->outcome;
}

std::vector<std::string> WireSeeds(const std::string&) {
  std::vector<std::string> seeds;
  for (int variant = 0; variant < kVariants; ++variant) {
    const auto begin = [&](int receiver) { return std::string(1, receiver * kVariants + variant); };
    std::string to_pserver = begin(kPserver), to_trainer = begin(kTrainer),
                to_zero = begin(kFirstRank), to_one = begin(kSecondRank);
    Pserver pserver;
    Trainer trainer(variant);
    while (Deliver(trainer, pserver, to_pserver)) Deliver(pserver, trainer, to_trainer);
    Rank zero(0, variant), one(1, variant);
    Deliver(zero, one, to_one);
    while (Deliver(one, zero, to_zero)) Deliver(zero, one, to_one);
    seeds.insert(seeds.end(), {to_pserver, to_trainer, to_zero, to_one});
  }
  return seeds;
}

}  // namespace gradwire
