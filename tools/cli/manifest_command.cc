#include <unistd.h>

#include <algorithm>
#include <regex>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/report.h"
#include "common/transport/certificates.h"
#include "tools/cli/cluster_flags.h"
#include "tools/cli/commands.h"
#include "tools/schedulers/kubernetes.h"
#include "tools/schedulers/secrets.h"

namespace gradwire {
namespace {

constexpr char kProgram[] = "gradwire manifest";
constexpr char kUsage[] =
    R"(Usage: gradwire manifest --image=IMAGE --pservers=2 --trainers=2 JOB_FLAGS | kubectl apply -f -
       gradwire manifest --image=IMAGE --pservers=2 --trainers=2 -- COMMAND...

Prints a job's objects for Kubernetes. Paths are the containers', and outputs must lie in volumes.
--token_file and the files for TLS are read here, into a Secret. With no token, the job gets one of
its own. A file to which a Secret is printed is made private.)";

using Pairs = std::vector<std::string>;

absl::Status CheckName(const std::string& name) {
  // A pod's host name has 63 characters at most, with "-pserver-1023" after this.
  constexpr size_t kMaxLength = 50;
  const auto fits = [](char c) {
    return absl::ascii_islower(c) || absl::ascii_isdigit(c) || c == '-';
  };
  if (!name.empty() && name.size() <= kMaxLength && absl::ascii_islower(name[0]) &&
      name.back() != '-' && std::all_of(name.begin(), name.end(), fits)) {
    return absl::OkStatus();
  }
  return Invalid("--name=", Printable(name), " must be at most ", kMaxLength,
                 " of a-z, 0-9 and inner dashes, and begin with a letter");
}

absl::Status ReadPairs(const char* flag, const Pairs& texts, const char* example,
                       std::map<std::string, std::string>& pairs) {
  for (const std::string& text : texts) {
    const std::pair<std::string, std::string> pair = absl::StrSplit(text, absl::MaxSplits('=', 1));
    if (pair.first.empty() || pair.second.empty() || !pairs.insert(pair).second)
      return Invalid("--", flag, " needs distinct pairs such as ", example, ", not '", text, "'");
  }
  return absl::OkStatus();
}

// As Kubernetes writes them. kubectl would refuse a bad one only after it had made other objects.
absl::Status CheckQuantity(const char* flag, const std::string& text) {
  const std::regex quantity(R"(\+?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?\d+)?)");
  // std::regex recurses for each character.
  if (text.size() <= 64 && std::regex_match(text, quantity)) return absl::OkStatus();
  return Invalid("--", flag, ": '", Printable(text),
                 "' is not a quantity of Kubernetes', such as 8, 500m or 16Gi");
}

absl::Status ReadResources(const char* flag, const Pairs& texts,
                           KubernetesJob::Resources& resources) {
  GW_RETURN_IF_ERROR(ReadPairs(flag, texts, "cpu=8", resources));
  for (const auto& [name, amount] : resources) GW_RETURN_IF_ERROR(CheckQuantity(flag, amount));
  return absl::OkStatus();
}

absl::Status ReadVolumes(const Pairs& texts, Volumes& volumes) {
  std::map<std::string, std::string> pairs;
  GW_RETURN_IF_ERROR(ReadPairs("volumes", texts, "/data=CLAIM", pairs));
  for (const auto& [path, text] : pairs) {
    if (path[0] != '/') return Invalid("--volumes needs absolute paths, not ", path);
    absl::string_view claim = text;
    const bool read_only = absl::ConsumeSuffix(&claim, ":ro");
    if (claim.empty() || claim.find(':') != claim.npos)
      return Invalid("--volumes needs a claim as CLAIM or CLAIM:ro, not '", text, "'");
    if (!volumes.emplace(MountPath(path), Volume{std::string(claim), read_only}).second)
      return Invalid("--volumes has two claims for ", MountPath(path));
  }
  return absl::OkStatus();
}

struct ManifestFlags {
  void AddTo(FlagSet& flags) {
    flags.Add("name", &job.name, "Begins the name of each object.");
    flags.Add("image", &job.image, "Has the programs on its PATH, as the Dockerfile's does.");
    flags.Add("gpus", &gpus, "For each trainer.");
    flags.Add("trainer_resources", &trainer_resources,
              "What each requests and is limited to, such as cpu=8,memory=16Gi.");
    flags.Add("pserver_resources", &pserver_resources, "The same for each pserver.");
    flags.Add("servers", &job.servers,
              "Adds a Deployment of this many `gradwire serve`, which follow --checkpoint_dir.");
    flags.Add("server_resources", &server_resources, "As --trainer_resources, for each server.");
    flags.Add("volumes", &volumes,
              "Claims that exist, by where they are mounted, such as /data=clicks,/out=models. "
              "With :ro after its name, a script can only read a claim.");
    flags.Add("storage", &job.storage,
              "The size of the claim that is made for a --checkpoint_dir outside --volumes.");
    flags.Add("storage_class", &job.storage_class, "Its class, which must allow ReadWriteMany.");
    flags.Add("token_secret", &job.token_secret, "A Secret that exists, with the key token.");
    flags.Add("tls_secret", &job.tls_secret,
              "A Secret that exists, with ca.crt, tls.key, and a tls.crt for the name gradwire.");
    // A pod may wait long for a node, and then for its image.
    cluster.launch.timeout = absl::Minutes(10);
    cluster.launch.max_restarts = 6;
    cluster.AddTo(flags);
  }

