// The module gradwire._native; _native.pyi describes it. Arrays arrive as addresses, so it needs
// neither NumPy's nor PyTorch's headers, and the Python side keeps them alive.

#include <google/protobuf/stubs/logging.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/base/clock.h"
#include "common/base/status.h"
#include "common/process/stop_signals.h"
#include "common/transport/transport.h"
#include "gradwire/collective.h"
#include "python/native/binding.h"

namespace gradwire::collective {
namespace {

namespace py = pybind11;

// Type, shape and address.
using RawArray = std::optional<std::tuple<int, std::vector<int64_t>, uintptr_t>>;

[[noreturn]] void Raise(const absl::Status& status) {
  RaiseAs(ErrorType(absl::IsInvalidArgument(status) ? "InvalidCallError" : "CollectiveError"),
          status);
}

template <typename T>
T Unwrap(absl::StatusOr<T> result) {
  if (!result.ok()) Raise(result.status());
  return *std::move(result);
}

// The communicator is held apart, so that closing it can let go of the GIL.
struct Connection {
  std::unique_ptr<Communicator> communicator;

  Communicator& Get() const {
    if (!communicator) Raise(absl::FailedPreconditionError("the process group has been closed"));
    return *communicator;
  }

  void Close() {
    std::unique_ptr<Communicator> closing = std::move(communicator);
    py::gil_scoped_release release;
    closing.reset();
  }
};

Connection Connect(Options options, double timeout, const py::object& exchange) {
  // What Python raises meanwhile, such as KeyboardInterrupt, is raised again afterwards.
  std::exception_ptr raised;
  const auto guarded = [&](const auto& call) -> absl::Status {
    py::gil_scoped_acquire acquire;
    try {
      call();
      return absl::OkStatus();
    } catch (...) {
      raised = std::current_exception();
      return absl::CancelledError(absl::StrCat("rank ", options.rank, " was interrupted"));
    }
  };
  options.timeout = absl::Seconds(timeout);
  options.interruption = [&] {
    return guarded([] {
      if (PyErr_CheckSignals()) throw py::error_already_set();
    });
  };
  if (!exchange.is_none()) {
    options.exchange = [&](const std::string& address) -> absl::StatusOr<std::vector<std::string>> {
      std::vector<std::string> addresses;
      GW_RETURN_IF_ERROR(
          guarded([&] { addresses = exchange(address).cast<std::vector<std::string>>(); }));
      return addresses;
    };
  }
  const PollingChoice polling(options.world_size);
  auto communicator = [&] {
    py::gil_scoped_release release;
    return Communicator::Connect(options);
  }();
  if (raised) std::rethrow_exception(raised);
  return {Unwrap(std::move(communicator))};
}

std::optional<Array> ToArray(const RawArray& raw) {
  if (!raw) return std::nullopt;
  const auto& [type, shape, address] = *raw;
  return Array{static_cast<DType>(type), shape, reinterpret_cast<void*>(address)};
}

Work Start(const Group& group, const std::string& kind, const RawArray& raw_input,
           const RawArray& output, int root, int raw_op, int tag, bool ragged,
           const std::vector<int64_t>& splits, const std::string& label, const std::string& note) {
  const CallOptions options{ToArray(output), ragged, splits, label, note};
  const std::optional<Array> input = ToArray(raw_input);
  const auto op = static_cast<ReduceOp>(raw_op);
  if (kind == "barrier") return group.Barrier();
  if (kind == "broadcast") return group.Broadcast(input, root, options);
  if (kind == "scatter") return group.Scatter(input, root, options);
  if (kind == "recv") return group.Recv(root, tag, options);
  if (!input) throw py::type_error(kind + " needs an array");
  if (kind == "reduce") return group.Reduce(*input, op, root, options);
  if (kind == "all_reduce") return group.AllReduce(*input, op, options);
  if (kind == "gather") return group.Gather(*input, root, options);
  if (kind == "all_gather") return group.AllGather(*input, options);
  if (kind == "reduce_scatter") return group.ReduceScatter(*input, op, options);
  if (kind == "all_to_all") return group.AllToAll(*input, options);
  if (kind == "send") return group.Send(*input, root, tag, options);
  throw py::value_error("there is no call " + kind);
}

Work AllReduceInPlace(const Group& group, int type, const std::vector<RawSpan>& bytes, int op) {
  std::vector<absl::Span<char>> pieces;
  pieces.reserve(bytes.size());
  for (const RawSpan& piece : bytes) pieces.push_back(SpanOf<char>(piece));
  return group.AllReduceInPlace(static_cast<DType>(type), pieces, static_cast<ReduceOp>(op));
}

// Wakes now and then for Python's signal handlers, and gives the call up if one raises.
std::optional<Result> Wait(const Work& work, double timeout) {
  const double deadline = MonotonicSeconds() + timeout;
  while (!work.WaitFor(absl::ZeroDuration())) {
    const double left = deadline - MonotonicSeconds();
    if (left <= 0) return std::nullopt;
    {
      py::gil_scoped_release release;
      work.WaitFor(absl::Seconds(std::min(left, 0.05)));
    }
    if (PyErr_CheckSignals()) {
      work.Cancel();
      throw py::error_already_set();
    }
  }
  return Unwrap(work.Wait());
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  // A message that does not parse is reported as an error.
  google::protobuf::SetLogHandler(nullptr);
  BindClient(module);
  BindFollowing(module);
  BindMemory(module);
  BindScoring(module);
  module.def("obey_stop_signals_only_from", ObeyStopSignalsOnlyFrom);

  py::class_<Options>(module, "Options")
      .def_static("from_environment", [] { return Unwrap(Options::FromEnvironment()); })
      .def_readwrite("rank", &Options::rank)
      .def_readwrite("world_size", &Options::world_size)
      .def_readwrite("master_addr", &Options::master_addr)
      .def_readwrite("master_port", &Options::master_port)
      .def_property_readonly("timeout",
                             [](const Options& o) { return absl::ToDoubleSeconds(o.timeout); });

  py::class_<Result>(module, "Result", py::buffer_protocol())
      .def_buffer([](const Result& r) {
        return py::buffer_info(static_cast<uint8_t*>(r.array.data),
                               r.array.data ? r.array.bytes() : 0);
      })
      .def_property_readonly("has_array", [](const Result& r) { return r.array.data != nullptr; })
      .def_property_readonly("dtype",
                             [](const Result& r) { return static_cast<int>(r.array.type); })
      .def_property_readonly("shape", [](const Result& r) { return r.array.shape; })
      .def_readonly("rows", &Result::rows)
      .def_readonly("note", &Result::note);

  py::class_<Work>(module, "Work")
      .def("wait", Wait)
      .def("cancel", &Work::Cancel)
      .def("done", [](const Work& work) { return work.WaitFor(absl::ZeroDuration()); });

  py::class_<Group>(module, "Group")
      .def("start", Start)
      .def("all_reduce_in_place", AllReduceInPlace);

  py::class_<Connection>(module, "Connection")
      .def(py::init(&Connect))
      .def("addresses", [](const Connection& c) { return c.Get().addresses(); })
      .def("world", [](const Connection& c) { return c.Get().world(); })
      .def("new_group",
           [](const Connection& c, const std::vector<int>& ranks) {
             return Unwrap(c.Get().NewGroup(ranks));
           })
      .def("close", &Connection::Close)
      // A forked child has the memory but not the thread, so it could never finish closing.
      .def("abandon", [](Connection& c) { return c.communicator.release() != nullptr; });
}

}  // namespace gradwire::collective
