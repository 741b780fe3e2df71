#include "tools/bench/sparse.h"

#include <algorithm>
#include <future>
#include <random>

#include "absl/random/zipf_distribution.h"
#include "common/base/clock.h"
#include "common/base/thread_pool.h"
#include "common/rows/id_set.h"
#include "common/rows/pooling.h"
#include "common/tensor/scratch.h"
#include "tools/bench/bench_worker.h"
#include "trainer/job/recipe.h"

namespace gradwire {
namespace {

using Ids = std::vector<uint64_t>;

// The commonest id has rank 0. They are scattered over the table.
uint64_t IdOfRank(const SparseBench& bench, uint64_t rank) {
  return rank % bench.rows * 2'654'435'761 % bench.rows;
}

std::vector<Ids> DrawBatches(const SparseBench& bench, int rank) {
  constexpr size_t kBatches = 64;
  std::mt19937_64 random(rank);
  absl::zipf_distribution<uint64_t> zipf(std::max<int64_t>(1, bench.rows - 1),
                                         bench.zipf > 0 ? bench.zipf : 2);
  std::vector<Ids> batches(kBatches, Ids(bench.ids));
  for (Ids& batch : batches) {
    for (uint64_t& id : batch) id = IdOfRank(bench, bench.zipf > 0 ? zipf(random) : random());
  }
  return batches;
}

// It works as a trainer does: another thread prepares the next ids, and in async mode reads their
// rows.
class SparseTrainer {
 public:
  SparseTrainer(const SparseBench& bench, const Recipe& recipe, BenchWorker& steps)
      : width_(bench.width), reads_ahead_(bench.job.mode == "async"), steps_(steps) {
    commit_.set_weight(1);
    commit_.set_rows(true);
    *commit_.mutable_hyperparameters() = recipe.HyperparametersAt(1);
  }

  // For the next step.
  absl::Status Prepare(const Ids& ids) {
    Prepared& next = prepared_[1 - current_];
    next.distinct.Index(ids, next.positions);
    return reads_ahead_ ? Read(next) : absl::OkStatus();
  }

  absl::Status Step(const Ids& following) {
    current_ = 1 - current_;
    const auto task =
        std::make_shared<std::packaged_task<absl::Status()>>([&] { return Prepare(following); });
    std::future<absl::Status> prepared = task->get_future();
    loader_.Schedule([task] { (*task)(); });
    absl::Status status = Train(prepared_[current_]);
    status.Update(prepared.get());
    return status;
  }

 private:
  struct Prepared {
    IdSet distinct;
    std::vector<uint32_t> positions;
    Scratch values;
  };

  absl::Status Read(Prepared& batch) {
    GW_RETURN_IF_ERROR(batch.values.Resize(batch.distinct.ids().size() * width_));
    return steps_.worker.store().ReadRows({{0, batch.distinct.ids(), batch.values.data()}}, true);
  }

  absl::Status Train(Prepared& batch) {
    if (!reads_ahead_) GW_RETURN_IF_ERROR(Read(batch));
    GW_RETURN_IF_ERROR(gradients_.Resize(batch.values.span().size()));
    GW_RETURN_IF_ERROR(spread_.Resize(batch.positions.size() * width_));
    const Bags bags{width_, batch.positions};
    PoolRows(bags, batch.values.data(), spread_.data());
    std::fill_n(gradients_.data(), gradients_.span().size(), 0.0f);
    AddRowGradients(bags, batch.values.data(), spread_.data(), gradients_.data());
    return steps_.Step(commit_, [&] {
      steps_.worker.PushRows({{0, batch.distinct.ids(), gradients_.span()}});
    });
  }

