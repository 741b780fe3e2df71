// The functions of gradwire._native that work on arrays and need no job.

#include <pybind11/stl.h>

#include <cmath>

#include "common/base/fingerprint.h"
#include "common/optimizer/kernels.h"
#include "common/tensor/safetensors.h"
#include "python/native/binding.h"
#include "trainer/api/row_gradient.h"

namespace gradwire {
namespace {

namespace py = pybind11;

uint64_t Checksum(RawSpan bytes) { return Fingerprint(AsBytes(SpanOf<const char>(bytes))); }

double Norm(const std::vector<RawSpan>& arrays) {
  double sum = 0;
  for (const RawSpan& array : arrays) sum += QuickSumOfSquares(SpanOf<const float>(array));
  return std::sqrt(sum);
}

// Copies the values into memory of the same size.
template <typename T>
void CopyOut(absl::Span<const T> values, RawSpan to) {
  GW_CHECK(values.size() == to.second);
  std::ranges::copy(values, SpanOf<T>(to).begin());
}

void BindRowGradient(py::module_& module) {
  py::class_<IdList, std::shared_ptr<IdList>>(module, "IdList").def(py::init([](RawSpan ids) {
    return std::make_shared<IdList>(SpanOf<const uint64_t>(ids));
  }));
  py::class_<RowGradient, std::shared_ptr<RowGradient>>(module, "RowGradient")
      .def(py::init<size_t>())
      .def_property_readonly("distinct_count",
                             [](RowGradient& self) { return self.Merged(0).ids.size(); })
      .def("add",
           [](RowGradient& self, std::shared_ptr<IdList> ids, RawSpan rows, size_t stride) {
             GW_CHECK(rows.second == ids->all().size() * self.width());
             self.Add(std::move(ids), SpanOf<const float>(rows).data(), stride);
           })
      .def("scale", &RowGradient::Scale)
      .def("norm", &RowGradient::Norm)
      .def("copy_to", [](RowGradient& self, RawSpan ids, RawSpan rows) {
        const Rows merged = self.Merged(0);
        CopyOut(merged.ids, ids);
        CopyOut(merged.values, rows);
      });
}

void Save(const std::string& path, const std::map<std::string, std::pair<Shape, RawSpan>>& tensors,
          const std::map<std::string, std::tuple<int64_t, RawSpan, RawSpan>>& tables) {
  std::map<std::string, TensorView> views;
  for (const auto& [name, tensor] : tensors) {
    views[name] = {tensor.first, SpanOf<const float>(tensor.second)};
  }
  const auto writer = [](absl::string_view bytes) {
    return [bytes](const WriteBytes& write) { return write(bytes); };
  };
  std::map<std::string, StreamedTable> streams;
  for (const auto& [name, table] : tables) {
    const auto [width, ids, rows] = table;
    streams[name] = {ids.second, width, writer(AsBytes(SpanOf<const uint64_t>(ids))),
                     writer(AsBytes(SpanOf<const float>(rows)))};
  }
  const absl::Status status = WriteSafetensors(path, views, {}, streams);
  if (!status.ok()) RaiseAs(PyExc_OSError, status);
}

}  // namespace

void BindMemory(py::module_& module) {
  module.def("checksum", Checksum);
  module.def("norm", Norm);
  module.def("save", Save);
  BindRowGradient(module);
}

}  // namespace gradwire
