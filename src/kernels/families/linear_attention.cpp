// Linear attention. The columns of a state do not interact, so a warp keeps 16 of them in registers from the first
// token to the last, and then writes them where it may have read them. They lie there as the rows of mma's sums.
//
// A few tokens are taken one by one. A prompt is taken in chunks on tensor cores. With G the running sum of a chunk's
// decays and S the state before it, token i adds k[i] u[i] to the state, where
//   u[i] = rate[i] (v[i] - exp(G[i]) k[i] S - sum over j < i of exp(G[i] - G[j]) (k[i] . k[j]) u[j])
//   out[i] = exp(G[i]) q[i] S + sum over j <= i of exp(G[i] - G[j]) (q[i] . k[j]) u[j]
#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <limits>

#include "base/format.hpp"
#include "base/integer.hpp"
#include "graph/access.hpp"
#include "kernels/expressions/expression_writer.hpp"
#include "kernels/families/families.hpp"
#include "kernels/frame/frame.hpp"
#include "kernels/loops/mma_loop.hpp"
#include "ptx/cooperation.hpp"
#include "ptx/mma.hpp"

namespace kiln {
namespace {

using ptx::Accumulators;
using ptx::Value;
using ptx::Values;

constexpr int kLaneAxis = 3;
constexpr int kWarpColumns = ptx::kMmaRows;
constexpr int kChunkTokens = 16;
constexpr int kChunkWarps = 4;
constexpr float kLargestHalf = 65504;
constexpr int kMostSingleTokens = 3;  // more are faster as a chunk

struct ScanShape {
  explicit ScanShape(const StepContext& context)
      : node(context.anchor()),
        attention(std::get<LinearAttention>(node.primitive)),
        heads(context.group().extents[kBatchAxis]),
        tokens(floor_div(context.group().extents[kRowAxis], attention.members)),
        key_size(static_cast<int>(attention.key_size)),
        columns(static_cast<int>(context.group().extents[kColumnAxis].constant())),
        key_tiles(static_cast<int>(ceil_div(key_size, ptx::kMmaColumns))) {}

  int column_blocks(int warps) const { return static_cast<int>(ceil_div(columns, warps * kWarpColumns)); }

  const Node& node;
  const LinearAttention& attention;
  Dim heads;
  Dim tokens;
  int key_size;
  int columns;
  int key_tiles;
};

Value add(const Value& a, const Value& b) { return a + b; }
Value exp_of(const Value& x) { return ptx::exp(x, ptx::Accuracy::Full); }

// A warp's part of one head: its state, and the way to the tokens and the results. A lane has two adjacent columns.
class StateStrip {
 public:
  StateStrip(Frame& frame, const ScanShape& shape, int warps)
      : frame_(frame),
        shape_(shape),
        state_(1, shape.key_tiles),
        is_whole_(shape.columns % (warps * kWarpColumns) == 0) {
    const Values block = frame.unflatten(index(ptx::block_index()), Shape{shape.heads, shape.column_blocks(warps)});
    head_ = block[0];
    column_ = (block[1] * warps + index(ptx::warp_index())) * kWarpColumns + index(Accumulators::row_of(0)) * 2;
  }

  const Accumulators& state() const { return state_; }
  Value index(const Value& value) const { return ptx::convert(value, frame_.index_type()).assume_natural(); }
  Value tokens() const { return frame_.size(shape_.tokens); }

  // Computes the primitive's expressions in vectors along one axis. Like an ExpressionWriter, it is for one scope.
  class Reader {
   public:
    Reader(const StateStrip& strip, int axis, int size, int lanes)
        : strip_(strip),
          axis_(axis),
          size_(size),
          lanes_(lanes),
          writer_(strip.frame_, kLaneAxis, lanes, strip.accuracy()) {}

