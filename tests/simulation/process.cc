#include "tests/simulation/process.h"

#include <cstdlib>
#include <filesystem>

#include "common/base/report.h"
#include "tests/simulation/pserver.h"

namespace gradwire::simulation {

void World::VaryStorage(uint64_t seed) {
  if (seed % 7 < 2) {
    const char* const folder = std::getenv("TEST_TMPDIR");
    options.table_dir = folder != nullptr ? folder : std::filesystem::temp_directory_path().c_str();
    table_memory = seed % 7 == 0 ? 1 : 10'000;
  }
  if (seed % 11 < 3 && !options.checkpoint_dir.empty()) {
    options.checkpoint_interval = absl::Milliseconds(1 + seed % 200);
    if (seed % 11 > 0) options.checkpoint_every.reset();
  }
}

void World::Trace(absl::string_view role, uint32_t index, absl::string_view event) const {
  static const bool traces = std::getenv("TRACE") != nullptr;
  if (traces)
    Print(absl::StrCat(absl::ToUnixMillis(timeline.now()), " ms: ", role, " ", index, ": ", event));
}

wire::Roster World::NewestRoster() const {
  wire::Roster newest = FirstRoster(endpoints, trainers, 1);
  for (const auto& [id, roster] : rosters) {
    if (IsNewer(roster, newest)) newest = roster;
    if (!IsNewer(newest, roster) && !roster.has_handover()) newest.clear_handover();
  }
  return newest;
}

uint32_t Process::PserverAt(const std::string& address) {
  return std::stoi(address.substr(address.find(':') + 1));
}

void Process::Boot() {
  if (killed_) return;
  booted_ = true;
  OnBoot();
  KeepTicking();
}

void Process::Kill() {
  if (!alive()) return;
  killed_ = true;
  disk.DieAfter(0, nullptr);
  world_.volume.Lose(world_.timeline, &disk);
  for (const auto& [id, connection] : connections_) connection->Break();
}

void Process::Freeze() {
  if (running() && !frozen()) frozen_since_ = world_.timeline.now();
}

void Process::Wake() {
  if (!frozen_since_) return;
  slept_ += world_.timeline.now() - *frozen_since_;
  frozen_since_.reset();
  for (std::function<void()>& action : std::exchange(deferred_, {})) Run(std::move(action));
}

void Process::Run(std::function<void()> action) {
  if (!running()) return;
  if (frozen()) return deferred_.push_back(std::move(action));
  action();
}

void Process::KeepTicking() {
  Run([this] {
    Tick();
    world_.timeline.At(world_.timeline.now() + kTick, [this] { KeepTicking(); });
  });
}

void Process::Call(uint64_t key, uint32_t pserver, const absl::Time* cut_until,
                   const Connection::Listener& handlers) {
  const auto connection = connections_[key] =
      std::make_shared<Connection>(world_.timeline, world_.faults, cut_until);
  const auto deliver = [this, key, own = connection.get()](const std::function<void()>& event) {
    Run([=, this] {
      if (connections_.contains(key) && connections_[key].get() == own) event();
    });
  };
  connection->Listen(
      kCallerEnd,
      {[=](const Frame& frame) { deliver([=] { handlers.on_frame(frame); }); },
       [=](const absl::Status& status) { deliver([=] { handlers.on_closed(status); }); }});
  world_.pservers.at(pserver)->Accept(connection);
}

}  // namespace gradwire::simulation
