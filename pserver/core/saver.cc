#include "pserver/core/saver.h"

#include <algorithm>

namespace gradwire::pserver {
namespace {

constexpr size_t kTaskBytes = 8 << 20, kTaskPages = 1024, kResultsKept = 8, kMostWaiting = 8;

}  // namespace

absl::Status Saver::Ask(uint32_t trainer, const v1::Question& question) {
  const size_t open =
      std::distance(waiting_.lower_bound({trainer, 0}), waiting_.lower_bound({trainer + 1, 0}));
  if (open >= kMostWaiting) return Invalid("it has too many questions open");
  waiting_[{trainer, question.ticket()}] = question;
  Serve();
  return absl::OkStatus();
}

void Saver::Forget(uint32_t trainer) {
  waiting_.erase(waiting_.lower_bound({trainer, 0}), waiting_.lower_bound({trainer + 1, 0}));
}

void Saver::Serve() {
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    const v1::Question& question = next->second;
    const bool is_new = question.has_snapshot() && step_ < question.snapshot();
    if (writing_ &&
        (is_new || (question.has_await_written() && step_ == question.await_written()))) {
      ++next;
      continue;
    }
    if (is_new) {
      step_ = question.snapshot();
      WriteMore(writing_.emplace(Writing{
          shard_.Snapshot(), std::make_shared<PageWriter>(
                                 folder_.disk(), folder_.PathOf({question.snapshot(), generation_}),
                                 file_, writer_id_)}));
    }
    v1::Answer& answer = *output_.messages.emplace_back(Shard::Message{.to = next->first.first})
                              .header.mutable_answer();
    if (const auto result = results_.find(question.await_written());
        question.has_await_written() && result != results_.end()) {
      answer = result->second;
    }
    answer.set_ticket(question.ticket());
    next = waiting_.erase(next);
  }
}

void Saver::WriteMore(Writing& writing) {
  std::vector<Page> pages;
  for (size_t bytes = 0; bytes < kTaskBytes && pages.size() < kTaskPages && !writing.file;) {
    absl::StatusOr<std::optional<Page>> page = writing.pages();
    if (!page.ok()) return End(page.status(), nullptr);
    if (std::optional<Page>& more = *page) {
      bytes += more->payload.size();
      pages.push_back(*std::move(more));
    } else {
      writing.file = std::make_shared<v1::CheckpointFile>();
    }
  }
  output_.tasks.push_back({Task::kWrite});
  output_.tasks.back().write = [pages = std::move(pages), writer = writing.writer,
                                file = writing.file] {
    for (const Page& page : pages) GW_RETURN_IF_ERROR(writer->Append(page));
    if (!file) return absl::OkStatus();
    GW_ASSIGN_OR_RETURN(*file, writer->Close());
    return absl::OkStatus();
  };
}

void Saver::TaskDone(const Task& task) {
  if (!writing_) return;
  if (task.status.ok() && !writing_->file) {
    WriteMore(*writing_);
  } else {
    End(task.status, writing_->file.get());
  }
  Serve();
}

void Saver::End(const absl::Status& status, const v1::CheckpointFile* file) {
  v1::Answer& result = results_[step_.value_or(0)];
  if (status.ok()) *result.mutable_file() = *file;
  result.set_error(std::string(status.message()));
  if (results_.size() > kResultsKept) results_.erase(results_.begin());
  writing_.reset();
}

}  // namespace gradwire::pserver
