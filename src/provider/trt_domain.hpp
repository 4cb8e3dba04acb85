#pragma once

#include <string>
#include <vector>

#include "provider/ort.hpp"

namespace kiln::provider {

// Declares the operators of the domain `trt`, so that ONNX Runtime loads a model that has them. They have no kernels.
class TrtDomain {
 public:
  explicit TrtDomain(std::string provider_name);
  TrtDomain(const TrtDomain&) = delete;
  TrtDomain& operator=(const TrtDomain&) = delete;
  ~TrtDomain();

  OrtCustomOpDomain* get() const { return domain_; }

 private:
  class Declaration;

  std::string provider_name_;
  std::vector<Declaration> declarations_;
  OrtCustomOpDomain* domain_ = nullptr;
};

}  // namespace kiln::provider
