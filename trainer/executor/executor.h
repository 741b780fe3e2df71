#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "absl/types/span.h"
#include "trainer/executor/schedule.h"

namespace gradwire {

// Runs a program forward and backward on a back end. Every span and pointer here is host memory,
// which stays where it is for the executor's life. The first Forward at each batch size prepares
// its kernels; later ones allocate no tensor.
class Executor {
 public:
  // `backend` must outlive it. A batch has at most `max_rows` samples.
  static absl::StatusOr<std::unique_ptr<Executor>> Create(const v1::Program& program,
                                                          Backend& backend, int64_t max_rows);

  // The shapes are those of `max_rows` samples.
  const Graph& graph() const { return graph_; }
  // The parameters that the output does not depend on, which get no gradient.
  const std::vector<int>& unused_parameters() const { return unused_parameters_; }

  absl::Span<float> input(int index) const { return inputs_[index].span(); }
  absl::Span<float> parameter(int index) const { return parameters_[index].span(); }
  // Call it after writing to parameters.
  void ParametersChanged();

  // Runs on the first `rows` samples of each input, and returns the output.
  absl::StatusOr<absl::Span<const float>> Forward(int64_t rows);

  // To be filled between Forward and Backward.
  absl::Span<float> output_gradient() const { return output_gradient_.span().first(output_size_); }

  // Calls `on_gradient`, perhaps on another thread, as soon as a parameter's gradient is complete
  // and the parameter is read no more. The gradient stays valid until the next Backward.
  using OnGradient = std::function<void(int parameter, const float* gradient)>;
  absl::Status Backward(const OnGradient& on_gradient);

 private:
  // A tensor on the host and on the device: the same memory, if the back end allows.
  struct Mirror {
    Floats host;
    Floats device;
    size_t size = 0;

    absl::Span<float> span() const { return {host.get(), size}; }
  };

  Executor(v1::Program program, Graph graph, Backend& backend);
  absl::Status AllocateTensors();
  absl::StatusOr<Mirror> AllocateMirror(const Graph::Value& value);
  void Upload(const Mirror& mirror, size_t count);
  absl::Status UseSchedule(int64_t rows);
  float* Address(Schedule::Place place) const;
  const KernelArgs& ArgsFor(const Schedule::Step& step);

  const v1::Program program_;
  const Graph graph_;
  Backend& backend_;
  std::vector<int> unused_parameters_;
  std::vector<Mirror> inputs_, parameters_, gradients_;
  // On the host only; their twins are in the arena.
  Mirror output_, output_gradient_;
  size_t output_size_ = 0;

  // By batch size. They share the arena.
  std::map<int64_t, Schedule> schedules_;
  const Schedule* schedule_ = nullptr;
  Floats arena_;
  size_t arena_size_ = 0;
  KernelArgs args_;
};

}  // namespace gradwire
