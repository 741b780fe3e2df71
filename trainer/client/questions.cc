#include "trainer/client/questions.h"

#include "common/base/report.h"
#include "common/rows/encoding.h"

namespace gradwire {
namespace {

template <typename Some>
Range RunOf(const v1::Plan& plan, uint32_t pserver, const Some& rows) {
  return Place{pserver, static_cast<uint32_t>(plan.pservers_size())}.Run(rows.table, rows.ids);
}

size_t WidthOf(const v1::Plan& plan, uint32_t table) {
  return plan.trainer().tables(table).width();
}

// With their ids and sightings, so that the rows that were read can also be pushed.
template <typename Some>
absl::Status CheckSize(const v1::Plan& plan, absl::Span<const Some> tables) {
  for (int pserver = 0; pserver < plan.pservers_size(); ++pserver) {
    size_t bytes = 0;
    for (const Some& rows : tables) {
      bytes += RunOf(plan, pserver, rows).size() * (12 + 4 * WidthOf(plan, rows.table));
    }
    if (bytes <= kMaxRowBytes) continue;
    return Exhausted("a batch needs ", FormatBytes(bytes), " of rows from pserver ", pserver,
                     ", and a message holds ", FormatBytes(kMaxRowBytes),
                     "; use smaller batches or more pservers");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckPushSize(const v1::Plan& plan, absl::Span<const Rows> gradients) {
  return CheckSize(plan, gradients);
}

absl::StatusOr<std::vector<Question>> AskToRead(const v1::Plan& plan,
                                                absl::Span<const RowQuery> queries, bool training) {
  GW_RETURN_IF_ERROR(CheckSize(plan, queries));
  std::vector<Question> questions;
  for (uint32_t pserver = 0; pserver < static_cast<uint32_t>(plan.pservers_size()); ++pserver) {
    Question question{pserver};
    v1::ReadRows& read = *question.body.mutable_read_rows();
    read.set_training(training);
    RawVector<uint64_t> ids;
    for (const RowQuery& query : queries) {
      const Range run = RunOf(plan, pserver, query);
      if (run.size() == 0) continue;
      v1::RowRun& added = *read.add_rows();
      added.set_table(query.table);
      added.set_count(run.size());
      ids.insert(ids.end(), query.ids.begin() + run.begin, query.ids.begin() + run.end);
    }
    if (ids.empty()) continue;
    question.payload.Append(OwningChunk(std::move(ids)));
    questions.push_back(std::move(question));
  }
  return questions;
}

absl::Status TakeRead(const v1::Plan& plan, absl::Span<const RowQuery> queries, uint32_t pserver,
                      const Answer& answer) {
  PayloadReader reader(answer.payload);
  for (const RowQuery& query : queries) {
    const Range run = RunOf(plan, pserver, query);
    const size_t width = WidthOf(plan, query.table), bytes = run.size() * width * sizeof(float);
    if (bytes > reader.remaining()) return Invalid("pserver ", pserver, " sent too few rows");
    reader.CopyTo(query.values + run.begin * width, bytes);
  }
  return reader.remaining() == 0 ? absl::OkStatus()
                                 : Invalid("pserver ", pserver, " sent too many rows");
}

Question AskToScan(const v1::Plan& plan, const RowScan& scan) {
  Question question{Place::Of(scan.table, scan.bucket, plan.pservers_size()).pserver};
  v1::ScanRows& body = *question.body.mutable_scan_rows();
  body.set_table(scan.table);
  body.set_bucket(scan.bucket);
  body.set_first(scan.first);
  body.set_count(scan.count);
  body.set_ids_only(scan.ids_only);
  return question;
}

absl::StatusOr<OwnedRows> TakeScan(const v1::Plan& plan, const RowScan& scan,
                                   const Answer& answer) {
  const size_t width = scan.ids_only ? 0 : WidthOf(plan, scan.table);
  const size_t each = 8 + 4 * width, count = answer.payload.size() / each;
  if (count > scan.count || count * each != answer.payload.size()) {
    return Invalid("a pserver sent ", answer.payload.size(), " bytes as a page of rows");
  }
  OwnedRows page{scan.table, RawVector<uint64_t>(count), RawVector<float>(count * width)};
  PayloadReader reader(answer.payload);
  reader.CopyTo(page.ids.data(), 8 * count);
  reader.CopyTo(page.values.data(), reader.remaining());
  return page;
}

absl::StatusOr<std::vector<v1::CheckpointFile>> FilesOf(absl::Span<const v1::Answer> answers) {
  std::vector<v1::CheckpointFile> files;
  for (size_t shard = 0; shard < answers.size(); ++shard) {
    if (!answers[shard].error().empty())
      return Refused("shard ", shard, ": ", Printable(answers[shard].error()));
    if (answers[shard].has_file()) files.push_back(answers[shard].file());
  }
  if (files.size() < answers.size()) files.clear();
  return files;
}

}  // namespace gradwire
