// gradwire._native.Client. Hyperparameters, tensors and tables are described in protobuf's text
// format, so the package needs no protobuf of its own.

#include <google/protobuf/text_format.h>
#include <pybind11/stl.h>

#include <atomic>
#include <future>
#include <semaphore>

#include "common/base/fingerprint.h"
#include "common/base/outcome.h"
#include "common/base/thread_pool.h"
#include "common/job/job_spec.h"
#include "common/transport/transport.h"
#include "python/native/binding.h"
#include "trainer/api/client_core.h"
#include "trainer/api/client_options.h"

namespace gradwire {
namespace {

namespace py = pybind11;

void CheckArguments(const absl::Status& status) {
  if (!status.ok()) RaiseAs(PyExc_ValueError, status);
}

template <typename Message>
Message Parse(const std::string& text) {
  Message message;
  if (google::protobuf::TextFormat::ParseFromString(text, &message)) return message;
  throw py::value_error("a value is out of range in: " + text);
}

// What a client is made with.
struct Description {
  // Takes the options that are not among `keywords` from their variables.
  absl::Status Resolve(const OptionTexts& keywords) {
    GW_ASSIGN_OR_RETURN(cluster, ClusterFromEnvironment());
    GW_RETURN_IF_ERROR(SetScriptOptions(options, keywords));
    DropRecoveryUnderCompare(options);
    GW_RETURN_IF_ERROR(ReadJobVariables(options, keywords).status());
    return CheckJobOptions(options, cluster.endpoints.size());
  }

  void AddTensor(const std::string& name, RawSpan values, uint32_t group, const std::string& text) {
    model.tensors.push_back({name, SpanOf<float>(values), group});
    details.tensors.push_back(Parse<v1::TensorSpec>(text));
  }

  void AddTable(const std::string& name, const std::string& text, uint32_t group, RawSpan ids,
                RawSpan rows) {
    details.rows.push_back(
        {uint32_t(model.tables.size()), SpanOf<const uint64_t>(ids), SpanOf<const float>(rows)});
    model.tables.push_back({Parse<v1::Table>(text), group});
    model.tables.back().table.set_name(name);
  }

  SessionOptions cluster;
  JobOptions options;
  ClientModel model;
  ModelDetails details;
};

class PythonClient {
  // Lets one call at a time use the core. Another may come from a thread or a signal handler.
  using Turn = std::unique_ptr<std::binary_semaphore, void (*)(std::binary_semaphore*)>;

 public:
  PythonClient(Description given, const std::string& hyperparameters) {
    given.cluster.interruption = [this] {
      return interrupted_ ? absl::CancelledError("it was interrupted") : absl::OkStatus();
    };
    given.model.hyperparameters = Parse<v1::Hyperparameters>(hyperparameters);
    const PollingChoice polling(given.cluster.endpoints.size() + given.cluster.trainers);
    Call([&] {
      GW_ASSIGN_OR_RETURN(core_, ClientCore::Connect(given.cluster, given.options,
                                                     std::move(given.model), given.details));
      return absl::OkStatus();
    });
  }

  ClientCore* operator->() const { return core_.get(); }

  // On another thread, so that this one can run Python's signal handlers. If one raises, the job
  // fails.
  void Call(const std::function<absl::Status()>& call) { HandOver(TakeTurn(), call); }

  // Like a Call of ClientCore::Wait. A round that ends soon stays on this thread, since waking
  // another and being woken by it can take as long as the round.
  void Wait(float weight, double loss, const RoundOptions& round) {
    Turn turn = TakeTurn();
    if (!core_->begins_wait_at_once())
      return HandOver(std::move(turn), [&] { return core_->Wait(weight, loss, round); });
    std::optional<absl::Status> result;
    {
      py::gil_scoped_release release;
      if (const absl::Status begun = core_->BeginWait(weight, loss, round); !begun.ok()) {
        result = begun;
      } else if (core_->WaitEndsWithin(absl::FromChrono(kSignalInterval))) {
        result = core_->EndWait();
      }
    }
    result ? Conclude(*result) : HandOver(std::move(turn), [&] { return core_->EndWait(); });
  }

  // Makes the lookups, and returns their ids. Like a Wait, it stays on this thread if it ends soon.
  RowReader::IdLists LookUp(absl::Span<const RowLookup> lookups,
                            absl::Span<const RowLookup> guesses) {
    Turn turn = TakeTurn();
    absl::StatusOr<RowReader::IdLists> ids = core_->BeginLookups(lookups, guesses);
    Conclude(ids.status());
    absl::StatusOr<bool> ended;
    {
      py::gil_scoped_release release;
      ended = core_->EndLookupsWithin(absl::FromChrono(kSignalInterval));
    }
    Conclude(ended.status());
    if (!*ended) {
      HandOver(std::move(turn),
               [&] { return core_->EndLookupsWithin(absl::InfiniteDuration()).status(); });
    }
    return *std::move(ids);
  }

