// The first kernel turns logits into scores, and sums up each tile of them. The second is one block for each draw. It
// needs no sorting: each of its passes reads only the tiles whose largest score matters.
#include "generation/sampler.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <limits>

#include "base/format.hpp"
#include "base/integer.hpp"
#include "ptx/cooperation.hpp"
#include "ptx/math.hpp"

namespace kiln {
namespace {

using namespace ptx;

constexpr int kLaneTokens = 4;
constexpr int kTileTokens = kLaneTokens * kWarpSize;
constexpr int kScoreThreads = 256;
constexpr int kBlockTiles = kScoreThreads / kWarpSize;
constexpr int kBlockTokens = kBlockTiles * kTileTokens;
constexpr int kSummaryBytes = 16;
// The second kernel's shared memory: a word for each warp, then the length of a list, then a score for each thread.
constexpr int kLengthOffset = 4 * kWarpSize;
constexpr int kListOffset = kLengthOffset + 4;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

// SplitMix64: output number `count` of the generator that starts at `key`.
template <typename Word, typename Constant>
Word mixed(const Word& key, const Word& count, Constant constant) {
  Word bits = key + count * constant(0x9e3779b97f4a7c15);
  bits = (bits ^ (bits >> 30)) * constant(0xbf58476d1ce4e5b9);
  bits = (bits ^ (bits >> 27)) * constant(0x94d049bb133111eb);
  return bits ^ (bits >> 31);
}

Value number(float value) { return Value::real(Type::F32, value); }
Value largest(const Value& a, const Value& b) { return max(a, b); }
Value least(const Value& a, const Value& b) { return min(a, b); }
Value sum(const Value& a, const Value& b) { return a + b; }
// Also 0 where both are minus infinity.
Value weight_of(const Value& score, const Value& top) {
  return exp2_approximate((score - max(top, number(kLowest))) * 1.44269504F);
}

// Large noise comes from small uniform numbers, which floats resolve finely. That keeps rare tokens as rare as they
// are.
Value gumbel_noise(const Value& key, const Value& token) {
  const auto constant = [](uint64_t bits) { return Value::integer(Type::U64, static_cast<int64_t>(bits)); };
  const Value bits = mixed(key, convert(token, Type::U64), constant);
  const Value uniform = min(convert(bits | 1, Type::F32) * 0x1p-64F, number(1 - 0x1p-24F));
  return -log(-log1p(-uniform, Accuracy::Full), Accuracy::Full);
}

class DrawReader {
 public:
  DrawReader(const Address& draws, const Value& row) : start_(draws.element(row, sizeof(Draw))) {}
  Value get(size_t offset, DType type) const { return load(start_ + static_cast<int>(offset), type); }
  Value real(size_t offset) const { return get(offset, DType::F32); }
  Value integer(size_t offset) const { return get(offset, DType::I32); }
  Address address(size_t offset) const { return {Space::Global, get(offset, DType::U64)}; }

 private:
  Address start_;
};

// The largest of some values, and of equal ones the first token.
class Best {
 public:
  void offer(const Value& value, const Value& token) const {
    const Value wins = (value > value_.get()) | ((value == value_.get()) & (token < token_.get()));
    token_.set(select(wins, token, token_.get()));
    value_.set(max(value, value_.get()));
  }
  // `reduce` combines the threads.
  std::pair<Value, Value> among(const std::function<Value(const Value&, const Combine&)>& reduce) const {
    const Value value = reduce(value_.get(), largest);
    return {value, reduce(select(value_.get() == value, token_.get(), std::numeric_limits<int>::max()), least)};
  }

