#pragma once

#include <string>

namespace gradwire {

inline constexpr char kOptionsPagePath[] = "docs/options.md";
inline constexpr char kOptionsPageCommand[] = "./dev bazel run //common/job:write_options_page";

// Returns the reference page of all job options, in Markdown.
std::string OptionsPage();

}  // namespace gradwire
