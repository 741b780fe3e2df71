#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "absl/status/status.h"
#include "absl/types/span.h"

namespace gradwire {

// An address and a number of elements.
using RawSpan = std::pair<uintptr_t, size_t>;

template <typename T>
absl::Span<T> SpanOf(RawSpan raw) {
  return {reinterpret_cast<T*>(raw.first), raw.second};
}

// Raises the status's message as a Python exception of this type.
[[noreturn]] inline void RaiseAs(const pybind11::handle& type, const absl::Status& status) {
  const pybind11::bytes bytes{std::string(status.message())};
  PyErr_SetObject(type.ptr(), bytes.attr("decode")("utf-8", "replace").ptr());
  throw pybind11::error_already_set();
}

inline pybind11::object ErrorType(const char* name) {
  return pybind11::module_::import("gradwire._errors").attr(name);
}

void BindClient(pybind11::module_& module);
void BindFollowing(pybind11::module_& module);
void BindMemory(pybind11::module_& module);
void BindScoring(pybind11::module_& module);

}  // namespace gradwire