  // Like Call, for a use of the Worker that has a result.
  template <typename Use>
  auto Ask(const Use& use) {
    std::decay_t<decltype(*use(std::declval<Worker&>()))> result{};
    Tell([&](Worker& worker) {
      GW_ASSIGN_OR_RETURN(result, use(worker));
      return absl::OkStatus();
    });
    return result;
  }

  void Tell(const std::function<absl::Status(Worker&)>& use) {
    Call([&] { return core_->UseWorker(use); });
  }

  void Check(const absl::Status& status) const {
    const bool own_fault = absl::IsInvalidArgument(status) && (!core_ || !core_->failed());
    if (own_fault) CheckArguments(status);
    if (!status.ok())
      RaiseAs(ErrorType(OutcomeOf(status) == Outcome::kViewEnded ? "Restart" : "JobError"), status);
  }

 private:
  static constexpr std::chrono::milliseconds kSignalInterval{50};

  // `is_done` waits for at most kSignalInterval.
  void HandleSignalsUntil(absl::FunctionRef<bool()> is_done) {
    const auto without_gil = [&] {
      py::gil_scoped_release release;
      return is_done();
    };
    while (!without_gil()) {
      if (!interrupted_ && PyErr_CheckSignals()) interrupted_ = true;
    }
  }

  Turn TakeTurn() {
    if (!is_free_.try_acquire())
      HandleSignalsUntil([&] { return is_free_.try_acquire_for(kSignalInterval); });
    return {&is_free_, [](std::binary_semaphore* is_free) { is_free->release(); }};
  }

  void HandOver(Turn turn, const std::function<absl::Status()>& call) {
    const auto task = std::make_shared<std::packaged_task<absl::Status()>>([&] {
      const Turn own = std::move(turn);
      return call();
    });
    std::future<absl::Status> result = task->get_future();
    thread_.Schedule([task] { (*task)(); });
    HandleSignalsUntil(
        [&] { return result.wait_for(kSignalInterval) == std::future_status::ready; });
    Conclude(result.get());
  }

  void Conclude(const absl::Status& result) const {
    if (PyErr_Occurred()) throw py::error_already_set();
    Check(result);
  }

