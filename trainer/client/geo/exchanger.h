#pragma once

#include "trainer/client/remote_store.h"

namespace gradwire {

// Carries a geo trainer's exchanges to the pservers, one at a time, while the trainer computes. If
// the job gives up another trainer, it joins the next view, and sends the open exchange again.
class Exchanger {
 public:
  struct Offer {
    // It has an exchange.
    wire::Commit commit;
    // By tensor: the gradient of the exchange's blocks, which must stay until Await returns.
    std::map<uint32_t, const float*> tensors;
    std::vector<OwnedRows> rows;

    std::vector<Rows> RowViews() const;
  };

  // The first two must outlive it. `before_rejoin` must end all other calls of the store.
  Exchanger(RemoteStore& remote, const SessionOptions& cluster, std::function<void()> before_rejoin)
      : remote_(remote), cluster_(cluster), before_rejoin_(std::move(before_rejoin)) {}

  // Call it with each view that the store's Start or Resume returns.
  void BeginView(const wire::ClusterView& view);
  // The view that it has joined by itself since then, if any.
  const std::optional<wire::ClusterView>& rejoined_view() const { return rejoined_view_; }
  // Counts all such views.
  uint64_t rejoins() const { return rejoins_; }

  absl::Status Begin(Offer offer);
  bool is_open() const { return offer_.has_value(); }

  struct Answer {
    wire::StepTotals totals;
    // The new values of the rows that have changed since the last answer.
    std::vector<OwnedRows> rows;
  };
  // Waits until the store's tensors have the open exchange's result.
  absl::StatusOr<Answer> Await();
  // Returns the error that has ended the store, without waiting.
  absl::Status CheckForTrouble();

  // No exchange may be open for these two. The first makes a call of the store, again in each view
  // that it has to join. The second reads all rows of the shared tables.
  absl::Status Retry(absl::FunctionRef<absl::Status()> call);
  absl::StatusOr<std::vector<OwnedRows>> ReadTables();

 private:
  void Send();
  absl::Status Rejoin(const absl::Status& cause);

  RemoteStore& remote_;
  const SessionOptions& cluster_;
  const std::function<void()> before_rejoin_;
  // How many shares the view gives this trainer. The first has all that it offers.
  size_t shares_ = 1;
  std::optional<Offer> offer_;
  std::optional<wire::ClusterView> rejoined_view_;
  uint64_t rejoins_ = 0;
  // The open exchange was applied in a view that has ended, so its totals will never come.
  bool has_missed_totals_ = false;
  // Rows may have changed in such a view.
  bool has_missed_rows_ = false;
};

}  // namespace gradwire
