#include "speaker.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace {

// A slice ends this long before its gap, and none starts in a shorter one: a slice is at least one kernel.
constexpr Milliseconds kMargin{0.3};
constexpr Milliseconds kShortestGap{1.2};

std::unique_ptr<kiln::ICudaEngine> build_engine(const std::string& model, kiln::ILogger& logger) {
  const auto builder = kiln::createInferBuilder(logger);
  const auto network = must(builder->createNetworkV2(), "create a network");
  must(kiln::createParser(*network, logger)->parseFromFile(model.c_str()), "read the language model");
  const auto config = must(builder->createBuilderConfig(), "create a config");
  const auto plan = must(builder->buildSerializedNetwork(*network, *config), "build the language model");
  return must(kiln::createInferRuntime(logger)->deserializeCudaEngine(plan->data(), plan->size()),
              "load the language model");
}

float from_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const float size =
      std::ldexp(static_cast<float>((bits & 1023) + (exponent > 0 ? 1024 : 0)), std::max(exponent, 1) - 25);
  return exponent == 31 ? NAN : (bits & 0x8000) != 0 ? -size : size;
}

// Orders halves as their values.
int rank_of_half(uint16_t bits) { return (bits & 0x8000) != 0 ? 0x8000 - bits : bits; }

}  // namespace

void Gaps::open_until(Clock::time_point end) {
  const std::lock_guard lock(mutex_);
  end_ = end;
  opened_.notify_all();
}

Milliseconds Gaps::wait(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  // Not a wait on the stop token, which now and then never ends with MinGW's GCC 12.
  for (; !stop.stop_requested(); opened_.wait_for(lock, std::chrono::milliseconds(20))) {
    if (const Milliseconds left = end_ - Clock::now(); left >= kShortestGap) return left - kMargin;
  }
  return {};
}

Speaker::Speaker(const std::string& model, int prompt_tokens, int answer_tokens, kiln::IGraphicsContext& graphics,
                 kiln::ILogger& logger)
    : prompt_tokens_(prompt_tokens),
      answer_tokens_(answer_tokens),
      stream_(must(graphics.createStream(), "create a stream")) {
  const auto engine = build_engine(model, logger);
  reader_ = must(engine->createExecutionContext(), "create a context");
  writer_ = must(engine->createExecutionContext(), "create a context");
  const auto bind = [&](const std::string& name, void* address, int64_t bytes) {
    for (auto* context : {reader_.get(), writer_.get()})
      must(context->setTensorAddress(name.c_str(), address, bytes), "bind a tensor");
    return address;
  };
  const auto add = [&](const std::string& name, int64_t bytes) {
    return bind(name, must(reader_->allocate(bytes), "allocate"), bytes);
  };

  const int64_t longest = prompt_tokens + answer_tokens;
  const std::vector<int64_t> ones(longest, 1);
  const int64_t list_bytes = 8 * longest;
  must(engine->getTensorDataType("logits") == kiln::DataType::kHALF, "find logits in fp16");
  vocabulary_ = engine->getTensorShape("logits").d[2];
  scores_ = static_cast<uint16_t*>(add("logits", 2 * vocabulary_ * prompt_tokens));
  ids_ = static_cast<int64_t*>(add("input_ids", list_bytes));
  must(reader_->copyAsync(add("attention_mask", list_bytes), ones.data(), list_bytes, stream_), "fill the mask");
  for (int32_t number = 0; number < engine->getNbIOTensors(); ++number) {
    const std::string name = engine->getIOTensorName(number);
    if (name == "position_ids") positions_ = static_cast<int64_t*>(add(name, list_bytes));
    if (!name.starts_with("past_key_values.")) continue;
    const kiln::Dims declared = engine->getTensorShape(name.c_str());
    must(declared.d[1] > 0 && declared.d[3] > 0, "find the cache's heads and their size");
    const int64_t bytes = 2 * declared.d[1] * longest * declared.d[3];
    bind("present" + name.substr(name.find('.')), add(name, bytes), bytes);
    for (auto* context : {reader_.get(), writer_.get()})
      must(context->setInputShape(name.c_str(), kiln::Dims4(1, declared.d[1], longest, declared.d[3])),
           "shape the cache");
  }
}

void Speaker::set_shapes(kiln::IExecutionContext& context, int64_t fresh, int64_t total) const {
  must(context.setInputShape("input_ids", kiln::Dims2(1, fresh)), "shape the tokens");
  must(context.setInputShape("attention_mask", kiln::Dims2(1, total)), "shape the mask");
  if (positions_) must(context.setInputShape("position_ids", kiln::Dims2(1, fresh)), "shape the positions");
}

// Preparing the shortest and the longest answer covers all between them.
void Speaker::protect() {
  set_shapes(*reader_, prompt_tokens_, prompt_tokens_);
  must(reader_->prepare(stream_), "prepare the prompt");
  for (const int answered : {1, answer_tokens_}) {
    set_shapes(*writer_, 1, prompt_tokens_ + answered);
    must(writer_->prepare(stream_), "prepare the answer");
  }
}

// Gives false if the run was cancelled.
bool Speaker::run(kiln::IExecutionContext& context, const std::stop_token& stop, Gaps* gaps, bool may_cancel) const {
  if (!gaps) return must(context.enqueueV3(stream_), "run the language model");
  for (kiln::StepResult result = kiln::StepResult::kMORE; result == kiln::StepResult::kMORE;) {
    const Milliseconds budget = gaps->wait(stop);
    if (stop.stop_requested() && may_cancel) return !must(context.cancel(), "cancel");
    result = context.step(budget.count(), stream_);
    must(result != kiln::StepResult::kFAILED && context.synchronize(stream_), "run the language model");
  }
  return true;
}

Speaker::Speech Speaker::speak(const std::stop_token& stop, Gaps* gaps) {
  Speech speech;
  std::vector<int64_t> ids;
  std::vector<int64_t> positions;
  std::vector<uint16_t> scores(vocabulary_);
  for (int answered = 0; !stop.stop_requested() || speech.prompts == 0;
       answered = (answered + 1) % (answer_tokens_ + 1)) {
    if (answered == 0) {
      ids.resize(prompt_tokens_);
      for (int64_t i = 0; i < prompt_tokens_; ++i) ids[i] = (i * i + 7919 * i) % vocabulary_;
    }
    const int64_t fresh = std::ssize(ids);
    positions.resize(fresh);
    std::iota(positions.begin(), positions.end(), prompt_tokens_ + answered - fresh);

    kiln::IExecutionContext& context = answered == 0 ? *reader_ : *writer_;
    set_shapes(context, fresh, prompt_tokens_ + answered);
    must(context.copyAsync(ids_, ids.data(), 8 * fresh, stream_), "upload the tokens");
    if (positions_) must(context.copyAsync(positions_, positions.data(), 8 * fresh, stream_), "upload the positions");
    if (!run(context, stop, gaps, speech.prompts > 0)) break;
    // Waiting first keeps the copy, which blocks, from holding up the driver's other users.
    must(context.synchronize(stream_), "finish a run");
    must(context.copyAsync(scores.data(), scores_ + (fresh - 1) * vocabulary_, 2 * vocabulary_, stream_),
         "read the scores");
    must(context.synchronize(stream_), "read the scores");

    ids = {std::ranges::max_element(scores, {}, rank_of_half) - scores.begin()};
    if (speech.prompts == 0) std::ranges::transform(scores, std::back_inserter(speech.first_scores), from_half);
    ++(answered == 0 ? speech.prompts : speech.tokens);
  }
  return speech;
}
