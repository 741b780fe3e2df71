#include "trainer/executor/executor.h"

#include <set>

namespace gradwire {

absl::StatusOr<std::unique_ptr<Executor>> Executor::Create(const v1::Program& program,
                                                           Backend& backend, int64_t max_rows) {
  GW_ASSIGN_OR_RETURN(Graph graph, ResolveGraph(program, max_rows));
  std::unique_ptr<Executor> executor(new Executor(program, std::move(graph), backend));
  GW_RETURN_IF_ERROR(executor->AllocateTensors());
  return executor;
}

Executor::Executor(v1::Program program, Graph graph, Backend& backend)
    : program_(std::move(program)), graph_(std::move(graph)), backend_(backend) {
  std::set<int> read;
  for (const Graph::Node& node : graph_.nodes) read.insert(node.inputs.begin(), node.inputs.end());
  for (int i = 0; i < graph_.parameter_count; ++i) {
    if (!read.contains(graph_.input_count + i)) unused_parameters_.push_back(i);
  }
}

absl::StatusOr<Executor::Mirror> Executor::AllocateMirror(const Graph::Value& value) {
  const size_t size = ElementCount(value.shape);
  const absl::StatusOr<Floats> device = backend_.Allocate(size);
  const absl::StatusOr<Floats> host =
      backend_.shares_host_memory() || !device.ok() ? device : backend_.AllocateStaging(size);
  if (!host.ok()) return Annotate(host.status(), value.name + " " + FormatShape(value.shape));
  return Mirror{*host, *device, size};
}

absl::Status Executor::AllocateTensors() {
  for (int i = 0; i < graph_.input_count; ++i) {
    GW_ASSIGN_OR_RETURN(inputs_.emplace_back(), AllocateMirror(graph_.values[i]));
  }
  for (int i = 0; i < graph_.parameter_count; ++i) {
    const Graph::Value& value = graph_.values[graph_.input_count + i];
    GW_ASSIGN_OR_RETURN(parameters_.emplace_back(), AllocateMirror(value));
    GW_ASSIGN_OR_RETURN(gradients_.emplace_back(), AllocateMirror(value));
  }
  for (Mirror* mirror : {&output_, &output_gradient_}) {
    mirror->size = ElementCount(graph_.values[graph_.output].shape);
    GW_ASSIGN_OR_RETURN(mirror->host, backend_.AllocateStaging(mirror->size));
  }
  return absl::OkStatus();
}

void Executor::Upload(const Mirror& mirror, size_t count) {
  if (mirror.device != mirror.host) backend_.Upload(mirror.device.get(), mirror.host.get(), count);
}

void Executor::ParametersChanged() {
  for (const Mirror& parameter : parameters_) Upload(parameter, parameter.size);
}

absl::Status Executor::UseSchedule(int64_t rows) {
  if (!schedules_.contains(rows)) {
    GW_ASSIGN_OR_RETURN(const Graph graph, ResolveGraph(program_, rows));
    GW_ASSIGN_OR_RETURN(Schedule schedule, MakeSchedule(graph, backend_));
    if (schedule.arena_size > arena_size_) {
      absl::StatusOr<Floats> arena = backend_.Allocate(schedule.arena_size);
      if (!arena.ok()) return Annotate(arena.status(), absl::StrCat("a batch of ", rows));
      arena_ = *std::move(arena);
      arena_size_ = schedule.arena_size;
    }
    schedules_.emplace(rows, std::move(schedule));
  }
  schedule_ = &schedules_.at(rows);
  return absl::OkStatus();
}

float* Executor::Address(Schedule::Place place) const {
  switch (place.region) {
    case Schedule::Place::kInput:
      return inputs_[place.index].device.get();
    case Schedule::Place::kParameter:
      return parameters_[place.index].device.get();
    case Schedule::Place::kParameterGradient:
      return gradients_[place.index].device.get();
    case Schedule::Place::kArena:
      return arena_.get() + place.index;
    case Schedule::Place::kNowhere:
      break;
  }
  return nullptr;
}

const KernelArgs& Executor::ArgsFor(const Schedule::Step& step) {
  args_.inputs.clear();
  args_.input_gradients.clear();
  for (const auto place : step.inputs) args_.inputs.push_back(Address(place));
  for (const auto place : step.input_gradients) args_.input_gradients.push_back(Address(place));
  args_.output = Address(step.output);
  args_.output_gradient = Address(step.output_gradient);
  args_.saved = Address(step.saved);
  args_.scratch = Address(schedule_->scratch);
  return args_;
}

absl::StatusOr<absl::Span<const float>> Executor::Forward(int64_t rows) {
  const Shape& output_shape = graph_.values[graph_.output].shape;
  const int64_t max_rows = output_shape[0];
  GW_CHECK(rows > 0 && rows <= max_rows);
  GW_RETURN_IF_ERROR(UseSchedule(rows));
  for (const Mirror& input : inputs_) Upload(input, input.size / max_rows * rows);
  for (const Schedule::Step& step : schedule_->steps) step.kernel->Forward(ArgsFor(step));
  output_size_ = rows * output_shape[1];
  backend_.Download(output_.host.get(), Address(schedule_->output), output_size_);
  GW_RETURN_IF_ERROR(backend_.Synchronize());
  return output_.span().first(output_size_);
}

absl::Status Executor::Backward(const OnGradient& on_gradient) {
  backend_.Upload(Address(schedule_->output_gradient), output_gradient_.host.get(), output_size_);
  for (auto step = schedule_->steps.rbegin(); step != schedule_->steps.rend(); ++step) {
    if (step->output_gradient.region == Schedule::Place::kNowhere) continue;
    step->kernel->Backward(ArgsFor(*step));
    for (const Schedule::Accumulation& add : step->accumulations) {
      backend_.Accumulate(Address(add.sum), Address(add.term), add.count);
    }
    for (const int index : step->finished_parameters) {
      const Mirror& gradient = gradients_[index];
      if (gradient.device != gradient.host) {
        backend_.Download(gradient.host.get(), gradient.device.get(), gradient.size);
      }
      backend_.Then(
          [&on_gradient, index, host = gradient.host.get()] { on_gradient(index, host); });
    }
  }
  return backend_.Synchronize();
}

}  // namespace gradwire
