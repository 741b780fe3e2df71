#include "common/trace/tracer.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "common/base/file.h"

namespace gradwire {
namespace {

// The wall clock, which machines have in common.
int64_t Now() { return absl::ToUnixMicros(absl::Now()); }

uint32_t ThreadNumber() {
  static std::atomic<uint32_t> threads = 0;
  thread_local const uint32_t number = ++threads;
  return number;
}

bool IsWellFormed(const wire::Timeline& t) {
  const int count = t.span_names_size();
  return t.threads_size() == count && t.starts_size() == count && t.lengths_size() == count &&
         t.steps_size() == count &&
         std::all_of(t.span_names().begin(), t.span_names().end(),
                     [&](uint32_t name) { return name < static_cast<size_t>(t.names_size()); });
}

std::string Quoted(const std::string& text) {
  constexpr size_t kMaxName = 100;
  return nlohmann::json(text.substr(0, kMaxName))
      .dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

// A thread's number is made unique in the job, as a viewer expects.
std::string EventsOf(const wire::Timeline& timeline, int process, uint64_t origin) {
  std::string text =
      absl::StrFormat(R"({"ph": "M", "name": "process_name", "pid": %d, "args": {"name": %s}})",
                      process, Quoted(timeline.process()));
  std::vector<std::string> names;
  for (const std::string& name : timeline.names()) names.push_back(Quoted(name));
  for (int i = 0; i < timeline.span_names_size(); ++i) {
    absl::StrAppendFormat(
        &text,
        ",\n"
        R"({"ph": "X", "name": %s, "pid": %d, "tid": %d, "ts": %d, "dur": %d%s})",
        names[timeline.span_names(i)], process, process * 10'000 + timeline.threads(i) % 10'000,
        timeline.starts(i) - origin, timeline.lengths(i),
        timeline.steps(i) == 0 ? ""
                               : absl::StrCat(R"(, "args": {"step": )", timeline.steps(i), "}"));
  }
  return text;
}

}  // namespace

Tracer::Span::Span(Tracer* tracer, const char* name, uint64_t step)
    : tracer_(tracer != nullptr && tracer->started() ? tracer : nullptr),
      name_(name),
      step_(step),
      start_(tracer_ != nullptr ? Now() : 0) {}

Tracer::Span::~Span() {
  if (tracer_ != nullptr) tracer_->Add(name_, step_, start_, Now());
}

void Tracer::Add(const char* name, uint64_t step, int64_t start, int64_t end) {
  MutexLock lock(mutex_);
  if (static_cast<size_t>(own_.starts_size()) >= room_) return;
  if (static_cast<size_t>(own_.starts_size()) + 1 == room_) name = "the trace is full";
  const int index =
      std::find(own_.names().begin(), own_.names().end(), name) - own_.names().begin();
  if (index == own_.names_size()) own_.add_names(name);
  own_.add_span_names(index);
  own_.add_threads(ThreadNumber());
  own_.add_starts(start);
  own_.add_lengths(std::max<int64_t>(0, end - start));
  own_.add_steps(step);
}

wire::Timelines Tracer::All() const {
  MutexLock lock(mutex_);
  wire::Timelines all;
  if (started()) *all.add_timelines() = own_;
  for (const auto& [process, timeline] : others_) *all.add_timelines() = timeline;
  return all;
}

Payload Tracer::Export() const {
  Payload payload;
  payload.AppendCopy(All().SerializeAsString());
  return payload;
}

void Tracer::Import(const Payload& timelines) {
  if (timelines.size() == 0 || timelines.size() > kMaxTraceBytes) return;
  std::string bytes(timelines.size(), 0);
  PayloadReader(timelines).CopyTo(bytes.data(), bytes.size());
  wire::Timelines given;
  if (!given.ParseFromString(bytes)) return;
  MutexLock lock(mutex_);
  for (const wire::Timeline& timeline : given.timelines()) others_.erase(timeline.process());
  size_t held = 0;
  for (const auto& [process, timeline] : others_) held += timeline.ByteSizeLong();
  for (wire::Timeline& timeline : *given.mutable_timelines()) {
    held += timeline.ByteSizeLong();
    if (held <= kMaxTraceBytes && IsWellFormed(timeline))
      others_[timeline.process()].Swap(&timeline);
  }
}

absl::Status Tracer::Write(const std::string& path) const {
  const wire::Timelines all = All();
  uint64_t origin = UINT64_MAX;
  for (const wire::Timeline& timeline : all.timelines()) {
    for (const uint64_t start : timeline.starts()) origin = std::min(origin, start);
  }
  return StreamFileAtomically(path, [&](const WriteBytes& write) {
    GW_RETURN_IF_ERROR(write(R"({"displayTimeUnit": "ms", "traceEvents": [)"));
    for (int i = 0; i < all.timelines_size(); ++i)
      GW_RETURN_IF_ERROR(
          write((i == 0 ? "\n" : ",\n") + EventsOf(all.timelines(i), i + 1, origin)));
    return write("\n]}\n");
  });
}

absl::StatusOr<TraceFile> TraceFile::Open(const std::string& path, uint32_t trainer,
                                          size_t processes) {
  TraceFile file;
  if (path.empty()) return file;
  if (trainer == 0) {
    GW_RETURN_IF_ERROR(Annotate(CheckWritable(path), "--trace"));
    file.path_ = path;
  }
  file.tracer_ = std::make_shared<Tracer>(absl::StrCat("trainer ", trainer));
  file.tracer_->Start(processes);
  return file;
}

absl::Status TraceFile::Write() const {
  return path_.empty() ? absl::OkStatus() : Annotate(tracer_->Write(path_), "--trace");
}

}  // namespace gradwire
