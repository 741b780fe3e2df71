#include "pserver/core/post_box.h"

namespace gradwire::pserver {

void PostBox::Post(const wire::PostKey& key, const Payload& payload) {
  // A trainer may be waiting for a small post, while a large one only saves time.
  constexpr size_t kSmallBytes = 64, kMaxBytes = 1 << 30, kMaxPosts = 1 << 16;
  if (key.step() > step_) {
    step_ = key.step();
    bytes_ = 0;
    posts_.clear();
  }
  const std::pair name(key.task(), key.part());
  if (key.step() < step_ || posts_.contains(name) || posts_.size() == kMaxPosts ||
      (payload.size() > kSmallBytes && bytes_ + payload.size() > kMaxBytes)) {
    return;
  }
  // The payload may lie in memory that its sender has only lent.
  std::string copy(payload.size(), 0);
  PayloadReader(payload).CopyTo(copy.data(), copy.size());
  bytes_ += copy.size();
  posts_[name] = std::make_shared<const std::string>(std::move(copy));
}

Payload PostBox::Read(const wire::PostKey& key) const {
  Payload payload;
  const auto found = posts_.find({key.task(), key.part()});
  if (key.step() == step_ && found != posts_.end()) payload.Append({*found->second, found->second});
  return payload;
}

}  // namespace gradwire::pserver
