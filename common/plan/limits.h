// The limits of a model and a cluster. docs/reference.md lists those that users can meet.

#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/time/time.h"

namespace gradwire {

inline constexpr int64_t kMaxBlockBytes = 64 << 20;
inline constexpr int kMaxBlocks = 1 << 20;
inline constexpr int kMaxPservers = 1024;
inline constexpr int kMaxTrainers = 1024;
inline constexpr int kMaxSlices = 1024;
// The ids of trainers and pservers are below this. A trainer with kNoTrainerId asks for one.
inline constexpr uint32_t kMaxId = 1 << 20;
inline constexpr uint32_t kNoTrainerId = UINT32_MAX;
inline constexpr int kMaxTables = 4096;
inline constexpr int kMaxRowWidth = 1 << 16;
inline constexpr size_t kMaxRowBytes = 96 << 20;
// Each table's ids are hashed into this many buckets.
inline constexpr uint32_t kBuckets = 256;
// A block's arrays: the weights, the states of any optimizer, and the error that a compression
// carries.
inline constexpr uint32_t kPlanes = 4;
inline constexpr uint32_t kErrorPlane = 3;
// In mode geo, each step between two exchanges has a report in the second.
inline constexpr int64_t kMaxLocalSteps = 100'000;

// The longest Commit.note.
inline constexpr size_t kMaxNoteBytes = 4 << 10;

// The Commit.refresh with which a relaxed job's trainer waits until all have finished.
inline constexpr uint64_t kRefreshAtTheEnd = UINT64_MAX;

// Smaller blocks share a message until it holds this much.
inline constexpr size_t kMessageTargetBytes = 256 << 10;

inline constexpr absl::Duration kDefaultTimeout = absl::Seconds(60);
inline constexpr absl::Duration kMinTimeout = absl::Milliseconds(200);
inline constexpr absl::Duration kMaxTimeout = absl::Hours(24 * 365);
inline constexpr int kHeartbeatsPerTimeout = 4;

}  // namespace gradwire
