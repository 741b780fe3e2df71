#include "pserver/core/status_reporter.h"

#include <algorithm>

#include "common/base/report.h"
#include "common/process/wait_notice.h"

namespace gradwire::pserver {
namespace {

// By trainer: whether the step or the job's end waits for its work.
std::vector<bool> AwaitedTrainers(const JobState& job) {
  const size_t trainers = job.members.size();
  if (job.state != v1::PserverStatus::TRAINING) return std::vector<bool>(trainers);
  const bool ending = std::ranges::count(job.members, Member::kFinished, &Member::state) > 0;
  return ending ? std::vector<bool>(trainers, true) : job.replica->Awaited();
}

v1::TrainerStatus::State StateOf(const Member& member) {
  if (member.state == Member::kFinished || member.state == Member::kDeparted)
    return v1::TrainerStatus::FINISHED;
  if (member.stream != 0) return v1::TrainerStatus::CONNECTED;
  return member.instance != 0 ? v1::TrainerStatus::DISCONNECTED : v1::TrainerStatus::ABSENT;
}

}  // namespace

v1::PserverStatus StatusOf(const JobState& job) {
  v1::PserverStatus status;
  status.set_state(job.state);
  status.set_pieces_left(job.pieces_left);
  status.mutable_view()->set_slices(job.slices);
  const Partition* partition = job.replica ? &job.replica->partition() : nullptr;
  if (partition != nullptr) {
    status.set_step(job.replica->steps_done());
    status.set_shard_bytes(DenseBytes(partition->program()));
    for (const v1::TableCount& count : partition->tables().Count()) {
      v1::TableStatus& table = *status.add_tables();
      table.set_name(partition->program().tables(status.tables_size() - 1).name());
      table.set_rows(count.rows());
      table.set_bytes(count.bytes());
      table.set_disk_bytes(count.disk_bytes());
      table.set_hits(count.hits());
      table.set_misses(count.misses());
    }
  }
  const std::vector<bool> awaited = AwaitedTrainers(job);
  for (uint32_t id = 0; id < job.members.size(); ++id) {
    const Member& member = job.members[id];
    v1::TrainerStatus& trainer = *status.add_trainers();
    trainer.set_id(member.id);
    trainer.set_leaving(member.leaving || member.lost);
    trainer.set_state(StateOf(member));
    trainer.set_address(member.peer);
    const bool relaxed = partition != nullptr && partition->program().relaxed();
    trainer.set_step(relaxed ? job.stragglers[id].steps : member.instance != 0 ? status.step() : 0);
    trainer.set_resident_bytes(member.resident_bytes);
    trainer.set_sent_bytes(member.sent_bytes);
    trainer.set_received_bytes(member.received_bytes);
    trainer.set_silent_seconds(absl::ToDoubleSeconds(job.now - member.last_heard));
    trainer.set_busy_seconds(job.stragglers[id].seconds);
    trainer.set_straggler(job.stragglers[id].straggler);
    // Even a relaxed job cannot end before one that is not there has returned or been given up.
    trainer.set_awaited(member.has_work() && job.state != v1::PserverStatus::FINISHED &&
                        (awaited[id] || member.stream == 0));
  }
  if (job.state == v1::PserverStatus::TRAINING && job.slices != 0 &&
      !partition->program().relaxed()) {
    for (const Share& share : job.replica->open_step(0).shares()) {
      v1::TrainerStatus& trainer = *status.mutable_trainers(share.rank);
      if (trainer.slices() == 0) trainer.set_first_slice(share.slices.first);
      trainer.set_slices(trainer.slices() + share.slices.count);
    }
  }
  for (const auto& [id, candidate] : job.lobby.candidates) {
    v1::TrainerStatus& trainer = *status.add_trainers();
    trainer.set_id(id);
    trainer.set_state(v1::TrainerStatus::CONNECTED);
    trainer.set_address(candidate.peer);
    trainer.set_joining(true);
  }
  return status;
}

Holdup FindHoldup(const JobState& job) {
  const std::vector<bool> awaited = AwaitedTrainers(job);
  std::vector<std::string> absent, silent, slow;
  Holdup holdup;
  for (uint32_t id = 0; id < job.members.size(); ++id) {
    const Member& member = job.members[id];
    if (member.is_gone()) continue;
    if (member.stream == 0) {
      absent.push_back(absl::StrCat(member.id));
    } else if (job.now - member.last_heard > kNoticeableSilence) {
      silent.push_back(absl::StrCat(member.id));
    } else if (member.has_work() && awaited[id]) {
      slow.push_back(absl::StrCat(member.id));
    } else {
      holdup.waiting.push_back(id);
    }
  }
  const auto name = [](const std::vector<std::string>& ids, const char* what) {
    return absl::StrCat(ids.size() == 1 ? "trainer " : "trainers ", ListSome(ids), what);
  };
  // The first list that is not empty holds the cause.
  holdup.awaited = !absent.empty()   ? name(absent, " to join")
                   : !silent.empty() ? name(silent, " to answer")
                   : !slow.empty()   ? name(slow, " to finish working")
                                     : "";
  return holdup;
}

std::string DescribeEnd(const Replica& replica, bool stopped) {
  std::string line = absl::StrCat("the job ", stopped ? "stopped" : "finished", " after ",
                                  Count(replica.steps_done(), "step"));
  const TableSet& tables = replica.partition().tables();
  uint64_t rows = 0, bytes = 0, disk_bytes = 0;
  for (const v1::TableCount& count : tables.Count()) {
    rows += count.rows();
    bytes += count.bytes();
    disk_bytes += count.disk_bytes();
  }
  if (tables.size() == 0) return line;
  return absl::StrCat(line, ", with ", Count(rows, "row"), " of ", Count(tables.size(), "table"),
                      " (", FormatBytes(bytes),
                      disk_bytes > 0 ? ", and " + FormatBytes(disk_bytes) + " on disk" : "",
                      ") here");
}

}  // namespace gradwire::pserver
