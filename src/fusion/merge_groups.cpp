#include <algorithm>
#include <set>
#include <utility>

#include "fusion/chains.hpp"
#include "fusion/fusion.hpp"
#include "fusion/merges.hpp"
#include "fusion/overlapped.hpp"
#include "kernels/loops/stencil.hpp"
#include "kernels/sinks/channel_partials.hpp"
#include "passes/editing.hpp"

namespace kiln {
namespace {

// A merge that leaves the tuner fewer tactics to choose from must gain clearly.
constexpr double kLeastGain = 0.92;
constexpr int kSiblingReach = 4;  // in groups

bool reads_back(const Graph& graph, const Group& group) {
  return std::holds_alternative<ReadBack>(graph.nodes[group.anchors[0]].primitive);
}

class Merger {
 public:
  Merger(const Graph& graph, std::vector<Group>& groups, const KernelSettings& settings, Rankings& rankings)
      : graph_(graph),
        groups_(groups),
        settings_(settings),
        rankings_(rankings),
        is_output_(find_outputs(graph)),
        readers_(graph.values.size()),
        writers_(graph.values.size()) {
    for (int number = 0; number < std::ssize(groups); ++number) {
      note(number);
      stages_.push_back((number == 0 ? 0 : stages_.back()) + (reads_back(graph, groups[number]) ? 1 : 0));
    }
  }

  void run() {
    const auto count = static_cast<int>(groups_.size());
    // A reduction may have been left whole for this merge, so no other must come in its way.
    for (int rows = 0; rows < count; ++rows) {
      if (const int product = groups_[rows].kind == Group::Kind::Rows ? last_source_of(rows) : -1; product >= 0)
        try_merge(product, rows, with_column_statistics);
    }
    for (int second = 0; second < count; ++second) {
      for (int first = std::max(second - kSiblingReach, 0); first < second && is_live(second); ++first)
        try_merge(first, second, with_sibling_product);
    }
    for (int source = 0; source < count; ++source) try_computed_left(source, Prologues::Cheap);
    for (int rows = 0; rows < count; ++rows) {
      if (const int product = groups_[rows].kind == Group::Kind::Rows ? last_source_of(rows) : -1; product >= 0)
        try_merge(product, rows, with_row_statistics);
    }
    for (int first = 0; settings_.specialized && first < count; ++first) try_overlapped(first);
    for (int first = 0; settings_.specialized && first < count; ++first) try_chain(first);
    for (int source = 0; settings_.specialized && source < count; ++source) try_computed_left(source, Prologues::All);
    for (int rows = 0; settings_.specialized && rows < count; ++rows) try_computed_elements(rows);
    for (int second = 1; settings_.specialized && second < count; ++second) {
      for (int first = std::max(second - kSiblingReach, 0); first < second; ++first) {
        try_merge(first, second, with_sibling_map, Misses::Ignored);
        try_merge(first, second, with_sibling_rows);
      }
    }
    std::erase_if(groups_, [](const Group& group) { return group.nodes.empty(); });
  }

 private:
  bool is_live(int number) const { return !groups_[number].nodes.empty(); }

  void note(int number) {
    for (const ValueId id : values_read_by(graph_, groups_[number])) readers_[id].insert(number);
    for (const ValueId id : values_written_by(graph_, groups_[number])) writers_[id].insert(number);
  }

  void remove(int number) {
    for (const ValueId id : values_read_by(graph_, groups_[number])) readers_[id].erase(number);
    for (const ValueId id : values_written_by(graph_, groups_[number])) writers_[id].erase(number);
    groups_[number] = {Group::Kind::Pointwise};
  }

  void replace(int number, Group group) {
    remove(number);
    groups_[number] = std::move(group);
    note(number);
  }

  int last_source_of(int number) const {
    int last = -1;
    for (const ValueId id : values_read_by(graph_, groups_[number])) {
      for (const int writer : writers_[id]) last = std::max(last, writer);
    }
    return last;
  }

  const Ranking& ranking_of(const Group& group) { return rankings_.of(*pose(graph_, group, settings_).problem); }

  // A larger kernel seems to miss L2 more often, though its parts would drive out each other's data just as much.
  enum class Misses : uint8_t { AsEstimated, Ignored };

  double microseconds_of(const Ranking& ranking, Misses misses) const {
    const RankedTactic& best = ranking.tactics[0];
    return misses == Misses::Ignored ? estimate(best.tactic.resources, rankings_.target().machine, 0.0).microseconds
                                     : best.estimate.microseconds;
  }

