#include "serving/infer_request.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/numbers.h"
#include "common/base/report.h"
#include "common/tensor/half.h"

namespace gradwire {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxArrays = 1'000'000, kMaxTensors = 10'000;

template <typename... Parts>
absl::Status TooLarge(const Parts&... parts) {
  return absl::OutOfRangeError(absl::StrCat("a request has at most ", parts...));
}

template <typename Stored, typename Value = Stored>
Json Decode(const char* bytes) {
  Stored stored;
  std::memcpy(&stored, bytes, sizeof stored);
  return static_cast<Value>(stored);
}

struct Datatype {
  enum Kind { kText, kBool, kInteger, kFloat };

  absl::string_view name;
  Kind kind;
  // The size of a binary value, or of the length before a binary string.
  size_t bytes;
  Json (*decode)(const char*);

  bool Takes(const Json& value) const {
    if (value.is_null() || (kind == kText && value.is_primitive())) return true;
    return kind == kBool      ? value.is_boolean()
           : kind == kInteger ? value.is_number_integer()
                              : value.is_number();
  }
};

constexpr Datatype kDatatypes[] = {{"BYTES", Datatype::kText, 4, Decode<uint32_t>},
                                   {"BOOL", Datatype::kBool, 1, Decode<uint8_t, bool>},
                                   {"UINT8", Datatype::kInteger, 1, Decode<uint8_t>},
                                   {"UINT16", Datatype::kInteger, 2, Decode<uint16_t>},
                                   {"UINT32", Datatype::kInteger, 4, Decode<uint32_t>},
                                   {"UINT64", Datatype::kInteger, 8, Decode<uint64_t>},
                                   {"INT8", Datatype::kInteger, 1, Decode<int8_t>},
                                   {"INT16", Datatype::kInteger, 2, Decode<int16_t>},
                                   {"INT32", Datatype::kInteger, 4, Decode<int32_t>},
                                   {"INT64", Datatype::kInteger, 8, Decode<int64_t>},
                                   {"BF16", Datatype::kFloat, 2, Decode<BFloat16, float>},
                                   {"FP16", Datatype::kFloat, 2, Decode<Float16, float>},
                                   {"FP32", Datatype::kFloat, 4, Decode<float>},
                                   {"FP64", Datatype::kFloat, 8, Decode<double>}};

// An object's member, or null if it has none.
const Json& Member(const Json& object, const char* name) {
  static const Json* const kNull = new Json;
  const auto found = object.find(name);
  return found == object.end() ? *kNull : *found;
}

const Json& Parameter(const Json& object, const char* name) {
  return Member(Member(object, "parameters"), name);
}

absl::StatusOr<Json> ParseJson(absl::string_view text) {
  // An array or an object takes a hundred times the memory of its bracket.
  if (size_t(std::ranges::count(text, '[') + std::ranges::count(text, '{')) > kMaxArrays)
    return TooLarge(kMaxArrays, " brackets and braces");
  try {
    return Json::parse(text.begin(), text.end());
  } catch (const Json::exception& error) {
    const absl::string_view what = error.what();
    return Invalid("the body is not JSON: ", Printable(what.substr(what.find(' ') + 1)));
  }
}

// `room` is how many values the request may still have, and this takes the tensor's from it.
absl::StatusOr<Shape> ReadShape(const Json& sizes, int64_t& room) {
  if (!sizes.is_array() || sizes.empty() || sizes.size() > kMaxRank ||
      !std::ranges::all_of(sizes, &Json::is_number_unsigned)) {
    return Invalid("'shape' must list 1 to ", kMaxRank, " sizes, of which the first is the rows");
  }
  if (sizes[0].get<uint64_t>() > kMaxRequestRows) return TooLarge(kMaxRequestRows, " rows");
  Shape shape;
  double count = 1;
  for (const Json& size : sizes) {
    if ((count *= std::max(1.0, size.get<double>())) > room)
      return TooLarge(kMaxRequestValues, " values");
    shape.push_back(size.get<int64_t>());
  }
  room -= int64_t(count);
  return shape;
}

// `data` is flat, or nested as the shape is from `axis` on.
absl::Status TakeValues(Json& data, const Datatype& type, size_t axis, InputTensor& tensor) {
  const bool is_flat = data.empty() || !data[0].is_array();
  const int64_t wanted = is_flat ? ElementCount({tensor.shape.begin() + axis, tensor.shape.end()})
                                 : tensor.shape[axis];
  if (std::ssize(data) != wanted || (!is_flat && axis + 1 == tensor.shape.size()))
    return Invalid("its 'data' does not have the shape ", FormatShape(tensor.shape));
  for (Json& value : data) {
    if (!is_flat && value.is_array()) {
      GW_RETURN_IF_ERROR(TakeValues(value, type, axis + 1, tensor));
    } else if (is_flat && type.Takes(value)) {
      tensor.values.push_back(std::move(value));
    } else {
      return Invalid("value ", tensor.values.size(), " is a JSON ", value.type_name(),
                     " that does not fit the shape or the datatype ", type.name);
    }
  }
  return absl::OkStatus();
}

absl::Status DecodeValues(absl::string_view bytes, const Datatype& type, InputTensor& tensor) {
  const size_t count = ElementCount(tensor.shape);
  while (tensor.values.size() < count && bytes.size() >= type.bytes) {
    Json value = type.decode(bytes.data());
    bytes.remove_prefix(type.bytes);
    if (type.kind == Datatype::kText) {
      const size_t length = value.get<size_t>();
      if (length > bytes.size()) break;
      value = std::string(bytes.substr(0, length));
      bytes.remove_prefix(length);
    }
    tensor.values.push_back(std::move(value));
  }
  if (tensor.values.size() == count && bytes.empty()) return absl::OkStatus();
  return Invalid("its binary data is not ", Count(count, "value"), " of ", type.name);
}

// Takes the tensor's bytes from the front of `binary`, if it has some there.
absl::Status ReadTensor(Json& input, absl::string_view& binary, int64_t& room,
                        InputTensor& tensor) {
  GW_ASSIGN_OR_RETURN(tensor.shape, ReadShape(Member(input, "shape"), room));
  const auto* name = Member(input, "datatype").get_ptr<const std::string*>();
  const Datatype* type =
      std::ranges::find(kDatatypes, name ? *name : absl::string_view(), &Datatype::name);
  if (type == std::end(kDatatypes))
    return Invalid("'datatype' must be BYTES, FP32, FP64, INT64 or another of the protocol's");
  tensor.is_float32 = type->kind == Datatype::kFloat && type->bytes <= sizeof(float);
  if (const Json& size = Parameter(input, "binary_data_size"); !size.is_null()) {
    if (!size.is_number_unsigned() || size.get<size_t>() > binary.size())
      return Invalid("its 'binary_data_size' is not within the body");
    const absl::string_view own = binary.substr(0, size.get<size_t>());
    binary.remove_prefix(own.size());
    return DecodeValues(own, *type, tensor);
  }
  if (!Member(input, "data").is_array()) return Invalid("it needs an array as 'data'");
  return TakeValues(input["data"], *type, 0, tensor);
}

absl::Status CheckNamed(const Json& list, const char* key) {
  if (list.size() > kMaxTensors) return TooLarge(kMaxTensors, " ", key);
  const auto is_named = [](const Json& entry) { return Member(entry, "name").is_string(); };
  if (list.is_array() && std::ranges::all_of(list, is_named)) return absl::OkStatus();
  return Invalid("'", key, "' must be an array of objects, each with a 'name'");
}

}  // namespace