 private:
  Variable value_{number(-kInfinity)};
  Variable token_{Value::integer(Type::I32, 0)};
};

// Leaves in shared memory how often each of the block's tokens has occurred.
void count_occurrences(const DrawReader& draw, const Value& first, const Value& end) {
  const Address history = draw.address(offsetof(Draw, history));
  const Values zeros(kLaneTokens, Value::integer(Type::I32, 0));
  store_vector(shared_memory().element(thread_index(), 4 * kLaneTokens), DType::I32, zeros);
  sync_block();
  for_range(first + thread_index(), end, kScoreThreads, [&](const Value& position) {
    const Value own = load(history.element(position, 4), DType::I32) - block_index() * kBlockTokens;
    if_then((own >= 0) & (own < kBlockTokens),
            [&] { atomic_add(shared_memory().element(own, 4), Value::integer(Type::I32, 1)); });
  });
  sync_block();
}

// A tile's summary is its largest score, its weight relative to that, its best score with noise, and that one's token.
KernelPtr load_score_kernel(KernelLoader& kernels, DType type, int vocabulary, int tiles) {
  Builder builder(kernels.target());
  const DrawReader draw(address_parameter(builder), block_index(1));
  const Address scores = address_parameter(builder).element(block_index(1) * tiles, 4 * kTileTokens);
  const Address summaries = address_parameter(builder).element(block_index(1) * tiles, kSummaryBytes);
  const Value tile = block_index() * kBlockTiles + warp_index();
  const Value first_penalized = draw.integer(offsetof(Draw, first_penalized));
  const Value position = draw.integer(offsetof(Draw, position));
  const Value has_penalties = first_penalized < position;
  if_then(has_penalties, [&] { count_occurrences(draw, first_penalized, position); });
  exit_if(tile >= tiles);

  const Address logits = draw.address(offsetof(Draw, logits));
  const Address allowed = draw.address(offsetof(Draw, allowed));
  const Value repetition = draw.real(offsetof(Draw, repetition_penalty));
  const Value presence = draw.real(offsetof(Draw, presence_penalty));
  const Value frequency = draw.real(offsetof(Draw, frequency_penalty));
  const Value scale = draw.real(offsetof(Draw, scale));
  const Value is_random = draw.integer(offsetof(Draw, is_random)) != 0;
  const Value key = draw.get(offsetof(Draw, noise_key), DType::U64);
  Values tokens;
  Values own;
  for (int turn = 0; turn < kLaneTokens; ++turn) {
    const Value token = tokens.emplace_back(tile * kTileTokens + turn * kWarpSize + lane_index());
    const Value exists = token < vocabulary;
    const Value logit = load(logits.element(token, size_of(type)), type, exists);
    const Value word = load(allowed.element(token / kWarpSize, 4), DType::U32, exists & (allowed.base != 0));
    const Value is_allowed = exists & ((allowed.base == 0) | (((word >> lane_index()) & 1) != 0));
    const Value count = load(shared_memory().element(token % kBlockTokens, 4), DType::I32, has_penalties);
    const Value penalized =
        select(logit > 0, logit / repetition, logit * repetition) - presence - frequency * convert(count, Type::F32);
    // The minimum turns a NaN into infinity, which the next kernel reports.
    const Value score = min(select(count > 0, penalized, logit) * scale, number(kInfinity));
    own.push_back(select(is_allowed, score, number(-kInfinity)));
  }
  const Best best;
  for (int turn = 0; turn < kLaneTokens; ++turn) {
    store(scores.element(tokens[turn], 4), DType::F32, own[turn]);
    const Variable noisy(own[turn]);
    if_then(is_random, [&] { noisy.set(own[turn] + gumbel_noise(key, tokens[turn])); });
    best.offer(noisy.get(), tokens[turn]);
  }
  const Value top = reduce_lanes(fold(own, largest), largest);
  for (Value& score : own) score = weight_of(score, top);
  const auto [noisy, token] =
      best.among([](const Value& x, const Combine& combine) { return reduce_lanes(x, combine); });
  const Values summary{top, reduce_lanes(fold(own, sum), sum), noisy, bitcast(token, Type::F32)};
  store_vector(summaries.element(tile, kSummaryBytes), DType::F32, summary, lane_index() == 0);
  return finish_and_load(builder, kernels, format("kiln_score_tokens_{}", type), kScoreThreads, 4 * kBlockTokens);
}

// Every method is for the whole block, and gives all its threads the same values.
class Chooser {
 public:
  Chooser(Builder& builder, int vocabulary, int tiles, int threads)
      : vocabulary_(vocabulary),
        tiles_(tiles),
        threads_(threads),
        draw_(address_parameter(builder), block_index()),
        scores_(address_parameter(builder).element(block_index() * tiles, 4 * kTileTokens)),
        summaries_(address_parameter(builder).element(block_index() * tiles, kSummaryBytes)) {}