    void preload(const Expr& expr, const Value& token, const Value& vector) {
      writer_.preload(expr.at(axes(0)), site(token, vector), ExpressionWriter::Sources::All);
    }
    Values vector(const Expr& expr, const Value& token, const Value& vector, int member = 0) {
      return writer_.evaluate(expr.at(axes(member)), site(token, vector));
    }
    // Two neighbours in a whole tile of keys. All tiles share one address.
    Values pair_in_tile(const Expr& expr, const Value& token, const Value& first, int tile, int member) {
      Index shifted = axes(member);
      shifted[axis_] =
          Dim::axis(2, ptx::kMmaColumns / lanes_) * lanes_ + Dim::axis(kLaneAxis, lanes_) + tile * ptx::kMmaColumns;
      Values values;
      for (int next = 0; next < 2; next += lanes_)
        std::ranges::copy(writer_.evaluate(expr.at(shifted), site(token, (first + next) / lanes_)),
                          std::back_inserter(values));
      return values;
    }
    // Two neighbours from an even place on. Where they may lie beyond the axis, they are zeros there.
    Values pair(const Expr& expr, const Value& token, const Value& first, bool may_exceed, int member = 0) {
      Values values;
      for (int next = 0; next < 2; next += lanes_) {
        const Value place = first + next;
        const Value held = may_exceed ? ptx::min(place, size_ - 1).assume_natural() : place;
        for (const Value& value : vector(expr, token, held / lanes_, member))
          values.push_back(may_exceed ? ptx::select(place < size_, value, 0.0F) : value);
      }
      return values;
    }
    void store(const Store& store, const Value& token, int member, const Value& vector, const Values& results,
               const Value& guard) {
      ExpressionWriter::Site own = site(token, vector);
      own.results = {results};
      writer_.store(at(store, axes(member)), own, guard);
    }
    int lanes() const { return lanes_; }

   private:
    Index axes(int member) const {
      const ScanShape& shape = strip_.shape_;
      const Index own = axes_of(Shape{shape.heads, shape.tokens, size_ / lanes_, lanes_});
      Index axes{own[0], own[1] * shape.attention.members + member, 0, 0};
      axes[axis_] = own[2] * lanes_ + own[kLaneAxis];
      return axes;
    }
    // Tokens beyond the last are the last.
    ExpressionWriter::Site site(const Value& token, const Value& vector) const {
      return {
          {strip_.head_, ptx::min(strip_.index(token), strip_.tokens() - 1).assume_natural(), strip_.index(vector)}};
    }

    const StateStrip& strip_;
    int axis_;
    int size_;
    int lanes_;
    ExpressionWriter writer_;
  };
  Reader along_keys(int lanes) const { return {*this, kDepthAxis, shape_.key_size, lanes}; }
  Reader along_columns() const { return {*this, kColumnAxis, shape_.columns, shape_.columns % 2 == 0 ? 2 : 1}; }

  Values values_of(Reader& columns, const Value& token) const {
    return columns.pair(shape_.attention.value, token, column_, !is_whole_);
  }

  void write(Reader& columns, const Value& token, int member, const Values& results, const Value& guard) const {
    for (int next = 0; next < 2; next += columns.lanes()) {
      const Value held = ptx::min(column_ + next, shape_.columns - 1).assume_natural();
      const Values own(results.begin() + next, results.begin() + next + columns.lanes());
      for (const Store& store : frame_.group().stores)
        columns.store(store, token, member, held / columns.lanes(), own, guard & has_column(next));
    }
  }

  void load_state() const {
    // It may be the present too, so it is never read as a constant.
    const ptx::Address past = frame_.reads(shape_.node.inputs[0]).in(ptx::Space::Global);
    for_each_vector(past, index(static_cast<int>(shape_.attention.slots) - 1),
                    [&](const ptx::Address& address, std::span<const ptx::Variable> own, const Value& exists) {
                      ptx::set_all(own, ptx::load_vector(address, state_type(), static_cast<int>(own.size()), exists));
                    });
  }

  void store_state(const Value& slot, bool as_zeros = false) const {
    for_each_vector(frame_.writes(shape_.node.outputs[1]), index(slot),
                    [&](const ptx::Address& address, std::span<const ptx::Variable> own, const Value& exists) {
                      const Values zeros(own.size(), Value::real(ptx::Type::F32, 0));
                      ptx::store_vector(address, state_type(), as_zeros ? zeros : ptx::get_all(own), exists);
                    });
  }

 private:
  ptx::Accuracy accuracy() const { return accuracy_for(frame_.context().graph(), frame_.group().stores); }
  DType state_type() const { return frame_.context().graph()[shape_.node.inputs[0]].type; }
  Value has_column(int next) const { return is_whole_ ? Value(true) : column_ < shape_.columns - next; }

