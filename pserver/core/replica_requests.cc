// The part of Replica that answers requests.

#include <algorithm>

#include "pserver/core/replica.h"

namespace gradwire::pserver {

absl::Status Replica::HandleRequest(uint32_t trainer, const wire::Request& request,
                                    const Payload& payload) {
  if (request.has_read_rows()) return ReadRows(trainer, request, payload);
  if (request.has_read_state()) return ReadState(trainer, request);
  wire::Response response;
  Payload data;
  if (request.has_read_gradient()) {
    GW_ASSIGN_OR_RETURN(data, ReadGradient(request.read_gradient()));
  } else if (request.has_write_state()) {
    if (last_writes_[trainer] < request.id())
      GW_RETURN_IF_ERROR(WriteState(trainer, request.write_state(), payload));
    last_writes_[trainer] = std::max(last_writes_[trainer], {request.id()});
  } else if (request.has_count_rows()) {
    for (const v1::TableCount& count : partition_.tables().Count()) *response.add_counts() = count;
  } else if (request.has_post()) {
    posts_.Post(request.post(), payload);
  } else if (request.has_read_post()) {
    data = posts_.Read(request.read_post());
  } else if (request.has_claim() && hands_out_parts_) {
    GW_ASSIGN_OR_RETURN(const auto part, work_queue_.Claim(trainer, request.claim()));
    if (!part) return absl::OkStatus();
    response.set_part(*part);
  } else {
    return Invalid("it asks for nothing that this pserver has");
  }
  outbox_.Respond(trainer, request.id(), std::move(response), std::move(data));
  return absl::OkStatus();
}

void Replica::ReadFromDisk(uint32_t trainer, std::function<absl::Status()> read,
                           std::function<absl::Status()> answer) {
  // No trainer needs as many, and each holds its rows in memory.
  constexpr uint32_t kMostReads = 16;
  auto done = [this, trainer, answer = std::move(answer)](const absl::Status& result) {
    --reading_[trainer];
    outbox_.failure.Update(result.ok() ? answer() : result);
  };
  if (++reading_[trainer] > kMostReads) return done(read());
  outbox_.tasks.push_back({"rows", Task::kRowFile, std::move(read), std::move(done)});
}

absl::Status Replica::ReadRows(uint32_t trainer, const wire::Request& request,
                               const Payload& payload) {
  const auto reads = std::make_shared<DiskReads>();
  GW_ASSIGN_OR_RETURN(RowsRead rows,
                      partition_.tables().Read(request.read_rows(), payload, *reads));
  const Payload response = rows.AsPayload();
  const uint64_t step = cohorts_[0].aggregator.step();
  // It is set if the step is being done again, and the tables have had it already.
  std::optional<RowsRead> to_restore;
  if (request.read_rows().training() && !request.read_rows().ahead() && !relaxed()) {
    if (rows_step_ >= step) {
      to_restore = std::move(rows);
    } else if (row_history_.Keep(trainer, request.id(), step, std::move(rows))) {
      oldest_ = step - 1;
    }
  }
  auto answer = [=, this, id = request.id(), to_restore = std::move(to_restore)]() mutable {
    if (!reads->empty()) GW_RETURN_IF_ERROR(partition_.tables().Deliver(*reads));
    if (to_restore) row_history_.Restore(step, program_, *to_restore);
    outbox_.Respond(trainer, id, {}, response);
    return absl::OkStatus();
  };
  if (reads->empty()) return answer();
  ReadFromDisk(trainer, std::bind_front(&DiskReads::Read, reads), std::move(answer));
  return absl::OkStatus();
}

absl::Status Replica::ReadState(uint32_t trainer, const wire::Request& request) {
  const auto page = std::make_shared<Page>();
  GW_ASSIGN_OR_RETURN(*page, partition_.Read(request.read_state()));
  const auto answer = [this, trainer, id = request.id(), page] {
    wire::Response response;
    *response.mutable_page() = std::move(page->header);
    outbox_.Respond(trainer, id, std::move(response), std::move(page->payload));
    return absl::OkStatus();
  };
  if (!page->fill) return answer();
  ReadFromDisk(trainer, std::bind_front(&Page::Complete, page), answer);
  return absl::OkStatus();
}

absl::StatusOr<Payload> Replica::ReadGradient(uint32_t block_id) const {
  google::protobuf::RepeatedField<uint32_t> ids;
  ids.Add(block_id);
  GW_ASSIGN_OR_RETURN(const std::vector<size_t> blocks, LocateBlocks(program_, ids));
  const auto kept = kept_gradients_.find(blocks[0]);
  if (kept == kept_gradients_.end()) return Payload();
  return partition_.memory()->Read(program_.blocks(blocks[0]), kept->second);
}

absl::Status Replica::WriteState(uint32_t trainer, const v1::StatePage& page,
                                 const Payload& payload) {
  if (page.has_tensor() && page.tensor().plane() == 0) {
    GW_ASSIGN_OR_RETURN(const size_t block, LocatePage(program_.blocks(), page.tensor(), &payload));
    uint32_t& writer = CohortOf(trainer).blocks[block].writer;
    if (writer < trainer) return absl::OkStatus();
    writer = trainer;
  }
  return partition_.Write(page, payload);
}

}  // namespace gradwire::pserver
