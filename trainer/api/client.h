// The pservers for a program that computes its own gradients. docs/client.md has an example.

#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "common/transport/access_options.h"
#include "proto/plan.pb.h"

namespace gradwire {

class ClientCore;

struct ClientOptions {
  enum Mode { kSync, kAsync, kSsp, kGeo };

  // With all that the launcher's variables describe.
  static absl::StatusOr<ClientOptions> FromEnvironment();

  // With none, the updates are applied in this process.
  std::vector<std::string> endpoints;
  int trainer = 0;
  int trainers = 1;
  absl::Duration timeout = absl::Seconds(60);

  // The rest must be the same on every trainer, and means what the job flags do.
  Mode mode = kSync;
  uint64_t staleness = 1;
  uint64_t seed = 0;
  int64_t block_bytes = 512 << 10;

  // Polled while there are pservers, from another thread or within the Client's calls. An error
  // fails the job.
  std::function<absl::Status()> interruption;
  // For the updates, if there are no pservers or the mode is geo.
  int threads = 1;

  // As the flags of the same names. With a checkpoint to resume from, `steps()` does not start at
  // 0.
  std::optional<std::string> checkpoint_dir;
  std::optional<int64_t> checkpoint_every;
  std::optional<std::string> continue_from;
  std::optional<int> replicas;
  // Likewise. With a trace, trainer 0 also logs where its steps' time has gone.
  std::string transport = "auto";
  std::string compression = "none";
  std::string trace;
  AccessOptions access;
  // Holds any other option that docs/options.md marks for scripts, with the value as its flag would
  // take it: `others["table_memory"] = "8GB"`. An entry beats the field of the same name.
  std::map<std::string, std::string> others;
};

// What is trained. Each `group` is an index into the hyperparameters' optimizers.
struct ClientModel {
  struct Tensor {
    std::string name;
    // The client keeps this memory up to date, so it must outlive the client. Trainer 0's values
    // are the first.
    absl::Span<float> values;
    uint32_t group = 0;
  };
  struct Table {
    // Its `optimizer` and `lr` are not used.
    v1::Table table;
    uint32_t group = 0;
  };

  std::vector<Tensor> tensors;
  std::vector<Table> tables;
  v1::Hyperparameters hyperparameters;
};

// A step is any pushes, and then Wait. Tensors and tables go by their positions in the model. Use
// it from one thread at a time. After an error, either the job has `failed()`, or the call's
// arguments were wrong and nothing has changed. DATA_LOSS means that another process has been
// restarted: the program should exit with status 75, to be started again too. CANCELLED from Wait
// or CatchUp may mean that a pserver was told to stop, and that the job has ended with a
// checkpoint.
class Client {
 public:
  // Returns once every trainer has joined, with trainer 0's values in the tensors.
  static absl::StatusOr<std::unique_ptr<Client>> Connect(const ClientOptions& options,
                                                         ClientModel model);
  // Unless it has finished, this fails the job.
  ~Client();

  // The gradient must stay as it is until Wait returns. It starts on its way at once, unless it is
  // small enough to wait for more. A second one replaces the first.
  absl::Status Push(size_t tensor, absl::Span<const float> gradient);

  // The ids may repeat and come in any order, and `values` and `gradients` have a row for each.
  // Unless `training`, an id that has no row yet reads as zeros.
  absl::Status PullRows(size_t table, absl::Span<const uint64_t> ids, absl::Span<float> values,
                        bool training = true);
  // They are copied, and all of a step's are added up.
  absl::Status PushRows(size_t table, absl::Span<const uint64_t> ids,
                        absl::Span<const float> gradients);

  // For this step and the later ones. A group keeps its kind of optimizer.
  absl::Status SetHyperparameters(const v1::Hyperparameters& hyperparameters);

  // Ends the step, and returns when the tensors have their new values. `weight` is as in
  // Hyperparameters.average. What no trainer has pushed stays as it is.
  absl::Status Wait(float weight = 1);
  // The job's in sync and geo, and otherwise this trainer's.
  uint64_t steps() const;

  // Calls `visit` with all the ids and rows of a table, a page at a time.
  using VisitRows = std::function<void(absl::Span<const uint64_t>, absl::Span<const float>)>;
  absl::Status ForEachRow(size_t table, const VisitRows& visit);

  // In sync and geo, sits out the others' steps until each of them has called this too or finished.
  // In a relaxed mode, waits until each has finished or made as many steps as this one. Either way
  // the tensors are then up to date.
  absl::Status CatchUp();

  // Returns once every trainer has finished. In sync and geo it sits out their further steps. With
  // fp16 or bf16, only now do the tensors get their exact values.
  absl::Status Finish();
  // Fails the job, and tells the others why.
  void Abort(const std::string& reason);
  bool failed() const;

 private:
  explicit Client(std::unique_ptr<ClientCore> core);

  const std::unique_ptr<ClientCore> core_;
};

}  // namespace gradwire
