#include "trainer/data/text_reader.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/match.h"

namespace gradwire {

absl::StatusOr<TextReader> TextReader::Open(const std::string& path, Unit unit) {
  GW_ASSIGN_OR_RETURN(auto bytes, OpenBytes(path));
  TextReader reader(path, unit, std::move(bytes));
  GW_RETURN_IF_ERROR(reader.Refill().status());
  if (absl::StartsWith(reader.buffer_, "\xef\xbb\xbf")) reader.next_ = 3;
  return reader;
}

absl::StatusOr<bool> TextReader::Refill() {
  constexpr size_t kChunk = 1 << 18;
  buffer_.erase(0, std::exchange(next_, 0));
  const size_t kept = buffer_.size();
  if (kept > kMaxBytes) {
    return Invalid(path_, ":", line_, ": the ", unit_ == kLines ? "line" : "word",
                   " is longer than 64 MiB");
  }
  buffer_.resize(kept + kChunk);
  const absl::StatusOr<size_t> count = reader_->Read(buffer_.data() + kept, kChunk);
  if (!count.ok()) return Annotate(count.status(), path_);
  buffer_.resize(kept + *count);
  if (buffer_.find('\0', kept) == buffer_.npos) return *count > 0;
  if (absl::StartsWith(buffer_, "\xff\xfe") || absl::StartsWith(buffer_, "\xfe\xff")) {
    return Invalid(path_, ": it is UTF-16 or UTF-32; save it as UTF-8");
  }
  const int64_t lines = std::count(buffer_.begin(), buffer_.begin() + buffer_.find('\0'), '\n');
  return Invalid(path_, ":", line_ + lines,
                 ": it has a zero byte, so it is neither UTF-8 text nor IDX, NumPy or CIFAR data");
}

// The only zero byte is the one that ends the string.
size_t TextReader::FindEnd(size_t from) const {
  return from + std::strcspn(buffer_.c_str() + from, unit_ == kLines ? "\r\n" : " \t\r\n\v\f");
}

absl::StatusOr<absl::string_view> TextReader::Next() {
  for (size_t size = 0;;) {
    const size_t end = FindEnd(next_ + size);
    size = end - next_;
    if (end == buffer_.size()) {
      GW_ASSIGN_OR_RETURN(const bool more, Refill());
      if (more) continue;
    } else if (size == 0) {
      const char separator = buffer_[next_++];
      line_ += separator == '\r' || (separator == '\n' && previous_ != '\r');
      previous_ = separator;
      continue;
    }
    previous_ = 0;
    next_ += size;
    return absl::string_view(buffer_).substr(next_ - size, size);
  }
}

absl::StatusOr<absl::string_view> TextFiles::Next() {
  for (; file_ < paths_.size(); ++file_, reader_.reset()) {
    if (!reader_) {
      GW_ASSIGN_OR_RETURN(TextReader opened, TextReader::Open(paths_[file_], unit_));
      reader_ = std::make_unique<TextReader>(std::move(opened));
    }
    TextReader& reader = *reader_;
    GW_ASSIGN_OR_RETURN(const absl::string_view text, reader.Next());
    line_ = reader.line();
    if (!text.empty()) return text;
  }
  return "";
}

}  // namespace gradwire
