// Reading and writing past the page cache.

#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <memory>

namespace gradwire::direct_io {

// The addresses, offsets and sizes of direct I/O are multiples of this.
inline constexpr size_t kAlignment = 4096;

inline size_t Aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

inline std::shared_ptr<char[]> NewBuffer(size_t bytes) {
  // An aligned allocation would leave holes in the heap.
  std::shared_ptr<char[]> memory(new char[bytes + kAlignment]);
  return {memory, memory.get() + -reinterpret_cast<uintptr_t>(memory.get()) % kAlignment};
}

// Makes one read or write of a file direct, and returns how many bytes it has moved. Some file
// systems refuse that, so the caller moves the rest in the usual way, which also finds any error.
template <typename Transfer>
size_t Try(int file, Transfer transfer) {
  if (fcntl(file, F_SETFL, O_DIRECT) != 0) return 0;
  const ssize_t count = transfer();
  fcntl(file, F_SETFL, 0);
  return std::max<ssize_t>(count, 0);
}

}  // namespace gradwire::direct_io
