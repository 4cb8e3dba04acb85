#pragma once

#include <memory>

#include "api/options.hpp"
#include "cuda/context.hpp"

namespace kiln::provider {

// Copies the app's auxiliary streams into the engine's options, checks all its streams, and returns the context that
// the session is to work in. An error names the option at fault.
std::shared_ptr<GpuContext> bind_user_streams(const Device& device, Options& options);

}  // namespace kiln::provider
