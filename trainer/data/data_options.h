// What decides how data is read: the user's flags, and what the model remembers.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "proto/data_layout.pb.h"

namespace gradwire {

using Names = std::vector<std::string>;

// The flags of the same names.
struct DataOptions {
  Names label_column;
  Names ignore_columns;
  std::optional<bool> header;
  std::optional<int64_t> shuffle_window;
  // Empty if it is to be worked out.
  std::string format;
  Names dense_slots;
  // These two are one character, or empty if they are to be worked out.
  std::string separator;
  std::string decimal;
  // Set only for training, since nothing else depends on the order of the rows.
  bool shuffle = false;
  Names id_columns;
  Names number_columns;
  Names list_columns;
  std::string weight_column;
  // It is the training data, whose columns the model remembers.
  bool trains = false;
};

// One reading of data for a model.
struct Reading {
  enum History {
    kUntrained,
    // The model has been trained, but its file or checkpoint does not say on what.
    kUnrecorded,
    kRecorded
  };

  History history = kUntrained;
  // It starts as the model's record, and ends as the record of a model trained on this data.
  v1::DataLayout layout;
  // What a user should know about how the data is read.
  std::vector<std::string> notes;
  // A log may lack columns that the model has, as the next day's may. They count as empty.
  bool fields_may_be_absent = false;
};

}  // namespace gradwire
