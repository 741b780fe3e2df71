// The environment variables through which launchers speak to a program. The docs say what they
// mean. A job option's variable follows from its declaration in common/job/job_options.h.

#pragma once

#include <cstdlib>
#include <map>
#include <optional>
#include <string>

#include "common/base/flags.h"

namespace gradwire::env {

inline constexpr char kEndpoints[] = "GRADWIRE_ENDPOINTS";
inline constexpr char kRank[] = "RANK";
inline constexpr char kWorldSize[] = "WORLD_SIZE";
inline constexpr char kLocalRank[] = "LOCAL_RANK";
inline constexpr char kMasterAddr[] = "MASTER_ADDR";
inline constexpr char kMasterPort[] = "MASTER_PORT";
inline constexpr char kListen[] = "GRADWIRE_LISTEN";
inline constexpr char kAdvertise[] = "GRADWIRE_ADVERTISE";
inline constexpr char kTimeout[] = "GRADWIRE_TIMEOUT";
inline constexpr char kTransport[] = "GRADWIRE_TRANSPORT";
inline constexpr char kTokenFile[] = "GRADWIRE_TOKEN_FILE";
inline constexpr char kTlsCa[] = "GRADWIRE_TLS_CA";
inline constexpr char kTlsCert[] = "GRADWIRE_TLS_CERT";
inline constexpr char kTlsKey[] = "GRADWIRE_TLS_KEY";
inline constexpr char kInsecure[] = "GRADWIRE_INSECURE";
inline constexpr char kPlaintext[] = "GRADWIRE_PLAINTEXT";
inline constexpr char kThreads[] = "OMP_NUM_THREADS";
inline constexpr char kProgress[] = "GRADWIRE_PROGRESS";
inline constexpr char kCompareDir[] = "GRADWIRE_COMPARE_DIR";
inline constexpr char kCompareSteps[] = "GRADWIRE_COMPARE_STEPS";

// Paddle's, which count where those above are not set.
inline constexpr char kPaddleRole[] = "TRAINING_ROLE";
inline constexpr char kPaddleEndpoints[] = "PADDLE_PSERVERS_IP_PORT_LIST";
inline constexpr char kPaddleTrainers[] = "PADDLE_TRAINERS_NUM";
inline constexpr char kPaddleTrainerId[] = "PADDLE_TRAINER_ID";
inline constexpr char kPaddleHost[] = "POD_IP";
inline constexpr char kPaddlePort[] = "PADDLE_PORT";

// What trainer 0 writes into the folder that kCompareDir names.
inline constexpr char kCompareMetricsFile[] = "metrics.jsonl";
inline constexpr char kCompareModelFile[] = "model.safetensors";

}  // namespace gradwire::env

namespace gradwire {

// Changes to the inherited environment. A variable with no value is removed.
using Environment = std::map<std::string, std::optional<std::string>>;

// Leaves `value` as it is if the variable is not set.
inline void ReadText(const char* name, std::string& value) {
  if (const char* text = std::getenv(name)) value = text;
}

// Leaves a value that is set as it is.
template <typename T>
absl::Status ReadVariable(const char* name, std::optional<T>& value) {
  const char* text = std::getenv(name);
  std::string ignored;
  if (value || text == nullptr || absl::ParseFlag<T>(text, &value.emplace(), &ignored)) {
    return absl::OkStatus();
  }
  return Invalid("the environment variable ", name, " needs ", Expected<T>(), ", not '", text, "'");
}

}  // namespace gradwire
