#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.hpp"
#include "kiln/custom_op.h"

namespace kiln {

// One signature of an app's operator. It lives as long as the process.
struct CustomOperator {
  std::string domain;
  std::string name;
  std::vector<DType> inputs;
  std::vector<DType> outputs;
  std::vector<std::pair<std::string, std::optional<float>>> attributes;  // with their defaults
  std::shared_ptr<const std::string> ptx;
  decltype(kiln_custom_op::launch) launch = nullptr;
  decltype(kiln_custom_op::shape_rule) shape_rule = nullptr;
  void* user_data = nullptr;
};

std::vector<const CustomOperator*> custom_operators();
void load_custom_op_library(const std::string& path);

}  // namespace kiln
