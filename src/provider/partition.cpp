#include "provider/partition.hpp"

#include <algorithm>

#include "base/lifetime.hpp"
#include "provider/allocator.hpp"
#include "provider/graph_reader.hpp"
#include "provider/sync_stream.hpp"

namespace kiln::provider {
namespace {

// Larger than any list of sizes or axes.
constexpr int64_t kSmallDefaultBytes = 1024;
// Constants of this size may always be kept on the host, in case an input is overridden.
constexpr int64_t kKeepableBytes = int64_t{4} << 20;

// Reused, so that a run allocates nothing.
struct RunBuffers {
  std::vector<RunInput> inputs;
  std::vector<const void*> addresses;
};

class KernelOutputs : public OutputAllocator {
 public:
  KernelOutputs(OrtKernelContext* context, std::vector<const void*>& addresses, EarlyOutputs* early, CUstream stream)
      : context_(context), addresses_(addresses), early_(early), stream_(stream) {}

  RunOutput allocate(int output, DType type, std::span<const int64_t> shape) override {
    OrtValue* value = nullptr;
    try {
      value = ask<OrtValue*>(ort().KernelContext_GetOutput, context_, static_cast<size_t>(output), shape.data(),
                             shape.size());
    } catch (const Error& error) {
      throw Error(ErrorKind::InvalidArgument, error.what());  // it is bound with another shape
    }
    const TensorView view = view_of(value);
    // Files with `trt` operators declare 8-bit floats as bytes.
    if (view.type != type &&
        !(is_small_float(type) && bits_of(type) == 8 && is_integer(view.type) && bits_of(view.type) == 8))
      fail(ErrorKind::InvalidArgument, "output {} is {}, but the model declares {}", output, type, view.type);
    require_allocated(view);
    addresses_.push_back(view.data);
    return {view.data, place_of(value) != Place::Device, early_ && early_->expect(output, view.data)};
  }

  void note_early(int output) override { early_->note_ready(output, stream_); }

