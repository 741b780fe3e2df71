#include "common/transport/transport.h"

#include <grpc/support/log.h>
#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <map>

#include "absl/synchronization/mutex.h"
#include "common/base/clock.h"
#include "common/transport/channel_switch.h"
#include "common/transport/grpc_client_channel.h"
#include "common/transport/grpc_server.h"
#include "common/transport/grpc_server_channel.h"
#include "common/transport/pacer.h"
#include "common/transport/public_methods.h"
#include "common/transport/reactor.h"
#include "common/transport/resources.h"
#include "common/transport/send_window.h"
#include "common/transport/socket_pipe.h"
#include "common/transport/stream.h"

namespace gradwire {
namespace {

// A closing stream waits this long for a peer that does not read.
constexpr double kLingerSeconds = 1;
// Health probes know a pserver by this name, which stays the same when the wire changes.
constexpr char kPserverHealthName[] = "gradwire.v1.ParameterServer";

// A stream, and the channels under it.
struct Call {
  Call(bool accepted, ChannelSwitch::OpenPipe open_pipe, Stream::Callbacks callbacks)
      : is_server(accepted),
        channel(accepted, std::move(open_pipe)),
        stream(channel, std::move(callbacks)) {}

  const bool is_server;
  ChannelSwitch channel;
  Stream stream;
  // The channel's carrier is one of these, once it has one.
  GrpcChannel* grpc = nullptr;
  DirectChannel* tcp = nullptr;
  SendWindow send_window;
  // Dialing blocks, so it has a thread.
  std::thread dial_thread;
  std::atomic<bool> dial_cancelled = false;

  void Cancel() {
    dial_cancelled = true;
    stream.Cancel();
  }
};

constexpr char kPollingVariable[] = "GRPC_POLL_STRATEGY";

std::shared_ptr<grpc::ServerCompletionQueue> NewQueue(grpc::ServerBuilder& builder) {
  // gRPC logs nothing, since whatever matters reaches the user as a status.
  gpr_set_log_verbosity(static_cast<gpr_log_severity>(GPR_LOG_SEVERITY_ERROR + 1));
  // Debian's Abseil records the order of every lock that gRPC takes, unless told not to.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  std::shared_ptr<grpc::ServerCompletionQueue> queue = builder.AddCompletionQueue();
  KeepIfOutOfThreads(queue);
  return queue;
}

}  // namespace

// Owns the calls, chooses a carrier for each, and turns what they bring into events.
class Transport::Impl {
 public:
  Impl(std::string method, Route route, Access access)
      : method_(std::move(method)), route_(route), access_(std::move(access)) {
    if (method_ == kTrainMethod) public_methods.AddHealthyService(kPserverHealthName);
  }

  ~Impl() {
    stopping_ = true;
    // The grace lets the clients read their last statuses before the sockets close.
    const double deadline = MonotonicSeconds() + kLingerSeconds / 2;
    const auto close_accepted = [this] {
      bool any = false;
      for (auto& [id, call] : calls_) {
        if (call.is_server) call.stream.Close(absl::UnavailableError("the server is stopping"));
        any |= call.is_server;
      }
      PollAndSweep(any ? 0.002 : 0.0001);
      return any;
    };
    server_.Stop(kLingerSeconds / 2, close_accepted);
    while (close_accepted() && MonotonicSeconds() < deadline) continue;
    for (auto& [id, call] : calls_) call.Cancel();
    for (PollAndSweep(0); !calls_.empty() || (awaited_ && !awaited_->finished());)
      PollAndSweep(0.01);
  }

  absl::StatusOr<std::string> Listen(const std::string& address) {
    const auto take_direct = [this](Descriptor socket) {
      reactor.Post([this, own = std::make_shared<Descriptor>(std::move(socket))] {
        OnDirectConnection(std::move(*own));
      });
    };
    GW_ASSIGN_OR_RETURN(const Endpoint endpoint,
                        server_.Start(address, DirectMethod(CallKind::kWire), take_direct));
    intake_.SetServerPort(endpoint.port);
    AwaitCall();
    return endpoint.ToString();
  }

