#include "trainer/data/text_reader.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/match.h"
#include "common/base/fingerprint.h"

namespace gradwire {
namespace {

// Follows the quoted fields of a row of CSV, whatever its delimiter.
struct Quotes {
  // `row` is what it was last time, and more.
  void Scan(absl::string_view row) {
    const auto bounds_field = [&](size_t at) {
      return at == row.npos || absl::StrContains(",;\t|\x01", row[at]);
    };
    for (size_t quote = 0; (quote = row.find('"', scanned)) != row.npos;) {
      scanned = quote + 1;
      if (!open) {
        open = bounds_field(row.substr(0, quote).find_last_not_of(' '));
      } else if (row.substr(scanned, 1) == "\"") {
        ++scanned;
      } else {
        open = false;
        malformed |= !bounds_field(row.find_first_not_of(' ', scanned));
      }
    }
    scanned = row.size();
  }

  size_t scanned = 0;
  bool open = false;
  // A field goes on after its closing quote.
  bool malformed = false;
};

}  // namespace

absl::StatusOr<TextReader> TextReader::Open(const std::string& path, Unit unit,
                                            std::vector<uint64_t>* hashes) {
  GW_ASSIGN_OR_RETURN(auto bytes, OpenBytes(path));
  TextReader reader(path, unit, std::move(bytes));
  reader.hashes_ = hashes;
  GW_RETURN_IF_ERROR(reader.Refill().status());
  if (absl::StartsWith(reader.buffer_, "\xef\xbb\xbf")) reader.next_ = 3;
  return reader;
}

absl::StatusOr<bool> TextReader::Refill() {
  constexpr size_t kChunk = 1 << 18;
  buffer_.erase(0, std::exchange(next_, 0));
  const size_t kept = buffer_.size();
  if (kept > kMaxBytes) {
    return Invalid(path_, ":", line_, ": the ", unit_ == kWords ? "word" : "line",
                   " is longer than 64 MiB",
                   inner_lines_ > 0 ? "; is its quote never closed?" : "");
  }
  buffer_.resize(kept + kChunk);
  const absl::StatusOr<size_t> count = reader_->Read(buffer_.data() + kept, kChunk);
  if (!count.ok()) return Annotate(count.status(), path_);
  buffer_.resize(kept + *count);
  GW_RETURN_IF_ERROR(CheckChunk(absl::string_view(buffer_).substr(kept)));
  if (buffer_.find('\0', kept) == buffer_.npos) return *count > 0;
  if (absl::StartsWith(buffer_, "\xff\xfe") || absl::StartsWith(buffer_, "\xfe\xff")) {
    return Invalid(path_, ": it is UTF-16 or UTF-32; save it as UTF-8");
  }
  const int64_t lines = std::count(buffer_.begin(), buffer_.begin() + buffer_.find('\0'), '\n');
  return Invalid(path_, ":", line_ + lines,
                 ": it has a zero byte, so it is neither UTF-8 text nor IDX, NumPy or CIFAR data");
}

absl::Status TextReader::CheckChunk(absl::string_view chunk) {
  if (hashes_ == nullptr) return absl::OkStatus();
  const uint64_t hash = Fingerprint(chunk);
  if (chunk_ == hashes_->size()) hashes_->push_back(hash);
  if ((*hashes_)[chunk_] != hash) return Invalid(path_, " has changed since the job began");
  // The empty chunk at the end may be read again.
  chunk_ += !chunk.empty();
  return absl::OkStatus();
}

// The only zero byte is the one that ends the string.
size_t TextReader::FindEnd(size_t from) const {
  return from + std::strcspn(buffer_.c_str() + from, unit_ == kWords ? " \t\r\n\v\f" : "\r\n");
}

absl::StatusOr<absl::string_view> TextReader::Next() {
  line_ += std::exchange(inner_lines_, 0);
  Quotes quotes;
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
    const absl::string_view text = absl::string_view(buffer_).substr(next_, size);
    if (unit_ == kCsvRows) quotes.Scan(text);
    if (quotes.open && next_ + size < buffer_.size()) {
      inner_lines_ += buffer_[next_ + size++] == '\r' || text.back() != '\r';
      continue;
    }
    // Otherwise a stray quote would hide the rows up to the next one.
    if (quotes.open || (quotes.malformed && inner_lines_ > 0))
      return Invalid(path_, ":", line_, ": it has a quoted field that is not properly closed");
    previous_ = 0;
    next_ += size;
    return text;
  }
}

absl::StatusOr<absl::string_view> TextFiles::Next() {
  for (; file_ < files_.paths().size(); ++file_, reader_.reset()) {
    if (!reader_) {
      GW_ASSIGN_OR_RETURN(TextReader opened, files_.Open(file_));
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
