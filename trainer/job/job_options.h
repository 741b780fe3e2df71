#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace gradwire {

// One field for each job flag, under the flag's name; `--help` says what they mean. Fields
// keep their order, since designated initializers depend on it.
struct JobOptions {
  std::string model;
  std::string data;
  std::string eval_data;
  int64_t batch_size = 128;
  std::optional<int64_t> steps;
  std::optional<int64_t> epochs;
  uint64_t seed = 0;
  bool shuffle = true;

  std::string loss;
  std::string optimizer = "sgd";
  std::optional<float> lr;
  float momentum = 0;
  bool nesterov = false;
  float weight_decay = 0;
  float clip_norm = 0;
  std::string lr_schedule = "constant";
  std::vector<int64_t> lr_milestones;
  float lr_gamma = 0.1f;
  int64_t warmup_steps = 0;

  std::string mode = "sync";
  std::string device = "auto";
  std::string backend = "onednn";
  std::optional<int> threads;
  std::string transport = "auto";
  std::string compression = "none";
  int64_t block_bytes = 1 << 20;
  std::string placement = "balanced";

  std::string metrics;
  std::string save;

  std::vector<std::string> label_column;
  std::vector<std::string> ignore_columns;
  std::optional<bool> header;
  std::optional<int64_t> shuffle_window;

  std::optional<int64_t> classes;
  int64_t vocabulary_size = 10'000;
  std::string init_from;
  std::vector<std::string> init_except;
  std::vector<std::string> freeze;
  std::string batch_norm = "global";

  bool deterministic = true;
  bool tf32 = false;
  double gpu_memory_fraction = 1;
  std::string cuda_plugin;

  std::optional<int64_t> staleness;
  std::string format;
  std::vector<std::string> dense_slots;
  std::optional<int64_t> embedding_size;
  float ftrl_beta = 1;
  float ftrl_l1 = 0;
  float ftrl_l2 = 0;

  std::vector<std::string> tables;
  std::vector<std::string> table_optimizer;
  std::vector<std::string> table_lr;
  std::vector<std::string> admit_after;
  std::vector<std::string> expire_after;
  std::vector<std::string> max_rows;
  std::string table_memory;
  std::string trace;
  std::string tensorboard;
  std::string precision = "float32";
  std::string profile;
  std::string separator;
  std::string decimal;
  bool ignore_layout = false;
  std::vector<std::string> train;
};

}  // namespace gradwire