  StreamId Connect(const std::string& address, CallKind kind) {
    const StreamId id = ++last_id_;
    Call& call = AddCall(id, false, kind, ReportAsEvents(id));
    const auto finish = [this, id, target = GrpcClientChannel::Target{address, method_, kind}](
                            absl::StatusOr<Dialed> result) {
      const auto dialed = std::make_shared<absl::StatusOr<Dialed>>(std::move(result));
      reactor.Post([this, id, target, dialed] { OnDialed(id, target, std::move(*dialed)); });
    };
    absl::StatusOr<std::thread> thread = StartThread([this, &call, address, kind, finish] {
      finish(Dial(address, access_, DirectMethod(kind), call.dial_cancelled));
    });
    if (thread.ok()) {
      call.dial_thread = *std::move(thread);
    } else {
      finish(absl::UnavailableError(thread.status().message()));
    }
    return id;
  }

  Stream* Find(StreamId id) {
    const auto found = calls_.find(id);
    return found != calls_.end() ? &found->second.stream : nullptr;
  }

  void Send(StreamId id, Frame frame) {
    if (Stream* stream = Find(id)) stream->Send(std::move(frame), queue_limit);
    if (unflushed_.empty() || unflushed_.back() != id) unflushed_.push_back(id);
  }

  void Flush() {
    if (unflushed_.empty()) return;
    for (const StreamId id : unflushed_) {
      if (Stream* stream = Find(id)) stream->Flush();
    }
    unflushed_.clear();
    reactor.Write();
  }

  void Close(StreamId id, const absl::Status& status) {
    if (Stream* stream = Find(id)) stream->Close(status);
    unflushed_.push_back(id);
    std::erase_if(events_, [id](const Event& event) { return event.stream == id; });
    if (pacer) pacer->Forget(id);
  }

  void Drain() {
    Flush();
    const auto closing = [](const auto& entry) {
      return entry.second.stream.closing_seconds() > 0;
    };
    const double deadline = MonotonicSeconds() + kLingerSeconds;
    for (PollAndSweep(0); std::ranges::any_of(calls_, closing) && MonotonicSeconds() < deadline;)
      PollAndSweep(0.01);
  }

  std::optional<Event> Next(double seconds) {
    Flush();
    double now = MonotonicSeconds();
    for (const double deadline = now + seconds; events_.empty();) {
      if (pacer) ReviewPace(now);
      const bool served = reactor.Poll(woken_ ? 0 : deadline - now);
      backlog_ = served ? backlog_ - (backlog_ > 0) : 0;
      now = MonotonicSeconds();
      if (woken_ || now >= deadline) break;
    }
    if (woken_) woken_ = false;
    if (now > next_linger_check_) CancelLingeringStreams(now);
    if (backlog_ == 0 && now > next_intake_check_) RefuseOversizedMessages(now);
    if (now > next_window_review_) ReviewSendWindows(now);
    if (events_.empty()) return std::nullopt;
    Event event = std::move(events_.front());
    events_.pop_front();
    return event;
  }

  void Wake() {
    woken_ = true;
    reactor.Interrupt();
  }

  uint64_t refused_calls() const { return gate_.refusals(); }

 private:
  std::string DirectMethod(CallKind kind) const {
    return kind == CallKind::kWire && route_ != Route::kGrpc ? method_ : "";
  }

  Call& AddCall(StreamId id, bool is_server, CallKind kind, const Stream::Callbacks& callbacks) {
    ChannelSwitch::OpenPipe open_pipe;
    if (kind == CallKind::kWire && route_ == Route::kAuto)
      open_pipe = std::bind_front(&Reactor::NewDirectChannel, &reactor);
    return calls_.try_emplace(id, is_server, std::move(open_pipe), callbacks).first->second;
  }

  void CarryOverTcp(Call& call, Descriptor socket) {
    absl::StatusOr<std::unique_ptr<DirectChannel>> channel =
        reactor.NewDirectChannel(std::make_unique<SocketPipe>(std::move(socket)));
    if (channel.ok()) call.tcp = channel->get();
    call.channel.SetCarrier(std::move(channel));
  }