  using VectorBody = std::function<void(const ptx::Address&, std::span<const ptx::Variable>, const Value& exists)>;
  void for_each_vector(const ptx::Address& states, const Value& slot, const VectorBody& body) const {
    const bool is_transposed = shape_.attention.is_transposed;
    const int key_pitch = is_transposed ? 1 : shape_.columns;
    const int column_pitch = is_transposed ? shape_.key_size : 1;
    const int own_keys = is_transposed && shape_.key_size % 2 == 0 ? 2 : 1;
    const int own_columns = !is_transposed && shape_.columns % 2 == 0 ? 2 : 1;
    const int bytes = size_of(state_type());
    const Value first_key = index(Accumulators::first_column());
    const ptx::Address first =
        states.element((slot * frame_.size(shape_.heads) + head_) * (shape_.key_size * shape_.columns) +
                           first_key * key_pitch + column_ * column_pitch,
                       bytes);
    for (int key = 0; key < 2 * shape_.key_tiles; key += own_keys) {
      const int further = Accumulators::further_column(key);
      const Value has_key =
          (key / 2 + 1) * ptx::kMmaColumns <= shape_.key_size ? Value(true) : first_key < shape_.key_size - further;
      for (int column = 0; column < 2; column += own_columns) {
        std::vector own{state_.at(column, key)};
        if (own_keys + own_columns > 2) own.push_back(state_.at(column + own_columns - 1, key + own_keys - 1));
        body(first + (further * key_pitch + column * column_pitch) * bytes, own, has_key & has_column(column));
      }
    }
  }

  Frame& frame_;
  const ScanShape& shape_;
  Accumulators state_;
  bool is_whole_;
  Value head_;
  Value column_;
};

// One token, in fp32. The four lanes that share a column each have a quarter of its keys.
void take_token(const StateStrip& strip, const ScanShape& shape, const Value& token, bool is_beside_chunks) {
  const LinearAttention& attention = shape.attention;
  const Accumulators& state = strip.state();
  StateStrip::Reader keys = strip.along_keys(shape.key_size % 2 == 0 ? 2 : 1);
  StateStrip::Reader columns = strip.along_columns();
  const auto own_part = [&](const Expr& expr, int member) {
    Values values;
    for (int tile = 0; tile < shape.key_tiles; ++tile) {
      const Value first = strip.index(Accumulators::first_column());
      const bool is_whole = (tile + 1) * ptx::kMmaColumns <= shape.key_size;
      std::ranges::copy(is_whole ? keys.pair_in_tile(expr, token, first, tile, member)
                                 : keys.pair(expr, token, first + tile * ptx::kMmaColumns, true, member),
                        std::back_inserter(values));
    }
    return values;
  };
  const auto dot = [&](int column, const Values& factors) {
    std::array<Value, 4> sums;  // apart, for shorter chains
    sums.fill(Value::real(ptx::Type::F32, 0));
    for (int key = 0; key < std::ssize(factors); ++key)
      sums[key % 4] = ptx::fma(state.at(column, key).get(), factors[key], sums[key % 4]);
    return ptx::reduce_lanes(ptx::fold(sums, add), add, 1, 4);
  };

  const Values key = own_part(attention.key, 0);
  const Values first_query = is_beside_chunks ? Values{} : own_part(attention.query, 0);
  const Values decays = own_part(apply(Op::Exp, attention.decay), 0);
  const Values values = strip.values_of(columns, token);
  const Value rate = keys.vector(attention.rate, token, 0)[0];
  for (const int column : {0, 1}) {
    for (int own = 0; own < std::ssize(key); ++own)
      state.at(column, own).set(state.at(column, own).get() * decays[own]);
    const Value update = rate * (attention.corrects ? values[column] - dot(column, key) : values[column]);
    for (int own = 0; own < std::ssize(key); ++own) {
      // What lies beyond the last key stays zero, whatever the update is.
      const int further = Accumulators::further_column(own);
      const Value sum = ptx::fma(key[own], update, state.at(column, own).get());
      const bool may_exceed = (own / 2 + 1) * ptx::kMmaColumns > shape.key_size;
      state.at(column, own)
          .set(may_exceed ? ptx::select(Accumulators::first_column() < shape.key_size - further, sum, 0.0F) : sum);
    }
  }
  // Beside the chunks' code there are no registers to load the query early, which a barrier of the warp prevents.
  if (is_beside_chunks) ptx::sync_warp();
  for (int member = 0; member < attention.members; ++member) {
    const Values query = member == 0 && !is_beside_chunks ? first_query : own_part(attention.query, member);
    strip.write(columns, token, member, {dot(0, query), dot(1, query)}, Accumulators::first_column() == 0);
  }
}

void take_tokens(const StateStrip& strip, const ScanShape& shape, const Value& first) {
  const auto last_slot = static_cast<int>(shape.attention.slots) - 1;
  ptx::for_range(first, strip.tokens(), 1, [&](const Value& token) {
    take_token(strip, shape, token.assume_natural(), !first.is_constant());
    const Value slot = token + (last_slot + 1) - strip.tokens();
    if (last_slot > 0) ptx::if_then((slot >= 0) & (slot < last_slot), [&] { strip.store_state(slot); });
  });
  if (last_slot == 0) return;
  ptx::for_range(strip.index(0), last_slot + 1 - ptx::max(strip.tokens(), 1), 1,
                 [&](const Value& slot) { strip.store_state(slot, true); });
}

// Two stages, each with the keys, the queries, G and the rates of a chunk. Then the two matrices of coefficients.
class ChunkScan {
 public:
  static constexpr int kGateBytes = kChunkTokens * 4;
  static constexpr int kMatrixPitch = 24 * 4;  // spreads the rows over the banks
  static constexpr int kMatrixBytes = kChunkTokens * kMatrixPitch;

