#include "pserver/core/row_server.h"

#include "common/base/report.h"
#include "common/plan/limits.h"

namespace gradwire::pserver {
namespace {

absl::Status CheckAnswerSize(uint64_t bytes) {
  if (bytes <= kMaxRowBytes) return absl::OkStatus();
  return Invalid("it asks for ", FormatBytes(bytes), " of rows, and an answer holds ",
                 FormatBytes(kMaxRowBytes));
}

}  // namespace

absl::StatusOr<Payload> RowServer::Answer(const v1::Question& question, const Payload& payload,
                                          v1::Answer& answer) const {
  if (question.has_read_rows()) return Read(question.read_rows(), payload);
  if (question.has_scan_rows()) return Scan(question.scan_rows());
  if (!question.has_count_rows()) return Invalid("it asks nothing that this version knows");
  for (v1::TableCount& count : tables_.Count()) *answer.add_counts() = std::move(count);
  return Payload();
}

absl::StatusOr<Payload> RowServer::Read(const v1::ReadRows& read, const Payload& payload) const {
  GW_ASSIGN_OR_RETURN(const auto wanted, Parse(read.rows(), payload, RowContents::kIds));
  size_t size = 0;
  for (const OwnedRows& rows : wanted) size += rows.ids.size() * specs_[rows.table].width();
  GW_RETURN_IF_ERROR(CheckAnswerSize(size * sizeof(float)));
  RawVector<float> values(size);
  float* next = values.data();
  for (const OwnedRows& rows : wanted) {
    tables_[rows.table].Read(rows.ids, read.training(), next);
    next += rows.ids.size() * specs_[rows.table].width();
  }
  Payload answer;
  answer.Append(OwningChunk(std::move(values)));
  return answer;
}

absl::Status RowServer::CheckBucket(uint32_t table, uint32_t bucket) const {
  if (table < tables_.size() && place_.Buckets(table).contains(bucket)) return absl::OkStatus();
  return Invalid("bucket ", bucket, " of table ", table, " is not on this pserver");
}

absl::StatusOr<Payload> RowServer::Scan(const v1::ScanRows& scan) const {
  GW_RETURN_IF_ERROR(CheckBucket(scan.table(), scan.bucket()));
  const uint64_t width = scan.ids_only() ? 0 : specs_[scan.table()].width();
  GW_RETURN_IF_ERROR(CheckAnswerSize(scan.count() * (8 + 4 * width)));
  OwnedRows page = tables_[scan.table()].Scan(
      {scan.table(), scan.bucket(), scan.first(), scan.count(), scan.ids_only()});
  Payload answer;
  answer.Append(OwningChunk(std::move(page.ids)));
  answer.Append(OwningChunk(std::move(page.values)));
  return answer;
}

std::string RowServer::Describe() const {
  uint64_t rows = 0, bytes = 0;
  for (const v1::TableCount& count : tables_.Count()) {
    rows += count.rows();
    bytes += count.bytes();
  }
  return absl::StrCat(Count(rows, "row"), " of ", Count(tables_.size(), "table"), " (",
                      FormatBytes(bytes), ")");
}

}  // namespace gradwire::pserver
