#pragma once

#include <memory>
#include <vector>

#include "trainer/api/id_list.h"
#include "trainer/client/parameter_store.h"

namespace gradwire {

// What a program asks of one table.
struct RowLookup {
  size_t table = 0;
  // They may repeat.
  absl::Span<const uint64_t> ids;
  // Unless it is set, an id that has no row yet reads as zeros.
  bool training = true;
  // Room for a row for each id. A lookup that is only announced needs none.
  absl::Span<float> values;
};

// Serves a program's lookups with as few exchanges as it can, and keeps the rows that it has read
// ahead until a lookup of the very same ids takes them. One exchange is under way at most, so a
// pserver never has more than one message of rows waiting for this trainer.
//
// The lookups that it is given fit their tables. After an error it is of no more use.
class RowReader {
 public:
  // The ids of each of a call's lookups, which their gradients need.
  using IdLists = std::vector<std::shared_ptr<IdList>>;

  // `store` and `plan` must outlive it. Unless it `reads_ahead`, no row outlasts a round.
  RowReader(ParameterStore& store, const v1::Plan& plan, bool reads_ahead)
      : store_(store), plan_(plan), reads_ahead_(reads_ahead) {}

  // Begins these lookups, and returns at once. If that takes an exchange, it also reads the rows of
  // the `guesses`, which are lookups that may follow. Those are kept until the next exchange that a
  // lookup needs, and never beyond a round.
  IdLists Begin(absl::Span<const RowLookup> lookups, absl::Span<const RowLookup> guesses);
  // Goes on with them, and returns whether they have their values. It gives up once the pservers
  // have taken longer than `patience` for an exchange, and must then be called again.
  absl::StatusOr<bool> EndWithin(absl::Duration patience);

  // Announces lookups of this step or the next. If it reads ahead, it asks for their rows.
  absl::Status Prefetch(absl::Span<const RowLookup> lookups);
  // Finds the distinct ids of the announced lookups, for a caller that would otherwise only wait.
  void IndexAnnounced();

  // Comes before each commit. It waits for the exchange, and drops what would become too old.
  absl::Status BeforeRound(bool is_step);
  // Waits for the exchange, and drops all that has been read or announced.
  absl::Status Clear();

 private:
  struct Read {
    uint32_t table = 0;
    bool training = true;
    std::shared_ptr<IdList> ids;
    bool is_guess = false;
    // Whether a step has been committed since it was announced.
    bool is_old = false;
    // One for each distinct id, once it `has_rows`.
    RawVector<float> rows;
    bool has_rows = false;
  };
  using Reads = std::vector<std::shared_ptr<Read>>;

  static std::shared_ptr<Read> NewRead(const RowLookup& lookup);
  // Removes the read that serves this lookup from `ahead_`. It is null if there is none.
  std::shared_ptr<Read> TakeAhead(const RowLookup& lookup);
  // Begins an exchange for the first of the reads that lack rows, and for those of the others that
  // fit the same messages.
  absl::Status BeginExchange(const Reads& reads);
  absl::Status EndExchange();

  ParameterStore& store_;
  const v1::Plan& plan_;
  const bool reads_ahead_;
  // The reads that no lookup has taken yet, with the oldest first.
  Reads ahead_;
  // The reads of the lookups that have begun, and where the values of each go.
  Reads wanted_;
  std::vector<float*> destinations_;
  // The exchange that is under way, if there is one, and the reads that it serves.
  Reads exchanged_;
  std::unique_ptr<PendingRows> exchange_;
};

}  // namespace gradwire
