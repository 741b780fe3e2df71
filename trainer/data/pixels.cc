#include "trainer/data/pixels.h"

#include <algorithm>
#include <cmath>

namespace gradwire {
namespace {

using Image = v1::ImageLayout;

// Any smaller input of bytes is more likely a table's row than an image.
constexpr int64_t kMinPixels = 64;

class ScaledPixels : public DataSource {
 public:
  ScaledPixels(Source source, std::vector<size_t> inputs)
      : source_(std::move(source)), inputs_(std::move(inputs)) {}

  int64_t size() const override { return source_->size(); }
  int64_t window() const override { return source_->window(); }
  std::optional<uint64_t> fingerprint() const override { return source_->fingerprint(); }

  absl::Status Read(int64_t row, Sample& sample) const override {
    GW_RETURN_IF_ERROR(source_->Read(row, sample));
    for (const size_t input : inputs_) {
      for (float& value : sample.inputs[input]) value /= 255;
    }
    return absl::OkStatus();
  }

 private:
  const Source source_;
  const std::vector<size_t> inputs_;
};

// Resizing an image may overshoot its range a little, and leaves fractions.
struct Range {
  bool IsBinary() const { return whole && low >= 0 && high <= 1; }
  bool IsUnit() const { return low >= -0.5 && high <= 1.5; }
  bool IsWholeBytes() const { return whole && low >= 0 && high > 1 && high <= 255; }
  bool IsBytes() const { return IsWholeBytes() || (low >= -64 && high >= 16 && high <= 320); }

  float low = 0;
  float high = 0;
  bool whole = true;
};

// Looks at up to `rows` rows of the first window, which are its first or are spread over it.
Range RangeOf(const DataSource& source, const SampleSpec& spec, size_t input, int64_t rows,
              bool spread) {
  rows = std::min(rows, source.window());
  RowReader reader(spec);
  Range range;
  for (int64_t i = 0; i < rows; ++i) {
    // A bad row is named when training comes to it.
    if (!reader.Read(source, spread ? i * source.window() / rows : i).ok()) continue;
    for (const float value : reader.floats(input)) {
      range = {std::min(range.low, value), std::max(range.high, value),
               range.whole && value == std::floor(value)};
    }
  }
  return range;
}

// Nothing if the input is no image.
absl::StatusOr<std::optional<Image::Scaling>> ChooseScaling(const ImageData& data,
                                                            const SampleSpec& spec, size_t input,
                                                            const Image* known) {
  constexpr int64_t kFirstRows = 32, kValues = 1 << 22;
  const SampleSpec::Input& own = spec.inputs[input];
  if (own.ids) return std::nullopt;
  if (data.divided) return Image::UNIT;
  if (!known && !own.pixels && own.size() < kMinPixels) return std::nullopt;
  if (known && known->scaling() == Image::OTHER) return Image::OTHER;
  const Range range = RangeOf(*data.source, spec, input,
                              std::clamp<int64_t>(kValues / own.size(), kFirstRows, 4096), true);
  if (!known) {
    if (own.pixels && RangeOf(*data.source, spec, input, kFirstRows, false).IsWholeBytes())
      return Image::DIVIDED_BYTES;
    if (range.IsBytes()) return Image::UNDIVIDED_BYTES;
    if (!own.pixels) return std::nullopt;
    return range.low >= 0 && range.high <= 1 ? Image::UNIT : Image::OTHER;
  }
  if (range.IsBinary()) return known->scaling();
  if (known->scaling() == Image::UNDIVIDED_BYTES) {
    if (!own.pixels || !range.IsUnit()) return Image::UNDIVIDED_BYTES;
    return Invalid(data.name,
                   ": its pixels run from 0 to 1, but the model was trained on 0 to 255");
  }
  if (range.IsUnit()) return Image::UNIT;
  if (range.IsBytes()) return Image::DIVIDED_BYTES;
  if (known->scaling() == Image::UNIT || data.split == Split::kTrain) return Image::OTHER;
  return Invalid(data.name, ": its values run from ", range.low, " to ", range.high,
                 ", but the model was trained on pixels from 0 to 255; give it those, or 0 to 1");
}

}  // namespace

bool TakesUndividedBytes(const v1::DataLayout& layout) {
  return layout.images_size() == 1 && layout.images(0).scaling() == Image::UNDIVIDED_BYTES;
}

absl::StatusOr<Source> ScalePixels(const ImageData& data, const SampleSpec& spec,
                                   Reading& reading) {
  auto& images = *reading.layout.mutable_images();
  std::vector<size_t> divided;
  for (size_t input = 0; input < spec.inputs.size(); ++input) {
    const auto found = std::find_if(images.begin(), images.end(), [&](const Image& image) {
      return image.input() == spec.inputs[input].name;
    });
    Image* known = found == images.end() ? nullptr : &*found;
    GW_ASSIGN_OR_RETURN(const auto scaling, ChooseScaling(data, spec, input, known));
    if (!scaling) continue;
    Image& image = known ? *known : *images.Add();
    image.set_input(spec.inputs[input].name);
    image.set_scaling(*scaling);
    if (scaling == Image::DIVIDED_BYTES) divided.push_back(input);
  }
  if (divided.empty()) return data.source;
  const std::string note = data.name + " holds pixels up to 255, which are divided by 255";
  if (std::ranges::count(reading.notes, note) == 0) reading.notes.push_back(note);
  return std::make_shared<ScaledPixels>(data.source, std::move(divided));
}

}  // namespace gradwire
