#pragma once

namespace gradwire {

// The Python package takes its version from this line too.
inline constexpr char kVersion[] = "0.1.0";

}  // namespace gradwire
