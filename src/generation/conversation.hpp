#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "generation/sampling.hpp"
#include "generation/speculation.hpp"

namespace kiln {

struct ReplyRequest {
  Sampling sampling;
  int max_tokens = -1;  // -1 for as many as fit
  uint64_t seed = 0;
  std::vector<Token> end_tokens;
  std::vector<uint32_t> allowed;  // a bit for each token; empty for all
};

// Numbered as in the C API.
enum class ReplyState : uint8_t { Idle, Replying, Ended, AtLimit, Full, Cancelled, Failed };

// The host's record, which is the truth: all that the GPU holds follows from its tokens.
struct Conversation {
  std::vector<Token> tokens;
  std::vector<float> log_probabilities;  // NaN for the app's tokens
  ReplyState state = ReplyState::Idle;
  ReplyRequest reply;
  int reply_start = 0;
  int remaining = 0;         // of the reply
  bool starts_turn = false;  // the model has yet to reach the end of what the app gave
  Acceptance acceptance;

  // How much of it the GPU has.
  int uploaded = 0;
  bool is_mask_uploaded = false;
  int hidden_states = 0;

  int length() const { return static_cast<int>(tokens.size()); }
  bool is_replying() const { return state == ReplyState::Replying; }
  int common_prefix(std::span<const Token> other) const;
  // Adds one of the reply's tokens, which may be its last.
  void add(Token token, float log_probability);
};

// These throw an error that names what is wrong.
void check_tokens(std::span<const Token> tokens, int64_t vocabulary, std::string_view what);
void check_reply(const ReplyRequest& request, int length, int capacity, int64_t vocabulary);

}  // namespace kiln
