// The order in which a graph's nodes run, and which of them may overlap on hardware.
#include <algorithm>

#include "sim/driver/work.hpp"

namespace kiln::sim {

struct Schedule {
  struct Step {
    u32 node;
    std::vector<Dependency> dependencies;
    // By node.
    std::vector<bool> ancestors;
    bool has_rival = false;
  };
  std::vector<Step> steps;
};

namespace {

// A seeded choice among the nodes that are ready, so that a missing edge changes results as well.
std::vector<u32> random_order(const Graph& graph) {
  std::vector<std::vector<u32>> successors(graph.nodes.size());
  std::vector<size_t> missing;
  std::vector<u32> ready;
  for (u32 node = 0; node < graph.nodes.size(); ++node) {
    for (const Dependency dependency : graph.nodes[node].dependencies) successors[dependency.node].push_back(node);
    if (missing.emplace_back(graph.nodes[node].dependencies.size()) == 0) ready.push_back(node);
  }
  Random random(driver().settings.seed);
  std::vector<u32> order;
  while (!ready.empty()) {
    std::swap(ready[random.below(ready.size())], ready.back());
    order.push_back(ready.back());
    ready.pop_back();
    for (const u32 successor : successors[order.back()]) {
      if (--missing[successor] == 0) ready.push_back(successor);
    }
  }
  check_argument(order.size() == graph.nodes.size(), "the graph has a cycle");
  return order;
}

// The overlaps of the programmatic predecessors, less what a full edge has already waited for.
Footprints overlap_before(const Schedule::Step& step, const Work& graph, const std::vector<Footprints>& overlaps,
                          const std::vector<std::shared_ptr<const Footprint>>& footprints) {
  Footprints overlap;
  for (const auto [node, programmatic] : step.dependencies) {
    if (programmatic) overlap.insert(overlap.end(), overlaps[node].begin(), overlaps[node].end());
  }
  for (const auto [node, programmatic] : step.dependencies) {
    if (programmatic || overlap.empty()) continue;
    const auto& steps = graph.schedule->steps;
    const auto full =
        std::find_if(steps.begin(), steps.end(), [wanted = node](const auto& s) { return s.node == wanted; });
    for (size_t other = 0; other < footprints.size(); ++other) {
      if (other == node || full->ancestors[other]) std::erase(overlap, footprints[other]);
    }
  }
  return overlap;
}

// To the graph around it, a child graph has one footprint.
Outcome execute_child(const Work& child, const Rivals& rivals) {
  Outcome outcome;
  for (const auto& part : execute_graph(child, rivals)) {
    if (!outcome.footprint) outcome.footprint = std::make_shared<Footprint>(Footprint{"a child graph"});
    for (const auto& [number, page] : part->pages) {
      auto& merged = outcome.footprint->pages[number];
      if (!merged) merged = std::make_unique<Footprint::Page>();
      for (size_t access = 0; access < page->bits.size(); ++access) {
        auto& bits = merged->bits[access];
        std::transform(bits.begin(), bits.end(), page->bits[access].begin(), bits.begin(), std::bit_or<>());
      }
    }
  }
  return outcome;
}

}  // namespace

std::shared_ptr<const Schedule> schedule_graph(const Graph& graph) {
  auto schedule = std::make_shared<Schedule>();
  std::vector<Schedule::Step>& steps = schedule->steps;
  std::vector<size_t> positions(graph.nodes.size());
  for (const u32 node : random_order(graph)) {
    Schedule::Step step{node, graph.nodes[node].dependencies, std::vector<bool>(graph.nodes.size())};
    for (const Dependency dependency : step.dependencies) {
      Schedule::Step& parent = steps[positions[dependency.node]];
      parent.has_rival |= dependency.programmatic;
      step.ancestors[parent.node] = true;
      for (size_t other = 0; other < graph.nodes.size(); ++other) {
        if (parent.ancestors[other]) step.ancestors[other] = true;
      }
    }
    for (Schedule::Step& earlier : steps) earlier.has_rival |= !step.ancestors[earlier.node];
    positions[node] = steps.size();
    steps.push_back(std::move(step));
  }
  return schedule;
}

Footprints execute_graph(const Work& work, const Rivals& outside) {
  Footprints footprints(work.nodes.size());
  std::vector<Footprints> overlaps(work.nodes.size());
  std::vector<u32> recorded;
  for (const Schedule::Step& step : work.schedule->steps) {
    Rivals rivals{outside.unordered, overlap_before(step, work, overlaps, footprints),
                  outside.record || step.has_rival};
    if (!work.nodes[step.node]) {
      overlaps[step.node] = rivals.until_wait;
      continue;
    }
    for (const u32 earlier : recorded) {
      if (!step.ancestors[earlier]) rivals.unordered.push_back(footprints[earlier]);
    }
    const Work& node = *work.nodes[step.node];
    const Outcome outcome = node.kind == Work::Kind::Graph ? execute_child(node, rivals) : execute(node, rivals);
    footprints[step.node] = outcome.footprint;
    overlaps[step.node] = overlap_after(outcome, rivals.until_wait);
    if (outcome.footprint) recorded.push_back(step.node);
  }
  std::erase(footprints, nullptr);
  return outside.record ? footprints : Footprints{};
}

}  // namespace kiln::sim
