#pragma once

#include <span>
#include <string>
#include <string_view>

namespace kiln {

// Only on Windows. Like open_library, for a file with a valid Authenticode signature by one of `signers`, either in
// itself or in one of the system's catalogs. It uses no network, and so does not learn of revoked certificates.
void* open_signed_library(const std::string& name_or_path, std::span<const std::string_view> signers,
                          std::string& reason);

}  // namespace kiln
