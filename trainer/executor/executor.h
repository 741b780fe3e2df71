#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "absl/types/span.h"
#include "common/tensor/buffer_pool.h"
#include "proto/program.pb.h"
#include "trainer/executor/embeddings.h"
#include "trainer/executor/schedule.h"

namespace gradwire {

struct ExecutorOptions {
  // The most samples in a batch, unless it was made with more room.
  int64_t max_rows = 1;
  Loss loss = Loss::kCrossEntropy;
  // If set, batch normalization is over the global batch. It adds up the values of all trainers.
  std::function<absl::Status(absl::Span<double>)> all_reduce;
  // Needed if the program has tables.
  ReadRows read_rows;
  // Of activations and of products' inputs: float32 or bf16.
  DType precision = DType::kFloat32;
  // The weights are updated where the device has them, so no gradient comes down to the host.
  bool updates_on_device = false;
  // Pservers on this host are to read the gradients where the passes leave them.
  bool shares_gradients = false;
  // Waits for each kernel of a training pass, and times it.
  bool profile = false;
  // The batches have weights, which multiply the samples' losses.
  bool weighted = false;
};

// Runs a program on a back end. Spans and pointers are host memory unless a comment says otherwise.
// The first pass of each kind at each batch size prepares its kernels; later ones allocate no
// tensor.
class Executor {
 public:
  enum Pass { kTrain, kEvaluate, kPredict };

  struct Result {
    // Over the samples; 0 for kPredict.
    double loss_sum = 0;
    // Empty for kTrain. Valid until the next pass.
    absl::Span<const float> output;
  };

  // `backend` must outlive it. The program's initial values are not used.
  static absl::StatusOr<std::unique_ptr<Executor>> Create(v1::Program program, Backend& backend,
                                                          ExecutorOptions options);

  // Copies may still be using its memory.
  ~Executor() { backend_.Synchronize().IgnoreError(); }

  const v1::Program& program() const { return program_; }
  const ReadRows& read_rows() const { return options_.read_rows; }

  // It stays where it is for the executor's life, and starts as zeros.
  absl::Span<float> parameter(int index) const { return parameters_[index].span(); }
  // Call one of these after writing to parameters, between passes. The values start on their way to
  // the device, and must stay as they are until the next Forward returns.
  void AllParametersChanged();
  void ParameterChanged(int index, size_t offset, size_t count);
  // Or until this does.
  absl::Status AwaitParameters() { return backend_.Synchronize(); }

  // For `updates_on_device`: where the device has a parameter, and a copy of them all to the host.
  float* parameter_on_device(int index) const { return parameters_[index].device.get(); }
  absl::Status DownloadParameters();

  // With room for this many samples, or else for `max_rows`.
  absl::StatusOr<Batch> NewBatch(std::optional<int64_t> rows = std::nullopt);

  // Starts the next pass's samples on their way to the device, beside the work that is under way.
  void Preload(Batch& batch);

  // `batch` has been through an IdPreparer, and must stay as it is until the next pass. For kTrain
  // it may have no samples, and then the two passes only take part in the all-reduces.
  // With `before_use`, a parameter's values are needed only once that has returned for it, and it
  // may call ParameterChanged for those that have not been used yet.
  using BeforeUse = std::function<absl::Status(int parameter)>;
  absl::StatusOr<Result> Forward(const Batch& batch, Pass pass,
                                 const BeforeUse& before_use = nullptr);

  // These follow a Forward for kTrain. The others are frozen, unused or without samples.
  bool Contributes(int parameter) const;
  // Calls `on_contribution`, perhaps on another thread, once a parameter is read no more, and then
  // again as more of its gradient or new value reaches the host. The first `ready` values are
  // there, and stay valid until the next kTrain. With `updates_on_device` the values are device
  // memory, for later work on the stream, and Backward waits for nothing.
  using OnContribution = std::function<void(int parameter, const float* values, size_t ready)>;
  absl::Status Backward(const OnContribution& on_contribution);
  // After Backward, and valid until the next pass.
  absl::StatusOr<std::vector<Rows>> RowGradients();

  // With `profile`: the times of the training passes' kernels, as JSON Lines.
  std::string Profile() const;

 private:
  // A tensor on the host and on the device: the same memory, if the back end allows.
  struct Mirror {
    Floats host;
    Floats device;
    size_t size = 0;

    absl::Span<float> span() const { return {host.get(), size}; }
  };

  struct Prepared {
    Schedule schedule;
    // By buffer, for the constants and what the host computes.
    std::map<int, Mirror> mirrors;
  };

  Executor(v1::Program program, Backend& backend, ExecutorOptions options)
      : program_(std::move(program)),
        backend_(backend),
        options_(std::move(options)),
        embeddings_(program_) {}
  absl::Status AllocateTensors();
  absl::StatusOr<Mirror> AllocateMirror(size_t size, absl::string_view what, bool on_host = true);
  absl::StatusOr<Mirror> AllocateContribution(size_t size, absl::string_view what);
  void Upload(const Mirror& mirror, size_t offset, size_t count);
  absl::StatusOr<Prepared> Prepare(Pass pass, int64_t rows);
  const Graph& graph() const { return prepared_->schedule.graph; }
  absl::Status Feed();
  void UploadSamples(const Batch& batch, void (Backend::*upload)(float*, const float*, size_t));
  float* OnHost(int buffer) const;
  float* OnDevice(int buffer) const;
  // A buffer on the host: in place, or downloaded into `staging`. It waits for the stream.
  absl::StatusOr<float*> Fetch(int buffer, Mirror& staging);
  absl::Status Run(size_t index);
  absl::Status AwaitInputs(size_t index, const BeforeUse& before_use);
  absl::Status AllReduce(int buffer);
  void HandOver(int parameter, const OnContribution& on_contribution);

  const v1::Program program_;
  Backend& backend_;
  const ExecutorOptions options_;
  std::vector<Mirror> parameters_, contributions_;
  BufferPool shareable_{BufferPool::kShareable};
  // The floats of one sample, in each input and then in the labels.
  std::vector<size_t> sample_floats_;
  Mirror output_, sums_, lookup_gradient_;
  Embeddings embeddings_;

  // They share the arena.
  std::map<std::pair<Pass, int64_t>, Prepared> all_prepared_;
  Floats arena_;
  size_t arena_size_ = 0;

  // Of the pass under way.
  Pass pass_ = kTrain;
  Prepared* prepared_ = nullptr;
  const Batch* batch_ = nullptr;
  KernelArgs args_;
};

}  // namespace gradwire
