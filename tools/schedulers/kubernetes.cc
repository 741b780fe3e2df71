#include "tools/schedulers/kubernetes.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"

namespace gradwire {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kPserverPort = 7000, kMasterPort = 29500;
// The image's, as the Dockerfile has it.
constexpr int kUser = 1000;
constexpr char kSecretFolder[] = "/var/run/gradwire";

// Kubernetes expands $(NAME) in commands and variables.
std::string Literal(const std::string& text) { return absl::StrReplaceAll(text, {{"$", "$$"}}); }

class Manifest {
 public:
  Manifest(KubernetesJob job, const LaunchOptions& launch) : job_(std::move(job)), launch_(launch) {
    cluster_ = {.endpoints = std::vector<std::string>(),
                .trainers = launch.trainers,
                .timeout = launch.timeout};
    for (int i = 0; i < launch.pservers; ++i)
      cluster_.endpoints->push_back(EndpointOf(absl::StrCat(i)));
  }

  Json Write(const Access& access) {
    AddSecret(access);
    AddCheckpointClaim();
    if (launch_.pservers > 0) AddRole("pserver", launch_.pservers, Pserver());
    AddRole("trainer", launch_.trainers, Trainer());
    return {{"apiVersion", "v1"}, {"kind", "List"}, {"items", items_}};
  }

 private:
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

  Json& Add(const char* version, const char* kind, const std::string& part) {
    const Json metadata = {{"name", NameOf(part)}, {"labels", Labels(part)}};
    return items_.emplace_back(
        Json{{"apiVersion", version}, {"kind", kind}, {"metadata", metadata}});
  }

  void AddSecret(const Access& access) {
    Json own;
    // Returns the file's path in the containers.
    const auto mount = [&](const std::string& secret, const char* key,
                           const std::string& contents) {
      if (secret.empty()) own[key] = absl::Base64Escape(contents);
      const Json item = {{"key", key}, {"path", key}};
      secrets_.push_back({{"secret",
                           {{"name", secret.empty() ? NameOf("secret") : secret},
                            {"items", Json::array({item})}}}});
      return absl::StrCat(kSecretFolder, "/", key);
    };
    AccessOptions files{.insecure = access.options.insecure};
    if (!files.insecure || !access.token.empty() || !job_.token_secret.empty())
      files.token_file =
          mount(job_.token_secret, "token", access.token.empty() ? NewToken() : access.token);
    if (access.has_tls() || !job_.tls_secret.empty()) {
      files.tls_ca = mount(job_.tls_secret, "ca.crt", access.authority);
      files.tls_cert = mount(job_.tls_secret, "tls.crt", access.certificate);
      files.tls_key = mount(job_.tls_secret, "tls.key", access.key);
    }
    access_ = AccessVariables(files);
    if (!own.empty()) Add("v1", "Secret", "secret")["data"] = own;
  }

  void AddCheckpointClaim() {
    if (launch_.checkpoint_dir.empty() || job_.HasVolumeFor(launch_.checkpoint_dir)) return;
    Json& spec = Add("v1", "PersistentVolumeClaim", "checkpoints")["spec"];
    spec["accessModes"].push_back("ReadWriteMany");
    spec["resources"]["requests"]["storage"] = job_.storage;
    if (!job_.storage_class.empty()) spec["storageClassName"] = job_.storage_class;
    job_.volumes[launch_.checkpoint_dir] = NameOf("checkpoints");
  }

