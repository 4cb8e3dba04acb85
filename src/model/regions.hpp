#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "model/model.hpp"

// A model cut up around the loops that the host must drive, and along a very long chain of Ifs.
namespace kiln {

// A loop that may run longer than this is not unrolled.
inline constexpr int64_t kMostUnrolledTrips = 64;
// The most trips that lowering unrolls, for a model that must run whole or whose declared sizes were wrong.
inline constexpr int64_t kMostLoweredTrips = 4096;
// The most parts into which SplitToSequence cuts a tensor.
inline constexpr int64_t kLongestSplit = 1 << 16;

struct Region;

// A Loop or a Scan, a node that contains one or a custom operator, or a node that handles a sequence or an optional.
struct DrivenNode {
  ModelNode node;
  // Its body, if it has one, or an If's two branches. A Scan's takes its states and then, for each scanned input,
  // the whole tensor and a position in it. A Loop's first output has no name if the body never ends the loop.
  std::vector<Region> bodies;
  // If not 0, a second body makes so many trips at once. It gives no condition, and what it collects is stacked.
  int batch_trips = 0;
  // Of a Loop; see model/counted_loops.hpp.
  std::optional<Model> limit;
  std::optional<Model> counter;
};

struct Region {
  std::vector<ModelValue> inputs;
  std::vector<ModelValue> outputs;
  std::map<std::string, Tensor, std::less<>> constants;  // its own, not those of enclosing regions
  // A Model here is a run of nodes that compile together. Its inputs have names, but types only if they are declared.
  std::vector<std::variant<Model, DrivenNode>> steps;
  std::vector<std::vector<std::string>> dead_after;  // by step: the values that it is the last to read or to write
};

bool has_driven_nodes(const Model& model);
// Loops whose trips follow from constants and shapes do not count. Without the others, the model can also run whole, at
// the price of compiling for longer, and again for each length.
bool has_driven_loops(const Model& model);
// Each custom operator becomes a piece by itself, so that no run that starts again can repeat it.
Region cut_into_regions(const Model& model);

// An element of a Scan's attribute, such as "scan_input_axes"; 0 where there is none.
int64_t scan_setting(const ModelNode& scan, std::string_view name, size_t number);

}  // namespace kiln