  // The microseconds that a merge saves, if any. The rules for tactics can make it outweigh all others.
  double gain_of(const std::vector<Group>& merged, const std::vector<int>& parts, Misses misses = Misses::AsEstimated) {
    constexpr double kForced = 1e12;
    double before = 0;
    double after = 0;
    bool matches_filter = false;
    std::set<size_t> families;
    bool narrows_choice = false;
    const bool part_is_disabled =
        std::ranges::any_of(parts, [&](int part) { return ranking_of(groups_[part]).is_all_disabled; });
    for (const Group& group : merged) {
      const Ranking& ranking = ranking_of(group);
      if (ranking.tactics.empty() || (ranking.is_all_disabled && !part_is_disabled)) return 0;
      after += microseconds_of(ranking, misses);
      families.insert(ranking.tactics[0].tactic.config.index());
      const bool takes_statistics =
          (group.runs_anchors() || group.columns) && group.anchors.size() == 1 && !group.reductions.empty();
      narrows_choice = narrows_choice || group.kind == Group::Kind::Chain || group.patch || takes_statistics;
      matches_filter = matches_filter || ranking.matches_filter;
    }
    bool parts_match_filter = false;
    for (const int part : parts) {
      const Ranking& ranking = ranking_of(groups_[part]);
      if (ranking.tactics.empty()) return kForced;
      before += microseconds_of(ranking, misses);
      parts_match_filter = parts_match_filter || ranking.matches_filter;
      const bool is_product = groups_[part].kind == merged.front().kind;
      narrows_choice = narrows_choice || (is_product && !families.contains(ranking.tactics[0].tactic.config.index()));
    }
    if (matches_filter != parts_match_filter) return matches_filter ? kForced * static_cast<double>(parts.size()) : 0;
    return std::max((narrows_choice ? kLeastGain : 1) * before - after, 0.0);
  }

  static bool is_among(int number, const std::vector<int>& parts) { return std::ranges::count(parts, number) > 0; }

  bool is_read_only_by(const Store& store, const std::vector<int>& parts) const {
    return !is_output_[store.value] &&
           std::ranges::all_of(readers_[store.value], [&](int reader) { return is_among(reader, parts); });
  }

  // The first of the parts in whose place the merged group can run.
  std::optional<int> place_for(const Group& merged, const std::vector<int>& parts) const {
    if (stages_[parts.front()] != stages_[parts.back()]) return std::nullopt;
    int last_source = -1;
    auto first_reader = static_cast<int>(groups_.size());
    for (const ValueId id : values_read_by(graph_, merged)) {
      for (const int writer : writers_[id])
        last_source = is_among(writer, parts) ? last_source : std::max(last_source, writer);
    }
    for (const ValueId id : values_written_by(graph_, merged)) {
      for (const int reader : readers_[id])
        first_reader = is_among(reader, parts) ? first_reader : std::min(first_reader, reader);
    }
    const auto place = std::ranges::find_if(parts, [&](int part) { return last_source < part && part < first_reader; });
    return place == parts.end() ? std::nullopt : std::optional(*place);
  }

  struct Proposal {
    Group merged;
    std::vector<int> parts;  // in order
    int place = -1;
    double gain = 0;
  };

  Proposal propose(Group merged, const std::vector<int>& parts, Misses misses = Misses::AsEstimated) {
    // What is stored to an extreme is not its value, so it must not be handed on.
    const auto is_extreme = [&](const Store& store) { return graph_[store.value].extreme.has_value(); };
    if (std::ranges::any_of(parts, [&](int part) { return std::ranges::any_of(groups_[part].stores, is_extreme); }))
      return {};
    drop_stores(graph_, merged, [&](const Store& store) { return is_read_only_by(store, parts); });
    drop_padding(merged);
    const std::optional<int> place = stores_of(std::as_const(merged)).empty() ? std::nullopt : place_for(merged, parts);
    const double gain = place ? gain_of({merged}, parts, misses) : 0;
    return {std::move(merged), parts, place.value_or(-1), gain};
  }

  void accept(Proposal proposal) {
    std::vector<ValueId> written;
    for (const int part : proposal.parts) {
      for (const Store& store : groups_[part].stores) written.push_back(store.value);
      remove(part);
    }
    replace(proposal.place, std::move(proposal.merged));
    for (const ValueId id : written) drop_if_unread(id);
  }

