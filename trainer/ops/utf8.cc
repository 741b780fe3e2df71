#include "trainer/ops/utf8.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "common/base/report.h"

namespace gradwire {

std::string ToUtf8(const std::string& text) {
  if (std::all_of(text.begin(), text.end(), absl::ascii_isascii)) return text;
  using nlohmann::json;
  return json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace));
}

absl::Status CheckUtf8(const google::protobuf::Message& message) {
  using Field = google::protobuf::FieldDescriptor;
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const Field*> fields;
  reflection.ListFields(message, &fields);
  for (const Field* field : fields) {
    if (field->type() != Field::TYPE_MESSAGE && field->type() != Field::TYPE_STRING) continue;
    const bool list = field->is_repeated();
    for (int i = 0; i < (list ? reflection.FieldSize(message, field) : 1); ++i) {
      if (field->type() == Field::TYPE_MESSAGE) {
        GW_RETURN_IF_ERROR(CheckUtf8(list ? reflection.GetRepeatedMessage(message, field, i)
                                          : reflection.GetMessage(message, field)));
        continue;
      }
      const std::string text = list ? reflection.GetRepeatedString(message, field, i)
                                    : reflection.GetString(message, field);
      if (ToUtf8(text) == text) continue;
      return Invalid("the name '", Printable(absl::CHexEscape(text)), "' is not UTF-8; rename it");
    }
  }
  return absl::OkStatus();
}

}  // namespace gradwire
