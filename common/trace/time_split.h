#pragma once

#include <array>
#include <optional>

#include "common/trace/tracer.h"

namespace gradwire {

// Where the time of a trainer's steps goes. It is used from one thread at a time.
class TimeSplit {
 public:
  enum Phase { kData, kCompute, kCommunication, kWaiting, kOutside };

  // The time until its end counts for its phase, but for that of the scopes within it.
  class Scope {
   public:
    Scope(TimeSplit& split, Phase phase, const char* name, uint64_t step);
    ~Scope() { split_.Switch(outer_); }

   private:
    TimeSplit& split_;
    const Phase outer_;
    const Tracer::Span span_;
  };

  // `tracer` may be null. A `local` run has no pservers, so what it waits for is its own work.
  TimeSplit(Tracer* tracer, bool local) : tracer_(tracer), local_(local) {}

  // What a wait for a step's end is called in a trace.
  const char* NameOfWait(Phase phase) const;

  // For v1::Commit: the seconds of data and compute since the last call.
  float TakeBusySeconds();
  // As far as the slowest trainer was busy for longer, this one has waited and not communicated.
  void EndStep(float slowest_busy_seconds);

  // Nothing if there has been no step.
  std::optional<std::string> Describe() const;

 private:
  // Returns the phase before.
  Phase Switch(Phase next);

  Tracer* const tracer_;
  const bool local_;
  Phase phase_ = kOutside;
  double since_ = 0;
  std::array<double, kOutside + 1> seconds_{};
  double busy_taken_ = 0;
  float last_busy_ = 0;
  double lead_ = 0;
  int64_t steps_ = 0;
};

}  // namespace gradwire
