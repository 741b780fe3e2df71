// gradwire._native.Client. Hyperparameters and tables arrive in protobuf's text format, so the
// package needs no protobuf of its own.

#include "gradwire/client.h"

#include <google/protobuf/text_format.h>
#include <pybind11/stl.h>

#include <atomic>
#include <future>

#include "common/base/fingerprint.h"
#include "common/base/status.h"
#include "common/base/thread_pool.h"
#include "python/native/binding.h"

namespace gradwire {
namespace {

namespace py = pybind11;

// An address and a number of elements.
using RawSpan = std::pair<uintptr_t, size_t>;

template <typename T>
absl::Span<T> SpanOf(RawSpan raw) {
  return {reinterpret_cast<T*>(raw.first), raw.second};
}

void CheckArguments(const absl::Status& status) {
  if (!status.ok()) RaiseAs(PyExc_ValueError, status);
}

template <typename Message>
Message Parse(const std::string& text) {
  Message message;
  if (google::protobuf::TextFormat::ParseFromString(text, &message)) return message;
  throw py::value_error("a value is out of range in: " + text);
}

class PythonClient {
 public:
  using Tensor = std::tuple<std::string, RawSpan, uint32_t>;
  using Table = std::tuple<std::string, std::string, uint32_t>;

  PythonClient(int mode, uint64_t staleness, uint64_t seed, const std::vector<Tensor>& tensors,
               const std::vector<Table>& tables, const std::string& hyperparameters) {
    absl::StatusOr<ClientOptions> options = ClientOptions::FromEnvironment();
    CheckArguments(options.status());
    options->mode = static_cast<ClientOptions::Mode>(mode);
    options->staleness = staleness;
    options->seed = seed;
    options->interruption = [this] {
      return interrupted_ ? absl::CancelledError("it was interrupted") : absl::OkStatus();
    };
    rank = options->trainer;
    world_size = options->trainers;
    ClientModel model{.hyperparameters = Parse<v1::Hyperparameters>(hyperparameters)};
    for (const auto& [name, values, group] : tensors) {
      model.tensors.push_back({name, SpanOf<float>(values), group});
    }
    for (const auto& [name, text, group] : tables) {
      model.tables.push_back({Parse<v1::Table>(text), group});
      model.tables.back().table.set_name(name);
    }
    Call([&] {
      GW_ASSIGN_OR_RETURN(client_, Client::Connect(*options, std::move(model)));
      return absl::OkStatus();
    });
  }

  Client& client() const { return *client_; }

  // On another thread, so that this one can run Python's signal handlers. If one raises, the job
  // fails.
  void Call(const std::function<absl::Status()>& call) {
    const auto task = std::make_shared<std::packaged_task<absl::Status()>>(call);
    std::future<absl::Status> result = task->get_future();
    thread_.Schedule([task] { (*task)(); });
    const auto is_done = [&] {
      py::gil_scoped_release release;
      return result.wait_for(std::chrono::milliseconds(50)) == std::future_status::ready;
    };
    while (!is_done()) {
      if (!interrupted_ && PyErr_CheckSignals()) interrupted_ = true;
    }
    if (PyErr_Occurred()) throw py::error_already_set();
    Check(result.get());
  }

  void Check(const absl::Status& status) const {
    const bool own_fault = absl::IsInvalidArgument(status) && (!client_ || !client_->failed());
    if (own_fault) CheckArguments(status);
    if (!status.ok()) RaiseAs(ErrorType("JobError"), status);
  }

  int rank = 0;
  int world_size = 1;

 private:
  std::atomic<bool> interrupted_ = false;
  std::unique_ptr<Client> client_;
  ThreadPool thread_{1};
};

py::tuple Export(PythonClient& self, size_t table) {
  std::string ids, rows;
  self.Call([&] {
    return self.client().ForEachRow(table, [&](auto some_ids, auto some_rows) {
      ids.append(AsBytes(some_ids).data(), AsBytes(some_ids).size());
      rows.append(AsBytes(some_rows).data(), AsBytes(some_rows).size());
    });
  });
  return py::make_tuple(py::bytearray(ids), py::bytearray(rows));
}

}  // namespace

void BindClient(py::module_& module) {
  using Self = PythonClient;
  py::class_<Self>(module, "Client")
      .def(py::init<int, uint64_t, uint64_t, const std::vector<Self::Tensor>&,
                    const std::vector<Self::Table>&, const std::string&>())
      .def_readonly("rank", &Self::rank)
      .def_readonly("world_size", &Self::world_size)
      .def_property_readonly("steps", [](const Self& self) { return self.client().steps(); })
      .def("push",
           [](Self& self, size_t tensor, RawSpan gradient) {
             self.Check(self.client().Push(tensor, SpanOf<const float>(gradient)));
           })
      .def("push_rows",
           [](Self& self, size_t table, RawSpan ids, RawSpan gradients) {
             self.Check(self.client().PushRows(table, SpanOf<const uint64_t>(ids),
                                               SpanOf<const float>(gradients)));
           })
      .def("pull_rows",
           [](Self& self, size_t table, RawSpan ids, RawSpan values, bool training) {
             self.Call([&] {
               return self.client().PullRows(table, SpanOf<const uint64_t>(ids),
                                             SpanOf<float>(values), training);
             });
           })
      .def("set_hyperparameters",
           [](Self& self, const std::string& text) {
             CheckArguments(self.client().SetHyperparameters(Parse<v1::Hyperparameters>(text)));
           })
      .def("wait",
           [](Self& self, float weight) { self.Call([&] { return self.client().Wait(weight); }); })
      .def("catch_up", [](Self& self) { self.Call([&] { return self.client().CatchUp(); }); })
      .def("export", Export)
      .def("finish", [](Self& self) { self.Call([&] { return self.client().Finish(); }); })
      .def("abort", [](Self& self, const std::string& reason) { self.client().Abort(reason); })
      // A forked child has the memory but not the threads, so it must never destroy it.
      .def("abandon", [](const py::object& self) { self.inc_ref(); });
}

}  // namespace gradwire
