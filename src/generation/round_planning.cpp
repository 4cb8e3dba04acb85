// What a generator runs in a round: chunks of prompts, the draft's guesses, and one batch of all that are decoding.
#include <algorithm>
#include <cmath>

#include "generation/generator.hpp"
#include "generation/ngrams.hpp"

namespace kiln {
namespace {

// Copying another conversation's caches costs about as much as reading so many tokens.
constexpr int kLeastSharedTokens = 16;
// A chat template often rewrites the last tokens of a prompt in the next turn, so a turn's checkpoint lies before
// those.
constexpr int kTurnMargin = kWidestRun;
// A state that has run ahead must go back to a checkpoint if the app leaves the reply, which a short one cannot repay.
constexpr int kTokensBeforeStatesRunAhead = 32;

}  // namespace

void Generator::plan_round() {
  round_->clear();
  timed_.reset();
  has_round_ = true;
  was_queued_ahead_ = false;
  for (int slot = 0; slot < std::ssize(conversations_); ++slot) {
    if (conversations_[slot].is_replying()) parts_.push_back({slot});
  }
  std::vector<Part*> batch;
  for (Part& part : parts_) {
    plan_catching_up(part.slot);
    const Conversation& conversation = conversations_[part.slot];
    // A reply of no tokens leaves the last one unread, since the next reply needs its logits.
    part.read_up_to = decoders_.model().progress(part.slot).position();
    part.pending = conversation.length() - (conversation.remaining == 0 ? 1 : 0) - part.read_up_to;
    if (conversation.remaining > 0 && part.pending <= kWidestRun) batch.push_back(&part);
  }

  const bool may_guess = !batch.empty() && decoders_.speculation() != Speculation::Off;
  const int width = may_guess ? policy_.choose_width(look_for_guesses(batch)) : 1;
  std::erase_if(batch, [&](Part* part) {
    const bool stays_out = part->pending > width || part->read_up_to + width > decoders_.setting().capacity;
    part->guesses = stays_out ? 0 : std::min(part->guesses, width - part->pending);
    return stays_out;
  });
  const int64_t earlier_runs = counts_.model_runs + counts_.draft_runs;
  for (Part& part : parts_) {
    if (part.pending > 0 && std::ranges::count(batch, &part) == 0) plan_chunk(part);
  }
  plan_guesses(batch);
  std::vector<Decoder::Row> rows;
  int guesses = 0;
  for (Part* const part : batch) {
    rows.push_back(row_of(*round_, *part, part->pending, true));
    guesses = std::max(guesses, part->guesses);
  }
  counts_.model_runs += decoders_.model().plan_runs(*round_, rows, width);
  round_->fence();

  const int64_t runs = counts_.model_runs + counts_.draft_runs - earlier_runs;
  if (batch.size() == parts_.size() && runs == 1 + (decoders_.draft() ? guesses : 0))
    timed_ = {static_cast<int>(batch.size()), width, guesses};
  counts_.rounds += parts_.empty() ? 0 : 1;
}

// Only a round in which each reads one token and draws one leaves the next nothing to learn from the host.
bool Generator::may_run_ahead() const {
  const int least_tokens = decoders_.model().layout().has_state() ? kTokensBeforeStatesRunAhead : 0;
  const auto is_plain = [&](const Part& part) {
    const Conversation& conversation = conversations_[part.slot];
    if (conversation.remaining < 2 || conversation.length() - conversation.reply_start < least_tokens) return false;
    return !part.is_void && part.choices && part.pending == 1 && part.guesses == 0 &&
           decoders_.model().progress(part.slot).position() == part.read_up_to;
  };
  return next_parts_.empty() && !parts_.empty() && std::ranges::all_of(parts_, is_plain) && has_part_for_each_reply() &&
         next_round_->has_finished();
}

// The policy goes by the tokens that are known, so guessing may start a token late.
void Generator::queue_next_round() {
  std::vector<Part> parts;
  for (const Part& part : parts_) parts.push_back({.slot = part.slot, .pending = 1, .read_up_to = part.read_up_to});
  std::vector<Part*> batch;
  for (Part& part : parts) batch.push_back(&part);
  if (decoders_.speculation() != Speculation::Off &&
      !policy_.goes_on_plainly(look_for_guesses(batch), !is_deterministic_))
    return;

  std::ranges::for_each(decoders_.all(), &Decoder::settle);
  next_round_->clear();
  next_parts_ = std::move(parts);
  std::vector<Decoder::Row> rows;
  for (Part& part : next_parts_) {
    part.guesses = 0;
    rows.push_back(row_of(*next_round_, part, 1, true));
  }
  counts_.model_runs += decoders_.model().plan_runs(*next_round_, rows, 1);
  ++counts_.rounds;
  next_round_->queue(INFINITY);
}

// Uploads what the GPU lacks, and takes what another conversation has read of the same tokens.
void Generator::plan_catching_up(int slot) {
  Conversation& conversation = conversations_[slot];
  const int last = conversation.length() - 1;
  const int uploaded = conversation.uploaded;
  keep(slot, last);
  Decoder& model = decoders_.model();
  int best = model.progress(slot).position() + kLeastSharedTokens - 1;
  int lender = -1;
  for (int other = 0; best < last && other < std::ssize(conversations_); ++other) {
    const int common = std::min(conversation.common_prefix(conversations_[other].tokens), last);
    const int position = model.progress(other).furthest(common).position;
    if (position <= best) continue;
    best = position;
    lender = other;
  }
  if (lender >= 0) {
    model.plan_copy(*round_, slot, lender, best);
    conversation.hidden_states = best;
  }

  conversation.uploaded = conversation.length();
  round_->upload(decoders_.setting().token_at(slot, uploaded),
                 std::as_bytes(std::span(conversation.tokens).subspan(uploaded)));
  if (!std::exchange(conversation.is_mask_uploaded, true))
    round_->upload(decoders_.mask_of(slot), std::as_bytes(std::span(conversation.reply.allowed)));
}

Outlook Generator::look_for_guesses(std::span<Part* const> batch) const {
  const Decoder* const draft = decoders_.draft();
  int widest = decoders_.widest(batch.back()->slot - batch.front()->slot + 1);
  std::vector<Prospect> prospects;
  for (Part* const part : batch) {
    const Conversation& conversation = conversations_[part->slot];
    const int length = conversation.length();
    part->guesses = std::min(decoders_.most_guesses(), conversation.remaining - 1);
    if (!draft) {
      part->ngram = continue_ngram(conversation.tokens, part->guesses);
      part->guesses = static_cast<int>(part->ngram.size());
    } else if (draft->is_draft_head() && conversation.hidden_states < std::max(length - 1, 1)) {
      part->guesses = 0;
    }
    widest = std::min(widest, decoders_.setting().capacity - part->read_up_to);
    prospects.push_back({part->pending, part->guesses, conversation.acceptance});
  }
  return {std::move(prospects), widest};
}

Draw Generator::draw_at(int slot, int position) const {
  const ReplyRequest& reply = conversations_[slot].reply;
  return Draw::of(reply.sampling, reply.seed, position, decoders_.setting().token_at(slot, 0),
                  reply.allowed.empty() ? 0 : decoders_.mask_of(slot));
}

Decoder::Row Generator::row_of(Round& round, Part& part, int certain, bool draws) {
  Conversation& conversation = conversations_[part.slot];
  const bool reaches_end = certain == part.pending;
  Decoder::Row row{part.slot, certain, reaches_end && std::exchange(conversation.starts_turn, false)};
  part.read_up_to += certain;
  counts_.tokens_read += certain;
  if (!draws) return row;
  const Round::Staged choices = round.stage((part.guesses + 1) * int64_t{sizeof(Choice)});
  part.choices = reinterpret_cast<const Choice*>(choices.host);
  for (int number = 0; number <= part.guesses; ++number) {
    row.draws.push_back(draw_at(part.slot, part.read_up_to + number));
    row.draws.back().choice = choices.device + number * sizeof(Choice);
  }
  return row;
}

void Generator::plan_chunk(Part& part) {
  const Conversation& conversation = conversations_[part.slot];
  const bool needs_checkpoint = conversation.starts_turn && decoders_.model().layout().has_state();
  const int wanted = needs_checkpoint && part.pending > kTurnMargin ? part.pending - kTurnMargin : part.pending;
  const int width = std::min(wanted, decoders_.setting().chunk);
  const Decoder::Row row = row_of(*round_, part, width, width == part.pending && conversation.remaining > 0);
  counts_.model_runs += decoders_.model().plan_runs(*round_, {&row, 1}, width);
}

// The guesses go into the histories on the GPU, where the model's run finds them.
void Generator::plan_guesses(std::span<Part* const> batch) {
  Decoder* const draft = decoders_.draft();
  if (!draft) {
    for (const Part* const part : batch) {
      round_->upload(decoders_.setting().token_at(part->slot, conversations_[part->slot].length()),
                     std::as_bytes(std::span(part->ngram).first(part->guesses)));
    }
    return;
  }

  // A draft reads only when it is about to guess. Those that have equally much to read share a run.
  std::map<int, std::vector<Decoder::Row>> first_rows;
  const int chunk = decoders_.setting().chunk;
  for (const Part* const part : batch) {
    if (part->guesses == 0) continue;
    const int length = conversations_[part->slot].length();
    int pending = length - (draft->is_draft_head() ? 1 : 0) - draft->progress(part->slot).position();
    for (; pending > chunk; pending -= chunk) {
      const Decoder::Row row{part->slot, chunk};
      counts_.draft_runs += draft->plan_runs(*round_, {&row, 1}, chunk);
    }
    first_rows[pending].push_back({part->slot, pending, false, {draw_at(part->slot, length)}});
  }
  for (const auto& [width, rows] : first_rows) counts_.draft_runs += draft->plan_runs(*round_, rows, width);
  for (int number = 1; number < decoders_.most_guesses(); ++number) {
    std::vector<Decoder::Row> rows;
    for (const Part* const part : batch) {
      if (number < part->guesses)
        rows.push_back({part->slot, 0, false, {draw_at(part->slot, conversations_[part->slot].length() + number)}});
    }
    counts_.draft_runs += draft->plan_runs(*round_, rows, 1);
  }
}

}  // namespace kiln
