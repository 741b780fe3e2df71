#include "tools/schedulers/kubernetes.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "common/base/fingerprint.h"
#include "common/job/roster_file.h"
#include "common/plan/limits.h"
#include "tools/schedulers/secrets.h"

namespace gradwire {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kPserverPort = 7000, kMasterPort = 29500, kServerPort = 8000;
// The image's, as the Dockerfile has it.
constexpr int kUser = 1000;
constexpr char kSecretFolder[] = "/var/run/gradwire";
constexpr char kSharedMemory[] = "/dev/shm";
constexpr char kTableDirVariable[] = "GRADWIRE_TABLE_DIR";

// Kubernetes expands $(NAME) in commands and variables.
std::string Literal(const std::string& text) { return absl::StrReplaceAll(text, {{"$", "$$"}}); }

// Returns the whole cores, and at least one, in a valid quantity such as 4, 2.5 or 1500m.
int CoresIn(const std::string& quantity) {
  char* suffix = nullptr;
  const double number = std::strtod(quantity.c_str(), &suffix);
  const double parts = *suffix == 'm' ? 1e3 : *suffix == 'u' ? 1e6 : *suffix == 'n' ? 1e9 : 1;
  return std::clamp(number / parts, 1.0, 1024.0);
}

// Mounts each claim through one entry of the pod's volumes, which is read-only if all its mounts
// are. Kubernetes leaves the owners of such a claim's files alone.
void MountClaims(const Volumes& volumes, Json& pod, Json& container) {
  std::map<std::string, size_t> entries;
  for (const auto& [path, volume] : volumes) {
    const size_t entry = entries.emplace(volume.claim, pod["volumes"].size()).first->second;
    const std::string name = absl::StrCat("volume-", entry);
    pod["volumes"][entry]["name"] = name;
    Json& source = pod["volumes"][entry]["persistentVolumeClaim"];
    source["claimName"] = volume.claim;
    source["readOnly"] = volume.read_only && source.value("readOnly", true);
    container["volumeMounts"].push_back(
        {{"name", name}, {"mountPath", path}, {"readOnly", volume.read_only}});
  }
}

// An fsGroup lets the pod's user write to a new claim, but Kubernetes also gives every file of each
// writable claim to that group. So a pod that writes beside the user's data does without one.
Json SecurityContext(const Volumes& volumes) {
  Json context = {{"runAsNonRoot", true},
                  {"runAsUser", kUser},
                  {"seccompProfile", {{"type", "RuntimeDefault"}}}};
  if (std::ranges::any_of(volumes, [](const auto& each) {
        return each.second.holds_input && !each.second.read_only;
      })) {
    context["supplementalGroups"].push_back(kUser);
  } else {
    context["fsGroup"] = kUser;
    context["fsGroupChangePolicy"] = "OnRootMismatch";
  }
  return context;
}

class ManifestWriter {
 public:
  ManifestWriter(KubernetesJob job, const LaunchOptions& launch)
      : job_(std::move(job)), launch_(launch) {
    cluster_ = {.endpoints = std::vector<std::string>(),
                .trainers = launch.trainers,
                .timeout = launch.timeout};
    for (int i = 0; i < launch.pservers; ++i)
      cluster_.endpoints->push_back(EndpointOf(absl::StrCat(i)));
    if (launch.environment.contains(kTableDirVariable))
      table_dir_ = launch.environment.at(kTableDirVariable).value_or("");
  }

  // Throws a Json::type_error if some text is not UTF-8.
  absl::StatusOr<Manifest> Write(const Access& access) {
    AddCheckpointClaim();
    GW_RETURN_IF_ERROR(CheckMountPaths());
    GW_RETURN_IF_ERROR(PlanVolumes(launch_, job_.volumes));
    const SecretFiles files = MountSecrets(access);
    if (launch_.pservers > 0) AddRole("pserver", launch_.pservers, Pserver());
    AddRole("trainer", launch_.trainers, Trainer());
    const std::string description = items_.dump();
    // The servers are no part of that, so they can be added to a job that is running.
    if (job_.servers > 0) AddServers();
    // Of a Job, only the template cannot be changed. With this, any change is one of the template.
    for (Json& item : items_) {
      if (item["kind"] != "Job" && item["kind"] != "Deployment") continue;
      item["spec"]["template"]["metadata"]["annotations"]["gradwire/manifest"] =
          ToHex(Fingerprint(description));
    }
    if (!files.empty()) items_.insert(items_.begin(), Secret(files, description));
    const Json list = {{"apiVersion", "v1"}, {"kind", "List"}, {"items", items_}};
    return Manifest{list.dump(2), !files.empty()};
  }

