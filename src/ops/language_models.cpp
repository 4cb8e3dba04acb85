// Attention over a cache, as ONNX Runtime GenAI's models have it.
#include "ops/attention.hpp"
#include "ops/formulas.hpp"

namespace kiln {
namespace {

using Axis = CachedAttention::Axis;

enum Input : uint8_t {
  kQuery,
  kKey,
  kValue,
  kPastKey,
  kPastValue,
  kLastPositions,
  kTotalLength,
  kCosines,
  kSines,
  kPositionIds,
  kBias,
  kSink,
};

class GroupQueryAttention {
 public:
  explicit GroupQueryAttention(Context& c)
      : c_(c),
        query_(c.input(kQuery, 3)),
        heads_(c.integer("num_heads")),
        key_heads_(c.integer("kv_num_heads")),
        batch_(query_.shape[0]),
        tokens_(query_.shape[1]) {
    if (heads_ < 1 || key_heads_ < 1 || heads_ % key_heads_ != 0)
      c.reject("{} query heads cannot share {} key heads", heads_, key_heads_);
    const int64_t width = c.fixed(query_.shape[2]);
    const int64_t packed_heads = c.has_input(kKey) ? heads_ : heads_ + 2 * key_heads_;
    if (width == 0 || width % packed_heads != 0)
      c.reject("a width of {} does not divide into {} heads", width, packed_heads);
    size_ = width / packed_heads;
  }

  void lower() {
    const Operand past_keys = past(kPastKey);
    const Operand past_values = past(kPastValue);
    const Dim past_capacity = c_.same(past_keys.shape[2], past_values.shape[2], "the lengths of past keys and values");
    const Dim total = c_.size(c_.host_dim(c_.input(kTotalLength)), "total_sequence_length");
    const Dim capacity = max(past_capacity, total);
    c_.require(less_equal(tokens_, capacity), "{} tokens do not fit a cache of {}", {tokens_, capacity});
    if (c_.flag("do_rotary")) look_up_angles();

    const Shape shape{batch_, tokens_, key_heads_, heads_ / key_heads_, size_};
    const Index at = axes_of(concatenate(shape, Shape{capacity}));
    const Dim head = at[Axis::kKeyHead] * shape[Axis::kMember] + at[Axis::kMember];
    const bool is_packed = !c_.has_input(kKey);
    const auto own = [&](int input, std::string_view name) {
      return is_packed ? query_ : c_.expect(c_.input(input), {batch_, tokens_, key_heads_ * size_}, name);
    };
    const Dim value_head = at[Axis::kKeyHead] + (is_packed ? heads_ + key_heads_ : 0);
    const CachedAttention attention{.query = rotated(query_, head, at),
                                    .key = rotated(own(kKey, "key"), at[Axis::kKeyHead] + (is_packed ? heads_ : 0), at),
                                    .value = element(own(kValue, "value"), value_head, at, at[Axis::kChannel]),
                                    .start = checked_start(at[Axis::kBatch], past_capacity, capacity),
                                    .score = score(head, at),
                                    .sink = sink(head),
                                    .longest = total,
                                    .window = window()};
    const Graph::Type cache{query_.type, {batch_, key_heads_, capacity, size_}};
    const std::vector<Operand> results =
        c_.add(attention, {past_keys, past_values}, {{query_.type, shape}, cache, cache});
    c_.set_output(c_.reshape(results[0], {batch_, tokens_, heads_ * size_}));
    c_.set_output(1, results[1]);
    c_.set_output(2, results[2]);
  }

 private:
  // A window longer than any cache is none.
  int64_t window() const {
    const int64_t size = c_.integer("local_window_size", -1);
    return size < 0 || size > int64_t{1} << 30 ? 0 : size;
  }

  // The input itself, and no view of it, so that it can be updated in place.
  Operand past(int input) {
    if (!c_.has_input(input))
      return c_.map(query_.type, {batch_, key_heads_, 0, size_},
                    [&](const Index&) { return constant(query_.type, 0); });
    const Operand cache = c_.input(input, 4);
    if (cache.type != query_.type) c_.reject("the past is {}, and the query {}", cache.type, query_.type);
    c_.expect(cache, {batch_, key_heads_, cache.shape[2], size_}, "the past");
    return cache;
  }

  Expr length(const Dim& batch) {
    const Operand last = c_.input(kLastPositions);
    c_.same(last.count(), batch_, "the sizes of seqlens_k and the batch");
    return cast(last.load(unflatten(batch, last.shape)), DType::I64) + Expr(Dim(1));
  }

  // A first prompt may be padded on the right, and is then longer than its length.
  Expr start(const Dim& batch) { return maximum(length(batch) - Expr(tokens_), Dim(0)); }

  // LongRoPE: a second table follows the first, and serves every sequence that is longer than the first.
  Expr first_table_row(const Dim& batch) {
    const Dim offset = c_.integer("multiRotaryCacheConcatOffset", 0);
    return offset == 0 ? Expr(offset) : select(less(offset, length(batch)), offset, Dim(0));
  }