  void write() {
    const Variable own_top(number(-kInfinity));
    const Best best;
    for_each_summary([&](const Values& summary) {
      own_top.set(max(own_top.get(), summary[0]));
      best.offer(summary[2], bitcast(summary[3], Type::I32));
    });
    top_ = reduce(own_top.get(), largest);
    const Variable token(best_token(best));
    const Variable own_weight(number(0));
    for_each_summary(
        [&](const Values& summary) { own_weight.set(own_weight.get() + summary[1] * weight_of(summary[0], top_)); });
    const Value weight = reduce(own_weight.get(), sum);

    const Value is_finite = abs(top_) < kInfinity;
    if_then(is_finite & (draw_.integer(offsetof(Draw, is_random)) != 0), [&] { filter(token, weight); });
    if_then(thread_index() == 0, [&] { report(select(is_finite, token.get(), 0), weight, is_finite); });
  }

 private:
  using TokenVisitor = std::function<void(const Value& score, const Value& token)>;

  int warps() const { return threads_ / kWarpSize; }
  Value score_of(const Value& token) const { return load(scores_.element(token, 4), DType::F32); }

  Value reduce(const Value& x, const Combine& combine) const {
    const DType type = x.type() == Type::F32 ? DType::F32 : DType::I32;
    store(shared_memory().element(warp_index(), 4), type, reduce_lanes(x, combine), lane_index() == 0);
    sync_block();
    const Value of_warp = load(shared_memory().element(lane_index() % warps(), 4), type);
    sync_block();
    return reduce_lanes(of_warp, combine, 1, warps());
  }

  Value best_token(const Best& best) const {
    return best.among([&](const Value& x, const Combine& combine) { return reduce(x, combine); }).second;
  }

  void for_each_summary(const std::function<void(const Values&)>& visit) const {
    for_range(thread_index(), tiles_, threads_,
              [&](const Value& tile) { visit(load_vector(summaries_.element(tile, kSummaryBytes), DType::F32, 4)); });
  }

  // Visits the tiles that reach `floor`, and gives the thread's largest score among the others. Likely tokens tend to
  // have low numbers, so neighbouring tiles go to different warps.
  Value for_each_token(const Value& floor, const TokenVisitor& visit) const {
    const Variable skipped(number(-kInfinity));
    for_range(Value::integer(Type::I32, 0), tiles_, threads_, [&](const Value& first) {
      const auto tile_of = [&](const Value& lane) { return first + lane * warps() + warp_index(); };
      const Value exists = tile_of(lane_index()) < tiles_;
      const Value top = load(summaries_.element(tile_of(lane_index()), kSummaryBytes), DType::F32, exists);
      skipped.set(select(exists & (top < floor), max(skipped.get(), top), skipped.get()));
      const Variable lanes(ballot(exists & (top >= floor)));
      if_then(lanes.get() != 0, [&] {
        do_while([&] {
          const Value bit = highest_bit(lanes.get());
          lanes.set(lanes.get() ^ bit);
          const Value token = tile_of(count_ones(bit - 1)) * kTileTokens + lane_index();
          Values scores;
          for (int turn = 0; turn < kLaneTokens; ++turn) scores.push_back(score_of(token + turn * kWarpSize));
          for (int turn = 0; turn < kLaneTokens; ++turn) visit(scores[turn], token + turn * kWarpSize);
          return lanes.get() != 0;
        });
      });
    });
    return skipped.get();
  }

  Address listed(const Value& place) const { return (shared_memory() + kListOffset).element(place, 4); }

  // The least of the list's `count` largest scores. Each thread counts how many exceed its own.
  Value floor_of_listed(const Value& length, const Value& count) const {
    const Variable kept(number(kInfinity));
    if_then(thread_index() < length, [&] {
      const Value own = load(listed(thread_index()), DType::F32);
      const Variable above(Value::integer(Type::I32, 0));
      for_range(Value::integer(Type::I32, 0), length, 1, [&](const Value& place) {
        above.set(select(load(listed(place), DType::F32) > own, above.get() + 1, above.get()));
      });
      kept.set(select(above.get() < count, own, kept.get()));
    });
    return reduce(kept.get(), least);
  }

  // A score that at least `count` reach, or minus infinity. Each warp lists a little over its share of the best tiles.
  Value bound_of_largest(const Value& count) const {
    const Variable own(for_each_token(number(kInfinity), [](const Value&, const Value&) {}));
    const Value share = min(count / warps() + 2, kWarpSize);
    for_range(Value::integer(Type::I32, 0), share, 1, [&](const Value& rank) {
      const Value best = reduce_lanes(own.get(), largest);
      store(listed(rank * warps() + warp_index()), DType::F32, best, lane_index() == 0);
      own.set(select(own.get() == best, number(-kInfinity), own.get()));
    });
    sync_block();
    const Value length = select(count <= share * warps(), share * warps(), 0);
    return select(length > 0, floor_of_listed(length, count), number(-kInfinity));
  }

