#include "trainer/models/built_in.h"

#include "trainer/models/builder.h"
#include "trainer/models/click_models.h"

namespace gradwire {
namespace {

using Value = ProgramBuilder::Value;

Value Image(ProgramBuilder& model, const Shape& shape) {
  v1::Input input;
  input.set_name("image");
  input.mutable_shape()->Add(shape.begin(), shape.end());
  input.set_pixels(true);
  return model.Input(input);
}

absl::StatusOr<v1::Program> TwoLayers(const std::string& name, const Shape& image, int64_t hidden,
                                      const ModelSizes& sizes) {
  ProgramBuilder model(name);
  const Value x = model.Relu(model.Linear("fc1", model.Flatten(Image(model, image)), hidden));
  return model.Build(model.Linear("fc2", x, sizes.classes.value_or(10)));
}

absl::StatusOr<v1::Program> Mlp(const ModelSizes& sizes) {
  return TwoLayers("mlp", {1, 28, 28}, 128, sizes);
}

absl::StatusOr<v1::Program> WideMlp(const ModelSizes& sizes) {
  return TwoLayers("wide_mlp", {3, 224, 224}, 500, sizes);
}

absl::StatusOr<v1::Program> Lenet(const ModelSizes& sizes) {
  ProgramBuilder model("lenet");
  Value x = Image(model, {1, 28, 28});
  x = model.MaxPool(model.Relu(model.Conv("conv1", x, {.channels = 20, .kernel = 5})),
                    {.kernel = 2});
  x = model.MaxPool(model.Relu(model.Conv("conv2", x, {.channels = 50, .kernel = 5})),
                    {.kernel = 2});
  return model.Build(model.Linear("fc", model.Flatten(x), sizes.classes.value_or(10)));
}

Value SeBlock(ProgramBuilder& model, const std::string& name, const Value& x, int64_t width,
              int64_t stride) {
  constexpr int64_t kGroups = 32, kReduction = 16;
  const int64_t channels = 2 * width;
  Value y = model.Conv(name + ".conv1", x, {.channels = width, .kernel = 1, .bias = false});
  y = model.Relu(model.BatchNorm(name + ".bn1", y));
  y = model.Conv(name + ".conv2", y, {width, 3, stride, 1, false, kGroups});
  y = model.Relu(model.BatchNorm(name + ".bn2", y));
  y = model.Conv(name + ".conv3", y, {.channels = channels, .kernel = 1, .bias = false});
  // So each block starts as the identity. Otherwise the first steps amplify rounding a
  // thousandfold.
  y = model.BatchNorm(name + ".bn3", y, 0);

  Value gate = model.Linear(name + ".se.fc1", model.GlobalAveragePool(y), channels / kReduction);
  gate = model.Sigmoid(model.Linear(name + ".se.fc2", model.Relu(gate), channels));
  y = model.Mul(y, model.Reshape(gate, {channels, 1, 1}));

  Value shortcut = x;
  if (x.shape != y.shape) {
    shortcut = model.Conv(name + ".downsample.0", x, {channels, 1, stride, 0, false});
    shortcut = model.BatchNorm(name + ".downsample.1", shortcut);
  }
  return model.Relu(model.Add(y, shortcut));
}

absl::StatusOr<v1::Program> SeResNext50(const ModelSizes& sizes) {
  GW_ASSIGN_OR_RETURN(const Shape image, sizes.image());
  ProgramBuilder model("se_resnext50");
  Value x = Image(model, image.empty() ? Shape{3, 224, 224} : image);
  x = model.Relu(model.BatchNorm("bn1", model.Conv("conv1", x, {64, 7, 2, 3, false})));
  x = model.MaxPool(x, {.kernel = 3, .stride = 2, .padding = 1});
  int stage = 0;
  for (const int blocks : {3, 4, 6, 3}) {
    for (int block = 0; block < blocks; ++block) {
      x = SeBlock(model, absl::StrCat("layer", stage + 1, ".", block), x, 128 << stage,
                  block == 0 && stage > 0 ? 2 : 1);
    }
    ++stage;
  }
  x = model.Dropout(model.GlobalAveragePool(x), 0.2f);
  return model.Build(model.Linear("fc", x, sizes.classes.value_or(1000)));
}

absl::StatusOr<v1::Program> Word2Vec(const ModelSizes& sizes) {
  GW_ASSIGN_OR_RETURN(const std::vector<std::string> vocabulary, sizes.vocabulary());
  const int64_t words = vocabulary.empty() ? sizes.vocabulary_size : vocabulary.size();
  v1::Input input;
  input.set_name("words");
  input.add_shape(4);
  input.set_ids(true);
  input.mutable_vocabulary()->Assign(vocabulary.begin(), vocabulary.end());
  ProgramBuilder model("word2vec");
  const Value x = model.Flatten(
      model.Embedding("embedding", model.Input(input), words, sizes.embedding_size.value_or(32)));
  return model.Build(model.Linear("fc2", model.Sigmoid(model.Linear("fc1", x, 256)), words));
}

constexpr BuiltInModel kModels[] = {{"mlp", Mlp},           {"lenet", Lenet},
                                    {"wide_mlp", WideMlp},  {"se_resnext50", SeResNext50},
                                    {"word2vec", Word2Vec}, {"logistic", Logistic},
                                    {"deepfm", DeepFm}};

}  // namespace

absl::Span<const BuiltInModel> BuiltInModels() { return kModels; }

}  // namespace gradwire
