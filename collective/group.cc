#include "collective/group.h"

#include <algorithm>

#include "collective/driver.h"
#include "common/base/fingerprint.h"
#include "common/tensor/host_memory.h"

namespace gradwire::collective {

namespace {

// Replaces an array in device memory with one on the host.
absl::Status Stage(std::optional<Array>& array, bool with_values) {
  if (!array || !array->copy) return absl::OkStatus();
  GW_ASSIGN_OR_RETURN(const Floats memory, AllocateHost(array->bytes() / sizeof(float) + 1));
  if (with_values && array->bytes() > 0)
    GW_RETURN_IF_ERROR(array->copy(memory.get(), array->data, array->bytes()));
  array = Array{array->type, array->shape, memory.get(), memory};
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Result> Work::Wait() const {
  Operation& operation = *operation_;
  while (!WaitFor(absl::InfiniteDuration())) continue;
  GW_RETURN_IF_ERROR(operation.staging_status);
  GW_ASSIGN_OR_RETURN(Result result, *operation.result());
  if (!operation.device_output || result.array.data == nullptr) return result;
  const Array& output = *operation.device_output;
  std::call_once(operation.copied, [&] {
    if (output.bytes() > 0)
      operation.copy_status = output.copy(output.data, result.array.data, output.bytes());
  });
  GW_RETURN_IF_ERROR(operation.copy_status);
  result.array = output;
  return result;
}

bool Work::WaitFor(absl::Duration timeout) const { return driver_->Await(*operation_, timeout); }
void Work::Cancel() const { operation_->cancelled = true; }

struct Group::Call {
  Announce::Kind kind;
  std::optional<Array> input;
  int root = 0;
  ReduceOp op = ReduceOp::kSum;
  Scattered pieces;
};

Group::Group(std::shared_ptr<Driver> driver, uint64_t id, std::vector<int> ranks)
    : driver_(std::move(driver)),
      id_(id),
      ranks_(std::move(ranks)),
      position_(std::find(ranks_.begin(), ranks_.end(), driver_->rank()) - ranks_.begin()) {}

Work Group::Start(Call call, CallOptions options) const {
  auto operation = std::make_shared<Operation>();
  operation->channel = id_;
  operation->members = ranks_;
  operation->input = std::move(call.input);
  operation->output = std::move(options.output);
  operation->pieces = std::move(call.pieces);
  Announce& announce = operation->announce;
  announce.set_kind(call.kind);
  announce.set_op(static_cast<Announce::Op>(call.op));
  announce.set_root(call.root);
  if (call.kind == Announce::SEND) announce.set_receiver(ranks_[1]);
  announce.set_label(std::move(options.label));
  announce.set_note(std::move(options.note));
  announce.set_ragged(options.ragged);
  announce.mutable_splits()->Add(options.splits.begin(), options.splits.end());
  if (operation->output && operation->output->copy) operation->device_output = operation->output;
  absl::Status staged = Stage(operation->input, true);
  staged.Update(Stage(operation->output, false));
  if (!staged.ok()) {
    // The label differs from the other members', so the call fails for them too.
    announce.set_label(absl::StrCat("rank ", driver_->rank(), " could not copy from its device"));
    operation->input = Array{.shape = {0}};
    operation->output.reset();
    operation->staging_status = staged;
  }
  driver_->Submit(operation);
  return Work(driver_, std::move(operation));
}

Work Group::StartBetween(int from, int to, int tag, std::optional<Array> input,
                         CallOptions options) const {
  const int peer = input ? to : from;
  if (from == to || std::count(ranks_.begin(), ranks_.end(), peer) == 0) {
    auto operation = std::make_shared<Operation>();
    operation->Complete(Invalid("rank ", peer, " is not another member of the group"));
    return Work(driver_, std::move(operation));
  }
  const int name[] = {from, to, tag};
  const Group pair(driver_, Fingerprint(AsBytes(absl::MakeSpan(name)), ~id_), {from, to});
  return pair.Start({Announce::SEND, std::move(input), from}, std::move(options));
}

Work Group::Barrier() const { return Start({Announce::BARRIER}, {}); }

Work Group::Broadcast(std::optional<Array> input, int root, CallOptions options) const {
  return Start({Announce::BROADCAST, std::move(input), root}, std::move(options));
}

Work Group::Reduce(Array input, ReduceOp op, int root, CallOptions options) const {
  return Start({Announce::REDUCE, std::move(input), root, op}, std::move(options));
}

Work Group::AllReduce(Array input, ReduceOp op, CallOptions options) const {
  return Start({Announce::ALL_REDUCE, std::move(input), 0, op}, std::move(options));
}

Work Group::AllReduceInPlace(DType type, const std::vector<absl::Span<char>>& pieces,
                             ReduceOp op) const {
  Scattered memory;
  for (const absl::Span<char> piece : pieces) memory.Append(piece.data(), piece.size());
  const Array whole{type, {static_cast<int64_t>(memory.size() / SizeOf(type))}};
  return Start({Announce::ALL_REDUCE, whole, 0, op, std::move(memory)}, {.output = whole});
}

Work Group::Gather(Array input, int root, CallOptions options) const {
  return Start({Announce::GATHER, std::move(input), root}, std::move(options));
}

Work Group::AllGather(Array input, CallOptions options) const {
  return Start({Announce::ALL_GATHER, std::move(input)}, std::move(options));
}

Work Group::Scatter(std::optional<Array> input, int root, CallOptions options) const {
  return Start({Announce::SCATTER, std::move(input), root}, std::move(options));
}

Work Group::ReduceScatter(Array input, ReduceOp op, CallOptions options) const {
  return Start({Announce::REDUCE_SCATTER, std::move(input), 0, op}, std::move(options));
}

Work Group::AllToAll(Array input, CallOptions options) const {
  return Start({Announce::ALL_TO_ALL, std::move(input)}, std::move(options));
}

Work Group::Send(Array input, int to, int tag, CallOptions options) const {
  return StartBetween(driver_->rank(), to, tag, std::move(input), std::move(options));
}

Work Group::Recv(int from, int tag, CallOptions options) const {
  return StartBetween(from, driver_->rank(), tag, std::nullopt, std::move(options));
}

}  // namespace gradwire::collective
