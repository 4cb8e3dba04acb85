#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "generation/conversation.hpp"
#include "generation/decoder_set.hpp"

namespace kiln {

struct GeneratorCounts {
  int64_t rounds = 0;
  int64_t model_runs = 0;
  int64_t draft_runs = 0;
  int64_t tokens_read = 0;  // by the model, without guesses
  int64_t tokens_generated = 0;
  int64_t guesses = 0;
  int64_t guesses_accepted = 0;
};

// Continues conversations with one language model. In each round, a conversation that replies reads a chunk of its
// prompt or gets at least one token. Every method may be called from many threads, and after an error the
// conversations' tokens are as they were.
class Generator {
 public:
  Generator(DecoderSource model, std::optional<DecoderSource> draft, const GeneratorSettings& settings,
            const std::shared_ptr<GpuContext>& context, const EngineOptions& options, CUstream stream);
  ~Generator();

  const DecoderSet& decoders() const { return decoders_; }
  int64_t memory_bytes() const { return allocator_.block_bytes(); }  // beside weights and activations
  GeneratorCounts counts() const;

  // Keeps the conversation's first tokens, or without a count all of them, and adds these. It ends a reply.
  void replace(int slot, std::optional<int64_t> kept, std::span<const Token> tokens);
  void reply(int slot, ReplyRequest request);
  void cancel(int slot);
  void look_at(int slot, const std::function<void(const Conversation&)>& look) const;

  // These give whether any conversation is still replying.
  // Takes in the round if it has finished, and queues about so much more. It never waits, and needs `prepare`.
  bool step(double microseconds);
  bool synchronize();  // waits for what has been queued
  bool advance();      // runs a round to its end, and may leave the next one queued
  void prepare(bool tune);

 private:
  // A conversation's part in the round that is under way.
  struct Part {
    int slot = 0;
    int pending = 0;  // tokens that the model has yet to read
    int guesses = 0;
    std::vector<Token> ngram;
    int read_up_to = 0;
    const Choice* choices = nullptr;  // one more than the guesses, or none for the middle of a prompt
    bool is_void = false;
  };
  // What the time of the round says something about.
  struct Timed {
    int batch, width, guesses;
  };

  void check_slot(int slot) const;
  void keep(int slot, int count);
  void end_reply(int slot, ReplyState state);
  void abandon_round();
  void take_up_next_round();
  const Round& round_under_way() const;
  bool is_busy() const;
  bool has_part_for_each_reply() const;
  bool guarded(const std::function<void()>& work);

  void plan_round();
  void plan_catching_up(int slot);
  bool may_run_ahead() const;
  void queue_next_round();
  // Leaves in each part the most guesses that it could have.
  Outlook look_for_guesses(std::span<Part* const> batch) const;
  void plan_guesses(std::span<Part* const> batch);
  void plan_chunk(Part& part);
  Draw draw_at(int slot, int position) const;
  Decoder::Row row_of(Round& round, Part& part, int certain, bool draws);

  bool has_round_finished();
  void collect_if_finished(std::optional<double> microseconds = std::nullopt);
  bool collect(const Part& part, bool is_read_on);

  const std::shared_ptr<DeviceRuntime> device_;
  const bool is_deterministic_;
  Allocator allocator_;
  DecoderSet decoders_;
  std::atomic<bool> is_prepared_ = false;

  mutable std::mutex mutex_;
  SpeculationPolicy policy_;
  std::vector<Conversation> conversations_;
  GeneratorCounts counts_;
  std::vector<Part> parts_;
  bool has_round_ = false;
  std::optional<Timed> timed_;
  // Of a round that is queued behind that one before its tokens are known, so that the GPU never waits for the host.
  std::vector<Part> next_parts_;
  bool was_queued_ahead_ = false;
  // These go first, and wait for their work.
  std::unique_ptr<Round> round_;
  std::unique_ptr<Round> next_round_;
};

}  // namespace kiln
