// Runs a model on Kiln and on the CPU, both through ONNX Runtime, which is loaded only now.
#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <protozero/pbf_writer.hpp>
#include <unordered_map>

#include "base/bytes.hpp"
#include "base/files.hpp"
#include "base/platform.hpp"
#include "base/text.hpp"
#include "model/onnx_file.hpp"
#include "onnx_runtime.hpp"
#include "tensors.hpp"

namespace kiln::cli {
namespace {

constexpr uint32_t kOldestApi = 24;
constexpr const char* kProvider = "KilnExecutionProvider";

using Tensors = std::map<std::string, HostTensor>;

// Fields that follow a protocol buffer are merged into it, so this adds outputs to the model's graph.
std::string more_outputs(const std::vector<std::string>& names) {
  enum : uint8_t { kGraph = 7, kOutput = 12, kName = 1 };
  std::string fields;
  {
    protozero::pbf_writer model(fields);
    protozero::pbf_writer graph(model, kGraph);
    for (const std::string& name : names) protozero::pbf_writer(graph, kOutput).add_string(kName, name);
  }
  return fields;
}

struct Difference {
  double error = 0;  // the largest, as a share of the element's size plus the typical size
  std::string fault;
};

Difference compare(const HostTensor& ours, const HostTensor& theirs, double tolerance) {
  if (ours.shape != theirs.shape)
    return {INFINITY, format("has the shape [{}], and [{}] on the CPU", join(ours.shape), join(theirs.shape))};
  const int64_t count = theirs.count();
  std::vector<double> sizes;
  for (int64_t number = 0; number < count; number += 1 + count / 4096) {
    if (const double size = std::abs(theirs.real(number)); size > 0 && std::isfinite(size)) sizes.push_back(size);
  }
  // A quantile, so that a few huge elements cannot hide errors in the rest.
  std::ranges::sort(sizes);
  const double typical = sizes.empty() ? 1 : sizes[sizes.size() * 3 / 4];
  Difference worst;
  for (int64_t number = 0; number < count && ours.bytes != theirs.bytes; ++number) {
    const double a = ours.real(number);
    const double b = theirs.real(number);
    if (ours.is_float() ? a == b || (std::isnan(a) && std::isnan(b)) : ours.text(number) == theirs.text(number))
      continue;
    const double error = ours.is_float() && std::isfinite(a - b) ? std::abs(a - b) / (std::abs(b) + typical) : INFINITY;
    if (error <= worst.error) continue;
    worst.error = error;
    if (error > tolerance)
      worst.fault = format("has {} as element {}, and {} on the CPU", ours.text(number), number, theirs.text(number));
  }
  return worst;
}

// Minus infinity is left out where asked, since masks are made of it.
std::string why_not_finite(const HostTensor& tensor, bool allows_masks) {
  for (int64_t number = 0, count = tensor.is_float() ? tensor.count() : 0; number < count; ++number) {
    const double value = tensor.real(number);
    if (!std::isfinite(value) && !(allows_masks && value < 0))
      return format("has {} as element {}, on the CPU too", tensor.text(number), number);
  }
  return "";
}

class Verifier {
 public:
  explicit Verifier(const Arguments& arguments)
      : arguments_(arguments),
        network_(make<kiln_network>(kiln_network_create)),
        environment_(arguments.verbose ? ORT_LOGGING_LEVEL_INFO : ORT_LOGGING_LEVEL_ERROR, "kiln") {
    check(kiln_network_parse_file(network_.get(), arguments.onnx.c_str()));
    inputs_ = make_inputs(arguments, inputs_of(network_.get()));
    for (int number = 0; kiln_network_output(network_.get(), number) != KILN_NO_TENSOR; ++number)
      outputs_.emplace_back(kiln_network_tensor_name(network_.get(), kiln_network_output(network_.get(), number)));
    for (int node = 0; node < kiln_network_node_count(network_.get()); ++node) {
      for (int number = 0; number < kiln_network_node_output_count(network_.get(), node); ++number) {
        const char* const name =
            kiln_network_tensor_name(network_.get(), kiln_network_node_output(network_.get(), node, number));
        if (name) values_.push_back({name, node});
      }
    }
    environment_.RegisterExecutionProviderLibrary(kProvider, system_path(kiln_library_path()));
  }

