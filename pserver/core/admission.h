// Whether a Join may be served.

#pragma once

#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/base/status.h"
#include "common/checkpoint/folder.h"
#include "common/plan/limits.h"
#include "common/rows/buckets.h"
#include "common/trace/tracer.h"
#include "proto/internal/pserver.pb.h"

namespace gradwire::pserver {

struct ServerOptions {
  // Every pserver of the job, and this one's position.
  std::vector<std::string> endpoints;
  uint32_t index = 0;
  uint32_t trainers = 1;
  uint64_t boot_id = 0;
  absl::Duration timeout = kDefaultTimeout;
  // A shard that could need more is refused.
  uint64_t memory_bytes = UINT64_MAX;
  // How many pservers share that memory.
  uint32_t memory_sharers = 1;
  std::optional<CheckpointFolder> checkpoints;
  // If set, the trainers must have the same.
  std::optional<uint32_t> replicas;
  // As in Join.
  uint32_t copy = 0;
  // The process's, which starts when a trainer asks. It may be null.
  std::shared_ptr<Tracer> tracer;
  // A job that is stopped before its end gives CANCELLED, and not OK.
  bool fail_if_stopped = false;

  Place place() const {
    const uint32_t pservers = endpoints.size();
    return {(index + pservers - copy) % pservers, pservers};
  }
};

// The protocol, the cluster, and a well-formed program that fits in memory. Addresses are not
// compared, since one pserver can have several names.
absl::Status CheckJoin(const v1::Join& join, const ServerOptions& options);

// That `join` describes the same job as `first`. The error names each difference.
absl::Status CheckSameJob(const v1::Join& join, const v1::Join& first);

uint64_t ShardBytes(const v1::PserverProgram& program);

// What the tables of a program that has passed CheckJoin may take.
uint64_t TableMemory(const v1::Join& join, const ServerOptions& options);

}  // namespace gradwire::pserver
