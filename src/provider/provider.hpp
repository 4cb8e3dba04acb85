#pragma once

#include <memory>
#include <string>

#include "provider/partition.hpp"
#include "provider/session.hpp"

namespace kiln::provider {

// The execution provider of one session.
class Provider : public OrtEp {
 public:
  // `config` has all the session's config entries. The provider's own start with "ep.<name in lower case>.".
  Provider(std::string name, const Device& device, const KeyValues& config, const OrtLogger* logger);

  const std::shared_ptr<GpuContext>& context() const { return session_->gpu()->context(); }

 private:
  // Runs an entry from the host, and hands over what was logged meanwhile.
  template <typename Function>
  static OrtStatus* enter(OrtEp* base, Function function) noexcept;

  void claim(const OrtGraph* graph, OrtEpGraphSupportInfo* claims);
  void finish_run(const OrtRunOptions* run_options, bool synchronize);
  void set_dynamic_option(std::string_view key, std::string_view text);
  OrtAllocator* make_allocator(const OrtMemoryInfo* info);

  std::string name_;
  std::shared_ptr<Session> session_;
  OrtOwned<OrtKernelRegistry> kernels_;
  Severity refusal_severity_ = Severity::Info;
  NameSet logged_refusals_;  // a graph is offered several times
  NameSet model_inputs_;
};

}  // namespace kiln::provider