  absl::Status Resolve(const FlagSet& flags) {
    GW_RETURN_IF_ERROR(CheckName(job.name));
    if (job.image.empty()) return Invalid("--image is required");
    if (job.servers > 0 && !cluster.launch.command.empty())
      return Invalid("--servers is for gradwire-trainer's models; a script's needs gw.follow");
    GW_RETURN_IF_ERROR(cluster.Resolve(flags));
    GW_RETURN_IF_ERROR(CheckRange("servers", job.servers, 0, 1024));
    if (job.servers > 0 && cluster.launch.checkpoint_dir.empty())
      return Invalid("--servers needs a --checkpoint_dir to follow");
    GW_RETURN_IF_ERROR(ReadResources("server_resources", server_resources, job.server_resources));
    GW_RETURN_IF_ERROR(CheckRange("gpus", gpus, 0, 1024));
    GW_RETURN_IF_ERROR(
        ReadResources("trainer_resources", trainer_resources, job.trainer_resources));
    GW_RETURN_IF_ERROR(
        ReadResources("pserver_resources", pserver_resources, job.pserver_resources));
    GW_RETURN_IF_ERROR(CheckQuantity("storage", job.storage));
    GW_RETURN_IF_ERROR(ReadVolumes(volumes, job.volumes));
    if (gpus > 0) job.trainer_resources["nvidia.com/gpu"] = absl::StrCat(gpus);
    if (const std::string& folder = cluster.launch.checkpoint_dir;
        !folder.empty() && folder[0] != '/')
      return Invalid("--checkpoint_dir must be an absolute path in the containers, not ", folder);
    if (!job.token_secret.empty() && !cluster.access.token.empty())
      return Invalid("give --token_secret or --token_file, not both");
    if (!job.tls_secret.empty() && cluster.access.has_tls())
      return Invalid("give --tls_secret or the files for TLS, not both");
    if (cluster.access.has_tls()) {
      // The probes and the trainers reach pods by addresses that nobody knows yet.
      GW_RETURN_IF_ERROR(
          Annotate(CheckCertificateName(cluster.access.certificate, "every pod"), "--tls_cert"));
    }
    GW_ASSIGN_OR_RETURN(manifest, WriteManifest(job, cluster.launch, cluster.access));
    return absl::OkStatus();
  }

  ClusterFlags cluster{ClusterFlags::kManifest};
  KubernetesJob job;
  int gpus = 0;
  Pairs trainer_resources, pserver_resources, server_resources, volumes;
  Manifest manifest;
};

absl::Status PrintManifest(const Manifest& manifest) {
  if (const absl::Status hidden =
          manifest.holds_secret ? MakePrivate(STDOUT_FILENO) : absl::OkStatus();
      !hidden.ok()) {
    return Refused(
        "the manifest holds a Secret, and standard output is no private file: ", hidden.message(),
        "; pipe it to kubectl, or name Secrets that exist with --token_secret and "
        "--tls_secret");
  }
  return WriteAll(STDOUT_FILENO, manifest.text + "\n", "standard output");
}

}  // namespace

int ManifestCommand(const std::vector<std::string>& arguments) {
  ManifestFlags own;
  FlagSet flags(kProgram, kUsage);
  own.AddTo(flags);
  if (const auto exit = flags.Parse(arguments, [&] { return own.Resolve(flags); })) return *exit;
  return ReportOutcome(kProgram, PrintManifest(own.manifest));
}

}  // namespace gradwire