  // Lists the scores that reach `floor`, in no order and as far as there is room. Gives how many there are.
  Value list_scores(const Value& floor) const {
    const Address length = shared_memory() + kLengthOffset;
    store(length, DType::I32, Value::integer(Type::I32, 0), thread_index() == 0);
    sync_block();
    for_each_token(floor, [&](const Value& score, const Value& /*token*/) {
      if_then(score >= floor, [&] {
        const Value place = atomic_add(length, Value::integer(Type::I32, 1));
        store(listed(place), DType::F32, score, place < threads_);
      });
    });
    sync_block();
    return load(length, DType::I32);
  }

  // A floor that only the `count` largest scores reach, and any that equal the last of them.
  Value floor_of_largest(const Value& count) const {
    const Value bound = bound_of_largest(count);
    const Variable length(Value::integer(Type::I32, vocabulary_ + threads_));
    if_then(bound >= kLowest, [&] { length.set(list_scores(bound)); });
    const Variable floor(bound);
    if_else(
        length.get() <= threads_, [&] { floor.set(floor_of_listed(length.get(), count)); },
        [&] { floor.set(bisect(bound, count)); });
    return floor.get();
  }

  // The same for any number of scores. The bounds move to actual scores. Without a lower one, the pivots go down from
  // the top in growing strides.
  Value bisect(const Value& bound, const Value& count) const {
    const Variable low(max(bound, number(kLowest)));
    const Variable high(top_);
    const Variable stride(select(bound >= kLowest, number(kInfinity), draw_.real(offsetof(Draw, scale))));
    do_while([&] {
      const Value middle = max(low.get() * 0.5F + high.get() * 0.5F, high.get() - stride.get());
      const Value pivot = select(middle > low.get(), min(middle, high.get()), high.get());
      const Variable reaching(Value::integer(Type::I32, 0));
      const Variable above(number(kInfinity));
      const Variable below(number(-kInfinity));
      const Value skipped = for_each_token(pivot, [&](const Value& score, const Value& /*token*/) {
        reaching.set(select(score >= pivot, reaching.get() + 1, reaching.get()));
        above.set(select(score >= pivot, min(above.get(), score), above.get()));
        below.set(select(score >= pivot, below.get(), max(below.get(), score)));
      });
      const Value found = reduce(reaching.get(), sum);
      if_else(
          found >= count, [&] { low.set(reduce(above.get(), least)); },
          [&] { high.set(reduce(max(below.get(), skipped), largest)); });
      stride.set(stride.get() * 2.0F);
      return (found != count) & (low.get() < high.get());
    });
    return low.get();
  }

  Value weight_from(const Value& floor, bool is_inclusive) const {
    const Variable weight(number(0));
    for_each_token(floor, [&](const Value& score, const Value& /*token*/) {
      weight.set(weight.get() +
                 select(is_inclusive ? score >= floor : score > floor, weight_of(score, top_), number(0)));
    });
    return reduce(weight.get(), sum);
  }

  // Every filter keeps the scores from some floor up. The best token with noise among more tokens is also the best
  // among those, if it is one of them. So top-p needs no floor: it tests the best, and after a miss looks only above.
  void filter(const Variable& token, const Value& whole_weight) const {
    const Value top_k = draw_.integer(offsetof(Draw, top_k));
    const Value top_p = draw_.real(offsetof(Draw, top_p));
    const Value key = draw_.get(offsetof(Draw, noise_key), DType::U64);
    const Variable floor(number(kLowest));
    const Variable weight(whole_weight);
    if_then((top_k > 0) & (top_k < vocabulary_), [&] {
      floor.set(floor_of_largest(top_k));
      if_then(top_p < 1.0F, [&] { weight.set(weight_from(floor.get(), true)); });
    });
    floor.set(max(floor.get(), top_ + draw_.real(offsetof(Draw, log_min_p))));
    const Variable refused(number(-kInfinity));
    const auto is_kept = [&](const Value& score) { return (score >= floor.get()) & (score > refused.get()); };
    do_while([&] {
      if_then(~is_kept(score_of(token.get())), [&] {
        const Best best;
        for_each_token(max(floor.get(), refused.get()), [&](const Value& score, const Value& candidate) {
          if_then(is_kept(score), [&] { best.offer(score + gumbel_noise(key, candidate), candidate); });
        });
        token.set(best_token(best));
      });
      const Value score = score_of(token.get());
      if_then((top_p < 1.0F) & (score < top_),
              [&] { refused.set(select(weight_from(score, false) >= top_p * weight.get(), score, refused.get())); });
      return refused.get() == score;
    });
  }

