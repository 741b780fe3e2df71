#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace gradwire::collective {

// Both are numbered as in proto/internal/collective.proto.
enum class DType {
  kFloat32,
  kFloat64,
  kFloat16,
  kBFloat16,
  kInt8,
  kUint8,
  kInt16,
  kInt32,
  kInt64,
  kBool
};
enum class ReduceOp { kSum, kMean, kMax, kMin, kProduct, kBitAnd, kBitOr, kBitXor };

size_t SizeOf(DType type);

// Contiguous row-major elements. Any size may be 0, and no axes mean one element.
struct Array {
  DType type = DType::kFloat32;
  std::vector<int64_t> shape;
  void* data = nullptr;
  // Keeps `data` alive. If it is null, the caller does, until the call is done.
  std::shared_ptr<void> owner;
  // For memory that the host cannot touch, such as a GPU's: copies between it and the host, in
  // either direction, and returns when that is done. An input is read when the call is made, and an
  // output is written by its first Wait.
  std::function<absl::Status(void* to, const void* from, size_t bytes)> copy;

  size_t bytes() const;
};

// What a call gives one member.
struct Result {
  // Null data if the member gets nothing, as off the root of a gather.
  Array array;
  // Gathers and all-to-all: how many of its rows came from each member.
  std::vector<int64_t> rows;
  // The root's CallOptions::note.
  std::string note;
};

}  // namespace gradwire::collective
