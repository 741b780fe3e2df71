#pragma once

#include <atomic>
#include <map>
#include <string>

#include "common/base/mutex.h"
#include "common/base/payload.h"
#include "common/base/status.h"
#include "proto/internal/trace.pb.h"

namespace gradwire {

// Of all a job's processes together, and what they take as Timelines at most.
inline constexpr size_t kMaxTraceSpans = 400'000;
inline constexpr size_t kMaxTraceBytes = 16 << 20;

// One process's timeline, and those that others have passed to it. Thread-safe.
class Tracer {
 public:
  // Records its own lifetime, if the tracer is there and has started. `name` must be a literal.
  class Span {
   public:
    Span(Tracer* tracer, const char* name, uint64_t step = 0);
    Span(const Span&) = delete;
    ~Span();

   private:
    Tracer* const tracer_;
    const char* const name_;
    const uint64_t step_;
    const int64_t start_;
  };

  explicit Tracer(const std::string& process) { own_.set_process(process); }

  // It keeps the first spans of a process that is one of `processes`.
  void Start(size_t processes) { room_ = kMaxTraceSpans / processes; }
  bool started() const { return room_ > 0; }

  // All that it has, as wire::Timelines.
  Payload Export() const;
  // Each replaces an earlier one of its process. What is malformed is left out.
  void Import(const Payload& timelines);
  // In Chrome's JSON trace format.
  absl::Status Write(const std::string& path) const;

 private:
  void Add(const char* name, uint64_t step, int64_t start, int64_t end);
  wire::Timelines All() const;

  std::atomic<size_t> room_ = 0;
  mutable Mutex mutex_;
  wire::Timeline own_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, wire::Timeline> others_ ABSL_GUARDED_BY(mutex_);
};

// A trainer's side of --trace.
class TraceFile {
 public:
  // With an empty path it does nothing, and has no tracer.
  static absl::StatusOr<TraceFile> Open(const std::string& path, uint32_t trainer,
                                        size_t processes);

  const std::shared_ptr<Tracer>& tracer() const { return tracer_; }
  // Only trainer 0 does.
  absl::Status Write() const;

 private:
  std::string path_;
  std::shared_ptr<Tracer> tracer_;
};

}  // namespace gradwire
