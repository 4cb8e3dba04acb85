#pragma once

#include "generation/round.hpp"
#include "generation/sampling.hpp"
#include "runtime/device/allocator.hpp"

// Chooses tokens on the GPU, as the largest of the scores plus Gumbel noise. The noise depends only on the seed, the
// position and the token. So a guess needs no rule of acceptance: it stands if it is what the model then draws. And a
// draft that draws with the same noise is right about as often as the two distributions allow.
namespace kiln {

// What the GPU writes for a draw.
struct Choice {
  static constexpr Token kNoFiniteScore = -1;

  Token token;
  float log_probability;  // after the mask, the penalties and the temperature, and before the filters
  Token guess;            // what the history had in its place
  uint32_t padding;
};

// One token to choose, as the kernels read it.
struct alignas(16) Draw {
  // `allowed` has a bit for each token, or is 0.
  static Draw of(const Sampling& sampling, uint64_t seed, int position, CUdeviceptr history, CUdeviceptr allowed);

  uint64_t logits = 0;
  uint64_t choice = 0;  // 0 for a guess, which the host does not learn
  uint64_t history = 0;
  uint64_t allowed = 0;
  uint64_t noise_key = 0;
  int32_t position = 0;
  int32_t first_penalized = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float scale = 1;
  int32_t is_random = 0;
  int32_t top_k = 0;
  float top_p = 1;
  float log_min_p = 0;
};

class Sampler {
 public:
  Sampler(KernelLoader& kernels, Allocator& allocator, CUstream stream, DType logits_type, int64_t vocabulary,
          int most_draws);

  // Where its launches expect the draws. Each puts its token in the history.
  CUdeviceptr draws() const { return draws_.address(); }
  void add_launches(Round& round, int64_t draw_count) const;

 private:
  int64_t tiles_;
  KernelPtr score_;
  KernelPtr choose_;
  Block draws_;
  Block scores_;
  Block summaries_;
};

}  // namespace kiln
