#pragma once

#include <string>

struct OrtApiBase;

namespace kiln::cli {

// Loads ONNX Runtime from a path, or the system's if that is empty. Throws if there is none, or one too old for Kiln.
const OrtApiBase& load_onnx_runtime(const std::string& path);
std::string version_of(const OrtApiBase& onnx_runtime);

}  // namespace kiln::cli