  const size_t width_;
  const bool reads_ahead_;
  BenchWorker& steps_;
  wire::Commit commit_;
  Prepared prepared_[2];
  int current_ = 0;
  Scratch spread_, gradients_;
  ThreadPool loader_{1};
};

// The commoner ids come first, as they tend to in training. Returns each step's time in ms.
absl::StatusOr<std::vector<double>> Fill(const SparseBench& bench, const collective::Group& world,
                                         SparseTrainer& trainer) {
  std::vector<double> ms;
  const auto fresh = [&](int64_t round) {
    const int64_t first = round + bench.ids * world.rank();
    Ids ids(std::clamp<int64_t>(bench.rows - first, 0, bench.ids));
    for (size_t i = 0; i < ids.size(); ++i) ids[i] = IdOfRank(bench, first + i);
    return ids;
  };
  GW_RETURN_IF_ERROR(trainer.Prepare(fresh(0)));
  for (int64_t round = 0; round < bench.rows;) {
    const Ids following = fresh(round += bench.ids * world.size());
    const double start = MonotonicSeconds();
    GW_RETURN_IF_ERROR(trainer.Step(following));
    ms.push_back(1e3 * (MonotonicSeconds() - start));
  }
  return ms;
}

absl::Status AddTableFigures(const SparseBench& bench, const Recipe& recipe,
                             const WholeState& state, Figures& figures) {
  GW_ASSIGN_OR_RETURN(const auto counts, state.CountRows());
  int64_t rows = 0;
  for (const std::vector<v1::TableCount>& pserver : counts) rows += pserver[0].rows();
  if (rows != bench.rows) return absl::InternalError(absl::StrCat("the table has ", rows, " rows"));
  figures["servers"] = counts.size();
  figures["sync"] = bench.job.mode == "sync";
  figures["optimizer"] = bench.job.optimizer;
  figures["items_per_s"] = std::round(1e3 * bench.ids * figures["workers"].get<int>() /
                                      figures["mean_ms"].get<double>());
  figures["rows"] = rows;
  figures["values_and_state_mib"] = rows * bench.width * (1 + recipe.tables()[0].states) * 4 >> 20;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Figures> RunSparseBench(const SparseBench& bench, const Timing& timing,
                                       const SessionOptions& cluster,
                                       const collective::Group& world) {
  v1::Program program;
  v1::Table& table = *program.add_tables();
  table.set_name("table");
  table.set_width(bench.width);
  table.set_uniform(0.01f);
  GW_ASSIGN_OR_RETURN(const Recipe recipe, Recipe::Create(bench.job, program, 1));
  GW_ASSIGN_OR_RETURN(v1::Plan plan, Transpile(program, {.pservers = int(cluster.endpoints.size()),
                                                         .relaxed = bench.job.mode != "sync",
                                                         .table_optimizers = recipe.tables()}));
  const std::vector<Ids> batches = DrawBatches(bench, world.rank());
  // The Worker goes first, since it reads the trainer's memory.
  std::optional<SparseTrainer> trainer;
  BenchWorker steps(bench.job, cluster, {std::move(plan)});
  GW_RETURN_IF_ERROR(steps.worker.Start());
  GW_ASSIGN_OR_RETURN(std::vector<double> fill,
                      Fill(bench, world, trainer.emplace(bench, recipe, steps)));
  GW_RETURN_IF_ERROR(trainer->Prepare(batches[0]));
  GW_ASSIGN_OR_RETURN(Figures figures, TimeSteps("sparse", timing, world, [&](int index) {
                        return trainer->Step(batches[(index + 1) % batches.size()]);
                      }));
  if (world.rank() == 0) {
    GW_RETURN_IF_ERROR(AddTableFigures(bench, recipe, steps.worker.state(), figures));
    // The first steps also get the buffers' memory.
    if (fill.size() > 4) fill.erase(fill.begin(), fill.begin() + 2);
    std::sort(fill.begin(), fill.end());
    figures["fill_median_ms"] = Rounded(fill[fill.size() / 2]);
    figures["fill_max_ms"] = Rounded(fill.back());
  }
  GW_RETURN_IF_ERROR(steps.worker.Finish());
  return figures;
}

}  // namespace gradwire
