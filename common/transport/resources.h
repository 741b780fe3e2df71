// Errors that name the system's limit, where a process runs out of descriptors or threads.

#pragma once

#include <functional>
#include <string>
#include <thread>

#include "common/base/status.h"

namespace gradwire {

// Returns how many descriptors this process may have open.
uint64_t DescriptorLimit();

// Returns the text of an errno, with the limit if the descriptors have run out.
std::string DescribeError(int error);

absl::StatusOr<std::thread> StartThread(std::function<void()> body);

}  // namespace gradwire
