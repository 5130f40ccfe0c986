#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include "model.h"

namespace pt2kit::plugin {
namespace {

class Package final : public ForwardModel {
 public:
  Package(const std::string& path, const std::string& name, int32_t gpu, int32_t runners)
      : loader_(path, name, false, static_cast<size_t>(runners), static_cast<c10::DeviceIndex>(gpu)) {}

  Values run(const NodeObserver* /*observer*/) override {
    const c10::OptionalDeviceGuard current(gpu());
    give_thread_a_context();
    const std::vector<at::Tensor> outputs = loader_.run(inputs);
    return {outputs.begin(), outputs.end()};
  }

  std::string output_spec() override { return loader_.get_call_spec().at(1); }

  // The package is given copies that the plug-in owns, because a package whose weights were stored apart has no buffer
  // of its own.
  void stage_constants(const NamedValues& weights) override {
    const c10::OptionalDeviceGuard current(gpu());
    give_thread_a_context();
    std::unordered_map<std::string, at::Tensor> copies;
    for (const std::string& name : loader_.get_constant_fqns()) {
      const auto found = weights.find(name);
      if (found == weights.end()) continue;  // This constant is folded from other constants, or is opaque.
      const at::Tensor& weight = found->second.toTensor();
      copies[name] = at::empty_strided(weight.sizes(), weight.strides(), weight.options()).copy_(weight);
    }
    loader_.load_constants(copies, true, false, true);
    loader_.get_runner()->run_const_fold(true);
    inactive_ = std::move(copies);
  }

  void swap_constants() override {
    loader_.get_runner()->swap_constant_buffer();
    std::swap(active_, inactive_);
  }

 private:
  /// A package sets its device only in the thread that loads it.
  std::optional<c10::Device> gpu() const { return gpus.empty() ? std::nullopt : std::optional(gpus.front()); }

  /// A package launches its kernels through CUDA's driver, which needs a context in the calling thread. A guard makes
  /// no call if its device is current already, as GPU 0 is in a new thread. Any call on a stream binds the context.
  void give_thread_a_context() const {
    thread_local bool has_context = false;
    if (has_context || gpus.empty()) return;
    c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(gpus.front()).query();
    has_context = true;
  }

  std::unordered_map<std::string, at::Tensor> active_;
  std::unordered_map<std::string, at::Tensor> inactive_;
  torch::inductor::AOTIModelPackageLoader loader_;
};

}  // namespace

std::unique_ptr<ForwardModel> open_package(const std::string& path, const std::string& name, int32_t gpu,
                                           int32_t runners) {
  return std::make_unique<Package>(path, name, gpu, runners);
}

}  // namespace pt2kit::plugin