  Expr checked_start(const Dim& batch, const Dim& past_capacity, const Dim& capacity) {
    const Expr first = start(batch);
    Dim limit = min(past_capacity, capacity - tokens_);
    if (c_.has_input(kBias)) limit = min(limit, c_.input(kBias, 4).shape[3] - tokens_);
    Expr fits = less_equal(Dim(0), length(batch)) & less_equal(first, limit);
    if (cosines_ && !c_.has_input(kPositionIds))
      fits = fits & less_equal(first + first_table_row(batch), c_.input(kCosines).shape[0] - tokens_);
    // A failed check gives zero, and so a start of -1.
    const Expr one = Dim(1);
    return c_.checked(fits, first + one,
                      "seqlens_k gives a sequence length beyond the cache, the rotary tables or the bias") -
           one;
  }

  // These are the same in all layers, which therefore share them. A bad length is reported with the start.
  void look_up_angles() {
    const Operand cosines = c_.input(kCosines, 2);
    const Operand sines = c_.expect(c_.input(kSines), cosines.shape, "sin_cache");
    pairs_ = c_.fixed(cosines.shape[1]);
    if (pairs_ < 1 || 2 * pairs_ > size_) c_.reject("{} rotary pairs do not fit a head of {}", pairs_, size_);
    const Operand ids = c_.optional_input(kPositionIds);
    if (ids) c_.expect_broadcast(ids, {batch_, tokens_}, "position_ids");
    const auto look_up = [&](const Operand& table) {
      return c_.map(table.type, {batch_, tokens_, pairs_}, [&](const Index& i) {
        const Expr position = ids ? ids.broadcast(part(i, 0, 2)) : start(i[0]) + Expr(i[1]);
        const Expr exists =
            in_range(position, table.shape[0]) & in_range(position + first_table_row(i[0]), table.shape[0]);
        const Expr angle = table.lookup({position + first_table_row(i[0]), i[2]});
        return ids ? c_.checked(exists, angle, "a position is beyond the rotary tables")
                   : branch(exists, angle, like(angle, 0));
      });
    };
    cosines_ = look_up(cosines);
    sines_ = look_up(sines);
  }

  Expr element(const Operand& x, const Dim& head, const Index& at, const Dim& channel) const {
    return x.load({at[Axis::kBatch], at[Axis::kToken], head * size_ + channel});
  }

  Expr rotated(const Operand& x, const Dim& head, const Index& at) const {
    const auto of_channel = [&](const Dim& channel) { return element(x, head, at, channel); };
    if (!cosines_) return of_channel(at[Axis::kChannel]);
    const auto angle_in = [&](const Operand& table) {
      return [&](const Dim& pair) { return table.load({at[Axis::kBatch], at[Axis::kToken], pair}); };
    };
    return rotate(of_channel, at[Axis::kChannel], pairs_, c_.flag("rotary_interleaved"), angle_in(cosines_),
                  angle_in(sines_));
  }

  Expr score(const Dim& head, const Index& at) {
    const DType wide = compute_type(query_.type);
    const Expr scaled =
        soft_capped(c_, result(0, wide) * attention_scale(c_, {.type = wide, .shape = {1, 1, 1, size_}}));
    if (!c_.has_input(kBias)) return scaled;
    const Operand bias = c_.input(kBias, 4);
    c_.expect_broadcast(bias, {batch_, heads_, tokens_, bias.shape[3]}, "attention_bias");
    Index position = bias.broadcast_position({at[Axis::kBatch], head, at[Axis::kToken], 0});
    position[3] = at[Axis::kPosition];
    return scaled + branch(less(position[3], bias.shape[3]), bias.load(position), constant(wide, 0));
  }

  Expr sink(const Dim& head) {
    if (c_.has_input(kSink)) return c_.expect(c_.input(kSink), {heads_}, "head_sink").load({head});
    return c_.integer("smooth_softmax", 0) == 1 ? constant(query_.type, 0) : -infinity(query_.type);
  }

  Context& c_;
  Operand query_;
  int64_t heads_;
  int64_t key_heads_;
  Dim batch_;
  Dim tokens_;
  int64_t size_ = 0;
  int64_t pairs_ = 0;
  Operand cosines_;  // [batch, tokens, pairs]
  Operand sines_;
};

void lower_group_query_attention(Context& c) { GroupQueryAttention(c).lower(); }

std::optional<std::string> decline_quantized_cache(const Signature& signature) {
  if (!signature.has_input(kPastKey) || signature.inputs[kPastKey] == signature.inputs[kQuery]) return std::nullopt;
  return "a cache of another type than the query's is not supported";
}

constexpr Operator kOperators[] = {
    {"com.microsoft::GroupQueryAttention", 1, Types::Floats, kSink + 1, 3,
     "causal=1 do_rotary k_quant_type=NONE kv_cache_bit_width=0 kv_num_heads local_window_size "
     "multiRotaryCacheConcatOffset num_heads "
     "qk_norm_epsilon qk_output=0 rotary_interleaved scale sliding_window_cache=0 smooth_softmax softcap "
     "v_quant_type=NONE",
     lower_group_query_attention, decline_quantized_cache},
};

}  // namespace

Operators language_model_operators() { return kOperators; }

}  // namespace kiln