  // Another group may write a piece of it, such as its padding.
  void drop_if_unread(ValueId id) {
    if (is_output_[id] || !readers_[id].empty()) return;
    for (const int writer : std::set(writers_[id])) {
      if (groups_[writer].kind == Group::Kind::Pointwise && groups_[writer].stores.size() == 1) remove(writer);
    }
  }

  using Merge = std::optional<Group> (*)(const Graph&, const Group&, const Group&);

  // Gives the place of the second group's work.
  int try_merge(int first, int second, Merge merge, Misses misses = Misses::AsEstimated) {
    if (!is_live(first) || groups_[second].stores.empty()) return second;
    std::optional<Group> merged = merge(graph_, groups_[first], groups_[second]);
    if (!merged) return second;
    Proposal proposal = propose(std::move(*merged), {first, second}, misses);
    if (proposal.gain == 0) return second;
    const int place = proposal.place;
    accept(std::move(proposal));
    return place;
  }

  void try_computed_elements(int rows) {
    if (groups_[rows].kind != Group::Kind::Rows) return;
    for (const ValueId id : values_read_by(graph_, groups_[rows])) {
      if (writers_[id].size() == 1)
        rows = try_merge(*writers_[id].begin(), rows, with_computed_elements, Misses::Ignored);
    }
  }

  // Adds the next group that reads from a chain and can join it, with its sibling if it has one.
  std::optional<Group> lengthened(const Group& chain, std::vector<int>& parts) const {
    std::set<int> readers;
    for (const Store& store : chain.stores)
      readers.insert(readers_[store.value].upper_bound(parts.back()), readers_[store.value].end());
    if (readers.empty() || chain.patch ||
        std::ranges::any_of(readers, [&](int reader) { return groups_[reader].patch.has_value(); }))
      return std::nullopt;
    const int next = *readers.begin();
    const int sibling = readers.size() > 1 ? *std::next(readers.begin()) : next;
    const std::optional<Group> pair =
        sibling == next ? std::nullopt : with_sibling_product(graph_, groups_[next], groups_[sibling]);
    parts.push_back(next);
    if (pair) parts.push_back(sibling);
    const bool is_unread =
        std::ranges::all_of(chain.stores, [&](const Store& store) { return is_read_only_by(store, parts); });
    for (const Padding padding : {Padding::Kept, Padding::Dropped}) {
      const std::optional<Group> rest = as_chain_after(graph_, pair.value_or(groups_[next]), chain, padding);
      if (!rest) break;
      if (std::optional<Group> longer = chained(graph_, chain, *rest, is_unread ? Stores::Unread : Stores::Read))
        return longer;
    }
    return std::nullopt;
  }

  // A long chain may pay where its beginning alone does not.
  void try_chain(int first) {
    Proposal best;
    std::vector<int> parts{first};
    for (auto chain = lengthened(groups_[first], parts); chain; chain = lengthened(*chain, parts)) {
      // It is no chain until a product follows, which only a map before a norm is worth waiting for.
      if (chain->anchors.empty()) {
        if (groups_[first].kind == Group::Kind::Pointwise) continue;
        return;
      }
      if (Proposal proposal = propose(*chain, parts); proposal.gain > best.gain) best = std::move(proposal);
    }
    if (best.gain > 0) accept(std::move(best));
  }

  // The reader is a convolution, or a stencil with the product after it. Those two alone may make a better chain.
  void try_overlapped(int producer) {
    if (groups_[producer].stores.size() != 1) return;
    const ValueId image = groups_[producer].stores[0].value;
    if (is_output_[image] || readers_[image].size() != 1 || writers_[image].size() != 1) return;
    std::vector<int> parts{*readers_[image].begin()};
    const Group& reader = groups_[parts[0]];
    const std::optional<Group> consumer = reader.kind == Group::Kind::Rows ? lengthened(reader, parts) : reader;
    std::optional<Group> merged = consumer ? overlapped(graph_, groups_[producer], *consumer) : std::nullopt;
    if (!merged || merged->anchors.empty()) return;
    const double rival = parts.size() > 1 ? propose(*consumer, parts).gain : 0;
    parts.insert(parts.begin(), producer);
    if (Proposal proposal = propose(std::move(*merged), parts); proposal.gain > rival) accept(std::move(proposal));
  }

