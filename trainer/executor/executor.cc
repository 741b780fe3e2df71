#include "trainer/executor/executor.h"

#include <cstring>
#include <numeric>

#include "trainer/ops/compile.h"

namespace gradwire {
namespace {

using Buffer = Graph::Buffer;

absl::Span<double> AsDoubles(float* data, size_t floats) {
  return {reinterpret_cast<double*>(data), floats / 2};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Executor>> Executor::Create(v1::Program program, Backend& backend,
                                                           ExecutorOptions options) {
  std::unique_ptr<Executor> executor(new Executor(std::move(program), backend, std::move(options)));
  GW_RETURN_IF_ERROR(executor->AllocateTensors());
  return executor;
}

absl::StatusOr<Executor::Mirror> Executor::AllocateMirror(size_t size, absl::string_view what) {
  const absl::StatusOr<Floats> device = backend_.Allocate(size);
  const absl::StatusOr<Floats> host =
      backend_.shares_host_memory() || !device.ok() ? device : backend_.AllocateStaging(size);
  if (!host.ok()) return Annotate(host.status(), what);
  return Mirror{*host, *device, size};
}

absl::Status Executor::AllocateTensors() {
  GW_ASSIGN_OR_RETURN(const Graph graph, Compile(program_, {options_.max_rows}));
  for (const Buffer& buffer : graph.buffers) {
    if (buffer.kind == Buffer::kInput) feeds_.push_back({.size = size_t(buffer.size)});
    if (buffer.kind != Buffer::kParameter) continue;
    GW_ASSIGN_OR_RETURN(parameters_.emplace_back(),
                        AllocateMirror(buffer.size, program_.parameters(buffer.index).name()));
  }
  contributions_.resize(parameters_.size());
  const int64_t label_size =
      options_.loss == Loss::kCrossEntropy ? 2 : ElementCount(graph.output_shape);
  feeds_.push_back({.size = size_t(options_.max_rows * label_size)});
  for (Mirror& feed : feeds_) {
    if (backend_.shares_host_memory()) break;
    GW_ASSIGN_OR_RETURN(feed.device, backend_.Allocate(feed.size));
  }
  return absl::OkStatus();
}

absl::StatusOr<Batch> Executor::NewBatch() {
  Batch batch;
  for (const Mirror& feed : feeds_) {
    absl::StatusOr<Floats> memory = backend_.AllocateStaging(feed.size);
    if (!memory.ok()) return Annotate(memory.status(), "a batch");
    (&feed == &feeds_.back() ? batch.labels : batch.inputs.emplace_back()) = *std::move(memory);
  }
  batch.lists.resize(batch.inputs.size());
  return batch;
}

void Executor::Upload(const Mirror& mirror, size_t offset, size_t count) {
  if (mirror.device == mirror.host) return;
  backend_.UploadAhead(mirror.device.get() + offset, mirror.host.get() + offset, count);
}

void Executor::ParametersChanged() {
  for (const Mirror& parameter : parameters_) Upload(parameter, 0, parameter.size);
}

void Executor::ParameterChanged(int index, size_t offset, size_t count) {
  Upload(parameters_[index], offset, count);
}

absl::StatusOr<Executor::Prepared> Executor::Prepare(Pass pass, int64_t rows) {
  GW_ASSIGN_OR_RETURN(Graph graph,
                      Compile(program_, {rows, pass == kTrain, options_.all_reduce != nullptr},
                              pass == kPredict ? std::nullopt : std::optional(options_.loss)));
  const std::string what = absl::StrCat("a batch of ", rows);
  Prepared prepared;
  GW_ASSIGN_OR_RETURN(prepared.schedule, MakeSchedule(std::move(graph), backend_));
  const std::vector<Buffer>& buffers = prepared.schedule.graph.buffers;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Buffer& buffer = buffers[i];
    if (buffer.kind == Buffer::kConstant || buffer.kind == Buffer::kFromHost) {
      GW_ASSIGN_OR_RETURN(prepared.mirrors[i], AllocateMirror(buffer.size, what));
    } else if (buffer.kind == Buffer::kContribution && !contributions_[buffer.index].host) {
      GW_ASSIGN_OR_RETURN(contributions_[buffer.index],
                          AllocateMirror(buffer.size, program_.parameters(buffer.index).name()));
    }
  }
  if (prepared.schedule.arena_size > arena_size_) {
    arena_ = nullptr;
    arena_size_ = 0;
    absl::StatusOr<Floats> arena = backend_.Allocate(prepared.schedule.arena_size);
    if (!arena.ok()) return Annotate(arena.status(), what);
    arena_ = *std::move(arena);
    arena_size_ = prepared.schedule.arena_size;
  }
  for (const auto& [index, mirror] : prepared.mirrors) {
    if (buffers[index].kind != Buffer::kConstant) continue;
    std::memcpy(mirror.host.get(), buffers[index].words.data(), mirror.size * sizeof(float));
    Upload(mirror, 0, mirror.size);
  }
  return prepared;
}

float* Executor::OnHost(int index) const {
  const Buffer& buffer = graph().buffers[index];
  if (buffer.kind == Buffer::kInput) return batch_->inputs[buffer.index].get();
  if (buffer.kind == Buffer::kLabels) return batch_->labels.get();
  return prepared_->mirrors.at(index).host.get();
}

float* Executor::OnDevice(int index) const {
  const Buffer& buffer = graph().buffers[index];
  switch (buffer.kind) {
    case Buffer::kTemporary:
      return arena_.get() + prepared_->schedule.offsets[index];
    case Buffer::kInput:
    case Buffer::kLabels:
      if (backend_.shares_host_memory()) return OnHost(index);
      return (buffer.kind == Buffer::kInput ? feeds_[buffer.index] : feeds_.back()).device.get();
    case Buffer::kParameter:
      return parameters_[buffer.index].device.get();
    case Buffer::kContribution:
      return contributions_[buffer.index].device.get();
    case Buffer::kConstant:
    case Buffer::kFromHost:
      break;
  }
  return prepared_->mirrors.at(index).device.get();
}

absl::Status Executor::Feed(Pass pass) {
  for (const Graph::IdInstruction& instruction : graph().id_instructions) {
    args_.inputs.clear();
    for (const int input : instruction.inputs) args_.inputs.push_back(OnHost(input));
    if (const auto error = RunIdOp(instruction.op, args_.inputs, OnHost(instruction.output))) {
      return batch_->Explain(*error, instruction.node);
    }
  }
  GW_RETURN_IF_ERROR(embeddings_.Read(graph(), *batch_, pass == kTrain, options_.read_rows));
  for (size_t i = 0; i < graph().lookups.size(); ++i) {
    embeddings_.Pool(i, OnHost(graph().lookups[i].output));
  }
  for (size_t i = 0; i < graph().buffers.size() && !backend_.shares_host_memory(); ++i) {
    const Buffer& buffer = graph().buffers[i];
    if (buffer.kind == Buffer::kInput || buffer.kind == Buffer::kLabels ||
        buffer.kind == Buffer::kFromHost) {
      backend_.Upload(OnDevice(i), OnHost(i), buffer.size);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<float*> Executor::Fetch(int buffer, Mirror& staging) {
  const size_t size = graph().buffers[buffer].size;
  float* data = OnDevice(buffer);
  if (!backend_.shares_host_memory() || batch_->step.rows == 0) {
    if (staging.size < size) {
      // The stream may still be uploading from the old one.
      GW_RETURN_IF_ERROR(backend_.Wait());
      GW_ASSIGN_OR_RETURN(staging.host, backend_.AllocateStaging(size));
      staging.size = size;
    }
    if (batch_->step.rows > 0) backend_.Download(staging.host.get(), data, size);
    data = staging.host.get();
  }
  GW_RETURN_IF_ERROR(backend_.Wait());
  if (batch_->step.rows == 0) std::fill_n(data, size, 0.0f);
  return data;
}

absl::Status Executor::AllReduce(int buffer) {
  const size_t size = graph().buffers[buffer].size;
  GW_ASSIGN_OR_RETURN(float* sums, Fetch(buffer, sums_));
  GW_RETURN_IF_ERROR(options_.all_reduce(AsDoubles(sums, size)));
  if (sums != OnDevice(buffer)) backend_.Upload(OnDevice(buffer), sums, size);
  return absl::OkStatus();
}

absl::Status Executor::Run(size_t index) {
  const Graph::Instruction& instruction = graph().instructions[index];
  const Schedule::Step& step = prepared_->schedule.steps[index];
  if (batch_->step.rows > 0) {
    args_.inputs.clear();
    args_.outputs.clear();
    for (const int input : instruction.inputs) args_.inputs.push_back(OnDevice(input));
    for (const int output : instruction.outputs) args_.outputs.push_back(OnDevice(output));
    args_.scratch = arena_.get() + step.scratch;
    step.kernel->Run(args_);
  }
  return instruction.all_reduce ? AllReduce(instruction.outputs[0]) : absl::OkStatus();
}

absl::Status Executor::AwaitInputs(size_t index, const BeforeUse& before_use) {
  for (const int input : graph().instructions[index].inputs) {
    if (graph().buffers[input].kind != Buffer::kParameter) continue;
    GW_RETURN_IF_ERROR(before_use(graph().buffers[input].index));
    backend_.AwaitUploads();
  }
  return absl::OkStatus();
}

absl::StatusOr<Executor::Result> Executor::Forward(const Batch& batch, Pass pass,
                                                   const BeforeUse& before_use) {
  const int64_t rows = batch.step.rows;
  GW_CHECK((rows > 0 || pass == kTrain) && rows <= options_.max_rows);
  // Every batch size has the same all-reduces.
  const std::pair key(pass, std::max<int64_t>(rows, 1));
  if (!all_prepared_.contains(key)) {
    GW_RETURN_IF_ERROR(backend_.Synchronize());
    GW_ASSIGN_OR_RETURN(Prepared prepared, Prepare(pass, key.second));
    all_prepared_.emplace(key, std::move(prepared));
  }
  prepared_ = &all_prepared_.at(key);
  batch_ = &batch;
  args_.step = batch.step;
  if (rows > 0) GW_RETURN_IF_ERROR(Feed(pass));
  backend_.AwaitUploads();
  for (size_t i = 0; i < graph().forward_count; ++i) {
    if (before_use) GW_RETURN_IF_ERROR(AwaitInputs(i, before_use));
    GW_RETURN_IF_ERROR(Run(i));
  }

  Result result;
  if (pass != kPredict) {
    GW_ASSIGN_OR_RETURN(float* data, Fetch(graph().losses, sums_));
    const absl::Span<double> losses = AsDoubles(data, 2 * rows);
    result.loss_sum = std::accumulate(losses.begin(), losses.end(), 0.0);
  }
  if (pass != kTrain) {
    GW_ASSIGN_OR_RETURN(const float* data, Fetch(graph().output, output_));
    result.output = {data, size_t(graph().buffers[graph().output].size)};
  }
  return result;
}

bool Executor::Contributes(int parameter) const {
  return batch_->step.rows > 0 && graph().contributions[parameter] != Graph::kNone;
}

absl::Status Executor::Backward(const OnContribution& on_contribution) {
  absl::Status status;
  // From the loss on, after which the statistics are finished.
  for (size_t i = graph().forward_count - 1; i < graph().instructions.size() && status.ok(); ++i) {
    if (i >= graph().forward_count) status = Run(i);
    for (const int index : prepared_->schedule.steps[i].finished_parameters) {
      if (!status.ok() || !Contributes(index)) break;
      const Mirror& given = contributions_[index];
      backend_.DownloadBehind(
          given.host.get(), given.device.get(), given.size,
          [&on_contribution, index, host = given.host.get()] { on_contribution(index, host); });
    }
  }
  status.Update(backend_.Synchronize());
  return status;
}

absl::StatusOr<std::vector<Rows>> Executor::RowGradients() {
  if (batch_->step.rows == 0) return std::vector<Rows>();
  for (size_t i = 0; i < graph().lookups.size(); ++i) {
    if (graph().lookups[i].gradient == Graph::kNone) continue;
    GW_ASSIGN_OR_RETURN(const float* gradient,
                        Fetch(graph().lookups[i].gradient, lookup_gradient_));
    embeddings_.AddGradient(i, gradient);
  }
  return embeddings_.Gradients();
}

}  // namespace gradwire
