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
  enum Unit { kLines, kWords };
  static constexpr size_t kMaxBytes = 64 << 20;

  static absl::StatusOr<TextReader> Open(const std::string& path, Unit unit);

  // The next one that is not empty, valid until the next call; an empty one at the end.
  absl::StatusOr<absl::string_view> Next();
  // Of the one that Next gave, from 1.
  int64_t line() const { return line_; }

 private:
  TextReader(std::string path, Unit unit, std::unique_ptr<ByteReader> reader)
      : path_(std::move(path)), unit_(unit), reader_(std::move(reader)) {}
  // Drops what has been given, and reads more. False at the end.
  absl::StatusOr<bool> Refill();
  size_t FindEnd(size_t from) const;

  std::string path_;
  Unit unit_;
  std::unique_ptr<ByteReader> reader_;
  std::string buffer_;
  size_t next_ = 0;
  int64_t line_ = 1;
  char previous_ = 0;
};

// The same over several files, one after another.
class TextFiles {
 public:
  // `paths` must outlive it.
  TextFiles(const std::vector<std::string>& paths, TextReader::Unit unit)
      : paths_(paths), unit_(unit) {}

  absl::StatusOr<absl::string_view> Next();
  size_t file() const { return file_; }
  int64_t line() const { return line_; }

 private:
  const std::vector<std::string>& paths_;
  const TextReader::Unit unit_;
  size_t file_ = 0;
  int64_t line_ = 0;
  std::unique_ptr<TextReader> reader_;
};

}  // namespace gradwire
