#include "tests/simulation/trainer.h"

#include "common/base/outcome.h"
#include "common/job/layout.h"

namespace gradwire::simulation {

class Trainer::Driver : public SessionDriver {
 public:
  explicit Driver(Trainer& trainer) : trainer_(trainer) {}
  ~Driver() override {
    Driver::Await([](Session&) { return false; }, absl::InfiniteDuration());
    for (const auto& [address, stream] : std::exchange(trainer_.parked_, {})) {
      if (trainer_.running()) trainer_.Close(stream);
    }
  }

  bool Restart(const SessionOptions& options, const StoreContents& contents) override {
    if (trainer_.parked_.empty()) return false;
    trainer_.Begin(options, contents);
    return true;
  }

  void Post(Command command, bool) override {
    trainer_.commands_.emplace_back(std::move(command), trainer_.session_);
    trainer_.Soon([&trainer = trainer_] {
      const auto [next, addressee] = std::move(trainer.commands_.front());
      trainer.commands_.pop_front();
      if (trainer.session_ == addressee) trainer.Handle(next);
    });
  }

  // No program here waits for a limited time.
  void Await(Condition condition, absl::Duration patience) override {
    Session& session = *trainer_.session_;
    trainer_.WaitUntil(
        [&] { return condition(session) || session.result() || patience == absl::ZeroDuration(); });
  }

 private:
  Trainer& trainer_;
};

class Trainer::Job : public BackgroundJob {
 public:
  Job(Trainer& trainer, Fiber& fiber) : trainer_(trainer), fiber_(fiber) {}
  ~Job() override { Job::HasEnded(true); }

  bool HasEnded(bool wait) override {
    if (wait) trainer_.WaitUntil([this] { return fiber_.done(); });
    if (trainer_.unwinding_ && !fiber_.done()) fiber_.Resume();
    return fiber_.done();
  }

