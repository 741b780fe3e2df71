#pragma once

#include <map>
#include <optional>
#include <vector>

#include "common/transport/frame.h"

namespace gradwire {

// Decides which streams to leave unread, so that peers that send bursts at the same time advance
// together. A pserver can update a block only when the last trainer's gradient for it has come. TCP
// shares a link unevenly, and with no pacing the way back would idle until the slowest stream
// caught up. On a fast link, pacing also gets the gradients merged while they are in the cache.
//
// A stream is paused only for one whose last frame has promised another. It is internal to the
// Transport.
class Pacer {
 public:
  // A paused stream brings another frame after this long, so that it is not taken for silent.
  void SetLongestPause(double seconds) { longest_pause_ = seconds; }

  void Received(StreamId stream, const Frame& frame);
  void Forget(StreamId stream) { streams_.erase(stream); }

  struct Change {
    StreamId stream;
    bool paused;
  };
  // Returns the streams that are to be paused or resumed now.
  std::vector<Change> Review(double now);

 private:
  struct Progress {
    // The stream has brought this many bytes since no stream was in a burst.
    size_t bytes = 0;
    bool in_burst = false;
    std::optional<double> paused_since;
    // The stream has waited for the longest pause, and is read until its next frame has come.
    bool excused = false;
  };

  double longest_pause_ = 0;
  std::map<StreamId, Progress> streams_;
};

}  // namespace gradwire