 private:
  // The contents of the manifest's own Secret by key. An empty token is yet to be made.
  using SecretFiles = std::map<std::string, std::string>;

  std::string NameOf(const std::string& part) const { return job_.name + "-" + part; }
  std::string HostOf(const std::string& role, const std::string& index) const {
    return absl::StrCat(NameOf(role), "-", index, ".", NameOf(role));
  }
  std::string EndpointOf(const std::string& index) const {
    return Endpoint{HostOf("pserver", index), kPserverPort}.ToString();
  }

  Json Labels(const std::string& part) const {
    return {{"app.kubernetes.io/name", "gradwire"},
            {"app.kubernetes.io/instance", job_.name},
            {"app.kubernetes.io/component", part}};
  }

  Json Object(const char* version, const char* kind, const std::string& part) const {
    const Json metadata = {{"name", NameOf(part)}, {"labels", Labels(part)}};
    return {{"apiVersion", version}, {"kind", kind}, {"metadata", metadata}};
  }

  Json& Add(const char* version, const char* kind, const std::string& part) {
    return items_.emplace_back(Object(version, kind, part));
  }

  Json Secret(const SecretFiles& files, const std::string& description) const {
    Json secret = Object("v1", "Secret", "secret");
    // Running processes keep what they have read, and would refuse one that restarts with another.
    secret["immutable"] = true;
    for (const auto& [key, contents] : files)
      secret["data"][key] = absl::Base64Escape(contents.empty() ? TokenFor(description) : contents);
    return secret;
  }

  SecretFiles MountSecrets(const Access& access) {
    SecretFiles own;
    // Returns the file's path in the containers.
    const auto mount = [&](const std::string& secret, const char* key,
                           const std::string& contents) {
      if (secret.empty()) own[key] = contents;
      const Json item = {{"key", key}, {"path", key}};
      secrets_.push_back({{"secret",
                           {{"name", secret.empty() ? NameOf("secret") : secret},
                            {"items", Json::array({item})}}}});
      return absl::StrCat(kSecretFolder, "/", key);
    };
    AccessOptions files = access.options;
    if (!files.insecure || !access.token.empty() || !job_.token_secret.empty())
      files.token_file = mount(job_.token_secret, "token", access.token);
    if (access.has_tls() || !job_.tls_secret.empty()) {
      files.tls_ca = mount(job_.tls_secret, "ca.crt", access.authority);
      files.tls_cert = mount(job_.tls_secret, "tls.crt", access.certificate);
      files.tls_key = mount(job_.tls_secret, "tls.key", access.key);
    }
    access_ = AccessVariables(files);
    return own;
  }

  void AddCheckpointClaim() {
    const std::string& folder = launch_.checkpoint_dir;
    if (folder.empty() || FindVolume(job_.volumes, folder) != job_.volumes.end()) return;
    Json& spec = Add("v1", "PersistentVolumeClaim", "checkpoints")["spec"];
    spec["accessModes"].push_back("ReadWriteMany");
    spec["resources"]["requests"]["storage"] = job_.storage;
    if (!job_.storage_class.empty()) spec["storageClassName"] = job_.storage_class;
    job_.volumes[MountPath(folder)] = {.claim = NameOf("checkpoints")};
  }

  absl::Status CheckMountPaths() const {
    for (const char* path : {"/", kSharedMemory, kSecretFolder}) {
      if (job_.volumes.contains(path))
        return Invalid("the pods need ", path,
                       ", so --volumes and --checkpoint_dir cannot have it");
      if (MountPath(table_dir_) == path)
        return Invalid("the pods need ", path, ", so it cannot be --table_dir");
    }
    if (table_dir_.empty() ||
        (table_dir_[0] == '/' && FindVolume(job_.volumes, table_dir_) == job_.volumes.end())) {
      return absl::OkStatus();
    }
    return Invalid("--table_dir must be an absolute path outside the claims, since each pod gets ",
                   "a folder of its node's disk there");
  }

