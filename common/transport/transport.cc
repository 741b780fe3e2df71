#include "common/transport/transport.h"

#include <grpc/support/log.h>
#include <grpcpp/alarm.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <map>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "common/base/clock.h"
#include "common/base/mutex.h"
#include "common/transport/credentials.h"
#include "common/transport/intake.h"
#include "common/transport/listener.h"
#include "common/transport/sockets.h"
#include "common/transport/stream.h"

namespace gradwire {
namespace {

// How long a closing stream may wait for a peer that does not read.
constexpr double kLingerSeconds = 1;

gpr_timespec After(double seconds) {
  if (seconds <= 0) return gpr_time_0(GPR_CLOCK_MONOTONIC);
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_micros(seconds * 1e6, GPR_TIMESPAN));
}

void ConfigureGrpc() {
  // Whatever matters reaches the user as a status.
  gpr_set_log_verbosity(static_cast<gpr_log_severity>(GPR_LOG_SEVERITY_ERROR + 1));
  // Debian's Abseil records the order of every lock that gRPC takes, unless told not to.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

}  // namespace

class Transport::Impl {
 public:
  Impl(std::string method, Route route, Access access)
      : context(std::move(method), route, std::move(access)) {
    ConfigureGrpc();
    queue_ = builder_.AddCompletionQueue();
  }

  ~Impl() {
    stopping_ = true;
    listener_.reset();
    if (server_) StopServer();
    for (auto& [id, stream] : streams_) stream->Cancel();
    while (!streams_.empty()) Poll(0.01);
    queue_->Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_->Next(&tag, &ok);) continue;
  }

  void Drain() {
    PumpAll();
    const auto closing = [](const auto& entry) { return entry.second->closing_seconds() > 0; };
    const double deadline = MonotonicSeconds() + kLingerSeconds;
    while (std::any_of(streams_.begin(), streams_.end(), closing) &&
           MonotonicSeconds() < deadline) {
      Poll(0.01);
    }
  }

  absl::StatusOr<std::string> Listen(const std::string& address) {
    GW_CHECK(server_ == nullptr);
    GW_ASSIGN_OR_RETURN(Endpoint endpoint, ParseEndpoint(address));
    GW_RETURN_IF_ERROR(context.access.CheckListen(endpoint));
    GW_ASSIGN_OR_RETURN(std::vector<Descriptor> sockets, ListenOn(endpoint));
    endpoint.port = LocalEnd(sockets[0].get()).port;
    intake_.SetServerPort(endpoint.port);

    // A stranger's connection is not kept for long.
    builder_.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 20'000);
    builder_.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, 60'000);
    for (const auto& [name, value] : SharedChannelArguments(address))
      builder_.AddChannelArgument(name, value);
    builder_.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
    builder_.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
    plain_acceptor_ = AddAcceptor(grpc::InsecureServerCredentials());
    if (context.access.has_token() || context.access.has_tls())
      tls_acceptor_ = AddAcceptor(ServerCredentialsOf(context.access.Identity()));
    builder_.RegisterAsyncGenericService(&service_);
    server_ = builder_.BuildAndStart();
    if (!server_) return Refused("cannot listen on ", address, ": gRPC's server did not start");
    Accept();
    listener_.emplace(std::move(sockets), context.access, context.gate,
                      [this](Descriptor socket, bool tls) {
                        Acceptor::NewConnectionParameters connection{.fd = socket.Release()};
                        (tls ? tls_acceptor_ : plain_acceptor_)->HandleNewConnection(&connection);
                      });
    GW_RETURN_IF_ERROR(listener_->Start());
    return endpoint.ToString();
  }

  StreamId Connect(const std::string& address) {
    Add().Connect(address, *queue_);
    return last_id_;
  }

  Stream* Find(StreamId id) {
    const auto found = streams_.find(id);
    return found == streams_.end() ? nullptr : found->second.get();
  }

  void Send(StreamId id, const Frame& frame) {
    if (Stream* stream = Find(id)) stream->Send(frame, queue_limit);
    if (unpumped_.empty() || unpumped_.back() != id) unpumped_.push_back(id);
  }

  void Close(StreamId id, const absl::Status& status) {
    if (Stream* stream = Find(id)) stream->Close(status);
    std::erase_if(context.events, [id](const Event& event) { return event.stream == id; });
  }

  std::optional<Event> Next(absl::Duration wait) {
    const double deadline = MonotonicSeconds() + absl::ToDoubleSeconds(wait);
    PumpAll();
    while (context.events.empty() && !woken_ && Poll(deadline - MonotonicSeconds())) continue;
    woken_ = false;
    if (MonotonicSeconds() > next_sweep_) Sweep();
    if (backlog_ == 0 && MonotonicSeconds() > next_watch_) WatchIntake();
    if (context.events.empty()) return std::nullopt;
    Event event = std::move(context.events.front());
    context.events.pop_front();
    return event;
  }

