#include "common/transport/transport.h"

#include <grpc/support/log.h>
#include <grpcpp/alarm.h>
#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <map>

#include "absl/synchronization/mutex.h"
#include "common/base/clock.h"
#include "common/base/mutex.h"
#include "common/transport/grpc_client_channel.h"
#include "common/transport/grpc_server.h"
#include "common/transport/grpc_server_channel.h"
#include "common/transport/public_methods.h"
#include "common/transport/shared_memory_channel.h"
#include "common/transport/stream.h"

namespace gradwire {
namespace {

// A closing stream waits this long for a peer that does not read.
constexpr double kLingerSeconds = 1;
// Health probes know a pserver by this name, which stays the same when the wire changes.
constexpr char kPserverHealthName[] = "gradwire.v1.ParameterServer";

// One gRPC call, and what has been built on it.
struct Call {
  std::unique_ptr<GrpcChannel> grpc;
  // If the two ends have a faster channel, the frames go through that.
  std::unique_ptr<Channel> faster;
  // A server's call has no stream until a client has made it.
  std::optional<Stream> stream;

  Stream& OpenStream(Stream::Callbacks callbacks) {
    return stream.emplace(faster ? *faster : *grpc, std::move(callbacks));
  }
};

constexpr char kPollingVariable[] = "GRPC_POLL_STRATEGY";

void ConfigureGrpc() {
  // gRPC logs nothing, since whatever matters reaches the user as a status.
  gpr_set_log_verbosity(static_cast<gpr_log_severity>(GPR_LOG_SEVERITY_ERROR + 1));
  // Debian's Abseil records the order of every lock that gRPC takes, unless told not to.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

}  // namespace

// Owns the calls, chooses a channel for each, and runs them all from one completion queue.
class Transport::Impl {
 public:
  Impl(std::string method, Route route, Access access)
      : method_(std::move(method)), route_(route), access_(std::move(access)) {
    ConfigureGrpc();
    queue_ = builder_.AddCompletionQueue();
    if (method_ == kTrainMethod) public_methods.AddHealthyService(kPserverHealthName);
  }

  ~Impl() {
    stopping_ = true;
    // The grace lets the clients read their last statuses before the sockets close.
    server_.Stop(kLingerSeconds / 2, [this] {
      for (auto& [id, call] : calls_) {
        if (call.grpc->started())
          call.stream->Close(absl::UnavailableError("the server is stopping"));
      }
      Poll(0.002);
    });
    for (auto& [id, call] : calls_) {
      if (call.stream) call.stream->Cancel();
    }
    while (!calls_.empty()) Poll(0.01);
    queue_->Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_->Next(&tag, &ok);) continue;
  }

  absl::StatusOr<std::string> Listen(const std::string& address) {
    GW_ASSIGN_OR_RETURN(const Endpoint endpoint, server_.Start(address));
    intake_.SetServerPort(endpoint.port);
    AwaitCall();
    return endpoint.ToString();
  }

  StreamId Connect(const std::string& address, CallKind kind) {
    GrpcClientChannel::Target target{address, method_, kind};
    std::optional<MemoryOffer> offer;
    if (kind == CallKind::kWire && route_ == Route::kAuto) offer = MemoryOffer::Make();
    if (offer) target.metadata[kMemoryOfferKey] = offer->text();

    const StreamId id = ++last_id_;
    Call& call = calls_[id];
    call.grpc = std::make_unique<GrpcClientChannel>(id, std::move(target), access_, *queue_);
    if (offer) call.faster = std::make_unique<SharedMemoryChannel>(*call.grpc, *std::move(offer));
    call.OpenStream(ReportAsEvents(id));
    return id;
  }

  Stream* Find(StreamId id) {
    const auto found = calls_.find(id);
    return found != calls_.end() && found->second.stream ? &*found->second.stream : nullptr;
  }

  void Send(StreamId id, const Frame& frame) {
    if (Stream* stream = Find(id)) stream->Send(frame, queue_limit);
    if (unflushed_.empty() || unflushed_.back() != id) unflushed_.push_back(id);
  }

  void Close(StreamId id, const absl::Status& status) {
    if (Stream* stream = Find(id)) stream->Close(status);
    std::erase_if(events_, [id](const Event& event) { return event.stream == id; });
  }