absl::StatusOr<InferRequest> InferRequest::Parse(absl::string_view body,
                                                 std::optional<absl::string_view> json_bytes) {
  size_t size = body.size();
  if (json_bytes && (!absl::SimpleAtoi(*json_bytes, &size) || size > body.size()))
    return Invalid("Inference-Header-Content-Length is not within the body");
  GW_ASSIGN_OR_RETURN(Json root, ParseJson(body.substr(0, size)));
  InferRequest request;
  if (const Json& id = Member(root, "id"); !id.is_null()) {
    if (!id.is_string()) return Invalid("'id' must be a string");
    request.id = id.get<std::string>();
  }

  GW_RETURN_IF_ERROR(CheckNamed(Member(root, "inputs"), "inputs"));
  absl::string_view binary = body.substr(size);
  int64_t room = kMaxRequestValues;
  for (Json& input : root["inputs"]) {
    InputTensor& tensor = request.inputs.emplace_back(InputTensor{input["name"]});
    if (const absl::Status read = ReadTensor(input, binary, room, tensor); !read.ok())
      return Annotate(read, "input '" + Printable(tensor.name) + "'");
  }
  if (request.inputs.empty()) return Invalid("'inputs' is empty");
  if (!binary.empty()) return Invalid("the body has ", binary.size(), " bytes after its tensors");

  request.binary_outputs = Parameter(root, "binary_data_output") == true;
  const Json& outputs = Member(root, "outputs");
  if (!outputs.is_null()) GW_RETURN_IF_ERROR(CheckNamed(outputs, "outputs"));
  for (const Json& output : outputs) {
    if (!Parameter(output, "classification").is_null())
      return Invalid("the classification extension is not supported; ask for the output 'class'");
    const Json& binary_data = Parameter(output, "binary_data");
    request.outputs.push_back(
        {output["name"], binary_data.is_null() ? request.binary_outputs : binary_data == true});
  }
  return request;
}

}  // namespace gradwire
