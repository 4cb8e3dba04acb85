// The conversations, and the life of a round. round_planning.cpp decides what is in one.
#include "generation/generator.hpp"

#include <algorithm>
#include <cmath>

#include "base/error.hpp"
#include "base/stopwatch.hpp"
#include "generation/ngrams.hpp"

namespace kiln {
namespace {

Allocator& within(const std::shared_ptr<MemoryBudget>& budget, Allocator& allocator) {
  allocator.join(budget);
  return allocator;
}

}  // namespace

Generator::Generator(DecoderSource model, std::optional<DecoderSource> draft, const GeneratorSettings& settings,
                     const std::shared_ptr<GpuContext>& context, const EngineOptions& options, CUstream stream)
    : device_(DeviceRuntime::of(context, options.memory_source)),
      is_deterministic_(options.deterministic),
      allocator_(device_->memory, false, options.logger),
      decoders_(std::move(model), std::move(draft), settings, within(options.memory_budget, allocator_), stream),
      policy_(decoders_.guess_cost(), settings.always_speculate),
      conversations_(decoders_.setting().slots),
      round_(std::make_unique<Round>(decoders_.model().engine().kernels(), stream)),
      next_round_(std::make_unique<Round>(decoders_.model().engine().kernels(), stream)) {}

Generator::~Generator() = default;

GeneratorCounts Generator::counts() const {
  const std::lock_guard lock(mutex_);
  return counts_;
}

void Generator::check_slot(int slot) const {
  if (slot >= 0 && slot < std::ssize(conversations_)) return;
  fail(ErrorKind::InvalidArgument, "there is no conversation {}: the generator was made for {}, numbered from 0", slot,
       conversations_.size());
}

void Generator::look_at(int slot, const std::function<void(const Conversation&)>& look) const {
  check_slot(slot);
  const std::lock_guard lock(mutex_);
  look(conversations_[slot]);
}

// Whatever the GPU has after so many tokens is void.
void Generator::keep(int slot, int count) {
  Conversation& conversation = conversations_[slot];
  conversation.uploaded = std::min(conversation.uploaded, count);
  conversation.hidden_states = std::min(conversation.hidden_states, count);
  for (const auto& decoder : decoders_.all())
    decoder->progress(slot).keep(decoder->is_draft_head() ? std::max(count - 1, 0) : count);
}

void Generator::replace(int slot, std::optional<int64_t> kept, std::span<const Token> tokens) {
  check_slot(slot);
  const ContextScope scope(*device_->context);
  const std::lock_guard lock(mutex_);
  Conversation& conversation = conversations_[slot];
  const int64_t start = kept.value_or(conversation.length());
  if (start < 0 || start > conversation.length())
    fail(ErrorKind::InvalidArgument, "the conversation has {} tokens, so it cannot keep {}", conversation.length(),
         start);
  if (const int capacity = decoders_.setting().capacity; std::ssize(tokens) > capacity - start) {
    fail(ErrorKind::InvalidArgument, "the conversation would have {} tokens, which outgrows its capacity of {}",
         start + std::ssize(tokens), capacity);
  }
  check_tokens(tokens, decoders_.model().layout().vocabulary, "token");

  end_reply(slot, ReplyState::Idle);
  conversation.state = ReplyState::Idle;
  const auto given = std::ranges::mismatch(std::span(conversation.tokens).subspan(start), tokens).in2;
  const auto common = static_cast<int>(start + (given - tokens.begin()));
  keep(slot, common);
  conversation.starts_turn = conversation.starts_turn || given != tokens.end();
  conversation.tokens.resize(common);
  conversation.tokens.insert(conversation.tokens.end(), given, tokens.end());
  conversation.log_probabilities.resize(common);
  conversation.log_probabilities.resize(conversation.tokens.size(), NAN);
}

void Generator::reply(int slot, ReplyRequest request) {
  check_slot(slot);
  const std::lock_guard lock(mutex_);
  Conversation& conversation = conversations_[slot];
  if (conversation.is_replying())
    fail(ErrorKind::InvalidArgument, "conversation {} is still replying; finish or cancel that first", slot);
  const int capacity = decoders_.setting().capacity;
  check_reply(request, conversation.length(), capacity, decoders_.model().layout().vocabulary);
  conversation.remaining = request.max_tokens < 0 ? capacity - conversation.length() : request.max_tokens;
  conversation.reply = std::move(request);
  conversation.reply_start = conversation.length();
  conversation.is_mask_uploaded = false;
  conversation.state = ReplyState::Replying;
}

void Generator::cancel(int slot) {
  check_slot(slot);
  const ContextScope scope(*device_->context);
  const std::lock_guard lock(mutex_);
  end_reply(slot, ReplyState::Cancelled);
}

// The round goes on for the others' sake, and without any its remaining work is dropped.
void Generator::end_reply(int slot, ReplyState state) {
  Conversation& conversation = conversations_[slot];
  if (!conversation.is_replying()) return;
  conversation.state = state;
  const auto part = std::ranges::find(parts_, slot, &Part::slot);
  if (part == parts_.end()) return;
  part->is_void = true;
  if (!next_parts_.empty()) next_parts_[part - parts_.begin()].is_void = true;
  keep(slot, conversation.length());
  if (Decoder* const draft = decoders_.draft(); draft && draft->is_draft_head())
    draft->progress(slot).keep(conversation.hidden_states);
  if (!round_->is_queued() && std::ranges::all_of(parts_, &Part::is_void)) abandon_round();
}

// What has been queued of it still runs, and the next round waits for that.
void Generator::abandon_round() {
  if (!next_parts_.empty()) {
    for (const Part& part : parts_) keep(part.slot, part.read_up_to - part.pending);
    take_up_next_round();
  }
  round_->drop_the_rest();
  timed_.reset();
  for (const auto& decoder : decoders_.all()) decoder->abandon();
  for (const Part& part : std::exchange(parts_, {})) {
    Conversation& conversation = conversations_[part.slot];
    conversation.uploaded = 0;
    conversation.is_mask_uploaded = false;
    conversation.hidden_states = std::min(conversation.hidden_states, decoders_.model().progress(part.slot).position());
  }
}

void Generator::take_up_next_round() {
  std::swap(round_, next_round_);
  parts_ = std::exchange(next_parts_, {});
  has_round_ = was_queued_ahead_ = true;
  timed_.reset();
}

const Round& Generator::round_under_way() const {
  const std::lock_guard lock(mutex_);
  return *round_;
}

bool Generator::is_busy() const { return std::ranges::any_of(conversations_, &Conversation::is_replying); }

bool Generator::has_part_for_each_reply() const {
  return std::ranges::count(parts_, false, &Part::is_void) ==
         std::ranges::count_if(conversations_, &Conversation::is_replying);
}

// A round that fails ends the replies that were in it.
bool Generator::guarded(const std::function<void()>& work) {
  const std::lock_guard lock(mutex_);
  try {
    work();
  } catch (...) {
    for (const Part& part : parts_) {
      if (!part.is_void) conversations_[part.slot].state = ReplyState::Failed;
    }
    abandon_round();
    throw;
  }
  return is_busy();
}

bool Generator::step(double microseconds) {
  if (std::isnan(microseconds) || microseconds < 0) fail(ErrorKind::InvalidArgument, "a time budget must be 0 or more");
  if (!is_prepared_) fail(ErrorKind::InvalidArgument, "steps need prepare first");
  const ContextScope scope(*device_->context);
  return guarded([&] {
    collect_if_finished();
    if (!has_round_) plan_round();
    if (round_->is_queued()) return;
    if (!std::isfinite(microseconds)) timed_.reset();
    round_->queue(microseconds);
  });
}

bool Generator::synchronize() {
  const ContextScope scope(*device_->context);
  round_under_way().wait();
  return guarded([&] { collect_if_finished(); });
}

bool Generator::advance() {
  const ContextScope scope(*device_->context);
  for (;;) {
    const Stopwatch watch;
    bool is_whole = false;
    bool leaves_some_out = false;
    guarded([&] {
      is_whole = !has_round_;
      if (is_whole) plan_round();
      if (!round_->is_queued()) {
        if (!is_whole) timed_.reset();
        round_->queue(INFINITY);
      }
      leaves_some_out = was_queued_ahead_ && !has_part_for_each_reply();
      if (may_run_ahead()) queue_next_round();
    });
    round_under_way().wait();  // under no lock, so that other threads can read and cancel
    const bool is_busy =
        guarded([&] { collect_if_finished(is_whole ? std::optional(1000 * watch.milliseconds()) : std::nullopt); });
    if (!is_busy || !leaves_some_out) return is_busy;
  }
}

void Generator::prepare(bool tune) {
  synchronize();
  const ContextScope scope(*device_->context);
  const std::lock_guard lock(mutex_);
  if (!round_->is_queued()) fail(ErrorKind::InvalidArgument, "a round is partly queued: finish it before preparing");
  decoders_.prepare(tune);
  is_prepared_ = true;
}

// No reply can go on behind a round that the driver has lost.
bool Generator::has_round_finished() {
  try {
    return round_->has_finished();
  } catch (const Error&) {
    for (Conversation& conversation : conversations_) {
      if (conversation.is_replying()) conversation.state = ReplyState::Failed;
    }
    throw;
  }
}

void Generator::collect_if_finished(std::optional<double> microseconds) {
  if (!has_round_ || !has_round_finished()) return;
  has_round_ = false;
  std::optional<std::string> fault;
  for (const auto& decoder : decoders_.all()) {
    if (auto own = decoder->engine().take_fault(round_->stream()); own && !fault) fault = std::move(own);
  }
  if (fault && std::ranges::all_of(parts_, &Part::is_void)) return abandon_round();
  if (fault) fail(ErrorKind::InvalidArgument, "the model's run failed: {}", *fault);

  // A round that one thread has queued whole and another takes in has no time.
  if (const double time = microseconds.value_or(round_->expected_microseconds());
      timed_ && time > 0 && !is_deterministic_)
    policy_.note_time(timed_->batch, timed_->width, timed_->guesses, time);
  const bool has_next = !next_parts_.empty();
  if (!has_next) std::ranges::for_each(decoders_.all(), &Decoder::settle);
  std::vector<int> failed;
  for (const Part& part : std::exchange(parts_, {})) {
    if (!part.is_void && !collect(part, has_next)) failed.push_back(part.slot);
  }
  if (has_next) take_up_next_round();
  for (Part& part : parts_) {
    const Conversation& conversation = conversations_[part.slot];
    part.is_void = part.is_void || !conversation.is_replying() || !failed.empty();
    if (decoders_.speculation() != Speculation::Off && !decoders_.draft())
      part.ngram = continue_ngram(conversation.tokens, 1);
  }
  if (failed.empty()) return;
  fail(ErrorKind::InvalidArgument,
       "in conversation {}, the logits of the allowed tokens have a NaN or infinity, or are all minus infinity",
       join(failed));
}

// Gives false if the model had no token to give. The next round may be reading that token already.
bool Generator::collect(const Part& part, bool is_read_on) {
  Conversation& conversation = conversations_[part.slot];
  const int length = conversation.length();
  int accepted = 0;
  for (int number = 0; part.choices && number <= accepted && conversation.is_replying(); ++number) {
    const Choice& choice = part.choices[number];
    if (choice.token == Choice::kNoFiniteScore) {
      conversation.state = ReplyState::Failed;
      break;
    }
    conversation.add(choice.token, choice.log_probability);
    ++counts_.tokens_generated;
    if (number < part.guesses) {
      conversation.acceptance.note(choice.guess == choice.token);
      accepted += choice.guess == choice.token ? 1 : 0;
    } else if (number < std::ssize(part.ngram)) {
      conversation.acceptance.note(part.ngram[number] == choice.token);  // known for nothing
    }
  }
  counts_.guesses += part.guesses;
  counts_.guesses_accepted += accepted;
  conversation.hidden_states = part.read_up_to + accepted;
  keep(part.slot, is_read_on ? conversation.length() : length + accepted);
  conversation.uploaded = conversation.length();  // the sampler has written the new ones
  // A head has made its later guesses from its own hidden states.
  if (Decoder* const draft = decoders_.draft(); draft && draft->is_draft_head())
    draft->progress(part.slot).keep(length - 1);
  if (conversation.is_replying() && conversation.remaining == 0 && part.read_up_to == length - 1)
    conversation.state = ReplyState::AtLimit;
  return conversation.state != ReplyState::Failed;
}

}  // namespace kiln
