#include "common/tensor/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "absl/strings/strip.h"
#include "common/base/fingerprint.h"
#include "common/base/machine.h"
#include "common/base/report.h"
#include "common/tensor/half.h"

namespace gradwire {
namespace {

static_assert(std::endian::native == std::endian::little);

using nlohmann::json;

// A tensor's entry has 10 values, so this allows 400,000 tensors.
constexpr size_t kMaxJsonValues = 4'000'000;

// The parser's memory follows the number of values, and it aborts if that runs out while it
// unwinds.
absl::Status CheckJsonSize(absl::string_view text) {
  size_t values = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size() && text[i] != 0; ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (!quoted && (c == ',' || c == '[' || c == '{') && ++values > kMaxJsonValues) {
      return Exhausted("its JSON has more than ", kMaxJsonValues, " values");
    }
  }
  return absl::OkStatus();
}

// What follows the header, and how much of it the tensors so far take.
struct Data {
  // Of a tensor with this many elements of `size` bytes.
  absl::StatusOr<absl::string_view> Claim(const json& entry, size_t count, size_t size) {
    const auto [begin, end] = entry.at("data_offsets").get<std::pair<uint64_t, uint64_t>>();
    if (begin > end || end - begin != count * size) {
      return Invalid("its offsets do not fit shape ", FormatShape(entry.at("shape").get<Shape>()));
    }
    if (end > bytes.size()) return Invalid("the file ends inside it");
    claimed += end - begin;
    if (claimed > bytes.size()) return Invalid("it overlaps another");
    return bytes.substr(begin, end - begin);
  }

