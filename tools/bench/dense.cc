#include "tools/bench/dense.h"

#include <algorithm>

#include "common/plan/codec.h"
#include "common/plan/transpiler.h"
#include "common/tensor/buffer_pool.h"
#include "tools/bench/bench_worker.h"

namespace gradwire {

absl::StatusOr<Figures> RunDenseBench(int64_t bytes, const JobOptions& job, const Timing& timing,
                                      const SessionOptions& cluster,
                                      const collective::Group& world) {
  const int64_t count = bytes / sizeof(float);
  v1::Program program;
  program.add_parameters()->set_name("weights");
  program.mutable_parameters(0)->add_shape(count);
  TranspileOptions transpile{.pservers = int(cluster.endpoints.size()),
                             .block_bytes = job.block_bytes,
                             .relaxed = job.mode != "sync"};
  GW_ASSIGN_OR_RETURN(transpile.compression, ParseCompression(job.compression));
  GW_ASSIGN_OR_RETURN(v1::Plan plan, Transpile(program, transpile));
  GW_ASSIGN_OR_RETURN(const Floats weights, AllocateHost(count));
  // The gradient lies where the native trainer's do.
  BufferPool pool(job.transport == "auto" ? BufferPool::kShareable : BufferPool::kPrivate);
  GW_ASSIGN_OR_RETURN(const Floats gradient, pool.Take(count));
  std::fill_n(gradient.get(), count, 1.0f);
  wire::Commit commit;
  commit.set_weight(1);
  // With a power of two, the sums are exact.
  constexpr float kRate = 1.0f / 128;
  commit.mutable_hyperparameters()->add_groups()->mutable_sgd()->set_lr(kRate);

  BenchWorker trainer(job, cluster, {std::move(plan), {weights.get()}});
  Worker& worker = trainer.worker;
  GW_RETURN_IF_ERROR(worker.Start());
  GW_ASSIGN_OR_RETURN(Figures figures, TimeSteps("dense", timing, world, [&](int) {
                        return trainer.Step(commit, [&] { worker.Push(0, gradient.get()); });
                      }));
  if (world.rank() == 0) {
    figures["size"] = bytes;
    figures["servers"] = cluster.endpoints.size();
    figures["sync"] = job.mode == "sync";
    figures["compression"] = job.compression;
    GW_RETURN_IF_ERROR(worker.state().ReadPlane({0, 0, {weights.get(), size_t(count)}}).status());
    const float expected =
        -kRate *
        std::min<int64_t>(1 << 24, int64_t{world.size()} * (1 + timing.warmup + timing.steps));
    if (std::count(weights.get(), weights.get() + count, expected) != count)
      return absl::InternalError("the weights are wrong");
  }
  GW_RETURN_IF_ERROR(worker.Finish());
  return figures;
}

}  // namespace gradwire
