// Trainer 0's part in beginning a round.

#pragma once

#include <deque>
#include <map>
#include <set>

#include "common/checkpoint/folder.h"
#include "trainer/client/link.h"
#include "trainer/client/parameter_store.h"

namespace gradwire {

// The latest version that every shard can go on with, if there is one.
struct Resumption {
  uint64_t generation = 0;
  uint64_t version = 0;
  // At least one for each shard. If there are several, they hold the same.
  std::vector<uint32_t> links;
};
std::optional<Resumption> FindResumption(const std::vector<Link>& links, uint32_t shards);

// They borrow the contents' memory.
std::vector<Page> InitialPages(const v1::Plan& plan, const std::vector<float*>& tensors,
                               const std::vector<Rows>& rows);

// Asks some copies to Begin, fills them, and asks them to Launch. It knows nothing of streams.
class Founder {
 public:
  struct Target {
    uint32_t link = 0;
    uint32_t shard = 0;
    // Its Roll's.
    uint64_t members = 0;
    // The link of a live copy to fill it from.
    std::optional<uint32_t> source;
  };

  struct Request {
    uint32_t link = 0;
    // With a ticket from kFirstTicket on.
    v1::Question body;
    Payload payload;
  };
  static constexpr uint64_t kFirstTicket = uint64_t{1} << 63;

  struct Job {
    const v1::Plan& plan;
    // Null if it has no checkpoints.
    const CheckpointFolder* folder;
    uint64_t& next_ticket;
  };

  // `pages`, which may be null, go to the targets of their shards. All in `job` must outlive it.
  Founder(Job job, v1::Begin begin, std::vector<Target> targets, PageSource pages);
  Founder(const Founder&) = delete;
  ~Founder() { RemoveMark(); }

  // What can be asked now. An error is that of the pages, or of the folder.
  absl::StatusOr<std::vector<Request>> Advance();
  void Answered(const v1::Answer& answer, const Payload& payload);

  bool Involves(uint32_t link) const;
  const std::vector<Target>& targets() const { return targets_; }
  bool done() const { return phase_ == kLaunching && open_.empty(); }

 private:
  enum Phase { kNew, kBeginning, kLoading, kLaunching };

  struct Read {
    const Target* target = nullptr;
    v1::StatePage page;
  };

  struct Open {
    size_t bytes = 0;
    std::optional<Read> read;
  };

  v1::Question& Add(uint32_t link, Payload payload = {}, std::optional<Read> read = {});
  void PlanReads(const Target& target);
  absl::Status Load();
  void RemoveMark();

  const Job job_;
  v1::Begin begin_;
  const std::vector<Target> targets_;
  PageSource pages_;
  // Each shard and table for which a page has been sent.
  std::set<std::pair<uint32_t, uint32_t>> tables_begun_;
  std::deque<Read> reads_;
  Phase phase_ = kNew;
  bool marked_ = false;
  // By ticket.
  std::map<uint64_t, Open> open_;
  size_t open_bytes_ = 0;
  std::vector<Request> requests_;
};

}  // namespace gradwire