  // With whole rows in a block, a left operand is computed only once. So the two merges may pay where neither does.
  void try_with_statistics(const Group& merged, int source, int product) {
    if (merged.stores.empty()) return;
    const std::set<int>& readers = readers_[merged.stores.back().value];
    if (readers.empty()) return;
    const int rows = *readers.begin();
    std::optional<Group> whole = with_row_statistics(graph_, merged, groups_[rows]);
    if (!whole) return;
    if (Proposal proposal = propose(std::move(*whole), {source, product, rows}); proposal.gain > 0)
      accept(std::move(proposal));
  }

  // A tiled product of floats computes its left operand again for each tile of columns, so statistics in the producer
  // and chains come first.
  enum class Prologues : uint8_t { Cheap, All };

  bool repeats_left_operand(const Group& product) {
    const std::vector<RankedTactic>& tactics = ranking_of(product).tactics;
    const MmaConfig* config = tactics.empty() ? nullptr : std::get_if<MmaConfig>(&tactics[0].tactic.config);
    return config && config->computes;
  }

  // Every reader repeats the source's work, and the source goes.
  void try_computed_left(int source, Prologues prologues) {
    if (groups_[source].stores.size() != 1) return;
    const ValueId value = groups_[source].stores[0].value;
    std::vector<int> parts(readers_[value].begin(), readers_[value].end());
    if (is_output_[value] || graph_[value].extreme || parts.empty()) return;
    std::vector<Group> merged;
    for (const int reader : parts) {
      std::optional<Group> product = with_computed_left(graph_, groups_[source], groups_[reader]);
      if (!product || std::ranges::count(values_read_by(graph_, *product), value) > 0) return;
      if (prologues == Prologues::Cheap && repeats_left_operand(*product)) return;
      merged.push_back(std::move(*product));
    }
    parts.push_back(source);
    if (gain_of(merged, parts) == 0) {
      if (merged.size() == 1) try_with_statistics(merged[0], source, parts[0]);
      return;
    }
    remove(source);
    for (size_t number = 0; number < merged.size(); ++number) replace(parts[number], std::move(merged[number]));
  }

  const Graph& graph_;
  std::vector<Group>& groups_;
  const KernelSettings& settings_;
  Rankings& rankings_;
  std::vector<bool> is_output_;
  std::vector<std::set<int>> readers_;  // groups, by value
  std::vector<std::set<int>> writers_;  // several for a concatenation
  std::vector<int> stages_;             // by group: the waits for the host before it
};

// Without strips, a stencil's block has so few pixels of a wide image that its parts of the statistics outweigh them.
bool spares_traffic(const Group& merged, bool specialized) {
  constexpr int64_t kMostChannelsWithoutStrips = 64;
  constexpr int kWidestLanes = 8;
  if (merged.runs_anchors()) return true;
  std::vector<RowConfig> configs = specialized ? stencil_configs(merged, kWidestLanes) : std::vector<RowConfig>{};
  if (merged.columns->width.constant() <= kMostChannelsWithoutStrips) configs.push_back({kWidestLanes, 1, 128});
  return std::ranges::any_of(configs, [&](const RowConfig& config) { return suits_channel_partials(merged, config); });
}

}  // namespace

std::function<bool(const Group&)> test_for_column_statistics(const Graph& graph, const KernelSettings& settings) {
  return [graph, &settings, groups = std::vector<Group>()](const Group& rows) mutable {
    if (groups.empty()) groups = form_groups(graph, true, *settings.typical);
    const std::vector<ValueId> sources = values_read_by(graph, rows);
    const auto product = std::ranges::find_if(groups, [&](const Group& group) {
      return sources.size() == 1 && std::ranges::count(group.stores, sources[0], &Store::value) > 0;
    });
    if (product == groups.end()) return false;
    bool is_after_wait = false;
    for (const Group& later : std::span(product + 1, groups.end())) {
      if (is_after_wait && std::ranges::count(values_read_by(graph, later), sources[0]) > 0) return false;
      is_after_wait = is_after_wait || reads_back(graph, later);
    }
    std::optional<Group> merged = with_column_statistics(graph, *product, rows);
    if (!merged || !spares_traffic(*merged, settings.specialized)) return false;
    *product = std::move(*merged);  // it can take no more, unless they are of the same images
    return true;
  };
}

void merge_groups(const Graph& graph, std::vector<Group>& groups, const KernelSettings& settings, Rankings& rankings) {
  Merger(graph, groups, settings, rankings).run();
}

}  // namespace kiln
