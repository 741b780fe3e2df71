#include "tools/status/survey.h"

#include <algorithm>
#include <map>

#include "common/base/clock.h"
#include "common/transport/transport.h"

namespace gradwire {
namespace {

using Trainer = v1::TrainerStatus;

void Merge(const Trainer& view, Trainer& all) {
  all.set_state(std::max(all.state(), view.state()));
  if (all.address().empty()) all.set_address(view.address());
  all.set_step(std::max(all.step(), view.step()));
  all.set_resident_bytes(std::max(all.resident_bytes(), view.resident_bytes()));
  all.set_sent_bytes(all.sent_bytes() + view.sent_bytes());
  all.set_received_bytes(all.received_bytes() + view.received_bytes());
  all.set_silent_seconds(std::min(all.silent_seconds(), view.silent_seconds()));
  all.set_busy_seconds(std::max(all.busy_seconds(), view.busy_seconds()));
  all.set_awaited(all.awaited() || view.awaited());
  all.set_leaving(all.leaving() || view.leaving());
  all.set_first_slice(std::max(all.first_slice(), view.first_slice()));
  all.set_slices(std::max(all.slices(), view.slices()));
  all.set_straggler(all.straggler() || view.straggler());
}

// Takes the newest view, and from it the ids of the pservers that have not answered.
void MergeViews(JobStatus& job) {
  const auto standing = [](const v1::ViewStatus& view) {
    return std::tuple(view.epoch(), view.slices(), !view.pservers().empty());
  };
  for (const JobStatus::Pserver& pserver : job.pservers) {
    if (standing(pserver.own.view()) > standing(job.view)) job.view = pserver.own.view();
  }
  for (JobStatus::Pserver& pserver : job.pservers) {
    for (const v1::ViewStatus::Pserver& listed : job.view.pservers()) {
      if (!pserver.error.ok() && listed.endpoint() == pserver.endpoint) pserver.id = listed.id();
    }
  }
}

void MergeTrainers(JobStatus& job) {
  for (JobStatus::Pserver& pserver : job.pservers) {
    for (const Trainer& view : pserver.own.trainers()) {
      pserver.received_bytes += view.sent_bytes();
      pserver.sent_bytes += view.received_bytes();
      // A pserver that waits to be added still has the trainers of its flags.
      if (pserver.own.view().epoch() != job.view.epoch()) continue;
      const auto known = std::ranges::find(job.trainers, view.id(), &Trainer::id);
      known == job.trainers.end() ? job.trainers.push_back(view) : Merge(view, *known);
    }
  }
  const auto stopped = [](const Trainer& trainer) {
    return IsSilent(trainer) || (trainer.awaited() && trainer.state() < Trainer::CONNECTED);
  };
  if (std::none_of(job.trainers.begin(), job.trainers.end(), stopped)) return;
  for (Trainer& trainer : job.trainers) trainer.set_awaited(stopped(trainer));
}

}  // namespace

JobStatus Survey(const std::vector<std::string>& endpoints, const Access& access,
                 absl::Duration timeout) {
  JobStatus job;
  // A question gives nothing away, so an --insecure job on other hosts can be asked without the
  // flag.
  Access asker = access;
  asker.options.insecure |= !AllLoopback(endpoints);
  Transport transport(kStatusMethod, Route::kTcp, std::move(asker));
  std::map<StreamId, size_t> open;
  for (const std::string& endpoint : endpoints) {
    open[transport.Ask(endpoint)] = job.pservers.size();
    job.pservers.push_back({uint32_t(job.pservers.size()), endpoint,
                            TimedOut("it did not answer within ", absl::FormatDuration(timeout))});
  }
  const double deadline = MonotonicSeconds() + absl::ToDoubleSeconds(timeout);
  while (!open.empty() && MonotonicSeconds() < deadline) {
    const std::optional<Transport::Event> event = transport.Next(AwakeClock::kTick);
    if (!event) continue;
    JobStatus::Pserver& pserver = job.pservers[open.extract(event->stream).mapped()];
    transport.Close(event->stream);
    if (event->kind == Transport::Event::kFrame &&
        pserver.own.ParseFromString(event->frame.header)) {
      pserver.error = absl::OkStatus();
      pserver.id = pserver.own.pserver();
    } else {
      pserver.own.Clear();
      pserver.error = event->status.ok() ? Invalid("it is not a pserver") : event->status;
    }
  }
  MergeViews(job);
  MergeTrainers(job);
  return job;
}

std::vector<absl::Status> ProbeLiveness(const std::vector<std::string>& endpoints,
                                        const Access& access, absl::Duration timeout) {
  std::vector<absl::Status> verdicts;
  for (const JobStatus::Pserver& pserver : Survey(endpoints, access, timeout).pservers) {
    absl::Status status = pserver.error;
    // TLS just hangs up on a certificate that it does not trust. A caller with none is told so.
    if (absl::IsUnavailable(status) && access.has_tls())
      status = Survey({pserver.endpoint}, {}, timeout).pservers[0].error;
    // A pserver that refuses this caller, for its secrets or for its release, is alive.
    const bool refused = absl::IsUnauthenticated(status) || absl::IsFailedPrecondition(status);
    verdicts.push_back(refused ? absl::OkStatus() : status);
  }
  return verdicts;
}

}  // namespace gradwire
