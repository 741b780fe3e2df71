#include "trainer/client/error_feedback.h"

#include <algorithm>

#include "common/base/fingerprint.h"
#include "common/job/commit.h"

namespace gradwire {

ErrorFeedback::ErrorFeedback(const v1::Plan& plan) : plan_(plan) {
  for (const v1::Block& block : plan.trainer().blocks()) {
    const std::vector<float> zeros(CodecOf(block).carries_errors() ? block.size() : 0);
    blocks_.push_back({zeros, zeros});
  }
}

Payload::Chunk ErrorFeedback::Encode(const v1::Block& block, const float* gradient) {
  Block& own = blocks_[block.id()];
  scratch_.resize(block.size());
  std::transform(own.error.begin(), own.error.end(), gradient, scratch_.begin(), std::plus());
  own.gradient = gradient;
  return own.encoded = CodecOf(block).Encode(scratch_.data());
}

void ErrorFeedback::Receive(const v1::Block& block, bool is_change, PayloadReader& reader,
                            float* weights) {
  std::vector<float>& own = blocks_[block.id()].weights;
  if (is_change) {
    scratch_.resize(block.size());
    CodecOf(block).Decode(reader, scratch_.data());
    std::ranges::transform(scratch_, own, own.begin(), std::plus());
  } else {
    reader.CopyTo(own.data(), own.size() * sizeof(float));
  }
  std::ranges::copy(own, weights);
}

void ErrorFeedback::EndStep(const wire::Commit& commit) {
  std::vector<bool> is_absent(plan_.trainer().tensors_size(), !Works(commit));
  for (const uint32_t tensor : commit.absent()) is_absent[tensor] = true;
  for (const v1::Block& block : plan_.trainer().blocks()) {
    Block& own = blocks_[block.id()];
    if (own.error.empty() || is_absent[block.tensor()] || !Covers(commit, block.id())) continue;
    scratch_.resize(block.size());
    CodecOf(block).Decode(std::exchange(own.encoded, {}), scratch_.data());
    for (size_t i = 0; i < own.error.size(); ++i)
      own.error[i] = (own.error[i] + own.gradient[i]) - scratch_[i];
  }
}

std::vector<Page> ErrorFeedback::Pages() const {
  std::vector<Page> pages;
  for (const v1::Block& block : plan_.trainer().blocks()) {
    const absl::Span<const float> error = blocks_[block.id()].error;
    if (!error.empty())
      pages.emplace_back(Page{PageOf(block, kErrorPlane)}).payload.Append({AsBytes(error)});
  }
  return pages;
}

absl::Status ErrorFeedback::Restore(const Page& page) {
  const v1::TensorPage& header = page.header.tensor();
  const Blocks& all = plan_.trainer().blocks();
  GW_ASSIGN_OR_RETURN(const size_t id, LocatePage(all, header, &page.payload));
  if (std::vector<float>& error = blocks_[id].error; !error.empty())
    PayloadReader(page.payload)
        .CopyTo(&error[header.offset() - all[id].offset()], page.payload.size());
  return absl::OkStatus();
}

}  // namespace gradwire