  void report(const Value& token, const Value& weight, const Value& is_finite) const {
    const Address choice = draw_.address(offsetof(Draw, choice));
    const Address place = draw_.address(offsetof(Draw, history)).element(draw_.integer(offsetof(Draw, position)), 4);
    const Value log_probability = score_of(token) - top_ - log(weight, Accuracy::Full);
    const Values fields{select(is_finite, token, Choice::kNoFiniteScore), bitcast(log_probability, Type::I32),
                        load(place, DType::I32), Value::integer(Type::I32, 0)};
    store_vector(choice, DType::I32, fields, choice.base != 0);
    store(place, DType::I32, token);
  }

  int vocabulary_;
  int tiles_;
  int threads_;
  DrawReader draw_;
  Address scores_;
  Address summaries_;
  Value top_;
};

KernelPtr load_choose_kernel(KernelLoader& kernels, int vocabulary, int tiles) {
  const int threads = static_cast<int>(std::clamp(std::bit_ceil(static_cast<unsigned>(tiles)), 64U, 1024U));
  Builder builder(kernels.target());
  Chooser(builder, vocabulary, tiles, threads).write();
  return finish_and_load(builder, kernels, "kiln_choose_token", threads, kListOffset + 4 * threads);
}

}  // namespace

Draw Draw::of(const Sampling& sampling, uint64_t seed, int position, CUdeviceptr history, CUdeviceptr allowed) {
  constexpr float kLeastTemperature = 1e-5F;  // below it, noise is lost in the rounding of scores
  const bool is_random = sampling.temperature >= kLeastTemperature;
  const bool has_penalties =
      sampling.repetition_penalty != 1 || sampling.presence_penalty != 0 || sampling.frequency_penalty != 0;
  const int window = !has_penalties ? 0 : sampling.penalty_window > 0 ? sampling.penalty_window : position;
  // Mixed twice, so that no seed's noise is another's at a shifted position.
  const uint64_t start = mixed<uint64_t>(seed, 1, std::identity());
  return {.history = history,
          .allowed = allowed,
          .noise_key = mixed<uint64_t>(start, position, std::identity()),
          .position = position,
          .first_penalized = std::max(position - window, 0),
          .repetition_penalty = sampling.repetition_penalty,
          .presence_penalty = sampling.presence_penalty,
          .frequency_penalty = sampling.frequency_penalty,
          .scale = is_random ? 1 / sampling.temperature : 1,
          .is_random = is_random ? 1 : 0,
          .top_k = sampling.top_k,
          .top_p = sampling.top_p,
          .log_min_p = std::log(sampling.min_p)};
}

Sampler::Sampler(KernelLoader& kernels, Allocator& allocator, CUstream stream, DType logits_type, int64_t vocabulary,
                 int most_draws)
    : tiles_(ceil_div(vocabulary, kTileTokens)),
      score_(load_score_kernel(kernels, logits_type, static_cast<int>(vocabulary), static_cast<int>(tiles_))),
      choose_(load_choose_kernel(kernels, static_cast<int>(vocabulary), static_cast<int>(tiles_))),
      draws_(allocator.allocate(most_draws * int64_t{sizeof(Draw)}, stream, false)),
      scores_(allocator.allocate(most_draws * tiles_ * kTileTokens * 4, stream, false)),
      summaries_(allocator.allocate(most_draws * tiles_ * kSummaryBytes, stream, false)) {}

void Sampler::add_launches(Round& round, int64_t draw_count) const {
  if (draw_count == 0) return;
  const std::vector<uint64_t> arguments{draws_.address(), scores_.address(), summaries_.address()};
  round.launch(*score_, {ceil_div(tiles_, kBlockTiles), draw_count}, arguments);
  round.launch(*choose_, {draw_count, 1}, arguments);
}

}  // namespace kiln
