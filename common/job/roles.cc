#include "common/job/roles.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "common/base/environment.h"
#include "common/plan/limits.h"
#include "common/transport/endpoint.h"

namespace gradwire {
namespace {

// Paddle's launcher leaves those that do not apply empty.
template <typename T>
absl::Status ReadPaddle(const char* name, std::optional<T>& value) {
  const char* text = std::getenv(name);
  return text == nullptr || *text == 0 ? absl::OkStatus() : ReadVariable(name, value);
}

// Paddle's launcher gives the host's own address as POD_IP even where it lists the pservers on
// loopback, and so all on this host. Their ports tell them apart.
std::string AsListed(const Endpoint& own, const std::vector<std::string>& endpoints) {
  const std::string port = absl::StrCat(":", own.port);
  const auto has_port = [&](const std::string& listed) { return absl::EndsWith(listed, port); };
  const bool one =
      AllLoopback(endpoints) && std::count_if(endpoints.begin(), endpoints.end(), has_port) == 1;
  return one ? *std::find_if(endpoints.begin(), endpoints.end(), has_port) : own.ToString();
}

}  // namespace

absl::StatusOr<Role> ReadRole() {
  std::string role;
  ReadText(env::kPaddleRole, role);
  if (role.empty()) return Role::kUnknown;
  if (absl::EqualsIgnoreCase(role, "PSERVER")) return Role::kPserver;
  if (absl::EqualsIgnoreCase(role, "TRAINER")) return Role::kTrainer;
  return Invalid(env::kPaddleRole, " must be PSERVER or TRAINER, not '", role, "'");
}

int PserversOnThisMachine(const std::vector<std::string>& endpoints, const std::string& own) {
  const auto host_of = [](const std::string& endpoint) {
    return AllLoopback({endpoint}) ? "127.0.0.1"
                                   : ParseEndpoint(endpoint).value_or(Endpoint()).host;
  };
  const std::string host = host_of(own);
  const int count = std::ranges::count(endpoints, host, host_of);
  // Only an address of this machine can be bound.
  return count > 1 && ReservePort({host, 0}).ok() ? count : 1;
}

absl::Status JobPosition::ReadEndpoints() {
  if (endpoints) return CheckEndpointsFlag(*endpoints);
  GW_RETURN_IF_ERROR(ReadVariable(env::kEndpoints, endpoints));
  const char* source = endpoints ? env::kEndpoints : env::kPaddleEndpoints;
  GW_RETURN_IF_ERROR(ReadPaddle(env::kPaddleEndpoints, endpoints));
  return endpoints ? Annotate(CheckEndpointsFlag(*endpoints), source) : absl::OkStatus();
}

absl::Status JobPosition::ReadRanks() {
  GW_RETURN_IF_ERROR(ReadVariable(env::kRank, trainer_id));
  GW_RETURN_IF_ERROR(ReadPaddle(env::kPaddleTrainerId, trainer_id));
  GW_RETURN_IF_ERROR(ReadVariable(env::kWorldSize, trainers));
  return ReadPaddle(env::kPaddleTrainers, trainers);
}

absl::Status JobPosition::ResolveTrainer(bool elastic) {
  const bool id_flag = trainer_id.has_value();
  GW_ASSIGN_OR_RETURN(const Role role, id_flag ? Role::kTrainer : ReadRole());
  if (role == Role::kPserver) {
    return Invalid(env::kPaddleRole,
                   " is PSERVER; start this program as `gradwire run -- COMMAND`");
  }
  GW_RETURN_IF_ERROR(ReadEndpoints());
  GW_RETURN_IF_ERROR(ReadRanks());
  GW_RETURN_IF_ERROR(ReadVariable(env::kTimeout, timeout));
  const int count = trainers.value_or(1), id = trainer_id.value_or(0);
  GW_RETURN_IF_ERROR(CheckRange("trainers", count, 1, kMaxTrainers));
  GW_RETURN_IF_ERROR(CheckTimeoutFlag(timeout.value_or(kDefaultTimeout)));
  if (!endpoints) {
    if (role == Role::kUnknown && id == 0 && count == 1) return absl::OkStatus();
    return Invalid("trainer ", id, " of ", count, " needs --endpoints, ", env::kEndpoints, " or ",
                   env::kPaddleEndpoints,
                   "; to train locally, leave out --trainer_id, --trainers, RANK, WORLD_SIZE and "
                   "Paddle's variables");
  }
  if (count > 1 && !trainer_id)
    return Invalid("--trainer_id is required, or RANK or ", env::kPaddleTrainerId);
  if (elastic) return CheckRange("trainer_id", id, 0, kMaxId - 1);
  if (id >= 0 && id < count) return absl::OkStatus();
  return Invalid("--trainer_id=", id, " must be from 0 to below --trainers=", count);
}

absl::Status JobPosition::ReadPserver(std::string& current_endpoint) {
  GW_RETURN_IF_ERROR(ReadEndpoints());
  GW_RETURN_IF_ERROR(ReadPaddle(env::kPaddleTrainers, trainers));
  if (!current_endpoint.empty()) return absl::OkStatus();
  GW_ASSIGN_OR_RETURN(const Role role, ReadRole());
  if (role == Role::kTrainer)
    return Invalid(env::kPaddleRole, " is TRAINER, but this program is a pserver");
  std::optional<std::string> host;
  std::optional<int> port;
  GW_RETURN_IF_ERROR(ReadPaddle(env::kPaddleHost, host));
  GW_RETURN_IF_ERROR(ReadPaddle(env::kPaddlePort, port));
  if (host && port)
    current_endpoint = AsListed({*host, *port}, endpoints.value_or(std::vector<std::string>()));
  return absl::OkStatus();
}

}  // namespace gradwire