 private:
  Trainer& trainer_;
  Fiber& fiber_;
};

std::unique_ptr<SessionDriver> Trainer::Drive(SessionOptions options, StoreContents contents) {
  Begin(options, contents);
  return std::make_unique<Driver>(*this);
}

void Trainer::Begin(const SessionOptions& options, const StoreContents& contents) {
  session_ = &sessions_.emplace_back(options, contents, now());
  streams_.clear();
  // It asks for its id anew, and may win.
  superseded = false;
  if (unwinding_)
    session_->Handle(now(), [](Session& s) { s.Abort(absl::CancelledError("it is over")); });
  Soon([this] { Tick(); });
}

void Trainer::Connect(uint32_t link) {
  const std::string& address = PserverOf(session_->options().roster.layout(), link).endpoint();
  if (const auto parked = parked_.extract(address)) {
    streams_[link] = parked.mapped();
    return;
  }
  const uint64_t stream = streams_[link] = ++last_stream_;
  const auto deliver = [=, this](absl::FunctionRef<void(Session&, uint32_t link)> event) {
    const auto found =
        std::ranges::find(streams_, stream, [](const auto& each) { return each.second; });
    if (found != streams_.end())
      Handle([&, link = found->first](Session& session) { event(session, link); });
  };
  const auto on_frame = [=](const Frame& frame) {
    deliver([&](Session& session, uint32_t own) { session.Received(own, frame); });
  };
  const auto on_closed = [=, this](const absl::Status& status) {
    std::erase_if(parked_, [=](const auto& each) { return each.second == stream; });
    deliver([&](Session& session, uint32_t own) { session.Closed(own, status); });
  };
  const uint32_t pserver = PserverAt(address);
  Call(stream, pserver, &world_.cuts[{index_, pserver}], {on_frame, on_closed});
}

std::unique_ptr<BackgroundJob> Trainer::InBackground(std::function<void()> work) {
  return std::make_unique<Job>(*this, Spawn(std::move(work)));
}

void Trainer::Log(const std::string& line) {
  world_.Trace("trainer", index_, line);
  if (running()) OnLine(line);
}

void Trainer::OnBoot() {
  Spawn([this] { Main(); });
}

void Trainer::Main() {
  Worker::Setup setup = Describe();
  setup.options = world_.options;
  setup.cluster = cluster;
  for (v1::PserverProgram& partition : *setup.contents.plan.mutable_pservers())
    partition.set_table_memory(world_.table_memory);
  // A program plans for the pservers that its flags name, which may no longer be the scenario's.
  const wire::Layout named = FirstRoster(cluster.endpoints, 1, 1).layout();
  const wire::Layout first = FirstRoster(world_.endpoints, 1, 1).layout();
  if (v1::Plan& plan = setup.contents.plan; named.pservers_size() != plan.pservers_size())
    world_.ExpectOk(ApplyLayout(Rebalance(first, plan, named.pservers()), plan));
  setup.wants_to_leave = [this] {
    return signalled_ && world_.options.slices && worker_->roster().trainers_size() > 1;
  };
  setup.wants_to_stop = [this, leaves = setup.wants_to_leave] { return signalled_ && !leaves(); };
  worker_ = std::make_unique<Worker>(std::move(setup), split_, *this);
  absl::Status status = worker_->Start();
  started_ = status.ok();
  if (status.ok()) status = Train(*worker_);
  if (!status.ok()) worker_->Abort(status);
  if (OutcomeOf(status) == Outcome::kViewEnded) cluster = worker_->NextCluster();
  const bool led_to_the_end = status.ok() && worker_->leads();
  // The invariants are checked while the destructor waits, so the pointer goes first.
  std::exchange(worker_, nullptr).reset();
  if (!running()) return;
  world_.Trace("trainer", index_, status.ToString());
  world_.Expect(!absl::IsInvalidArgument(status), std::string(status.message()));
  world_.has_finished |= led_to_the_end || OutcomeOf(status) == Outcome::kJobAlreadyFinished;
  outcome = status;
}

void Trainer::Tick() {
  if (session_) Handle([](Session& session) { session.Tick(); });
}

void Trainer::Handle(absl::FunctionRef<void(Session&)> event) {
  const Session::Effects effects = session_->Handle(now(), event);
  // It may have died at the disk.
  if (!running()) return;
  for (const uint32_t link : effects.cuts) Close(streams_[link]);
  for (const uint32_t link : effects.parks) {
    const std::string& address = PserverOf(session_->options().roster.layout(), link).endpoint();
    parked_.emplace(address, streams_.extract(link).mapped());
  }
  for (const uint32_t link : effects.connects) Connect(link);
  if (!effects.connects.empty()) {
    for (const auto& [address, stream] : std::exchange(parked_, {})) Close(stream);
  }
  for (const auto& [link, frame] : effects.sends)
    connections_[streams_[link]]->Send(kCallerEnd, frame);
  for (const uint32_t link : effects.closes) Close(streams_[link]);
  for (const std::string& note : effects.notes) Log(note);
  world_.ExpectOk(session_->CheckInvariants());
  AfterEvent();
}

Fiber& Trainer::Spawn(std::function<void()> body) {
  Fiber& fiber = fibers_.emplace_back(std::move(body));
  Soon([this, &fiber] {
    fiber.Resume();
    AfterEvent();
  });
  return fiber;
}

void Trainer::WaitUntil(const std::function<bool()>& condition) {
  if (condition() || unwinding_) return;
  waiting_.emplace_back(Fiber::current(), condition);
  Fiber::Suspend();
  // The caller learns from its condition that the session has ended.
  if (unwinding_) condition();
}

void Trainer::Sleep(absl::Duration time) {
  const auto over = std::make_shared<bool>();
  world_.timeline.At(world_.timeline.now() + time, [=, this] {
    Run([=, this] {
      *over = true;
      AfterEvent();
    });
  });
  WaitUntil([over] { return *over; });
}

void Trainer::AfterEvent() {
  if (!running()) return;
  if (worker_) world_.ExpectOk(worker_->CheckInvariants());
  std::erase_if(waiting_, [this](const auto& entry) {
    if (!entry.second()) return false;
    // A thread that is woken mostly runs at once, and sometimes only after further events.
    Timeline& timeline = world_.timeline;
    const absl::Duration delay = timeline.Chance(0.3) ? timeline.Delay() : absl::ZeroDuration();
    timeline.At(timeline.now() + delay, [this, fiber = entry.first] {
      Run([this, fiber] {
        fiber->Resume();
        AfterEvent();
      });
    });
    return true;
  });
}

void Trainer::Unwind() {
  Kill();
  unwinding_ = true;
  waiting_.clear();
  if (!session_) return;
  session_->Handle(now(), [](Session& s) { s.Abort(absl::CancelledError("it is over")); });
  // Main waits for the other fibers.
  if (!fibers_[0].done()) fibers_[0].Resume();
}

}  // namespace gradwire::simulation
