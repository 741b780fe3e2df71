#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "absl/status/status.h"

namespace gradwire {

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

}  // namespace gradwire
