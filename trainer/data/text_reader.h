#pragma once

#include <memory>
#include <string>
#include <vector>

#include "trainer/data/byte_reader.h"

namespace gradwire {

// The lines or the words of a text file, gzipped or not, with any line ends and with or without a
// byte-order mark. It holds only a little of the file at a time. Its errors name the file.
class TextReader {
 public:
  // A row of CSV is a line, or several if a quoted field spans them.
  enum Unit { kLines, kCsvRows, kWords };
  static constexpr size_t kMaxBytes = 64 << 20;

  // `hashes` may hold those of the chunks that an earlier reader has read, and gets the rest. A
  // chunk that differs from the earlier one is an error.
  static absl::StatusOr<TextReader> Open(const std::string& path, Unit unit,
                                         std::vector<uint64_t>* hashes = nullptr);

  // The next one that is not empty, valid until the next call; an empty one at the end.
  absl::StatusOr<absl::string_view> Next();
  // Of the one that Next gave, from 1.
  int64_t line() const { return line_; }

 private:
  TextReader(std::string path, Unit unit, std::unique_ptr<ByteReader> reader)
      : path_(std::move(path)), unit_(unit), reader_(std::move(reader)) {}
  // Drops what has been given, and reads more. False at the end.
  absl::StatusOr<bool> Refill();
  absl::Status CheckChunk(absl::string_view chunk);
  size_t FindEnd(size_t from) const;

  std::string path_;
  Unit unit_;
  std::unique_ptr<ByteReader> reader_;
  std::string buffer_;
  size_t next_ = 0;
  int64_t line_ = 1;
  // The line ends within the row that Next gave.
  int64_t inner_lines_ = 0;
  char previous_ = 0;
  std::vector<uint64_t>* hashes_ = nullptr;
  size_t chunk_ = 0;
};

// Text files that are read more than once. A later pass fails where it meets other bytes than the
// first did. Once the first has ended, several may run at a time.
class TextFileSet {
 public:
  TextFileSet(std::vector<std::string> paths, TextReader::Unit unit)
      : paths_(std::move(paths)), unit_(unit), hashes_(paths_.size()) {}

  const std::vector<std::string>& paths() const { return paths_; }
  absl::StatusOr<TextReader> Open(size_t file) const {
    return TextReader::Open(paths_[file], unit_, &hashes_[file]);
  }

 private:
  std::vector<std::string> paths_;
  TextReader::Unit unit_;
  mutable std::vector<std::vector<uint64_t>> hashes_;
};

// One pass over such files, one after another.
class TextFiles {
 public:
  // `files` must outlive it.
  explicit TextFiles(const TextFileSet& files) : files_(files) {}

  absl::StatusOr<absl::string_view> Next();
  size_t file() const { return file_; }
  int64_t line() const { return line_; }

 private:
  const TextFileSet& files_;
  size_t file_ = 0;
  int64_t line_ = 0;
  std::unique_ptr<TextReader> reader_;
};

}  // namespace gradwire
