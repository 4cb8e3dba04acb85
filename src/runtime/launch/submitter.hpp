#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/log.hpp"
#include "runtime/diagnostics/statistics.hpp"
#include "runtime/launch/command_list.hpp"

namespace kiln {

enum class GraphUse : uint8_t {
  None,
  Adaptive,  // built when a segment is queued for the second time, and again after its structure has changed
  Fixed,     // only those from `build_graphs`, so that queueing never allocates
};

struct SubmitOptions {
  GraphUse graphs = GraphUse::None;
  bool dependent_launch = false;
  bool captures_custom_calls = true;  // into graphs, which takes a stream of Kiln's and allocates on every change
  std::vector<CUstream> aux_streams;  // for the lanes after the first; without them, lanes are branches of a graph
  CUstream upload_stream = nullptr;   // null to copy on the main stream
  RunCounters* counters = nullptr;
  Logger logger;
};

// Plays a command list, whole or in slices. It cuts the list into segments, each of which runs on one stream and waits
// for other streams only at its start. A segment is queued command by command, or as a CUDA graph that is kept patched.
class Submitter {
 public:
  Submitter(CommandList commands, SubmitOptions options);

  // Call this once before each run, with what BoundProgram::refresh gave.
  void note_changes(std::span<const int> calls);
  // Asks for segments that start at these calls, so that slices between them are whole graphs. Since that takes new
  // graphs, it is granted only once several runs in a row have asked the same.
  bool request_cuts(std::span<const int> calls);
  // The commands start after what `stream` has been given, and it waits for all of them.
  void submit(CUstream stream) { play(0, list_.size(), stream); }
  void submit(int first_call, int end_call, CUstream stream) {
    play(list_.boundary_at(first_call), list_.boundary_at(end_call), stream);
  }

  void build_graphs(CUstream stream);  // and uploads them
  bool patch_graphs();                 // false if one no longer fits its commands

 private:
  // The main stream, or a side stream.
  struct Queue {
    CUstream stream = nullptr;
    Event finished;
    int last_played = -1;  // a segment, in the current slice
    bool is_joined = true;
  };
  struct Segment {
    int queue = 0;
    std::vector<int> commands;
    std::vector<int> after;  // segments of other queues
    Event finished;          // if one of those waits for it
    bool suits_graph = false;
    bool has_played = false;
    std::optional<KernelGraph> graph;
    std::vector<int> stale;  // commands that differ from their nodes
  };
  struct Place {
    int segment = 0;
    int node = -1;  // -1 if the command was skipped when the graph was built
    bool is_stale = false;
  };

  int queue_for(CUstream stream);
  std::vector<std::vector<int>> find_waits_between_queues() const;
  void cut_into_segments();

  void play(int first, int end, CUstream stream);
  void play_on_queues(int first, int end, CUstream stream);
  void wait_for_others(const Segment& segment, int first);
  void play_segment(Segment& segment, int first, int end, CUstream stream);
  void launch_directly(const Segment& segment, int first, int end, CUstream stream) const;
  bool patch(Segment& segment);
  void build_graph(Segment& segment);
  void count(Counter RunCounters::* counter, int64_t amount) const;

  CommandList list_;
  SubmitOptions options_;
  std::vector<Queue> queues_;
  std::vector<int> queue_of_lane_;
  std::vector<Segment> segments_;  // in the order of their first commands
  std::vector<Place> places_;      // of each command
  Event started_;

  bool has_short_segments_ = false;
  int runs_against_form_ = 0;
  std::vector<int> cuts_, requested_cuts_;
  int equal_requests_ = 0;
  bool built_graph_ = false;  // these two in the current slice
  bool launched_graph_ = false;
};

}  // namespace kiln