  absl::string_view bytes;
  size_t claimed = 0;
  // What is left for the tensors, which are copied.
  uint64_t free_floats = UsableMemoryBytes() / sizeof(float);
};

template <typename T>
absl::StatusOr<Tensor> ParseTensor(const json& entry, Data& data) {
  Tensor tensor{.shape = entry.at("shape").get<Shape>()};
  GW_RETURN_IF_ERROR(ValidateShape(tensor.shape));
  const size_t count = ElementCount(tensor.shape);
  GW_ASSIGN_OR_RETURN(const absl::string_view bytes, data.Claim(entry, count, sizeof(T)));
  if (count > data.free_floats) {
    return Exhausted("the tensors need more than the ", FormatBytes(UsableMemoryBytes()),
                     " of memory that this process may use");
  }
  data.free_floats -= count;
  tensor.values.resize(count);
  for (size_t i = 0; i < count; ++i) {
    T value;
    std::memcpy(&value, bytes.data() + i * sizeof value, sizeof value);
    tensor.values[i] = static_cast<float>(value);
  }
  return tensor;
}

absl::string_view BytesOf(const TensorView& tensor) {
  return tensor.type ? tensor.bytes : AsBytes(tensor.values);
}

bool HasElements(const json& entry) {
  const Shape shape = entry.at("shape").get<Shape>();
  return std::count(shape.begin(), shape.end(), 0) == 0;
}

bool HoldsFloats(const std::string& type) {
  return type != "BOOL" && type[0] != 'I' && type[0] != 'U';
}

absl::StatusOr<Tensor> ParseFloats(const std::string& type, const json& entry, Data& data) {
  if (type == "F32") return ParseTensor<float>(entry, data);
  if (type == "F64") return ParseTensor<double>(entry, data);
  if (type == "F16") return ParseTensor<Float16>(entry, data);
  if (type == "BF16") return ParseTensor<BFloat16>(entry, data);
  return Invalid("its type ", Printable(type), " is not supported");
}

template <typename T>
std::vector<T> CopyOf(absl::string_view bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  std::copy(bytes.begin(), bytes.end(), reinterpret_cast<char*>(values.data()));
  return values;
}

absl::StatusOr<SavedTable> ParseTable(const json& ids, const json& rows, Data& data,
                                      const MappedFile& file) {
  const Shape shape = rows.at("shape").get<Shape>();
  if ((ids.at("dtype") != "U64" && ids.at("dtype") != "I64") || rows.at("dtype") != "F32" ||
      shape.size() != 2 || ids.at("shape").get<Shape>() != Shape{shape[0]}) {
    return Invalid("it needs 64-bit ids, and a float32 row for each");
  }
  GW_RETURN_IF_ERROR(ValidateShape({shape[0] == 0 ? 1 : shape[0], shape[1]}));
  const size_t count = shape[0], floats = count * shape[1];
  GW_ASSIGN_OR_RETURN(const absl::string_view keys, data.Claim(ids, count, sizeof(uint64_t)));
  GW_ASSIGN_OR_RETURN(const absl::string_view values, data.Claim(rows, floats, sizeof(float)));
  if (reinterpret_cast<uintptr_t>(keys.data()) % alignof(uint64_t) != 0 ||
      reinterpret_cast<uintptr_t>(values.data()) % alignof(float) != 0) {
    return SavedTable::Of(shape[1], CopyOf<uint64_t>(keys), CopyOf<float>(values));
  }
  return SavedTable{shape[1],
                    {reinterpret_cast<const uint64_t*>(keys.data()), count},
                    {reinterpret_cast<const float*>(values.data()), floats},
                    file.owner};
}

absl::StatusOr<Safetensors> Parse(const MappedFile& file) {
  absl::string_view bytes = file.bytes;
  uint64_t header_size = 0;
  if (bytes.size() < sizeof header_size) return Invalid("too short for a safetensors file");
  std::memcpy(&header_size, bytes.data(), sizeof header_size);
  bytes.remove_prefix(sizeof header_size);
  if (header_size > bytes.size()) return Invalid("not a safetensors file, or cut short");
  GW_RETURN_IF_ERROR(CheckJsonSize(bytes.substr(0, header_size)));
  const json header = json::parse(bytes.begin(), bytes.begin() + header_size);
  Data data{bytes.substr(header_size)};

  Safetensors contents;
  for (const auto& [name, entry] : header.get_ref<const json::object_t&>()) {
    if (name == "__metadata__") {
      if (!entry.is_null()) contents.metadata = entry.get<Metadata>();
      continue;
    }
    const std::string type = entry.at("dtype"), stem(absl::StripSuffix(name, ".rows"));
    if (const auto ids = header.find(stem + ".ids");
        stem != name && ids != header.end() && !HoldsFloats(ids->at("dtype"))) {
      const absl::StatusOr<SavedTable> table = ParseTable(*ids, entry, data, file);
      if (!table.ok()) return Annotate(table.status(), "table " + Printable(stem));
      contents.tables[stem] = *table;
    } else if (HoldsFloats(type) && HasElements(entry)) {
      absl::StatusOr<Tensor> tensor = ParseFloats(type, entry, data);
      if (!tensor.ok()) return Annotate(tensor.status(), "tensor " + Printable(name));
      contents.tensors[name] = *std::move(tensor);
    }
  }
  return contents;
}

absl::StatusOr<std::string> MakeHeader(const std::map<std::string, TensorView>& tensors,
                                       const Metadata& metadata,
                                       const std::map<std::string, StreamedTable>& tables) {
  json header = json::object();
  if (!metadata.empty()) header["__metadata__"] = metadata;
  uint64_t offset = 0;
  const auto declare = [&](const std::string& name, const char* type, json shape, uint64_t bytes) {
    const uint64_t begin = std::exchange(offset, offset + bytes);
    header[name] = {
        {"dtype", type}, {"shape", std::move(shape)}, {"data_offsets", {begin, offset}}};
  };
  // The ids come first, which aligns them.
  for (const auto& [name, table] : tables) {
    declare(name + ".ids", "U64", json::array({table.rows}), 8 * table.rows);
  }
  for (const auto& [name, table] : tables) {
    declare(name + ".rows", "F32", {table.rows, table.width}, 4 * table.rows * table.width);
  }
  for (const auto& [name, tensor] : tensors) {
    declare(name, tensor.type ? tensor.type : "F32", tensor.shape,
            tensor.type ? tensor.bytes.size() : 4 * ElementCount(tensor.shape));
  }
  std::string text = header.dump(-1, ' ', false, json::error_handler_t::replace);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  if (text.size() > kMaxSafetensorsHeader) {
    return Exhausted("its header would take ", FormatBytes(text.size()),
                     ", but safetensors allows ", FormatBytes(kMaxSafetensorsHeader));
  }
  GW_RETURN_IF_ERROR(CheckJsonSize(text));
  return text;
}

// The names that an index assigns to each of its files.
absl::StatusOr<std::map<std::string, std::vector<std::string>>> ReadIndex(const std::string& path) {
  GW_ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxSafetensorsHeader));
  GW_RETURN_IF_ERROR(Annotate(CheckJsonSize(text), path));
  std::map<std::string, std::vector<std::string>> shards;
  try {
    for (const auto& [name, file] : json::parse(text).at("weight_map").get<Metadata>()) {
      shards[file].push_back(name);
    }
  } catch (const json::exception& error) {
    return Invalid(path, ": malformed safetensors index: ", Printable(error.what()));
  }
  return shards;
}

}  // namespace