  bool outputs_agree() {
    const Tensors expected = run_on_cpu({});
    if (expected.empty()) fail(ErrorKind::Unsupported, "the model has no output that is a tensor of numbers");
    bool agree = true;
    for (const auto& [plan, actual] : run_on_kiln({})) {
      for (const auto& [name, tensor] : actual) {
        const Difference difference = compare(tensor, expected.at(name), arguments_.tolerance);
        const std::string fault = difference.fault.empty() ? why_not_finite(tensor, false) : difference.fault;
        print(format("{:<4} '{}' with the {} plan: {}\n", fault.empty() ? "ok" : "FAIL", printable(name), plan,
                     fault.empty() ? format("error {:.2g}", difference.error) : "it " + fault));
        agree = agree && fault.empty();
        diverges_ = diverges_ || !difference.fault.empty();
      }
    }
    return agree;
  }

  void name_first_fault() {
    std::vector<std::string> all;
    for (const Value& value : values_) all.push_back(value.name);
    expected_ = run_on_cpu(all);
    if (!diverges_) {
      for (const bool allows_masks : {true, false}) {
        for (const Value& value : values_) {
          const std::string fault =
              expected_.contains(value.name) ? why_not_finite(expected_[value.name], allows_masks) : "";
          if (!fault.empty()) return blame(value, "is not finite", fault);
        }
      }
      return print("No node makes it: it comes from an input or a weight.\n");
    }

    const auto runs = run_on_kiln(all);
    for (const Value& value : values_) {
      if (const std::string fault = fault_in(runs, value); !fault.empty()) return blame(value, "diverges", fault);
    }
    // Showing every value has changed what is fused, and hidden the fault. Showing one at a time changes less.
    const auto fault_alone = [&](const Value& value) { return fault_in(run_on_kiln({value.name}), value); };
    const auto first =
        std::ranges::partition_point(values_, [&](const Value& value) { return fault_alone(value).empty(); });
    if (first == values_.end()) return print("The fault goes away when values inside the model are shown.\n");
    blame(*first, "diverges, and only when it is fused,", fault_alone(*first));
  }

 private:
  struct Value {
    std::string name;
    int node;
  };
  using Runs = std::vector<std::pair<std::string, Tensors>>;  // by plan

  std::string fault_in(const Runs& runs, const Value& value) const {
    for (const auto& [plan, actual] : runs) {
      if (!actual.contains(value.name) || !expected_.contains(value.name)) continue;
      const Difference difference = compare(actual.at(value.name), expected_.at(value.name), arguments_.tolerance);
      if (!difference.fault.empty()) return difference.fault;
    }
    return "";
  }

  void blame(const Value& value, std::string_view how, const std::string& fault) const {
    print(format("The first node that {} is {} '{}': its output '{}' {}.\n", how,
                 kiln_network_node_type(network_.get(), value.node),
                 printable(kiln_network_node_name(network_.get(), value.node)), printable(value.name), fault));
  }

  Ort::Session open(Ort::SessionOptions& options, std::vector<std::string> shown) {
    std::erase_if(shown, [&](const std::string& name) { return std::ranges::count(outputs_, name) > 0; });
    if (shown.empty()) return {environment_, system_path(arguments_.onnx).c_str(), options};
    // ONNX Runtime would not follow the links of a Hugging Face cache for a model in memory, so it gets the files too.
    const Bytes source = Bytes::of_file(arguments_.onnx);
    read_onnx(source, [&](const std::string& location) {
      const Bytes& file = external_files_.emplace_back(*files_beside(arguments_.onnx)(location));
      options.AddExternalInitializersFromFilesInMemory({to_system_text(location)},
                                                       {const_cast<char*>(file.view().data())}, {file.size});
      return file;
    });
    const std::string model = std::string(source.view()) + more_outputs(shown);
    return {environment_, model.data(), model.size(), options};
  }

  Tensors run(Ort::Session& session) {
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
    std::vector<const char*> input_names;
    std::vector<Ort::Value> given;
    for (HostTensor& input : inputs_) {
      input_names.push_back(input.name.c_str());
      given.push_back(Ort::Value::CreateTensor(memory, input.bytes.data(), input.bytes.size(), input.shape.data(),
                                               input.shape.size(), static_cast<ONNXTensorElementDataType>(input.type)));
    }
    const std::vector<std::string> names = session.GetOutputNames();
    std::vector<const char*> output_names;
    for (const std::string& name : names) output_names.push_back(name.c_str());
    const auto made =
        session.Run({}, input_names.data(), given.data(), given.size(), output_names.data(), names.size());

    Tensors tensors;
    for (size_t number = 0; number < made.size(); ++number) {
      if (!made[number].HasValue() || !made[number].IsTensor()) continue;
      const auto info = made[number].GetTensorTypeAndShapeInfo();
      HostTensor tensor{names[number], info.GetElementType(), info.GetShape()};
      // From here on, ONNX Runtime numbers types otherwise than ONNX.
      if (tensor.type > KILN_FLOAT4_E2M1 || kiln_data_type_bits(tensor.type) == 0) continue;
      tensor.bytes.assign(static_cast<const char*>(made[number].GetTensorRawData()), tensor.byte_count());
      tensors[names[number]] = std::move(tensor);
    }
    return tensors;
  }

