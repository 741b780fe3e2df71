// Data in text files, which are read one after another.

#pragma once

#include "trainer/data/array_source.h"
#include "trainer/data/data_options.h"

namespace gradwire {

// CSV and its kin.
absl::StatusOr<Source> OpenCsv(const std::vector<std::string>& paths, const SampleSpec& spec,
                               const DataOptions& options, Reading& reading);

// Running text, for a model whose one input has a vocabulary. Each word is the label of the words
// before it.
absl::StatusOr<Source> OpenWords(const std::vector<std::string>& paths, const SampleSpec& spec,
                                 const DataOptions& options);

// "<unk>", then the commonest words, in order of frequency and then of bytes; `size` at most.
absl::StatusOr<std::vector<std::string>> CountVocabulary(const std::vector<std::string>& paths,
                                                         int64_t size);

}  // namespace gradwire
