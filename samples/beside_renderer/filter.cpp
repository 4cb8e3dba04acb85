#include "filter.hpp"

#include <algorithm>
#include <cmath>

namespace {

constexpr int kColours = 3;
constexpr int kFeatures = 8;

struct Layer {
  int inputs;
  int outputs;
  int side;
  std::vector<float> weights = std::vector<float>(static_cast<size_t>(outputs * inputs * side * side));

  size_t index(int output, int input, int y, int x) const { return ((output * inputs + input) * side + y) * side + x; }
};

// The colours pass through. The other features are slopes of brightness, which are thickened and then subtracted.
std::vector<Layer> make_layers() {
  Layer slopes{kColours, kFeatures, 3};
  Layer thicken{kFeatures, kFeatures, 3};
  Layer ink{kFeatures, kColours, 1};
  for (int colour = 0; colour < kColours; ++colour) {
    for (Layer* layer : {&slopes, &thicken, &ink})
      layer->weights[layer->index(colour, colour, layer->side / 2, layer->side / 2)] = 1;
    ink.weights[ink.index(colour, kColours, 0, 0)] = -1;
  }
  for (int y = 0; y < 3; ++y) {
    for (int x = 0; x < 3; ++x) {
      const std::array directions{x - 1, 1 - x, y - 1, 1 - y};
      for (int direction = 0; direction < 4; ++direction) {
        for (int colour = 0; colour < kColours; ++colour)
          slopes.weights[slopes.index(kColours + direction, colour, y, x)] =
              static_cast<float>(directions[direction]) / 4;
        thicken.weights[thicken.index(kColours, kColours + direction, y, x)] = 0.25F;
      }
    }
  }
  return {slopes, thicken, ink};
}

std::unique_ptr<kiln::ICudaEngine> build_filter(Size size, kiln::ILogger& logger) {
  const auto builder = kiln::createInferBuilder(logger);
  const auto network = must(builder->createNetworkV2(), "create a network");
  kiln::ITensor* x =
      network->addInput("scene", kiln::DataType::kFLOAT, kiln::Dims4(1, kColours, size.height, size.width));
  const std::vector<Layer> layers = make_layers();
  for (const Layer& layer : layers) {
    const kiln::Weights values{kiln::DataType::kFLOAT, layer.weights.data(), std::ssize(layer.weights)};
    const kiln::Dims4 shape(layer.outputs, layer.inputs, layer.side, layer.side);
    kiln::ITensor* weights = must(network->addConstant(shape, values), "add weights")->getOutput(0);
    x = must(network->addOperator("Conv", {x, weights}, {{"auto_pad", "SAME_UPPER"}}), "add a layer")->getOutput(0);
    x = must(network->addActivation(*x, kiln::ActivationType::kRELU), "add a layer")->getOutput(0);
  }
  x->setName("filtered");
  network->markOutput(*x);
  const auto config = must(builder->createBuilderConfig(), "create a config");
  const auto plan = must(builder->buildSerializedNetwork(*network, *config), "build the image model");
  return must(kiln::createInferRuntime(logger)->deserializeCudaEngine(plan->data(), plan->size()),
              "load the image model");
}

std::vector<float> convolve(const std::vector<float>& planes, const Layer& layer, Size size) {
  std::vector<float> result(layer.outputs * size.pixels());
  const int taps = layer.side * layer.side;
  for (int number = 0; number < std::ssize(layer.weights); ++number) {
    if (layer.weights[number] == 0) continue;
    const float* from = &planes[number / taps % layer.inputs * size.pixels()];
    float* to = &result[number / taps / layer.inputs * size.pixels()];
    const int down = number % taps / layer.side - layer.side / 2;
    const int right = number % layer.side - layer.side / 2;
    for (int y = std::max(-down, 0); y < size.height - std::max(down, 0); ++y) {
      for (int x = std::max(-right, 0); x < size.width - std::max(right, 0); ++x)
        to[y * size.width + x] += layer.weights[number] * from[(y + down) * size.width + x + right];
    }
  }
  for (float& value : result) value = std::max(value, 0.0F);
  return result;
}

}  // namespace

Filter::Filter(Renderer& renderer, kiln::IGraphicsContext& graphics, Size size, kiln::ILogger& logger)
    : graphics_(graphics),
      size_(size),
      tensor_bytes_(static_cast<int64_t>(kColours * size.pixels() * sizeof(float))),
      stream_(must(graphics.createStream(), "create a stream")),
      context_(must(build_filter(size, logger)->createExecutionContext(), "create a context")),
      drawn_(renderer.share_semaphore(graphics, Texture::Scene)),
      filtered_(renderer.share_semaphore(graphics, Texture::Filtered)) {
  input_ = must(context_->allocate(tensor_bytes_), "allocate");
  output_ = must(context_->allocate(tensor_bytes_), "allocate");
  must(context_->setTensorAddress("scene", input_, tensor_bytes_), "bind the input");
  must(context_->setTensorAddress("filtered", output_, tensor_bytes_), "bind the output");
  for (uint64_t slot = 0; slot < kSlots; ++slot) {
    const auto import = [&](Texture texture) {
      const kiln::ImageDescription image{.width = size.width,
                                         .height = size.height,
                                         .isRenderTarget = texture == Texture::Scene,
                                         .type = kiln::DataType::kFLOAT};
      return must(must(renderer.share(graphics, texture, slot), "import memory")->importImage(image),
                  "import a texture");
    };
    scenes_[slot] = import(Texture::Scene);
    results_[slot] = import(Texture::Filtered);
  }
}

void Filter::protect() {
  stream_ = must(graphics_.createStream(kiln::StreamPriority::kHIGH), "create a stream");
  must(context_->prepare(stream_), "prepare the image model");
}

void Filter::queue(uint64_t frame) {
  const uint64_t slot = frame % kSlots;
  if (drawn_) must(drawn_->waitAsync(frame, stream_), "wait for the scene");
  must(scenes_[slot]->toTensor(input_, tensor_bytes_, size_.width, size_.height, stream_), "read the scene");
  must(context_->enqueueV3(stream_), "run the image model");
  must(results_[slot]->fromTensor(output_, tensor_bytes_, size_.width, size_.height, stream_), "write the result");
  must(filtered_ ? filtered_->signalAsync(frame, stream_) : context_->synchronize(stream_), "finish the frame");
}

int Filter::largest_error(const Pixels& scene, const Pixels& filtered) const {
  const size_t count = size_.pixels();
  std::vector<float> planes(kColours * count);
  for (size_t i = 0; i < planes.size(); ++i) planes[i] = static_cast<float>(scene[i % count * 4 + i / count]) / 255;
  for (const Layer& layer : make_layers()) planes = convolve(planes, layer, size_);
  planes.resize(4 * count, 1);
  int largest = 0;
  for (size_t i = 0; i < planes.size(); ++i) {
    const auto expected = static_cast<int>(std::lround(255 * std::min(planes[i], 1.0F)));
    largest = std::max(largest, std::abs(expected - filtered[i % count * 4 + i / count]));
  }
  return largest;
}