  void Wake() {
    MutexLock lock(mutex_);
    if (std::exchange(alarm_set_, true)) return;
    alarm_.Set(queue_.get(), After(0), &on_alarm_);
  }

  StreamContext context;
  size_t queue_limit = SIZE_MAX;
  bool wake_after_writes = false;

 private:
  using Acceptor = grpc::experimental::ExternalConnectionAcceptor;

  // gRPC's own listener has one kind of credentials for all callers, and stops for good when the
  // descriptors run out. So the Listener accepts, and gives gRPC the sockets through these.
  std::unique_ptr<Acceptor> AddAcceptor(std::shared_ptr<grpc::ServerCredentials> credentials) {
    return builder_.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
        std::move(credentials));
  }

  Stream& Add() {
    ++last_id_;
    return *(streams_[last_id_] = std::make_unique<Stream>(last_id_, context));
  }

  void Accept() {
    if (!stopping_) Add().Accept(service_, *queue_, [this] { Accept(); });
  }

  void PumpAll() {
    for (const StreamId id : unpumped_) {
      if (Stream* stream = Find(id)) stream->Pump();
    }
    unpumped_.clear();
  }

  // Handles one completion; false if none came in time.
  bool Poll(double seconds) {
    if (Stream* stream = Find(std::exchange(last_served_, 0))) stream->Acknowledge();
    void* tag = nullptr;
    bool ok = false;
    if (queue_->AsyncNext(&tag, &ok, After(seconds)) != grpc::CompletionQueue::GOT_EVENT) {
      backlog_ = 0;
      return false;
    }
    backlog_ -= backlog_ > 0;
    const Completion& completion = *static_cast<Completion*>(tag);
    const StreamId id = last_served_ = completion.stream;
    woken_ |= wake_after_writes && completion.is_write;
    completion.handle(ok);
    if (const Stream* stream = Find(id); stream != nullptr && stream->idle()) streams_.erase(id);
    return true;
  }

  void Sweep() {
    next_sweep_ = MonotonicSeconds() + kLingerSeconds / 4;
    for (auto& [id, stream] : streams_) {
      if (stream->closing_seconds() > kLingerSeconds) stream->Cancel();
    }
  }

  void WatchIntake() {
    next_watch_ = MonotonicSeconds() + absl::ToDoubleSeconds(AwakeClock::kTick) / 2;
    backlog_ = 4 * streams_.size();
    std::map<TcpLink, uint64_t> messages;
    for (const auto& [id, stream] : streams_) {
      if (!stream->link().peer.empty()) messages[stream->link()] += stream->messages_read();
    }
    const std::set<TcpLink> offenders = intake_.Offenders(messages);
    for (const auto& [id, stream] : streams_) {
      if (offenders.contains(stream->link()))
        stream->Refuse(Exhausted("a message holds at most ", kMaxMessageBytes, " bytes"));
    }
  }

  // Shutdown waits for every call to be let go of, so the queue must be served meanwhile. Its
  // grace lets the clients read their last statuses before the sockets close.
  void StopServer() {
    std::atomic<bool> stopped = false;
    std::thread stopper([&] {
      server_->Shutdown(After(kLingerSeconds / 2));
      stopped = true;
    });
    while (!stopped) {
      for (auto& [id, stream] : streams_) {
        if (stream->started()) stream->Close(absl::UnavailableError("the server is stopping"));
      }
      Poll(0.002);
    }
    stopper.join();
  }

  void OnAlarm() {
    MutexLock lock(mutex_);
    alarm_set_ = false;
    woken_ = true;
  }

  grpc::AsyncGenericService service_;
  grpc::ServerBuilder builder_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Acceptor> plain_acceptor_, tls_acceptor_;
  std::optional<Listener> listener_;

  std::map<StreamId, std::unique_ptr<Stream>> streams_;
  StreamId last_id_ = 0;
  StreamId last_served_ = 0;
  std::vector<StreamId> unpumped_;
  double next_sweep_ = 0;
  IntakeWatch intake_;
  double next_watch_ = 0;
  // How many completions may be left of those that were ready at the last watch.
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
  impl_->context.answers[method] = std::move(answer);
}

uint64_t Transport::refused_calls() const { return impl_->context.gate.refusals(); }

StreamId Transport::Connect(const std::string& address) { return impl_->Connect(address); }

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

void TunePollingFor(size_t peers) {
  if (peers <= 32) setenv("GRPC_POLL_STRATEGY", "poll", 0);
}

}  // namespace gradwire
