#include "trainer/onnx/tensors.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <fstream>

#include "absl/strings/numbers.h"
#include "common/base/report.h"
#include "common/tensor/shape.h"

namespace gradwire::onnx_io {
namespace {

namespace fs = std::filesystem;
using onnx::TensorProto;

size_t WidthOf(int type) {
  return type == TensorProto::INT64 ? 8 : type == TensorProto::BOOL ? 1 : 4;
}

absl::StatusOr<std::string> ReadExternal(const TensorProto& tensor, const fs::path& folder,
                                         uint64_t size) {
  fs::path location;
  uint64_t offset = 0, length = size;
  for (const auto& entry : tensor.external_data()) {
    if (entry.key() == "location") location = fs::path(entry.value()).lexically_normal();
    if ((entry.key() == "offset" && !absl::SimpleAtoi(entry.value(), &offset)) ||
        (entry.key() == "length" && !absl::SimpleAtoi(entry.value(), &length))) {
      return Invalid("its external ", entry.key(), " is not a number");
    }
  }
  if (location.empty() || location.is_absolute() || *location.begin() == "..") {
    return Invalid("its data must be in the model's folder, not at '", Printable(location.string()),
                   "'");
  }
  const std::string path = folder / location;
  std::error_code error;
  const uint64_t available = fs::file_size(path, error);
  if (error) return Invalid("cannot read its data in ", Printable(path), ": ", error.message());
  if (length != size) return Invalid("its shape needs ", size, " bytes, not ", length);
  if (offset > available || size > available - offset) {
    return Invalid(path, " ends inside its data");
  }
  std::string bytes(size, 0);
  if (!std::ifstream(path, std::ios::binary).seekg(offset).read(bytes.data(), size)) {
    return SystemError("cannot read " + path);
  }
  return bytes;
}

template <typename T, typename List>
void AddRaw(const std::string& bytes, List& list) {
  list.Reserve(bytes.size() / sizeof(T));
  for (size_t at = 0; at < bytes.size(); at += sizeof(T)) {
    T value;
    std::memcpy(&value, bytes.data() + at, sizeof value);
    list.AddAlreadyReserved(value);
  }
}

}  // namespace

bool HoldsIds(int type) {
  return type == TensorProto::INT64 || type == TensorProto::INT32 || type == TensorProto::BOOL;
}

absl::Status UnsupportedType(int64_t type) {
  const bool known = type >= 0 && type <= INT_MAX && TensorProto::DataType_IsValid(type);
  return Invalid(
      "its type is ",
      known ? TensorProto::DataType_Name(TensorProto::DataType(type)) : absl::StrCat(type),
      ", but only float32 and, for ids, int32 and int64 are supported");
}

absl::StatusOr<v1::Constant> ReadTensor(const TensorProto& tensor, const fs::path& folder) {
  const int type = tensor.data_type();
  v1::Constant constant;
  // The older exporter writes some of Python's numbers as they are, and then casts them.
  if (type == TensorProto::DOUBLE && tensor.dims().empty() &&
      tensor.raw_data().size() == sizeof(double)) {
    AddRaw<double>(tensor.raw_data(), *constant.mutable_floats());
    return constant;
  }
  if (type != TensorProto::FLOAT && !HoldsIds(type)) return UnsupportedType(type);
  *constant.mutable_shape() = tensor.dims();
  const Shape shape(tensor.dims().begin(), tensor.dims().end());
  if (std::count(shape.begin(), shape.end(), 0) > 0) return constant;
  GW_RETURN_IF_ERROR(ValidateShape(shape));
  const int64_t count = ElementCount(shape);
  if (count > INT_MAX) return Invalid("it has more than 2^31 elements");

  std::string external;
  if (tensor.data_location() == TensorProto::EXTERNAL) {
    GW_ASSIGN_OR_RETURN(external, ReadExternal(tensor, folder, count * WidthOf(type)));
  }
  const std::string& raw = external.empty() ? tensor.raw_data() : external;
  if (raw.empty() && type == TensorProto::FLOAT) {
    *constant.mutable_floats() = tensor.float_data();
  } else if (raw.empty()) {
    *constant.mutable_ids() = tensor.int64_data();
    constant.mutable_ids()->Add(tensor.int32_data().begin(), tensor.int32_data().end());
  } else if (raw.size() == count * WidthOf(type)) {
    if (type == TensorProto::FLOAT) AddRaw<float>(raw, *constant.mutable_floats());
    if (type == TensorProto::INT64) AddRaw<int64_t>(raw, *constant.mutable_ids());
    if (type == TensorProto::INT32) AddRaw<int32_t>(raw, *constant.mutable_ids());
    if (type == TensorProto::BOOL) AddRaw<uint8_t>(raw, *constant.mutable_ids());
  }
  if (constant.floats_size() + constant.ids_size() != count) {
    return Invalid("its data does not fit its shape ", FormatShape(shape));
  }
  return constant;
}

}  // namespace gradwire::onnx_io