  static ptx::SharedTile tile_for(const ScanShape& shape) { return {kChunkTokens, shape.key_tiles}; }
  static int stage_bytes(const ScanShape& shape) { return 2 * (tile_for(shape).bytes() + kGateBytes); }
  static int shared_bytes(const ScanShape& shape) { return 2 * (stage_bytes(shape) + kMatrixBytes); }

  ChunkScan(Frame& frame, const StateStrip& strip, const ScanShape& shape)
      : strip_(strip),
        shape_(shape),
        attention_(shape.attention),
        type_(attention_.operand_type),
        tile_(tile_for(shape)),
        stages_(frame.allocate(2 * stage_bytes(shape))),
        corrections_(frame.allocate(kMatrixBytes)),
        scores_(frame.allocate(kMatrixBytes)) {}

  // Counts the tokens that the warp has taken. It stops before a chunk that its products could not hold.
  void run(const ptx::Variable& taken) {
    StateStrip::Reader first_reader = strip_.along_keys(ptx::kMmaColumns);
    fill(first_reader, stages_, strip_.index(0));
    const ptx::Variable offset(0);
    ptx::for_range(strip_.index(0), strip_.tokens(), kChunkTokens, [&](const Value& first) {
      const Value current = offset.get();
      const Value next = stage_bytes(shape_) - current;
      offset.set(next);
      StateStrip::Reader reader = strip_.along_keys(ptx::kMmaColumns);
      preload(reader, first + kChunkTokens);
      take_chunk(stages_ + current, first, taken);
      fill(reader, stages_ + next, first + kChunkTokens);
    });
  }

 private:
  static constexpr int kThreads = kChunkWarps * ptx::kWarpSize;
  static constexpr int kOwnTokens = 4;  // of a lane

  ptx::Address queries(const ptx::Address& stage) const { return stage + tile_.bytes(); }
  ptx::Address decays(const ptx::Address& stage) const { return stage + 2 * tile_.bytes(); }
  ptx::Address rates(const ptx::Address& stage) const { return decays(stage) + kGateBytes; }
  static Value gate_token() { return ptx::lane_index() % kChunkTokens; }
  int steps() const { return shape_.key_tiles / ptx::kChunksPerStep; }

  using ChunkBody = std::function<void(const Value& row, const Value& chunk, const Value& exists)>;
  void for_each_own_chunk(const ChunkBody& body) const {
    const int count = kChunkTokens * shape_.key_tiles;
    for (int first = 0; first < count; first += kThreads) {
      const Value number = ptx::thread_index() + first;
      body(number / shape_.key_tiles, number % shape_.key_tiles,
           first + kThreads <= count ? Value(true) : number < count);
    }
  }

