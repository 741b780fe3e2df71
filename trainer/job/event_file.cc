// The file is a row of TFRecords, each a tensorflow.Event.

#include "trainer/job/event_file.h"

#include <google/protobuf/unknown_field_set.h>

#include <bit>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "common/base/fingerprint.h"

namespace gradwire {
namespace {

using Fields = google::protobuf::UnknownFieldSet;

enum EventField { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7 };
enum ValueField { kTag = 1, kSimpleValue = 2 };
constexpr int kSummaryValue = 1, kSessionStatus = 1, kSessionStart = 1;

std::string Serialize(const Fields& fields) {
  std::string bytes;
  fields.SerializeToString(&bytes);
  return bytes;
}

std::string Field(int number, const std::string& contents) {
  Fields fields;
  fields.AddLengthDelimited(number, contents);
  return Serialize(fields);
}

// The bytes, and then their masked CRC-32C. A bit at a time is enough for a hundred bytes a step.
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
  GW_RETURN_IF_ERROR(events.WriteEvent(0, Field(kFileVersion, "brain.Event:2")));
  Fields log;
  log.AddVarint(kSessionStatus, kSessionStart);
  GW_RETURN_IF_ERROR(events.WriteEvent(steps + 1, Field(kSessionLog, Serialize(log))));
  return events;
}

absl::Status EventFile::Write(int64_t step, const Scalars& scalars) const {
  std::string summary;
  for (const auto& [tag, number] : scalars) {
    Fields value;
    value.AddLengthDelimited(kTag, tag);
    value.AddFixed32(kSimpleValue, std::bit_cast<uint32_t>(number));
    summary += Field(kSummaryValue, Serialize(value));
  }
  return WriteEvent(step, Field(kSummary, summary));
}

absl::Status EventFile::WriteEvent(int64_t step, absl::string_view body) const {
  Fields head;
  head.AddFixed64(kWallTime, std::bit_cast<uint64_t>(1e-6 * absl::ToUnixMicros(absl::Now())));
  head.AddVarint(kStep, step);
  const std::string event = absl::StrCat(Serialize(head), body);
  const uint64_t size = event.size();
  return WriteAll(file_.get(),
                  WithChecksum(AsBytes(absl::MakeSpan(&size, 1))) + WithChecksum(event), path_);
}

}  // namespace gradwire
