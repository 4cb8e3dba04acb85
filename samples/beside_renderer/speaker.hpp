#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <stop_token>

#include "renderer.hpp"

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

// The time between one frame's end and the next one's start, in which the renderer leaves the GPU alone.
class Gaps {
 public:
  void open_until(Clock::time_point end);
  // Waits for a gap that is worth using, and gives what is left of it; nothing once asked to stop.
  Milliseconds wait(const std::stop_token& stop);

 private:
  std::mutex mutex_;
  std::condition_variable opened_;
  Clock::time_point end_;
};

// A language model, as ONNX Runtime GenAI lays one out in fp16, that reads a prompt and answers it, over and over.
class Speaker {
 public:
  struct Speech {
    int prompts = 0;
    int tokens = 0;
    std::vector<float> first_scores;  // of the token that follows the prompt
  };

  Speaker(const std::string& model, int prompt_tokens, int answer_tokens, kiln::IGraphicsContext& graphics,
          kiln::ILogger& logger);

  void protect();
  // Goes on until asked to stop, and at least to the end of one prompt. With `gaps`, it works only in those until then.
  Speech speak(const std::stop_token& stop, Gaps* gaps);

 private:
  void set_shapes(kiln::IExecutionContext& context, int64_t fresh, int64_t total) const;
  bool run(kiln::IExecutionContext& context, const std::stop_token& stop, Gaps* gaps, bool may_cancel) const;

  int prompt_tokens_;
  int answer_tokens_;
  int64_t vocabulary_ = 0;
  kiln::CudaStream stream_;
  std::unique_ptr<kiln::IExecutionContext> reader_, writer_;  // these share the weights and the cache
  int64_t* ids_ = nullptr;
  int64_t* positions_ = nullptr;
  uint16_t* scores_ = nullptr;
};