  void preload(StateStrip::Reader& reader, const Value& first) const {
    for_each_own_chunk([&](const Value& row, const Value& chunk, const Value&) {
      for (const Expr& expr : {attention_.key, attention_.query})
        reader.preload(expr, first + strip_.index(row), chunk);
    });
    for (const Expr& expr : {attention_.decay, attention_.rate})
      reader.preload(expr, first + strip_.index(gate_token()), 0);
  }

  // Tokens beyond the last are zeros, which change nothing.
  void fill(StateStrip::Reader& reader, const ptx::Address& stage, const Value& first) const {
    // The exponential of anything lower is zero too, and differences of infinities would be NaN.
    constexpr float kLowestDecay = -104;
    for_each_own_chunk([&](const Value& row, const Value& chunk, const Value& exists) {
      const Value token = first + strip_.index(row);
      for (const auto& [expr, tile] : {std::pair{attention_.key, stage}, std::pair{attention_.query, queries(stage)}}) {
        Values words = ptx::pack(reader.vector(expr, token, chunk), type_);
        for (Value& word : words) word = ptx::select(token < strip_.tokens(), word, 0U);
        ptx::store_words(tile_.at(tile, row, chunk), words, kChunkBytes, exists);
      }
    });
    const Value token = first + strip_.index(gate_token());
    const auto gate = [&](const Expr& expr) {
      return ptx::select(token < strip_.tokens(), reader.vector(expr, token, 0)[0], 0.0F);
    };
    const Value decay = ptx::max_or_nan(gate(attention_.decay), Value::real(ptx::Type::F32, kLowestDecay));
    const ptx::Prefix sums = ptx::scan_threads(decay, add, Value::real(ptx::Type::F32, 0), 1, kChunkTokens, stage);
    const Value writes = ptx::thread_index() < kChunkTokens;
    ptx::store(decays(stage).element(gate_token(), 4), DType::F32, sums.before + decay, writes);
    ptx::store(rates(stage).element(gate_token(), 4), DType::F32, gate(attention_.rate), writes);
    ptx::sync_block();
  }

  // The entries of a row of 16 that go with the lane's tokens.
  static Values own_entries(const ptx::Address& row) {
    const ptx::Address first = row.element(Accumulators::first_column(), 4);
    Values entries = ptx::load_vector(first, DType::F32, 2);
    for (const Value& entry : ptx::load_vector(first + ptx::kMmaColumns * 4, DType::F32, 2)) entries.push_back(entry);
    return entries;
  }

  // Each warp makes half of one matrix. The corrections are kept as [j, i], and the scores as [i, j].
  void make_coefficients(const ptx::Address& stage) const {
    const Value makes_scores = ptx::warp_index() >= 2;
    const Value first_j = ptx::warp_index() % 2 * ptx::kMmaColumns;
    const ptx::TilePlace left{tile_, stage + ptx::select(makes_scores, tile_.bytes(), 0), 0, 0};
    const Accumulators products(1, 1);
    for (int step = 0; step < steps(); ++step) {
      ptx::multiply(products, ptx::load_left(left, 1, step, type_),
                    ptx::load_right({tile_, stage, first_j, 0}, 1, step, type_), type_);
    }
    const auto gate = [](const ptx::Address& gates, const Value& token) {
      return ptx::load(gates.element(token, 4), DType::F32);
    };
    for (const int own_row : {0, 1}) {
      for (const int next : {0, 1}) {
        const Value i = Accumulators::row_of(own_row);
        const Value j = first_j + Accumulators::first_column() + next;
        const Value entry = products.at(own_row, next).get() * exp_of(gate(decays(stage), i) - gate(decays(stage), j));
        ptx::store(scores_ + (i * kMatrixPitch + j * 4), DType::F32, ptx::select(j <= i, entry, 0.0F), makes_scores);
        ptx::store(corrections_ + (j * kMatrixPitch + i * 4), DType::F32,
                   ptx::select(j < i, entry * gate(rates(stage), i), 0.0F), ~makes_scores);
      }
    }
  }

  // Forward substitution: once u[j] is final, its lane gives it to the three that have the other tokens.
  void correct(const Accumulators& updates) const {
    for (int j = 0; j + 1 < kChunkTokens; ++j) {
      const Values coefficients = own_entries(corrections_ + j * kMatrixPitch);
      const int half = j / ptx::kMmaColumns;
      for (const int column : {0, 1}) {
        const Value known = ptx::shuffle(updates.at(column, 2 * half + j % 2).get(),
                                         ptx::lane_index() / 4 * 4 + j % ptx::kMmaColumns / 2);
        for (int own = 2 * half; own < kOwnTokens; ++own)
          updates.at(column, own).set(updates.at(column, own).get() - coefficients[own] * known);
      }
    }
  }