  // `index` names the variable that gets the pod's, if it has one.
  Json Container(const char* role, const char* index, Environment variables,
                 const KubernetesJob::Resources& resources) const {
    Json container = {{"name", role}, {"image", job_.image}};
    if (index != nullptr) {
      Json& own = container["env"].emplace_back(Json{{"name", index}});
      own["valueFrom"]["fieldRef"]["fieldPath"] =
          "metadata.annotations['batch.kubernetes.io/job-completion-index']";
    }
    variables.merge(Environment(access_));
    for (const auto& [name, value] : variables) {
      if (value) container["env"].push_back({{"name", name}, {"value", Literal(*value)}});
    }
    if (!resources.empty())
      container["resources"] = {{"requests", resources}, {"limits", resources}};
    container["securityContext"]["allowPrivilegeEscalation"] = false;
    container["securityContext"]["capabilities"]["drop"].push_back("ALL");
    return container;
  }

  // A job that has been resized restarts at its new size. Another Job does not find the file.
  void KeepRoster(Json& variables) const {
    Json& job = variables.emplace_back(Json{{"name", "JOB_UID"}});
    job["valueFrom"]["fieldRef"]["fieldPath"] =
        "metadata.labels['batch.kubernetes.io/controller-uid']";
    variables.push_back(
        {{"name", kRosterFileVariable},
         {"value", Literal(launch_.checkpoint_dir) + "/roster-$(JOB_UID)-$(INDEX)"}});
  }

  Json Pserver() const {
    Json container = Container("pserver", "INDEX", {}, job_.pserver_resources);
    if (!launch_.checkpoint_dir.empty()) KeepRoster(container["env"]);
    container["command"].push_back("gradwire-pserver");
    container["args"] =
        PserverArguments(cluster_, EndpointOf("$(INDEX)"), Literal(launch_.checkpoint_dir));
    if (!table_dir_.empty()) container["args"].push_back("--table_dir=" + Literal(table_dir_));
    // A pod that a larger Job adds is not among the endpoints.
    container["args"].push_back("--pserver_id=$(INDEX)");
    container["args"].push_back(absl::StrCat("--listen=0.0.0.0:", kPserverPort));
    // A Job would not restart one that has exited with 0, after an eviction of any pod.
    container["args"].push_back("--fail_if_stopped");
    container["ports"].push_back({{"name", "grpc"}, {"containerPort", kPserverPort}});
    // Kubernetes' own gRPC probe has no TLS. This one does not depend on the credentials, which may
    // be replaced while the pserver runs.
    const Json ask =
        Json::array({"gradwire", "status", absl::StrCat("--endpoints=127.0.0.1:", kPserverPort),
                     "--timeout=20s", "--alive"});
    container["readinessProbe"]["tcpSocket"]["port"] = kPserverPort;
    // A pserver that does not answer will write no checkpoint, so it gets little time to stop.
    container["livenessProbe"] = {{"exec", {{"command", ask}}},
                                  {"periodSeconds", 30},
                                  {"timeoutSeconds", 25},
                                  {"terminationGracePeriodSeconds", 30}};
    return container;
  }

  Json Trainer() const {
    Environment variables = TrainerVariables(cluster_);
    variables.merge(Environment(launch_.environment));
    variables[env::kLocalRank] = absl::StrCat(0);
    variables[env::kMasterAddr] = HostOf("trainer", "0");
    variables[env::kMasterPort] = absl::StrCat(kMasterPort);
    // PyTorch does not see a limit on processor time, and would start a thread for each core.
    if (job_.trainer_resources.contains("cpu"))
      variables[env::kThreads] = absl::StrCat(CoresIn(job_.trainer_resources.at("cpu")));
    Json container = Container("trainer", env::kRank, variables, job_.trainer_resources);
    for (const std::string& word : launch_.command)
      container[container.contains("command") ? "args" : "command"].push_back(Literal(word));
    return container;
  }

  Json Server() const {
    Json container = Container("server", nullptr, {}, job_.server_resources);
    container["command"] = Json::array({"gradwire", "serve"});
    container["args"] = Json::array({"--checkpoint_dir=" + Literal(launch_.checkpoint_dir),
                                     absl::StrCat("--listen=0.0.0.0:", kServerPort)});
    container["ports"].push_back({{"name", "http"}, {"containerPort", kServerPort}});
    // The kubelet has no credentials. The port opens once the newest checkpoint is loaded.
    container["readinessProbe"]["tcpSocket"]["port"] = kServerPort;
    return container;
  }