  void OnDialed(StreamId id, const GrpcClientChannel::Target& target,
                absl::StatusOr<Dialed> dialed) {
    Call& call = calls_.at(id);
    if (call.dial_thread.joinable()) call.dial_thread.join();
    if (call.dial_cancelled) return call.channel.SetCarrier(absl::CancelledError());
    if (!dialed.ok()) return call.channel.SetCarrier(dialed.status());
    if (dialed->terms.direct) return CarryOverTcp(call, std::move(dialed->socket));
    auto grpc =
        std::make_unique<GrpcClientChannel>(id, target, *std::move(dialed), access_, *queue_);
    call.grpc = grpc.get();
    call.channel.SetCarrier(std::move(grpc));
  }

  void OnDirectConnection(Descriptor socket) {
    if (stopping_) return;
    const StreamId id = ++last_id_;
    events_.push_back({Event::kAccepted, id, RemoteEnd(socket.get()).ToString()});
    CarryOverTcp(AddCall(id, true, CallKind::kWire, ReportAsEvents(id)), std::move(socket));
  }

  // A server always has one gRPC call that waits for the next client.
  void AwaitCall() {
    if (stopping_) return;
    const StreamId id = ++last_id_;
    awaited_ = std::make_unique<GrpcServerChannel>(id, server_.service(), *queue_,
                                                   [this, id] { OnCall(id); });
  }

  void OnCall(StreamId id) {
    std::unique_ptr<GrpcServerChannel> carrier = std::move(awaited_);
    GrpcServerChannel& grpc = *carrier;
    AwaitCall();
    absl::Status admission = gate_.Admit({.address = grpc.Peer(),
                                          .method = grpc.method(),
                                          .authorization = grpc.Metadata(kAuthorizationKey),
                                          .certified = grpc.IsCertified()});
    const bool is_public = public_methods.Has(grpc.method());
    if (!is_public && grpc.method() != method_)
      admission.Update(absl::UnimplementedError("this server offers " + method_));
    const CallKind kind = is_public ? CallKind::kPublic : CallKind::kWire;
    Call& call = AddCall(id, true, kind,
                         is_public ? AnswerPublicCall(id, grpc.method()) : ReportAsEvents(id));
    call.grpc = &grpc;
    call.channel.SetCarrier(std::move(carrier));
    if (!admission.ok()) return call.stream.Close(admission);
    if (!is_public) events_.push_back({Event::kAccepted, id, grpc.Peer()});
    grpc.Admit(kind);
  }

  Stream::Callbacks ReportAsEvents(StreamId id) {
    const auto find_place = [this, id](const std::string& header, size_t bytes) {
      return place ? place(id, header, bytes) : std::nullopt;
    };
    const auto on_frame = [this, id](Frame frame) {
      if (pacer) pacer->Received(id, frame);
      events_.push_back({Event::kFrame, id, "", std::move(frame)});
    };
    const auto on_closed = [this, id](const absl::Status& status) {
      if (pacer) pacer->Forget(id);
      events_.push_back({Event::kClosed, id, "", {}, status});
    };
    const auto on_written = [this] {
      if (wake_after_writes) woken_ = true;
    };
    return {find_place, on_frame, on_closed, on_written};
  }

  // The Transport's owner hears nothing of a public call.
  Stream::Callbacks AnswerPublicCall(StreamId id, const std::string& method) {
    return {.on_frame = [this, id, method](const Frame& request) {
      Stream& stream = *Find(id);
      const PublicMethods::Reply reply = public_methods.Call(method, request.header);
      if (reply.response) stream.Send({*reply.response});
      if (reply.status) stream.Close(*reply.status);
      stream.Flush();
    }};
  }

  void ReviewPace(double now) {
    for (const auto& [id, paused] : pacer->Review(now)) {
      if (Stream* stream = Find(id)) stream->SetPaused(paused);
    }
  }

  void EraseIfFinished(StreamId id) {
    const auto found = calls_.find(id);
    if (found != calls_.end() && found->second.channel.finished()) calls_.erase(found);
  }

  void Sweep() {
    std::erase_if(calls_, [](const auto& entry) { return entry.second.channel.finished(); });
  }

