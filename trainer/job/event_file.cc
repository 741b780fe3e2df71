// The file is a row of TFRecords, each a tensorflow.Event.

#include "trainer/job/event_file.h"

#include <bit>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "common/base/fingerprint.h"
#include "proto/internal/tensorboard.pb.h"

namespace gradwire {
namespace {

// Returns the bytes and then their masked CRC-32C. A bit at a time is fast enough for the hundred
// bytes of a step.
std::string WithChecksum(absl::string_view bytes) {
  uint32_t crc = ~0u;
  for (const uint8_t byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
  }
  const uint32_t masked = std::rotr(~crc, 15) + 0xa282ead8;
  return absl::StrCat(bytes, AsBytes(absl::MakeSpan(&masked, 1)));
}

}  // namespace

absl::StatusOr<EventFile> EventFile::Create(const std::string& folder, int64_t steps) {
  EventFile events;
  // TensorBoard reads a folder's files in the order of their names.
  const int64_t micros = absl::ToUnixMicros(absl::Now());
  events.path_ = absl::StrFormat("%s/events.out.tfevents.%d.%06d.gradwire", folder,
                                 micros / 1'000'000, micros % 1'000'000);
  GW_ASSIGN_OR_RETURN(events.file_, CreateFile(events.path_));
  tensorboard::Event version, start;
  version.set_file_version("brain.Event:2");
  GW_RETURN_IF_ERROR(events.WriteEvent(0, std::move(version)));
  start.mutable_session_log()->set_status(tensorboard::SessionLog::START);
  GW_RETURN_IF_ERROR(events.WriteEvent(steps + 1, std::move(start)));
  return events;
}

absl::Status EventFile::Write(int64_t step, const Scalars& scalars) const {
  tensorboard::Event event;
  for (const auto& [tag, number] : scalars) {
    tensorboard::Summary::Value& value = *event.mutable_summary()->add_value();
    value.set_tag(tag);
    value.set_simple_value(number);
  }
  return WriteEvent(step, std::move(event));
}

absl::Status EventFile::WriteEvent(int64_t step, tensorboard::Event event) const {
  event.set_wall_time(1e-6 * absl::ToUnixMicros(absl::Now()));
  event.set_step(step);
  const std::string record = event.SerializeAsString();
  const uint64_t size = record.size();
  return WriteAll(file_.get(),
                  WithChecksum(AsBytes(absl::MakeSpan(&size, 1))) + WithChecksum(record), path_);
}

}  // namespace gradwire
