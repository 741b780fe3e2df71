// Whether a pserver may serve a Join, or open a view.

#pragma once

#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/base/thread_pool.h"
#include "common/checkpoint/folder.h"
#include "common/plan/limits.h"
#include "common/tensor/buffer_pool.h"
#include "common/trace/tracer.h"
#include "proto/internal/control.pb.h"
#include "pserver/storage/table_set.h"

namespace gradwire::pserver {

struct ServerOptions {
  // The job as it begins: every pserver, this one's id, and the number of trainers.
  std::vector<std::string> endpoints;
  uint32_t index = 0;
  uint32_t trainers = 1;
  // A random number that names this process.
  uint64_t boot_id = 0;
  absl::Duration timeout = kDefaultTimeout;
  // A partition that could need more memory than this is refused.
  uint64_t memory_bytes = UINT64_MAX;
  // How many pservers share that memory.
  uint32_t memory_sharers = 1;
  // The folders of --checkpoint_dir and --continue_from. A pserver reads no other.
  std::optional<CheckpointFolder> checkpoints;
  std::optional<CheckpointFolder> continue_from;
  // The folder of --table_dir, or empty.
  std::string table_dir;
  // If set, the trainers must have the same --replicas.
  std::optional<uint32_t> replicas;
  // The process's tracer, which starts when a trainer asks. It may be null.
  std::shared_ptr<Tracer> tracer;
  // The blocks and their gradients lie in these buffers.
  BufferPool buffers{BufferPool::kPrivate};
  // If set, its threads share the work on tables with the caller.
  ThreadPool* helpers = nullptr;
  // A job that is stopped before its end gives CANCELLED, and not OK.
  bool fail_if_stopped = false;
  // The file of common/job/roster_file.h, or empty.
  std::string roster_file;
};

// Checks that a Join is well-formed.
absl::Status ValidateJoin(const wire::Join& join);

// Checks that a valid Join has reached the right pserver, and that its program fits in memory.
// Addresses are not compared, since one pserver can have several names.
absl::Status CheckJoin(const wire::Join& join, const ServerOptions& options);

// The error for a trainer that expects another number of trainers than the job has.
absl::Status OtherTrainerCount(const wire::Join& join, uint32_t trainers);

// Checks that `join` has the settings of `first`. The error names each difference.
absl::Status CheckSameSettings(const wire::Join& join, const wire::Join& first);

// Checks that `join` describes the same job as `first`. The error names each difference.
absl::Status CheckSameJob(const wire::Join& join, const wire::Join& first);

// Checks that a view fits the job, and that this pserver shares the lead's checkpoint folder.
absl::Status CheckOpenView(const wire::OpenView& request, const wire::Join& job,
                           const wire::Roster& roster, const ServerOptions& options);

// These two take a Join that has passed CheckJoin.
uint32_t PartitionOf(const wire::Join& join);
TableBudget TableBudgetOf(const wire::Join& join, const ServerOptions& options);

}  // namespace gradwire::pserver