  std::atomic<bool> interrupted_ = false;
  std::binary_semaphore is_free_{1};
  std::unique_ptr<ClientCore> core_;
  ThreadPool thread_{1};
};

using Self = PythonClient;

Plane PlaneOf(Self& self, uint32_t tensor, uint32_t plane, RawSpan values, bool may_be_empty) {
  GW_CHECK(values.second == self->values(tensor).size() || (may_be_empty && values.second == 0));
  return {tensor, plane, SpanOf<float>(values)};
}

template <typename T>
py::bytearray BytesOf(RawVector<T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

py::tuple ReadRows(Self& self, const std::string& text) {
  const auto header = Parse<v1::RowPage>(text);
  self.Check(self->CheckTable(header.table()));
  RowPage whole = self.Ask([&](Worker& worker) { return worker.state().ReadTable(header); });
  return py::make_tuple(BytesOf(std::move(whole.ids)), BytesOf(std::move(whole.ages)),
                        BytesOf(std::move(whole.records)), whole.header.updates());
}

void WriteRows(Self& self, const std::string& text, RawSpan ids, RawSpan ages, RawSpan records) {
  const TableContents whole{Parse<v1::RowPage>(text), SpanOf<const uint64_t>(ids),
                            SpanOf<const float>(records), SpanOf<const uint64_t>(ages)};
  self.Check(self->CheckTable(whole.header.table()));
  const v1::TableSpec& spec = self->worker().plan().trainer().tables(whole.header.table());
  if (ages.second != ids.second * whole.header.training() ||
      records.second != ids.second * RowPage::RecordSize(whole.header, spec)) {
    throw py::value_error("the state of table " + spec.name() +
                          " does not fit its ids, width and optimizer");
  }
  self.Call([&] { return self->WriteTable(whole); });
}

// Maps the name of each option that a script has to whether it takes a bool.
std::map<std::string, bool> ScriptOptions() {
  std::map<std::string, bool> options;
  for (const OptionSpec& spec : OptionSpecs()) {
    if (spec.AppliesTo(option::kScripts)) options[spec.name] = spec.is_switch;
  }
  return options;
}

void BindDescription(py::module_& module) {
  module.def("script_options", ScriptOptions);
  using D = Description;
  py::class_<D>(module, "Description")
      .def(py::init([](const OptionTexts& keywords, int threads) {
        D made{.options = {.threads = threads}};
        CheckArguments(made.Resolve(keywords));
        return made;
      }))
      .def_property_readonly("rank", [](const D& d) { return d.cluster.trainer; })
      .def_property_readonly("world_size", [](const D& d) { return d.cluster.trainers; })
      .def_property_readonly("endpoints", [](const D& d) { return d.cluster.endpoints; })
      .def_property_readonly("sync", [](const D& d) { return d.options.mode == "sync"; })
      .def_property_readonly("geo", [](const D& d) { return d.options.mode == "geo"; })
      .def_property_readonly("compresses",
                             [](const D& d) { return d.options.compression != "none"; })
      .def_property_readonly("checkpoint_dir",
                             [](const D& d) { return py::bytes(d.options.checkpoint_dir); })
      .def_property(
          "takes_checkpoints", [](const D& d) { return d.details.takes_checkpoints; },
          [](D& d, bool takes) { d.details.takes_checkpoints = takes; })
      .def("add_tensor", &D::AddTensor)
      .def("add_table", &D::AddTable);
}

void Wait(Self& self, float weight, double loss, const py::bytes& note, const py::bytes& agenda,
          bool meeting, bool continues, bool skips_tables, bool measure, bool keep_gradient) {
  self.Wait(weight, loss, {note, agenda, meeting, continues, skips_tables, measure, keep_gradient});
}

bool SitOut(Self& self, bool finished, const py::bytes& note) {
  const wire::Activity activity = finished ? wire::ACTIVITY_FINISHED : wire::ACTIVITY_WAITING;
  bool again = false;
  self.Call([&, text = std::string(note)] {
    GW_ASSIGN_OR_RETURN(again, self->SitOut(activity, text));
    return absl::OkStatus();
  });
  return again;
}

void BindTotals(py::class_<Self>& client) {
  client
      .def_property_readonly("totals",
                             [](const Self& self) {
                               return std::pair(self->totals().weight(), self->totals().loss_sum());
                             })
      .def_property_readonly("postponed",
                             [](const Self& self) { return self->totals().postponed(); })
      .def_property_readonly("notes",
                             [](const Self& self) {
                               const auto& notes = self->totals().notes();
                               return std::vector<py::bytes>(notes.begin(), notes.end());
                             })
      .def_property_readonly("grad_norm", [](const Self& self) {
        const wire::StepTotals& totals = self->totals();
        return totals.has_gradient_norm() ? std::optional(totals.gradient_norm()) : std::nullopt;
      });
}

void BindSteps(py::class_<Self>& client) {
  using py::literals::operator""_a;
  client.def_property_readonly("steps", [](const Self& self) { return self->steps(); })
      .def("push",
           [](Self& self, size_t tensor, RawSpan gradient) {
             self.Check(self->Push(tensor, SpanOf<const float>(gradient)));
           })
      .def("withdraw", [](Self& self, size_t tensor) { self->Withdraw(tensor); })
      .def("set_hyperparameters",
           [](Self& self, const std::string& text) {
             CheckArguments(self->SetHyperparameters(Parse<v1::Hyperparameters>(text)));
           })
      .def("wait", Wait, "weight"_a, "loss"_a, py::kw_only(), "note"_a = py::bytes(),
           "agenda"_a = py::bytes(), "meeting"_a = false, "continues"_a = false,
           "skips_tables"_a = false, "measure"_a = false, "keep_gradient"_a = false)
      .def("sit_out", SitOut, "finished"_a, py::kw_only(), "note"_a = py::bytes())
      .def("take_changed", [](Self& self) { return self->TakeChanged(); })
      .def("catch_up", [](Self& self) { self.Call([&] { return self->CatchUp(); }); });
}

// A table's number, its ids, whether they are for training, and room for their rows.
using RawLookup = std::tuple<size_t, RawSpan, bool, RawSpan>;

std::vector<RowLookup> LookupsOf(const std::vector<RawLookup>& raw) {
  std::vector<RowLookup> lookups;
  lookups.reserve(raw.size());
  for (const auto& [table, ids, training, values] : raw)
    lookups.push_back({table, SpanOf<const uint64_t>(ids), training, SpanOf<float>(values)});
  return lookups;
}

void BindRows(py::class_<Self>& client) {
  client
      .def("pull_rows",
           [](Self& self, size_t table, RawSpan ids, RawSpan values, bool training) {
             self.LookUp(LookupsOf({{table, ids, training, values}}), {});
           })
      .def("look_up",
           [](Self& self, const std::vector<RawLookup>& lookups,
              const std::vector<RawLookup>& guesses) {
             return self.LookUp(LookupsOf(lookups), LookupsOf(guesses));
           })
      .def("prefetch",
           [](Self& self, const std::vector<RawLookup>& lookups) {
             self.Call([&] { return self->Prefetch(LookupsOf(lookups)); });
           })
      .def("push_rows",
           [](Self& self, size_t table, RawSpan ids, RawSpan gradients) {
             self.Check(self->PushRows(table, SpanOf<const uint64_t>(ids),
                                       SpanOf<const float>(gradients)));
           })
      .def("push_row_gradient",
           [](Self& self, size_t table, std::shared_ptr<RowGradient> gradient) {
             self.Check(self->PushRows(table, std::move(gradient)));
           });
}

void BindState(py::class_<Self>& client) {
  client
      .def("read_plane",
           [](Self& self, uint32_t tensor, uint32_t index, RawSpan values) {
             const Plane plane = PlaneOf(self, tensor, index, values, false);
             return self.Ask([&](Worker& worker) { return worker.state().ReadPlane(plane); });
           })
      .def("read_gradient",
           [](Self& self, uint32_t tensor, RawSpan values) {
             const Plane plane = PlaneOf(self, tensor, 0, values, false);
             return self.Ask(
                 [&](Worker& worker) { return worker.state().ReadGradient(tensor, plane.values); });
           })
      .def("write_plane",
           [](Self& self, uint32_t tensor, uint32_t index, RawSpan values,
              std::optional<uint64_t> updates) {
             const Plane plane = PlaneOf(self, tensor, index, values, true);
             self.Tell([&](Worker& worker) { return worker.state().WritePlane(plane, updates); });
           })
      .def("read_rows", ReadRows)
      .def("write_rows", WriteRows);
}

std::optional<py::bytes> LoadScript(Self& self, uint32_t trainer) {
  const auto state = self.Ask([&](Worker& worker) -> absl::StatusOr<std::optional<Payload>> {
    auto loaded = worker.checkpointer().LoadScript(trainer);
    // It is no reason to restart, since trainer 0 has found the checkpoint whole.
    if (!loaded.ok()) return Refused(loaded.status().message());
    return loaded;
  });
  if (!state) return std::nullopt;
  // The state may take gigabytes, so it goes straight from the file into the result.
  auto bytes = py::reinterpret_steal<py::bytes>(PyBytes_FromStringAndSize(nullptr, state->size()));
  if (!bytes) throw py::error_already_set();
  PayloadReader(*state).CopyTo(PyBytes_AsString(bytes.ptr()), state->size());
  return bytes;
}

void BindRecovery(py::class_<Self>& client) {
  client
      .def_property_readonly("saves", [](Self& self) { return self->worker().folder() != nullptr; })
      .def_property_readonly("script_due",
                             [](Self& self) { return self->worker().checkpoint_is_due(); })
      .def_property_readonly("stopping", [](Self& self) { return self->worker().has_ended(); })
      .def_property_readonly("failed", [](Self& self) { return self->failed(); })
      .def_property_readonly("initial",
                             [](Self& self) {
                               return self->worker().view().origin() ==
                                      wire::ClusterView::ORIGIN_INITIAL;
                             })
      .def_property_readonly("resumed",
                             [](Self& self) {
                               return self->worker().view().origin() ==
                                      wire::ClusterView::ORIGIN_CHECKPOINT;
                             })
      .def("take_checkpoint", [](Self& self) { self.Tell(&Worker::TakeCheckpoint); })
      .def("ask_to_stop", [](Self& self) { self->AskToStop(); })
      .def("save_script",
           [](Self& self, std::string_view state) {
             self.Tell([&](Worker& worker) {
               return worker.checkpointer().SaveScript(self->steps(), {state.data(), state.size()});
             });
           })
      .def("load_script", LoadScript)
      .def("await_trouble", [](Self& self, double seconds) {
        self.Tell(
            [&](Worker& worker) { return worker.store().AwaitTrouble(absl::Seconds(seconds)); });
      });
}

}  // namespace

void BindClient(py::module_& module) {
  BindDescription(module);
  py::class_<Self> client(module, "Client");
  BindSteps(client);
  BindRows(client);
  BindTotals(client);
  BindState(client);
  BindRecovery(client);
  client.def(py::init<Description, const std::string&>())
      .def("finish", [](Self& self) { self.Call([&] { return self->Finish(); }); })
      .def("abort",
           [](Self& self, const std::string& reason) { self->Abort(absl::CancelledError(reason)); })
      // A forked child has the memory but not the threads, so it must never destroy it.
      .def("abandon", [](const py::object& self) { self.inc_ref(); });
}

}  // namespace gradwire
