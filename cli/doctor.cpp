// `kiln doctor` and `kiln selftest`.
#include <array>

#include "base/files.hpp"
#include "base/platform.hpp"
#include "onnx_runtime.hpp"
#include "values.hpp"

namespace kiln::cli {
namespace {

void describe_machine() {
  print(text_of(kiln_report));
  print(format("Library: {}\n", kiln_library_path()));
  for (const char* name :
       {"CUDA_VISIBLE_DEVICES", "KILN_SIMULATE", "KILN_CACHE_DIR", "KILN_DISABLED_TACTICS", "KILN_NO_CUDA_GRAPHS",
        "KILN_NO_DEPENDENT_LAUNCH", "KILN_REPORT", "KILN_REQUIRE_SIGNED_DRIVER"}) {
    if (const std::string value = environment_variable(name); !value.empty())
      print(format("Environment: {}={}\n", name, value));
  }
}

std::string describe_cache() {
  const std::string folder = kiln_cache_folder();
  if (folder.empty())
    fail(ErrorKind::InvalidArgument, "there is no folder for it, so every start compiles; set KILN_CACHE_DIR");
  const std::string probe = path_in(folder, format("doctor-{}", process_id()));
  std::string problem = prepare_private_folder(folder);
  if (problem.empty() && !write_private_file(probe, "")) problem = "cannot be written";
  if (!problem.empty()) {
    fail(ErrorKind::InvalidArgument, "{} {}, so every start compiles; set KILN_CACHE_DIR to another folder", folder,
         problem);
  }
  remove_file(probe);
  int64_t bytes = 0;
  const std::vector<FileInfo> files = list_files(folder);
  for (const FileInfo& file : files) bytes += file.bytes;
  return format("{}, with {} files and {}", folder, files.size(), mebibytes(bytes));
}

// With no cache, so that the driver's compiler takes part.
std::string try_small_model(const Arguments& arguments) {
  const auto network = make<kiln_network>(kiln_network_create);
  const kiln_dims dims = dims_of({2});
  const auto x = ask<kiln_tensor>(kiln_network_add_input, network.get(), "x", KILN_FLOAT32, &dims);
  const kiln_node negate{.op_type = "Neg", .inputs = &x, .input_count = 1, .output_count = 1};
  kiln_tensor y = KILN_NO_TENSOR;
  check(kiln_network_add_node(network.get(), &negate, &y, nullptr));
  check(kiln_network_set_output(network.get(), y, 1));
  const std::string bytes = text_of(kiln_network_build, network.get(), nullptr);

  const auto config = config_of(arguments);
  check(kiln_config_set(config.get(), "kiln_cache", "0"));
  const auto context = make<kiln_context>(
      kiln_context_create, make<kiln_engine>(kiln_engine_load, bytes.data(), bytes.size()).get(), config.get());
  const std::array<float, 2> input{1, -2};
  std::array<float, 2> output{};
  check(kiln_context_set_tensor_address(context.get(), "x", input.data(), sizeof input));
  check(kiln_context_set_tensor_address(context.get(), kiln_network_tensor_name(network.get(), y), output.data(),
                                        sizeof output));
  check(kiln_context_enqueue(context.get(), nullptr));
  if (output != std::array<float, 2>{-1, 2}) fail(ErrorKind::Driver, "it gives wrong numbers; run `kiln selftest`");
  return "compiles and runs";
}

}  // namespace

bool doctor(const Arguments& arguments) {
  describe_machine();
  std::vector<std::string> problems;
  const auto examine = [&](std::string_view part, bool is_needed, const auto& describe) {
    try {
      print(format("{}: {}\n", part, describe()));
    } catch (const Error& error) {
      const std::string line = format("{}: {}", part, error.what());
      is_needed ? problems.push_back(line) : print(line + "\n");
    }
  };
  examine("ONNX Runtime", !arguments.onnxruntime.empty(),
          [&] { return version_of(load_onnx_runtime(arguments.onnxruntime)); });
  examine("Cache", true, describe_cache);
  if (const char* const reason = kiln_unavailable_reason()) {
    problems.push_back(format("GPU: {} Engines can be built here, but not run.", reason));
  } else {
    examine("A small model", true, [&] { return try_small_model(arguments); });
  }
  for (const std::string& problem : problems) print(format("PROBLEM with the {}\n", problem));
  if (problems.empty()) print("Nothing is wrong.\n");
  return problems.empty();
}

bool selftest(const Arguments& arguments) {
  describe_machine();
  std::array<int, 2> counts{};  // of failed and of passed checks
  const auto tell = [](void* user_data, const char* name, int32_t passed, const char* details) {
    ++static_cast<int*>(user_data)[passed];
    print(format("{:<4} {:<22} {}\n", passed ? "ok" : "FAIL", name, details));
  };
  check(kiln_selftest(config_of(arguments).get(), tell, counts.data()));
  print(format("{} checks passed, and {} failed.\n", counts[1], counts[0]));
  return counts[0] == 0;
}

}  // namespace kiln::cli
