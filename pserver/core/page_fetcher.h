// Both ends of FetchPages, by which state goes from one pserver to another.

#pragma once

#include <deque>
#include <map>

#include "pserver/core/effects.h"
#include "pserver/storage/partition.h"

namespace gradwire::pserver {

// Returns the pages that a request asks for, or nothing unless the partition has them all.
std::optional<std::vector<Page>> PagesToServe(Partition& partition, const wire::FetchPages& fetch);

// Fetches blocks and buckets into a partition, from several pservers at once and with a few
// requests under way to each.
class PageFetcher {
 public:
  // What is to be fetched from one partition, and the pservers that have a copy of that.
  struct Order {
    std::vector<wire::Layout::Pserver> holders;
    std::vector<const v1::Block*> blocks;
    // Each is a table and a bucket.
    std::vector<std::pair<uint32_t, uint32_t>> buckets;
  };

  struct Setup {
    // These three must outlive it.
    Partition& partition;
    Outbox& outbox;
    const wire::Roster& roster;
    uint64_t generation = 0;
    uint64_t version = 0;
    // Whether a stream that breaks is opened again, to the next holder if there is one.
    bool retries = false;
  };

  // Begins at once.
  PageFetcher(const Setup& setup, const std::vector<Order>& orders, absl::Time now);

  // An event of the stream for the order at this index: a frame, or why the stream has ended.
  void Fetched(absl::Time now, uint32_t index, const absl::StatusOr<Frame>& frame);
  // Gives up if an order has made no progress for longer than `patience`.
  void Tick(absl::Time now, absl::Duration patience);

  // It is set once the fetching has ended. NOT_FOUND means that all the holders of some order have
  // said that they lack the state.
  const std::optional<absl::Status>& result() const { return result_; }
  uint64_t bytes() const { return bytes_; }
  // Counts the requests that have not been answered.
  size_t pieces_left() const;

 private:
  struct Source {
    // The first is the one that is being asked.
    std::deque<wire::Layout::Pserver> holders;
    std::deque<wire::FetchPages> waiting;
    // By id.
    std::map<uint64_t, wire::FetchPages> asked;
    bool connected = false;
    // When the stream was opened or last answered, and when any holder last answered.
    absl::Time heard_at;
    absl::Time progress_at;
    std::string last_error = "it has fallen silent";
  };

  void Ask(absl::Time now, uint32_t index);
  absl::Status Store(Source& source, const wire::FetchPages& request,
                     const wire::Response& response, const Payload& payload);
  // The source's stream is of no further use.
  void Break(Source& source, absl::string_view why);
  void GiveUp(const Source& source);

  const Setup setup_;
  std::vector<Source> sources_;
  uint64_t last_id_ = 0;
  uint64_t bytes_ = 0;
  std::optional<absl::Status> result_;
};

}  // namespace gradwire::pserver