  void take_chunk(const ptx::Address& stage, const Value& first, const ptx::Variable& taken) const {
    const Accumulators& state = strip_.state();
    StateStrip::Reader columns = strip_.along_columns();
    Values tokens;
    std::vector<Values> values;
    for (int own = 0; own < kOwnTokens; ++own) {
      tokens.push_back(first + strip_.index(Accumulators::first_column()) + Accumulators::further_column(own));
      values.push_back(strip_.values_of(columns, tokens.back()));
    }
    make_coefficients(stage);
    const Accumulators updates(1, 2);
    const Accumulators results(1, 2);
    for (int step = 0; step < steps(); ++step) {
      const Values left = ptx::as_left(state, step, type_);
      if (attention_.corrects)
        ptx::multiply(updates, left, ptx::load_right({tile_, stage, 0, 0}, 2, step, type_), type_);
      ptx::multiply(results, left, ptx::load_right({tile_, queries(stage), 0, 0}, 2, step, type_), type_);
    }
    ptx::sync_block();

    const Values own_decays = own_entries(decays(stage));
    const Values own_rates = own_entries(rates(stage));
    for_each_sum(updates, [&](const Value& recalled, int column, int own) {
      return own_rates[own] * (values[own][column] - exp_of(own_decays[own]) * recalled);
    });
    if (attention_.corrects) correct(updates);

    for_each_sum(results, [&](const Value& result, int, int own) { return result * exp_of(own_decays[own]); });

    add_scores(updates, results);

    // In these products a NaN reaches earlier tokens, and a large update or score overflows. The token loop then takes
    // over.
    const float largest = type_ == DType::F16 ? kLargestHalf : std::numeric_limits<float>::max();
    Value is_moderate = true;
    for (const ptx::Variable& update : updates.all()) is_moderate = is_moderate & (ptx::abs(update.get()) <= largest);
    for (const ptx::Variable& result : results.all())
      is_moderate = is_moderate & (ptx::abs(result.get()) <= std::numeric_limits<float>::max());
    ptx::if_then((ptx::ballot(~is_moderate) == 0) & (taken.get() == first), [&] {
      finish_chunk(stage, columns, tokens, updates, results);
      taken.set(first + kChunkTokens);
    });
  }

  static void for_each_sum(const Accumulators& sums, const std::function<Value(const Value&, int, int)>& next) {
    for (int own = 0; own < kOwnTokens; ++own) {
      for (const int column : {0, 1}) sums.at(column, own).set(next(sums.at(column, own).get(), column, own));
    }
  }

  void add_scores(const Accumulators& updates, const Accumulators& results) const {
    Values scores;
    for (const int own_row : {0, 1}) {
      for (const Value& word : ptx::pack(own_entries(scores_ + Accumulators::row_of(own_row) * kMatrixPitch), type_))
        scores.push_back(word);
    }
    ptx::multiply(results, ptx::as_left(updates, 0, type_), scores, type_);
  }

  // Writes the results, and adds the updates to the state.
  void finish_chunk(const ptx::Address& stage, StateStrip::Reader columns, const Values& tokens,
                    const Accumulators& updates, const Accumulators& results) const {
    const Accumulators& state = strip_.state();
    const Values own_decays = own_entries(decays(stage));
    for (int own = 0; own < kOwnTokens; ++own) {
      strip_.write(columns, tokens[own], 0, {results.at(0, own).get(), results.at(1, own).get()},
                   tokens[own] < strip_.tokens());
    }

    const Value whole_decay = ptx::load(decays(stage) + (kChunkTokens - 1) * 4, DType::F32);
    for_each_sum(updates,
                 [&](const Value& update, int, int own) { return update * exp_of(whole_decay - own_decays[own]); });
    const Value factor = exp_of(whole_decay);
    for (const ptx::Variable& element : state.all()) element.set(element.get() * factor);
    ptx::multiply(state, ptx::as_left(updates, 0, type_),
                  ptx::load_right_transposed({tile_, stage, 0, 0}, shape_.key_tiles, 0, type_), type_);
  }