 private:
  OrtKernelContext* context_;
  std::vector<const void*>& addresses_;
  EarlyOutputs* early_;
  CUstream stream_;
};

Tensor owned_copy(const Tensor& tensor) { return Tensor::copy_of(tensor.type, tensor.shape, tensor.data.get()); }

template <typename Visit>
void for_each_body(const ModelNode& node, Visit visit) {
  for (const auto& [name, attribute] : node.attributes) {
    if (const auto* body = std::get_if<std::shared_ptr<const Model>>(&attribute)) visit(name, **body);
  }
}

int64_t constant_bytes(const Model& model) {
  int64_t bytes = 0;
  for (const auto& entry : model.initializers) bytes += entry.second.byte_count();
  for (const ModelNode& node : model.nodes) {
    for_each_body(node, [&](const std::string&, const Model& body) { bytes += constant_bytes(body); });
  }
  return bytes;
}

Model with_owned_constants(Model model) {
  for (auto& entry : model.initializers) entry.second = owned_copy(entry.second);
  for (ModelNode& node : model.nodes) {
    for_each_body(node, [&](const std::string& name, const Model& body) {
      node.attributes[name] = std::make_shared<const Model>(with_owned_constants(body));
    });
  }
  return model;
}

// The values of the initializers that a run may override.
std::map<std::string, Tensor, std::less<>> read_defaults(const OrtGraph* graph, const Names& model_inputs) {
  std::map<std::string, Tensor, std::less<>> defaults;
  if (ask<const OrtNode*>(ort().Graph_GetParentNode, graph) != nullptr) return defaults;
  for (const OrtValueInfo* input : inputs_of(graph)) {
    if (is_constant(input) || !model_inputs.contains(name_of(input))) continue;
    if (ask<const OrtValue*>(ort().ValueInfo_GetInitializerValue, input) == nullptr) continue;
    defaults.emplace(name_of(input), read_initializer(input));
  }
  return defaults;
}

}  // namespace

Partition::Partition(std::shared_ptr<SessionAdapter> session, PartitionContents contents, const OrtGraph* graph,
                     const OrtNode* fused_node, const Names& model_inputs)
    : OrtNodeComputeInfo{},
      session_(std::move(session)),
      settings_(std::move(contents.settings)),
      output_count_(contents.model.outputs.size()) {
  ort_version_supported = host.api_version;
  CreateState = [](OrtNodeComputeInfo* self, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    *state = self;
    return nullptr;
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
    return guarded([&] { static_cast<Partition*>(self)->compute(context); });
  };

  Model model = std::move(contents.model);
  for (ModelValue& output : model.outputs) output.shape.reset();

  const bool is_body = ask<const OrtNode*>(ort().Graph_GetParentNode, graph) != nullptr;
  const auto defaults = read_defaults(graph, model_inputs);
  const ValueInfos inputs = inputs_of(fused_node);
  int64_t default_bytes = 0;
  for (size_t position = 0; position < inputs.size(); ++position) {
    ModelValue value = read_value(inputs[position]);
    if (model.initializers.contains(value.name)) continue;
    // Nothing checks what a file says about a value between partitions, and files lie. A body's may change by trip.
    if (value.shape && (is_body || !model_inputs.contains(value.name))) std::ranges::fill(*value.shape, -1);
    Input& input = general_.inputs.emplace_back(Input{position, std::nullopt});
    if (const auto found = defaults.find(value.name); found != defaults.end()) {
      default_bytes += found->second.byte_count();
      if (found->second.byte_count() <= kSmallDefaultBytes) input.small_default = owned_copy(found->second);
    }
    model.inputs.push_back(std::move(value));
  }

  if (defaults.empty() || constant_bytes(model) > std::max(default_bytes, kKeepableBytes)) {
    usual_ = {session_->make_engine(model, settings_), std::move(general_.inputs)};
    return;
  }
  general_model_ = with_owned_constants(model);
  model.inputs.clear();
  for (size_t i = 0; i < general_.inputs.size(); ++i) {
    const ModelValue& value = general_model_.inputs[i];
    const auto found = defaults.find(value.name);
    // An empty tensor has no address by which to know it.
    if (found != defaults.end() && found->second.byte_count() > 0) {
      model.initializers.insert(*found);
      built_in_inputs_.emplace_back().position = general_.inputs[i].position;
    } else {
      model.inputs.push_back(value);
      usual_.inputs.push_back(general_.inputs[i]);
    }
  }
  usual_.engine = session_->make_engine(model, settings_);
}

bool Partition::is_default(const void* data) const { return session_->initializer_arena()->last_use(data).has_value(); }

const Partition::Variant& Partition::variant_for(const OrtKernelContext* context, const RunControl& control) {
  const auto has_default = [&](BuiltInInput& input) {
    const auto* const value = ask<const OrtValue*>(ort().KernelContext_GetInput, context, input.position);
    const auto* const data = ask<const void*>(ort().GetTensorData, value);
    if (data != nullptr && data == input.default_address.load(std::memory_order_relaxed)) return true;
    if (!is_default(data)) return false;
    input.default_address.store(data, std::memory_order_relaxed);
    return true;
  };
  if (std::ranges::all_of(built_in_inputs_, has_default)) return usual_;

  const StopScope stoppable(session_->stop_switch(), control);
  const std::scoped_lock lock(general_mutex_);
  if (!general_.engine) {
    session_->log().logger().log(Severity::Info,
                                 "a run overrides an initializer, so those are now taken as inputs too");
    general_.engine = session_->make_engine(general_model_, settings_);
    general_model_ = {};
  }
  return general_;
}

void Partition::compute(OrtKernelContext* context) {
  OrtRunControl control = session_->runs().current();
  const Variant& variant = variant_for(context, control);
  Engine& engine = *variant.engine;
  RunBuffers& buffers = per_thread<RunBuffers>();
  std::vector<RunInput>& inputs = buffers.inputs;
  std::vector<const void*>& addresses = buffers.addresses;
  inputs.clear();
  addresses.clear();
  for (const Input& input : variant.inputs) {
    const auto* const value = ask<const OrtValue*>(ort().KernelContext_GetInput, context, input.position);
    const TensorView view = view_of(value);
    require_allocated(view);
    if (input.small_default && engine.reads_on_host(static_cast<int>(inputs.size())) && is_default(view.data)) {
      inputs.push_back({view.type, view.shape, input.small_default->data.get(), true});
    } else {
      inputs.push_back({view.type, view.shape, view.data, place_of(value) != Place::Device});
      addresses.push_back(view.data);
    }
  }

  Gpu& gpu = *session_->gpu();
  const NodeStream stream(gpu, context);
  control.private_stream_id = stream.queue().private_id();
  // Many models cannot fault, and their waits then take no lock.
  const bool is_watched = engine.may_have_faults();
  if (is_watched) stream.queue().watch(variant.engine, is_in_run());
  EarlyOutputs* const early = output_count_ > 1 ? stream.queue().early_outputs() : nullptr;
  if (early) early->begin(&variant, output_count_);
  KernelOutputs outputs(context, addresses, early, stream.queue().stream());
  // Done after the launch, this costs no time: the GPU is at work. A run that fails may have queued something too.
  const auto note_work = [&] {
    if (!is_watched && engine.may_have_faults()) stream.queue().watch(variant.engine, is_in_run());
    const Work work = stream.queue().note_work();
    for (const void* address : addresses) gpu.note_use(address, work);
    return work.ticket;
  };
  try {
    engine.run(inputs, outputs, stream.queue().stream(), control);
  } catch (...) {
    note_work();
    throw;
  }
  const uint64_t ticket = note_work();
  if (early) early->end(ticket);
  stream.finish();
}

}  // namespace kiln::provider
