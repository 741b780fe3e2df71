// Binds the Follower, with the tables that it keeps.

#include <pybind11/stl.h>

#include "common/process/startup.h"
#include "python/native/binding.h"
#include "serving/follower.h"

namespace gradwire {
namespace {

namespace py = pybind11;

// Python sees to it that nothing reads the tables during Apply.
class FollowedJob {
 public:
  explicit FollowedJob(const std::string& folder)
      : follower_({CopyingDisk(), folder},
                  [this](const std::string& text) { damage_.push_back(text); }) {
    // All the files of a chain are open while it is read.
    AllowAllDescriptors();
  }

  std::optional<uint64_t> Next() {
    const absl::Status status = [this] {
      const py::gil_scoped_release release;
      // The last update may hold the rows that it has replaced.
      update_.reset();
      GW_ASSIGN_OR_RETURN(update_, follower_.Next());
      return absl::OkStatus();
    }();
    Check(status);
    return update_ ? std::optional(update_->manifest.step()) : std::nullopt;
  }

  py::dict Tensors() const {
    py::dict tensors;
    for (int i = 0; i < update().manifest.tensors_size(); ++i) {
      const v1::TensorSpec& spec = update().manifest.tensors(i);
      const absl::StatusOr<std::string> bytes = update().tensors.RowMajor(i);
      Check(bytes.status());
      tensors[py::str(spec.name())] =
          py::make_tuple(std::vector(spec.shape().begin(), spec.shape().end()),
                         spec.dtype().empty() ? "float32" : spec.dtype(), py::bytearray(*bytes));
    }
    return tensors;
  }

  py::dict Tables() const {
    py::dict tables;
    for (int index = 0; const v1::TableSpec& spec : update().manifest.tables())
      tables[py::str(spec.name())] = py::make_tuple(index++, spec.width());
    return tables;
  }

  void Apply() {
    GW_CHECK(update_.has_value());
    Check([this] {
      const py::gil_scoped_release release;
      return update_->ApplyTo(tables_);
    }());
  }

  void Forget() { follower_.Forget(); }
  std::vector<py::bytes> TakeDamage() {
    const std::vector<std::string> lines = std::exchange(damage_, {});
    return {lines.begin(), lines.end()};
  }

  void Read(uint32_t table, RawSpan ids, RawSpan values) const {
    GW_CHECK(values.second == ids.second * tables_.width(table));
    tables_.Read({table, SpanOf<const uint64_t>(ids), SpanOf<float>(values).data()});
  }

  py::bytearray Ids(uint32_t table) const {
    const std::vector<uint64_t> ids = tables_.Ids(table);
    return {reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(uint64_t)};
  }

 private:
  static void Check(const absl::Status& status) {
    if (!status.ok()) RaiseAs(PyExc_OSError, status);
  }

  const Follower::Update& update() const {
    GW_CHECK(update_.has_value());
    return *update_;
  }

  std::vector<std::string> damage_;
  Follower follower_;
  std::optional<Follower::Update> update_;
  ServedTables tables_;
};

}  // namespace

void BindFollowing(py::module_& module) {
  py::class_<FollowedJob>(module, "FollowedJob")
      .def(py::init<std::string>())
      .def("next", &FollowedJob::Next)
      .def("tensors", &FollowedJob::Tensors)
      .def("tables", &FollowedJob::Tables)
      .def("apply", &FollowedJob::Apply)
      .def("forget", &FollowedJob::Forget)
      .def("take_damage", &FollowedJob::TakeDamage)
      .def("read", &FollowedJob::Read, py::call_guard<py::gil_scoped_release>())
      .def("ids", &FollowedJob::Ids);
}

}  // namespace gradwire
