#pragma once

#include <memory>

#include "cuda/graphics_context.hpp"
#include "provider/ort.hpp"

// ONNX Runtime's ways to a renderer's queue, memory and semaphores.
namespace kiln::provider {

// Null if the configuration names no graphics API.
std::unique_ptr<GraphicsContext> make_graphics_context(const Device& device, const OrtGraphicsInteropConfig& config);

// To be released by ONNX Runtime.
OrtExternalResourceImporterImpl* make_importer(const OrtEpDevice* offer, const Device& device);

}  // namespace kiln::provider
