// The variables through which `gradwire launch` and `gradwire compare` speak to a trainer program.
// docs/reference.md says what they mean.

#pragma once

namespace gradwire::env {

inline constexpr char kEndpoints[] = "GRADWIRE_ENDPOINTS";
inline constexpr char kRank[] = "RANK";
inline constexpr char kWorldSize[] = "WORLD_SIZE";
inline constexpr char kTimeout[] = "GRADWIRE_TIMEOUT";
inline constexpr char kThreads[] = "OMP_NUM_THREADS";
inline constexpr char kProgress[] = "GRADWIRE_PROGRESS";
inline constexpr char kCompareDir[] = "GRADWIRE_COMPARE_DIR";
inline constexpr char kCompareSteps[] = "GRADWIRE_COMPARE_STEPS";

// What trainer 0 writes into the folder that kCompareDir names.
inline constexpr char kCompareMetricsFile[] = "metrics.jsonl";
inline constexpr char kCompareModelFile[] = "model.safetensors";

}  // namespace gradwire::env
