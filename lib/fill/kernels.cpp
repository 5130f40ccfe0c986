#include "lib/fill/kernels.h"

#include <string>
#include "formats/support/text.h"

namespace pt2kit {
namespace {

/// Decomposing or quantizing a graph picks operators that exist for one kind of device only.
bool exists_on(const std::string& target, const Device& device) {
  if (matches_any({"*_for_cpu*", "*mkldnn*", "mkl.*", "onednn.*", "aten.histogram*", "aten.fbgemm_*",
                   "quantized.linear*", "quantized.conv*"},
                  target))
    return device.is_cpu();
  return !device.is_cpu() || !matches_any({"*cudnn*", "*miopen*", "*_flash_attention*", "*_efficient_attention*",
                                           "aten._weight_int4pack_mm.*", "aten._thnn_fused_*", "*triton*"},
                                          target);
}

bool takes_only_floats(const std::string& target, const Device& device) {
  return device.is_cpu() ? target.starts_with("aten.histc.")
                         : matches_any({"aten.mm.*", "aten.addmm.*", "aten.bmm.*", "aten.baddbmm.*", "aten.matmul.*",
                                        "aten.linear.*", "aten.mv.*", "aten.dot.*"},
                                       target);
}

}  // namespace

void check_kernel(const Program& program, const Node& node, const Device& device, Faults& faults) {
  const std::string target(node.target);
  if (!exists_on(target, device)) {
    faults.add("the graph calls {}, which does not run on {}", target, device.text());
    faults.advise("Export without run_decompositions(), or on the device that will run the model.");
    return;
  }
  if (node.inputs.empty() || node.inputs[0].values.empty() || !takes_only_floats(target, device)) return;
  const DType dtype = program.meta_of(node.inputs[0].values[0]).dtype;
  if (is_floating(component_of(dtype))) return;
  faults.add("the graph calls {} on {}, for which {} has no kernel", target, name_of(dtype), device.type);
  faults.advise("Export on the device that will run the model, with real or fake tensors.");
  if (device.is_cpu())
    faults.advise("A transformers mixture of experts also runs with experts_implementation='batched_mm'.");
}

}  // namespace pt2kit
