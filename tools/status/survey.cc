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
  all.set_straggler(all.straggler() || view.straggler());
}

void MergeTrainers(JobStatus& job) {
  for (JobStatus::Pserver& pserver : job.pservers) {
    for (size_t id = 0; const Trainer& view : pserver.own.trainers()) {
      pserver.received_bytes += view.sent_bytes();
      pserver.sent_bytes += view.received_bytes();
      if (id < job.trainers.size()) {
        Merge(view, job.trainers[id]);
      } else {
        job.trainers.push_back(view);
      }
      ++id;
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
