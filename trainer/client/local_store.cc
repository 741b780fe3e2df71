#include "trainer/client/local_store.h"

#include <algorithm>
#include <numeric>

#include "common/base/thread_pool.h"
#include "common/optimizer/hyperparameters.h"
#include "common/tensor/host_memory.h"

namespace gradwire {
namespace {

class LocalStore : public ParameterStore {
 public:
  LocalStore(v1::TrainerProgram program, std::vector<float*> tensors, int threads)
      : program_(std::move(program)), tensors_(tensors.size()), pool_(threads - 1) {
    for (size_t i = 0; i < tensors.size(); ++i) tensors_[i].weights = tensors[i];
    for (const v1::Block& block : program_.blocks()) tensors_[block.tensor()].size += block.size();
  }

  absl::Status Start() override { return absl::OkStatus(); }
  void Push(uint32_t tensor, const float* gradient) override {
    tensors_[tensor].gradient = gradient;
  }
  void Commit(v1::Commit commit) override { commit_ = std::move(commit); }
  absl::Status Finish() override { return status_; }
  void Abort(const absl::Status& cause) override { status_.Update(cause); }

  absl::StatusOr<v1::StepTotals> AwaitStep(const OnBlock& on_block) override {
    ++step_;
    if (status_.ok()) status_ = Update();
    GW_RETURN_IF_ERROR(status_);
    if (on_block) std::for_each(program_.blocks().begin(), program_.blocks().end(), on_block);
    v1::StepTotals totals;
    totals.set_loss_sum(commit_.loss_sum());
    totals.set_samples(commit_.samples());
    return totals;
  }

 private:
  struct Tensor {
    float* weights = nullptr;
    size_t size = 0;
    const float* gradient = nullptr;
    std::array<Floats, kMaxSlots> slots;
    uint64_t updates = 0;
  };

  bool IsOptimized(uint32_t tensor) const {
    return tensors_[tensor].gradient != nullptr &&
           program_.tensors(tensor).rule() == v1::TensorSpec::RULE_OPTIMIZE;
  }

  WeightedGradient GradientOf(const v1::Block& block) const {
    const bool unit = commit_.hyperparameters().average() && commit_.weight() > 0;
    return {tensors_[block.tensor()].gradient + block.offset(), unit ? 1 : commit_.weight()};
  }

  double SumOfAllSquares() {
    std::vector<double> sums(program_.blocks_size());
    pool_.ParallelFor(sums.size(), [&](size_t i) {
      const v1::Block& block = program_.blocks(i);
      if (IsOptimized(block.tensor())) sums[i] = SumOfSquares({GradientOf(block)}, block.size());
    });
    return std::accumulate(sums.begin(), sums.end(), 0.0);
  }

  absl::Status Update() {
    const v1::Hyperparameters& hyperparameters = commit_.hyperparameters();
    GW_RETURN_IF_ERROR(ValidateHyperparameters(hyperparameters));
    GW_RETURN_IF_ERROR(CheckSameKinds(std::exchange(previous_, hyperparameters), hyperparameters));
    for (const uint32_t tensor : commit_.absent()) tensors_[tensor].gradient = nullptr;
    const double squares = hyperparameters.clip_norm() > 0 ? SumOfAllSquares() : 0;

    std::vector<UpdateRule> rules(tensors_.size());
    for (size_t i = 0; i < tensors_.size(); ++i) {
      Tensor& tensor = tensors_[i];
      if (!IsOptimized(i)) {
        if (tensor.gradient != nullptr) std::copy_n(tensor.gradient, tensor.size, tensor.weights);
        continue;
      }
      rules[i] = RuleFor(hyperparameters, program_.tensors(i).group(), ++tensor.updates, squares);
      for (size_t slot = 0; slot < rules[i].slots(); ++slot) {
        if (tensor.slots[slot]) continue;
        GW_ASSIGN_OR_RETURN(tensor.slots[slot], AllocateHost(tensor.size));
      }
    }

    std::vector<char> spoiled(program_.blocks_size());
    pool_.ParallelFor(spoiled.size(), [&](size_t i) {
      const v1::Block& block = program_.blocks(i);
      if (!IsOptimized(block.tensor())) return;
      const Tensor& tensor = tensors_[block.tensor()];
      float* weights = tensor.weights + block.offset();
      UpdateBuffers buffers{weights, weights, {}, block.size()};
      const UpdateRule& rule = rules[block.tensor()];
      for (size_t slot = 0; slot < rule.slots(); ++slot)
        buffers.slots[slot] = tensor.slots[slot].get() + block.offset();
      spoiled[i] = !ApplyUpdate(rule, {GradientOf(block)}, buffers);
    });
    const auto first = std::find(spoiled.begin(), spoiled.end(), true);
    if (first == spoiled.end()) return absl::OkStatus();
    const uint32_t index = program_.blocks(first - spoiled.begin()).tensor();
    const bool finite = AllFinite({tensors_[index].gradient, tensors_[index].size});
    return NotFinite(program_.tensors(index).name(), step_,
                     finite ? std::nullopt : std::optional(0));
  }

  const v1::TrainerProgram program_;
  std::vector<Tensor> tensors_;
  ThreadPool pool_;
  v1::Commit commit_;
  v1::Hyperparameters previous_;
  uint64_t step_ = 0;
  absl::Status status_;
};

}  // namespace

std::unique_ptr<ParameterStore> NewLocalStore(v1::TrainerProgram program,
                                              std::vector<float*> tensors, int threads) {
  return std::make_unique<LocalStore>(std::move(program), std::move(tensors), threads);
}

}  // namespace gradwire
