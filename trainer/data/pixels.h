// Brings images to the scale that their model was trained on.

#pragma once

#include "trainer/data/array_source.h"
#include "trainer/data/data_options.h"
#include "trainer/data/folders.h"

namespace gradwire {

// Whether the model was trained on images from 0 to 255 as they are. The bytes of an IDX or a CIFAR
// file must then not be divided.
bool TakesUndividedBytes(const v1::DataLayout& layout);

struct ImageData {
  std::string name;
  Source source;
  Split split = Split::kTrain;
  // Its reader has divided it by 255 already.
  bool divided = false;
};

// Divides by 255 each input that holds bytes where the model takes 0 to 1. A model that has no
// record takes that for its inputs of `pixels`, if their first rows are whole numbers.
absl::StatusOr<Source> ScalePixels(const ImageData& data, const SampleSpec& spec, Reading& reading);

}  // namespace gradwire