  void PollAndSweep(double seconds) {
    reactor.Poll(seconds);
    Sweep();
  }

  void CancelLingeringStreams(double now) {
    next_linger_check_ = now + kLingerSeconds / 4;
    for (auto& [id, call] : calls_) {
      if (call.stream.closing_seconds() > kLingerSeconds) call.Cancel();
    }
    Sweep();
  }

  void ReviewSendWindows(double now) {
    next_window_review_ = now + 2 * absl::ToDoubleSeconds(AwakeClock::kTick);
    for (auto& [id, call] : calls_) {
      if (call.tcp != nullptr && !call.tcp->finished())
        call.send_window.Review(call.tcp->pipe().socket());
      if (call.grpc != nullptr && !call.grpc->finished())
        call.send_window.Review(intake_.SocketOf(call.grpc->link()));
    }
  }

  void RefuseOversizedMessages(double now) {
    next_intake_check_ = now + absl::ToDoubleSeconds(AwakeClock::kTick) / 2;
    backlog_ = 4 * calls_.size();
    const auto reads_grpc = [](const Call& call) {
      return call.grpc != nullptr && !call.grpc->finished() && !call.grpc->link().peer.empty();
    };
    std::map<TcpLink, uint64_t> messages;
    for (const auto& [id, call] : calls_) {
      if (reads_grpc(call)) messages[call.grpc->link()] += call.grpc->messages_read();
    }
    const std::set<TcpLink> offenders = intake_.Offenders(messages);
    for (auto& [id, call] : calls_) {
      if (!reads_grpc(call) || !offenders.contains(call.grpc->link())) continue;
      call.stream.Discard();
      call.grpc->RefuseMessage(MessageTooLarge());
    }
  }

  const std::string method_;
  const Route route_;
  const Access access_;
  Gate gate_{access_};
  grpc::ServerBuilder builder_;
  const std::shared_ptr<grpc::ServerCompletionQueue> queue_ = NewQueue(builder_);
  GrpcServer server_{builder_, access_, gate_};

 public:
  Reactor reactor{*queue_, [this](StreamId id) { EraseIfFinished(id); }};
  PublicMethods public_methods;
  size_t queue_limit = SIZE_MAX;
  bool wake_after_writes = false;
  Place place;
  std::optional<Pacer> pacer;

 private:
  std::map<StreamId, Call> calls_;
  std::unique_ptr<GrpcServerChannel> awaited_;
  StreamId last_id_ = 0;
  std::vector<StreamId> unflushed_;
  std::deque<Event> events_;
  double next_linger_check_ = 0;
  double next_window_review_ = 0;
  IntakeWatch intake_;
  double next_intake_check_ = 0;
  // At most this many polls are needed for the completions that were ready at the last check of
  // intake.
  size_t backlog_ = 0;
  bool stopping_ = false;
  std::atomic<bool> woken_ = false;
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

void Transport::Send(StreamId stream, Frame frame) { impl_->Send(stream, std::move(frame)); }

void Transport::Flush() { impl_->Flush(); }

void Transport::SetQueueLimit(size_t bytes) { impl_->queue_limit = bytes; }

void Transport::Discard(StreamId stream) {
  if (Stream* found = impl_->Find(stream)) found->Discard();
}

void Transport::Close(StreamId stream, const absl::Status& status) { impl_->Close(stream, status); }

std::optional<Transport::Event> Transport::Next(absl::Duration wait) {
  return impl_->Next(absl::ToDoubleSeconds(wait));
}

void Transport::Drain() { impl_->Drain(); }

void Transport::WakeAfterWrites() { impl_->wake_after_writes = true; }

void Transport::ReceiveInPlace(Place place) { impl_->place = std::move(place); }

void Transport::ReceiveInto(BufferPool buffers) { impl_->reactor.ReceiveInto(std::move(buffers)); }

void Transport::UseThreads(ThreadPool& pool) { impl_->reactor.UseThreads(pool); }

void Transport::Pace(absl::Duration longest_pause) {
  if (!impl_->pacer) impl_->pacer.emplace();
  impl_->pacer->SetLongestPause(absl::ToDoubleSeconds(longest_pause));
}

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
