// Binds the Predictor, and the hash of a log's ids.

#include <pybind11/stl.h>

#include "absl/strings/ascii.h"
#include "common/base/mutex.h"
#include "python/native/binding.h"
#include "trainer/data/cell_source.h"
#include "trainer/job/predictor.h"

namespace gradwire {
namespace {

namespace py = pybind11;

template <typename T>
T OrRaise(absl::StatusOr<T> result) {
  if (!result.ok()) RaiseAs(PyExc_ValueError, result.status());
  return *std::move(result);
}

template <typename T>
py::bytearray ToBytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// Python's threads take turns with it.
class SharedPredictor {
 public:
  explicit SharedPredictor(const std::string& path)
      : predictor_(OrRaise(
            Predictor::Open({.model = path, .device = "cpu", .threads = 1}, Workload::kScoring))) {}

  const Predictor& predictor() const { return *predictor_; }
  const SampleSpec& spec() const { return predictor_->workload().spec; }

  py::bytearray Score(CellColumns columns, int64_t rows, bool probabilities) {
    std::vector<float> outputs = OrRaise([&] {
      const py::gil_scoped_release release;
      const Workload& workload = predictor_->workload();
      const Source cells = NewCellSource(std::move(columns), rows, workload.spec,
                                         workload.program.format(), workload.reading.layout);
      MutexLock lock(mutex_);
      return predictor_->Score(*cells);
    }());
    if (probabilities && spec().label != SampleSpec::kNumbers)
      ToProbabilities(spec(), absl::MakeSpan(outputs));
    return ToBytes(outputs);
  }

 private:
  const std::unique_ptr<Predictor> predictor_;
  Mutex mutex_;
};

}  // namespace

void BindScoring(py::module_& module) {
  module.def("hash_ids", [](const std::vector<std::string>& cells) {
    std::vector<uint64_t> ids;
    ids.reserve(cells.size());
    for (const std::string& cell : cells) ids.push_back(HashId(absl::StripAsciiWhitespace(cell)));
    return ToBytes(ids);
  });

  py::class_<SharedPredictor>(module, "Predictor")
      .def(py::init<std::string>())
      .def_property_readonly(
          "format",
          [](const SharedPredictor& self) { return self.predictor().workload().program.format(); })
      .def_property_readonly("outputs",
                             [](const SharedPredictor& self) { return self.spec().outputs; })
      .def_property_readonly("inputs",
                             [](const SharedPredictor& self) {
                               Names names;
                               for (const auto& input : self.spec().inputs)
                                 names.push_back(input.name);
                               return names;
                             })
      .def("takes_ids", [](const SharedPredictor& self,
                           size_t input) { return self.spec().inputs.at(input).ids; })
      .def_property_readonly(
          "needed", [](const SharedPredictor& self) { return self.predictor().NeededColumns(); })
      .def("score", &SharedPredictor::Score);
}

}  // namespace gradwire