  // `index` names the variable that gets the pod's.
  Json Container(const char* role, const char* index, Environment variables,
                 const KubernetesJob::Resources& resources) const {
    Json container = {{"name", role}, {"image", job_.image}};
    Json& own = container["env"].emplace_back(Json{{"name", index}});
    own["valueFrom"]["fieldRef"]["fieldPath"] =
        "metadata.annotations['batch.kubernetes.io/job-completion-index']";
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

  Json Pserver() const {
    Json container = Container("pserver", "INDEX", {}, job_.pserver_resources);
    container["command"].push_back("gradwire-pserver");
    container["args"] =
        PserverArguments(cluster_, EndpointOf("$(INDEX)"), Literal(launch_.checkpoint_dir));
    container["args"].push_back(absl::StrCat("--listen=0.0.0.0:", kPserverPort));
    // A Job would not restart one that has exited with 0, after an eviction of any pod.
    container["args"].push_back("--fail_if_stopped");
    container["ports"].push_back({{"name", "grpc"}, {"containerPort", kPserverPort}});
    // Kubernetes' own gRPC probe has neither the token nor TLS.
    const Json ask =
        Json::array({"gradwire", "status", absl::StrCat("--endpoints=127.0.0.1:", kPserverPort),
                     "--timeout=20s"});
    container["readinessProbe"]["tcpSocket"]["port"] = kPserverPort;
    container["livenessProbe"] = {
        {"exec", {{"command", ask}}}, {"periodSeconds", 30}, {"timeoutSeconds", 25}};
    return container;
  }

  Json Trainer() const {
    Environment variables = TrainerVariables(cluster_);
    variables.merge(Environment(launch_.environment));
    variables[env::kLocalRank] = absl::StrCat(0);
    variables[env::kMasterAddr] = HostOf("trainer", "0");
    variables[env::kMasterPort] = absl::StrCat(kMasterPort);
    Json container = Container("trainer", env::kRank, variables, job_.trainer_resources);
    for (const std::string& word : launch_.command)
      container[container.contains("command") ? "args" : "command"].push_back(Literal(word));
    return container;
  }

  Json Pod(const std::string& role, Json container) const {
    Json pod = {{"subdomain", NameOf(role)},
                {"restartPolicy", launch_.max_restarts > 0 ? "OnFailure" : "Never"},
                // For the checkpoint that SIGTERM brings.
                {"terminationGracePeriodSeconds", 120},
                {"automountServiceAccountToken", false},
                {"enableServiceLinks", false}};
    pod["securityContext"] = {{"runAsNonRoot", true},
                              {"runAsUser", kUser},
                              {"fsGroup", kUser},
                              {"seccompProfile", {{"type", "RuntimeDefault"}}}};
    const auto mount = [&](const std::string& path, const char* kind, const Json& source) {
      const std::string name = absl::StrCat("volume-", pod["volumes"].size());
      pod["volumes"].push_back({{"name", name}, {kind, source}});
      container["volumeMounts"].push_back({{"name", name}, {"mountPath", path}});
    };
    if (!secrets_.empty())
      mount(kSecretFolder, "projected", {{"defaultMode", 0440}, {"sources", secrets_}});
    // The default of 64 MB is too little for a DataLoader's workers.
    if (role == "trainer") mount("/dev/shm", "emptyDir", {{"medium", "Memory"}});
    for (const auto& [path, claim] : job_.volumes)
      mount(path, "persistentVolumeClaim", {{"claimName", claim}});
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
    spec["template"]["spec"] = Pod(role, std::move(container));
  }

  KubernetesJob job_;
  const LaunchOptions& launch_;
  Membership cluster_;
  Environment access_;
  Json secrets_;
  Json items_;
};

}  // namespace

bool IsWithin(const std::string& path, const std::string& folder) {
  const std::filesystem::path way =
      std::filesystem::path(path).lexically_normal().lexically_relative(folder);
  return !folder.empty() && !way.empty() && *way.begin() != "..";
}

bool KubernetesJob::HasVolumeFor(const std::string& path) const {
  return std::any_of(volumes.begin(), volumes.end(),
                     [&](const auto& volume) { return IsWithin(path, volume.first); });
}

absl::StatusOr<std::string> WriteManifest(const KubernetesJob& job, const LaunchOptions& launch,
                                          const Access& access) {
  const Json manifest = Manifest(job, launch).Write(access);
  try {
    return manifest.dump(2);
  } catch (const Json::type_error&) {
    return Invalid("Kubernetes takes only UTF-8, and one of the arguments is not that");
  }
}

}  // namespace gradwire
