// Errors that name the system's limit, where a process runs out of descriptors or threads.

#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "common/base/status.h"

namespace gradwire {

// Returns how many descriptors this process may have open.
uint64_t DescriptorLimit();

// Returns the text of an errno, with the limit if the descriptors have run out.
std::string DescribeError(int error);

absl::StatusOr<std::thread> StartThread(std::function<void()> body);

// gRPC says nothing when it is refused a thread, and later waits for ever for that thread to end.
// So if no thread can be started just after gRPC has made `object`, this never lets it be
// destroyed.
void KeepIfOutOfThreads(std::shared_ptr<void> object);

}  // namespace gradwire
