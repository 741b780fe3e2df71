#include "common/tensor/safetensors.h"

#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "common/base/file.h"
#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "common/tensor/half.h"

namespace gradwire {
namespace {

static_assert(std::endian::native == std::endian::little);

using nlohmann::json;

template <typename T>
absl::StatusOr<Tensor> ParseTensor(const json& entry, absl::string_view data, size_t& claimed) {
  Tensor tensor{.shape = entry.at("shape").get<Shape>()};
  GW_RETURN_IF_ERROR(ValidateShape(tensor.shape));
  const auto [begin, end] = entry.at("data_offsets").get<std::pair<uint64_t, uint64_t>>();
  const size_t count = ElementCount(tensor.shape);
  if (begin > end || end - begin != count * sizeof(T)) {
    return Invalid("its offsets do not fit shape ", FormatShape(tensor.shape));
  }
  if (end > data.size()) return Invalid("the file ends inside it");
  claimed += end - begin;
  if (claimed > data.size()) return Invalid("it overlaps another");
  tensor.values.resize(count);
  for (size_t i = 0; i < count; ++i) {
    T value;
    std::memcpy(&value, data.data() + begin + i * sizeof value, sizeof value);
    tensor.values[i] = static_cast<float>(value);
  }
  return tensor;
}

absl::StatusOr<Tensor> ParseFloats(const std::string& type, const json& entry,
                                   absl::string_view data, size_t& claimed) {
  if (type == "F32") return ParseTensor<float>(entry, data, claimed);
  if (type == "F64") return ParseTensor<double>(entry, data, claimed);
  if (type == "F16") return ParseTensor<Float16>(entry, data, claimed);
  if (type == "BF16") return ParseTensor<BFloat16>(entry, data, claimed);
  return Invalid("its type ", Printable(type), " is not supported");
}

absl::StatusOr<std::map<std::string, Tensor>> Parse(absl::string_view bytes, Metadata* metadata) {
  uint64_t header_size = 0;
  if (bytes.size() < sizeof header_size) return Invalid("too short for a safetensors file");
  std::memcpy(&header_size, bytes.data(), sizeof header_size);
  bytes.remove_prefix(sizeof header_size);
  if (header_size > bytes.size()) return Invalid("not a safetensors file, or cut short");
  const json header = json::parse(bytes.begin(), bytes.begin() + header_size);
  bytes.remove_prefix(header_size);

  std::map<std::string, Tensor> tensors;
  size_t claimed = 0;
  for (const auto& [name, entry] : header.get_ref<const json::object_t&>()) {
    if (name == "__metadata__") {
      if (metadata != nullptr && !entry.is_null()) *metadata = entry.get<Metadata>();
      continue;
    }
    const std::string type = entry.at("dtype");
    if (type == "BOOL" || type[0] == 'I' || type[0] == 'U') continue;
    absl::StatusOr<Tensor> tensor = ParseFloats(type, entry, bytes, claimed);
    if (!tensor.ok()) return Annotate(tensor.status(), "tensor " + Printable(name));
    tensors[name] = *std::move(tensor);
  }
  return tensors;
}

}  // namespace

absl::Status WriteSafetensors(const std::string& path,
                              const std::map<std::string, TensorView>& tensors,
                              const Metadata& metadata) {
  json header = json::object();
  if (!metadata.empty()) header["__metadata__"] = metadata;
  std::vector<absl::string_view> pieces(2);
  uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    pieces.push_back(AsBytes(tensor.values));
    const uint64_t begin = std::exchange(offset, offset + pieces.back().size());
    header[name] = {{"dtype", "F32"}, {"shape", tensor.shape}, {"data_offsets", {begin, offset}}};
  }
  std::string text = header.dump(-1, ' ', false, json::error_handler_t::replace);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t header_size = text.size();
  pieces[0] = AsBytes(absl::MakeSpan(&header_size, 1));
  pieces[1] = text;
  return WriteFileAtomically(path, pieces);
}

absl::StatusOr<std::map<std::string, Tensor>> ReadSafetensors(const std::string& path,
                                                              Metadata* metadata) {
  GW_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  try {
    auto tensors = Parse(bytes, metadata);
    if (!tensors.ok()) return Annotate(tensors.status(), path);
    return tensors;
  } catch (const json::exception& error) {
    return Invalid(path, ": malformed safetensors header: ", Printable(error.what()));
  }
}

}  // namespace gradwire
