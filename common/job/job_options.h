// The one declaration of every job option. An option's field, flag, variable, Python keyword, help
// and row in docs/options.md all follow from it.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"

namespace gradwire {

inline constexpr int64_t kDefaultStaleness = 1;
inline constexpr int64_t kDefaultCheckpointEvery = 1000;

// Each entry is OPTION(type, name, default, help, traits...). `option::Traits` in job_spec.h
// explains the traits, of which only the section is required.
//
// Add an option at the end, since designated initializers depend on the order of the fields. Then
// run `./dev bazel run //common/job:write_options_page`.
//
// clang-format off
#define GW_JOB_OPTIONS(OPTION)                                                                     \
  OPTION(std::string, model, {},                                                                   \
         "mlp, lenet, wide_mlp, se_resnext50, word2vec, logistic, deepfm; an .onnx or "            \
         ".textproto file; or a .safetensors file that --save wrote.",                             \
         .section = kModel, .uses = kInference, .agreement = kSameWeights, .path = kInput);        \
                                                                                                   \
  OPTION(std::string, data, {},                                                                    \
         "A file or a glob of .npz, .npy, CSV, TSV, Parquet, IDX, CIFAR, libsvm, Criteo's TSV, "   \
         "slots or running text; a folder of Parquet, IDX, CIFAR or .npy files; - for standard "   \
         "input; or synthetic.",                                                                   \
         .section = kData, .uses = kInference, .agreement = kSameData, .path = kInput);            \
                                                                                                   \
  OPTION(std::string, eval_data, {},                                                               \
         "As --data, evaluated after each epoch and at the end, or none. By default the test "     \
         "files in the --data folder.",                                                            \
         .section = kData, .path = kInput);                                                        \
                                                                                                   \
  OPTION(int64_t, batch_size, 128,                                                                 \
         "The global batch, which the trainers divide.",                                           \
         .section = kSteps, .uses = kInference, .agreement = kSameData,                            \
         .check = Between(1, kMaxCount));                                                          \
                                                                                                   \
  OPTION(std::optional<int64_t>, steps, {},                                                        \
         "Stop after this many steps.",                                                            \
         .section = kSteps, .check = Between(0, kMaxCount));                                       \
                                                                                                   \
  OPTION(std::optional<int64_t>, epochs, {},                                                       \
         "Stop after this many passes over the data. With neither, 1.",                            \
         .section = kSteps, .check = Between(0, kMaxCount));                                       \
                                                                                                   \
  OPTION(uint64_t, seed, 0,                                                                        \
         "Decides the initial weights, the tables' new rows and the order of the data. In a "      \
         "script it decides only the tables' new rows.",                                           \
         .section = kSteps, .uses = kScripts, .agreement = kSameData);                             \
                                                                                                   \
  OPTION(bool, shuffle, true,                                                                      \
         "Shuffle the rows anew in each epoch.",                                                   \
         .section = kSteps, .agreement = kSameData);                                               \
                                                                                                   \
  OPTION(std::string, loss, {},                                                                    \
         "cross_entropy, bce_with_logits or mse; the mean over the global batch. By default a "    \
         "saved model's own, or cross_entropy.",                                                   \
         .section = kModel, .uses = kInference, .agreement = kSameWeights);                        \
                                                                                                   \
  OPTION(std::string, optimizer, {},                                                               \
         "sgd, adam, adamw or adagrad, with PyTorch's formulas; or ftrl. By default adagrad for "  \
         "logistic and deepfm, and else sgd.",                                                     \
         .section = kOptimizer, .agreement = kSameModel);                                          \
                                                                                                   \
  OPTION(std::optional<float>, lr, {},                                                             \
         "The learning rate. By default 0.001 for adam and adamw, and else 0.01. With adagrad it " \
         "is 0.1 for logistic, and 0.035 for deepfm.",                                             \
         .section = kOptimizer, .agreement = kSameWeights);                                        \
                                                                                                   \
  OPTION(float, momentum, 0,                                                                       \
         "SGD's momentum.",                                                                        \
         .section = kOptimizer, .agreement = kSameWeights);                                        \
                                                                                                   \
  OPTION(bool, nesterov, false,                                                                    \
         "Use Nesterov's momentum.",                                                               \
         .section = kOptimizer, .agreement = kSameWeights);                                        \
                                                                                                   \
  OPTION(float, weight_decay, 0,                                                                   \
         "As in PyTorch, but 0 by default for adamw too.",                                         \
         .section = kOptimizer, .agreement = kSameWeights);                                        \
                                                                                                   \
  OPTION(float, clip_norm, 0,                                                                      \
         "Clip the merged gradient to this global norm; 0 does not.",                              \
         .section = kOptimizer, .agreement = kSameWeights);                                        \
                                                                                                   \
  OPTION(std::string, lr_schedule, "constant",                                                     \
         "constant, piecewise, or cosine, which falls toward 0 over the job.",                     \
         .section = kOptimizer, .agreement = kSameWeights,                                         \
         .check = OneOf({"constant", "piecewise", "cosine"}));                                     \
                                                                                                   \
  OPTION(std::vector<int64_t>, lr_milestones, {},                                                  \
         "For piecewise: the steps after which the rate is multiplied by --lr_gamma.",             \
         .section = kOptimizer, .agreement = kSameWeights, .check = Between(0, INT64_MAX));        \
                                                                                                   \
  OPTION(float, lr_gamma, 0.1f,                                                                    \
         "For piecewise: the factor at each milestone.",                                           \
         .section = kOptimizer, .agreement = kSameWeights);                                        \
                                                                                                   \
  OPTION(int64_t, warmup_steps, 0,                                                                 \
         "The rate grows linearly over this many steps.",                                          \
         .section = kOptimizer, .agreement = kSameWeights, .check = Between(0, INT64_MAX));        \
                                                                                                   \
  OPTION(std::string, mode, "sync",                                                                \
         "sync: each step waits for every trainer. async: each trainer's part of a batch is an "   \
         "update of its own, and nobody waits. ssp: the same, within --staleness. geo: each "      \
         "trainer makes --local_steps alone, and the pservers merge the differences.",             \
         .section = kExchange, .uses = kScripts | kVariable, .agreement = kSameWeights,            \
         .check = OneOf({"sync", "async", "ssp", "geo"}));                                         \
                                                                                                   \
  OPTION(std::string, device, "auto",                                                              \
         "auto, cpu, cuda or cuda:N. With cuda, the trainers of a machine take its visible GPUs "  \
         "in turn. auto is cuda if there is a GPU, and else cpu.",                                 \
         .section = kDevice, .uses = kInference);                                                  \
                                                                                                   \
  OPTION(std::string, backend, "onednn",                                                           \
         "On the CPU: onednn, or reference for slow, plain loops.",                                \
         .section = kDevice, .uses = kInference, .check = OneOf({"onednn", "reference"}));         \
                                                                                                   \
  OPTION(std::optional<int>, threads, {},                                                          \
         "Compute threads of each trainer. By default OMP_NUM_THREADS, or else the cores, "        \
         "shared among the trainers if all endpoints are loopback. With --slices in sync mode, 1.", \
         .section = kDevice, .uses = kInference, .check = Between(1, 1024));                       \
                                                                                                   \
  OPTION(std::string, transport, "auto",                                                           \
         "auto takes the fastest channel, tcp shares no memory, and grpc sends all the "           \
         "trainers' traffic through gRPC.",                                                                          \
         .section = kExchange, .uses = kScripts | kVariable,                                       \
         .check = OneOf({"auto", "tcp", "grpc"}));                                                 \
                                                                                                   \
  OPTION(std::string, compression, "none",                                                         \
         "How dense tensors travel: none; fp16 or bf16, at half their size; int8, at a quarter; "  \
         "or topk:FRACTION, which sends that share of the elements.",                              \
         .section = kExchange, .uses = kScripts | kVariable, .agreement = kSameWeights,            \
         .check = ValidCompression());                                                             \
                                                                                                   \
  OPTION(int64_t, block_bytes, 512 << 10,                                                          \
         "Tensors are cut into blocks of at most this size.",                                      \
         .section = kExchange, .uses = kScripts | kVariable, .agreement = kPeersOnly,              \
         .check = Between(sizeof(float), kMaxBlockBytes));                                         \
                                                                                                   \
  OPTION(std::string, placement, "balanced",                                                       \
         "How blocks get their pservers: balanced, round_robin or hash.",                          \
         .section = kExchange, .uses = kScripts | kVariable, .agreement = kPeersOnly,              \
         .check = OneOf({"balanced", "round_robin", "hash"}));                                     \
                                                                                                   \
  OPTION(std::string, metrics, {},                                                                 \
         "A JSON Lines file for each step's and evaluation's figures.",                            \
         .section = kOutput, .path = kOutputFile);                                                 \
                                                                                                   \
  OPTION(std::string, save, {},                                                                    \
         "A .safetensors or .onnx file for the final model.",                                      \
         .section = kOutput, .path = kOutputFile);                                                 \
                                                                                                   \
  OPTION(std::vector<std::string>, label_column, {},                                               \
         "The labels' columns, by name or from 0 (-1 is the last), or their array. By default "    \
         "the trained model's own, or the one named label, or else the last if no other could "    \
         "be.",                                                                                    \
         .section = kData, .uses = kInference, .agreement = kSameData);                            \
                                                                                                   \
  OPTION(std::vector<std::string>, ignore_columns, {},                                             \
         "The columns or slots to leave out, named likewise.",                                     \
         .section = kData, .uses = kInference, .agreement = kSameData);                            \
                                                                                                   \
  OPTION(std::optional<bool>, header, {},                                                          \
         "Whether a CSV file's first line of numbers only names its columns.",                     \
         .section = kData, .uses = kInference);                                                    \
                                                                                                   \
  OPTION(std::optional<int64_t>, shuffle_window, {},                                               \
         "Stream text, and shuffle it within each run of this many rows. By default only text "    \
         "of more than 256 MiB is streamed.",                                                      \
         .section = kSteps, .agreement = kSameData, .check = Between(1, kMaxCount));               \
                                                                                                   \
  OPTION(std::optional<int64_t>, classes, {},                                                      \
         "The outputs of a built-in image model. By default 1000 for se_resnext50, and else 10.",  \
         .section = kModel, .uses = kInference, .check = Between(1, INT32_MAX));                   \
                                                                                                   \
  OPTION(int64_t, vocabulary_size, 10'000,                                                         \
         "The most words that word2vec knows.",                                                    \
         .section = kModel, .uses = kInference, .check = Between(2, INT32_MAX));                   \
                                                                                                   \
  OPTION(std::string, init_from, {},                                                               \
         "A .safetensors or .onnx file with weights to start from, or the .index.json of "         \
         "sharded safetensors.",                                                                   \
         .section = kModel, .uses = kInference, .path = kInput);                                   \
                                                                                                   \
  OPTION(std::vector<std::string>, init_except, {},                                                \
         "Tensors that --init_from leaves alone: names, modules or patterns, with commas.",        \
         .section = kModel);                                                                       \
                                                                                                   \
  OPTION(std::vector<std::string>, freeze, {},                                                     \
         "Tensors that stay as they start, named in the same way.",                                \
         .section = kModel, .agreement = kSameWeights);                                            \
                                                                                                   \
  OPTION(std::string, batch_norm, "global",                                                        \
         "global normalizes by the whole batch's statistics, and local by each trainer's own.",    \
         .section = kModel, .agreement = kSameWeights, .check = OneOf({"global", "local"}));       \
                                                                                                   \
  OPTION(bool, deterministic, true,                                                                \
         "On a GPU, use only convolutions that give the same bits in every run, and round "        \
         "little.",                                                                                \
         .section = kDevice, .uses = kInference);                                                  \
                                                                                                   \
  OPTION(bool, tf32, false,                                                                        \
         "On a GPU, allow products with 10 bits of precision, which are faster.",                  \
         .section = kDevice, .uses = kInference);                                                  \
                                                                                                   \
  OPTION(double, gpu_memory_fraction, 1,                                                           \
         "The share of its GPU's memory that a trainer's tensors may take.",                       \
         .section = kDevice, .uses = kInference);                                                  \
                                                                                                   \
  OPTION(std::string, cuda_plugin, {},                                                             \
         "The CUDA back end. By default libgradwire_cuda.so, beside this program or on PATH.",     \
         .section = kDevice, .uses = kInference, .path = kInput);                                  \
                                                                                                   \
  OPTION(std::optional<int64_t>, staleness, {},                                                    \
         "For ssp: how many steps a trainer may be ahead of the oldest part that is not done.",    \
         .section = kExchange, .uses = kScripts | kVariable, .agreement = kSameWeights,            \
         .check = Between(0, kMaxCount), .if_unset = kDefaultStaleness);                           \
                                                                                                   \
  OPTION(std::string, format, {},                                                                  \
         "csv, libsvm, criteo or slots; csv is any log with columns, Parquet too. By default a "   \
         "saved model's own, or else, for a model with lists, what the first rows look like.",     \
         .section = kData, .uses = kInference,                                                     \
         .check = OneOf({"csv", "libsvm", "criteo", "slots"}));                                    \
                                                                                                   \
  OPTION(std::vector<std::string>, dense_slots, {},                                                \
         "The slots that hold numbers and not ids. By default those whose names begin with "       \
         "dense.",                                                                                 \
         .section = kData, .uses = kInference);                                                    \
                                                                                                   \
  OPTION(std::optional<int64_t>, embedding_size, {},                                               \
         "The width of a built-in model's embeddings. By default 16 for deepfm, and 32 for "       \
         "word2vec.",                                                                              \
         .section = kModel, .uses = kInference, .check = Between(1, kMaxRowWidth));                \
                                                                                                   \
  OPTION(float, ftrl_beta, 1,                                                                      \
         "Added to the root of the squared gradients, by which FTRL divides.",                     \
         .section = kOptimizer, .agreement = kSameWeights);                                        \
                                                                                                   \
  OPTION(float, ftrl_l1, 0,                                                                        \
         "FTRL's L1 penalty, which makes weights exactly 0.",                                      \
         .section = kOptimizer, .agreement = kSameWeights);                                        \
                                                                                                   \
  OPTION(float, ftrl_l2, 0,                                                                        \
         "FTRL's L2 penalty.",                                                                     \
         .section = kOptimizer, .agreement = kSameWeights);                                        \
                                                                                                   \
  OPTION(std::vector<std::string>, tables, {},                                                     \
         "Embeddings that become sparse tables on the pservers: names, modules or patterns, "      \
         "with commas.",                                                                           \
         .section = kTables, .uses = kInference);                                                  \
                                                                                                   \
  OPTION(std::vector<std::string>, table_optimizer, {},                                            \
         "The tables' optimizer, if not --optimizer; it may also be rowwise_adagrad. This flag "   \
         "and the next four take a value for all tables, or NAME=VALUE, or several with commas.",  \
         .section = kTables, .agreement = kSameModel);                                             \
                                                                                                   \
  OPTION(std::vector<std::string>, table_lr, {},                                                   \
         "The tables' learning rate, if not --lr.",                                                \
         .section = kTables, .agreement = kSameWeights);                                           \
                                                                                                   \
  OPTION(std::vector<std::string>, admit_after, {},                                                \
         "An id gets a row once it has occurred this often.",                                      \
         .section = kTables, .agreement = kSameWeights);                                           \
                                                                                                   \
  OPTION(std::vector<std::string>, expire_after, {},                                               \
         "A row goes once its id has not occurred for this many steps.",                           \
         .section = kTables, .agreement = kSameWeights);                                           \
                                                                                                   \
  OPTION(std::vector<std::string>, max_rows, {},                                                   \
         "The most rows of a table; those unseen for longest make room.",                          \
         .section = kTables, .agreement = kSameWeights);                                           \
                                                                                                   \
  OPTION(std::string, table_memory, {},                                                            \
         "The most that the tables may take on a pserver, such as 8GB. Beyond that the job "       \
         "stops, or uses --table_dir. By default three quarters of its memory, or half of that.",  \
         .section = kTables, .uses = kScripts | kVariable, .agreement = kPeersOnly,                \
         .check = ByteCount());                                                                    \
                                                                                                   \
  OPTION(std::string, trace, {},                                                                   \
         "A JSON file for a timeline of all processes, for Perfetto.",                             \
         .section = kOutput, .uses = kScripts | kVariable, .path = kOutputFile);                   \
                                                                                                   \
  OPTION(std::string, tensorboard, {},                                                             \
         "A folder for TensorBoard's event files, with the loss, the rate and the throughput.",    \
         .section = kOutput, .path = kOutputFolder);                                               \
                                                                                                   \
  OPTION(std::string, precision, "float32",                                                        \
         "float32 or bf16: the type of activations and of products' inputs. Weights, sums and "    \
         "optimizer state stay float32.",                                                          \
         .section = kDevice, .uses = kInference, .agreement = kSameWeights);                       \
                                                                                                   \
  OPTION(std::string, profile, {},                                                                 \
         "A JSON Lines file for the time of each of trainer 0's kernels. It slows a GPU down.",    \
         .section = kOutput, .path = kOutputFile);                                                 \
                                                                                                   \
  OPTION(std::string, separator, {},                                                               \
         "The character between a CSV file's fields, or \\t. By default what the first rows "      \
         "look like.",                                                                             \
         .section = kData, .uses = kInference);                                                    \
                                                                                                   \
  OPTION(std::string, decimal, {},                                                                 \
         "A point or a comma: what marks decimals in a CSV file, where that is doubtful.",         \
         .section = kData, .uses = kInference, .check = OneOf({".", ","}));                        \
                                                                                                   \
  OPTION(bool, ignore_layout, false,                                                               \
         "Read the data as for a new model, and not by the columns, labels and scaling that the "  \
         "model was trained with.",                                                                \
         .section = kData, .uses = kInference);                                                    \
                                                                                                   \
  OPTION(std::vector<std::string>, train, {},                                                      \
         "Tensors of an ONNX file to train although it does not say that they are trained: "       \
         "names, modules or patterns, with commas.",                                               \
         .section = kModel);                                                                       \
                                                                                                   \
  OPTION(std::string, checkpoint_dir, {},                                                          \
         "A folder for checkpoints, which all processes share. A job resumes from it.",            \
         .section = kRecovery, .uses = kScripts | kVariable, .agreement = kPeersOnly,              \
         .path = kOutputFolder,                                                                    \
         .compared_as = [](auto& job) { return job.checkpoint_dir.empty() ? "" : "set"; });        \
                                                                                                   \
  OPTION(std::optional<int64_t>, checkpoint_every, {},                                             \
         "The steps between checkpoints. There is also one at the end, and on SIGTERM.",           \
         .section = kRecovery, .uses = kScripts | kVariable, .agreement = kPeersOnly,              \
         .check = Between(1, kMaxCount), .if_unset = kDefaultCheckpointEvery);                     \
                                                                                                   \
  OPTION(std::string, continue_from, {},                                                           \
         "Another job's --checkpoint_dir, with whose weights, rows and optimizer state this job "  \
         "begins.",                                                                                \
         .section = kRecovery, .uses = kScripts | kVariable, .path = kInput);                      \
                                                                                                   \
  OPTION(std::optional<int>, replicas, {},                                                         \
         "Copies of each shard, in sync and geo. With 2, training goes on when a pserver dies.",   \
         .section = kRecovery, .uses = kScripts | kVariable, .agreement = kPeersOnly,              \
         .if_unset = 1);                                                                           \
                                                                                                   \
  OPTION(int64_t, keep_checkpoints, 3,                                                             \
         "How many of the newest checkpoints stay. With 1, none is left if that one is damaged.",  \
         .section = kRecovery, .uses = kScripts | kVariable, .check = Between(1, kMaxCount));    \
                                                                                                   \
  OPTION(std::optional<int>, slices, {},                                                           \
         "Cut each batch into this many fixed parts. The result then does not depend on the "      \
         "number of trainers, and they may join and leave.",                                       \
         .section = kSteps, .agreement = kSameWeights, .check = Between(1, kMaxSlices));           \
                                                                                                   \
  OPTION(std::vector<std::string>, id_columns, {},                                                 \
         "The columns of a log whose cells are ids or categories, where the guess is wrong.",      \
         .section = kData, .uses = kInference);                                                    \
                                                                                                   \
  OPTION(std::vector<std::string>, number_columns, {},                                             \
         "Likewise those whose cells are quantities.",                                             \
         .section = kData, .uses = kInference);                                                    \
                                                                                                   \
  OPTION(std::vector<std::string>, list_columns, {},                                               \
         "Likewise those whose cells list ids, as in a|b.",                                        \
         .section = kData, .uses = kInference);                                                    \
                                                                                                   \
  OPTION(std::string, weight_column, {},                                                           \
         "The column of a log that multiplies each row's loss. By default the trained model's "    \
         "own, or none.",                                                                          \
         .section = kData, .uses = kInference, .agreement = kSameData);                            \
                                                                                                   \
  OPTION(std::optional<int64_t>, early_stop, {},                                                   \
         "Stop after this many evaluations with no lower loss, and save the best model.",          \
         .section = kSteps, .agreement = kPeersOnly, .check = Between(1, kMaxCount));              \
                                                                                                   \
  OPTION(std::vector<std::string>, table_type, {},                                                 \
         "float32 or bf16: how the pservers store the rows' values. It takes NAME=VALUE as "       \
         "--table_optimizer does.",                                                                \
         .section = kTables, .agreement = kSameWeights);                                           \
                                                                                                   \
  OPTION(std::string, table_dir, {},                                                               \
         "A folder on each pserver's own disk, for the rows beyond --table_memory. Pservers that " \
         "are started by hand need the flag themselves.",                                          \
         .section = kTables, .uses = kScripts | kVariable);                                        \
                                                                                                   \
  OPTION(std::optional<absl::Duration>, checkpoint_interval, {},                                   \
         "The time between checkpoints, such as 500ms or 10m. They then go by steps only if "      \
         "--checkpoint_every is given too.",                                                       \
         .section = kRecovery, .uses = kScripts | kVariable, .agreement = kPeersOnly,              \
         .check = PositiveDuration());                                                             \
                                                                                                   \
  OPTION(std::optional<int64_t>, local_steps, {},                                                  \
         "For geo: the steps between two exchanges of the same weights.",                          \
         .section = kExchange, .uses = kScripts | kVariable, .agreement = kSameWeights,            \
         .check = Between(1, kMaxLocalSteps));                                                     \
                                                                                                   \
  OPTION(std::optional<float>, outer_lr, {},                                                       \
         "For geo: the rate at which the pservers apply the mean difference. By default 1.",       \
         .section = kExchange, .uses = kScripts | kVariable, .agreement = kSameWeights);           \
                                                                                                   \
  OPTION(std::optional<float>, outer_momentum, {},                                                 \
         "For geo: Nesterov's momentum on the pservers. By default 0.",                            \
         .section = kExchange, .uses = kScripts | kVariable, .agreement = kSameWeights);           \
                                                                                                   \
  OPTION(std::optional<int64_t>, fragments, {},                                                    \
         "For geo: the parts of the model, which are exchanged in turn. By default 8, or "         \
         "--local_steps if that is less.",                                                         \
         .section = kExchange, .uses = kScripts | kVariable, .agreement = kSameWeights,            \
         .check = Between(1, kBuckets));                                                           \
                                                                                                   \
  OPTION(std::optional<int64_t>, merge_delay, {},                                                  \
         "For geo: the steps that a trainer makes while an exchange travels. By default all "      \
         "until the next fragment's turn, and 0 with one local step.",                             \
         .section = kExchange, .uses = kScripts | kVariable, .agreement = kSameWeights,            \
         .check = Between(0, kMaxLocalSteps));
// clang-format on

// Has one field for each option above, under the option's name.
struct JobOptions {
#define GW_FIELD(type, name, value, ...) type name = value
  GW_JOB_OPTIONS(GW_FIELD)
#undef GW_FIELD
};

}  // namespace gradwire
