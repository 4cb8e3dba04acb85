#include "model/regions.hpp"

#include <algorithm>
#include <cstring>
#include <span>

#include "base/error.hpp"
#include "model/counted_loops.hpp"
#include "model/sensitive_values.hpp"
#include "model/traversal.hpp"

namespace kiln {
namespace {

template <typename T>
const T* find_attribute(const ModelNode& node, std::string_view name) {
  const auto attribute = node.attributes.find(name);
  return attribute == node.attributes.end() ? nullptr : std::get_if<T>(&attribute->second);
}

const Model& body_of(const ModelNode& node, std::string_view name) {
  const auto* body = find_attribute<std::shared_ptr<const Model>>(node, name);
  if (!body) fail(ErrorKind::InvalidArgument, "{}: it has no {}", describe(node), name);
  return **body;
}

// Whether the node, or one in its bodies, is an operator on sequences or optionals.
bool has_container_operator(const ModelNode& node) {
  const std::string& type = node.op_type;
  const bool is_one = type.starts_with("Optional") || type.starts_with("Sequence") || type == "SplitToSequence" ||
                      type == "ConcatFromSequence";
  return (node.domain.empty() && is_one) || std::ranges::any_of(bodies_of(node), [](const Model* body) {
           return std::ranges::any_of(body->nodes, has_container_operator);
         });
}

// Whether the node, or one in its bodies, is of an app's own domain.
bool has_custom_operator(const ModelNode& node) {
  const std::string& domain = node.domain;
  const bool is_built_in =
      domain.empty() || domain.starts_with("ai.onnx") || domain == "com.microsoft" || domain == "trt";
  return !is_built_in || std::ranges::any_of(bodies_of(node), [](const Model* body) {
    return std::ranges::any_of(body->nodes, has_custom_operator);
  });
}

Constants visible_in(const Model& model, Constants outer) {
  for (const ModelValue& input : model.inputs) outer.erase(input.name);
  for (const auto& [name, tensor] : model.initializers) outer.insert_or_assign(name, tensor);
  return outer;
}

bool is_true_constant(const Constants& constants, std::string_view name) {
  const auto found = constants.find(name);
  if (found == constants.end() || !found->second.data) return false;
  return found->second.byte_count() == 1 && *found->second.data != std::byte{0};
}

bool never_ends_loop(const Model& body, const Constants& outer) {
  if (body.inputs.size() < 2 || body.outputs.empty()) return false;
  std::string condition = body.outputs[0].name;
  for (auto node = body.nodes.rbegin(); node != body.nodes.rend(); ++node) {
    const bool passes_on = node->op_type == "Identity" && !node->inputs.empty() && !node->outputs.empty();
    if (passes_on && node->outputs[0] == condition) condition = node->inputs[0];
  }
  return condition == body.inputs[1].name || is_true_constant(visible_in(body, outer), condition);
}

bool is_short_loop(const ModelNode& loop, const Constants& constants, int64_t most_trips) {
  const auto limit = loop.inputs.empty() ? constants.end() : constants.find(loop.inputs[0]);
  if (limit == constants.end() || limit->second.type != DType::I64 || limit->second.element_count() != 1) return false;
  if (!limit->second.data) return false;  // stripped
  int64_t trips = 0;
  std::memcpy(&trips, limit->second.data.get(), sizeof trips);
  return trips <= most_trips && never_ends_loop(body_of(loop, "body"), constants);
}

size_t scanned_count(const ModelNode& scan) {
  const auto* count = find_attribute<int64_t>(scan, "num_scan_inputs");
  if (!count || *count < 1 || *count > std::ssize(scan.inputs) ||
      scan.inputs.size() != body_of(scan, "body").inputs.size()) {
    fail(ErrorKind::InvalidArgument, "Scan '{}': num_scan_inputs, its inputs and those of its body do not agree",
         scan.name);
  }
  return static_cast<size_t>(*count);
}

bool is_short_scan(const ModelNode& scan, const Model& model) {
  const auto input = std::ranges::find(model.inputs, scan.inputs.end()[-static_cast<ptrdiff_t>(scanned_count(scan))],
                                       &ModelValue::name);
  if (input == model.inputs.end() || !input->shape) return false;
  int64_t axis = scan_setting(scan, "scan_input_axes", 0);
  if (axis < 0) axis += std::ssize(*input->shape);
  return axis >= 0 && axis < std::ssize(*input->shape) && (*input->shape)[axis] >= 0 &&
         (*input->shape)[axis] <= kMostUnrolledTrips;
}

bool is_if(const ModelNode& node) { return node.domain.empty() && node.op_type == "If"; }

// Each If that a run meets for the first time has all before it compiled again, so a long chain is cut into pieces.
// That costs a run little where it must wait for the conditions anyway, and more where shapes alone decide them.
bool has_too_many_ifs(const Model& model) {
  constexpr int kMostIfsOnValues = 32;
  constexpr int kMostIfs = 96;
  if (std::ranges::count_if(model.nodes, is_if) <= kMostIfsOnValues) return false;
  Names of_shapes;
  for (const auto& [name, tensor] : model.initializers) of_shapes.insert(name);
  int ifs = 0;
  int ifs_on_values = 0;
  for (const ModelNode& node : model.nodes) {
    const bool reads_shapes =
        std::ranges::all_of(node.inputs, [&](const std::string& name) { return of_shapes.contains(name); });
    if (is_if(node)) {
      ++ifs;
      ifs_on_values += reads_shapes ? 0 : 1;
    } else if (reads_shapes || node.op_type == "Shape" || node.op_type == "Size") {
      of_shapes.insert(node.outputs.begin(), node.outputs.end());
    }
  }
  return ifs > kMostIfs || ifs_on_values > kMostIfsOnValues;
}

// With `by_choice`, also what could be compiled whole, but should not.
bool has_driven_nodes(const Model& model, const Constants& outer, bool is_in_loop, bool by_choice);

bool is_unrolled(const ModelNode& loop, const Model& model, const Constants& constants, bool by_choice) {
  if (loop.op_type == "Scan") return !by_choice || is_short_scan(loop, model);
  if (is_short_loop(loop, constants, by_choice ? kMostUnrolledTrips : kMostLoweredTrips)) return true;
  return !by_choice && !loop.inputs.empty() && never_ends_loop(body_of(loop, "body"), constants) &&
         formula_of_shapes(model, constants, loop.inputs[0]).has_value();
}

// Unrolling a loop inside another would multiply their sizes.
bool is_driven(const ModelNode& node, const Model& model, const Constants& constants, bool is_in_loop,
               bool by_choice = true) {
  if (!node.domain.empty()) return false;
  const bool is_loop = node.op_type == "Loop" || node.op_type == "Scan";
  if (is_loop && (is_in_loop || !is_unrolled(node, model, constants, by_choice))) return true;
  return std::ranges::any_of(bodies_of(node), [&](const Model* body) {
    return has_driven_nodes(*body, constants, is_in_loop || is_loop, by_choice);
  });
}

bool has_driven_nodes(const Model& model, const Constants& outer, bool is_in_loop, bool by_choice) {
  if (std::ranges::all_of(model.nodes, [](const ModelNode& node) { return bodies_of(node).empty(); })) return false;
  if (by_choice && has_too_many_ifs(model)) return true;
  const Constants constants = visible_in(model, outer);
  return std::ranges::any_of(
      model.nodes, [&](const ModelNode& node) { return is_driven(node, model, constants, is_in_loop, by_choice); });
}

Model body_that_takes_slices(const ModelNode& scan) {
  Model body = body_of(scan, "body");
  const size_t scanned = scanned_count(scan);
  const std::vector<ModelValue> slices(body.inputs.end() - static_cast<ptrdiff_t>(scanned), body.inputs.end());
  body.inputs.resize(body.inputs.size() - scanned);
  for (size_t number = 0; number < scanned; ++number) {
    const std::string& name = slices[number].name;
    // No exporter writes a newline in a name.
    const std::vector<std::string> operands{name + "\nwhole", name + "\nposition"};
    body.inputs.insert(body.inputs.end(), {{operands[0]}, {operands[1]}});
    body.nodes.insert(body.nodes.begin(), {scan.name,
                                           "",
                                           "Gather",
                                           scan.opset,
                                           operands,
                                           {name},
                                           {{"axis", scan_setting(scan, "scan_input_axes", number)}}});
  }
  return body;
}

// `containers` holds the names that may stand for a sequence or an optional.
bool handles_containers(const ModelNode& node, const Names& containers) {
  return has_container_operator(node) ||
         (!containers.empty() &&
          std::ranges::any_of(names_read_by(node), [&](const std::string& name) { return containers.contains(name); }));
}

// A Loop's carried values keep their kind, and come two places later among its inputs than among its outputs.
bool may_give_container(const ModelNode& node, size_t output, const Names& containers) {
  const std::string& type = node.op_type;
  if (type == "Loop") return output + 2 < node.inputs.size() && containers.contains(node.inputs[output + 2]);
  return type != "Scan" && type != "SequenceAt" && type != "SequenceLength" && type != "ConcatFromSequence" &&
         type != "OptionalHasElement";
}

Region cut(const Model& model, const Constants& outer, Names containers, bool is_outermost = false);

// Appending to a list is left to the end, so that it does not cut the trips apart. Gives whether that can be done.
bool put_containers_last(Model& batch, Names containers, std::span<const MovingInput> moving) {
  std::vector<ModelNode> last;
  bool is_possible = true;
  std::erase_if(batch.nodes, [&](const ModelNode& node) {
    if (!handles_containers(node, containers)) return false;
    is_possible =
        is_possible && (node.op_type == "Identity" || (node.op_type == "SequenceInsert" && node.inputs.size() == 2));
    // The host has the first trip's number, but not the others.
    for (const MovingInput& input : moving)
      is_possible = is_possible && std::ranges::count(node.inputs, batch.inputs[input.number].name) == 0;
    containers.insert(node.outputs.begin(), node.outputs.end());
    last.push_back(node);
    return true;
  });
  batch.nodes.insert(batch.nodes.end(), last.begin(), last.end());
  return is_possible;
}

// One graph for many trips costs the host as much as one for a single trip, and its kernels fuse across trips.
void add_batch(DrivenNode& driven, const Model& body, size_t first_carried, size_t carried,
               std::span<const MovingInput> moving, const Constants& constants, const Names& containers) {
  constexpr int64_t kMostBatchedTrips = 16;
  constexpr int64_t kMostBatchedNodes = 2048;
  const auto trips = static_cast<int>(std::min(kMostBatchedTrips, kMostBatchedNodes / (std::ssize(body.nodes) + 1)));
  // Copies of a random operator with a seed would all draw the same numbers.
  const auto is_plain = [](const ModelNode& node) {
    return bodies_of(node).empty() && !has_custom_operator(node) && !node.attributes.contains("seed");
  };
  if (trips < 2 || carried > body.outputs.size() || !std::ranges::all_of(body.nodes, is_plain)) return;
  Model batch = repeated_body(body, trips, first_carried, carried, moving);
  if (!put_containers_last(batch, containers, moving)) return;
  driven.bodies.push_back(cut(batch, constants, containers));
  driven.batch_trips = trips;
}

DrivenNode cut_scan(const ModelNode& scan, const Constants& constants, const Names& containers) {
  const Model body = body_that_takes_slices(scan);
  DrivenNode driven{scan, {cut(body, constants, containers)}};
  const size_t carried = scan.inputs.size() - scanned_count(scan);
  std::vector<MovingInput> positions;
  for (size_t number = 0; number < scanned_count(scan); ++number)
    positions.push_back({carried + 2 * number + 1, scan_setting(scan, "scan_input_directions", number) != 0 ? -1 : 1});
  add_batch(driven, body, 0, carried, positions, constants, containers);
  return driven;
}

DrivenNode cut_loop(const ModelNode& loop, const Model& model, const Constants& constants, Names containers) {
  Model body = body_of(loop, "body");
  DrivenNode driven{loop};
  if (!loop.inputs.empty()) driven.limit = formula_of_shapes(model, constants, loop.inputs[0]);
  const bool never_ends = never_ends_loop(body, constants);
  if (never_ends) body.outputs[0].name.clear();
  if (!never_ends) driven.counter = counter_of(body, visible_in(body, constants));
  for (size_t number = 2; number < std::min(loop.inputs.size(), body.inputs.size()); ++number) {
    if (containers.contains(loop.inputs[number])) containers.insert(body.inputs[number].name);
  }
  driven.bodies.push_back(cut(body, constants, containers));
  if (!never_ends && !driven.counter) return driven;
  body.outputs.erase(body.outputs.begin());
  const MovingInput trip{0, 1};
  add_batch(driven, body, 2, body.inputs.size() - 2, {&trip, 1}, constants, containers);
  return driven;
}

DrivenNode cut_node(const ModelNode& node, const Model& model, const Constants& constants, const Names& containers) {
  const auto cut_body = [&](const Model& body) { return cut(body, constants, containers); };
  const bool needs_input = node.op_type == "If" || node.op_type == "SequenceMap";
  if (needs_input && node.inputs.empty()) fail(ErrorKind::InvalidArgument, "{}: input 0 is missing", describe(node));
  if (node.op_type == "If")
    return {node, {cut_body(body_of(node, "then_branch")), cut_body(body_of(node, "else_branch"))}};
  if (node.op_type == "Scan") return cut_scan(node, constants, containers);
  if (node.op_type == "SequenceMap") return {node, {cut_body(body_of(node, "body"))}};
  return node.op_type == "Loop" ? cut_loop(node, model, constants, containers) : DrivenNode{node};
}

// Gives a run of nodes the inputs, constants and outputs that make it a model. `needed` is what later steps read.
void close_piece(Model& piece, const Constants& constants, std::span<const ModelValue> declared, Names& needed) {
  Names read;
  for (const ModelNode& node : piece.nodes) read.merge(names_read_by(node));
  for (const ModelNode& node : piece.nodes) {
    for (const std::string& output : node.outputs) {
      read.erase(output);
      if (!output.empty() && needed.contains(output)) piece.outputs.push_back({output});
    }
  }
  for (const std::string& name : read) {
    const auto input = std::ranges::find(declared, name, &ModelValue::name);
    if (const auto constant = constants.find(name); constant != constants.end()) {
      piece.initializers.insert(*constant);
    } else {
      piece.inputs.push_back(input == declared.end() ? ModelValue{name} : *input);
    }
  }
  if (!piece.outputs.empty()) needed.merge(read);
}

Names names_read_by(const DrivenNode& driven) {
  Names names = names_read_by(driven.node);
  for (size_t number = 0; driven.limit && number < driven.limit->inputs.size(); ++number)
    names.insert(driven.limit->inputs[number].name);
  return names;
}

void find_dead_values(Region& region) {
  Names used_later;
  for (const ModelValue& output : region.outputs) used_later.insert(output.name);
  region.dead_after.resize(region.steps.size());
  for (size_t step = region.steps.size(); step-- > 0;) {
    const auto note_use = [&](const std::string& name) {
      if (used_later.insert(name).second) region.dead_after[step].push_back(name);
    };
    if (const auto* piece = std::get_if<Model>(&region.steps[step])) {
      for (const ModelValue& input : piece->inputs) note_use(input.name);
    } else {
      const auto& driven = std::get<DrivenNode>(region.steps[step]);
      std::ranges::for_each(names_read_by(driven), note_use);
      std::ranges::for_each(driven.node.outputs, note_use);
    }
  }
}

Region cut(const Model& model, const Constants& outer, Names containers, bool is_outermost) {
  const Constants constants = visible_in(model, outer);
  const Model undeclared;
  Region region{model.inputs, model.outputs, model.initializers};
  constexpr int kIfsPerPiece = 8;
  const bool cuts_at_ifs = has_too_many_ifs(model);
  int ifs = 0;
  for (const ModelNode& node : model.nodes) {
    // Only tensors pass in and out of a piece, so the host handles all sequences. What a body declares about its inputs
    // may be wrong.
    const bool may_pass_on = node.op_type == "Identity" || !bodies_of(node).empty() || has_container_operator(node);
    const bool has_containers = may_pass_on && handles_containers(node, containers);
    const bool is_custom = has_custom_operator(node);
    if (has_containers || (is_custom && !bodies_of(node).empty()) ||
        is_driven(node, is_outermost ? model : undeclared, constants, false)) {
      region.steps.emplace_back(cut_node(node, model, constants, containers));
      for (size_t output = 0; has_containers && output < node.outputs.size(); ++output) {
        if (may_give_container(node, output, containers)) containers.insert(node.outputs[output]);
      }
      continue;
    }
    const Model* const open = region.steps.empty() ? nullptr : std::get_if<Model>(&region.steps.back());
    const bool is_full = cuts_at_ifs && is_if(node) && ++ifs % kIfsPerPiece == 0;
    if (!open || is_full || is_custom || has_custom_operator(open->nodes.back()))
      region.steps.emplace_back(Model{model.name});
    std::get<Model>(region.steps.back()).nodes.push_back(node);
  }

  Names needed;
  for (const ModelValue& output : model.outputs) needed.insert(output.name);
  for (auto step = region.steps.rbegin(); step != region.steps.rend(); ++step) {
    if (auto* piece = std::get_if<Model>(&*step)) {
      close_piece(*piece, constants, is_outermost ? std::span(model.inputs) : std::span<const ModelValue>(), needed);
    } else {
      needed.merge(names_read_by(std::get<DrivenNode>(*step)));
    }
  }
  std::erase_if(region.steps, [](const auto& step) {
    return std::holds_alternative<Model>(step) && std::get<Model>(step).outputs.empty();
  });
  find_dead_values(region);
  return region;
}

void mark_outputs_of_pieces(Region& region, const SensitiveValues& values) {
  for (auto& step : region.steps) {
    if (auto* piece = std::get_if<Model>(&step)) {
      for (ModelValue& output : piece->outputs) output.sensitivity = values.of(original_name(output.name));
    } else {
      for (Region& body : std::get<DrivenNode>(step).bodies) mark_outputs_of_pieces(body, values);
    }
  }
}

}  // namespace

bool has_driven_nodes(const Model& model) { return has_driven_nodes(model, {}, false, true); }

bool has_driven_loops(const Model& model) { return has_driven_nodes(model, {}, false, false); }

Region cut_into_regions(const Model& model) {
  Region region = cut(model, {}, {}, true);
  SensitiveValues values;
  values.trace(model);
  mark_outputs_of_pieces(region, values);
  return region;
}

int64_t scan_setting(const ModelNode& scan, std::string_view name, size_t number) {
  const auto* values = find_attribute<std::vector<int64_t>>(scan, name);
  return values && number < values->size() ? (*values)[number] : 0;
}

}  // namespace kiln