  // A pserver touches no files but its checkpoints, and a server only reads those.
  Volumes VolumesOf(const std::string& role) const {
    if (role == "trainer") return job_.volumes;
    if (launch_.checkpoint_dir.empty()) return {};
    auto [path, volume] = *FindVolume(job_.volumes, launch_.checkpoint_dir);
    volume.read_only |= role == "server";
    return {{path, volume}};
  }

  Json Pod(const std::string& role, Json container) const {
    const Volumes volumes = VolumesOf(role);
    // Without a shared namespace the command is process 1, which no signal reaches unhandled.
    Json pod = {{"shareProcessNamespace", true},
                {"automountServiceAccountToken", false},
                {"enableServiceLinks", false},
                {"securityContext", SecurityContext(volumes)}};
    const auto mount = [&](const std::string& path, const char* kind, const Json& source) {
      const std::string name = absl::StrCat("volume-", pod["volumes"].size());
      pod["volumes"].push_back({{"name", name}, {kind, source}});
      container["volumeMounts"].push_back({{"name", name}, {"mountPath", path}});
    };
    // Without an fsGroup the secrets belong to root, and only this pod's one user sees them.
    const int mode = pod["securityContext"].contains("fsGroup") ? 0440 : 0444;
    if (!secrets_.empty())
      mount(kSecretFolder, "projected", {{"defaultMode", mode}, {"sources", secrets_}});
    // The default of 64 MB is too little for a DataLoader's workers.
    if (role == "trainer") mount(kSharedMemory, "emptyDir", {{"medium", "Memory"}});
    if (!table_dir_.empty() && role == (launch_.pservers > 0 ? "pserver" : "trainer"))
      mount(MountPath(table_dir_), "emptyDir", Json::object());
    MountClaims(volumes, pod, container);
    pod["containers"].push_back(container);
    return pod;
  }

  void AddRole(const std::string& role, int count, Json container) {
    // The limit is for all the pods together, and the Job fails as soon as it is reached.
    const int restarts = launch_.max_restarts * count + (launch_.max_restarts > 0);
    // A pod must find the others before it can be ready.
    Add("v1", "Service", role)["spec"] = {
        {"clusterIP", "None"}, {"publishNotReadyAddresses", true}, {"selector", Labels(role)}};
    Json& spec = Add("batch/v1", "Job", role)["spec"];
    spec = {{"completionMode", "Indexed"},
            {"completions", count},
            {"parallelism", count},
            {"backoffLimit", restarts}};
    spec["template"]["metadata"]["labels"] = Labels(role);
    Json& pod = spec["template"]["spec"] = Pod(role, std::move(container));
    pod["subdomain"] = NameOf(role);
    pod["restartPolicy"] = launch_.max_restarts > 0 ? "OnFailure" : "Never";
    // SIGTERM brings a checkpoint, for which the processes wait until their timeout.
    const int64_t grace =
        std::ceil(absl::ToDoubleSeconds(launch_.timeout.value_or(kDefaultTimeout)));
    pod["terminationGracePeriodSeconds"] = std::max<int64_t>(grace, 120);
  }

  void AddServers() {
    const std::string role = "server";
    Json& service = Add("v1", "Service", role)["spec"];
    service["selector"] = Labels(role);
    service["ports"].push_back({{"name", "http"}, {"port", kServerPort}});
    Json& spec = Add("apps/v1", "Deployment", role)["spec"];
    spec["replicas"] = job_.servers;
    spec["selector"]["matchLabels"] = Labels(role);
    spec["template"]["metadata"]["labels"] = Labels(role);
    spec["template"]["spec"] = Pod(role, Server());
  }

  KubernetesJob job_;
  const LaunchOptions& launch_;
  JobPosition cluster_;
  std::string table_dir_;
  Environment access_;
  Json secrets_;
  Json items_;
};

}  // namespace

absl::StatusOr<Manifest> WriteManifest(const KubernetesJob& job, const LaunchOptions& launch,
                                       const Access& access) {
  try {
    return ManifestWriter(job, launch).Write(access);
  } catch (const Json::type_error&) {
    return Invalid("Kubernetes takes only UTF-8, and one of the arguments is not that");
  }
}

}  // namespace gradwire
