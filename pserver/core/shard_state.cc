// The part of Shard that is not a step: questions, snapshots, and taking a step again.

#include "pserver/core/shard.h"

namespace gradwire::pserver {

absl::StatusOr<Payload> Shard::ReadState(v1::StatePage& page) {
  if (page.has_tensor()) return blocks_.ReadPage(*page.mutable_tensor());
  GW_RETURN_IF_ERROR(rows_.CheckBucket(page.rows().table(), page.rows().bucket()));
  return rows_.tables().ReadPage(*page.mutable_rows());
}

absl::Status Shard::WriteState(const v1::StatePage& page, const Payload& payload) {
  if (page.has_tensor()) return blocks_.WritePage(page.tensor(), payload);
  GW_RETURN_IF_ERROR(rows_.CheckBucket(page.rows().table(), page.rows().bucket()));
  return rows_.tables().WritePage(page.rows(), payload);
}

absl::Status Shard::Edit(uint32_t trainer, const v1::StatePage& page, const Payload& payload) {
  if (page.has_tensor() && page.tensor().plane() == 0) {
    GW_ASSIGN_OR_RETURN(const size_t index, LocatePage(program_.blocks(), page.tensor(), &payload));
    uint32_t& writer = LaneOf(trainer).blocks[index].writer;
    if (writer < trainer) return absl::OkStatus();
    writer = trainer;
  }
  return WriteState(page, payload);
}

absl::StatusOr<Payload> Shard::ReadForStep(Asker& asker, const v1::Question& question,
                                           const Payload& payload) {
  const Lane& lane = lanes_[0];
  if (rows_step_ >= lane.open.step) return asker.rows;
  v1::Answer unused;
  GW_ASSIGN_OR_RETURN(Payload rows, rows_.Answer(question, payload, unused));
  if (asker.last_read < question.ticket()) {
    asker.last_read = question.ticket();
    asker.rows = rows;
    oldest_ = lane.previous.step;
  }
  return rows;
}

absl::Status Shard::Answer(uint32_t trainer, const v1::Question& question, const Payload& payload) {
  Message message{.to = trainer};
  Asker& asker = askers_[trainer];
  v1::Answer& answer = *message.header.mutable_answer();
  answer.set_ticket(question.ticket());
  if (question.has_read_state()) {
    *answer.mutable_page() = question.read_state();
    GW_ASSIGN_OR_RETURN(message.payload, ReadState(*answer.mutable_page()));
  } else if (question.has_write_state()) {
    if (asker.last_write < question.ticket()) {
      GW_RETURN_IF_ERROR(Edit(trainer, question.write_state(), payload));
      asker.last_write = question.ticket();
    }
  } else if (question.read_rows().training() && !program_.relaxed()) {
    GW_ASSIGN_OR_RETURN(message.payload, ReadForStep(asker, question, payload));
  } else if (!question.has_claim()) {
    GW_ASSIGN_OR_RETURN(message.payload, rows_.Answer(question, payload, answer));
  } else if (!program_.relaxed() || rows_.place().pserver != 0) {
    return Invalid("only pserver 0 of a relaxed job has parts to claim");
  } else {
    GW_ASSIGN_OR_RETURN(const bool current, progress_.Claim(trainer, question.claim(), answer));
    if (!current) return absl::OkStatus();
  }
  output_.messages.push_back(std::move(message));
  return absl::OkStatus();
}

PageSource Shard::Snapshot() {
  return Chain(PagesOf(blocks_.Snapshot()), rows_.tables().Snapshot(rows_.place()));
}

void Shard::Describe(v1::Roll& roll) const {
  roll.set_oldest(oldest_);
  roll.set_newest(lanes_[0].previous.step);
  roll.set_touched(touched_);
}

std::vector<bool> Shard::Awaited() const {
  std::vector<bool> working(trainers_);
  bool anyone_waits = false;
  for (uint32_t trainer = 0; trainer < trainers_; ++trainer) {
    const Lane& lane = LaneOf(trainer);
    const bool waits = program_.relaxed() ? lane.open.held : lane.HasAllOf(trainer, program_);
    working[trainer] = !waits && !progress_.HasLeft(trainer);
    anyone_waits |= waits;
  }
  return anyone_waits ? working : std::vector<bool>(trainers_);
}

void Shard::Rewind(uint32_t trainer, uint64_t version) {
  Lane& lane = LaneOf(trainer);
  if (!program_.relaxed()) sync_steps_ -= lane.previous.step - version;
  lane.Rewind(version);
  for (size_t i = 0; i < blocks_.size(); ++i)
    lane.blocks[i].changes = blocks_.changes(i) - (blocks_.step(i) > version);
  for (uint32_t member = lane.first; member < lane.first + lane.size; ++member) {
    askers_[member] = {.rows = std::move(askers_[member].rows)};
    progress_.Return(member);
  }
}

void Shard::Lose(uint32_t trainer) {
  progress_.Lose(trainer);
  WakeRefreshes();
}

void Shard::AskToStop() {
  leaving_ = true;
  progress_.Stop();
}

}  // namespace gradwire::pserver
