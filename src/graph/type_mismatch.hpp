#pragma once

#include "base/error.hpp"

namespace kiln {

// An operation was given operands of types that it does not take. While a node is lowered, that is the model's fault.
class TypeMismatch : public Error {
 public:
  explicit TypeMismatch(const std::string& message) : Error(ErrorKind::Internal, message) {}
};

}  // namespace kiln
