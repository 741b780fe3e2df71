#include "common/checkpoint/tensors.h"

#include <algorithm>
#include <cstring>

#include "common/base/fingerprint.h"
#include "common/base/machine.h"
#include "common/base/report.h"
#include "common/tensor/shape.h"

namespace gradwire {
namespace {

constexpr CheckpointTensors::ElementType kTypes[] = {
    {"", "F32", 4},      {"float64", "F64", 8}, {"float16", "F16", 2}, {"bfloat16", "BF16", 2},
    {"int64", "I64", 8}, {"int32", "I32", 4},   {"int16", "I16", 2},   {"int8", "I8", 1},
    {"uint8", "U8", 1},  {"bool", "BOOL", 1}};

size_t CountOf(const v1::TensorSpec& spec) {
  return ElementCount({spec.shape().begin(), spec.shape().end()});
}

}  // namespace

absl::StatusOr<CheckpointTensors> CheckpointTensors::Begin(const CheckpointFolder& folder,
                                                           const v1::Manifest& manifest) {
  CheckpointTensors tensors;
  tensors.specs_.assign(manifest.tensors().begin(), manifest.tensors().end());
  const uint64_t memory = UsableMemoryBytes();
  uint64_t total = 0;
  for (const v1::TensorSpec& spec : manifest.tensors()) {
    const ElementType* type = std::ranges::find(kTypes, spec.dtype(), &ElementType::torch);
    if (type == std::end(kTypes)) {
      return Invalid(Printable(spec.name()), " is of the type ", Printable(spec.dtype()),
                     ", which only its script can read from a checkpoint");
    }
    const uint64_t bytes = CountOf(spec) * type->bytes;
    if ((total += bytes) > memory) return Exhausted("its tensors do not fit in memory");
    tensors.types_.push_back(type);
    tensors.values_.emplace_back((bytes + 3) / 4);
  }
  if (!manifest.has_frozen()) return tensors;
  const PageSource frozen = folder.Pages(manifest, {manifest.frozen()});
  while (true) {
    GW_ASSIGN_OR_RETURN(const std::optional<Page> page, frozen());
    if (!page) return tensors;
    GW_RETURN_IF_ERROR(tensors.Add(*page));
  }
}

absl::Status CheckpointTensors::Add(const Page& page) {
  const v1::TensorPage& tensor = page.header.tensor();
  if (!page.header.has_tensor() || tensor.plane() != 0) return absl::OkStatus();
  std::vector<float>& values = values_[tensor.tensor()];
  if (tensor.offset() + tensor.size() > values.size())
    return absl::DataLossError("it has a page beyond its tensor");
  PayloadReader(page.payload).CopyTo(values.data() + tensor.offset(), page.payload.size());
  return absl::OkStatus();
}

absl::StatusOr<std::string> CheckpointTensors::RowMajor(size_t tensor) const {
  const v1::TensorSpec& spec = specs_[tensor];
  const size_t size = types_[tensor]->bytes, count = CountOf(spec);
  const char* stored = AsBytes(absl::MakeSpan(values_[tensor])).data();
  std::string bytes(stored, count * size);
  if (spec.order().empty()) return bytes;
  std::vector<size_t> strides(spec.shape_size());
  size_t stride = 1;
  for (auto axis = spec.order().rbegin(); axis != spec.order().rend(); ++axis) {
    if (*axis >= strides.size() || strides[*axis] != 0)
      return absl::DataLossError("an order of axes is wrong");
    strides[*axis] = std::exchange(stride, stride * spec.shape(*axis));
  }
  for (size_t i = 0; i < count; ++i) {
    size_t from = 0, rest = i;
    for (size_t axis = strides.size(); axis-- > 0; rest /= spec.shape(axis))
      from += rest % spec.shape(axis) * strides[axis];
    std::memcpy(&bytes[i * size], stored + from * size, size);
  }
  return bytes;
}

absl::Status CheckProgramFits(const v1::Manifest& manifest) {
  const auto same_shape = [](const v1::Parameter& a, const v1::TensorSpec& b) {
    return absl::MakeSpan(a.shape()) == absl::MakeSpan(b.shape()) && b.dtype().empty();
  };
  const auto same_width = [](const v1::Table& a, const v1::TableSpec& b) {
    return int64_t{a.width()} == b.width();
  };
  if (std::ranges::equal(manifest.program().parameters(), manifest.tensors(), same_shape) &&
      std::ranges::equal(manifest.program().tables(), manifest.tables(), same_width)) {
    return absl::OkStatus();
  }
  return absl::DataLossError("its program does not fit its tensors");
}

}  // namespace gradwire
