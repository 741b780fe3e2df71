#pragma once

namespace gradwire {

// A job's processes must all have the same version. The Python package takes its own from this
// line.
inline constexpr char kVersion[] = "0.2.0.dev0";

}  // namespace gradwire
