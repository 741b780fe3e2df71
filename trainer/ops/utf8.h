// Protobuf writes a string field that is not UTF-8, but then cannot read the message back. So such
// a name has to be kept out of checkpoints, saved models and plans.

#pragma once

#include <google/protobuf/message.h>

#include <string>

#include "absl/status/status.h"

namespace gradwire {

// Replaces each byte that is not part of a UTF-8 character with U+FFFD.
std::string ToUtf8(const std::string& text);

// Checks every string field of the message, and of the messages within it.
absl::Status CheckUtf8(const google::protobuf::Message& message);

}  // namespace gradwire
