#include "common/base/disk.h"

#include <sys/resource.h>

#include <csignal>

#include "common/base/random.h"
#include "common/base/testing.h"

namespace gradwire {
namespace {

std::string RandomBytes(size_t size) {
  std::string bytes(size, 0);
  for (size_t i = 0; i < size; ++i) bytes[i] = static_cast<char>(RandomAt(size, i));
  return bytes;
}

absl::Status WriteInPieces(const std::string& path, absl::string_view bytes) {
  GW_ASSIGN_OR_RETURN(const std::unique_ptr<Disk::File> file, RealDisk().Create(path));
  for (size_t at = 0, size = 1; at < bytes.size(); at += std::exchange(size, 3 * size))
    GW_RETURN_IF_ERROR(file->Append(bytes.substr(at, size)));
  return file->Sync();
}

TEST(Disk, GivesBackAnyPartOfAFileOfAnySize) {
  const std::string path = testing::TempDir() + "/parts";
  for (const size_t size : {0, 1, 4096, (2 << 20) - 1, 2 << 20, 4 << 20, (9 << 20) + 123}) {
    const std::string bytes = RandomBytes(size);
    ASSERT_OK(WriteInPieces(path, bytes));
    for (Disk* disk : {&RealDisk(), &CopyingDisk()}) {
      const Disk::Reader reader = disk->Open(path).value();
      ASSERT_EQ(reader.size, size);
      EXPECT_TRUE(reader.read(0, size).value().bytes == bytes) << size;
      for (uint64_t i = 0; i < 20; ++i) {
        const size_t offset = RandomAt(1, i) % (size + 1);
        const size_t count = i % 2 == 0 ? size - offset : RandomAt(2, i) % (size - offset + 1);
        EXPECT_TRUE(reader.read(offset, count).value().bytes == bytes.substr(offset, count))
            << count << " bytes at " << offset << " of " << size;
      }
    }
    RealDisk().Remove(path);
  }
}

TEST(Disk, NamesTheCauseWhenAFileCannotGrow) {
  const std::string path = testing::TempDir() + "/limited", bytes = RandomBytes(7 << 20);
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, SIG_IGN);
  for (const rlim_t limit : {1000, 3 << 20, (3 << 20) + 1, (5 << 20) + 1, (7 << 20) - 1}) {
    const rlimit lowered{limit, usual.rlim_max};
    setrlimit(RLIMIT_FSIZE, &lowered);
    const absl::Status written = WriteInPieces(path, bytes);
    setrlimit(RLIMIT_FSIZE, &usual);
    EXPECT_ERROR(written, "File too large") << limit;
    RealDisk().Remove(path);
  }
}

}  // namespace
}  // namespace gradwire