  void Drain() {
    FlushStreams();
    const auto closing = [](const auto& entry) {
      return entry.second.stream && entry.second.stream->closing_seconds() > 0;
    };
    const double deadline = MonotonicSeconds() + kLingerSeconds;
    while (std::any_of(calls_.begin(), calls_.end(), closing) && MonotonicSeconds() < deadline)
      Poll(0.01);
  }

  std::optional<Event> Next(absl::Duration wait) {
    const double deadline = MonotonicSeconds() + absl::ToDoubleSeconds(wait);
    FlushStreams();
    while (events_.empty() && !woken_ && Poll(deadline - MonotonicSeconds())) continue;
    woken_ = false;
    if (MonotonicSeconds() > next_linger_check_) CancelLingeringStreams();
    if (backlog_ == 0 && MonotonicSeconds() > next_intake_check_) RefuseOversizedMessages();
    if (events_.empty()) return std::nullopt;
    Event event = std::move(events_.front());
    events_.pop_front();
    return event;
  }

  void Wake() {
    MutexLock lock(mutex_);
    if (std::exchange(alarm_set_, true)) return;
    alarm_.Set(queue_.get(), DeadlineAfter(0), &on_alarm_);
  }

  uint64_t refused_calls() const { return gate_.refusals(); }

  PublicMethods public_methods;
  size_t queue_limit = SIZE_MAX;
  bool wake_after_writes = false;

 private:
  // A server always has one call that waits for the next client.
  void AwaitCall() {
    if (stopping_) return;
    const StreamId id = ++last_id_;
    calls_[id].grpc = std::make_unique<GrpcServerChannel>(
        id, server_.service(), *queue_, [this, id](GrpcServerChannel& grpc) { OnCall(id, grpc); });
  }

  void OnCall(StreamId id, GrpcServerChannel& grpc) {
    AwaitCall();
    Call& call = calls_.at(id);
    const absl::Status admission = gate_.Admit({.address = grpc.Peer(),
                                                .method = grpc.method(),
                                                .authorization = grpc.Metadata(kAuthorizationKey),
                                                .certified = grpc.IsCertified()});
    if (!admission.ok()) return call.OpenStream({}).Close(admission);
    if (public_methods.Has(grpc.method())) {
      call.OpenStream(AnswerPublicCall(call, grpc.method()));
      return grpc.Admit(CallKind::kPublic);
    }
    if (grpc.method() != method_)
      return call.OpenStream({}).Close(absl::UnimplementedError("this server offers " + method_));

    if (route_ == Route::kAuto) {
      if (std::unique_ptr<SharedMemory> memory = GrantMemory(grpc.Metadata(kMemoryOfferKey)))
        call.faster = std::make_unique<SharedMemoryChannel>(grpc, std::move(memory));
    }
    call.OpenStream(ReportAsEvents(id));
    events_.push_back({Event::kAccepted, id, grpc.Peer()});
    grpc.Admit(CallKind::kWire);
  }

  Stream::Callbacks ReportAsEvents(StreamId id) {
    const auto on_frame = [this, id](Frame frame) {
      events_.push_back({Event::kFrame, id, "", std::move(frame)});
    };
    const auto on_closed = [this, id](const absl::Status& status) {
      events_.push_back({Event::kClosed, id, "", {}, status});
    };
    return {on_frame, on_closed, [this] { woken_ |= wake_after_writes; }};
  }

  // The Transport's owner hears nothing of a public call.
  Stream::Callbacks AnswerPublicCall(Call& call, const std::string& method) const {
    return {.on_frame = [this, &call, method](const Frame& request) {
      const PublicMethods::Reply reply = public_methods.Call(method, request.header);
      if (reply.response) call.stream->Send({*reply.response});
      if (reply.status) call.stream->Close(*reply.status);
      call.stream->Flush();
    }};
  }

  void FlushStreams() {
    for (const StreamId id : unflushed_) {
      if (Stream* stream = Find(id)) stream->Flush();
    }
    unflushed_.clear();
  }

  // Handles one completion. Returns false if none came in time.
  bool Poll(double seconds) {
    // The owner polls again only once it has handled what the last completion brought.
    if (Stream* stream = Find(std::exchange(last_served_, 0))) stream->Acknowledge();
    void* tag = nullptr;
    bool ok = false;
    if (queue_->AsyncNext(&tag, &ok, DeadlineAfter(seconds)) != grpc::CompletionQueue::GOT_EVENT) {
      backlog_ = 0;
      return false;
    }
    backlog_ -= backlog_ > 0;
    const Completion& completion = *static_cast<Completion*>(tag);
    last_served_ = completion.stream;
    completion.handle(ok);
    const auto served = calls_.find(last_served_);
    if (served != calls_.end() && served->second.grpc->idle()) calls_.erase(served);
    return true;
  }

