// The fuzz targets for the bytes under the frames, which a peer can fill with anything.

#pragma once

#include <string>
#include <vector>

#include "common/base/status.h"

namespace gradwire {

// An input's first byte chooses a socket or shared memory, and the rest goes through that to a
// RecordReader. OK if the records came to a good end.
absl::Status RunChannel(absl::string_view bytes, const std::string& folder);
std::vector<std::string> ChannelSeeds(const std::string& folder);

// An input is a list of pairs of bytes. Each sends a frame through shared memory, receives one, or
// overwrites a byte of that memory's counters or records. OK if every frame came as it was sent.
absl::Status RunScribbles(absl::string_view bytes, const std::string& folder);
std::vector<std::string> ScribbleSeeds(const std::string& folder);

}  // namespace gradwire
