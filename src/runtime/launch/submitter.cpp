#include "runtime/launch/submitter.hpp"

#include <algorithm>
#include <limits>

#include "base/error.hpp"

namespace kiln {
namespace {

// While most calls change from run to run, they form short segments, and the GPU runs one as the host patches the next.
// The first is the shortest, since the GPU idles until it has been patched.
constexpr int kCallsOfFirstSegment = 7;
constexpr int kCallsPerSegment = 13;
constexpr int kRunsUntilNewForm = 6;

}  // namespace

Submitter::Submitter(CommandList commands, SubmitOptions options)
    : list_(std::move(commands)), options_(std::move(options)), queues_(1), queue_of_lane_(list_.kernel_lanes() + 1) {
  for (int lane = 1; lane < list_.kernel_lanes() && lane <= std::ssize(options_.aux_streams); ++lane)
    queue_of_lane_[lane] = queue_for(options_.aux_streams[lane - 1]);
  if (options_.upload_stream) queue_of_lane_.back() = queue_for(options_.upload_stream);
  if (queues_.size() > 1) started_ = make_event();
  cut_into_segments();
}

int Submitter::queue_for(CUstream stream) {
  auto queue = std::ranges::find(queues_, stream, &Queue::stream);
  if (queue == queues_.end()) queue = queues_.insert(queue, {stream, make_event()});
  return static_cast<int>(queue - queues_.begin());
}

// A queue runs in order, so of each other queue's commands only the latest needs a wait, and only once.
std::vector<std::vector<int>> Submitter::find_waits_between_queues() const {
  std::vector<std::vector<int>> waits(list_.size());
  std::vector<std::vector<int>> awaited(queues_.size(), std::vector<int>(queues_.size(), -1));
  for (int number = 0; queues_.size() > 1 && number < list_.size(); ++number) {
    const int own = queue_of_lane_[list_[number].lane];
    std::vector<int> others = list_[number].waits;
    std::ranges::sort(others, std::greater{});
    for (const int other : others) {
      const int queue = queue_of_lane_[list_[other].lane];
      if (queue != own && other > awaited[own][queue]) waits[number].push_back(awaited[own][queue] = other);
    }
  }
  return waits;
}

void Submitter::cut_into_segments() {
  const std::vector<std::vector<int>> waits = find_waits_between_queues();
  std::vector<bool> is_awaited(list_.size());
  for (const std::vector<int>& others : waits) {
    for (const int other : others) is_awaited[other] = true;
  }
  std::vector<bool> follows_cut(list_.size());
  for (const int call : cuts_) follows_cut[list_.boundary_at(call)] = true;
  std::vector<Segment> segments;
  std::vector<Place> places(list_.size());
  std::vector<int> open(queues_.size(), -1);
  int room = 0;
  for (int number = 0; number < list_.size(); ++number) {
    const Command& command = list_[number];
    const int queue = queue_of_lane_[command.lane];
    const bool suits_graph = command.call && (options_.captures_custom_calls || !command.call->launcher);
    if (follows_cut[number]) std::ranges::fill(open, -1);
    const bool is_full = has_short_segments_ && room == 0;
    if (open[queue] < 0 || is_full || !waits[number].empty() || segments[open[queue]].suits_graph != suits_graph) {
      room = segments.empty() ? kCallsOfFirstSegment : kCallsPerSegment;
      open[queue] = static_cast<int>(segments.size());
      segments.push_back({.queue = queue, .suits_graph = suits_graph, .has_played = !segments_.empty()});
      for (const int other : waits[number]) segments.back().after.push_back(places[other].segment);
    }
    Segment& segment = segments[places[number].segment = open[queue]];
    segment.commands.push_back(number);
    if (!command.is_skipped()) --room;
    if (is_awaited[number]) {
      segment.finished = make_event();
      open[queue] = -1;
    }
  }
  for (Segment& segment : segments) {
    segment.suits_graph = segment.suits_graph && segment.commands.size() > 1;
    segment.stale.reserve(segment.commands.size());
  }
  segments_ = std::move(segments);
  places_ = std::move(places);
}

void Submitter::note_changes(std::span<const int> calls) {
  for (const int call : calls) {
    const int number = list_.command_of(call);
    Segment& segment = segments_[places_[number].segment];
    if (segment.graph && !std::exchange(places_[number].is_stale, true)) segment.stale.push_back(number);
  }
  const bool is_one_line = queues_.size() == 1 && list_.kernel_lanes() == 1;
  const bool is_heavy = calls.size() > kCallsOfFirstSegment + kCallsPerSegment && is_one_line;
  runs_against_form_ = is_heavy == has_short_segments_ ? 0 : runs_against_form_ + 1;
  if (runs_against_form_ < kRunsUntilNewForm || options_.graphs != GraphUse::Adaptive) return;
  has_short_segments_ = is_heavy;
  runs_against_form_ = 0;
  cut_into_segments();
}

bool Submitter::request_cuts(std::span<const int> calls) {
  if (!std::ranges::equal(calls, requested_cuts_)) {
    requested_cuts_.assign(calls.begin(), calls.end());
    equal_requests_ = 0;
  }
  if (requested_cuts_ == cuts_) return true;
  if (++equal_requests_ < kRunsUntilNewForm) return false;
  cuts_ = requested_cuts_;
  cut_into_segments();
  return true;
}

void Submitter::play(int first, int end, CUstream stream) {
  built_graph_ = launched_graph_ = false;
  if (queues_.size() == 1) {
    for (Segment& segment : segments_) play_segment(segment, first, end, stream);
  } else {
    try {
      play_on_queues(first, end, stream);
    } catch (...) {
      // Whoever recovers knows only of the main stream.
      for (const Queue& queue : std::span(queues_).subspan(1)) driver().cuStreamSynchronize(queue.stream);
      throw;
    }
  }
  if (built_graph_) count(&RunCounters::graphs_built, 1);
  if (launched_graph_) count(&RunCounters::graph_launches, 1);
}

void Submitter::play_on_queues(int first, int end, CUstream stream) {
  queues_[0].stream = stream;
  for (Queue& queue : queues_) queue.last_played = -1;
  KILN_CUDA(cuEventRecord, started_.get(), stream);
  for (int number = 0; number < std::ssize(segments_); ++number) {
    Segment& segment = segments_[number];
    const auto next = std::ranges::lower_bound(segment.commands, first);
    if (next == segment.commands.end() || *next >= end) continue;
    Queue& queue = queues_[segment.queue];
    wait_for_others(segment, first);
    play_segment(segment, first, end, queue.stream);
    if (segment.finished) KILN_CUDA(cuEventRecord, segment.finished.get(), queue.stream);
    queue.last_played = number;
    queue.is_joined = false;
  }
  for (Queue& queue : std::span(queues_).subspan(1)) {
    if (std::exchange(queue.is_joined, true)) continue;
    KILN_CUDA(cuEventRecord, queue.finished.get(), queue.stream);
    KILN_CUDA(cuStreamWaitEvent, stream, queue.finished.get(), 0);
  }
}

// Earlier slices are over by the start of this one, and whatever has been played in it has itself waited for that.
void Submitter::wait_for_others(const Segment& segment, int first) {
  const Queue& own = queues_[segment.queue];
  bool follows_start = segment.queue == 0 || own.last_played >= 0;
  for (const int number : segment.after) {
    const Segment& other = segments_[number];
    if (other.commands.back() < first) continue;
    KILN_CUDA(cuStreamWaitEvent, own.stream, other.finished.get(), 0);
    follows_start = true;
    if (segment.queue == 0 && queues_[other.queue].last_played == number) queues_[other.queue].is_joined = true;
  }
  if (!follows_start) KILN_CUDA(cuStreamWaitEvent, own.stream, started_.get(), 0);
}

void Submitter::play_segment(Segment& segment, int first, int end, CUstream stream) {
  if (segment.commands.front() < first || segment.commands.back() >= end)
    return launch_directly(segment, first, end, stream);
  const bool adapts = options_.graphs == GraphUse::Adaptive;
  if (std::exchange(segment.has_played, true) && adapts && segment.suits_graph && !segment.graph) build_graph(segment);
  if (segment.graph && patch(segment)) {
    segment.graph->launch(stream);
    launched_graph_ = true;
    return;
  }
  if (adapts) segment.graph.reset();
  launch_directly(segment, first, end, stream);
}

// A segment's first kernel is never early: it would fetch its weights before they have been uploaded.
void Submitter::launch_directly(const Segment& segment, int first, int end, CUstream stream) const {
  bool early = false;
  for (auto number = std::ranges::lower_bound(segment.commands, first);
       number != segment.commands.end() && *number < end; ++number) {
    const Command& command = list_[*number];
    if (command.is_skipped()) continue;
    if (command.call) {
      launch_kernel(*command.call, stream, early);
    } else {
      KILN_CUDA(cuMemcpyHtoDAsync, list_.destination(command.upload), command.upload.from, command.upload.bytes,
                stream);
    }
    early = options_.dependent_launch && command.call;
  }
}

// Patching a node costs far less than launching its kernel, so a graph is kept for as long as its structure fits.
bool Submitter::patch(Segment& segment) {
  if (segment.stale.empty()) return true;
  const auto fits = [&](int number) { return (places_[number].node < 0) == list_[number].is_skipped(); };
  if (!std::ranges::all_of(segment.stale, fits)) return false;
  int patched = 0;
  for (const int number : segment.stale) {
    const int node = places_[number].node;
    if (node < 0) continue;
    if (!segment.graph->update(node, *list_[number].call)) return false;
    ++patched;
  }
  for (const int number : segment.stale) places_[number].is_stale = false;
  segment.stale.clear();
  count(&RunCounters::nodes_patched, patched);
  return true;
}

void Submitter::build_graph(Segment& segment) {
  // A graph would put the parts of a long kernel back into one batch.
  if (std::ranges::any_of(segment.commands, [&](int number) { return list_[number].call->parts > 1; })) return;
  // A skipped call would break the chain of waits that the lanes rely on.
  const bool is_one_line =
      std::ranges::any_of(segment.commands, [&](int number) { return list_[number].is_skipped(); });
  std::vector<int> tails(list_.kernel_lanes(), -1);
  segment.stale.clear();
  try {
    KernelGraph graph;
    for (const int number : segment.commands) {
      const Command& command = list_[number];
      Place& place = places_[number] = {places_[number].segment};
      if (command.is_skipped()) continue;
      std::vector<int> after;
      for (const int other : command.waits) {
        if (!is_one_line && places_[other].segment == place.segment) after.push_back(places_[other].node);
      }
      const bool early = options_.dependent_launch && after.empty();
      int& tail = tails[is_one_line ? 0 : command.lane];
      if (tail >= 0) after.push_back(tail);
      tail = place.node = graph.add(*command.call, after, early);
    }
    graph.instantiate();
    segment.graph = std::move(graph);
    built_graph_ = true;
  } catch (const Error& error) {
    options_.graphs = GraphUse::None;
    for (Segment& each : segments_) each.graph.reset();
    options_.logger.log(Severity::Warning, "Launching without a CUDA graph, since {}.", error.what());
  }
}

void Submitter::build_graphs(CUstream stream) {
  built_graph_ = false;
  for (Segment& segment : segments_) {
    if (!segment.suits_graph || options_.graphs == GraphUse::None) continue;
    build_graph(segment);
    if (segment.graph) segment.graph->upload(stream);
  }
  if (built_graph_) count(&RunCounters::graphs_built, 1);
}

bool Submitter::patch_graphs() {
  return std::ranges::all_of(segments_, [&](Segment& segment) { return !segment.graph || patch(segment); });
}

void Submitter::count(Counter RunCounters::* counter, int64_t amount) const {
  if (options_.counters) (options_.counters->*counter).fetch_add(amount, std::memory_order_relaxed);
}

}  // namespace kiln
