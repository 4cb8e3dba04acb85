#pragma once

#include <list>
#include <mutex>
#include <vector>

#include "api/custom_ops.hpp"
#include "provider/ort.hpp"

namespace kiln::provider {

// Declares operators to ONNX Runtime, which refuses a model with one that it does not know. It never runs them.
class OperatorDomains {
 public:
  explicit OperatorDomains(std::string provider_name) : provider_name_(std::move(provider_name)) {}

  // With the custom operators that are registered now. They last as long as this object.
  std::vector<OrtCustomOpDomain*> current();

 private:
  struct Declaration : OrtCustomOp {
    Declaration(const CustomOperator& signature, const std::string& provider_name);
    const CustomOperator& op;
    const std::string& provider;
  };

  std::string provider_name_;
  std::mutex mutex_;
  std::vector<const CustomOperator*> declared_;
  std::vector<OrtCustomOpDomain*> current_;
  std::list<Declaration> declarations_;
  std::vector<OrtOwned<OrtCustomOpDomain>> domains_;
};

}  // namespace kiln::provider
