#include "common/tensor/safetensors.h"

#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "common/base/file.h"
#include "common/base/fingerprint.h"

namespace gradwire {
namespace {

static_assert(std::endian::native == std::endian::little);

using nlohmann::json;

absl::StatusOr<Tensor> ParseTensor(const json& entry, absl::string_view data) {
  if (entry.at("dtype") != "F32") {
    return Invalid("its type is ", entry.at("dtype").get<std::string>(), ", not F32");
  }
  Tensor tensor{.shape = entry.at("shape").get<Shape>()};
  GW_RETURN_IF_ERROR(ValidateShape(tensor.shape));
  const auto [begin, end] = entry.at("data_offsets").get<std::pair<uint64_t, uint64_t>>();
  const size_t count = ElementCount(tensor.shape);
  if (begin > end || end - begin != count * sizeof(float)) {
    return Invalid("its offsets do not fit shape ", FormatShape(tensor.shape));
  }
  if (end > data.size()) return Invalid("the file ends inside it");
  tensor.values.resize(count);
  std::memcpy(tensor.values.data(), data.data() + begin, end - begin);
  return tensor;
}

absl::StatusOr<std::map<std::string, Tensor>> Parse(absl::string_view bytes) {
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
    if (name == "__metadata__") continue;
    absl::StatusOr<Tensor> tensor = ParseTensor(entry, bytes);
    if (!tensor.ok()) return Annotate(tensor.status(), "tensor " + name);
    claimed += tensor->values.size() * sizeof(float);
    if (claimed > bytes.size()) return Invalid("tensor ", name, " overlaps another");
    tensors[name] = *std::move(tensor);
  }
  return tensors;
}

}  // namespace

absl::Status WriteSafetensors(const std::string& path,
                              const std::map<std::string, TensorView>& tensors) {
  json header = json::object();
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

absl::StatusOr<std::map<std::string, Tensor>> ReadSafetensors(const std::string& path) {
  GW_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  try {
    auto tensors = Parse(bytes);
    if (!tensors.ok()) return Annotate(tensors.status(), path);
    return tensors;
  } catch (const json::exception& error) {
    return Invalid(path, ": malformed safetensors header: ", error.what());
  }
}

}  // namespace gradwire