  void CancelLingeringStreams() {
    next_linger_check_ = MonotonicSeconds() + kLingerSeconds / 4;
    for (auto& [id, call] : calls_) {
      if (call.stream && call.stream->closing_seconds() > kLingerSeconds) call.stream->Cancel();
    }
  }

  void RefuseOversizedMessages() {
    next_intake_check_ = MonotonicSeconds() + absl::ToDoubleSeconds(AwakeClock::kTick) / 2;
    backlog_ = 4 * calls_.size();
    std::map<TcpLink, uint64_t> messages;
    for (const auto& [id, call] : calls_) {
      if (!call.grpc->link().peer.empty())
        messages[call.grpc->link()] += call.grpc->messages_read();
    }
    const std::set<TcpLink> offenders = intake_.Offenders(messages);
    for (auto& [id, call] : calls_) {
      if (!offenders.contains(call.grpc->link())) continue;
      call.stream->Discard();
      call.grpc->RefuseMessage(Exhausted("a message holds at most ", kMaxMessageBytes, " bytes"));
    }
  }

  void OnAlarm() {
    MutexLock lock(mutex_);
    alarm_set_ = false;
    woken_ = true;
  }

  const std::string method_;
  const Route route_;
  const Access access_;
  Gate gate_{access_};
  grpc::ServerBuilder builder_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  GrpcServer server_{builder_, access_, gate_};

  std::map<StreamId, Call> calls_;
  StreamId last_id_ = 0;
  StreamId last_served_ = 0;
  std::vector<StreamId> unflushed_;
  std::deque<Event> events_;
  double next_linger_check_ = 0;
  IntakeWatch intake_;
  double next_intake_check_ = 0;
  // At most this many completions are left of those that were ready at the last check of intake.
  size_t backlog_ = 0;
  bool stopping_ = false;
  bool woken_ = false;

  Mutex mutex_;
  grpc::Alarm alarm_ ABSL_GUARDED_BY(mutex_);
  bool alarm_set_ ABSL_GUARDED_BY(mutex_) = false;
  Completion on_alarm_{0, [this](bool) { OnAlarm(); }};
};

Transport::Transport(std::string method, Route route, Access access)
    : impl_(std::make_unique<Impl>(std::move(method), route, std::move(access))) {}
Transport::~Transport() = default;

absl::StatusOr<std::string> Transport::Listen(const std::string& address) {
  return impl_->Listen(address);
}

void Transport::Answer(const std::string& method, std::function<std::string()> answer) {
  impl_->public_methods.Add(method, std::move(answer));
}

uint64_t Transport::refused_calls() const { return impl_->refused_calls(); }

StreamId Transport::Connect(const std::string& address) {
  return impl_->Connect(address, CallKind::kWire);
}

StreamId Transport::Ask(const std::string& address) {
  const StreamId stream = impl_->Connect(address, CallKind::kPublic);
  Send(stream, {});
  return stream;
}

void Transport::Send(StreamId stream, const Frame& frame) { impl_->Send(stream, frame); }

void Transport::SetQueueLimit(size_t bytes) { impl_->queue_limit = bytes; }

void Transport::Discard(StreamId stream) {
  if (Stream* found = impl_->Find(stream)) found->Discard();
}

void Transport::Close(StreamId stream, const absl::Status& status) { impl_->Close(stream, status); }

std::optional<Transport::Event> Transport::Next(absl::Duration wait) { return impl_->Next(wait); }

void Transport::Drain() { impl_->Drain(); }

void Transport::WakeAfterWrites() { impl_->wake_after_writes = true; }

void Transport::Wake() { impl_->Wake(); }

void TuneAllocatorForStreams() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
  mallopt(M_TOP_PAD, 64 << 20);
}

PollingChoice::PollingChoice(size_t peers)
    : sets_variable_(peers <= 32 && getenv(kPollingVariable) == nullptr) {
  if (sets_variable_) setenv(kPollingVariable, "poll", 0);
}

PollingChoice::~PollingChoice() {
  if (sets_variable_) unsetenv(kPollingVariable);
}

}  // namespace gradwire