  const StateStrip& strip_;
  const ScanShape& shape_;
  const LinearAttention& attention_;
  DType type_;
  ptx::SharedTile tile_;
  ptx::Address stages_;
  ptx::Address corrections_;
  ptx::Address scores_;
};

bool can_take_chunks(const ScanShape& shape, const Target& target) {
  constexpr int kLargestKey = 256;
  const LinearAttention& attention = shape.attention;
  const DType type = attention.operand_type;
  return target.tensor_cores && (type == DType::F16 || (type == DType::BF16 && target.has_bf16_and_tf32())) &&
         attention.members == 1 && attention.slots == 1 && !attention.decay.uses_axis(kDepthAxis) &&
         shape.key_size % (ptx::kChunksPerStep * ptx::kMmaColumns) == 0 && shape.key_size <= kLargestKey &&
         shape.tokens.range().max > kMostSingleTokens &&
         ChunkScan::shared_bytes(shape) <= target.shared_bytes_per_block;
}

Resources resources_of(const LinearAttentionConfig& config, const ScanShape& shape, const StepContext& context) {
  constexpr double kChunkInstructions = 600;
  const double own_state = 4.0 * shape.key_tiles;
  const int columns = config.warps * kWarpColumns;
  const int bytes = size_of(shape.attention.operand_type);
  const double token_bytes = 2.0 * (shape.key_size + columns) * bytes;
  const double state_bytes = 2.0 * shape.key_size * columns * size_of(context.graph()[shape.node.inputs[0]].type);

  Resources resources = context.footprint();
  resources.blocks = context.count(shape.heads) * shape.column_blocks(config.warps);
  resources.threads = config.warps * ptx::kWarpSize;
  resources.registers = std::min(8 * shape.key_tiles + 56, 255);
  resources.once = {.instructions = config.warps * 4 * own_state,
                    .global_bytes = state_bytes,
                    .global_lines = state_bytes / kLineBytes,
                    .trips = 1};
  if (config.has_chunks) {
    const DType type = shape.attention.operand_type;
    resources.shared_bytes = ChunkScan::shared_bytes(shape);
    resources.multiplier = multiplier_for(type);
    resources.turns = std::ceil(context.count(shape.tokens) / kChunkTokens);
    resources.turn = work_of_steps(config.warps * (shape.key_tiles * 7 / 2.0 + 2), 1, 1, type, context.target()) +
                     Work{.instructions = config.warps * (kChunkInstructions + 2 * own_state),
                          .global_bytes = kChunkTokens * token_bytes,
                          .global_lines = kChunkTokens * token_bytes / kLineBytes,
                          .barriers = 2,
                          .shuffles = kChunkTokens};
  } else {
    resources.turns = context.count(shape.tokens);
    resources.turn = {.multiply_adds = 4 * own_state * resources.threads,
                      .instructions = config.warps * 6 * own_state,
                      .global_bytes = token_bytes,
                      .global_lines = token_bytes / kLineBytes,
                      .trips = 1,
                      .shuffles = 4};
  }
  return resources;
}

}  // namespace

std::vector<Tactic> linear_attention_tactics(const StepContext& context) {
  const ScanShape shape(context);
  const LinearAttentionConfig config = can_take_chunks(shape, context.target())
                                           ? LinearAttentionConfig{kChunkWarps, true}
                                           : LinearAttentionConfig{2, false};
  return {{config, resources_of(config, shape, context)}};
}

TacticName describe(const LinearAttentionConfig& config) { return {config.has_chunks ? "chunks" : "tokens"}; }

void generate(const LinearAttentionConfig& config, const Resources& resources, StepContext& context) {
  const ScanShape shape(context);
  Frame frame(context, resources);
  const StateStrip strip(frame, shape, config.warps);
  Frame::wait_for_previous_kernel();
  strip.load_state();
  const ptx::Variable taken(strip.index(0));
  if (config.has_chunks)
    ptx::if_then(strip.tokens() > kMostSingleTokens, [&] { ChunkScan(frame, strip, shape).run(taken); });
  take_tokens(strip, shape, config.has_chunks ? taken.get() : strip.index(0));
  strip.store_state(static_cast<int>(shape.attention.slots) - 1);
  frame.finish("linear_attention", {shape.heads * shape.column_blocks(config.warps), 1, 1});
}

}  // namespace kiln
