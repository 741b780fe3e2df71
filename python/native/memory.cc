// The functions of gradwire._native that work on arrays and need no job.

#include <pybind11/stl.h>

#include <cmath>

#include "common/base/fingerprint.h"
#include "common/optimizer/kernels.h"
#include "common/rows/id_set.h"
#include "common/rows/pooling.h"
#include "common/tensor/safetensors.h"
#include "python/native/binding.h"

namespace gradwire {
namespace {

namespace py = pybind11;

uint64_t Checksum(RawSpan bytes) { return Fingerprint(AsBytes(SpanOf<const char>(bytes))); }

double Norm(const std::vector<RawSpan>& arrays) {
  double sum = 0;
  for (const RawSpan& array : arrays) sum += QuickSumOfSquares(SpanOf<const float>(array));
  return std::sqrt(sum);
}

double NormOfRows(RawSpan ids, RawSpan gradients) {
  if (ids.second == 0) return 0;
  const size_t width = gradients.second / ids.second;
  IdSet distinct;
  std::vector<uint32_t> positions(ids.second);
  distinct.Add(SpanOf<const uint64_t>(ids), positions.data());
  std::vector<float> sums(distinct.ids().size() * width);
  AddRows(SpanOf<const float>(gradients).data(), 1, positions, width, sums.data());
  return std::sqrt(SumOfSquares({{sums.data(), 1}}, sums.size()));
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
  module.def("norm_of_rows", NormOfRows);
  module.def("save", Save);
}

}  // namespace gradwire
