// Converts between ClientOptions and the options of a job and its cluster. A new option needs
// nothing here, since it travels in `others`.

#include "trainer/api/client_options.h"

#include <algorithm>

#include "common/base/environment.h"
#include "common/job/job_spec.h"
#include "common/job/roles.h"
#include "common/transport/endpoint.h"

namespace gradwire {
namespace {

// These are in the order of ClientOptions::Mode.
constexpr absl::string_view kModes[] = {"sync", "async", "ssp", "geo"};

// Calls `visit` with the name and the field of each option that has a field of its own.
template <typename Options, typename Visit>
void ForEachField(Options& options, const Visit& visit) {
  visit("mode", options.mode);
  visit("staleness", options.staleness);
  visit("seed", options.seed);
  visit("block_bytes", options.block_bytes);
  visit("checkpoint_dir", options.checkpoint_dir);
  visit("checkpoint_every", options.checkpoint_every);
  visit("continue_from", options.continue_from);
  visit("replicas", options.replicas);
  visit("transport", options.transport);
  visit("compression", options.compression);
  visit("trace", options.trace);
}

template <typename T>
std::optional<std::string> TextOf(const T& field) {
  return absl::StrCat(field);
}
template <typename T>
std::optional<std::string> TextOf(const std::optional<T>& field) {
  return field ? TextOf(*field) : std::nullopt;
}
std::optional<std::string> TextOf(ClientOptions::Mode mode) { return std::string(kModes[mode]); }

// Takes a text that the option's own check has passed.
template <typename T>
void Assign(const std::string& text, T& field) {
  std::string error;
  GW_CHECK(absl::ParseFlag(text, &field, &error));
}
template <typename T>
void Assign(const std::string& text, std::optional<T>& field) {
  Assign(text, field.emplace());
}
void Assign(const std::string& text, ClientOptions::Mode& mode) {
  mode = static_cast<ClientOptions::Mode>(std::ranges::find(kModes, text) - kModes);
}

}  // namespace

absl::StatusOr<SessionOptions> ClusterOf(const ClientOptions& options) {
  if (options.trainers < 1 || options.trainers > kMaxTrainers || options.trainer < 0 ||
      options.trainer >= options.trainers) {
    return Invalid("there cannot be a trainer ", options.trainer, " of ", options.trainers);
  }
  GW_RETURN_IF_ERROR(CheckTimeoutFlag(options.timeout));
  if (!options.endpoints.empty()) {
    GW_RETURN_IF_ERROR(CheckEndpointsFlag(options.endpoints));
  } else if (options.trainers > 1) {
    return Invalid("trainer ", options.trainer, " of ", options.trainers, " needs endpoints, or ",
                   env::kEndpoints);
  }
  return SessionOptions{.endpoints = options.endpoints,
                        .trainer = uint32_t(options.trainer),
                        .trainers = uint32_t(options.trainers),
                        .timeout = options.timeout,
                        .access = {options.access},
                        .interruption = options.interruption};
}

absl::StatusOr<SessionOptions> ClusterFromEnvironment() {
  JobPosition position;
  GW_RETURN_IF_ERROR(position.ResolveTrainer());
  ClientOptions options{.endpoints = position.endpoints.value_or(std::vector<std::string>()),
                        .trainer = position.trainer_id.value_or(0),
                        .trainers = position.trainers.value_or(1),
                        .timeout = position.timeout.value_or(kDefaultTimeout)};
  GW_RETURN_IF_ERROR(ReadAccessVariables(options.access));
  return ClusterOf(options);
}

absl::StatusOr<ClientOptions> ClientOptions::FromEnvironment() {
  GW_ASSIGN_OR_RETURN(const SessionOptions cluster, ClusterFromEnvironment());
  ClientOptions options{.endpoints = cluster.endpoints,
                        .trainer = int(cluster.trainer),
                        .trainers = int(cluster.trainers),
                        .timeout = cluster.timeout,
                        .access = cluster.access.options};
  JobOptions job;
  GW_ASSIGN_OR_RETURN(options.others, ReadJobVariables(job));
  ForEachField(options, [&](const char* name, auto& field) {
    if (const auto entry = options.others.extract(name)) Assign(entry.mapped(), field);
  });
  return options;
}

absl::StatusOr<JobOptions> JobOptionsOf(const ClientOptions& options) {
  OptionTexts given = options.others;
  ForEachField(options, [&](const char* name, const auto& field) {
    if (const std::optional<std::string> text = TextOf(field)) given.emplace(name, *text);
  });
  // The field always has a value, which counts only in ssp.
  if (given["mode"] != "ssp" && !options.others.contains("staleness")) given.erase("staleness");
  JobOptions job{.threads = options.threads};
  GW_RETURN_IF_ERROR(SetScriptOptions(job, given));
  return job;
}

}  // namespace gradwire