SavedTable SavedTable::Of(int64_t width, std::vector<uint64_t> ids, std::vector<float> values) {
  const auto owner = std::make_shared<const std::pair<decltype(ids), decltype(values)>>(
      std::move(ids), std::move(values));
  return {width, owner->first, owner->second, owner};
}

absl::Status CheckSafetensors(const std::map<std::string, TensorView>& tensors,
                              const Metadata& metadata) {
  return MakeHeader(tensors, metadata, {}).status();
}

absl::Status WriteSafetensors(const std::string& path,
                              const std::map<std::string, TensorView>& tensors,
                              const Metadata& metadata,
                              const std::map<std::string, StreamedTable>& tables) {
  const absl::StatusOr<std::string> header = MakeHeader(tensors, metadata, tables);
  if (!header.ok()) return Annotate(header.status(), path);
  const std::string& text = *header;
  const uint64_t header_size = text.size();
  return StreamFileAtomically(path, [&](const WriteBytes& write) {
    GW_RETURN_IF_ERROR(write(AsBytes(absl::MakeSpan(&header_size, 1))));
    GW_RETURN_IF_ERROR(write(text));
    for (const auto& [name, table] : tables) GW_RETURN_IF_ERROR(table.write_ids(write));
    for (const auto& [name, table] : tables) GW_RETURN_IF_ERROR(table.write_values(write));
    for (const auto& [name, tensor] : tensors) GW_RETURN_IF_ERROR(write(BytesOf(tensor)));
    return absl::OkStatus();
  });
}

absl::StatusOr<Safetensors> ReadSafetensors(const std::string& path) {
  GW_ASSIGN_OR_RETURN(const MappedFile file, MapFile(path));
  try {
    auto contents = Parse(file);
    if (!contents.ok()) return Annotate(contents.status(), path);
    return contents;
  } catch (const json::exception& error) {
    return Invalid(path, ": malformed safetensors header: ", Printable(error.what()));
  }
}

absl::StatusOr<Safetensors> ReadShardedSafetensors(const std::string& index) {
  namespace fs = std::filesystem;
  GW_ASSIGN_OR_RETURN(const auto shards, ReadIndex(index));
  Safetensors all;
  for (const auto& [file, names] : shards) {
    const fs::path location = fs::path(file).lexically_normal();
    if (location.extension() != ".safetensors" || location.is_absolute() ||
        *location.begin() == "..") {
      return Invalid(index, ": '", Printable(file), "' is no .safetensors file in its folder");
    }
    GW_ASSIGN_OR_RETURN(Safetensors shard,
                        ReadSafetensors(fs::path(index).parent_path() / location));
    for (const std::string& name : names) {
      all.tensors.insert(shard.tensors.extract(name));
      all.tables.insert(shard.tables.extract(std::string(absl::StripSuffix(name, ".rows"))));
    }
    all.metadata.merge(shard.metadata);
  }
  return all;
}

std::vector<std::string> ShardsOf(const std::string& index) {
  const auto shards = ReadIndex(index);
  std::vector<std::string> paths;
  if (!shards.ok()) return paths;
  for (const auto& [file, names] : *shards)
    paths.push_back(std::filesystem::path(index).parent_path() / file);
  return paths;
}

}  // namespace gradwire
