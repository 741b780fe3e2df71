#include <filesystem>
#include <thread>

#include "absl/strings/ascii.h"
#include "common/base/flags.h"
#include "common/base/machine.h"
#include "common/base/report.h"
#include "common/http/server.h"
#include "common/process/startup.h"
#include "common/process/stop_signals.h"
#include "serving/inference_service.h"
#include "tools/cli/commands.h"

namespace gradwire {
namespace {

constexpr char kProgram[] = "gradwire serve";
constexpr char kUsage[] = R"(Usage: gradwire serve --model=SAVED [--listen=HOST:PORT]
       gradwire serve --checkpoint_dir=DIR [--listen=HOST:PORT]

Answers the Open Inference Protocol over HTTP, at /v2/models/model/infer. With --checkpoint_dir it
follows a job as that trains, and a response's model_version is the step that it came from.)";

constexpr std::chrono::milliseconds kPollPeriod(20);

struct ServeFlags {
  void AddTo(FlagSet& flags) {
    flags.Add("model", &model, "A file that --save wrote, or any ONNX file.");
    flags.Add("checkpoint_dir", &checkpoint_dir,
              "A job's folder of checkpoints, which may still be empty.");
    flags.Add("listen", &listen, "The host:port to listen on. Port 0 takes a free one.");
    flags.Add("name", &name, "The model's name in a request's path.");
    flags.Add("workers", &workers,
              "How many requests are scored at once. By default it is the cores, up to 8.");
    flags.Add("ready_file", &ready_file, "Holds the bound address for as long as it serves.");
    AddAccessFlags(flags, access.options);
  }

  absl::Status Resolve() {
    if (model.empty() == checkpoint_dir.empty())
      return Invalid("give either --model or --checkpoint_dir");
    if (!model.empty() && !HoldsWeights(model))
      return Invalid("--model=", model, " must be a saved model: a .safetensors or .onnx file");
    const auto is_plain = [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == '-'; };
    if (name.empty() || !std::ranges::all_of(name, is_plain))
      return Invalid("--name takes letters, digits, dashes and underscores");
    if (workers) GW_RETURN_IF_ERROR(CheckRange("workers", *workers, 1, 1024));
    GW_ASSIGN_OR_RETURN(access, Access::Resolve(access.options));
    const absl::StatusOr<Endpoint> parsed = ParseEndpoint(listen);
    endpoint = parsed.value_or(Endpoint());
    return Annotate(parsed.ok() ? access.CheckListen(endpoint) : parsed.status(), "--listen");
  }

  std::string model;
  std::string checkpoint_dir;
  std::string listen = "127.0.0.1:8000";
  std::string name = "model";
  std::optional<int> workers;
  std::string ready_file;
  Access access;
  Endpoint endpoint;
};

// Updates the model until it is asked to stop. Nothing that goes wrong here ends the server.
void Follow(const std::stop_token& stop, Follower& follower, LiveModel& model,
            ServingMetrics& metrics) {
  for (absl::Status last_error; !stop.stop_requested();) {
    const bool was_ready = model.status().structure != nullptr;
    const absl::StatusOr<bool> updated = model.CatchUp(follower);
    if (!updated.ok() && std::exchange(last_error, updated.status()) != updated.status()) {
      metrics.CountFailedUpdate();
      Log(absl::StrCat("warning: the model is not updated: ", updated.status().message()));
    }
    if (!updated.value_or(false)) {
      std::this_thread::sleep_for(kPollPeriod);
      continue;
    }
    last_error = absl::OkStatus();
    if (!was_ready) Print(absl::StrCat("loaded step ", model.status().step));
  }
}

absl::Status Listen(const ServeFlags& flags, http::Service& service) {
  GW_ASSIGN_OR_RETURN(http::Server server, http::Server::Listen(flags.endpoint, flags.access));
  Print(absl::StrCat("serving ", server.Url(), "/v2/models/", flags.name));
  if (!flags.ready_file.empty()) {
    GW_RETURN_IF_ERROR(
        Annotate(WriteFileAtomically(flags.ready_file, {server.endpoint().ToString(), "\n"}),
                 "--ready_file"));
  }
  absl::Status served = server.Serve(service, [] { return StopSignal() != 0; });
  std::error_code ignored;
  if (std::filesystem::is_regular_file(std::filesystem::symlink_status(flags.ready_file, ignored)))
    std::filesystem::remove(flags.ready_file, ignored);
  return served;
}

absl::Status Serve(const ServeFlags& flags) {
  const int workers = flags.workers.value_or(std::min(UsableCores(), 8));
  LiveModel model(std::max(1, UsableCores() / workers));
  ServingMetrics metrics;
  InferenceService service(flags.name, model, metrics, workers);
  if (!flags.model.empty()) {
    GW_RETURN_IF_ERROR(model.Load(flags.model));
    return Listen(flags, service);
  }
  Follower follower({CopyingDisk(), flags.checkpoint_dir}, [&](const std::string& text) {
    metrics.CountFailedUpdate();
    Log("warning: " + text);
  });
  // The port opens only afterwards, so that a balancer sends nothing to a server that is loading.
  GW_ASSIGN_OR_RETURN(const bool loaded, model.CatchUp(follower));
  Print(loaded ? absl::StrCat("loaded step ", model.status().step)
               : "waiting for a checkpoint in " + flags.checkpoint_dir);
  const std::jthread updates(
      [&](const std::stop_token& stop) { Follow(stop, follower, model, metrics); });
  return Listen(flags, service);
}

}  // namespace

int ServeCommand(const std::vector<std::string>& arguments) {
  ServeFlags own;
  FlagSet flags(kProgram, kUsage);
  own.AddTo(flags);
  if (const auto exit = flags.Parse(arguments, [&] { return own.Resolve(); })) return *exit;
  AllowAllDescriptors();
  CatchStopSignals();
  return ReportOutcome(kProgram, Serve(own));
}

}  // namespace gradwire
