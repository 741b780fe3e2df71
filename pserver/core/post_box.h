#pragma once

#include <map>

#include "common/base/payload.h"
#include "proto/internal/pserver.pb.h"

namespace gradwire::pserver {

// Keeps the results that trainers leave for each other, as wire::PostKey describes. It holds those
// of the view's latest step, and drops a large post for which it has no room.
class PostBox {
 public:
  void Post(const wire::PostKey& key, const Payload& payload);
  // Empty if there is no such post.
  Payload Read(const wire::PostKey& key) const;

 private:
  uint64_t step_ = 0;
  size_t bytes_ = 0;
  // By task and part.
  std::map<std::pair<uint64_t, uint32_t>, std::shared_ptr<const std::string>> posts_;
};

}  // namespace gradwire::pserver