  Tensors run_on_cpu(const std::vector<std::string>& shown) {
    const Progress progress("Running on the CPU");
    Ort::SessionOptions options;
    options.SetGraphOptimizationLevel(ORT_DISABLE_ALL);
    Ort::Session session = open(options, shown);
    return run(session);
  }

  // The first run takes the generic plan, and later ones the plan for their shape.
  Runs run_on_kiln(const std::vector<std::string>& shown) {
    constexpr int kRunsUntilHot = 3;
    const Progress progress("Running on Kiln");
    std::unordered_map<std::string, std::string> settings;
    for (const auto& [key, value] : options_of(arguments_)) settings[key] = value;
    std::vector<Ort::ConstEpDevice> devices = environment_.GetEpDevices();
    std::erase_if(devices, [&](const Ort::ConstEpDevice& device) {
      if (std::string_view(device.EpName()) != kProvider) return true;
      return settings.contains("device_id") && settings["device_id"] != device.EpMetadata().GetValue("cuda_device_id");
    });
    if (devices.empty()) fail(ErrorKind::InvalidArgument, "there is no such GPU; `kiln doctor` lists them");
    Ort::SessionOptions options;
    options.AppendExecutionProvider_V2(environment_, {devices[0]}, settings);
    Ort::Session session = open(options, shown);
    if (kiln_statistics(nullptr, nullptr, 0) <= std::string_view("[]").size())
      fail(ErrorKind::Unsupported, "Kiln runs no node of this model; `kiln explain` says why");

    Runs runs{{"first", run(session)}};
    for (int repeat = 0; repeat < kRunsUntilHot; ++repeat) run(session);
    if (kiln_wait_until_settled(nullptr, -1) < 0) check(KILN_INTERNAL_ERROR);
    runs.emplace_back("final", run(session));
    return runs;
  }

  const Arguments& arguments_;
  Owned<kiln_network> network_;
  Ort::Env environment_;
  std::vector<HostTensor> inputs_;
  std::vector<std::string> outputs_;
  std::vector<Value> values_;  // what the nodes make, in order
  std::vector<Bytes> external_files_;
  Tensors expected_;
  bool diverges_ = false;
};

}  // namespace

const OrtApiBase& load_onnx_runtime(const std::string& path) {
  std::string reason;
  void* library = nullptr;
  const std::vector<std::string> usual{
      kWindows ? path_in(folder_of(own_binary_path()), "onnxruntime.dll") : "libonnxruntime.so.1",
      kWindows ? "onnxruntime.dll" : "libonnxruntime.so"};
  for (const std::string& name : path.empty() ? usual : std::vector{path})
    library = library ? library : open_library(name, reason);
  if (!library)
    fail(ErrorKind::InvalidArgument, "none was found ({}); give its library with --onnxruntime=PATH", reason);
  const auto get_base = reinterpret_cast<decltype(&OrtGetApiBase)>(find_symbol(library, "OrtGetApiBase"));
  if (!get_base) fail(ErrorKind::InvalidArgument, "{} is not ONNX Runtime's library", path);
  unsigned major = 0;
  unsigned minor = 0;
  if (std::sscanf(get_base()->GetVersionString(), "%u.%u", &major, &minor) == 2 && major == 1 && minor < kOldestApi)
    fail(ErrorKind::Unsupported, "version {} is too old, since Kiln needs 1.{}", version_of(*get_base()), kOldestApi);
  return *get_base();
}

std::string version_of(const OrtApiBase& onnx_runtime) { return onnx_runtime.GetVersionString(); }

bool verify(const Arguments& arguments) {
  if (arguments.onnx.empty()) fail(ErrorKind::InvalidArgument, "give a model: kiln verify MODEL.onnx");
  if (const char* const reason = kiln_unavailable_reason()) throw Error(ErrorKind::Driver, reason);
  try {
    Ort::InitApi(load_onnx_runtime(arguments.onnxruntime).GetApi(kOldestApi));
  } catch (const Error& error) {
    fail(error.kind(), "ONNX Runtime is needed, but {}", error.what());
  }
  Verifier verifier(arguments);
  const bool agree = verifier.outputs_agree();
  if (!agree) verifier.name_first_fault();
  return agree;
}

}  // namespace kiln::cli
