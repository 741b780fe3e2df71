#include "trainer/executor/executor.h"

#include <cstring>
#include <numeric>

#include "trainer/executor/profile.h"
#include "trainer/ops/compile.h"

namespace gradwire {
namespace {

using Buffer = Graph::Buffer;

// A gradient comes down from a device in pieces of this size, whose blocks can then leave.
constexpr size_t kPieceFloats = (1 << 20) / sizeof(float);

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

absl::StatusOr<Executor::Mirror> Executor::AllocateMirror(size_t size, absl::string_view what,
                                                          bool on_host) {
  const absl::StatusOr<Floats> device = backend_.Allocate(size);
  const absl::StatusOr<Floats> host = backend_.shares_host_memory() || !device.ok() ? device
                                      : on_host ? backend_.AllocateStaging(size)
                                                : Floats();
  if (!host.ok()) return Annotate(host.status(), what);
  return Mirror{*host, *device, size};
}

// A GPU's gradients come down into pinned memory, which is not shareable.
absl::StatusOr<Executor::Mirror> Executor::AllocateContribution(size_t size,
                                                                absl::string_view what) {
  if (!options_.shares_gradients || !backend_.shares_host_memory())
    return AllocateMirror(size, what, !options_.updates_on_device);
  const absl::StatusOr<Floats> values = shareable_.Take(size);
  if (!values.ok()) return Annotate(values.status(), what);
  return Mirror{*values, *values, size};
}

absl::Status Executor::AllocateTensors() {
  GW_ASSIGN_OR_RETURN(const Graph graph, Compile(program_, {options_.max_rows}));
  for (const Buffer& buffer : graph.buffers) {
    if (buffer.kind == Buffer::kInput)
      sample_floats_.push_back(buffer.floats() / options_.max_rows);
    if (buffer.kind != Buffer::kParameter) continue;
    GW_ASSIGN_OR_RETURN(parameters_.emplace_back(),
                        AllocateMirror(buffer.floats(), program_.parameters(buffer.index).name()));
  }
  contributions_.resize(parameters_.size());
  sample_floats_.push_back(options_.loss == Loss::kCrossEntropy
                               ? Contents(1, DType::kInt64).floats()
                               : ElementCount(graph.output_shape));
  return absl::OkStatus();
}

absl::StatusOr<Batch> Executor::NewBatch(std::optional<int64_t> rows) {
  Batch batch{.capacity = rows.value_or(options_.max_rows)};
  for (const size_t floats : sample_floats_) {
    GW_ASSIGN_OR_RETURN(const Mirror mirror, AllocateMirror(floats * batch.capacity, "a batch"));
    batch.inputs.push_back(mirror.host);
    batch.on_device.push_back(mirror.device);
  }
  batch.labels = batch.inputs.back();
  batch.inputs.pop_back();
  batch.lists.resize(batch.inputs.size());
  return batch;
}

void Executor::UploadSamples(const Batch& batch,
                             void (Backend::*upload)(float*, const float*, size_t)) {
  if (backend_.shares_host_memory() || batch.preloaded || batch.step.rows == 0) return;
  for (size_t i = 0; i < sample_floats_.size(); ++i) {
    const Floats& host = i < batch.inputs.size() ? batch.inputs[i] : batch.labels;
    (backend_.*upload)(batch.on_device[i].get(), host.get(), sample_floats_[i] * batch.step.rows);
  }
}

void Executor::Preload(Batch& batch) {
  UploadSamples(batch, &Backend::UploadAhead);
  batch.preloaded = true;
}

void Executor::Upload(const Mirror& mirror, size_t offset, size_t count) {
  if (mirror.device == mirror.host) return;
  backend_.UploadAhead(mirror.device.get() + offset, mirror.host.get() + offset, count);
}

void Executor::AllParametersChanged() {
  for (const Mirror& parameter : parameters_) Upload(parameter, 0, parameter.size);
}

void Executor::ParameterChanged(int index, size_t offset, size_t count) {
  Upload(parameters_[index], offset, count);
}

absl::Status Executor::DownloadParameters() {
  for (const Mirror& parameter : parameters_)
    backend_.Download(parameter.host.get(), parameter.device.get(), parameter.size);
  return backend_.Wait();
}

absl::StatusOr<Executor::Prepared> Executor::Prepare(Pass pass, int64_t rows) {
  GW_ASSIGN_OR_RETURN(Graph graph,
                      Compile(program_,
                              {rows, pass == kTrain, options_.all_reduce != nullptr,
                               options_.precision, options_.weighted},
                              pass == kPredict ? std::nullopt : std::optional(options_.loss)));
  const std::string what = absl::StrCat("a batch of ", rows);
  Prepared prepared;
  GW_ASSIGN_OR_RETURN(prepared.schedule, MakeSchedule(std::move(graph), backend_));
  const std::vector<Buffer>& buffers = prepared.schedule.graph.buffers;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Buffer& buffer = buffers[i];
    if (buffer.kind == Buffer::kConstant || buffer.kind == Buffer::kFromHost) {
      GW_ASSIGN_OR_RETURN(prepared.mirrors[i], AllocateMirror(buffer.floats(), what));
    } else if (buffer.kind == Buffer::kContribution && !contributions_[buffer.index].device) {
      GW_ASSIGN_OR_RETURN(
          contributions_[buffer.index],
          AllocateContribution(buffer.floats(), program_.parameters(buffer.index).name()));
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
  if (buffer.count == 0) return nullptr;
  switch (buffer.kind) {
    case Buffer::kTemporary:
      return arena_.get() + prepared_->schedule.offsets[index];
    case Buffer::kInput:
      return batch_->on_device[buffer.index].get();
    case Buffer::kLabels:
      return batch_->on_device.back().get();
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

absl::Status Executor::Feed() {
  UploadSamples(*batch_, &Backend::Upload);
  for (const Graph::IdInstruction& instruction : graph().id_instructions) {
    args_.inputs.clear();
    for (const int input : instruction.inputs) args_.inputs.push_back(OnHost(input));
    if (const auto error = RunIdOp(instruction.op, args_.inputs, OnHost(instruction.output))) {
      return batch_->Explain(*error, instruction.node);
    }
  }
  GW_RETURN_IF_ERROR(embeddings_.Read(graph(), *batch_, pass_ == kTrain, options_.read_rows));
  for (size_t i = 0; i < graph().lookups.size(); ++i) {
    embeddings_.Pool(i, OnHost(graph().lookups[i].output));
  }
  if (graph().weights != Graph::kNone) std::ranges::copy(batch_->weights, OnHost(graph().weights));
  for (const auto& [index, mirror] : prepared_->mirrors) {
    if (graph().buffers[index].kind == Buffer::kFromHost && mirror.device != mirror.host)
      backend_.Upload(mirror.device.get(), mirror.host.get(), mirror.size);
  }
  return absl::OkStatus();
}

absl::StatusOr<float*> Executor::Fetch(int buffer, Mirror& staging) {
  const size_t size = graph().buffers[buffer].floats();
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
  const size_t size = graph().buffers[buffer].floats();
  GW_ASSIGN_OR_RETURN(float* sums, Fetch(buffer, sums_));
  GW_RETURN_IF_ERROR(options_.all_reduce(AsDoubles(sums, size)));
  if (sums != OnDevice(buffer)) backend_.Upload(OnDevice(buffer), sums, size);
  return absl::OkStatus();
}

absl::Status Executor::Run(size_t index) {
  const Graph::Instruction& instruction = graph().instructions[index];
  Schedule::Step& step = prepared_->schedule.steps[index];
  if (batch_->step.rows > 0) {
    args_.inputs.clear();
    args_.outputs.clear();
    for (const int input : instruction.inputs) args_.inputs.push_back(OnDevice(input));
    for (const int output : instruction.outputs) args_.outputs.push_back(OnDevice(output));
    args_.scratch = arena_.get() + step.scratch;
    args_.signature = &step.signature;
    if (options_.profile && pass_ == kTrain) {
      step.timing.Add(backend_.Time([&] { step.kernel->Run(args_); }));
    } else {
      step.kernel->Run(args_);
    }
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
  GW_CHECK((rows > 0 || pass == kTrain) && rows <= batch.capacity);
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
  pass_ = pass;
  backend_.AwaitUploads();
  if (rows > 0) GW_RETURN_IF_ERROR(Feed());
  for (size_t i = 0; i < graph().forward_count; ++i) {
    if (before_use) GW_RETURN_IF_ERROR(AwaitInputs(i, before_use));
    GW_RETURN_IF_ERROR(Run(i));
  }

  Result result;
  if (pass != kPredict) {
    GW_ASSIGN_OR_RETURN(float* data, Fetch(graph().losses, sums_));
    const absl::Span<double> losses = AsDoubles(data, 2 * rows);
    result.loss_sum = options_.weighted ? std::inner_product(losses.begin(), losses.end(),
                                                             batch.weights.begin(), 0.0)
                                        : std::accumulate(losses.begin(), losses.end(), 0.0);
  }
  if (pass != kTrain) {
    GW_ASSIGN_OR_RETURN(const float* data, Fetch(graph().output, output_));
    result.output = {data, graph().buffers[graph().output].floats()};
  }
  return result;
}

bool Executor::Contributes(int parameter) const {
  return batch_->step.rows > 0 && graph().contributions[parameter] != Graph::kNone;
}

void Executor::HandOver(int parameter, const OnContribution& on_contribution) {
  const Mirror& given = contributions_[parameter];
  if (options_.updates_on_device || backend_.shares_host_memory())
    return on_contribution(parameter, given.device.get(), given.size);
  for (size_t first = 0; first < given.size; first += kPieceFloats) {
    const size_t ready = std::min(first + kPieceFloats, given.size);
    backend_.DownloadBehind(given.host.get() + first, given.device.get() + first, ready - first,
                            [&on_contribution, parameter, host = given.host.get(), ready] {
                              on_contribution(parameter, host, ready);
                            });
  }
}

absl::Status Executor::Backward(const OnContribution& on_contribution) {
  absl::Status status;
  // From the loss on, after which the statistics are finished.
  for (size_t i = graph().forward_count - 1; i < graph().instructions.size() && status.ok(); ++i) {
    if (i >= graph().forward_count) status = Run(i);
    for (const int index : prepared_->schedule.steps[i].finished_parameters) {
      if (status.ok() && Contributes(index)) HandOver(index, on_contribution);
    }
  }
  if (!options_.updates_on_device) status.Update(backend_.Synchronize());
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

std::string Executor::Profile() const {
  std::string lines;
  for (const auto& [key, prepared] : all_prepared_) lines += FormatProfile(prepared.schedule);
  return lines;
}

}  // namespace gradwire
