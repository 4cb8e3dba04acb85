#include "provider/operator_domains.hpp"

#include <algorithm>
#include <map>

namespace kiln::provider {

OperatorDomains::Declaration::Declaration(const CustomOperator& signature, const std::string& provider_name)
    : OrtCustomOp{}, op(signature), provider(provider_name) {
  using Self = const OrtCustomOp*;
  static constexpr auto self = [](Self base) -> const Declaration& { return *static_cast<const Declaration*>(base); };
  version = host.api_version;
  GetName = [](Self base) { return self(base).op.name.c_str(); };
  GetExecutionProviderType = [](Self base) { return self(base).provider.c_str(); };
  GetInputTypeCount = [](Self base) { return self(base).op.inputs.size(); };
  GetOutputTypeCount = [](Self base) { return self(base).op.outputs.size(); };
  GetInputType = [](Self base, size_t i) { return static_cast<ONNXTensorElementDataType>(self(base).op.inputs[i]); };
  GetOutputType = [](Self base, size_t i) { return static_cast<ONNXTensorElementDataType>(self(base).op.outputs[i]); };
  GetInputCharacteristic = GetOutputCharacteristic = [](Self, size_t) { return INPUT_OUTPUT_REQUIRED; };
  GetInputMemoryType = [](Self, size_t) { return OrtMemTypeDefault; };
  GetVariadicInputMinArity = GetVariadicOutputMinArity = [](Self) { return 1; };
  GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](Self) { return 0; };
  CreateKernelV2 = [](Self, const OrtApi*, const OrtKernelInfo*, void**) {
    return ort().CreateStatus(ORT_NOT_IMPLEMENTED, "Kiln runs a custom operator only inside one of its partitions");
  };
  KernelDestroy = [](void*) {};
}

std::vector<OrtCustomOpDomain*> OperatorDomains::current() {
  // Not every release of ONNX Runtime has these types, and one that it lacks would fail every session.
  const auto is_late = [](DType type) { return type >= DType::F4E2M1; };
  const std::vector<const CustomOperator*> operators = custom_operators();
  const std::scoped_lock lock(mutex_);
  if (operators == declared_) return current_;
  std::map<std::string, OrtCustomOpDomain*> by_name;
  std::vector<OrtCustomOpDomain*> domains;
  for (const CustomOperator* op : operators) {
    if (std::ranges::any_of(op->inputs, is_late) || std::ranges::any_of(op->outputs, is_late)) continue;
    OrtCustomOpDomain*& domain = by_name[op->domain];
    if (!domain) {
      domain = domains_.emplace_back(ask<OrtCustomOpDomain*>(ort().CreateCustomOpDomain, op->domain.c_str())).get();
      domains.push_back(domain);
    }
    check(ort().CustomOpDomain_Add(domain, &declarations_.emplace_back(*op, provider_name_)));
  }
  declared_ = operators;
  return current_ = domains;
}

}  // namespace kiln::provider
